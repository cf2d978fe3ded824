"""Drawing a number of images so that the clusters of a hierarchy get equal shares, as far as they can fill them."""

import numpy as np
from numpy.typing import NDArray

from fastload.inference.inputs import Indices
from fastload.selection.hierarchy import Hierarchy, ranks_within


def draw(hierarchy: Hierarchy, count: int, random: np.random.Generator) -> NDArray[np.bool_]:
    """Says for each point whether it is among the `count` drawn.

    A cluster takes from its children in turns: one point from each that has any left, in a random order, and then
    again. So each child gives the same number n or all it has, and the remainder falls to random children. That
    orders the points of every cluster, from the lowest level up, and the first `count` of all are drawn.
    """
    clusters, *upper = hierarchy
    turns = ranks_within(clusters, random.random(len(clusters)))
    for parents in upper:
        turns = _turns_in_parent(turns, clusters, parents, random)
        clusters = parents[clusters]
    return _turns_in_parent(turns, clusters, np.zeros(clusters.max() + 1, np.int64), random) < count


def _turns_in_parent(turns: Indices, clusters: Indices, parents: Indices, random: np.random.Generator) -> Indices:
    return ranks_within(parents[clusters], turns * len(parents) + random.permutation(len(parents))[clusters])
