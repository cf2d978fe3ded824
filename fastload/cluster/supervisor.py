"""Running a node's ranks, and running them anew after a fault or when nodes leave and join.

Ranks are started afresh for each meeting, as torchrun's are. That needs nothing of a process group that has failed.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, NoReturn

from torch.multiprocessing.spawn import spawn

from fastload.cluster import importable, rank, sockets
from fastload.cluster.interrupts import handling_interrupts
from fastload.cluster.meeting import Hello, Meeting
from fastload.cluster.rendezvous import Rendezvous
from fastload.cluster.watchdog import JobFault, Watchdog
from fastload.errors import FastloadError
from fastload.terminal import say, warn

_MOST_SETBACKS = 2  # Under --min-nodes, a fault that keeps coming back before any step gets this many more tries.


class Work(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]
    names_from_main: list[str]
    stops_gracefully: bool
    ranks_per_node: int
    use_gpus: bool


class Supervisor:
    def __init__(self, work: Work, rendezvous: Rendezvous, hello: Hello, max_restarts: int, signals: list[int]) -> None:
        """It adds to `signals` those that interrupt the job."""
        self._work, self._rendezvous, self._max_restarts, self._signals = work, rendezvous, max_restarts, signals
        self._most_nodes, self._is_elastic = hello.nodes, hello.min_nodes is not None
        self._restarts = self._setbacks = 0

    def run(self) -> None:
        while True:
            with closing(self._meet()) as meeting:
                assignment = self._assignment(meeting)
                try:
                    if not self._run_ranks(meeting, assignment) or self._signals:
                        return
                    self._setbacks = 0
                except JobFault as fault:
                    self._decide(fault, meeting, assignment.signals.progress)

    def _meet(self) -> Meeting:
        def give_up(number: int) -> NoReturn:  # Unlike the signal itself, an error lets the caller save what it holds.
            self._signals.append(number)
            raise FastloadError("Interrupted while waiting for the other nodes.")

        with handling_interrupts(give_up if self._is_elastic and self._rendezvous.has_met else None):
            meeting = self._rendezvous.meet(self._setbacks)
        if self._is_elastic:
            say(f"Training on {meeting.nodes} of {self._most_nodes} nodes. This is node {meeting.node}.")
        return meeting

    def _decide(self, fault: JobFault, meeting: Meeting, has_progressed: bool) -> None:
        """Raises the fault, unless this node is to try again."""
        if self._signals:
            raise fault
        if not self._is_elastic:
            if self._restarts == self._max_restarts:
                raise fault
            self._restarts += 1
            warn(*fault.lines, f"Restart {self._restarts} of {self._max_restarts}.")
            return
        self._setbacks = 0 if has_progressed else meeting.setbacks + (not fault.failure.is_lost_node)
        if self._setbacks > max(_MOST_SETBACKS, self._max_restarts):
            raise FastloadError(*fault.lines, f"The job has failed {self._setbacks} times in a row before any step.")
        if fault.failure.culprit == meeting.node != 0 and not has_progressed:
            raise FastloadError(*fault.lines, "This node cannot take a step, so it leaves the job to the others.")
        warn(*fault.lines, "The nodes meet again.")

    def _assignment(self, meeting: Meeting) -> rank.Assignment:
        work, context = self._work, multiprocessing.get_context("spawn")
        # The queue starts multiprocessing's resource tracker, which must outlive a closed terminal.
        with handling_interrupts(signal.SIG_IGN, [signal.SIGHUP]):
            failures = context.SimpleQueue()
        return rank.Assignment(
            check=importable.CheckedOnArrival(work.names_from_main, failures),
            function=work.function,
            args=work.args,
            nodes=meeting.nodes,
            node=meeting.node,
            ranks_per_node=work.ranks_per_node,
            use_gpus=work.use_gpus,
            place_on_machine=meeting.place_on_machine,
            store_address=meeting.store_address,
            interface=sockets.interface_of(meeting.local_ip),
            stops_gracefully=work.stops_gracefully,
            launcher_pid=os.getpid(),
            beats=context.RawArray("q", work.ranks_per_node),
            signals=context.RawValue(rank.Signals),
            have_returned=context.RawArray("b", work.ranks_per_node),
            time_limits=context.RawArray("d", work.ranks_per_node),
            failures=failures,
        )

    def _run_ranks(self, meeting: Meeting, assignment: rank.Assignment) -> bool:
        """Returns whether the nodes are to meet again."""
        processes: list[Any] = []
        watchdog = Watchdog(meeting, assignment, processes, self._rendezvous.answer_latecomers, self._is_elastic)

        def interrupt(number: int) -> None:
            self._signals.append(number)
            watchdog.interrupt(number)

        with handling_interrupts(interrupt):
            try:
                # The ranks inherit the ignoring of these signals, so that none interrupts their imports.
                with handling_interrupts(signal.SIG_IGN, rank.TERMINAL_SIGNALS):
                    processes += spawn(rank.run_spawned, (assignment,), assignment.ranks_per_node, join=False).processes
                return watchdog.watch()
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join(10)
