"""The order of a data set's epochs. The Loader, training and the measurements all take theirs from here."""

from collections.abc import Sequence
from dataclasses import replace

from fastload.data.data_set import DataSet
from fastload.errors import UsageError, require_integer
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order import paged
from fastload.loader.order.mixture import MixedOrder
from fastload.loader.order.shuffle import Order, PagedOrder, RandomOrder, SequentialOrder
from fastload.randomness import derive_key


def default_order(data: DataSet) -> str:
    """In the random order, object storage would take a request for each sample."""
    return "paged" if data.is_remote else "random"


def order_for(
    images: ImageSet,
    name: str,
    seed: int,
    global_batch: int,
    window_mb: float | None = None,
    *,
    drop_last: bool = True,
    warn: bool = False,
) -> Order:
    data = images.data
    if not data.weights:
        if name == "paged":
            return paged.checked_order(images, seed, global_batch, window_mb, warn)
        return _plain_order(name, len(data), seed)
    counts = tuple(map(len, data.sources))
    seeds = [derive_key(seed, "source", number) for number in range(len(counts))]
    epoch_samples = len(data) // global_batch * global_batch if drop_last else len(data)
    if name != "paged":
        orders = tuple(_plain_order(name, count, own) for count, own in zip(counts, seeds, strict=True))
        return MixedOrder(counts, data.weights, orders, seed, epoch_samples)
    window_steps, runs = paged.mixture_in_runs(images, seeds, global_batch, window_mb)
    return MixedOrder(counts, data.weights, runs, seed, epoch_samples, global_batch, window_steps)


def layout_of(order: Order) -> list[int] | None:
    """The numbers that an order has taken from the global batch. An epoch that is resumed with another keeps them."""
    if isinstance(order, PagedOrder):
        return [order.lanes, order.window_steps, order.run_samples]
    if isinstance(order, MixedOrder):
        runs = [own.run_samples for own in order.orders if isinstance(own, PagedOrder)]
        return [order.epoch_samples, *([order.lanes, order.window_steps, *runs] if runs else [])]
    return None


def with_layout(order: Order, layout: Sequence[int] | None) -> Order:
    if (own := layout_of(order)) is None:
        return order
    if not isinstance(layout, Sequence) or len(layout) != len(own):
        raise UsageError("That is not a loader state. Pass what Loader.state_dict() returned.")
    first, *others = (require_integer("The state's layout", value, 1) for value in layout)
    if isinstance(order, PagedOrder):
        return replace(order, lanes=first, window_steps=others[0], run_samples=others[1])
    assert isinstance(order, MixedOrder)
    if not others:
        return replace(order, epoch_samples=first)
    paged_orders = [each for each in order.orders if isinstance(each, PagedOrder)]
    orders = tuple(replace(each, run_samples=run) for each, run in zip(paged_orders, others[2:], strict=True))
    return replace(order, epoch_samples=first, lanes=others[0], window_steps=others[1], orders=orders)


def _plain_order(name: str, count: int, seed: int) -> Order:
    return RandomOrder(count, seed) if name == "random" else SequentialOrder()
