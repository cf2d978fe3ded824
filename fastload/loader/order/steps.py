"""Which positions of an epoch each rank takes at each step."""

import math
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Steps:
    """The steps from the position `start` to the end of an epoch of `count` samples.

    All ranks take equally many steps, since a collective would wait for a missing one. No batch is empty, since its
    mean would be NaN. Without `drop_last`, the ranks therefore split the last global batch evenly. If that has fewer
    samples than there are ranks, it is first evened out with the one before it.

    With `pads`, the last global batch is instead filled up until all ranks have equally many samples.
    """

    start: int
    count: int
    batch_size: int
    world_size: int
    drop_last: bool
    pads: bool = False

    def __len__(self) -> int:
        return len(self._whole_starts) + len(self._last_batches)

    def positions(self, step: int) -> range:
        """The positions of a step's global batch."""
        if step < len(self._whole_starts):
            return range(self._whole_starts[step], self._whole_starts[step] + self._global_batch)
        return self._last_batches[step - len(self._whole_starts)]

    def start_of(self, step: int) -> int:
        """The position at which a step begins, or the epoch's end if there is no such step."""
        return self.positions(step).start if step < len(self) else self.count

    def positions_of_rank(self, step: int, rank: int) -> range:
        """Those from `count` on are padding."""
        positions = self.positions(step)
        size, larger_ranks = divmod(len(positions), self.world_size)
        if self.pads and larger_ranks:
            size, larger_ranks = size + 1, 0
        first = positions.start + rank * size + min(rank, larger_ranks)
        return range(first, first + size + (rank < larger_ranks))

    @property
    def _global_batch(self) -> int:
        return self.batch_size * self.world_size

    @cached_property
    def _whole_starts(self) -> range:
        end = self._last_batches[0].start if self._last_batches else self.count
        return range(self.start, end - self._global_batch + 1, self._global_batch)

    @cached_property
    def _last_batches(self) -> list[range]:
        """The global batches that do not have the usual size."""
        left_over = (self.count - self.start) % self._global_batch
        if self.drop_last or not left_over:
            return []
        if self.pads or left_over >= self.world_size:
            return [range(self.count - left_over, self.count)]
        earlier = self.count - left_over - self._global_batch
        if earlier < self.start:  # The epoch was resumed on more ranks than it has samples left, so some come again.
            return [range(max(self.count - self.world_size, 0), self.count)]
        if self.batch_size == 1:  # The earlier batch has no sample to spare, so it takes the rest in.
            return [range(earlier, self.count)]
        middle = math.ceil((earlier + self.count) / 2)
        return [range(earlier, middle), range(middle, self.count)]
