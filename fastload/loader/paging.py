"""Sizing the paged order for a file, and checking that it mixes the classes well enough."""

import logging

import numpy as np

from fastload.loader.image_set import ImageSet
from fastload.loader.order import Order, PagedOrder, RandomOrder

_LARGEST_DEFAULT_WINDOW_MB = 2000.0
_RUN_BYTES = (256 << 10, 4 << 20)  # A run of the first length amortises a seek, and one above the second gains nothing.
_RUNS_PER_WINDOW = 4096


def default_window_mb(images: ImageSet) -> float:
    """Of the data alone, so that every machine gets the same order."""
    return min(_LARGEST_DEFAULT_WINDOW_MB, images.stored_bytes / 16e6)


def paged_order(images: ImageSet, seed: int, global_batch: int, window_mb: float) -> PagedOrder:
    """A window is what all ranks together shuffle at a time. It holds at least one global batch."""
    sample_bytes = images.stored_bytes / len(images)
    window_steps = max(int(window_mb * 1e6 / sample_bytes / global_batch), 1)
    # Our own files are stored shuffled. In others, neighbours may be alike, and shorter runs mix better.
    shuffled = images.beton.structure.catalog is not None
    run_bytes = _RUN_BYTES[1] if shuffled else np.clip(window_mb * 1e6 / _RUNS_PER_WINDOW, *_RUN_BYTES)
    runs_per_lane = max(int(window_steps * sample_bytes / run_bytes), 1)
    run_samples = max(window_steps // runs_per_lane, 1)
    pointers = images.slots["pointer"]
    by_offset = None if (pointers[1:] > pointers[:-1]).all() else np.argsort(pointers, kind="stable")
    return PagedOrder(
        len(images), seed, global_batch, window_steps // run_samples * run_samples, run_samples, by_offset
    )


def checked_order(images: ImageSet, seed: int, global_batch: int, window_mb: float | None, warn: bool) -> PagedOrder:
    window_mb = window_mb or default_window_mb(images)
    order = paged_order(images, seed, global_batch, window_mb)
    if warn:
        _warn_of_poor_mixing(images, order, window_mb)
    return order


def class_mixing(images: ImageSet, order: PagedOrder) -> float:
    """Distinct classes per batch or per 50 batches, whichever is worse, as a share of a full shuffle's."""
    steps = min(50, len(images) // order.lanes)

    def distinct(other: Order) -> list[float]:
        starts = (
            np.linspace(0, len(images) // order.lanes - steps, min(1 + 1000 // order.lanes, 8)).astype(int)
            * order.lanes
        )
        epochs = np.stack([images.labels(other.samples(0, start, start + steps * order.lanes)) for start in starts])
        spans = (np.sort(epochs.reshape(-1, span)) for span in (order.lanes, steps * order.lanes))
        return [1 + np.count_nonzero(np.diff(labels)) / len(labels) for labels in spans]

    label = images.labels(np.zeros(1, np.int64))
    if steps == 0 or label.ndim > 1 or label.dtype.kind != "i":
        return 1.0
    return float(np.min(np.divide(distinct(order), distinct(RandomOrder(len(images), order.seed)))))


def _warn_of_poor_mixing(images: ImageSet, order: PagedOrder, window_mb: float) -> None:
    mixing = class_mixing(images, order)
    if mixing >= 0.9:
        return
    needed = window_mb * 2
    while needed * 1e6 < images.stored_bytes:
        if class_mixing(images, paged_order(images, order.seed, order.lanes, needed)) >= 0.9:
            break
        needed *= 2
    fix = f"Raise shuffle_window_mb to {needed:.3g}" if needed * 1e6 < images.stored_bytes else 'Use order="random"'
    logging.getLogger("fastload").warning(
        f"{str(images.beton.path)!r} is sorted by class: with a shuffle window of {window_mb:.3g} MB, batches see only "
        f"{mixing:.0%} of the classes of a full shuffle. {fix}, or convert the data with fastload, which shuffles it."
    )
