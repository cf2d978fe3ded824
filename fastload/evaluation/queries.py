"""The labelled images that a model is asked about, and which of their classes are which of the model's."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.data.classes import MOST_NUMBERED_CLASSES, join_classes, numbered
from fastload.errors import UsageError
from fastload.evaluation.features import Chosen
from fastload.loader.io.image_set import ImageSet
from fastload.runs.answers import Answers
from fastload.wording import examples


class Queries:
    def __init__(self, chosen: Chosen) -> None:
        """Every one of the images must have a label or a mask."""
        self.chosen = chosen
        self.images, self.indices = chosen
        self.name = f"{self.images.data.fingerprint[:8]}-{zlib.crc32(self.indices.astype('<i8').tobytes()):08x}"

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def labels(self) -> NDArray[Any]:
        return self.images.labels(self.indices)

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        return self.images.data.groups(self.indices)

    def answers(self, credits: NDArray[Any]) -> Answers:
        return Answers.of(credits, self.groups, self.name)


class MatchedClasses(NamedTuple):
    names: list[str]  # The data's classes keep their numbers, and the model's others follow. No two are alike.
    of_model: NDArray[np.int64]  # Each of the model's classes has its number in `names`.
    is_by_number: bool  # One side has names and the other has none.

    @property
    def model_numbers(self) -> NDArray[np.int64]:
        """For each of `names`, the model's number for it, or -1 if the model does not know it."""
        numbers = np.full(len(self.names), -1)
        numbers[self.of_model] = np.arange(len(self.of_model))
        return numbers


def class_names(images: ImageSet) -> list[str]:
    """A class without a name goes by its number."""
    names, count = images.data.classes, images.class_count
    if count > max(len(names), MOST_NUMBERED_CLASSES):
        raise UsageError(
            f"{images.data} has the label {count - 1:,}, which is too high to be a class's number. Name data whose "
            "classes are numbered from 0."
        )
    return [*names, *map(str, range(len(names), count))]


def match_classes(of_data: Sequence[str], of_model: Sequence[str], data: object, model: object) -> MatchedClasses:
    """They are matched by name. If just one side has names, as beside a file of FFCV's, only their numbers are left."""
    names, numbers = join_classes(of_data, of_model)
    if len(names) < len(of_data) + len(of_model):
        return MatchedClasses(_distinct(names), np.array(numbers or range(len(of_model))), False)
    for nameless, named in ((of_data, of_model), (of_model, of_data)):
        if list(nameless) == numbered(len(nameless) - 1):
            return MatchedClasses(_distinct([*named, *nameless[len(named) :]]), np.arange(len(of_model)), True)
    raise UsageError(
        f"{data} and {model} have no class in common: the data has {examples(of_data)}, and the model has "
        f"{examples(of_model)}. Classes are matched by name, so convert the images with the model's names."
    )


def _distinct(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes called "crane"."""
    seen, distinct = Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct
