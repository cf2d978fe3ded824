"""Keeping a rank's part of its node's snapshot up to date."""

import json
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastload.terminal import warn
from fastload.training.checkpoint import state_dict
from fastload.training.checkpoint.snapshot import NEWS, NEWS_BYTES, Header, Place, Snapshot, aligned, view_at
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep
from fastload.transfer import upload
from fastload.wording import format_bytes


def of_the_node(own: Snapshot, topology: Topology) -> Snapshot | None:
    """Under another launcher each rank has made files of its own, and all of a node's then use its first rank's.

    All ranks must call this.
    """
    offers = topology.gather([(str(path), _inode(path)) for path in own.paths] if topology.leads_node else None)
    files = next(offer for rank, offer in enumerate(offers) if offer and topology.node_of(rank) == topology.node)
    if not topology.any(any(_inode(Path(path)) != inode for path, inode in files)):
        return Snapshot([Path(path) for path, _ in files])
    if topology.leads_node:
        warn(
            "A node's ranks cannot share memory, as in separate containers, so a fault will lose the steps since the "
            "last checkpoint. Start one task on each node."
        )
    return None


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


class SnapshotWriter:
    """On a GPU, a stream of its own copies the state during the next step's forward and backward passes."""

    def __init__(
        self,
        snapshot: Snapshot,
        train_step: TrainStep,
        metadata: dict[str, Any],
        cleanup: ExitStack,
        news_at: Callable[[int], dict[str, Any]] | None = None,
    ) -> None:
        """`news_at` gives that part of a step's metadata which changes."""
        topology = train_step.topology
        self._train_step, self._device, self._news_at = train_step, topology.device, news_at
        places: dict[str, Place] = {}
        self._whole_places, size = list[Place](), 0  # These are in the order of `_tensors_to_copy`.
        for role, weights, flat in state_dict.vectors(train_step):
            self._whole_places.append(_place(size, flat))
            for name, rows in weights.layout.views(flat).items():
                offset = size + weights.layout.spans[name].start * flat.itemsize
                places[f"{role}.{name}"] = _place(offset, rows, is_sharded=weights.own_rows(name) is not None)
            size += aligned(flat.nbytes)
        for name, tensor in state_dict.small_tensors(train_step).items():
            places[name] = _place(size, tensor)
            self._whole_places.append(places[name])
            size += aligned(tensor.nbytes)
        if news_at:
            places[NEWS] = Place(size, [NEWS_BYTES], "uint8", False)
            self._whole_places.append(places[NEWS])
            size += aligned(NEWS_BYTES)
        header = Header(topology.shards, size, places, metadata, topology.node)
        self._marks, slots = snapshot.create(topology.shard_number, header)
        self._targets = [[view_at(slot, place) for place in self._whole_places] for slot in slots]
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        if self._stream:
            _lock_pages(self._marks, cleanup)
        self._copies = 0
        self._being_copied: list[Tensor] = []  # Their memory must not be given out again before `wait`.

    @staticmethod
    def is_needed(topology: Topology) -> bool:
        """A node holds the whole state unless it is sharded among nodes. Of a node's replicas, one is enough."""
        return topology.nodes_hold_whole_model and topology.local_rank < topology.shards

    @torch.no_grad()
    def copy(self, done: int) -> None:
        slot, self._copies = self._copies % 2, self._copies + 1
        self._being_copied = tensors = self._tensors_to_copy() + self._news(done)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        # The marks are set by copies too, so that they follow the stream's order and not the host's.
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            self._mark(slot, 0)
            for target, tensor in zip(self._targets[slot], tensors, strict=True):
                target.copy_(tensor, non_blocking=True)
            self._mark(slot, done)
        if self._train_step.is_local:  # After a merge, the weights may change as soon as the next step begins.
            self.wait()

    def wait(self) -> None:
        """It comes before the optimiser's next step. Only the device waits."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._being_copied = []

    def finish(self) -> None:
        """Returns once the host can read the last copy."""
        if self._stream:
            self._stream.synchronize()

    def forget(self) -> None:
        """Drops the copy, so that the launcher does not save it as the job ends."""
        self.finish()
        self._marks.zero_()

    def _tensors_to_copy(self) -> list[Tensor]:
        """What can change before the optimiser's next step is cloned for a stream to copy."""
        vectors = [(flat, role.startswith(state_dict.OWN)) for role, _, flat in state_dict.vectors(self._train_step)]
        small = [(tensor, True) for tensor in state_dict.small_tensors(self._train_step).values()]
        return [tensor.clone() if changes and self._stream else tensor for tensor, changes in vectors + small]

    def _news(self, done: int) -> list[Tensor]:
        """It goes by way of the device, so that it reaches its slot in the stream's order."""
        if self._news_at is None:
            return []
        text = bytearray(json.dumps(self._news_at(done)).ljust(NEWS_BYTES), "ascii")
        return [upload(torch.frombuffer(text, dtype=torch.uint8), self._device)]

    def _mark(self, slot: int, step: int) -> None:
        self._marks[slot].copy_(torch.full((), step, device=self._device), non_blocking=True)


def _place(offset: int, tensor: Tensor, is_sharded: bool = False) -> Place:
    return Place(offset, list(tensor.shape), str(tensor.dtype).removeprefix("torch."), is_sharded)


def _lock_pages(tensor: Tensor, cleanup: ExitStack) -> None:
    """A GPU can copy to unlocked memory only while the host waits, which is slower but gives the same copy."""
    storage, runtime = tensor.untyped_storage(), torch.cuda.cudart()
    try:
        torch.cuda.check_error(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), 0))
    except torch.cuda.CudaError as error:
        with suppress(RuntimeError):  # CUDA would report the same error again for the next kernel, so this is that one.
            torch.ones(1, device="cuda")
        warn(
            f"The GPU's driver cannot lock {format_bytes(storage.nbytes())} of memory ({error}), so "
            "training waits for each copy of the run's state. A higher `ulimit -l` may allow it."
        )
    else:
        cleanup.callback(lambda: runtime.cudaHostUnregister(storage.data_ptr()))
