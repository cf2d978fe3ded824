"""Asking a model with a head about some queries, in a run or in `fastload eval`, and what comes of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.errors import FastloadError
from fastload.evaluation.features import Watcher
from fastload.evaluation.measures import ClassFigure
from fastload.evaluation.queries import MatchedClasses, Queries
from fastload.models.heads import Predictor
from fastload.runs.answers import Answers
from fastload.wording import counted, examples

OnlyOnce = Callable[[], AbstractContextManager[None]]


class NotFinite(FastloadError):
    """The model's outputs are not all finite. From a judge, all ranks raise this together."""


class Mistake(NamedTuple):
    place: int  # This is its place among the queries.
    finding: str


class Confusion(NamedTuple):
    """The cells of the confusion matrix that are not empty."""

    truths: NDArray[np.int64]
    answers: NDArray[np.int64]
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class Judgement:
    key: str  # This is one of answers.MEASURES.
    answers: Answers
    classes: MatchedClasses
    per_class: dict[int, ClassFigure]  # It has the classes that count.
    blind: float  # A model that gives every image the same answer reaches at most this.
    mistakes: list[Mistake]  # The worst comes first.
    confusion: Confusion | None = None
    further: dict[str, Answers] = field(default_factory=dict)
    colours: Sequence[tuple[int, int, int]] = ()  # In a mask, each class is drawn in its own.

    def results(self) -> dict[str, Any]:
        """What a line of the metrics and `eval --json` both have."""
        results: dict[str, Any] = {}
        for key, answers in {self.key: self.answers, **self.further}.items():
            results |= answers.results(key)
        return results | {"per_class": {name: figure.value for name, figure in self.figures.items()}}

    @property
    def figures(self) -> dict[str, ClassFigure]:
        return {self.classes.names[number]: figure for number, figure in sorted(self.per_class.items())}

    @property
    def unknown_classes(self) -> list[str]:
        """The queries have them, and the model does not."""
        numbers = self.classes.model_numbers
        return [self.classes.names[number] for number in sorted(self.per_class) if numbers[number] < 0]

    @property
    def classes_left_out(self) -> list[str]:
        return [name for number, name in enumerate(self.classes.names) if number not in self.per_class]

    def remarks(self) -> list[str]:
        """What a reader of the figures has to know about the classes."""
        remarks = []
        if self.classes.is_by_number:
            remarks.append("Only one of the model and the data names its classes, so they are matched by number.")
        if names := self.unknown_classes:
            remarks.append(
                f"The model does not know {counted(len(names), 'class')} of the queries, and that counts against it: "
                f"{examples(names, 5)}."
            )
        if names := self.classes_left_out:
            remarks.append(
                f"No query has {examples(names, 5)}, so the figures leave out {counted(len(names), 'class')}."
            )
        return remarks


class Judge:
    key: str  # This names its measure.
    queries: Queries

    def judge(
        self, predictors: Sequence[Predictor], watch: Watcher, decoder: str = "auto", frozen: OnlyOnce | None = None
    ) -> Judgement:
        """`predictors` are copies of one model, each on its own device. All ranks must call this, and get the same.

        With `frozen`, the backbone is the same in every call, and what is computed only once runs inside it.
        """
        raise NotImplementedError

    def pictures(
        self, predictor: Predictor, judgement: Judgement, decoder: str, rgb_bands: Sequence[str]
    ) -> list[Image.Image]:
        """One for each of the mistakes. A rank may call this alone."""
        raise NotImplementedError
