"""Hugging Face's Parquet shards: a column of encoded images, and perhaps one of labels."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastload.converters.scratch import Scratch
from fastload.converters.source import LABEL_KEYS, Item, Source, examples, in_split_order, split_among
from fastload.converters.splits import number_classes
from fastload.errors import FastloadError, missing_extra


def open_shards(root: Path, names: list[str], scratch: Scratch, tell: Callable[[str], None]) -> Source:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "parquet") from None
    tell(scratch.reserve(sum((root / name).stat().st_size for name in names), f"{len(names)} Parquet file(s)"))
    splits: dict[str, list[Item]] = defaultdict(list)
    class_lists = set()
    for name in names:
        try:
            with pyarrow.parquet.ParquetFile(root / name) as file:
                image, label, classes = _columns(file.schema_arrow, name)
                class_lists.add(classes)
                splits[split_among(name, names)] += _items(file, name, image, label, scratch)
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise FastloadError(f"{root / name} is not a whole Parquet file ({error}). Download it again.") from None
    if len(class_lists - {()}) > 1:
        raise FastloadError(f"The Parquet files in {root} have different class lists. Convert one data set at a time.")
    source = Source(in_split_order(splits), lambda item: scratch.read(item.key))
    number_classes(source, list(max(class_lists)))
    return source


def _columns(schema: Any, name: str) -> tuple[str, str | None, tuple[str, ...]]:
    """The image column, the label column, and the class names."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    named = {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }
    images = [field.name for field in schema if "binary" in str(field.type) and not str(field.type).startswith("list")]
    if len(images) != 1 and "image" not in images:
        raise FastloadError(
            f"{name} needs one column of encoded images, or one called 'image', but has: {examples(schema.names, 8)}."
        )
    labels = [
        column for column in LABEL_KEYS if column in schema.names and not schema.field(column).type.num_fields
    ] or list(named)
    label = labels[0] if labels else None
    return "image" if "image" in images else images[0], label, tuple(named.get(label, ()))


def _items(file: Any, name: str, image: str, label: str | None, scratch: Scratch) -> Iterator[Item]:
    rows = (
        row for batch in file.iter_batches(64, columns=[image, *filter(None, [label])]) for row in batch.to_pylist()
    )
    for number, row in enumerate(rows):
        cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
        span = scratch.keep(cell.get("bytes") or b"")
        original = f"/{cell['path']}" if cell.get("path") else ""
        yield Item(f"{name}/{number}{original}", None if row.get(label) is None else str(row[label]), span.size, span)
