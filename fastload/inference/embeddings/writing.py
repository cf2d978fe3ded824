"""Writing the file of `embed`, as .npz or Parquet, block by block."""

import importlib.util
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.errors import missing_extra
from fastload.files import as_unicode, replacing
from fastload.inference.embeddings.description import KEY, Description
from fastload.inference.vectors import Rows

SUFFIXES = (".npz", ".parquet")
_BLOCK_BYTES = 32 << 20
_BYTES_BESIDE_VECTORS = 1024  # About this much of a row is its name and its label.

Blocks = Iterator[NDArray[Any]]


class Table(NamedTuple):
    """What a file holds beside its description. All columns have equally many rows in each of their blocks."""

    rows: int
    columns: dict[str, Blocks]
    classes: Sequence[str]

    def in_memory(self) -> dict[str, NDArray[Any]]:
        arrays = {name: np.concatenate(list(blocks)) for name, blocks in self.columns.items()}
        return arrays | {"classes": np.array(self.classes, str)}


def rows_per_block(arrays: Mapping[str, Rows]) -> int:
    return max(_BLOCK_BYTES // (_BYTES_BESIDE_VECTORS + sum(rows.row_bytes for rows in arrays.values())), 1)


def blocks_of(array: NDArray[Any], rows: int) -> Blocks:
    return (array[start : start + rows] for start in range(0, len(array), rows))


def blocks_of_names(names: Iterator[str], longest: int, rows: int) -> Blocks:
    while block := list(islice(names, rows)):
        yield np.array(block, f"U{longest}")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def require_library(path: Path | None) -> None:
    if path and is_parquet(path) and not importlib.util.find_spec("pyarrow"):
        raise missing_extra("A Parquet file", "parquet")


def write(out: Path, table: Table, description: Description, scratch: Path) -> None:
    """The file grows in `scratch`, and only the whole of it takes the place of `out`."""
    with replacing(out, scratch) as partial:
        # Pydantic's own JSON cannot hold a path that is not UTF-8.
        (_write_parquet if is_parquet(out) else _write_npz)(partial, table, json.dumps(description.model_dump()))


def _write_npz(path: Path, table: Table, description: str) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, blocks in table.columns.items():
            _add_array(archive, name, table.rows, blocks)
        for name, array in (("classes", np.array(table.classes, str)), (KEY, np.array(description))):
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, array)


def _add_array(archive: zipfile.ZipFile, name: str, rows: int, blocks: Iterable[NDArray[Any]]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        for number, block in enumerate(blocks):
            if number == 0:
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": (rows, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(block.tobytes())


def _write_parquet(path: Path, table: Table, description: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def as_column(block: NDArray[Any]) -> Any:
        column = pa.array(list(map(as_unicode, block.tolist())) if block.dtype.kind == "U" else block.ravel())
        for length in reversed(block.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, length)
        return column

    metadata = {"classes": json.dumps(list(table.classes)), KEY: description}
    with path.open("wb") as file, ExitStack() as cleanup:
        writer = None
        for blocks in zip(*table.columns.values(), strict=True):
            piece = pa.table(list(map(as_column, blocks)), list(table.columns), metadata=metadata)
            writer = writer or cleanup.enter_context(
                pq.ParquetWriter(file, piece.schema, use_dictionary=False, write_page_checksum=True)
            )
            writer.write_table(piece)
