"""Hierarchical k-means with resampling, after Vo et al., "Automatic Data Curation for Self-Supervised Learning".

k-means gives a common kind of image more clusters than a rare one, but not in proportion. So each level, which
clusters the centroids of the level below, spreads its clusters more evenly over the kinds.
"""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastload.inference import kmeans
from fastload.inference.inputs import Indices
from fastload.inference.neighbours import Points
from fastload.selection.reordering import reordered
from fastload.terminal import progress

# The first array has each point's cluster, the second each of those clusters' cluster, and so on. None is empty.
Hierarchy = list[Indices]

_LEVELS, _RESAMPLINGS = 3, 10
_FEWEST_POINTS_PER_CLUSTER = 4
_MOST_CLUSTERS_AT_ONCE = 2048  # More are made in two stages.
_SAMPLE_PER_CLUSTER, _POINTS_AT_ONCE = 64, 32_768


def level_sizes(points: int) -> list[int]:
    """Says how many clusters each level has, from the lowest. They grow as √n, so that ten million points are quick."""
    top = max(math.sqrt(points) / 2, 1)
    lowest = max(min(20 * math.sqrt(points), points / _FEWEST_POINTS_PER_CLUSTER), top)
    return sorted({round(size) for size in np.geomspace(lowest, top, _LEVELS)}, reverse=True)


def build(points: Points, random: np.random.Generator, device: torch.device, scratch: Path) -> Hierarchy:
    lowest, *upper = level_sizes(len(points))
    if lowest <= _MOST_CLUSTERS_AT_ONCE:
        centroids, clusters = cluster(points, lowest, random, device)
    else:
        centroids, clusters = _cluster_in_two_stages(points, lowest, random, device, scratch)
    hierarchy = [clusters]
    for count in upper:
        centroids, clusters = _cluster_with_resampling(centroids, count, random, device)
        hierarchy.append(clusters)
    return hierarchy


def top_clusters(hierarchy: Hierarchy) -> Indices:
    """Gives each point's cluster at the highest level."""
    clusters, *upper = hierarchy
    for parents in upper:
        clusters = parents[clusters]
    return clusters


def cluster(points: Points, count: int, random: np.random.Generator, device: torch.device) -> tuple[Tensor, Indices]:
    """Fits k-means to a sample, and streams all points past it. It gives the centroids and each point's cluster."""
    centroids = kmeans.fit(points.sample(count * _SAMPLE_PER_CLUSTER, random).load(), count, random, device)
    blocks = (points[start : start + _POINTS_AT_ONCE].load() for start in range(0, len(points), _POINTS_AT_ONCE))
    clusters = torch.cat([kmeans.nearest(block.to(device), centroids.to(device))[0] for block in blocks])
    return _without_empty(centroids, clusters)


def _cluster_in_two_stages(
    points: Points, count: int, random: np.random.Generator, device: torch.device, scratch: Path
) -> tuple[Tensor, Indices]:
    """Makes √count coarse clusters and splits each into as many, so that a point meets only 2 √count centroids."""
    count_per_stage = round(math.sqrt(count))
    _, coarse = cluster(points, count_per_stage, random, device)
    order, bounds = np.argsort(coarse, kind="stable"), [0, *np.cumsum(np.bincount(coarse)).tolist()]
    by_cluster = Points.all_of(reordered(points, order, scratch / "by-cluster.f32"))
    centroids, clusters, made = [], np.empty(len(points), np.int64), 0
    try:
        with progress(len(points), passing=True) as show:
            for start, stop in pairwise(bounds):
                parts = min(count_per_stage, math.ceil((stop - start) / _FEWEST_POINTS_PER_CLUSTER))
                more, its_clusters = cluster(by_cluster[start:stop], parts, random, device)
                clusters[order[start:stop]] = made + its_clusters
                centroids.append(more)
                made += len(more)
                show(stop, f"clustering: {stop:,}/{len(points):,} images")
    finally:
        by_cluster.rows.path.unlink()
    return torch.cat(centroids), clusters


def _cluster_with_resampling(
    points: Tensor, count: int, random: np.random.Generator, device: torch.device
) -> tuple[Tensor, Indices]:
    """Clusters again and again, each time only the few members nearest to each centroid.

    A dense region then has no more points to offer than its clusters allow, and loses clusters to the sparse ones.
    """
    per_cluster, on_device = max(round(len(points) / count / 2), 2), points.to(device)  # With one, nothing would move.
    sample = points
    with progress(1 + _RESAMPLINGS, passing=True) as show:
        for done in range(1 + _RESAMPLINGS):
            show(done, f"clustering {len(points):,} centroids: round {done + 1} of {1 + _RESAMPLINGS}")
            centroids = kmeans.fit(sample, count, random, device)
            clusters, distances = kmeans.nearest(on_device, centroids.to(device))
            sample = points[torch.from_numpy(ranks_within(clusters.numpy(), distances.numpy()) < per_cluster)]
    return _without_empty(centroids, clusters)


def _without_empty(centroids: Tensor, clusters: Tensor) -> tuple[Tensor, Indices]:
    used, renumbered = np.unique(clusters.numpy(), return_inverse=True)
    return centroids[used], renumbered


def ranks_within(groups: Indices, keys: np.ndarray) -> Indices:
    """Ranks the members of each group by their keys. The lowest gets 0."""
    order, sizes = np.lexsort((keys, groups)), np.bincount(groups)
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups[order]]
    return ranks
