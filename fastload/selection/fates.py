"""What becomes of each image, and why."""

from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

import numpy as np

from fastload.converters.labels import pair_tables, spreadsheets
from fastload.inference.inputs import Indices, Inputs
from fastload.inference.neighbours import Pairs

HEADINGS = ("source", "fate", "reason", "resembles", "cosine", "cluster")


class Fate(IntEnum):
    """An image is kept, or dropped by the option of that name. The options apply in this order."""

    KEPT = 0
    CLASSES = 1
    KEEP = 2
    DROP = 3
    NOT_LIKE = 4
    DEDUPE = 5
    BALANCE = 6

    @property
    def reason(self) -> str:
        return "" if self is Fate.KEPT else self.name.lower().replace("_", "-")

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Fate.KEPT: "kept",
    Fate.CLASSES: "of other classes",
    Fate.KEEP: "not on the list to keep",
    Fate.DROP: "on the list to drop",
    Fate.NOT_LIKE: "like an image to avoid",
    Fate.DEDUPE: "copied from another",
    Fate.BALANCE: "not drawn in balancing",
}


class Fates:
    """Each array has an entry for each image. An image without a partner or a cluster has −1 there."""

    def __init__(self, count: int) -> None:
        self.fates = np.full(count, Fate.KEPT, np.int8)
        # A copy's partner is its original. After NOT_LIKE, it counts among the images to avoid.
        self.partners, self.cosines = np.full(count, -1), np.zeros(count, np.float32)
        self.clusters = np.full(count, -1, np.int32)
        self.applied: list[Fate] = []

    def having(self, fate: Fate) -> Indices:
        return np.flatnonzero(self.fates == fate)

    def drop(self, indices: Indices, fate: Fate) -> None:
        """An image that is already dropped keeps its first reason."""
        self.fates[indices[self.fates[indices] == Fate.KEPT]] = fate
        self.applied.append(fate)

    def drop_seconds(self, pairs: Pairs, fate: Fate) -> None:
        self.drop(pairs.second, fate)
        self.partners[pairs.second], self.cosines[pairs.second] = pairs.first, pairs.scores

    def set_clusters(self, indices: Indices, clusters: Indices) -> None:
        """Copies join their originals. The clusters are then numbered by size, and 0 is the largest."""
        self.clusters[indices] = clusters
        copies = self.having(Fate.DEDUPE)
        self.clusters[copies] = self.clusters[self.partners[copies]]
        members = self.clusters >= 0
        by_size = np.argsort(-np.bincount(self.clusters[members]), kind="stable")
        self.clusters[members] = np.argsort(by_size)[self.clusters[members]]

    def write(self, path: Path, inputs: Inputs, avoided_names: dict[int, str]) -> None:
        is_original = np.zeros(len(inputs), bool)
        is_original[self.partners[self.having(Fate.DEDUPE)]] = True
        # One pass finds all the originals' names. Looking each up would open its part again.
        originals = {index: name for index, name in enumerate(inputs.sources()) if is_original[index]}
        names = {Fate.DEDUPE: originals, Fate.NOT_LIKE: avoided_names}
        words = [("kept" if fate is Fate.KEPT else "dropped", fate.reason) for fate in Fate]

        def rows() -> Iterator[tuple[str | float | None, ...]]:
            columns = inputs.sources(), self.fates, self.partners, self.cosines, self.clusters
            for source, fate, partner, cosine, cluster in zip(*columns, strict=True):
                likeness: tuple[str | None, float | None] = None, None
                if partner >= 0:
                    likeness = (
                        spreadsheets.path_cell(names[Fate(int(fate))][partner]),
                        round(float(cosine), pair_tables.DIGITS),
                    )
                yield spreadsheets.path_cell(source), *words[fate], *likeness, int(cluster) if cluster >= 0 else None

        spreadsheets.write(path, HEADINGS, rows())
