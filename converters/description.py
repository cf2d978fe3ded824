"""Telling the user how a source was understood. This is written from the final state, so it cannot be out of date."""

import posixpath
from collections import defaultdict

from fastload.converters.source import Item, Source, examples
from fastload.terminal import counted

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")


def describe(source: Source, name: object, wants_labels: bool, is_only_some: bool = False) -> list[str]:
    """With `is_only_some`, the splits hold just the images that this conversion takes of the source."""
    splits = "; ".join(_describe_split(source, split) for split in source.splits)
    lines = [f"Read {name} as {source.layout}. {'To convert here: ' if is_only_some else ''}{splits}."]
    fields = [f"the field {field!r} of {count:,} samples" for field, count in sorted(source.unused_fields.items())]
    if unused := [*fields, *kinds(source.others)]:
        # A metadata file needs no hint, because it has already been tried and has a note of its own.
        has_table = any(item.name.endswith(_TABLE_SUFFIXES) and "metadata." not in item.name for item in source.others)
        hint = (
            " If a table has the labels, name it with --labels."
            if has_table and wants_labels and not source.classes
            else ""
        )
        lines.append(f"Left unused: {examples(unused, 8)}.{hint}")
    return lines + _on_labels(source, is_only_some)


def kinds(files: list[Item]) -> list[str]:
    """Files by their names where they are few, and otherwise counted by their extensions."""
    by_suffix = defaultdict(list)
    for item in files:
        by_suffix[posixpath.splitext(item.name)[1].lower() or "other"].append(item.name)
    groups = sorted(by_suffix.items(), key=lambda pair: -len(pair[1]))
    return [
        text for suffix, names in groups for text in (names if len(names) <= 2 else [f"{len(names):,} {suffix} files"])
    ]


def _describe_split(source: Source, split: str) -> str:
    items = source.splits[split]
    if split not in source.label_origins or not items:
        return f"{split}: {counted(len(items), 'image')}"
    is_labelled = any(item.label is not None for item in items)
    return f"{split}: {counted(len(items), 'image')}, " + (
        f"labels from {source.label_origins[split]}" if is_labelled else "no labels"
    )


def _on_labels(source: Source, is_only_some: bool) -> list[str]:
    items = [item for split in source.label_origins for item in source.splits[split]]
    labels, lines = {item.label for item in items}, []
    if source.classes and None in labels:
        unlabelled = [item.name for item in items if item.label is None]
        lines.append(f"{len(unlabelled):,} image(s) have no class, and get the label -1: {examples(unlabelled)}.")
    if is_only_some:
        return lines
    if items and (empty := [name for number, name in enumerate(source.classes) if not {name, number} & labels]):
        lines.append(f"Classes without an image, which keep their numbers: {examples(empty)}.")
    if len(source.classes) == 1 and "the folders" in source.label_origins.values():
        lines.append(
            f"There is only one class, {source.classes[0]}. If its folders are the classes, name it as the source."
        )
    return lines
