"""A model's answers to a set of queries, reduced to what its measure, its interval and a paired test need.

Each query has a *credit*, and the measure is the mean credit. For an accuracy, the credit is 1 or 0. For mAP and mIoU,
it is the jackknife's pseudo-value, which says how far the measure would move without that query. The queries of a
group, such as the tiles of a slide, succeed and fail together, so the unit of all statistics is the group.
"""

import base64
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastload.errors import FastloadError
from fastload.wording import counted

VERSION = 1
LEVEL = 0.05  # Intervals cover 95%, and a difference counts if chance would give it less often than this.
# These judge a run. Each has its key in the metrics, and its name in a sentence.
MEASURES = {"top1": "accuracy", "map": "mAP", "miou": "mIoU", "knn_top1": "k-NN accuracy"}

_Z = NormalDist().inv_cdf(1 - LEVEL / 2)
# Student's t at that level is about this polynomial in 1 / degrees of freedom (Abramowitz and Stegun, 26.7.5).
_STUDENT = (_Z, 2.372, 2.822, 2.556, 1.590)


@dataclass(frozen=True, eq=False)
class Answers:
    credits: NDArray[np.float64]  # For each group, this is the sum of its queries' credits.
    sizes: NDArray[np.int64]  # For each group, this is the number of its queries.
    queries: str = ""  # Two models' answers can be paired only if this name is the same.

    @classmethod
    def of(cls, credits: NDArray[Any], groups: NDArray[np.int64] | None = None, queries: str = "") -> Self:
        """Takes each query's credit, and a number that is equal within a group."""
        places = np.arange(len(credits)) if groups is None else np.unique(groups, return_inverse=True)[1]
        return cls(np.bincount(places, credits).astype(np.float64), np.bincount(places), queries)

    @property
    def count(self) -> int:
        return int(self.sizes.sum())

    @property
    def value(self) -> float:
        return float(self.credits.sum() / self.count)

    def interval(self) -> tuple[float, float]:
        """Wilson's score interval, which also holds for few queries and near 0% or 100%."""
        value, trials = min(max(self.value, 0.0), 1.0), self._effective_count()
        if not trials:
            return 0.0, 1.0
        centre = value + _Z**2 / (2 * trials)
        reach = _Z * math.sqrt(value * (1 - value) / trials + (_Z / (2 * trials)) ** 2)
        return max((centre - reach) / (1 + _Z**2 / trials), 0.0), min((centre + reach) / (1 + _Z**2 / trials), 1.0)

    def _effective_count(self) -> float:
        """How many independent right-or-wrong answers would be as telling (Korn and Graubard, 1998)."""
        groups, value = len(self.sizes), self.value
        is_right_or_wrong = bool((self.credits == self.credits.round()).all())
        if is_right_or_wrong and groups == self.count:
            return groups
        if groups == 1:
            return 0
        variance = groups / (groups - 1) * float(((self.credits - value * self.sizes) ** 2).sum()) / self.count**2
        if variance < 1e-14 or not 0 < value < 1:
            return groups
        student = sum(term / (groups - 1) ** power for power, term in enumerate(_STUDENT))
        trials = value * (1 - value) / variance * (_Z / student) ** 2
        return min(trials, self.count) if is_right_or_wrong else trials

    def __str__(self) -> str:
        return with_interval(self.value, *self.interval())

    def describe_queries(self) -> str:
        groups = f" in {counted(len(self.sizes), 'group')}" if len(self.sizes) < self.count else ""
        return f"{counted(self.count, 'image')}{groups}"

    def results(self, key: str) -> dict[str, Any]:
        """The measure and its interval, as the metrics and `eval --json` have them."""
        return {key: self.value, f"{key}_interval": list(self.interval())}

    def stored(self) -> dict[str, Any]:
        """What a line of the metrics has as `answers`."""
        arrays = {"credits": self.credits.astype("<f4"), "sizes": self.sizes.astype("<u4")}
        packed = {name: base64.b64encode(zlib.compress(array.tobytes())).decode() for name, array in arrays.items()}
        return {"version": VERSION, "queries": self.queries, **packed}

    @classmethod
    def in_line(cls, line: Mapping[str, Any]) -> Self | None:
        """The answers behind the line's measure. Earlier releases stored none."""
        if not (stored := line.get("answers")):
            return None
        if stored["version"] > VERSION:
            raise FastloadError(f"A run's answers have version {stored['version']}. Upgrade fastload to read them.")
        credits, sizes = (zlib.decompress(base64.b64decode(stored[name])) for name in ("credits", "sizes"))
        return cls(
            np.frombuffer(credits, "<f4").astype(np.float64),
            np.frombuffer(sizes, "<u4").astype(np.int64),
            stored["queries"],
        )


def measure_in(line: Mapping[str, Any]) -> str | None:
    """The key of the measure that judges an evaluation. None if it had no labels, or if the line is of none.

    A method without a head may log a `top1` of its own, which judges nothing.
    """
    keys = ["knn_top1"] if "effective_rank" in line else MEASURES if "measured_on" in line else []
    return next((key for key in keys if key in line), None)


def with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.1%} ({low:.1%} to {high:.1%})"
