"""From labels as they were written to the list of classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from fastload.converters.labels import cell_lists, label_sets
from fastload.converters.labels.label_sets import Written
from fastload.converters.labels.listing import Arrangement, Listing
from fastload.converters.labels.names import class_name, declared_split, whole_number
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.source import SPLITS, Item
from fastload.data.classes import Label, LabelSet, names_in, names_said_by
from fastload.errors import FastloadError
from fastload.files import as_unicode
from fastload.wording import counted, examples, option

# Numbers below this are class numbers however few of them occur, as in a part of ImageNet. Higher ones must be dense.
_USUAL_MOST_CLASSES = 1000
_STRAY = re.compile(r"[-\d.,\s]*\d[\d.,\s]*|#?n/?a|nan|null|none|\?|#\w+[!?]", re.IGNORECASE)

Renaming = dict[str, str | None]  # It maps a label as it was written to its class, or to None for no class.


def name_classes(
    training: Collection[str], held_out: Collection[str], known: Sequence[str]
) -> tuple[list[str], Renaming]:
    """Gives the training classes in order, for labels that come without a list of them.

    If the `known` classes of a data set are named by numbers, the labels that are appended to it are names too.
    """
    numbers = {label: number for label in {*training, *held_out} if (number := whole_number(label)) is not None}
    if len(numbers) < len({*training, *held_out}):
        return sorted(training), {}
    values = set(numbers.values())
    if all(whole_number(name) is not None for name in known) and list(known) != list(map(str, range(len(known)))):
        return _named_by(numbers, values if "-1" in known else values - {-1})
    highest, are_signs = max(values, default=-1), {numbers[label] for label in training} == values == {-1, 1}
    if min(values, default=0) >= -1 and highest < max(_USUAL_MOST_CLASSES, 2 * len(values)) and not are_signs:
        classes = [str(number) for number in range(highest + 1)]
        return classes, by_number(numbers.keys(), classes)
    # These are catalogue numbers, years or signs. Each is the name of a class.
    return _named_by(numbers, values - {-1} if min(values) == -1 and not are_signs else values)


def _named_by(numbers: Mapping[str, int], classes: set[int]) -> tuple[list[str], Renaming]:
    return list(map(str, sorted(classes))), {text: str(n) if n in classes else None for text, n in numbers.items()}


def by_number(labels: Collection[str], classes: Sequence[str]) -> Renaming:
    """Takes whole numbers for places among known classes, unless they are those classes' names."""
    numbers = {label: number for label in labels if (number := whole_number(label)) is not None}
    if len(numbers) < len(labels) or set(labels) <= set(classes):
        return {}
    are_names = all(name.lstrip("-").isdecimal() for name in classes) and set(map(str, numbers.values())) <= set(
        classes
    )
    if are_names:
        return {label: str(number) for label, number in numbers.items()}
    return {label: _class_at(number, classes) for label, number in numbers.items()}


def arrange_stored_labels(listing: Listing, options: LayoutOptions) -> Arrangement:
    """For a format that stores a label with each image. Its numbers are places among the source's classes, if any."""
    splits, origin, meanings = _by_declared_split(listing.items), listing.details.label_origin, listing.details.meanings
    classes = list(map(class_name, listing.source.classes))
    try:
        label_of, remarks = _stored_labels(splits, classes, options)
        written = [{label_of[item.label] for item in items} for items in splits.values()]
        said = [{name for label in labels for name in names_said_by(label)} for labels in written]
        if classes:
            numbers = {name: whole_number(name) for names in said for name in names}
            renaming = {name: _class_at(number, classes) for name, number in numbers.items() if number is not None}
        else:
            classes, renaming = name_classes(next(filter(None, said), ()), set().union(*said), options.known_classes)
        final = {stored: label_sets.renamed(label, renaming) or None for stored, label in label_of.items()}
        further = sorted({name for label in final.values() for name in names_said_by(label)}.difference(classes))
        if listing.source.classes and (numbers_beyond := [name for name in further if name in renaming.values()]):
            raise ValueError(
                f"they include {numbers_beyond[0]}, and the source names only {counted(len(classes), 'class')}. Mend "
                "that label, or add its class."
            )
    except ValueError as error:
        doubts = dict.fromkeys(splits, f"Cannot use the labels from {origin}: {error}")
        return Arrangement(splits, origin, classes, meanings, meanings, doubts)
    named = {split: [item._replace(label=final[item.label]) for item in items] for split, items in splits.items()}
    with_labels = [*meanings, f"In {origin}, {'; '.join(remarks)}."] if remarks else meanings
    return Arrangement(named, origin, classes + further, with_labels, meanings)


def _stored_labels(
    splits: Mapping[str, list[Item]], classes: Collection[str], options: LayoutOptions
) -> tuple[dict[Label, Written], Sequence[str]]:
    """Reads each distinct label as a table's cell would be read, and gives the remarks on that. Raises ValueError."""
    items = [item for own in splits.values() for item in own]
    firsts = {item.label: item.name for item in reversed(items)}
    known = {label for label in firsts if isinstance(label, LabelSet) or label in classes}
    cells = {label: "" if label is None else str(label) for label in firsts if label not in known}
    read = cell_lists.from_cells("label", list(cells.values()), [firsts[label] for label in cells], options)
    label_of: dict[Label, Written] = dict(zip(cells, read.labels, strict=True))
    check_labels(((item.name, label_of.get(item.label, "")) for item in items), read.are_names_whole)
    return label_of | {label: label if isinstance(label, LabelSet) else str(label) for label in known}, read.remarks


def _by_declared_split(items: Sequence[Item]) -> dict[str, list[Item]]:
    """A source may spell a split otherwise, as in "validation"."""
    meanings = {name: declared_split(name or "train") for name in {item.split for item in items}}
    splits: dict[str, list[Item]] = {split: [] for split in SPLITS}
    for item in items:
        if (split := meanings[item.split]) is None:
            raise FastloadError(f"{item.name} is in the split {item.split!r}. Rename that to train, val or test.")
        splits[split].append(item)
    return {split: own for split, own in splits.items() if own}


def _class_at(number: int, classes: Sequence[str]) -> str | None:
    return None if number == -1 else classes[number] if 0 <= number < len(classes) else str(number)


def check_labels(labels: Iterable[tuple[str, Written]], are_names_whole: bool, are_tags: bool = False) -> list[str]:
    """Each label comes after the place where it stands. Returns warnings, and raises ValueError."""
    places, counts = dict[str, str](), Counter[str]()
    for place, written in labels:
        for name in names_in(written):
            places.setdefault(name, place)
            counts[name] += 1
    if broken := next((label for label in places if "\n" in label), None):
        raise ValueError(f"the label that ends on {places[broken]} spans several lines. Close its quotes.")
    if garbled := next((label for label in places if as_unicode(label) != label), None):
        raise ValueError(
            f"{places[garbled]} has the label {as_unicode(garbled)!r}, which is not Unicode. Save the labels as UTF-8."
        )
    if not are_names_whole:
        cell_lists.ask_about_lists(places, are_tags)
    others = [label for label in places if whole_number(label) is None]
    fractions = [label for label in others if re.fullmatch(r"-?\d*[.,]\d+([eE][-+]?\d+)?", label)]
    if 2 * len(fractions) > len(places) > sum(counts.values()) / 2:
        raise ValueError(
            f"its labels, such as {fractions[0]} ({places[fractions[0]]}), look like measurements, and each would "
            f"become a class. Choose a column of classes with {option('label_columns')}, or pass "
            f"{option('labels', 'none')}."
        )
    # A word among numbers may be a class, as a plus sign among digits is. Then it recurs, and is no mark of a gap.
    strays = [label for label in others if counts[label] < 2 or _STRAY.fullmatch(label)]
    if strays and len(others) <= 3 and 2 * len(others) < len(places):
        raise ValueError(
            f"{places[strays[0]]}: {strays[0]!r} is not a class number like the other labels. Write it as plain "
            "digits, leave it empty, or use names throughout."
        )
    alike = defaultdict(list)
    for label in others:
        likeness = " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
        alike[likeness].append(f"{label!r} ({places[label]})")
    doubles = [" and ".join(group) for group in alike.values() if len(group) > 1]
    return [f"these labels look alike, but are kept as different classes: {examples(doubles)}."] if doubles else []
