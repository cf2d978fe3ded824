"""`fastload embed`: each image's vector, source and label, as .npz or Parquet. Both are written block by block."""

import importlib.util
import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.errors import missing_extra, require_choice
from fastload.files import as_unicode, replacing
from fastload.inference import vectors
from fastload.inference.job import PRECISIONS, Job, working_folder
from fastload.inference.vectors import Embedded
from fastload.storage.cache import Cache
from fastload.storage.urls import Location
from fastload.terminal import counted, say
from fastload.wording import option

_BLOCK_BYTES = 32 << 20


class Options(NamedTuple):
    size: int | None = None
    split: str | None = None
    patches: bool = False
    precision: str = "fp32"
    heads: int | None = None


def embed(model: str, data: Location, out: Path | None, cache: Cache, options: Options) -> dict[str, NDArray[Any]]:
    """Without `out`, it returns the arrays that an .npz file would hold."""
    require_choice(option("precision"), options.precision, PRECISIONS)
    is_parquet = out is not None and out.suffix.lower() == ".parquet"
    if is_parquet and not importlib.util.find_spec("pyarrow"):
        raise missing_extra("Writing Parquet", "parquet")
    with working_folder(out, (".npz", ".parquet")) as folder, ExitStack() as cleanup:
        job = Job(model, options.size, options.heads, options.precision, folder, cleanup)
        embedded = vectors.compute(job, job.open(data, options.split, cache), "data", patches=options.patches)
        classes = np.array(embedded.inputs.classes, str)
        if out is None:
            arrays = {name: np.concatenate(list(blocks)) for name, blocks in _columns(embedded).items()}
            return arrays | {"classes": classes}
        with replacing(out, folder) as partial:
            (_write_parquet if is_parquet else _write_npz)(partial, embedded, classes)
    shapes = " and ".join(f"{name} of {' × '.join(map(str, rows.row_shape))}" for name, rows in embedded.arrays.items())
    say(f"Wrote {shapes} values for {counted(len(embedded.inputs), 'image')} to {out}.")
    return {}


def _columns(embedded: Embedded) -> dict[str, Iterator[NDArray[Any]]]:
    """Lists the result's columns. Each comes in blocks, and all have equally many rows in a block."""
    inputs, arrays = embedded
    block = max(_BLOCK_BYTES // (1024 + sum(rows.row_bytes for rows in arrays.values())), 1)
    starts, sources, longest = range(0, len(inputs), block), inputs.sources(), max(map(len, inputs.sources()))
    return {
        **{name: rows.in_blocks(block) for name, rows in arrays.items()},
        "sources": (np.array(list(islice(sources, block)), f"U{longest}") for _ in starts),
        "labels": (inputs.labels(np.arange(start, min(start + block, len(inputs)))) for start in starts),
    }


def _write_npz(path: Path, embedded: Embedded, classes: NDArray[Any]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, blocks in _columns(embedded).items():
            _add_array(archive, name, len(embedded.inputs), blocks)
        _add_array(archive, "classes", len(classes), [classes])


def _add_array(archive: zipfile.ZipFile, name: str, rows: int, blocks: Iterable[NDArray[Any]]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        for number, block in enumerate(blocks):
            if number == 0:
                header = np.lib.format.header_data_from_array_1_0(block) | {"shape": (rows, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(block.tobytes())


def _write_parquet(path: Path, embedded: Embedded, classes: NDArray[Any]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def as_column(block: NDArray[Any]) -> Any:
        column = pa.array(list(map(as_unicode, block.tolist())) if block.dtype.kind == "U" else block.ravel())
        for length in reversed(block.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, length)
        return column

    columns, metadata = _columns(embedded), {"classes": json.dumps(classes.tolist())}
    with path.open("wb") as file, ExitStack() as cleanup:
        writer = None
        for blocks in zip(*columns.values(), strict=True):
            table = pa.table(list(map(as_column, blocks)), list(columns), metadata=metadata)
            writer = writer or cleanup.enter_context(pq.ParquetWriter(file, table.schema, use_dictionary=False))
            writer.write_table(table)
