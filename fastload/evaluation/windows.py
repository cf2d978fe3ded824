"""The mask of a whole image, from a segmenter that sees one window of it at a time.

Windows overlap, and their logits are averaged with Gaussian weights, so that no seam shows. The logits of only one
row of windows are held, at the scale at which the model sees the image. They are resized to the image's own size
before the classes are chosen, which keeps edges smooth.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastload.evaluation.judgement import NotFinite
from fastload.evaluation.whole_images import WholeImage, resized_rows, source_rows
from fastload.models.heads import PixelHead, Predictor

_LONGEST_STRIDE = 2 / 3  # This and the next are shares of a window's side.
_DEVIATION = 1 / 8
_PIXELS_IN_A_BATCH = {"cpu": 1 << 16, "cuda": 1 << 21}
_LOGITS_AT_ONCE = 1 << 22  # At the image's own size, no more than these exist together.


def mask_of(predictor: Predictor, image: WholeImage) -> NDArray[np.integer]:
    """Each pixel's class, as (height, width)."""
    return np.concatenate(list(mask_strips(predictor, image)))


def mask_strips(predictor: Predictor, image: WholeImage) -> Iterator[NDArray[np.integer]]:
    """The mask from top to bottom, as strips of (rows, width), in the smallest type that has a value to spare."""
    element = np.min_scalar_type(len(predictor.head_settings.classes))
    for logits in logit_strips(predictor, image):
        yield logits.max(0).indices.cpu().numpy().astype(element)


@torch.no_grad()
def logit_strips(predictor: Predictor, image: WholeImage) -> Iterator[Tensor]:
    """The logits at the image's own size, from top to bottom, as (classes, rows, width)."""
    head = predictor.head_settings
    assert isinstance(head, PixelHead)
    height, width = image.size
    seen_height, seen_width = map(int, head.scale.seen_size(height, width))
    seen, most_rows = (seen_height, seen_width), max(_LOGITS_AT_ONCE // (len(head.classes) * width), 1)
    # `held` has the final logits from the seen row `first` on, and the image's rows before `done` have been given.
    held, first, done = torch.empty(0, device=next(predictor.parameters()).device), 0, 0
    for final in _blended_strips(predictor, head, image, seen):
        held, ready = torch.cat([held, final], 1), done
        while ready < height and _needed(ready, seen_height, height).stop <= first + held.shape[1]:
            ready += 1
        for start in range(done, ready, most_rows):
            rows = range(start, min(start + most_rows, ready))
            yield resized_rows(partial(_rows_of, held, first), rows, seen, image.size, "bilinear")
        unneeded = min(_needed(ready, seen_height, height).start - first, held.shape[1])
        held, first, done = held[:, unneeded:].clone(), first + unneeded, ready


def _needed(row: int, seen_height: int, height: int) -> range:
    return source_rows(range(row, row + 1), seen_height, height, "bilinear")


def _rows_of(held: Tensor, first: int, rows: range) -> Tensor:
    return held[:, rows.start - first : rows.stop - first]


def _blended_strips(
    predictor: Predictor, head: PixelHead, image: WholeImage, seen: tuple[int, int]
) -> Iterator[Tensor]:
    """After each row of windows, the logits of the rows that no later window reaches."""
    like, (height, width), (window_height, window_width) = next(predictor.parameters()), seen, head.window
    tops, row_weights = _windows_along(height, window_height, like.device)
    lefts, column_weights = _windows_along(width, window_width, like.device)
    batch_size = max(_PIXELS_IN_A_BATCH[like.device.type] // math.prod(head.window), 1)
    sums = torch.zeros(len(head.classes), window_height, max(width, window_width), device=like.device)
    for (top, next_top), down in zip(pairwise([*tops, height]), row_weights, strict=True):
        rows = range(top, min(top + window_height, height))
        strip = resized_rows(partial(image.rows, device=like.device), rows, image.size, seen, "bicubic")
        # What is smaller than a window is padded with the mean colour, as in training.
        strip = F.pad(strip.to(like.dtype), (0, sums.shape[2] - width, 0, window_height - len(rows)))
        for start in range(0, len(lefts), batch_size):
            columns = [slice(left, left + window_width) for left in lefts[start : start + batch_size]]
            logits = predictor(torch.stack([strip[..., each] for each in columns]))
            for each, across, own in zip(columns, column_weights[start:], logits, strict=False):
                sums[..., each].addcmul_(own, down[:, None] * across)
        final = sums[:, : next_top - top, :width]
        if not math.isfinite(final.sum()):
            raise NotFinite("The model's logits are not finite. Use an earlier checkpoint, or train it again.")
        yield final
        sums = F.pad(sums[:, next_top - top :], (0, 0, 0, next_top - top))


def _windows_along(length: int, window: int, device: torch.device) -> tuple[list[int], Tensor]:
    """Where evenly spread windows start, and their weights as (windows, window), which add up to 1 at every place."""
    last = max(length - window, 0)
    starts = np.linspace(0, last, math.ceil(last / max(int(window * _LONGEST_STRIDE), 1)) + 1).round().astype(int)
    bell = np.exp(-0.5 * ((np.arange(window) - (window - 1) / 2) / (window * _DEVIATION)) ** 2)
    places = starts[:, None] + np.arange(window)
    totals = np.bincount(places.ravel(), np.tile(bell, len(starts)))
    return starts.tolist(), torch.from_numpy(bell / totals[places]).to(device, torch.float32)
