"""Agreeing on when to save and when to stop, without a wait in the step."""

import time
from collections.abc import Callable, Sequence

from fastload.cluster.rank import stop_requested
from fastload.training.parallel.topology import Topology


class StopFlags:
    """A flag that any rank sends is received at the next merge. What is received is alike on all ranks."""

    def __init__(self, topology: Topology, save_interval_s: float) -> None:
        self._topology, self._save_interval_s = topology, save_interval_s
        self._in_flight: Callable[[], Sequence[float]] | None = None
        self._saved_at = time.monotonic()
        self.stop = self.save = False
        self.timings: Sequence[float] = ()  # These are the largest of any rank, if some came with the last merge.

    def send(self, timings: Sequence[float]) -> None:
        is_due = not self.save and time.monotonic() - self._saved_at > self._save_interval_s
        self._in_flight = self._topology.start_max(stop_requested.is_set(), is_due, *timings)

    def receive(self) -> None:
        stop, save, *self.timings = self._in_flight() if self._in_flight else (False, False)
        self.stop, self.save, self._in_flight = self.stop or bool(stop), self.save or bool(save), None

    def saved(self) -> None:
        self.save, self._saved_at = False, time.monotonic()
