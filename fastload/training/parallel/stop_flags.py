"""Agreeing on when to save and when to stop, without a wait in the step."""

import time
from typing import Any

import torch
import torch.distributed as dist

from fastload.cluster.rank import stop_requested
from fastload.training.parallel.topology import Topology


class StopFlags:
    """Any rank's vote counts at the next merge. `stop` and `save` stay set, alike on all ranks, until `saved`."""

    def __init__(self, topology: Topology, save_interval_s: float) -> None:
        self._topology, self._save_interval_s = topology, save_interval_s
        self._votes = torch.zeros(2)
        self._counting: Any = None
        self._saved_at = time.monotonic()
        self.stop = self.save = False

    def count(self) -> None:
        self.finish()
        self.stop, self.save = self.stop or bool(self._votes[0]), self.save or bool(self._votes[1])
        self._votes = torch.zeros(2)

    def cast(self) -> None:
        due = not self.save and time.monotonic() - self._saved_at > self._save_interval_s
        self._votes = torch.tensor([stop_requested.is_set(), due], dtype=torch.float32)
        if self._topology.world_size > 1:
            self._counting = dist.all_reduce(self._votes, group=self._topology.control_group, async_op=True)

    def saved(self) -> None:
        self.save, self._saved_at = False, time.monotonic()

    def finish(self) -> None:
        """Waits for the votes that are on their way."""
        if self._counting:
            self._counting.wait()
