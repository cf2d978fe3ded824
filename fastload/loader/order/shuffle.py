"""Which sample stands at each position of an epoch, computed from the seed with no stored permutation.

A step takes the next `global batch` positions, and ranks split them in rank order. So the order never depends on
the number of ranks, and a position is all that resuming needs.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fastload.jit import routine
from fastload.loader.native import loading
from fastload.loader.native.memory import pointer
from fastload.randomness import below, branch, derive_key, permuted

ORDERS = ("random", "paged", "sequential")


class Order:
    repeats_samples: ClassVar[bool] = False  # If true, a sample may come more than once in an epoch.

    def samples(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        """The samples at positions [start, stop)."""
        raise NotImplementedError

    def window(self, epoch: int, position: int) -> int | None:
        """Gives the number of the window that a position lies in, or None if the order is not paged."""
        return None


class SequentialOrder(Order):
    def samples(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        return np.arange(start, stop, dtype=np.int64)


@dataclass(frozen=True)
class RandomOrder(Order):
    count: int
    seed: int

    def samples(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        positions = np.arange(start, stop, dtype=np.int64)
        _shuffle(positions, derive_key(self.seed, "order", epoch), self.count, 0, 0, 0)
        return positions


@dataclass(frozen=True)
class PagedOrder(Order):
    """A shuffle that reads the file in long runs, each of them on one node only.

    The file is cut into runs of neighbouring samples, which are shuffled and dealt to `lanes`, one lane for each
    slot of the global batch. A lane shuffles its samples `window_steps` at a time. Any rank owns a range of slots,
    so it reads only its own lanes' runs, and every batch draws on as many places in the file as it has samples.
    """

    count: int
    seed: int
    lanes: int
    window_steps: int
    run_samples: int
    # None means that the samples already lie in the file in the order of their indices.
    by_offset: NDArray[np.int64] | None = field(default=None, compare=False)

    def samples(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        positions = np.arange(start, stop, dtype=np.int64)
        key = derive_key(self.seed, "paged order", epoch)
        _shuffle(positions, key, self.count, self.lanes, self.window_steps, self.run_samples)
        return positions if self.by_offset is None else self.by_offset[positions]

    def window(self, epoch: int, position: int) -> int:
        return position // (self.lanes * self.window_steps)


def _shuffle(positions: NDArray[np.int64], *arguments: int) -> None:
    loading.load([shuffle])
    shuffle(positions.ctypes.data, len(positions), *arguments)


@routine
def shuffle(address: int, length: int, key: int, count: int, lanes: int, window_steps: int, run_samples: int) -> int:
    """Replaces each of the positions at `address` by the sample that stands there. With no lanes, it shuffles fully."""
    positions = pointer(address, np.int64)
    for row in range(length):
        position = positions[row]
        if lanes == 0:
            positions[row] = permuted(key, position, count)
            continue
        steps, step, lane = count // lanes, position // lanes, position % lanes
        if step < steps:
            first = step - step % window_steps
            window = window_steps if first + window_steps < steps else steps - first
            position = lane * steps + first + permuted(branch(branch(key, 2 + lane), first), step - first, window)
        run, runs = position // run_samples, count // run_samples
        if run < runs:
            position += (permuted(branch(key, 0), run, runs) - run) * run_samples
        # Rotating gives each epoch other borders between runs, and other samples in a last short batch.
        positions[row] = (position + below(key, 1, count)) % count
    return 0
