"""Hugging Face's Parquet shards: a column of encoded images, and perhaps one of labels."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastload.converters.errors import BadImageError
from fastload.converters.file_types import MAX_FILE_BYTES
from fastload.converters.labels import class_columns, label_sets
from fastload.converters.labels.columns import (
    LABEL_HEADINGS,
    are_categories,
    columns_called,
    declared_splits,
    is_split_heading,
    plain_heading,
)
from fastload.converters.labels.json_tables import import_pyarrow
from fastload.converters.labels.names import UnclearLayoutError, split_among
from fastload.converters.labels.options import COLUMN_OPTIONS, LayoutOptions
from fastload.converters.labels.tables import as_cell
from fastload.converters.scratch import Span
from fastload.converters.source import LABEL_KEYS, Details, Item
from fastload.converters.sources import shards
from fastload.converters.sources.archive_reader import is_archive_name, stem
from fastload.converters.sources.file_source import Files, FileSource
from fastload.data.classes import Label
from fastload.errors import FastloadError, UsageError
from fastload.wording import counted, examples, option


class _Columns(NamedTuple):
    image: str
    labels: list[str]  # There are several if each class has its own.
    split: str | None
    group: str | None
    class_names: dict[str, list[str]]  # Hugging Face stores numbers in these columns, and lists their names.


class ParquetSource(FileSource):
    name, suffixes = "Parquet files", (".parquet",)

    @classmethod
    def find(cls, files: Files) -> list[str]:
        # img2dataset writes a Parquet file of metadata beside each tar.
        beside_tars = {f"{stem(item.name)}.parquet" for item in files.others if is_archive_name(item.name)}
        found = [item for item in files.others if item.name.endswith(cls.suffixes) and item.name not in beside_tars]
        return files.outweighing_images(item for item in found if Path(item.name).name != "metadata.parquet")

    def samples(self) -> Iterator[Item]:
        reading = self.files.reading
        if not self.options.folders:
            shards.require_one_configuration(self.paths)
        notes = shards.check_none_is_missing(self.paths, reading.skips_unreadable) if self.files.folder else []
        own = reading.partition and reading.partition.own_shards(self.paths)
        pyarrow, paths = import_pyarrow(), own or self.paths
        size = sum((self.root / path).stat().st_size for path in paths)
        reading.tell(self.files.scratch.reserve(size, counted(len(paths), "Parquet file")))
        class_lists, label_columns, meanings, unused = set(), set(), set(), Counter[str]()
        for path in paths:
            try:
                with (self.root / path).open("rb") as opened, pyarrow.parquet.ParquetFile(opened) as file:
                    columns = _columns(file.schema_arrow, path, self.options)
                    if not columns.labels and self.options.labels:
                        _ask_about_categories(file, path, columns)
                    labels, remarks = _labels(file, path, columns, self.options)
                    yield from self._rows(file, path, columns, labels)
                    others = set(file.schema_arrow.names) - {
                        columns.image,
                        *columns.labels,
                        columns.split,
                        columns.group,
                    }
                    unused.update(dict.fromkeys(others, file.metadata.num_rows))
            except (pyarrow.ArrowException, OSError) as error:
                if getattr(error, "errno", None):
                    raise
                raise FastloadError(
                    f"{self.root / path} is not a whole Parquet file ({error}). Download it again."
                ) from None
            listed = columns.class_names.get(columns.labels[0], ()) if len(columns.labels) == 1 else columns.labels
            class_lists.add(tuple(listed))
            label_columns |= set(map(repr, columns.labels))
            meanings |= {f"In the columns of classes, {remark}." for remark in remarks}
            meanings |= {f"The column {columns.split!r}: the split."} if columns.split else set()
        if len(class_lists - {()}) > 1:
            raise FastloadError(
                f"The Parquet files in {self.root} have different class lists. Convert one data set at a time."
            )
        origin, all_shards = (
            f"the column{'s' * (len(label_columns) > 1)} {examples(sorted(label_columns))}",
            sorted(self.paths) if own else [],
        )
        self.classes = max(class_lists)
        self.details = Details(origin, sorted(meanings), notes, unused, COLUMN_OPTIONS, all_shards=all_shards)

    def read(self, item: Item) -> bytes:
        if isinstance(item.key, Span):
            return self.files.scratch.read(item.key)
        if isinstance(item.key, Path):
            return item.key.read_bytes()
        raise BadImageError(item.key)

    def _rows(self, file: Any, path: str, columns: _Columns, labels: Sequence[Label]) -> Iterator[Item]:
        image, declared = columns.image, _splits(file, path, columns, self.options)
        final = {split: split_among(path, self.paths, split) for split in set(declared)}
        batches = file.iter_batches(64, columns=[image, *filter(None, [columns.group])])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            if content := cell.get("bytes"):
                size, key = len(content), self.files.scratch.keep(content)
            else:
                size, key = _file_named(cell.get("path"), [(self.root / path).parent, self.root])
            name = f"{path}/{number}/{cell['path']}" if cell.get("path") else f"{path}/{number}"
            yield Item(
                name,
                labels[number] or None,
                size,
                key,
                as_cell(row.get(columns.group)) or None,
                final[declared[number]],
            )


def _columns(schema: Any, name: str, options: LayoutOptions) -> _Columns:
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    named = {column: names for column, feature in features.items() if (names := _class_names(feature))}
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
    if not set(splits) <= set(schema.names):
        raise UsageError(f"Name one column of {name} for the split. It has: {examples(schema.names, 12)}.")
    try:
        chosen = sorted(schema.names[column] for column in columns_called(schema.names, options.label_columns))
    except ValueError as error:
        raise UsageError(f"Cannot use the labels in {name}: {error}") from None
    group = options.group if options.group in schema.names else None
    labels = chosen or [column for column in LABEL_KEYS if column in schema.names][:1]
    labels = labels or [column for column in schema.names if plain_heading(column) in LABEL_HEADINGS]
    labels = labels or [column for column in named if column not in (*splits, group)]
    if len(labels) > 1 and options.labels is True and not chosen:
        raise UsageError(
            f"Any of the columns {examples(map(repr, labels), 8)} of {name} could hold the labels. Name one with "
            f"{option('label_columns')}, or pass {option('labels', 'none')}."
        )
    labels = [column for column in chosen or labels[:1] if "binary" not in str(schema.field(column).type)]
    return _Columns("image" if "image" in images else images[0], labels, splits[0] if splits else None, group, named)


def _class_names(feature: Any) -> list[str]:
    """Hugging Face describes a list of labels as a list of one feature, or as a feature around another."""
    if isinstance(feature, list):
        return _class_names(feature[0]) if feature else []
    return (feature.get("names") or _class_names(feature.get("feature"))) if isinstance(feature, dict) else []


def _labels(file: Any, name: str, columns: _Columns, options: LayoutOptions) -> tuple[Sequence[Label], Sequence[str]]:
    """Gives each row's label, and remarks for the plan. A class with its own column goes by its place among those."""
    cells = [list(map(as_cell, file.read([column]).column(0).to_pylist())) for column in columns.labels]
    if len(cells) < 2:
        return cells[0] if cells else [None] * file.metadata.num_rows, ()
    rows = list(zip(*cells, strict=True))
    try:
        read = class_columns.from_columns(columns.labels, rows, [f"row {n}" for n in range(len(rows))], options)
    except ValueError as error:
        raise FastloadError(f"Cannot use the labels in {name}: {error}") from None
    numbers = {title: str(number) for number, title in enumerate(columns.labels)}
    return [label_sets.renamed(label, numbers) for label in read.labels], read.remarks


def _ask_about_categories(file: Any, name: str, columns: _Columns) -> None:
    """Without a column of labels, one of recurring words may hold them."""
    texts = [f.name for f in file.schema_arrow if "string" in str(f.type) and not f.type.num_fields]
    for column in (column for column in texts if column not in (columns.split, columns.group)):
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
    cells = [as_cell(names.get(value, value)) for value in file.read([columns.split]).column(0).to_pylist()]
    return declared_splits(columns.split, cells, options.split_column, name) or [None] * len(cells)


def _file_named(path: str | None, folders: list[Path]) -> tuple[int, Any]:
    """For a row without bytes: the size and the path of its file, or 0 and why there is none."""
    if not path:
        return 0, "its row has neither bytes nor a path"
    for file in (folder / path for folder in folders):
        if file.is_file() and (size := file.stat().st_size) <= MAX_FILE_BYTES:
            return size, file
    return 0, "its row has a path in place of the image's bytes, and no such file is here"
