"""The samples of a Python data set that have a list as their label."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from fastload.converters.encode import field_types
from fastload.converters.labels.columns import are_categories
from fastload.converters.source import LABEL_KEYS

Listed = list[str | float] | None


def key_of_list(values: Mapping[str, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if as_list(values.get(key)) is not None), None)


def as_list(value: Any) -> Listed:
    """Gives None for anything but a flat list, set or array of names or numbers."""
    if getattr(value, "ndim", None) == 1:
        value = value.tolist()
    if not isinstance(value, list | tuple | Set):
        return None
    elements = [each.item() if getattr(each, "ndim", None) == 0 else each for each in value]
    return elements if all(isinstance(each, str | int | float) for each in elements) else None


def are_classes(lists: Sequence[Listed], classes: Sequence[str], are_called_labels: bool) -> bool:
    """Without `classes`, numbers may be values to predict or the letters of a word, and texts may be captions."""
    given = [each for each in lists if each is not None]
    elements, lengths = [element for each in given for element in each], set(map(len, given))
    if not elements:
        return False
    if all(isinstance(element, str) for element in elements):
        return set(elements) <= set(classes) or (are_called_labels and are_categories(list(map(str, elements))))
    if lengths == {len(classes)} and set(elements) <= {0, 1, -1}:
        return len(classes) > 1
    are_numbers = all(map(field_types.is_whole_number, elements)) and set(elements) <= set(range(len(classes)))
    return are_numbers and len(lengths) > 1 and all(len(set(each)) == len(each) for each in given)


def as_cell(listed: Listed, numbers: Mapping[str, int]) -> str | None:
    """Spells the list as a table's cell would. A known name becomes its number, since it may itself look like one."""
    if listed is None:
        return None
    return str([str(numbers.get(each, each)) if isinstance(each, str) else each for each in listed])
