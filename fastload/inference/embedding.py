"""`fastload embed`: each image's vector, source and label, as .npz or Parquet. Both are written block by block."""

import importlib.util
import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.errors import missing_extra
from fastload.files import as_unicode, replacing
from fastload.inference import vectors
from fastload.inference.inputs import Inputs
from fastload.inference.job import Job
from fastload.inference.vectors import Embedded
from fastload.terminal import say
from fastload.wording import counted

_BLOCK_BYTES = 32 << 20


def require_writer(out: Path | None) -> None:
    if out and _is_parquet(out) and not importlib.util.find_spec("pyarrow"):
        raise missing_extra("Writing Parquet", "parquet")


def _is_parquet(out: Path) -> bool:
    return out.suffix.lower() == ".parquet"


def embed(job: Job, inputs: Inputs, patches: bool, out: Path | None) -> Path | dict[str, NDArray[Any]]:
    """Without `out`, it returns the arrays that an .npz file would hold."""
    embedded = vectors.compute(job, inputs, "data", patches=patches)
    classes = np.array(embedded.inputs.classes, str)
    if out is None:
        arrays = {name: np.concatenate(list(blocks)) for name, blocks in _columns(embedded).items()}
        return arrays | {"classes": classes}
    with replacing(out, job.folder) as partial:
        (_write_parquet if _is_parquet(out) else _write_npz)(partial, embedded, classes)
    shapes = " and ".join(f"{name} of {' × '.join(map(str, rows.row_shape))}" for name, rows in embedded.arrays.items())
    say(f"Wrote {shapes} values for {counted(len(embedded.inputs), 'image')} to {out}.")
    return out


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
