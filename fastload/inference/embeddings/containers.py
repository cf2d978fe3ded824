"""Reading an .npz or a Parquet file column by column, in blocks. Each checks its checksums as it reads."""

import json
import math
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.inference.embeddings.description import KEY
from fastload.inference.embeddings.writing import Blocks

_BLOCK_BYTES = 32 << 20
# A zip's member starts with a header that ends in the lengths of its name and of its extra field, which follow it.
_ZIP_HEADER = struct.Struct("<26xHH")


class Npz:
    def __init__(self, path: Path) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        self.columns = [name for name in self._members if name not in ("classes", KEY)]
        with np.load(path) as arrays:
            self.description: str | None = arrays[KEY].item() if KEY in self._members else None
            self.classes: list[str] = arrays["classes"].tolist() if self.description else []

    def blocks(self, name: str) -> Blocks:
        with zipfile.ZipFile(self._path) as archive, archive.open(self._members[name]) as member:
            (rows, *row_shape), element = _header(member)
            row_bytes = element.itemsize * math.prod(row_shape)
            step = max(_BLOCK_BYTES // row_bytes, 1)
            for start in range(0, rows, step):
                count = min(step, rows - start)
                yield np.frombuffer(member.read(count * row_bytes), element).reshape(count, *row_shape)

    def offset(self, name: str) -> int | None:
        """Where the column's values lie in the file, one after the other. It is None if they are compressed."""
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        with self._path.open("rb") as file:
            file.seek(member.header_offset)
            file.read(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))))
            _header(file)
            return file.tell()


class Parquet:
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self._file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
        metadata = self._file.schema_arrow.metadata or {}
        self.columns: list[str] = self._file.schema_arrow.names
        self.description: str | None = metadata.get(KEY.encode(), b"").decode() or None
        self.classes: list[str] = json.loads(metadata[b"classes"]) if self.description else []

    def blocks(self, name: str) -> Blocks:
        for group in range(self._file.num_row_groups):
            yield _as_array(self._file.read_row_group(group, [name])[name].combine_chunks())

    def offset(self, name: str) -> None:
        """Parquet's values lie in pages, which must be unpacked."""


def _header(file: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Reads the start of an .npy file, and gives its array's shape and type."""
    np.lib.format.read_magic(file)
    shape, is_by_columns, element = np.lib.format.read_array_header_1_0(file)
    if is_by_columns:
        raise ValueError("an array is in Fortran's order")
    return shape, element


def _as_array(column: Any) -> NDArray[Any]:
    import pyarrow as pa

    shape = [len(column)]
    while pa.types.is_fixed_size_list(column.type):
        shape.append(column.type.list_size)
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    return (values.astype(str) if values.dtype == object else values).reshape(shape)
