"""Giving a source's images the labels of a table."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fastload.converters import imagenet
from fastload.converters.labels import Entry, read_entries
from fastload.converters.source import Item, Source, examples
from fastload.errors import FastloadError

_AMBIGUOUS = -1


def _parts(path: str) -> list[str]:
    if not path.isascii():  # in an ASCII locale, a file's UTF-8 name arrives as escaped bytes
        with suppress(UnicodeError):
            path = path.encode(errors="surrogateescape").decode()
    return [part for part in unicodedata.normalize("NFC", path).replace("\\", "/").split("/") if part not in ("", ".")]


def _without_extension(path: str) -> str:
    return re.sub(r"\.\w{1,4}$", "", path).casefold()


class _Finder:
    """Finds an image by any end of its path, or a longer path that ends in it; else without extension or case."""

    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._tables: dict[tuple[int, bool], dict[str, int]] = {}

    def find(self, path: str) -> int | None:
        parts = _parts(path)
        for loose in (False, True):
            for depth in range(min(len(parts), self._deepest), 0, -1):
                key = "/".join(parts[-depth:])
                table = self._table(depth, loose)
                index = table.get(key.casefold(), table.get(_without_extension(key))) if loose else table.get(key)
                # Leading folders may be dropped only where the image's own path has none left to disagree with them.
                if index is not None and (
                    depth == len(parts) or (index >= 0 and len(_parts(self._items[index].name)) == depth)
                ):
                    return index
        return None

    @cached_property
    def _deepest(self) -> int:
        return max(item.name.count("/") for item in self._items) + 1

    def _table(self, depth: int, loose: bool) -> dict[str, int]:
        if (depth, loose) not in self._tables:
            table = self._tables[depth, loose] = {}
            simplify: Callable[[str], str] = _without_extension if loose else str
            whole = set()
            for index, item in enumerate(self._items):
                if (
                    len(parts := _parts(item.name)) >= depth
                    and (key := simplify("/".join(parts[-depth:]))) not in whole
                ):
                    is_whole = len(parts) == depth and not loose  # an exact path beats the end of a longer one
                    table[key] = _AMBIGUOUS if key in table and not is_whole else index
                    whole.update([key] * is_whole)
        return self._tables[depth, loose]


def apply_labels(source: Source, file: Path) -> None:
    """The table's labels replace the folders' in every split that it speaks of."""
    items = [item for split in source.splits.values() for item in split]
    finder = _Finder(items)
    entries = read_entries(file, lambda cell: finder.find(cell) is not None)
    if entries and not any(entry.path for entry in entries):
        entries = imagenet.pair_bare_labels(source, entries, file)
    labels, unmatched = _match(entries, finder, items, file)
    if unmatched:
        source.notes.append(
            f"{len(unmatched):,} rows of {file} name no image: "
            f"{examples(f'line {e.line} ({e.path})' for e in unmatched)}."
        )
    _check_spelling(entries, source.notes, file)
    start, relabelled = 0, []
    for name, split in source.splits.items():
        own = [labels.get(index) for index in range(start, start + len(split))]
        start += len(split)
        if any(label is not None for label in own):
            relabelled.append(name)
            source.splits[name] = [item._replace(label=label or None) for item, label in zip(split, own, strict=True)]
            if missing := [item.name for item in source.splits[name] if item.label is None]:
                source.notes.append(
                    f"{len(missing):,} images have no label in {file}, and get -1: {examples(missing)}."
                )
    _settle_classes(source, relabelled, file)


def _match(entries: list[Entry], finder: _Finder, items: list[Item], file: Path) -> tuple[dict[int, str], list[Entry]]:
    labels: dict[int, str] = {}
    unmatched = []
    for entry in entries:
        index = finder.find(entry.path)
        if index is None:
            unmatched.append(entry)
        elif index == _AMBIGUOUS:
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


def _check_spelling(entries: list[Entry], notes: list[str], file: Path) -> None:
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


def _settle_classes(source: Source, relabelled: list[str], file: Path) -> None:
    def labels_in(splits: list[str]) -> set[str]:
        return {item.label for split in splits for item in source.splits[split] if isinstance(item.label, str)}

    first, *others = source.splits
    given = labels_in(relabelled)
    known = source.classes if first not in relabelled and source.classes else sorted(labels_in([first]))
    # Whole numbers are class numbers, unless they are the folders' names.
    numbers = {label: number for label in given if (number := _class_number(label)) is not None}
    if len(numbers) == len(given) and (first in relabelled or not given <= set(known)):
        if first in relabelled or not known:
            known = [str(number) for number in range(max(numbers.values(), default=-1) + 1)]
        names = {
            label: known[number] if 0 <= number < len(known) else None if number < 0 else label
            for label, number in numbers.items()
        }
        for split in relabelled:
            source.splits[split] = [item._replace(label=names.get(str(item.label))) for item in source.splits[split]]
    for split in set(others) - set(relabelled):
        # Its own labels stand only if they are names of the same classes; its numbers would now mean other classes.
        own = {item.label for item in source.splits[split]} - {None}
        if own - set(known) and (first in relabelled or labels_in([split])):
            source.splits[split] = [item._replace(label=None) for item in source.splits[split]]
            source.notes.append(
                f"The labels of {split} ({examples(sorted(map(str, own)))}) are not the training classes, so it "
                "gets -1."
            )
    if known and (strangers := sorted(labels_in(others) - set(known))):
        raise FastloadError(
            f"With {file}, the labels {examples(strangers)} are not among the training classes ({examples(known)}). "
            "Use the same names in every split, or class numbers from 0."
        )
    source.classes = known or sorted(labels_in(others))
