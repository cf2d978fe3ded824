"""Loading routines. If they have to be compiled, further processes share that work, since numba uses only one core.

As a program, this is such a helper: it compiles into numba's cache the routines that its arguments name.
"""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from numba.core import event

from fastload.hardware.budget import usable_cores
from fastload.jit import Routine

_MOST_HELPERS = 3


def load(wanted: Iterable[Routine]) -> None:
    """Also loads every routine that they call."""
    routines = [routine for routine in _with_callees(wanted) if not routine.is_loaded]
    helpers = _Helpers(routines)
    try:
        with event.install_listener("numba:run_pass", helpers):
            for wait in (False, True):  # The first round passes over what another process is compiling.
                for routine in routines:
                    routine.load(wait)
    finally:
        for process in helpers.processes:
            process.kill()
            process.wait()


def _with_callees(wanted: Iterable[Routine]) -> list[Routine]:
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


class _Helpers(event.Listener):  # type: ignore[misc]
    """They start when numba first compiles, so that a full cache costs nothing."""

    def __init__(self, routines: list[Routine]) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._routines, self._have_started = routines, False

    def on_start(self, _: object) -> None:
        if self._have_started:
            return
        self._have_started = True
        # The ranks of a node share the work among themselves, on the same cores.
        spare_cores = int(usable_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1) - 1
        names = [routine.name for routine in reversed(self._routines) if not routine.is_loaded]
        command = [sys.executable, "-P", "-m", __name__, *names]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        for _ in range(min(spare_cores, len(names) - 1, _MOST_HELPERS)):
            with suppress(OSError):  # What a helper leaves undone, this process compiles itself.
                self.processes.append(subprocess.Popen(command, env=environment, **silent))

    def on_end(self, _: object) -> None:
        pass


if __name__ == "__main__":
    for name in sys.argv[1:]:
        pkgutil.resolve_name(name).load(wait=False)
