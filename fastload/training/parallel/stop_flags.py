"""Agreeing on when to save and when to stop, without a wait in the step."""

import time
from collections.abc import Callable, Sequence

from fastload.cluster.rank import stop_requested
from fastload.training.parallel.topology import Topology


class StopFlags:
    """A flag that any rank sends is received at the next merge. `stop` and `save` are alike on all ranks."""

    def __init__(self, topology: Topology, save_interval_s: float) -> None:
        self._topology, self._save_interval_s = topology, save_interval_s
        self._in_flight: Callable[[], Sequence[bool]] | None = None
        self._saved_at = time.monotonic()
        self.stop = self.save = False

    def send(self) -> None:
        is_due = not self.save and time.monotonic() - self._saved_at > self._save_interval_s
        self._in_flight = self._topology.start_any(stop_requested.is_set(), is_due)

    def receive(self) -> None:
        if self._in_flight:
            stop, save = self._in_flight()
            self.stop, self.save, self._in_flight = self.stop or stop, self.save or save, None

    def saved(self) -> None:
        self.save, self._saved_at = False, time.monotonic()
