"""What the pipeline is asked to load."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.loader.io.locations import Located
from fastload.loader.order.shuffle import Order


class Request(NamedTuple):
    epoch: int
    indices: NDArray[np.int64]
    order: Order | None = None  # The samples stand in this order, from the position `start` on.
    start: int = 0

    @classmethod
    def at(cls, order: Order, epoch: int, start: int, stop: int) -> "Request":
        return cls(epoch, order.samples(epoch, start, stop), order, start)

    @property
    def window(self) -> tuple[int, int] | None:
        """The requests of one window of a paged order share this, and are read together."""
        number = self.order.window(self.epoch, self.start) if self.order else None
        return None if number is None else (self.epoch, number)

    def alone(self) -> "Needed":
        return Needed(self.epoch, self.indices, self._keys(self.indices, self.start), slice(None), self.window)

    def in_whole_pairs(self, count: int) -> "Needed":
        """The samples with their partners for mixing.

        Positions 0 and 1 of an epoch are partners, as are 2 and 3, and so on, however the batches are split. The last
        of an odd number is its own partner.
        """
        own, before = len(self.indices), self.start % 2
        if not own:
            return self.alone()
        indices, stop = self.indices, self.start + own
        if self.order and (before or stop % 2):
            indices = self.order.samples(self.epoch, self.start - before, min(stop + stop % 2, count))
        keys = self._keys(indices, self.start - before)
        if len(indices) % 2:
            indices, keys = np.append(indices, indices[-1:]), np.append(keys, keys[-1:])
        return Needed(self.epoch, indices, keys, slice(before, before + own), self.window)

    def _keys(self, indices: NDArray[np.int64], start: int) -> NDArray[np.int64]:
        """A sample that comes twice in an epoch must not get the same crops twice, so there its position is its key."""
        return np.arange(start, start + len(indices)) if self.order and self.order.repeats_samples else indices


class Needed(NamedTuple):
    """The samples to render for a request."""

    epoch: int
    indices: NDArray[np.int64]
    keys: NDArray[np.int64]  # With the seed and the epoch, these decide each sample's random choices.
    own: slice  # The batch keeps these. The others are partners for mixing.
    window: tuple[int, int] | None


class Ready(NamedTuple):
    """A request whose bytes the workers can read, so that they can start on it."""

    needed: Needed
    located: Located
