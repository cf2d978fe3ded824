"""Numbering the classes."""

import re

from fastload.converters.source import Source


def number_classes(source: Source, names: list[str]) -> None:
    """For sources that store a label with each image. Whole numbers stay class numbers, and index `names` if given."""
    labels = {item.label for items in source.splits.values() for item in items if isinstance(item.label, str)}
    if not all(re.fullmatch(r"-1|\d{1,6}", label) for label in labels):
        source.classes = sorted(labels)
        return
    count = max(map(int, labels), default=-1) + 1
    source.classes = [*names, *map(str, range(len(names), count))]
    for items in source.splits.values():
        items[:] = [item._replace(label=None if item.label in (None, "-1") else int(item.label or 0)) for item in items]
