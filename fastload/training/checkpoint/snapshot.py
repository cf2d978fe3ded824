"""--min-nodes and --sync-every: a copy of a node's state in its launcher's memory, which outlives the ranks.

When a node is lost, the other nodes' ranks are stuck in collectives, and are ended. Their successors start from this
copy, or the launcher saves it, so no finished step is taken again. Under --sync-every it is of the last merge.

Each shard has a file in memory with two slots, which are written in turn. A kill may leave one of them half written,
and a node's ranks may be one step apart, but some step is always whole in all the files.

    two marks: the step that each slot holds, or 0 | the header's length | the header, as JSON | slot 0 | slot 1
"""

import ctypes
import json
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_START = struct.Struct("<qqq")
_PAGE = 4096
NEWS, NEWS_BYTES = "news", 1024  # A slot may hold the metadata that changes with the step, as JSON under this name.
_CLOSE_ON_EXEC = 1  # This is MFD_CLOEXEC.


class Place(NamedTuple):
    """Where a tensor lies in a slot."""

    offset: int
    shape: list[int]
    dtype: str
    is_sharded: bool  # Then the file has only some of its rows.


class Header(NamedTuple):
    shards: int
    slot_bytes: int
    places: dict[str, Place]  # Their keys are the tensors' names in a checkpoint.
    metadata: dict[str, Any]
    node: int


class Snapshot:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    @classmethod
    @contextmanager
    def held(cls, ranks: int) -> Iterator["Snapshot"]:
        """Makes the files in this process's memory.

        They do not count against /dev/shm, which is tiny in a container.
        """
        with ExitStack() as cleanup:
            files = [cleanup.enter_context(os.fdopen(_file_in_memory())) for _ in range(ranks)]
            yield cls([Path(f"/proc/{os.getpid()}/fd/{file.fileno()}") for file in files])

    def create(self, shard: int, header: Header) -> tuple[Tensor, Tensor]:
        """Drops what the shard's file held. Returns its two marks, and its two slots as rows of bytes."""
        text = json.dumps(header).encode()
        with self.paths[shard].open("wb") as file:
            file.write(_START.pack(0, 0, len(text)) + text)
            file.truncate(aligned(_START.size + len(text)) + 2 * header.slot_bytes)
        content = self._mapped(shard)
        return content[:16].view(torch.int64), content[-2 * header.slot_bytes :].view(2, -1)

    def step(self) -> int:
        """Gives the newest step that is whole in all files, or 0."""
        if not any(self._marks(0)):
            return 0
        return max(set.intersection(*(set(self._marks(shard)) for shard in range(self.header().shards))), default=0)

    def header(self, shard: int = 0) -> Header:
        with self.paths[shard].open("rb") as file:
            header = Header(*json.loads(file.read(_START.unpack(file.read(_START.size))[2])))
        return header._replace(places={name: Place(*place) for name, place in header.places.items()})

    def tensors(self) -> dict[str, Tensor]:
        """Gives the whole tensors of `step`, named as in a checkpoint."""
        step, shards = self.step(), range(self.header().shards)
        parts = [self._tensors_in(shard, step) for shard in shards]
        return {
            name: torch.cat([part[name] for part in parts]) if place.is_sharded else parts[0][name].clone()
            for name, place in self.header().places.items()
            if name != NEWS
        }

    def metadata(self) -> dict[str, Any]:
        """Gives the metadata of `step`, as a checkpoint has it."""
        news = self._tensors_in(0, self.step()).get(NEWS)
        return self.header().metadata | ({} if news is None else json.loads(news.numpy().tobytes()))

    def _tensors_in(self, shard: int, step: int) -> dict[str, Tensor]:
        header = self.header(shard)
        slot = self._mapped(shard)[-2 * header.slot_bytes :].view(2, -1)[self._marks(shard).index(step)]
        return {name: view_at(slot, place) for name, place in header.places.items()}

    def _marks(self, shard: int) -> tuple[int, ...]:
        with self.paths[shard].open("rb") as file:
            return _START.unpack(file.read(_START.size).ljust(_START.size, b"\0"))[:2]

    def _mapped(self, shard: int) -> Tensor:
        path = self.paths[shard]
        return torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8, device="cpu")


def _file_in_memory() -> int:
    """This calls the C library, since conda's builds of Python lack `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"fastload-state", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "the copy of the run's state")
    return descriptor


def view_at(slot: Tensor, place: Place) -> Tensor:
    dtype, shape = getattr(torch, place.dtype), torch.Size(place.shape)
    return slot[place.offset : place.offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def aligned(size: int) -> int:
    return size + -size % _PAGE
