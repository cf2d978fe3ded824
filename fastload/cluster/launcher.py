"""`launch`: one process per GPU on every node, with no scheduler."""

import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from fastload import __version__
from fastload.cluster import links, outside, rank, rendezvous
from fastload.cluster.store import open_store
from fastload.cluster.watchdog import JobFault, Watchdog
from fastload.errors import UsageError, require_integer
from fastload.hardware.torch_build import usable_gpus
from fastload.terminal import say, warn

JOIN_TIMEOUT_S = 900


def launch(
    function: Callable[..., object],
    *,
    args: tuple[Any, ...] = (),
    nodes: int = 1,
    addr: str | None = None,
    node_rank: int | None = None,
    procs_per_node: int | None = None,
    max_restarts: int = 0,
    join_timeout_s: float = JOIN_TIMEOUT_S,
) -> None:
    """Runs `function(*args)` once per GPU, with the process group ready and the GPU current.

    Call it under `if __name__ == "__main__":`, with the same arguments on every node. Under torchrun, srun or mpirun it
    joins their ranks instead of spawning. It raises FastloadError on every node if any rank fails.

    Args:
        addr: HOST or HOST:PORT of one of the nodes, which becomes node 0.
        node_rank: by default numbers follow the nodes' names and addresses.
        procs_per_node: by default the number of GPUs, or 1 without any.
        max_restarts: how often the nodes meet again and rerun `function` after a fault.
    """
    job = Launch(nodes, addr, node_rank, procs_per_node, max_restarts, join_timeout_s)
    job.warn_of_unused_gpus()
    job.run(function, tuple(args))


class Launch:
    def __init__(
        self,
        nodes: int = 1,
        addr: str | None = None,
        node_rank: int | None = None,
        procs_per_node: int | None = None,
        max_restarts: int = 0,
        join_timeout_s: float = JOIN_TIMEOUT_S,
        use_gpus: bool = True,
    ) -> None:
        self.nodes = require_integer("--nodes", nodes, 1, 512)
        self._node_rank = None if node_rank is None else require_integer("--node-rank", node_rank, 0, nodes - 1)
        self._max_restarts = require_integer("--max-restarts", max_restarts, 0)
        self._join_timeout_s = join_timeout_s
        # `gpu_problem` says why there are GPUs that torch cannot use.
        gpus, self.gpu_problem = usable_gpus() if use_gpus else (0, None)
        self.use_gpus = gpus > 0
        self.ranks_per_node = require_integer(
            "--procs-per-node", max(gpus, 1) if procs_per_node is None else procs_per_node, 1, 256
        )
        task = None if dist.is_initialized() else outside.find_task()
        if task and task.size == 1 and (task.launcher != "torchrun" or nodes > 1):  # a shell inside a scheduler's job
            task = None
        if task and nodes not in (1, task.size // task.local_size):
            raise UsageError(
                f"--nodes is {nodes}, but {task.launcher} started {task.size // task.local_size}. Leave it out."
            )
        # With one task per node and more than one rank to run there, that task becomes the node's launcher.
        self._task = task if task and (task.local_size > 1 or self.ranks_per_node == 1) else None
        if task:
            self.nodes, self._node_rank = task.size // task.local_size, task.rank
            self.ranks_per_node = task.local_size if self._task else self.ranks_per_node
            meets = task.size > 1 and not (self._task and task.launcher == "torchrun")
            addr = task.meeting_place(addr) if meets else None
            if self._task and gpus > task.local_size:
                self.say(
                    f"Warning: {gpus - task.local_size} of {gpus} GPUs stay idle. Have {task.launcher} start {gpus} "
                    "tasks on each node, or one."
                )
        elif nodes > 1 and addr is None:
            raise UsageError(f"--nodes {nodes} needs --addr HOST: the address of one of the nodes, the same on all.")
        # A scheduler may show each task only its own GPU.
        if (not self._task or self._task.launcher == "torchrun") and 0 < gpus < self.ranks_per_node:
            raise UsageError(
                f"There are {self.ranks_per_node} ranks on this node, but {gpus} GPUs, and ranks cannot share one. "
                'Start fewer, or run on the CPU with CUDA_VISIBLE_DEVICES="".'
            )
        self.world_size = dist.get_world_size() if dist.is_initialized() else self.nodes * self.ranks_per_node
        self._address = links.resolve(addr) if addr and (task or nodes > 1) and not dist.is_initialized() else None

    @property
    def speaks(self) -> bool:
        """True once on each node, also where another launcher runs this command for every rank."""
        return not (self._task and self._task.local_rank)

    def say(self, *lines: str) -> None:
        if self.speaks:
            say(*lines)

    def warn_of_unused_gpus(self) -> None:
        if self.gpu_problem:
            self.say(f"Warning: running on the CPU. {self.gpu_problem}")

    def run(
        self,
        function: Callable[..., object],
        args: tuple[Any, ...],
        facts: Mapping[str, Any] | None = None,
        optional_facts: Mapping[str, Any] | None = None,
        stops_gracefully: bool = False,
    ) -> None:
        """`facts` must be equal on all nodes, and `optional_facts` on those that have them.

        A function that `stops_gracefully` polls `rank.stop_requested`.
        """
        if dist.is_initialized():
            function(*args)
            return
        shared = {
            "fastload version": __version__,
            "torch version": ".".join(torch.__version__.split(".")[:2]),
            "function": getattr(function, "__qualname__", type(function).__name__),
            "processes per node": self.ranks_per_node,
            "uses GPUs": self.use_gpus,
            **(facts or {}),
            **{f"{key}?": value for key, value in (optional_facts or {}).items()},
        }
        if self._task:
            with _handling_interrupts((lambda _: rank.stop_requested.set()) if stops_gracefully else None):
                return self._run_as_rank(self._task, function, args, shared)
        try:
            pickle.dumps(function)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise UsageError(
                f"New processes cannot import {function!r}. Define it at the top level of a file."
            ) from None
        for restart in range(self._max_restarts + 1):
            try:
                with closing(self._meet(self.nodes, shared, again=restart > 0)) as meeting:
                    self._node_rank = meeting.node
                    return self._run_ranks(meeting, function, args, stops_gracefully)
            except JobFault as fault:
                if restart == self._max_restarts:
                    raise
                warn(*fault.lines, f"Restart {restart + 1} of {self._max_restarts}.")

    def _meet(self, members: int, facts: dict[str, Any], again: bool = False) -> rendezvous.Meeting:
        if self._address is None:
            return rendezvous.alone()
        return rendezvous.meet(self._address, members, self._node_rank, facts, self._join_timeout_s, again)

    def _run_as_rank(
        self, task: outside.Task, function: Callable[..., object], args: tuple[Any, ...], facts: dict[str, Any]
    ) -> None:
        """This process is one of another launcher's ranks, and that launcher watches it."""

        def compare_then_run() -> None:
            hellos: list[Any] = [None] * task.size
            dist.all_gather_object(hellos, {"facts": facts, "name": socket.gethostname(), "local": task.local_rank})
            rendezvous.require_equal_facts([hello for hello in hellos if hello["local"] == 0] or hellos)
            function(*args)

        gpus = torch.cuda.device_count() * self.use_gpus  # one, where the scheduler gives each task its own
        gpu = task.local_rank % gpus if gpus else None
        if task.launcher == "torchrun":
            rank.take_place(
                task.rank, task.size, task.local_rank, task.local_size, links.interface_towards(task.address)
            )
            return rank.run_in_group(compare_then_run, (), gpu)
        with closing(self._meet(task.size, {})) as meeting:
            rank.take_place(
                task.rank, task.size, task.local_rank, task.local_size, links.interface_of(meeting.local_ip)
            )
            store = open_store(meeting.store_address, timeout=rank.COLLECTIVE_TIMEOUT)
            rank.run_in_group(compare_then_run, (), gpu, store=store, rank=task.rank, world_size=task.size)

    def _run_ranks(
        self, meeting: rendezvous.Meeting, function: Callable[..., object], args: tuple[Any, ...], graceful: bool
    ) -> None:
        context = multiprocessing.get_context("spawn")
        with _handling_interrupts(signal.SIG_IGN, [signal.SIGHUP]):  # This starts multiprocessing's resource tracker.
            failures = context.SimpleQueue()
        job = rank.Assignment(
            function=function,
            args=args,
            nodes=self.nodes,
            node=meeting.node,
            ranks_per_node=self.ranks_per_node,
            use_gpus=self.use_gpus,
            place_on_machine=meeting.place_on_machine,
            store_address=meeting.store_address,
            interface=links.interface_of(meeting.local_ip),
            stops_gracefully=graceful,
            launcher_pid=os.getpid(),
            beats=context.RawArray("q", self.ranks_per_node + 1),
            time_limits=context.RawArray("d", self.ranks_per_node),
            failures=failures,
        )
        processes: list[Any] = []
        watchdog = Watchdog(meeting, job, processes)
        with _handling_interrupts(watchdog.interrupt):
            try:
                # The ranks inherit this, so that no signal hits them during their imports.
                with _handling_interrupts(signal.SIG_IGN, rank.TERMINAL_SIGNALS):
                    processes += spawn(rank.run_spawned, (job,), self.ranks_per_node, join=False).processes
                watchdog.watch()
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join(10)


@contextmanager
def _handling_interrupts(
    handler: Any, numbers: Sequence[int] = (*rank.TERMINAL_SIGNALS, signal.SIGTERM)
) -> Iterator[None]:
    """A function for `handler` gets the signal's number."""
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup, a run is meant to outlive its terminal.
        numbers = [number for number in numbers if number != signal.SIGHUP]
    action = (lambda number, _: handler(number)) if callable(handler) else handler
    earlier = {number: signal.signal(number, action) for number in numbers}
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)
