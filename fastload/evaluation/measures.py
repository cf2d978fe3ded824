"""Accuracy, average precision and IoU, each with its queries' credits and its figures for each class."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.runs.answers import Answers

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class ClassFigure(NamedTuple):
    value: float
    interval: tuple[float, float]
    images: int  # This many queries truly have the class.

    @classmethod
    def of(cls, answers: Answers, images: int) -> "ClassFigure":
        return cls(answers.value, answers.interval(), images)


def pseudo_values(value: float, changes: Floats, sizes: Integers | int = 1) -> Floats:
    """The jackknife's credits, whose mean is `value`. `changes` are what leaving out each unit would add to it."""
    return value * sizes - (len(changes) - 1) * np.mean(sizes) * (changes - changes.mean())


# ---- One class an image


def recalls(is_right: NDArray[np.bool_], truths: Integers, groups: Integers) -> dict[int, ClassFigure]:
    """The accuracy on each class that has a query."""
    return {
        number: ClassFigure.of(Answers.of(is_right[own], groups[own]), len(own))
        for number, own in _places_by_value(truths).items()
    }


def balanced_credits(is_right: NDArray[np.bool_], truths: Integers) -> Floats:
    """Their mean is that of the classes' recalls."""
    _, places, counts = np.unique(truths, return_inverse=True, return_counts=True)
    recall = np.bincount(places, is_right) / counts
    changes = (recall[places] - is_right) / np.maximum(counts[places] - 1, 1) / len(counts)
    return pseudo_values(float(recall.mean()), changes)


# ---- Several classes an image


def average_precision(scores: NDArray[Any], labels: NDArray[Any], groups: Integers) -> tuple[ClassFigure, Floats]:
    """One class's AP, without interpolation, and what leaving out each query would add to it.

    `labels` are 1, 0, or -1 for unknown, and at least one is 1.
    """
    known = np.flatnonzero(labels >= 0)
    is_positive = labels[known] > 0
    # Queries with equal scores share a threshold. The thresholds rise, and each retrieves all from itself upwards.
    _, threshold, tied = np.unique(scores[known], return_inverse=True, return_counts=True)
    positives = np.bincount(threshold, is_positive)
    retrieved, found = (np.cumsum(counts[::-1])[::-1] for counts in (tied, positives))
    total, count = float((positives * found / retrieved).sum()), int(found[0])

    # A query that is left out changes the precision at its own threshold and at the lower ones.
    fewer = np.maximum(retrieved - 1, 1)
    without_negative = np.cumsum(positives * (found / fewer - found / retrieved))
    without_positive = np.cumsum(positives * ((found - 1) / fewer - found / retrieved)) - (found - 1) / fewer
    value, changes = total / count, np.zeros(len(labels))
    changes[known] = without_negative[threshold] / count
    rest = (total + without_positive[threshold[is_positive]]) / max(count - 1, 1)
    changes[known[is_positive]] = rest - value if count > 1 else 0.0

    if count > 1 and value < 1:
        answers = Answers.of(pseudo_values(value, changes), groups)
    else:  # The jackknife sees no spread here, and the class is only as well known as its positives are many.
        answers = Answers.of(np.full(count, value), groups[labels > 0])
    return ClassFigure(value, answers.interval(), count), changes


# ---- A class for each pixel


class Overlaps(NamedTuple):
    """A row for each query and each class that its mask or its prediction has. The counts are of pixels."""

    queries: Integers
    classes: Integers
    intersections: Integers
    unions: Integers
    truths: Integers


def mean_iou(overlaps: Overlaps, groups: Integers, name: str) -> tuple[Answers, dict[int, ClassFigure]]:
    """The IoU of the pixels of all queries together. A class counts if some mask or some prediction has it."""
    _, group_of_query, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    figures, changes = {}, np.zeros(len(sizes))
    for number, rows in _places_by_value(overlaps.classes).items():
        having, places = np.unique(group_of_query[overlaps.queries[rows]], return_inverse=True)
        intersections, unions = (np.bincount(places, each[rows]) for each in (overlaps.intersections, overlaps.unions))
        value, own = float(intersections.sum() / unions.sum()), np.zeros(len(having))
        if len(having) > 1:
            own = (intersections.sum() - intersections) / (unions.sum() - unions) - value
        changes[having] += own
        images = int(np.count_nonzero(overlaps.truths[rows]))
        figures[number] = ClassFigure(value, Answers.of(pseudo_values(value, own)).interval(), images)
    mean = float(np.mean([figure.value for figure in figures.values()]))
    return Answers(pseudo_values(mean, changes / len(figures), sizes), sizes, name), figures


def _places_by_value(values: Integers) -> dict[int, Integers]:
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=True))
