"""Loading routines. If they have to be compiled, further processes share that work, since numba uses only one core.

As a program, this is such a helper: it compiles into numba's cache the routines that its arguments name.
"""

import atexit
import functools
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from fastload import interrupts
from fastload.hardware import budget
from fastload.jit import Routine

_ROUTINES_PER_HELPER = 4  # Starting a helper takes about as long as compiling this many.
_running: list[subprocess.Popen[bytes]] = []


def load(wanted: Iterable[Routine], later: Iterable[Routine] = ()) -> None:
    """Also loads every routine that they call. Helpers that start go on to compile `later`; see `load_if_ready`."""
    if not (missing := _missing(wanted)):
        return
    # Helpers start from the other end, so that they seldom meet this process.
    _start_helpers([routine for routine in (*reversed(missing), *_missing(later)) if not routine.seems_cached])
    for wait in (False, True):  # The first round passes over what another process is compiling.
        for routine in missing:
            with interrupts.deferred():  # numba takes locks, and LLVM calls back into Python, which loses exceptions.
                routine.load(wait)
    if not _missing(later):
        _end_helpers()


def load_if_ready(routine: Routine) -> int:
    """The address of a routine that the caller can do without, or 0 as long as a helper may be compiling it."""
    if _missing([routine]):
        if any(process.poll() is None for process in list(_running)):
            return 0
        load([routine])
        _end_helpers()
    return routine.address


@atexit.register
def _end_helpers() -> None:
    ending, _running[:] = list(_running), []
    for process in ending:
        process.kill()  # This does nothing to a process that has ended.
        process.wait()


def _missing(wanted: Iterable[Routine]) -> list[Routine]:
    return [routine for routine in _with_callees(tuple(wanted)) if not routine.is_loaded]


@functools.cache
def _with_callees(wanted: tuple[Routine, ...]) -> list[Routine]:
    found = list(dict.fromkeys(wanted))
    for routine in found:  # The list grows while this loop runs.
        found += [callee for callee in dict.fromkeys(_callees(routine.function)) if callee not in found]
    return found


def _callees(function: Any) -> Iterator[Routine]:
    """The routines that its code names, as `name` or as `module.name`, also by way of kernels."""
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    modules = [value for value in named if isinstance(value, ModuleType) and value.__name__.startswith("fastload.")]
    for value in named + [vars(module).get(name) for module in modules for name in names]:
        if isinstance(value, Routine):
            yield value
        elif isinstance(value, FunctionType) and value.__module__.startswith("fastload.") and value is not function:
            yield from _callees(value)


def _start_helpers(routines: list[Routine]) -> None:
    if len(routines) < _ROUTINES_PER_HELPER:
        return
    # The ranks of a node share the work among themselves, and each has only its share of the cores.
    spare_cores = int(budget.rank_cores(budget.ranks_on_this_node() or 1)) - 1
    command = [sys.executable, "-P", "-m", __name__, *(routine.name for routine in routines)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    for _ in range(min(spare_cores, len(routines) // _ROUTINES_PER_HELPER)):
        with suppress(OSError):  # What a helper leaves undone, this process compiles itself.
            _running.append(subprocess.Popen(command, env=environment, **silent))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        pkgutil.resolve_name(name).load(wait=False)
