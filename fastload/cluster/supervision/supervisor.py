"""Running a node's ranks, and running them anew after a fault or when nodes leave and join.

Ranks are started afresh for each meeting, as torchrun's are. That needs nothing of a process group that has failed.
"""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from torch.multiprocessing.spawn import spawn

from fastload.cluster import importable, rank
from fastload.cluster.rendezvous import sockets
from fastload.cluster.rendezvous.membership import Hello, Meeting
from fastload.cluster.rendezvous.rendezvous import Rendezvous
from fastload.cluster.signals import Interrupts, holding_back_interrupts
from fastload.cluster.supervision.watchdog import JobFault, Watchdog
from fastload.errors import FastloadError
from fastload.terminal import say, warn
from fastload.wording import caller

_MOST_SETBACKS = 2  # Under --min-nodes, a fault that keeps coming back before any step gets this many more tries.


class Work(NamedTuple):
    function: Callable[..., object]
    args: tuple[Any, ...]
    names_from_main: list[str]
    stops_gracefully: bool
    ranks_per_node: int
    use_gpus: bool


class Supervisor:
    def __init__(
        self, work: Work, rendezvous: Rendezvous, hello: Hello, max_restarts: int, interrupts: Interrupts
    ) -> None:
        """The caller heeds the `interrupts`."""
        self._work, self._rendezvous, self._max_restarts, self._interrupts = work, rendezvous, max_restarts, interrupts
        self._most_nodes, self._is_elastic = hello.nodes, hello.min_nodes is not None
        self._restarts = self._setbacks = 0

    def run(self) -> None:
        while True:
            with closing(self._meet()) as meeting:
                assignment = self._assignment(meeting)
                try:
                    if not self._run_ranks(meeting, assignment) or self._interrupts.number:
                        self._interrupts.came_too_late = assignment.signals.done or not self._work.stops_gracefully
                        return
                    self._setbacks = 0
                except JobFault as fault:
                    self._decide(fault, meeting, assignment.signals.progress)

    def _meet(self) -> Meeting:
        with self._interrupts.ending_the_wait():
            meeting = self._rendezvous.meet(self._setbacks)
        if self._is_elastic:
            say(f"Training on {meeting.nodes} of {self._most_nodes} nodes. This is node {meeting.node}.")
        return meeting

    def _decide(self, fault: JobFault, meeting: Meeting, has_progressed: bool) -> None:
        """Raises the fault, unless this node is to try again."""
        if self._interrupts.number:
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
        # The queue starts multiprocessing's resource tracker, which must outlive a signal to the process group.
        with holding_back_interrupts():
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
            caller=caller(),
            beats=context.RawArray("q", work.ranks_per_node),
            signals=context.RawValue(rank.Signals),
            have_returned=context.RawArray("b", work.ranks_per_node),
            time_limits=context.RawArray("d", work.ranks_per_node),
            failures=failures,
        )

    def _run_ranks(self, meeting: Meeting, assignment: rank.Assignment) -> bool:
        """Returns whether the nodes are to meet again."""
        processes: list[Any] = []
        latecomers = self._rendezvous.answer_latecomers
        watchdog = Watchdog(meeting, assignment, processes, latecomers, self._is_elastic, self._interrupts)
        try:
            with holding_back_interrupts():  # A signal must not kill a rank that is still importing.
                processes += spawn(rank.run_spawned, (assignment,), assignment.ranks_per_node, join=False).processes
            return watchdog.watch()
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join(10)
