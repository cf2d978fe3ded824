"""Finding the images that resemble one to avoid. One missed test image spoils a score, so the search is exact."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from fastload.inference import neighbours
from fastload.inference.neighbours import Pairs, Points
from fastload.inference.vectors import Rows
from fastload.terminal import progress
from fastload.wording import format_duration


def find_alike(points: Points, avoided: Sequence[Rows], threshold: float, devices: Sequence[torch.device]) -> Pairs:
    """Pairs each such point, as the second, with its closest vector to avoid. Those count on through all sets."""
    partners, cosines = np.full(points.rows.size, -1), np.full(points.rows.size, -np.inf, np.float32)
    total, before, started = sum(rows.size for rows in avoided), 0, time.monotonic()
    with progress(100, passing=True) as show:
        for rows in avoided:
            for fraction, pairs in neighbours.search(Points.all_of(rows), points, threshold, devices, partners=1):
                is_closer = pairs.scores > cosines[pairs.second]
                partners[pairs.second[is_closer]] = before + pairs.first[is_closer]
                cosines[pairs.second[is_closer]] = pairs.scores[is_closer]
                done = (before + fraction * rows.size) / total
                left = format_duration((time.monotonic() - started) * (1 - done) / done)
                show(round(100 * done), f"comparing with the images to avoid: {done:.0%}, {left} left")
            before += rows.size
    alike = np.flatnonzero(partners >= 0)
    return Pairs(partners[alike], alike, cosines[alike])
