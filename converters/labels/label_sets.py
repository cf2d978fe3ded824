"""Labels as a table or a shard has written them, where an image may have several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fastload.beton.layout import MultiLabel
from fastload.converters.labels.names import class_name
from fastload.converters.labels.options import LayoutOptions
from fastload.data.classes import Label, LabelSet
from fastload.wording import option, options_in

Written = str | LabelSet  # This is an image's label as it was written. The text is one class, or empty for no label.
GAPS = frozenset({"", "na", "n/a", "#n/a", "nan", "none", "null"})  # Programs write these for a missing value.


class ReadLabels(NamedTuple):
    labels: list[Written]
    remarks: Sequence[str] = ()  # These go into the plan. Each names the option that it is about.
    are_names_whole: bool = True  # If false, a name may yet be a list that nothing has parted.


def as_label(cell: str) -> str:
    return class_name(cell.replace("\xa0", " ").strip("\0 \u200b"))


def joined(first: Written, second: Written) -> Written:
    """An image with several rows has each class that any of them gives it."""
    if not (first and second):
        return first or second
    one, other = (label if isinstance(label, LabelSet) else LabelSet((label,)) for label in (first, second))
    present = {*one.present, *other.present}
    if one.absent is None or other.absent is None:
        return LabelSet.of(present)
    return LabelSet.of(present, {*one.absent, *other.absent} - present)


def renamed(label: Written, renaming: Mapping[str, str | None]) -> Written | None:
    if not isinstance(label, LabelSet):
        return renaming.get(label, label)
    if not renaming:
        return label
    present, absent = ([new for name in names or () if (new := renaming.get(name, name))] for names in label)
    # A list of only -1 says that the image has no label, and not that it has none of the classes.
    if label.absent is None:
        return LabelSet.of(present) if present or not label.present else None
    return LabelSet.of(present, absent)


def kind_of(labels: Iterable[Label], options: LayoutOptions) -> MultiLabel | None:
    """It is None if these are ordinary single classes."""
    have_columns = {label.absent is not None for label in labels if isinstance(label, LabelSet)}
    return "columns" if True in have_columns else "lists" if have_columns or options.multi_label else None


def on_unused_cell_options(options: LayoutOptions, plan: Iterable[str]) -> list[str]:
    """The plan names each of these options that has had an effect."""
    causes = {
        "label_separator": "no cell has it",
        "minus_one_means": "no class's column has -1",
        "blank_means": "no cell of labels is empty",
    }
    used = options_in(" ".join(plan))
    return [
        f"Warning: {option(name)} was not used, since {cause}."
        for name, cause in causes.items()
        if getattr(options, name) and name not in used
    ]
