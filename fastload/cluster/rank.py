"""Life inside one rank's process: its device, its cores, its process group and its heartbeat."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from fastload.cluster.rendezvous import gloo_ports
from fastload.cluster.rendezvous.sockets import Address
from fastload.cluster.rendezvous.store import open_store
from fastload.cluster.signals import STOP_SIGNALS, die_with_parent, handle_interrupts
from fastload.cluster.supervision.passed_checks import PassedChecks
from fastload.cluster.unsuited_nodes import UnsuitedNodesError
from fastload.errors import FastloadError, UsageError
from fastload.hardware import allocator, budget
from fastload.hardware.network import nccl_settings
from fastload.terminal import say
from fastload.wording import Caller, called_by

# This is a last resort. The watchdog catches dead and frozen ranks, and a HangWatch catches those stuck in a step.
COLLECTIVE_TIMEOUT = timedelta(minutes=60)
STACK_SIGNAL = signal.SIGRTMIN  # The launcher sends this to ask a stuck rank for its stack. No scheduler uses it.

stop_requested = threading.Event()  # It is set in a rank when its job should save and end.
work_is_done = threading.Event()  # It is set once a stop can no longer leave anything undone.
# Only a rank that our launcher has spawned has an assignment. One that `is_alone` runs in the user's own process.
_this_rank = SimpleNamespace(assignment=None, local_rank=0, is_alone=False)


class SharedFlags(ctypes.Structure):
    """A launcher shares these with its ranks."""

    _fields_ = (
        ("stop", ctypes.c_bool),  # The ranks are to save and end.
        ("regroup", ctypes.c_bool),  # The job will then go on, with other nodes.
        ("progress", ctypes.c_bool),  # A rank has finished a step.
        ("done", ctypes.c_bool),  # The ranks have done all that they were asked to do.
        ("received", ctypes.c_int),  # A rank has received the signal with this number.
    )


@dataclass(frozen=True)
class Warming:
    """What can be done before the nodes meet, so that ranks start quickly each time that they have."""

    modules: list[str]  # The process from which ranks are forked imports these,
    preload: Callable[[], object]  # and calls this module-level function. Neither may start CUDA or a thread.
    # These two get a local rank, in a process that then ends, so only what they leave on disk lasts.
    fill_caches: Callable[[int], object]  # The first local rank's is enough.
    compile_step: Callable[[int], object] | None = None  # It takes minutes, which pays only if a job would wait.


@dataclass(frozen=True)
class Work:
    """What a node runs, whichever other nodes are in the job."""

    function: Callable[[], object]
    names_from_main: list[str]  # A rank must find these in the main script.
    stops_gracefully: bool
    ranks_per_node: int
    use_gpus: bool
    warming: Warming | None = None


@dataclass(frozen=True)
class Assignment:
    """What a launcher gives each of its ranks."""

    check: object  # It comes first, so that it is unpickled before anything that it vouches for.
    work: Work
    node: int
    node_sizes: Sequence[int]  # This has each node's number of ranks.
    ranks_on_machine: int
    store_address: Address
    interface: str | None
    caller: Caller
    beats: Any  # This shared memory holds a heartbeat counter for each rank.
    flags: SharedFlags
    have_returned: Any  # This shared memory says of each rank whether its function has ended well.
    time_limits: Any  # This shared memory holds the seconds for which each rank's heart may stand, or 0 for any.
    # This is a queue of (local rank, exit status, text, *nodes that the job could do without). The status is 0 for a
    # fault and None for an unexpected exception.
    failures: Any
    passed_checks: PassedChecks  # Unlike the rest, this is handed on from one meeting's ranks to the next's.

    def rank_of(self, local_rank: int) -> int:
        return sum(self.node_sizes[: self.node]) + local_rank


def current_device() -> torch.device:
    on_gpu = dist.is_initialized() and "nccl" in dist.get_backend_config()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def note_progress() -> None:
    """A fault that follows some progress is worth another try."""
    if assignment := _this_rank.assignment:
        assignment.flags.progress = True


def note_done() -> None:
    """A function that stops gracefully calls this on every rank once all its work is done.

    Without that, a job that was asked to stop counts as stopped.
    """
    work_is_done.set()
    if assignment := _this_rank.assignment:
        assignment.flags.done = True


def limit_calls(seconds: float) -> None:
    """Has the launcher end this rank if one call keeps the GIL for that long. 0 lifts the limit.

    The thread that may get stuck writes its limit itself, because no other thread runs once it keeps the GIL. The beat
    comes first, so that a long call under the earlier limit is not held against the new one.
    """
    if assignment := _this_rank.assignment:
        assignment.beats[_this_rank.local_rank] += 1
        assignment.time_limits[_this_rank.local_rank] = seconds


def passed_checks() -> PassedChecks | None:
    """Only a rank that our launcher has started can have predecessors."""
    return _this_rank.assignment and _this_rank.assignment.passed_checks


def is_regrouping() -> bool:
    """Whether the stop that was asked for is only to let a node join or leave."""
    return _this_rank.assignment is not None and _this_rank.assignment.flags.regroup


def abort(reason: str) -> None:
    """Ends this rank at once, and with it the job, as a fault that a restart may overcome. Any thread may call it."""
    if _this_rank.is_alone:  # Ending the user's own process would lose more than it saves.
        say(*f"Warning: {reason}".split("\n"))
        return
    if assignment := _this_rank.assignment:
        assignment.failures.put((_this_rank.local_rank, 0, reason))
    else:
        # The node's first rank gets time to report, because an external launcher ends all ranks once one exits.
        time.sleep(0 if os.environ.get("LOCAL_RANK", "0") == "0" else 5)
        say(*f"Error: {reason}".split("\n"))
    os._exit(1)


def set_rank_variables(rank: int, world_size: int, local_rank: int, ranks_per_node: int, interface: str | None) -> None:
    place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": ranks_per_node}
    os.environ.update({name: str(value) for name, value in place.items()})
    # The shards' and the replicas' communicators work at the same time, which can deadlock unless NCCL orders them.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if interface:  # Without a named interface, gloo advertises the host name's address and NCCL guesses.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if "NCCL_SOCKET_IFNAME" not in nccl_settings():
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"


def run_spawned(local_rank: int, assignment: Assignment) -> None:
    die_with_parent()  # torch has asked for SIGINT, which would pass for a Ctrl-C.
    _leave_signals_to_launcher(assignment)
    _this_rank.assignment, _this_rank.local_rank, work = assignment, local_rank, assignment.work
    _print_stacks_on_faults()
    threading.Thread(target=_beat, args=(local_rank, assignment), name="fastload-heartbeat", daemon=True).start()
    rank, world_size = assignment.rank_of(local_rank), sum(assignment.node_sizes)
    set_rank_variables(rank, world_size, local_rank, work.ranks_per_node, assignment.interface)
    try:
        if work.use_gpus:
            _pin_near_gpu(local_rank, work.ranks_per_node)
        else:  # If there are GPUs that torch cannot use, the launcher has already said why.
            warnings.filterwarnings("ignore", "CUDA initialization")
        if "OMP_NUM_THREADS" not in os.environ:
            cores = budget.rank_cores(assignment.ranks_on_machine)
            torch.set_num_threads(1 if work.use_gpus else max(int(cores), 1))
        store = open_store(assignment.store_address, timeout=COLLECTIVE_TIMEOUT)
        gpu = local_rank if work.use_gpus else None
        with called_by(assignment.caller):
            run_in_group(work.function, gpu, store=store, rank=rank, world_size=world_size)
        assignment.have_returned[local_rank] = True
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return
        status = 2 if isinstance(error, UsageError) else 1 if isinstance(error, FastloadError) else None
        text = "\n".join(error.lines) if isinstance(error, FastloadError) else traceback.format_exc()
        unsuited = error.nodes if isinstance(error, UnsuitedNodesError) else ()
        assignment.failures.put((local_rank, status, text[-8000:], *unsuited))
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(1)  # A normal exit would wait for collectives that will never finish.


def _print_stacks_on_faults() -> None:
    """Prints each thread's stack when native code crashes, and when the launcher asks a stuck rank for them."""
    faulthandler.enable()
    # NCCL aborts every rank whose peer has died, and their stacks would bury the cause.
    signal.signal(signal.SIGABRT, signal.SIG_DFL)
    faulthandler.register(STACK_SIGNAL, all_threads=True)


def _leave_signals_to_launcher(assignment: Assignment) -> None:
    """The launcher decides what a signal means. Those that came while this process started have been held back."""

    def tell_launcher(number: int) -> None:
        assignment.flags.received = assignment.flags.received or number

    if assignment.work.stops_gracefully:
        handle_interrupts(tell_launcher)
    else:  # Ctrl-C and a closed terminal reach the launcher too. It sees any other signal in this rank's exit.
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def run_in_group(function: Callable[[], object], gpu: int | None, **group: Any) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)
    with gloo_ports.trusting(group.get("store")):
        with gloo_ports.closed_to_strangers():
            dist.init_process_group(
                "gloo" if gpu is None else "cpu:gloo,cuda:nccl", timeout=COLLECTIVE_TIMEOUT, **group
            )
        function()
    if dist.is_initialized():
        _last_barrier()
        dist.destroy_process_group()


def _last_barrier() -> None:
    """It keeps a rank from closing its sockets while another still reads.

    gloo's thread needs the GIL to let go of the tensor, and aborts the process if Python is ending by then. So this
    waits until the tensor is gone.
    """
    token = torch.zeros(1, device="cpu")
    dist.all_reduce(token)
    still_held, deadline = weakref.ref(token), time.monotonic() + 5
    del token
    while still_held() is not None and time.monotonic() < deadline:
        time.sleep(0.001)


def run_alone(function: Callable[[], object], gpu: int | None) -> None:
    """Runs the function as the only rank, in the user's own process, and leaves that process as it was."""
    names_interface = "GLOO_SOCKET_IFNAME" in os.environ
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    _this_rank.is_alone, excepthook = True, sys.excepthook
    try:
        run_in_group(function, gpu, store=dist.HashStore(), rank=0, world_size=1)
    finally:
        # A process group installs a hook that prefixes tracebacks with the rank, so the earlier hook is restored.
        _this_rank.is_alone, sys.excepthook = False, excepthook
        allocator.give_back()
        if dist.is_initialized():
            dist.destroy_process_group()
        if not names_interface:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _beat(local_rank: int, assignment: Assignment) -> None:
    launcher = multiprocessing.parent_process()
    while launcher and launcher.is_alive():  # It may have died before this rank could ask to die with it.
        assignment.beats[local_rank] += 1
        if assignment.flags.stop:
            stop_requested.set()
        time.sleep(0.1)
    os._exit(1)


def _pin_near_gpu(local_rank: int, ranks: int) -> None:
    """It comes before the communicators and the loader start their threads, which inherit those cores."""
    near = [budget.cpus_near(budget.pci_address(torch.cuda.get_device_properties(gpu))) for gpu in range(ranks)]
    if ranks > 1:
        os.sched_setaffinity(0, budget.split_cpus(budget.allowed_cpus(), near)[local_rank])
