"""`launch`: one process per GPU on every node, with no scheduler."""

import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from fastload import __version__
from fastload.cluster import importable, outside, rank, rendezvous, sockets
from fastload.cluster.interrupts import handling_interrupts
from fastload.cluster.placement import place
from fastload.cluster.store import open_store
from fastload.cluster.watchdog import JobFault, Watchdog
from fastload.errors import UsageError, require_integer
from fastload.hardware.torch_build import usable_gpus
from fastload.keywords import naming_keywords
from fastload.terminal import say, warn

JOIN_TIMEOUT_S = 900


@naming_keywords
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
    joins their ranks instead of spawning. It raises FastloadError on every node if any rank fails. A function that was
    defined interactively can run on one rank only.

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
        may_share_process: bool = False,
    ) -> None:
        """With `may_share_process`, a job of one rank runs in this process, where nothing watches over it."""
        self._max_restarts = require_integer("--max-restarts", max_restarts, 0)
        self._join_timeout_s = join_timeout_s
        # `gpu_problem` says why torch cannot use this machine's GPUs, if it cannot.
        gpus, self.gpu_problem = usable_gpus() if use_gpus else (0, None)
        self.use_gpus = gpus > 0
        self.nodes, self._node_rank, self.ranks_per_node, addr, self._task = place(
            nodes, addr, node_rank, procs_per_node, gpus
        )
        self.world_size = dist.get_world_size() if dist.is_initialized() else self.nodes * self.ranks_per_node
        self._address = sockets.resolve(addr) if addr and not dist.is_initialized() else None
        self._shares_process = may_share_process and self.world_size == 1 and not max_restarts
        self._signals: list[int] = []  # These signals have asked the job to stop.
        self._warn_of_idle_gpus(gpus)

    @property
    def speaks(self) -> bool:
        """True once on each node, also where another launcher runs this command for every rank."""
        return not (self._task and self._task.local_rank)

    def say(self, *lines: str) -> None:
        if self.speaks:
            say(*lines)

    def warn_of_unused_gpus(self) -> None:
        if self.gpu_problem:
            self.say(*f"Warning: running on the CPU. {self.gpu_problem}".splitlines())

    def pass_on_interrupt(self) -> None:
        """A job that was asked to stop has saved. The program around it must not go on as if it had finished."""
        if self._signals:
            signal.raise_signal(self._signals[0])

    def run(
        self,
        function: Callable[..., object],
        args: tuple[Any, ...],
        facts: Mapping[str, Any] | None = None,
        stops_gracefully: bool = False,
    ) -> None:
        """`facts` must be equal on all nodes. A function that `stops_gracefully` polls `rank.stop_requested`."""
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
        }
        if self._task or self._shares_process:
            return self._run_in_this_process(function, args, shared, stops_gracefully)
        try:
            names = importable.names_from_main(function, args)
        except UsageError:
            if self.world_size > 1 or self._max_restarts:
                raise
            return self._run_in_this_process(function, args, shared, stops_gracefully)
        for restart in range(self._max_restarts + 1):
            try:
                with closing(self._meet(self.nodes, shared, again=restart > 0)) as meeting:
                    self._node_rank = meeting.node
                    return self._run_ranks(meeting, function, args, names, stops_gracefully)
            except JobFault as fault:
                if restart == self._max_restarts:
                    raise
                warn(*fault.lines, f"Restart {restart + 1} of {self._max_restarts}.")

    def _warn_of_idle_gpus(self, gpus: int) -> None:
        if self._task and gpus > self._task.local_size:
            self.say(
                f"Warning: {gpus - self._task.local_size} of {gpus} GPUs stay idle. Have {self._task.launcher} start "
                f"{gpus} tasks on each node, or one."
            )

    def _run_in_this_process(
        self, function: Callable[..., object], args: tuple[Any, ...], facts: dict[str, Any], graceful: bool
    ) -> None:
        def request_stop(number: int) -> None:
            if self._signals and number == signal.SIGINT and not self._task:
                raise KeyboardInterrupt
            self._signals.append(number)
            rank.stop_requested.set()

        rank.stop_requested.clear()
        with handling_interrupts(request_stop if graceful else None):
            if self._task:
                self._run_as_rank(self._task, function, args, facts)
            else:
                rank.run_alone(function, args, torch.cuda.current_device() if self.use_gpus else None)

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

        gpus = torch.cuda.device_count() if self.use_gpus else 0  # A scheduler may show each task only its own.
        gpu = task.local_rank % gpus if gpus else None
        if task.launcher == "torchrun":
            rank.take_place(
                task.rank, task.size, task.local_rank, task.local_size, sockets.interface_towards(task.address)
            )
            return rank.run_in_group(compare_then_run, (), gpu)
        with closing(self._meet(task.size, {})) as meeting:
            rank.take_place(
                task.rank, task.size, task.local_rank, task.local_size, sockets.interface_of(meeting.local_ip)
            )
            store = open_store(meeting.store_address, timeout=rank.COLLECTIVE_TIMEOUT)
            rank.run_in_group(compare_then_run, (), gpu, store=store, rank=task.rank, world_size=task.size)

    def _run_ranks(
        self,
        meeting: rendezvous.Meeting,
        function: Callable[..., object],
        args: tuple[Any, ...],
        names_from_main: list[str],
        graceful: bool,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        # The queue starts multiprocessing's resource tracker, which must outlive a closed terminal.
        with handling_interrupts(signal.SIG_IGN, [signal.SIGHUP]):
            failures = context.SimpleQueue()
        assignment = rank.Assignment(
            check=importable.CheckedOnArrival(names_from_main, failures),
            function=function,
            args=args,
            nodes=self.nodes,
            node=meeting.node,
            ranks_per_node=self.ranks_per_node,
            use_gpus=self.use_gpus,
            place_on_machine=meeting.place_on_machine,
            store_address=meeting.store_address,
            interface=sockets.interface_of(meeting.local_ip),
            stops_gracefully=graceful,
            launcher_pid=os.getpid(),
            beats=context.RawArray("q", self.ranks_per_node + 1),
            time_limits=context.RawArray("d", self.ranks_per_node),
            failures=failures,
        )
        processes: list[Any] = []
        watchdog = Watchdog(meeting, assignment, processes)

        def interrupt(number: int) -> None:
            self._signals.append(number)
            watchdog.interrupt(number)

        with handling_interrupts(interrupt):
            try:
                # The ranks inherit the ignoring of these signals, so that none interrupts their imports.
                with handling_interrupts(signal.SIG_IGN, rank.TERMINAL_SIGNALS):
                    processes += spawn(rank.run_spawned, (assignment,), self.ranks_per_node, join=False).processes
                watchdog.watch()
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join(10)
