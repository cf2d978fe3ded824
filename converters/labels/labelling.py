"""Giving a source's images the labels of a table."""

import re
from collections import defaultdict
from typing import NamedTuple

from fastload.converters.labels.finding import AMBIGUOUS, Find, Finder, seen_from
from fastload.converters.labels.parsing import read_labels
from fastload.converters.labels.tables import Entry, Table
from fastload.converters.source import Item, Source, examples
from fastload.converters.sources import imagenet
from fastload.errors import FastloadError


class Matched(NamedTuple):
    """What one table says of a source's images."""

    table: Table
    labels: dict[Item, str]  # The label is "" where a row has none.
    classes: list[str]
    notes: list[str]


class Matcher:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._items = [item for split in source.splits.values() for item in split]
        self._anywhere = Finder(self._items)

    def match(self, table: Table, needs_heading: bool = False) -> Matched:
        """With `needs_heading`, a column is taken for the labels only if its heading says so."""
        ways = [find for find in (seen_from(table.folder, self._items, self._anywhere), self._anywhere.find) if find]
        entries, classes, notes = read_labels(
            table, lambda cell: any(find(cell) is not None for find in ways), needs_heading
        )
        if entries and not any(entry.path for entry in entries):
            entries = imagenet.pair_bare_labels(self._source, entries, table)
        labels, unmatched = _match(entries, _best_way(ways, entries), self._items, table)
        if not labels:
            raise FastloadError(
                f"None of the paths in {table}, such as {examples(e.path for e in entries[:1])}, names an image."
            )
        if unmatched:
            shown = examples(f"line {entry.line} ({entry.path})" for entry in unmatched)
            notes.append(f"{len(unmatched):,} rows of {table} name no image: {shown}.")
        if not classes:
            _check_spelling(entries, notes, table)
        return Matched(table, {self._items[index]: label for index, label in labels.items()}, classes, notes)


def apply_labels(source: Source, table: Table) -> None:
    relabel(source, [Matcher(source).match(table)])


def relabel(source: Source, tables: list[Matched], adds_classes: bool = False) -> None:
    """The tables' labels replace the folders' in every split that they label.

    With `adds_classes`, a label that train lacks becomes a class of its own, and otherwise it is an error.
    """
    labels = {item: label for matched in tables for item, label in matched.labels.items()}
    origin = examples(matched.table for matched in tables)
    source.notes += [note for matched in tables for note in matched.notes]
    relabelled = [name for name, split in source.splits.items() if any(map(labels.get, split))]
    for name in relabelled:
        source.splits[name] = [item._replace(label=labels.get(item) or None) for item in source.splits[name]]
        source.label_origins[name] = examples(
            m.table for m in tables if m.labels and _speaks_of(m, source.splits[name])
        )
    if relabelled:
        ordered = list(dict.fromkeys(name for matched in tables for name in matched.classes))
        _settle_classes(source, relabelled, origin, ordered, adds_classes)


def _speaks_of(matched: Matched, split: list[Item]) -> bool:
    names = {item.name for item in matched.labels}
    return any(item.name in names for item in split)


def _best_way(ways: list[Find], entries: list[Entry]) -> Find:
    """The table's own folder comes first, so it wins unless the whole source gives clearly more rows an image."""
    probed = entries[:: len(entries) // 1000 + 1]
    hits = [sum(find(entry.path) not in (None, AMBIGUOUS) for entry in probed) for find in ways]
    return ways[0] if hits[0] and hits[0] >= 0.8 * hits[-1] else ways[-1]


def _match(entries: list[Entry], find: Find, items: list[Item], file: Table) -> tuple[dict[int, str], list[Entry]]:
    labels: dict[int, str] = {}
    unmatched = []
    for entry in entries:
        index = find(entry.path)
        if index is None:
            unmatched.append(entry)
        elif index == AMBIGUOUS:
            raise FastloadError(
                f"{file}, line {entry.line}: {entry.path!r} fits several images. Give its whole path in the source."
            )
        elif labels.setdefault(index, entry.label) != entry.label:
            raise FastloadError(
                f"{file}, line {entry.line}: {items[index].name} is labelled both {labels[index]!r} and "
                f"{entry.label!r}. Keep one."
            )
    return labels, unmatched


def _class_number(label: str) -> int | None:
    """Also as spreadsheets write it: 3.0 or 3E+00. Not 1.000, which may be a thousand."""
    match = re.fullmatch(r"-1(\.0)?|\d{1,6}([.,]0{1,2})?|\d([.,]\d+)?[eE]\+0?[0-5]", label)
    number = float(label.replace(",", ".")) if match else 0.5
    return int(number) if number.is_integer() else None


def _check_spelling(entries: list[Entry], notes: list[str], file: Table) -> None:
    lines = {entry.label: entry.line for entry in reversed(entries) if entry.label}
    words = [label for label in lines if _class_number(label) is None]
    if 0 < len(words) < len(lines) / 2 and len(words) <= 3:
        raise FastloadError(
            f"{file}, line {lines[words[-1]]}: {words[-1]!r} is not a class number like the other labels. "
            "Write it as plain digits, leave it empty, or use names throughout."
        )
    alike = defaultdict(list)
    for label in words:
        alike[" ".join(label.casefold().rstrip(".").split())].append(f"{label!r} (line {lines[label]})")
    if doubles := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        notes.append(
            f"Warning: these labels in {file} look alike, but are kept as different classes: {examples(doubles)}."
        )


def _settle_classes(source: Source, relabelled: list[str], origin: str, ordered: list[str], adds_classes: bool) -> None:
    """`ordered` are the classes in the tables' own order, if they have one."""

    def labels_in(splits: list[str]) -> set[str]:
        return {item.label for split in splits for item in source.splits[split] if isinstance(item.label, str)}

    first, *others = source.splits
    given = labels_in(relabelled)
    known = source.classes if first not in relabelled and source.classes else sorted(labels_in([first]))
    if ordered and (first in relabelled or not known):
        known = list(dict.fromkeys([*ordered, *known]))
    # Whole numbers are class numbers, unless they are the folders' names.
    numbers = {label: number for label in given if (number := _class_number(label)) is not None}
    if not ordered and len(numbers) == len(given) and (first in relabelled or not given <= set(known)):
        if first in relabelled or not known:
            known = [str(number) for number in range(max(numbers.values(), default=-1) + 1)]
        names = {
            label: known[number] if 0 <= number < len(known) else None if number < 0 else label
            for label, number in numbers.items()
        }
        for split in relabelled:
            source.splits[split] = [item._replace(label=names.get(str(item.label))) for item in source.splits[split]]
    for split in set(others) - set(relabelled):
        # This split's own labels are kept only if they name the same classes. Its numbers would now mean other classes.
        own = {item.label for item in source.splits[split]} - {None}
        if own - set(known) and (first in relabelled or labels_in([split])):
            source.splits[split] = [item._replace(label=None) for item in source.splits[split]]
            source.label_origins.pop(split, None)
            source.notes.append(
                f"The labels of {split} ({examples(sorted(map(str, own)))}) are not the training classes, so it "
                "gets -1."
            )
    strangers = sorted(labels_in(others) - set(known))
    if known and strangers and adds_classes:
        source.notes.append(f"Classes that train lacks, numbered after all of train's: {examples(strangers)}.")
    elif known and strangers:
        raise FastloadError(
            f"With {origin}, the labels {examples(strangers)} are not among the training classes ({examples(known)}). "
            "Use the same names in every split, or class numbers from 0."
        )
    source.classes = known + strangers
