"""Joining lists of classes by name."""

import unicodedata
from collections.abc import Sequence

MOST_NUMBERED_CLASSES = 100_000  # Labels beyond this are rather the ids of things than classes.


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


def name_of_label(label: str | int | None, classes: Sequence[str]) -> str:
    """It is empty for an image without a class."""
    if label is None or isinstance(label, str):
        return label or ""
    return "" if label < 0 else classes[label] if label < len(classes) else str(label)


def numbered(highest_label: int) -> list[str]:
    """Classes without names are named by their numbers."""
    return [str(number) for number in range(highest_label + 1)] if highest_label < MOST_NUMBERED_CLASSES else []
