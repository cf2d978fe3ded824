"""k-means of vectors that fit in memory. The products run on the device, and all that is random or summed on the CPU.

So the same seed gives the same clusters: a GPU would add a cluster's members in another order each time.
"""

import numpy as np
import torch
from torch import Tensor

from fastload.hardware.products import linear

_SCORES_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}
_SEEDING_GROWTH = 8  # Each round of seeding adds one centroid for every so many that there are.
_ROUNDING = 1e-5  # Equal vectors of about unit length have a squared distance of less than this.


def fit(points: Tensor, count: int, random: np.random.Generator, device: torch.device, iterations: int = 10) -> Tensor:
    """Gives at most `count` centroids. There are fewer if the points are too few or too many of them are equal."""
    on_device = points.to(device)
    centroids, earlier = _seeds(on_device, count, random).cpu(), None
    for _ in range(iterations):
        clusters, _ = nearest(on_device, centroids.to(device))
        if earlier is not None and torch.equal(clusters, earlier):
            break
        sizes = torch.bincount(clusters, minlength=len(centroids))
        sums = torch.zeros_like(centroids).index_add_(0, clusters, points)
        centroids, earlier = sums[sizes > 0] / sizes[sizes > 0, None], clusters
    return centroids


def nearest(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each point's nearest centroid and its squared distance, on the CPU. Both arguments lie on one device."""
    # |x − c|² = |x|² − 2 (x·c − |c|² / 2), so the nearest centroid has the largest value in the brackets.
    offsets, clusters, distances = centroids.square().sum(1) / -2, [], []
    for block in in_blocks(points, len(centroids)):
        best = linear(block, centroids, offsets).max(1)
        clusters.append(best.indices)
        distances.append(torch.linalg.vector_norm(block, dim=1).square() - 2 * best.values)
    return torch.cat(clusters).cpu(), torch.cat(distances).cpu()


def in_blocks(points: Tensor, centroids: int) -> tuple[Tensor, ...]:
    """Cuts the points so that a block's products with that many centroids take little memory."""
    return points.split(max(_SCORES_AT_ONCE[points.device.type] // centroids, 256))


def _seeds(points: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """k-means++, which draws a point in proportion to its squared distance from those drawn before.

    It draws several at a time, so that all rounds together cost about as much as one iteration.
    """
    chosen = [int(random.integers(len(points)))]
    distances = nearest(points, points[chosen])[1].numpy()
    while len(chosen) < count and len(apart := np.flatnonzero(distances > _ROUNDING)):
        wanted = min(max(len(chosen) // _SEEDING_GROWTH, 1), count - len(chosen), len(apart))
        weights = distances[apart].astype(np.float64)
        drawn = random.choice(apart, wanted, replace=False, p=weights / weights.sum()).tolist()
        distances = np.minimum(distances, nearest(points, points[drawn])[1].numpy())
        chosen += drawn
    return points[chosen]
