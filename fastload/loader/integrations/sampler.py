"""The Loader's order for a plain DataLoader."""

from collections.abc import Iterator, Sized

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from fastload.errors import require_integer
from fastload.loader.order.ranks import Ranks, step_starts
from fastload.loader.order.shuffle import Order, RandomOrder, SequentialOrder


class RankAwareSampler(DistributedSampler[int]):
    """Gives a plain DataLoader the Loader's order, in place of DistributedSampler. Give both the same `batch_size`.

    The ranks' batches, joined in rank order, do not depend on the number of ranks. Each loop is the next epoch;
    `set_epoch` chooses one. With `drop_last=False`, a rank whose last batch would be shorter than the first rank's
    is padded with samples from the epoch's start, and `padding` marks them.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        batch_size: int = 64,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        # The base class only tells Lightning and Fabric not to split the samples among the ranks again.
        self.batch_size = require_integer("batch_size", batch_size, 1)
        self._ranks, self._count, self.drop_last = Ranks(rank, world_size), len(dataset), drop_last
        len(self)  # This reports a batch that is too large now, not in the first loop.
        seed = require_integer("seed", seed, -(2**63), 2**64)
        self._order: Order = RandomOrder(self._count, seed) if shuffle else SequentialOrder()
        self._epoch = 0

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.world_size

    num_replicas = world_size

    def __len__(self) -> int:
        starts = self._first_rank_starts
        return (len(starts) - 1) * self.batch_size + len(self._positions(starts[-1])) if starts else 0

    def __iter__(self) -> Iterator[int]:
        # This must be a generator, because a DataLoader with workers calls iter() twice for each loop and reads only
        # one.
        epoch = self._epoch
        self._epoch += 1
        for positions in map(self._positions, self._first_rank_starts):
            yield from self._order.samples(epoch, positions.start, min(positions.stop, self._count)).tolist()
            for position in range(max(positions.start, self._count), positions.stop):
                yield int(self._order.samples(epoch, position % self._count, position % self._count + 1)[0])

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next loop's epoch."""
        self._epoch = require_integer("epoch", epoch, 0)

    @property
    def padding(self) -> NDArray[np.bool_]:
        """Says for each of this rank's positions whether it is padding. That is the same in every epoch."""
        flags = np.zeros(len(self), np.bool_)
        if len(flags):
            last = self._positions(self._first_rank_starts[-1])
            flags[-len(last) :] = np.array(last) >= self._count
        return flags

    @property
    def _first_rank_starts(self) -> range:
        return step_starts(self._count, self.batch_size, self.world_size, self.drop_last)

    def _positions(self, step_start: int) -> range:
        start = step_start + self.rank * self.batch_size
        return range(start, start + min(self.batch_size, self._count - step_start))
