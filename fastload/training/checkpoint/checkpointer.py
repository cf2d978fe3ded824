"""Saving and resuming across nodes that may or may not share a disk. Every folder gets whole checkpoints."""

import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastload.errors import FastloadError
from fastload.files import publish
from fastload.runs import checkpoints, lock
from fastload.runs.checkpoints import Checkpoint
from fastload.runs.metrics import Line
from fastload.runs.mirror import Mirror
from fastload.runs.scores import best_scores
from fastload.storage.urls import Location
from fastload.training.checkpoint import state_dict
from fastload.training.checkpoint.snapshot import Snapshot
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep

_TRANSFER_BYTES = 32 << 20


class Checkpointer:
    """All ranks must call its methods together. One rank per distinct folder is its writer."""

    def __init__(
        self, path: Path, topology: Topology, cleanup: ExitStack, mirror: Location | None, launcher: str
    ) -> None:
        self.path, self._topology = path, topology
        self.is_writer = self._is_first_to_see_folder()
        if self.is_writer:
            cleanup.enter_context(lock.held_for_training(path, launcher))
        self._mirror = cleanup.enter_context(closing(Mirror(path, mirror))) if mirror and topology.rank == 0 else None
        self._background = cleanup.enter_context(ThreadPoolExecutor(1, "fastload-save"))
        self._saving: Future[None] | None = None
        self._copying_s = self._writing_s = 0.0

    def find_checkpoint(self, snapshot: Snapshot | None = None) -> Checkpoint | None:
        """The newest intact one on any node, copied to the folders that lack it. A newer snapshot becomes one."""
        if snapshot:
            self.save_snapshot(snapshot)
        own = checkpoints.newest_intact(self.path, set_aside=True) if self.is_writer else None
        offer = [own.step, own.metadata["run"], own.path.stat().st_size] if own else None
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
        sender = max(found, key=lambda rank: found[rank][0])
        step, _, size = found[sender]
        if any(is_writer and other != found[sender] for other, is_writer, _ in offers):
            self._copy(sender, step, size, receives=self.is_writer and offer != found[sender])
        return Checkpoint(checkpoints.path_of(self.path, step))

    def copy_best(self, evaluations: Sequence[Line]) -> None:
        """Copies the best checkpoint to the folders that lack it, such as that of a node that has just joined."""
        topology = self._topology
        held = topology.gather(checkpoints.saved_steps(self.path) if self.is_writer else None)
        folders = {rank: steps for rank, steps in enumerate(held) if steps is not None}
        for step, *_ in best_scores(evaluations, {step for steps in folders.values() for step in steps}):
            if all(step in steps for steps in folders.values()):
                continue
            has_it = step in folders.get(topology.rank, ())
            path = checkpoints.path_of(self.path, step)
            sizes = topology.gather(path.stat().st_size if has_it and checkpoints.is_intact(path) else 0)
            if any(sizes):
                self._copy(sizes.index(max(sizes)), step, max(sizes), receives=self.is_writer and not has_it)

    def files_by_tensor(self, checkpoint: Checkpoint, is_local: bool) -> dict[str, Checkpoint]:
        """Where to read each tensor. A node without optimiser state of its own takes the checkpoint's."""
        files = dict.fromkeys(checkpoint.names(), checkpoint)
        if (path := checkpoints.path_of(self.path, checkpoint.step, self._topology.node)).exists():
            with suppress(checkpoints.DamagedCheckpointError):
                (own := Checkpoint(path)).verify()
                # Among other nodes, this number may be another node's, whose unsent part would then count twice.
                has_same_nodes = own.metadata.get("nodes") == self._topology.nodes
                wanted = (name for name in own.names() if (has_same_nodes if state_dict.is_own(name) else is_local))
                files |= dict.fromkeys(wanted, own)
        return files

    def save(self, train_step: TrainStep, step: int, metadata: dict[str, Any]) -> None:
        """Returns once the state is copied; the files are written in the background."""
        self.finish_saving()
        started = time.monotonic()
        tensors = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in state_dict.whole_tensors(train_step)
            if self.is_writer or (self._topology.leads_node and state_dict.differs_by_node(name, metadata["settings"]))
        }
        self._copying_s = time.monotonic() - started
        if tensors:
            self._saving = self._background.submit(self._write, step, tensors, metadata, self.is_writer)
            self._saving.add_done_callback(lambda _: self.update_mirror())

    def _write(self, step: int, tensors: Mapping[str, Tensor], metadata: dict[str, Any], is_whole: bool) -> None:
        """The node's own file comes first, since the checkpoint's name is what says that the step is saved."""
        started, common = time.monotonic(), _without_own(tensors) if is_whole else {}
        if own := {name: tensor for name, tensor in tensors.items() if name not in common}:
            checkpoints.save(self.path, step, own, metadata | {"nodes": self._topology.nodes}, self._topology.node)
        if common:
            checkpoints.save(self.path, step, common, metadata)
        self._writing_s = time.monotonic() - started

    def saving_s(self) -> float:
        """How long this rank's last checkpoint took to reach the folder and the mirror. A rank may call this alone."""
        return self._copying_s + self._writing_s + (self._mirror.sending_s if self._mirror else 0.0)

    def save_snapshot(self, snapshot: Snapshot) -> int:
        """Each writer that holds the newest step saves it, which spares the link. If none does, another node does.

        Returns the newest step that some folder has.
        """
        topology = self._topology
        step = snapshot.step() if topology.leads_node else 0
        steps, writers, saved = zip(*topology.gather((step, self.is_writer, _newest_saved(self.path))), strict=True)
        holders = [rank for rank, held in enumerate(steps) if held == max(steps) >= max(1, *saved)]
        savers = [rank for rank in holders if writers[rank]] or holders[:1]
        if topology.rank in holders:
            metadata, tensors = snapshot.metadata(), snapshot.tensors()
            is_whole = topology.rank in savers and step > saved[topology.rank]
            if not is_whole:  # The node's number may have changed, so its own file is written again.
                tensors = _of_node(tensors, metadata)
            self._saving = self._background.submit(self._write, step, tensors, metadata, is_whole)
            self.finish_saving()
        topology.barrier()
        return max(*steps, *saved)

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
        topology.barrier()
        first = topology.leads_node and not any(marker.exists() for marker in markers[:-1])
        topology.barrier()
        if topology.leads_node:
            markers[-1].unlink()
        return first

    def _copy(self, sender: int, step: int, size: int, receives: bool) -> None:
        path, partial = checkpoints.path_of(self.path, step), checkpoints.partial_path(self.path)
        sends = self._topology.rank == sender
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
                        dist.recv(chunk, sender, self._topology.control_group)
                        file.write(chunk.numpy().data)
        if receives:
            Checkpoint(partial).verify()
            publish(partial, path)
            shutil.rmtree(partial.parent)
        self._topology.barrier()


def _of_node(tensors: Mapping[str, Tensor], metadata: dict[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if state_dict.differs_by_node(name, metadata["settings"])}


def _without_own(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not state_dict.is_own(name)}


def _newest_saved(run: Path) -> int:
    return max(checkpoints.saved_steps(run), default=0)


def save_snapshot(run: Path, snapshot: Snapshot, others_go_on: bool) -> int | None:
    """Saves the snapshot from a launcher whose ranks are gone.

    Returns the step, unless the folder has it or a job is using it.
    """
    if not (step := snapshot.step()):
        return None
    metadata, tensors = snapshot.metadata(), snapshot.tensors()
    with suppress(OSError, FastloadError):
        # Nodes that share a folder each save what is their own, whichever of them then writes the checkpoint.
        # If the others may go on, though, this node's number is another's by now.
        own = _of_node(tensors, metadata)
        if own and not others_go_on and step >= _newest_saved(run):
            checkpoints.save(run, step, own, metadata, snapshot.header().node)
        with lock.held_for_last_words(run):
            if step > _newest_saved(run):
                checkpoints.save(run, step, _without_own(tensors), metadata)
                return step
    return None
