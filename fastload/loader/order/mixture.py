"""The order of a mixture: which source each position draws from, and which of its samples.

The epochs are laid end to end as one stream. How many draws a source has had before any place in it is a formula, and
its draws go through its samples pass after pass. So here too a position is all that resuming needs.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fastload.loader.order.shuffle import Order
from fastload.randomness import branches, derive_key

Integers = NDArray[np.int64]
# A tree is a source's number, or the first branch's share of the draws and the two branches.
Tree = int | tuple[float, "Tree", "Tree"]


@dataclass(frozen=True)
class MixedOrder(Order):
    """With `lanes` it is paged: the draws of each window are dealt so that a range of slots reads long runs."""

    repeats_samples: ClassVar[bool] = True

    counts: tuple[int, ...]
    weights: tuple[float, ...]
    orders: tuple[Order, ...]  # A source's passes are the epochs of its own order.
    seed: int
    epoch_samples: int  # The samples that `drop_last` leaves out of an epoch are the first of the next.
    lanes: int = 0
    window_steps: int = 0
    _last_window: dict[int, Integers] = field(default_factory=dict, init=False, compare=False)

    def samples(self, epoch: int, start: int, stop: int) -> Integers:
        first, stop = (epoch * self.epoch_samples + position for position in (start, max(start, stop)))
        if not self.lanes or first == stop:
            return self._drawn(first, stop)
        size = self.lanes * self.window_steps
        windows = range(first // size, (stop - 1) // size + 1)
        return np.concatenate([self._window(n)[max(first - n * size, 0) : stop - n * size] for n in windows])

    def window(self, epoch: int, position: int) -> int | None:
        return (epoch * self.epoch_samples + position) // (self.lanes * self.window_steps) if self.lanes else None

    def _window(self, number: int) -> Integers:
        if (samples := self._last_window.get(number)) is None:
            size = self.lanes * self.window_steps
            samples = self._drawn(number * size, (number + 1) * size)
            self._last_window.clear()
            self._last_window[number] = samples
        return samples

    def _drawn(self, first: int, stop: int) -> Integers:
        samples, offsets = np.empty(stop - first, np.int64), np.cumsum([0, *self.counts])
        for source, first_draw, places in _share_out(self._tree, first, np.arange(first, stop)):
            count = self.counts[source]
            while len(places):
                passes, start = divmod(first_draw, count)
                own, places = np.split(places, [count - start])
                drawn = self.orders[source].samples(passes, start, start + len(own))
                samples[self._by_lane(own) - first] = offsets[source] + drawn
                first_draw += len(own)
        return samples

    def _by_lane(self, places: Integers) -> Integers:
        """Deals a window's draws lane after lane, and shuffles them within each.

        They all belong to one pass, so no sample leaves its pass.
        """
        if not self.lanes:
            return places
        luck = branches(np.array([derive_key(self.seed, "mixture")]), places)
        return places[np.lexsort((luck, places % self.lanes))]

    @cached_property
    def _tree(self) -> Tree:
        return _lightest_first(self.weights)


def _lightest_first(weights: Sequence[float]) -> Tree:
    """Each fork strays from its share by less than one draw, and a branch inherits only its share of that.

    Joining the two lightest branches again and again, as Huffman does, keeps those shares small.
    """
    heap: list[tuple[float, int, Tree]] = [(weight, source, source) for source, weight in enumerate(weights)]
    heapq.heapify(heap)
    while len(heap) > 1:
        (light, number, first), (heavy, _, second) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, number, (light / (light + heavy), first, second)))
    return heap[0][2]


def _share_out(tree: Tree, first_draw: int, places: Integers) -> Iterator[tuple[int, int, Integers]]:
    """For each source that has some of these draws: how many it has had before, and their places in the stream."""
    if not len(places):
        return
    if isinstance(tree, int):
        yield tree, first_draw, places
        return
    share, first, second = tree
    # This is how many of all draws so far have gone to the first branch, before and after each of these.
    had = np.floor(np.arange(first_draw, first_draw + len(places) + 1) * share + 0.5).astype(np.int64)
    goes_first = had[1:] > had[:-1]
    yield from _share_out(first, int(had[0]), places[goes_first])
    yield from _share_out(second, first_draw - int(had[0]), places[~goes_first])
