"""De-duplication by cosine. From the best image down, each stays unless it is close to one that has stayed.

So every dropped image is close to one that stays, and a chain of images that each resemble the next does not shrink
to one. To do that with large products, the better half is settled first. What stays of it then drops its copies from
the other half, and the rest of that half is settled in the same way. A dropped image is never compared again, so many
copies of one image cost less than as many different ones.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from fastload.hardware.products import linear
from fastload.inference import neighbours
from fastload.inference.inputs import Indices
from fastload.inference.neighbours import Pairs, Points
from fastload.selection.reordering import reordered
from fastload.terminal import progress
from fastload.wording import counted

_MOST_AT_ONCE = 2048  # So many are compared all with all, and settled one by one.


def find_copies(
    points: Points, pixels: Indices, threshold: float, devices: Sequence[torch.device], scratch: Path
) -> tuple[Pairs, bool]:
    """Pairs each copy, as the second, with an image that stays. It also says whether the search was exact.

    The image with the most `pixels` is the best, and of equal ones the earliest.
    """
    order = np.argsort(-pixels, kind="stable")
    rows = reordered(points, order, scratch / "by-size.f32")
    try:
        ranked, _ = neighbours.prepared(rows, None, devices)
        with progress(len(points), passing=True) as show:
            settler = _Settler(len(points), threshold, devices, show)
            settler.settle(ranked)
    finally:
        rows.path.unlink()
    copies, by_rank = np.flatnonzero(settler.originals >= 0), points.indices[order]
    return Pairs(by_rank[settler.originals[copies]], by_rank[copies], settler.cosines[copies]), ranked.cells is None


class _Settler:
    """Images go by their rank here, and 0 is the best."""

    def __init__(
        self, count: int, threshold: float, devices: Sequence[torch.device], show: Callable[[int, str], None]
    ) -> None:
        self._threshold, self._devices, self._show = threshold, devices, show
        self.originals, self.cosines = np.full(count, -1), np.zeros(count, np.float32)
        self._stayed = self._dropped = 0

    def settle(self, points: Points) -> None:
        """None of the points may be close to a better one that stays, other than among themselves."""
        if len(points) <= _MOST_AT_ONCE:
            self._settle_one_by_one(points)
            return
        better, worse = points[: len(points) // 2], points[len(points) // 2 :]
        self.settle(better)
        for _, pairs in neighbours.search(self._left(better), worse, self._threshold, self._devices, partners=1):
            self.originals[pairs.second], self.cosines[pairs.second] = pairs.first, pairs.scores
            self._count(stayed=0, dropped=len(pairs.second))
        self.settle(self._left(worse))

    def _left(self, points: Points) -> Points:
        return points[self.originals[points.indices] < 0]

    def _settle_one_by_one(self, points: Points) -> None:
        if not len(points):
            return
        vectors = points.load().to(self._devices[0])
        cosines = linear(vectors, vectors).cpu().numpy()
        is_close_and_later = np.triu(cosines > self._threshold - neighbours.ROUNDING, 1)
        stays = np.ones(len(points), bool)
        for place in np.flatnonzero(is_close_and_later.any(1)):
            if stays[place]:
                copies = np.flatnonzero(is_close_and_later[place] & stays)
                stays[copies] = False
                self.originals[points.indices[copies]] = points.indices[place]
                self.cosines[points.indices[copies]] = cosines[place, copies].clip(max=1)
        self._count(stayed=int(stays.sum()), dropped=int((~stays).sum()))

    def _count(self, stayed: int, dropped: int) -> None:
        self._stayed += stayed
        self._dropped += dropped
        done, found = self._stayed + self._dropped, counted(self._dropped, "copy")
        self._show(done, f"de-duplicating: {done:,}/{len(self.originals):,} images, {found} so far")
