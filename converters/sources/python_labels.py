"""The lists of labels, and the groups, in the samples of a Python data set."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from fastload.converters.encode import field_types
from fastload.converters.encode.fields import FieldOptions
from fastload.converters.labels.columns import are_categories
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.tables import as_cell
from fastload.converters.source import LABEL_KEYS

Listed = list[str | float] | None


class UseOfLists(NamedTuple):
    is_certain: bool  # If false, the lists of all samples must show that they are classes.
    are_called_labels: bool


def use_of_lists(
    firsts: Sequence[Mapping[str, Any]], wanted: FieldOptions, classes: Sequence[str], layout: LayoutOptions
) -> UseOfLists | None:
    """Judges by some samples' values whether the labels may be lists of classes. It gives None if they are not."""
    lists = [(key, as_list(values[key]) or ()) for values in firsts if (key := _key_of_list(values))]
    keys = {key for key, _ in lists}
    has_class = any(field_types.is_whole_number(without_axis(own.get(key))) for own in firsts for key in LABEL_KEYS)
    # Beside a class, or where `fields` says what they are, lists are further fields.
    are_free = bool(keys) and not has_class and keys.isdisjoint(wanted.kinds) and all(map(wanted.includes, keys))
    are_called_labels = keys <= {"label", "labels"}
    has_names = are_called_labels and any(isinstance(element, str) for _, listed in lists for element in listed)
    is_certain = layout.multi_label or (layout.joins_multi_label and (are_free or has_class))
    return UseOfLists(is_certain, are_called_labels) if is_certain or (are_free and (classes or has_names)) else None


def take_list(values: dict[str, Any]) -> Listed:
    """Removes the labels from a sample's values, and returns them. A lone one is a list of one."""
    key = _key_of_list(values) or next((key for key in LABEL_KEYS if key in values), "")
    value = values.get(key)
    listed = as_list([value]) if as_list(value) is None else as_list(value)
    if listed is not None or value is None:
        values.pop(key, None)
    return listed


def _key_of_list(values: Mapping[str, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if as_list(values.get(key)) is not None), None)


def without_axis(value: Any) -> Any:
    """Some data sets, such as MedMNIST's, give a class as an array of one number."""
    return value[0] if getattr(value, "shape", None) == (1,) else value


def as_group(value: Any) -> str | None:
    return as_cell(value.tolist() if hasattr(value, "tolist") else value) or None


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


def spelt(listed: Listed, numbers: Mapping[str, int]) -> str | None:
    """Spells the list as a table's cell would. A known name becomes its number, since it may itself look like one."""
    if listed is None:
        return None
    return str([str(numbers.get(each, each)) if isinstance(each, str) else each for each in listed])
