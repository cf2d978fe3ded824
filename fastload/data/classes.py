"""Classes and labels: joining lists of classes by name, and the labels of an image that may have several."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastload.beton.layout import ABSENT, PRESENT, UNKNOWN
from fastload.beton.reader import Beton

MOST_NUMBERED_CLASSES = 100_000  # Labels beyond this are rather the ids of things than classes.


class LabelSet(NamedTuple):
    """What is known of an image that may have several classes. The names are sorted."""

    present: tuple[str, ...]
    # It is None for a list, which names all that its image has. Otherwise any class that is in neither is unknown.
    absent: tuple[str, ...] | None = None

    @classmethod
    def of(cls, present: Iterable[str], absent: Iterable[str] | None = None) -> Self:
        return cls(tuple(sorted(set(present))), None if absent is None else tuple(sorted(set(absent))))

    def __str__(self) -> str:
        return str(list(self.present))


Label = str | int | LabelSet | None  # A number is a place among the classes.


def join_classes(known: Sequence[str], others: Sequence[str]) -> tuple[list[str], tuple[int, ...] | None]:
    """The known classes followed by the new ones, and the number in that list of each of the others.

    The numbers are None if they are the others' own. A name that a list has twice, as ImageNet has "crane", is two
    classes, and its second in one list is its second in the other. A name is the same however Unicode spells it.
    """
    if list(known[: len(others)]) == list(others[: len(known)]):
        return list(known if len(known) > len(others) else others), None
    places: dict[str, list[int]] = {}
    for number, name in enumerate(known):
        places.setdefault(unicodedata.normalize("NFC", name), []).append(number)
    classes, numbers = list(known), []
    for name in others:
        if free := places.get(unicodedata.normalize("NFC", name)):
            numbers.append(free.pop(0))
        else:
            numbers.append(len(classes))
            classes.append(name)
    return classes, tuple(numbers)


def name_of_label(label: Label, classes: Sequence[str]) -> str:
    """It is empty for an image without a class."""
    return "|".join(names_in(label, classes))


def names_in(label: Label, classes: Sequence[str] = ()) -> tuple[str, ...]:
    """The classes that an image has."""
    if isinstance(label, LabelSet):
        return label.present
    if isinstance(label, int):
        return () if label < 0 else (classes[label] if label < len(classes) else str(label),)
    return (label,) if label else ()


def names_said_by(label: Label) -> tuple[str, ...]:
    """The classes that an image has, and those that its label names as absent."""
    return (*label.present, *(label.absent or ())) if isinstance(label, LabelSet) else names_in(label)


def vector_of(label: Label, classes: Sequence[str], length: int, number_of: Callable[[str], int]) -> NDArray[np.int8]:
    """One image's row of `label_vectors`. `classes` name a label that is a number, and `number_of` places a name."""
    present = names_in(label, classes)
    absent = label.absent if isinstance(label, LabelSet) else None if present else ()
    vector = np.full(length, ABSENT if absent is None else UNKNOWN, np.int8)
    vector[[number_of(name) for name in absent or ()]] = ABSENT
    vector[[number_of(name) for name in present]] = PRESENT
    return vector


def label_vectors(beton: Beton) -> NDArray[np.int8]:
    """(samples, the beton's own classes) of PRESENT, ABSENT and UNKNOWN. A single class rules out the others."""
    catalog, rows = beton.intact_catalog(), beton.structure.rows
    if catalog and catalog.multi_label:
        return catalog.labels()
    has_numbers = "label" in beton.structure.fields and rows["label"].dtype.kind == "i"
    numbers = rows["label"] if has_numbers else np.full(len(beton), -1)
    labelled = np.flatnonzero(numbers >= 0)
    vectors = np.full((len(beton), len(beton.classes) or int(numbers.max(initial=-1)) + 1), UNKNOWN, np.int8)
    vectors[labelled] = ABSENT
    vectors[labelled, numbers[labelled]] = PRESENT
    return vectors


def numbered(highest_label: int) -> list[str]:
    """Classes without names are named by their numbers."""
    return [str(number) for number in range(highest_label + 1)] if highest_label < MOST_NUMBERED_CLASSES else []
