"""Hugging Face's Parquet shards: a column of encoded images, and perhaps one of labels."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastload.converters.labels.classes import number_classes
from fastload.converters.scratch import Scratch, Span
from fastload.converters.share import Share
from fastload.converters.source import (
    LABEL_KEYS,
    MAX_FILE_BYTES,
    BadImageError,
    Item,
    Source,
    examples,
    in_split_order,
    split_among,
)
from fastload.errors import FastloadError, missing_extra


def open_shards(
    root: Path, names: list[str], scratch: Scratch, tell: Callable[[str], None], share: Share | None = None
) -> Source:
    pyarrow, all_names = _import_pyarrow(), names
    own = share and share.own_shards(names)
    names = own or names
    tell(scratch.reserve(sum((root / name).stat().st_size for name in names), f"{len(names)} Parquet file(s)"))
    splits: dict[str, list[Item]] = defaultdict(list)
    class_lists, origins, unused = set(), {}, Counter[str]()
    for name in names:
        try:
            with (root / name).open("rb") as opened, pyarrow.parquet.ParquetFile(opened) as file:
                image, label, classes = _columns(file.schema_arrow, name)
                class_lists.add(classes)
                split = split_among(name, all_names)
                splits[split] += _items(file, root, name, (image, label), scratch)
                origins[split] = f"the column {label!r}"
                unused.update(dict.fromkeys(set(file.schema_arrow.names) - {image, label}, file.metadata.num_rows))
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise FastloadError(f"{root / name} is not a whole Parquet file ({error}). Download it again.") from None
    if len(class_lists - {()}) > 1:
        raise FastloadError(f"The Parquet files in {root} have different class lists. Convert one data set at a time.")

    def read(item: Item) -> bytes:
        if isinstance(item.key, Span):
            return scratch.read(item.key)
        if isinstance(item.key, Path):
            return item.key.read_bytes()
        raise BadImageError(item.key)

    source = Source(in_split_order(splits), read, layout="Parquet files", label_origins=origins, unused_fields=unused)
    source.all_shards = sorted(all_names) if own else []
    number_classes(source, list(max(class_lists)))
    return source


def as_json_lines(content: bytes) -> str:
    """Converts a Parquet table of labels to JSON Lines. Raises ValueError."""
    pyarrow = _import_pyarrow()
    rows = pyarrow.parquet.read_table(pyarrow.BufferReader(content)).to_pylist()
    return "\n".join(json.dumps(row, default=str) for row in rows)


def _import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "parquet") from None
    return pyarrow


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


def _items(file: Any, root: Path, name: str, columns: tuple[str, str | None], scratch: Scratch) -> Iterator[Item]:
    image, label = columns
    rows = (
        row for batch in file.iter_batches(64, columns=[image, *filter(None, [label])]) for row in batch.to_pylist()
    )
    for number, row in enumerate(rows):
        cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
        if content := cell.get("bytes"):
            size, key = len(content), scratch.keep(content)
        else:
            size, key = _file_named(cell.get("path"), [(root / name).parent, root])
        original = f"/{cell['path']}" if cell.get("path") else ""
        yield Item(f"{name}/{number}{original}", None if row.get(label) is None else str(row[label]), size, key)


def _file_named(path: str | None, folders: list[Path]) -> tuple[int, Any]:
    """For a row without bytes: the size and the path of its file, or 0 and why there is none."""
    if not path:
        return 0, "its row has neither bytes nor a path"
    for file in (folder / path for folder in folders):
        if file.is_file() and (size := file.stat().st_size) <= MAX_FILE_BYTES:
            return size, file
    return 0, "its row has a path in place of the image's bytes, and no such file is here"
