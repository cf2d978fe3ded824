"""Saving and resuming across nodes that may or may not share a disk. Every folder gets whole checkpoints."""

import secrets
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastload.errors import FastloadError
from fastload.files import exclusive_use, publish
from fastload.runs import checkpoints
from fastload.runs.checkpoints import Checkpoint
from fastload.runs.mirror import Mirror
from fastload.storage.urls import Location
from fastload.training import saved_state
from fastload.training.learner import Learner
from fastload.training.topology import Topology

_TRANSFER_BYTES = 32 << 20


class RunFolder:
    """All ranks must call its methods together. One rank per distinct folder is its writer."""

    def __init__(self, path: Path, topology: Topology, cleanup: ExitStack, mirror: Location | None = None) -> None:
        self.path, self._topology = path, topology
        self.is_writer = self._is_first_to_see_folder()
        if self.is_writer:
            cleanup.enter_context(exclusive_use(path, "training job"))
        self._mirror = cleanup.enter_context(closing(Mirror(path, mirror))) if mirror and topology.rank == 0 else None
        self._background = cleanup.enter_context(ThreadPoolExecutor(1, "fastload-save"))
        self._saving: Future[None] | None = None

    def find_checkpoint(self) -> Checkpoint | None:
        """The newest intact one on any node, copied to the folders that lack it."""
        own = checkpoints.newest_intact(self.path, set_aside=True) if self.is_writer else None
        offer = (own.step, own.metadata["run"], own.path.stat().st_size) if own else None
        offers = self._topology.gather(
            (offer, self.is_writer, self.is_writer and bool(checkpoints.saved_steps(self.path)))
        )
        found = {rank: offer for rank, (offer, _, _) in enumerate(offers) if offer}
        if not found:
            if any(has_files for _, _, has_files in offers):
                raise FastloadError(f"No checkpoint in {self.path} is intact. Move the folder away to start again.")
            return None
        if len({run for _, run, _ in found.values()}) > 1:
            raise FastloadError(
                f"The nodes' folders ({self.path} here) hold different runs. Move away those that should not continue."
            )
        source = max(found, key=lambda rank: found[rank][0])
        step, _, size = found[source]
        if any(is_writer and other != found[source] for other, is_writer, _ in offers):
            self._copy(source, step, size, receives=self.is_writer and offer != found[source])
        return Checkpoint(checkpoints.path_of(self.path, step))

    def files_by_tensor(self, checkpoint: Checkpoint, is_local: bool) -> dict[str, Checkpoint]:
        """Where to read each tensor. A node without optimiser state of its own takes the checkpoint's."""
        files, own = [checkpoint], checkpoints.path_of(self.path, checkpoint.step, self._topology.node)
        if is_local and own.exists():
            with suppress(checkpoints.DamagedCheckpointError):
                (file := Checkpoint(own)).verify()
                files.append(file)
        return {name: file for file in files for name in file.names()}

    def save(self, learner: Learner, step: int, metadata: dict[str, Any]) -> None:
        """Returns once the state is copied; the file is written in the background."""
        self.finish_saving()
        own_only = learner.is_local and self._topology.leads_node and not self.is_writer
        tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in saved_state.whole_tensors(learner)
            if self.is_writer or (own_only and name.startswith(("adam", "optimizer")))
        }
        if tensors:
            node = self._topology.node if own_only else None
            self._saving = self._background.submit(checkpoints.save, self.path, step, tensors, metadata, node)
            self._saving.add_done_callback(lambda _: self.update_mirror())

    def update_mirror(self, wait: bool = False) -> str | None:
        """A rank may call this alone. With `wait`, it returns what went wrong, if anything did."""
        if self._mirror is None:
            return None
        self._mirror.update()
        return self._mirror.wait() if wait else None

    def finish_saving(self, wait: bool = True) -> None:
        """A rank may call this alone. It raises if the save in the background failed."""
        if self._saving and (wait or self._saving.done()):
            saving, self._saving = self._saving, None
            try:
                saving.result()
            except OSError as error:
                raise FastloadError(
                    f"Cannot save a checkpoint in {self.path}: {error.strerror}. The one before is intact; "
                    "free some space, and the same command resumes from it."
                ) from None

    def _is_first_to_see_folder(self) -> bool:
        """Nodes share a folder if they see each other's marker files; equal paths prove nothing."""
        topology = self._topology
        token = topology.gather(secrets.token_hex(8))[0]
        markers = [self.path / f".node-{token}-{node}" for node in range(topology.node + 1)]
        if topology.leads_node:
            markers[-1].touch()
        topology.gather(None)
        first = topology.leads_node and not any(marker.exists() for marker in markers[:-1])
        topology.gather(None)
        if topology.leads_node:
            markers[-1].unlink()
        return first

    def _copy(self, source: int, step: int, size: int, receives: bool) -> None:
        path, partial = checkpoints.path_of(self.path, step), checkpoints.partial_path(self.path)
        sends = self._topology.rank == source
        receivers = [rank for rank, flag in enumerate(self._topology.gather(receives)) if flag]
        if sends or receives:
            (partial if receives else path).parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") if sends else partial.open("wb") as file:
                for start in range(0, size, _TRANSFER_BYTES):
                    chunk = torch.empty(min(_TRANSFER_BYTES, size - start), dtype=torch.uint8)
                    if sends:
                        file.readinto(chunk.numpy().data)
                        for receiver in receivers:
                            dist.send(chunk, receiver, self._topology.control_group)
                    else:
                        dist.recv(chunk, source, self._topology.control_group)
                        file.write(chunk.numpy().data)
        if receives:
            Checkpoint(partial).verify()
            publish(partial, path)
            shutil.rmtree(partial.parent)
        self._topology.gather(None)
