"""Our rank-aware orders for a stock ffcv.Loader."""

from typing import Any

import numpy as np

from fastload.arguments import checked
from fastload.beton.layout import Kind
from fastload.beton.reader import Beton
from fastload.errors import UsageError, missing_extra, require_choice
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order import paged
from fastload.loader.order.ranks import resolve_rank, step_starts
from fastload.loader.order.shuffle import ORDERS, Order, RandomOrder, SequentialOrder


@checked
def ffcv_order(
    order: str = "random",
    *,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    shuffle_window_mb: float | None = None,
) -> Any:
    """For `ffcv.Loader(path, batch_size, order=ffcv_order("paged"))`: the order that fastload's Loader would use.

    FFCV cannot take an empty batch, so with `drop_last=False` ranks are padded as RankAwareSampler pads them.
    """
    require_choice("order", order, ORDERS)
    try:
        from ffcv.traversal_order.base import TraversalOrder
    except ImportError:
        raise missing_extra("ffcv_order", "ffcv") from None

    class RankAwareOrder(TraversalOrder):  # type: ignore[misc]
        """FFCV takes a custom order only as an instance, which it then calls with the loader."""

        def __init__(self, loader: Any = None) -> None:
            if loader is None:
                return
            super().__init__(loader)
            self._rank, self._world_size = resolve_rank(rank, world_size)
            self._count, global_batch = len(self.indices), loader.batch_size * self._world_size
            self._starts = step_starts(self._count, loader.batch_size, self._world_size, loader.drop_last)
            self._order: Order = RandomOrder(self._count, seed) if order == "random" else SequentialOrder()
            if order == "paged":
                beton = Beton(loader.fname)
                images = ImageSet(beton, next(iter(beton.structure.image_fields), None), _first_integer_field(beton))
                if not np.array_equal(self.indices, np.arange(len(images))):
                    raise UsageError('The paged order covers a whole file. With `indices`, use ffcv_order("random").')
                self._order = paged.checked_order(images, seed, global_batch, shuffle_window_mb, warn=self._rank == 0)

        def __call__(self, loader: Any) -> "RankAwareOrder":
            return RankAwareOrder(loader)

        def sample_order(self, epoch: int) -> Any:
            batch = self.loader.batch_size
            first_rank = (np.array(self._starts, np.int64)[:, None] + np.arange(batch)).ravel()
            positions = (first_rank[first_rank < self._count] + self._rank * batch) % self._count
            return self.indices[self._order.samples(epoch, 0, self._count)[positions]]

    return RankAwareOrder()


def _first_integer_field(beton: Beton) -> str | None:
    return next((name for name, field in beton.structure.fields.items() if field.kind == Kind.INT), None)
