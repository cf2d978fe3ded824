"""Several data sets, drawn from in given proportions."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from fastload.errors import UsageError
from fastload.storage.urls import Location, location_of
from fastload.wording import counted


class Mixture:
    """`Mixture({"betons/a": 3, "s3://bucket/b": 1})` takes three samples of the first for each one of the second.

    Any stretch of samples has those proportions, and each source is gone through before it repeats. An epoch has as
    many samples as the sources together. `batch.indices` count through the sources, and classes are joined by name.
    """

    def __init__(self, weights: Mapping[Any, float]) -> None:
        if not isinstance(weights, Mapping) or not all(isinstance(name, str | os.PathLike) for name in weights):
            raise UsageError(
                'Mixture takes a dict from paths or URLs to weights, as in {"betons/a": 3, "betons/b": 1}.'
            )
        self.sources: list[Location] = [location_of(name) for name in weights]
        self.weights = checked_weights(list(weights.values()), len(weights))

    def __repr__(self) -> str:
        return f"Mixture({dict(zip(map(str, self.sources), self.weights, strict=True))})"


def checked_weights(weights: Sequence[Any], sources: int) -> tuple[float, ...]:
    if not sources:
        raise UsageError("A mixture needs at least one data set.")
    if len(weights) != sources:
        raise UsageError(
            f"Got {counted(sources, 'data set')} and {counted(len(weights), 'weight')}. Give one weight for each."
        )
    for weight in weights:
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            raise UsageError(f"A weight must be a number above 0, not {weight!r}. Leave out a data set that has none.")
    return tuple(map(float, weights))
