"""A checkpoint is one safetensors file of whole fp32 tensors: no pickle, and no trace of the ranks that wrote it."""

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastload.errors import FastloadError
from fastload.files import publish
from fastload.terminal import warn

VERSION = 1
KEPT = 2
_CHUNK_BYTES = 16 << 20


class DamagedCheckpointError(FastloadError):
    def __init__(self, path: Path, problem: object) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({problem}).")


def path_of(run: Path, step: int, node: int | None = None) -> Path:
    """With `node`, the file of that node's own optimiser state, where nodes that take local steps share a folder."""
    return run / "checkpoints" / f"step-{step:08}.{'safetensors' if node is None else f'node{node}'}"


def saved_steps(run: Path) -> list[int]:
    """Newest first."""
    names = (re.fullmatch(r"step-(\d{8,})\.safetensors", path.name) for path in run.glob("checkpoints/*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def save(
    run: Path, step: int, tensors: Mapping[str, NDArray[np.float32]], facts: dict[str, Any], node: int | None = None
) -> None:
    """Written here, not by the safetensors library, so that a background save leaves the GIL to the training."""
    entries: dict[str, Any] = {}
    end = data_crc = 0
    for name, array in tensors.items():
        entries[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [end, end + array.nbytes]}
        end, data_crc = end + array.nbytes, zlib.crc32(array.data, data_crc)
    metadata = {"fastload": json.dumps({"version": VERSION, "step": step, **facts})}
    entries["__metadata__"] = metadata | {"crc32": "0" * 8}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    header = _with_checksum(header, zlib.crc32(header, data_crc))
    path = path_of(run, step, node)
    path.parent.mkdir(exist_ok=True)
    partial = partial_path(run, node)
    try:
        with partial.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for array in tensors.values():
                file.write(array.data)
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    for old in [saved for saved in saved_steps(run) if saved <= step][KEPT:]:
        for outdated in path.parent.glob(f"{path_of(run, old).stem}.*"):
            outdated.unlink(missing_ok=True)


def partial_path(run: Path, node: int | None = None) -> Path:
    return run / "checkpoints" / f"unfinished{node or ''}.partial"


def _with_checksum(header: bytes, crc: int) -> bytes:
    start = header.rindex(b'"crc32": "') + 10
    return header[:start] + b"%08x" % crc + header[start + 8 :]


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safe_open(path, "pt")
            metadata = self._file.metadata() or {}
            self.facts: dict[str, Any] = json.loads(metadata["fastload"])
            self._crc = int(metadata["crc32"], 16)
            self.step: int = self.facts["step"]
            newer = self.facts["version"] > VERSION
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(path, error) from None
        if newer:
            self.verify()
            raise FastloadError(
                f"The checkpoint {path} has version {self.facts['version']}. Upgrade fastload to read it."
            )

    def verify(self) -> None:
        with self.path.open("rb") as file:
            header, crc = file.read(int.from_bytes(file.read(8), "little")), 0
            while chunk := file.read(_CHUNK_BYTES):
                crc = zlib.crc32(chunk, crc)
        if b'"crc32": "' not in header or zlib.crc32(_with_checksum(header, 0), crc) != self._crc:
            raise DamagedCheckpointError(self.path, "it fails its checksum")

    def names(self) -> list[str]:
        return list(self._file.keys())

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        tensor: Tensor = self._file.get_tensor(name) if rows is None else self._file.get_slice(name)[rows]
        return tensor


def newest_intact(run: Path, set_aside: bool = False) -> Checkpoint | None:
    """With `set_aside`, newer damaged files are renamed, so that they do not count among those that are kept."""
    damaged: list[Path] = []
    for step in saved_steps(run):
        try:
            checkpoint = Checkpoint(path_of(run, step))
            checkpoint.verify()
            for path in damaged * set_aside:
                path.replace(path.with_name(f"damaged-{path.stem}"))
            return checkpoint
        except DamagedCheckpointError as error:
            damaged.append(path_of(run, step))
            warn(f"{error} Trying the one before.")
    return None
