"""Keeping a run's work when its data fails in mid-run.

Saving needs every rank, but the others are already inside the step. So the rank whose data failed goes through the
step with its last good batch, and all ranks learn of the failure before any weight changes. Nodes that take local steps
learn of it before their next merge, and save the copy that they hold of the last one.
"""

from collections.abc import Callable, Iterator, Sequence

from fastload.errors import FastloadError
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.parallel.topology import Topology


class DataFailure(FastloadError):
    """All ranks raise it together, before they apply `step`."""

    def __init__(self, step: int, *lines: str) -> None:
        super().__init__(*lines)
        self.step = step


class FailureGuard:
    def __init__(self, batches: Iterator[MicroBatch], topology: Topology) -> None:
        self._batches, self._topology = batches, topology
        self._last_good: MicroBatch | None = None
        self._error: FastloadError | None = None
        self._has_any_failed: Callable[[], Sequence[float]] = lambda: [False]

    def take(self, count: int, ends_in_merge: bool) -> Iterator[MicroBatch]:
        """One step's micro-batches. Before a merge, the ranks count their failures while they compute the last."""
        for left in reversed(range(count)):
            batch = self._next()
            if left == 0 and ends_in_merge:
                self._has_any_failed = self._topology.start_max(self._error is not None)
            yield batch

    def raise_any_failure(self, step: int) -> None:
        """Raises if the last count found that some rank's data had failed. All ranks must call this."""
        if self._has_any_failed()[0]:
            raise DataFailure(step, *next(filter(None, self._topology.gather(self._error and self._error.lines))))

    def _next(self) -> MicroBatch:
        if self._error is None:
            try:
                self._last_good = next(self._batches)
            except FastloadError as error:
                if self._last_good is None:
                    raise
                self._error = error
        assert self._last_good is not None
        return self._last_good
