"""Sizing the paged order for a data set, and checking that it mixes the classes well enough."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from fastload.data.parts import Part
from fastload.loader import log
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order.shuffle import Order, PagedOrder, RandomOrder

_LARGEST_DEFAULT_WINDOW_MB = 2000.0
_RUN_BYTES = (256 << 10, 4 << 20)  # A run of the first length amortises a seek, and one above the second gains nothing.
_RUNS_PER_WINDOW = 4096
_ENOUGH_MIXING = 0.9  # This is a share of the distinct classes that a full shuffle gives.


def default_window_mb(images: ImageSet) -> float:
    """Chooses the window's size from the data alone, so that every machine gets the same order."""
    return min(_LARGEST_DEFAULT_WINDOW_MB, images.stored_bytes / 16e6)


def paged_order(images: ImageSet, seed: int, global_batch: int, window_mb: float) -> PagedOrder:
    """A window is what all ranks together shuffle at a time. It holds at least one global batch."""
    sample_bytes = images.stored_bytes / len(images)
    window_steps = max(int(window_mb * 1e6 / sample_bytes / global_batch), 1)
    run_samples = _run_samples(images.data.parts, window_steps, sample_bytes, window_mb)
    by_offset = _by_offset(images, images.data.parts)
    return PagedOrder(
        len(images), seed, global_batch, window_steps // run_samples * run_samples, run_samples, by_offset
    )


def mixture_in_runs(
    images: ImageSet, seeds: Sequence[int], global_batch: int, window_mb: float | None
) -> tuple[int, tuple[PagedOrder, ...]]:
    """The steps of a window, and for each source an order that only shuffles its runs."""
    data, window_mb = images.data, window_mb or default_window_mb(images)
    sizes = iter(images.bytes_by_part)
    sample_bytes = [sum(islice(sizes, len(source.parts))) / len(source) for source in data.sources]
    shares = [weight / sum(data.weights) for weight in data.weights]
    mean_bytes = sum(share * size for share, size in zip(shares, sample_bytes, strict=True))
    window_steps = max(int(window_mb * 1e6 / mean_bytes / global_batch), 1)
    orders = []
    for source, seed, share, size in zip(data.sources, seeds, shares, sample_bytes, strict=True):
        # A rank's lanes take consecutive runs, so one may be longer than a lane's part of the window. Ours are stored
        # shuffled, which makes neighbours as good as any other samples.
        steps = max(int(share * window_steps), 1)
        run_samples = _run_samples(source.parts, steps, size, window_mb)
        if all(part.has_checksums for part in source.parts):
            run_samples = max(run_samples, _run_samples(source.parts, window_steps, size, window_mb))
        orders.append(PagedOrder(len(source), seed, 1, 1, run_samples, _by_offset(images, source.parts)))
    return window_steps, tuple(orders)


def _run_samples(parts: Sequence[Part], lane_samples: int, sample_bytes: float, window_mb: float) -> int:
    """Our own files are stored shuffled. In others, neighbours may be alike, and shorter runs mix better."""
    shuffled = all(part.has_checksums for part in parts)
    run_bytes = _RUN_BYTES[1] if shuffled else np.clip(window_mb * 1e6 / _RUNS_PER_WINDOW, *_RUN_BYTES)
    return max(lane_samples // max(int(lane_samples * sample_bytes / run_bytes), 1), 1)


def _by_offset(images: ImageSet, parts: Sequence[Part]) -> NDArray[np.int64] | None:
    """FFCV's workers write side by side, so its files may hold the samples in another order than their indices'."""
    by_offset, first = None, 0
    for part in parts:
        if part.beton is not None and len(part) and not part.has_checksums:
            pointers = part.beton.structure.rows[images.image.name_in[part]]["pointer"][part.places()]
            if not (pointers[1:] > pointers[:-1]).all():
                by_offset = np.arange(sum(map(len, parts))) if by_offset is None else by_offset
                by_offset[first : first + len(part)] = first + np.argsort(pointers, kind="stable")
        first += len(part)
    return by_offset


def checked_order(images: ImageSet, seed: int, global_batch: int, window_mb: float | None, warn: bool) -> PagedOrder:
    window_mb = window_mb or default_window_mb(images)
    order = paged_order(images, seed, global_batch, window_mb)
    if warn and _can_judge_mixing(images):
        _warn_of_poor_mixing(images, order, window_mb)
    return order


def window_that_mixes_mb(images: ImageSet, seed: int, global_batch: int, least_mb: float) -> float:
    """Doubles the window until it mixes the classes well enough, or holds all the data."""
    window_mb = least_mb
    while _can_judge_mixing(images) and window_mb * 1e6 < images.stored_bytes:
        if class_mixing(images, paged_order(images, seed, global_batch, window_mb)) >= _ENOUGH_MIXING:
            break
        window_mb *= 2
    return window_mb


def _can_judge_mixing(images: ImageSet) -> bool:
    """That reads labels from all over the data, which only an index in memory can afford."""
    return all(part.beton is not None for part in images.data.parts)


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

    if steps == 0 or images.has_other_labels:
        return 1.0
    return float(np.min(np.divide(distinct(order), distinct(RandomOrder(len(images), order.seed)))))


def _warn_of_poor_mixing(images: ImageSet, order: PagedOrder, window_mb: float) -> None:
    mixing = class_mixing(images, order)
    if mixing >= _ENOUGH_MIXING:
        return
    needed = window_that_mixes_mb(images, order.seed, order.lanes, 2 * window_mb)
    fix = f"Raise shuffle_window_mb to {needed:.3g}" if needed * 1e6 < images.stored_bytes else 'Use order="random"'
    log.warn(
        f"{str(images.data)!r} is sorted by class: with a shuffle window of {window_mb:.3g} MB, batches see only "
        f"{mixing:.0%} of the classes of a full shuffle. {fix}, or convert the data with fastload, which shuffles it."
    )
