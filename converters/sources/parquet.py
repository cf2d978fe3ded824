"""Hugging Face's Parquet shards: a column of encoded images, and perhaps one of labels."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fastload.converters.file_types import MAX_FILE_BYTES
from fastload.converters.labels.classes import arrange_stored_labels
from fastload.converters.labels.columns import (
    LABEL_HEADINGS,
    are_categories,
    find_split_column,
    is_split_heading,
    plain_heading,
)
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.names import UnclearLayoutError, split_among
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.tables import Row, Sheet, as_cell
from fastload.converters.scratch import Scratch, Span
from fastload.converters.source import LABEL_KEYS, BadImageError, Item
from fastload.converters.sources import archive_reader, shards
from fastload.converters.sources.file_source import Files
from fastload.errors import FastloadError, UsageError, missing_extra
from fastload.terminal import examples
from fastload.wording import option


class _Columns(NamedTuple):
    image: str
    label: str | None
    split: str | None
    class_names: dict[str, list[str]]  # Hugging Face stores numbers in these columns, and lists their names.


def list_shards(files: Files) -> Listing | None:
    # img2dataset writes a Parquet file of metadata beside each tar.
    beside_tars = {
        f"{archive_reader.stem(item.name)}.parquet"
        for item in files.others
        if archive_reader.is_archive_name(item.name)
    }
    found = [item for item in files.others if item.name.endswith(".parquet") and item.name not in beside_tars]
    names = files.outweighing_images([item for item in found if Path(item.name).name != "metadata.parquet"])
    if not names:
        return None
    reading = files.reading
    if not reading.layout.folders:
        shards.require_one_configuration(names)
    notes = shards.check_none_is_missing(names, reading.skips_unreadable) if files.folder else []
    own = reading.partition and reading.partition.own_shards(names)
    listing = replace(_open(files, own or names, names), notes=notes, all_shards=sorted(names) if own else [])
    return files.unpacked_from(names, listing)


def _open(files: Files, names: list[str], all_names: list[str]) -> Listing:
    """`names` are those of `all_names` that are read."""
    pyarrow, root, scratch = _import_pyarrow(), files.root, files.scratch
    size = sum((root / name).stat().st_size for name in names)
    files.reading.tell(scratch.reserve(size, f"{len(names)} Parquet file(s)"))
    splits: dict[str, list[Item]] = defaultdict(list)
    class_lists, label_columns, meanings, unused = set(), set(), set(), Counter[str]()
    for name in names:
        try:
            with (root / name).open("rb") as opened, pyarrow.parquet.ParquetFile(opened) as file:
                columns = _columns(file.schema_arrow, name, files.reading.layout)
                if columns.label is None and files.reading.layout.labels:
                    _ask_about_categories(file, name, columns)
                items = _items(file, root, name, (columns.image, columns.label), scratch)
                declared = _splits(file, name, columns, files.reading.layout)
                final = {split: split_among(name, all_names, split) for split in set(declared)}
                for item, split in zip(items, declared, strict=True):
                    splits[final[split]].append(item)
                others = set(file.schema_arrow.names) - {columns.image, columns.label, columns.split}
                unused.update(dict.fromkeys(others, file.metadata.num_rows))
        except (pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise FastloadError(f"{root / name} is not a whole Parquet file ({error}). Download it again.") from None
        class_lists.add(tuple(columns.class_names.get(columns.label or "", ())))
        label_columns |= {repr(columns.label)} if columns.label else set()
        meanings |= {f"The column {columns.split!r}: the split."} if columns.split else set()
    if len(class_lists - {()}) > 1:
        raise FastloadError(f"The Parquet files in {root} have different class lists. Convert one data set at a time.")

    def read(item: Item) -> bytes:
        if isinstance(item.key, Span):
            return scratch.read(item.key)
        if isinstance(item.key, Path):
            return item.key.read_bytes()
        raise BadImageError(item.key)

    origin, flags = f"the column {examples(sorted(label_columns))}", ["label_columns", "split_column"]
    arranged = arrange_stored_labels(splits, origin, files.reading.layout, max(class_lists), sorted(meanings), flags)
    return Listing("Parquet files", read, arranged, unused_fields=unused)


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


def _columns(schema: Any, name: str, options: LayoutOptions) -> _Columns:
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    named = {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }
    images = [field.name for field in schema if "binary" in str(field.type) and not str(field.type).startswith("list")]
    if len(images) > 1:  # The others are masks.
        images = [column for column in images if not re.search("label|mask|annotation|seg|target", column)] or images
    if len(images) != 1 and "image" not in images:
        raise FastloadError(
            f"{name} needs one column of encoded images, or one called 'image', but has: {examples(schema.names, 8)}."
        )
    splits = list(filter(is_split_heading, schema.names))
    if options.split_column:
        splits = [] if options.split_column.lower() == "none" else [options.split_column.partition(":")[0]]
    if len(options.label_columns) > 1 or not {*options.label_columns, *splits} <= set(schema.names):
        raise UsageError(
            f"Name one column of {name} for the labels or the split. It has: {examples(schema.names, 12)}."
        )
    labels = list(options.label_columns) or [column for column in LABEL_KEYS if column in schema.names][:1]
    labels = labels or [column for column in schema.names if plain_heading(column) in LABEL_HEADINGS]
    labels = labels or [column for column in named if column not in splits]
    if len(labels) > 1 and options.labels is True:
        raise UsageError(
            f"Any of the columns {examples(map(repr, labels), 8)} of {name} could hold the labels. Name one with "
            f"{option('label_columns')}, or pass {option('labels', 'none')}."
        )
    label = labels[0] if labels and "binary" not in str(schema.field(labels[0]).type) else None
    return _Columns("image" if "image" in images else images[0], label, splits[0] if splits else None, named)


def _ask_about_categories(file: Any, name: str, columns: _Columns) -> None:
    """Without a column of labels, one of recurring words may hold them."""
    texts = [f.name for f in file.schema_arrow if "string" in str(f.type) and not f.type.num_fields]
    for column in (column for column in texts if column != columns.split):
        if are_categories(list(map(as_cell, file.read([column]).column(0).to_pylist()))):
            raise UnclearLayoutError(
                f"The column {column!r} of {name} may hold labels. If it does, pass {option('label_columns', column)}. "
                f"If not, pass {option('labels', 'none')}."
            )


def _splits(file: Any, name: str, columns: _Columns, options: LayoutOptions) -> list[str | None]:
    """Gives the split of each row, or None where only the file's name can tell."""
    if columns.split is None:
        return [None] * file.metadata.num_rows
    names = dict(enumerate(columns.class_names.get(columns.split, ())))
    values = file.read([columns.split]).column(0).to_pylist()
    rows = [Row(number, ["", as_cell(names.get(value, value))]) for number, value in enumerate(values, 1)]
    try:
        found = find_split_column(Sheet(["image", columns.split], rows, 0), options.split_column) if rows else None
    except ValueError as error:
        raise FastloadError(f"Cannot use {name}: {error}") from None
    return found.splits if found else [None] * len(rows)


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
        yield Item(f"{name}/{number}{original}", as_cell(row.get(label)) or None, size, key)


def _file_named(path: str | None, folders: list[Path]) -> tuple[int, Any]:
    """For a row without bytes: the size and the path of its file, or 0 and why there is none."""
    if not path:
        return 0, "its row has neither bytes nor a path"
    for file in (folder / path for folder in folders):
        if file.is_file() and (size := file.stat().st_size) <= MAX_FILE_BYTES:
            return size, file
    return 0, "its row has a path in place of the image's bytes, and no such file is here"
