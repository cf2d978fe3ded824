"""A checkpoint is one safetensors file of whole tensors: no pickle, and no trace of the ranks that wrote it.

Finding checkpoints and reading their metadata do not import torch, so that `compare` starts at once.
"""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from safetensors import SafetensorError, safe_open
from zlib_ng import zlib_ng

from fastload.errors import FastloadError, UsageError
from fastload.files import plain_path, publish
from fastload.runs import metrics
from fastload.runs.scores import Score, best_scores
from fastload.terminal import warn

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 3
_NEWEST_KEPT = 2
_CHUNK_BYTES = 16 << 20


class DamagedCheckpointError(FastloadError):
    def __init__(self, path: Path, problem: object) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({problem}).")


def path_of(run: Path, step: int, node: int | None = None) -> Path:
    """With `node`, the file of that node's own optimiser state, where nodes that take local steps share a folder."""
    return run / "checkpoints" / f"step-{step:08}.{'safetensors' if node is None else f'node{node}'}"


def saved_steps(run: Path) -> list[int]:
    """Lists the steps that have a checkpoint, the newest first. Step 0 alone is no run yet, so it does not count."""
    names = (re.fullmatch(r"step-(\d{8,})\.safetensors", path.name) for path in run.glob("checkpoints/*"))
    steps = sorted((int(name[1]) for name in names if name), reverse=True)
    return steps if any(steps) else []


def best_of(run: Path, steps: Collection[int] | None = None) -> list[Score]:
    """The best of the saved steps, or of `steps`. There are several only if the way of evaluating has changed."""
    return best_scores(metrics.evaluations(run), saved_steps(run) if steps is None else steps)


def worth_keeping(run: Path, steps: Collection[int]) -> list[int]:
    """Of those steps, the newest two and the best, the newest first."""
    newest = sorted(steps, reverse=True)[:_NEWEST_KEPT]
    # If the metrics were lost, a checkpoint from before those that are there now may be the best.
    known_from = metrics.first_step(run)
    unknown = [step for step in steps if known_from is None or step < known_from]
    return sorted({*newest, *unknown, *(score.step for score in best_of(run, steps))}, reverse=True)


def run_in(folder: Path) -> str | None:
    """The id of the run whose checkpoints the folder holds. It reads only a header."""
    for step in saved_steps(folder):
        with suppress(OSError, FastloadError):
            return str(Checkpoint(path_of(folder, step)).metadata["run"])
    return None


def save(
    run: Path, step: int, tensors: Mapping[str, "Tensor"], metadata: dict[str, Any], node: int | None = None
) -> None:
    from fastload.runs.tensor_files import write_safetensors

    header = {"fastload": json.dumps({"version": VERSION, "step": step, **metadata}), "crc32": "0" * 8}
    path, partial = path_of(run, step, node), partial_path(run, node)
    # The library writes through a temporary file of its own, which a kill would leave behind for good.
    shutil.rmtree(partial.parent, ignore_errors=True)
    partial.parent.mkdir(parents=True)
    try:
        write_safetensors(tensors, partial, header)
        with partial.open("r+b") as file:
            digits_at, crc = _checksum(file)
            file.seek(digits_at)
            file.write(b"%08x" % crc)
        publish(partial, path)
    finally:
        shutil.rmtree(partial.parent, ignore_errors=True)
    if node is None:  # Of the nodes that share a folder, only the one that writes its metrics knows the best step.
        _delete_outdated(run, step)


def _delete_outdated(run: Path, newest: int) -> None:
    steps = [step for step in saved_steps(run) if step <= newest]
    for step in set(steps) - set(worth_keeping(run, steps)):
        _delete(run, step)


def delete_foreign_start(run: Path, run_id: str) -> None:
    """A run that failed before its first checkpoint may have left its step 0 in the folder."""
    with suppress(FileNotFoundError, DamagedCheckpointError):
        if Checkpoint(path_of(run, 0)).metadata["run"] == run_id:
            return
    _delete(run, 0)


def _delete(run: Path, step: int) -> None:
    for path in run.glob(f"checkpoints/{path_of(run, step).stem}.*"):
        path.unlink(missing_ok=True)


def partial_path(run: Path, node: int | None = None) -> Path:
    return run / "checkpoints" / ("unfinished" if node is None else f"unfinished{node}") / "checkpoint.partial"


def _checksum(file: BinaryIO) -> tuple[int, int]:
    """Where the checksum's digits lie, and the CRC-32 of the tensors and then the header with zeros there."""
    header, crc = file.read(int.from_bytes(file.read(8), "little")), 0
    while chunk := file.read(_CHUNK_BYTES):
        crc = zlib_ng.crc32(chunk, crc)
    digits = re.search(rb'"crc32": ?"(\w{8})"', header)
    start, stop = digits.span(1) if digits else (0, 0)
    return 8 + start, zlib_ng.crc32(header[:start] + b"0" * 8 + header[stop:], crc)


class Checkpoint:
    def __init__(self, path: Path, *, metadata_only: bool = False) -> None:
        self.path = path
        try:
            with plain_path(path) as name:
                self._file = safe_open(name, "numpy" if metadata_only else "pt")
            header = self._file.metadata() or {}
            self.metadata: dict[str, Any] = json.loads(header["fastload"])
            self._crc = int(header["crc32"], 16)
            self.step: int = self.metadata["step"]
            newer = self.metadata["version"] > VERSION
            if self.metadata["version"] < 3:  # Those kept this part of a run's history among its settings.
                self.metadata["earlier_lengths"] = self.metadata["settings"].pop("extended_from", [])
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            # An OSError is not caught, because it does not show that the file is damaged.
            raise DamagedCheckpointError(path, error) from None
        if newer:
            self.verify()
            raise FastloadError(
                f"The checkpoint {path} has version {self.metadata['version']}. Upgrade fastload to read it."
            )

    def verify(self) -> Self:
        with self.path.open("rb") as file:
            if _checksum(file)[1] != self._crc:
                raise DamagedCheckpointError(self.path, "it fails its checksum")
        return self

    def names(self) -> list[str]:
        return list(self._file.keys())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(name).get_shape())

    def read_all(self, prefix: str) -> dict[str, "Tensor"]:
        """The tensors whose names start so, by the rest of their names."""
        return {name.removeprefix(prefix): self.read(name) for name in self.names() if name.startswith(prefix)}

    def read(self, name: str, rows: slice | None = None) -> "Tensor":
        tensor: Tensor = self._file.get_tensor(name) if rows is None else self._file.get_slice(name)[rows]
        return tensor


def is_intact(path: Path) -> bool:
    try:
        Checkpoint(path).verify()
    except DamagedCheckpointError as error:
        warn(str(error))
        return False
    return True


def kept(run: Path, which: str) -> Checkpoint:
    """The verified checkpoint that RUN@which names."""
    step = kept_step(run, which)
    try:
        return Checkpoint(path_of(run, step)).verify()
    except DamagedCheckpointError as error:
        raise FastloadError(f"{error} {_choices(run)}") from None


def kept_step(run: Path, which: str) -> int:
    """`which` is "best", "last" or a step."""
    steps = saved_steps(run)
    if not steps:
        raise UsageError(f"{run} holds no checkpoint. Only a run's folder can be followed by @{which}.")
    if which == "last":
        return steps[0]
    if which == "best":
        if best := best_of(run):
            return best[0].step
        raise UsageError(f"No kept step of {run} has been evaluated, so none is known to be the best. {_choices(run)}")
    if which.isascii() and which.isdigit() and int(which) in steps:
        return int(which)
    raise UsageError(f"{run} has no step {which!r}. {_choices(run)} There are also @best and @last.")


def _choices(run: Path) -> str:
    steps = saved_steps(run)
    return f"Name one of the kept steps, {', '.join(map(str, reversed(steps)))}, as in {run}@{steps[0]}."


def newest_intact(run: Path, set_aside: bool = False) -> Checkpoint | None:
    """With `set_aside`, newer damaged files are renamed, so that they do not count among those that are kept."""
    damaged: list[Path] = []
    for step in saved_steps(run):
        try:
            checkpoint = Checkpoint(path_of(run, step)).verify()
            for path in damaged if set_aside else ():
                path.replace(path.with_name(f"damaged-{path.stem}"))
            return checkpoint
        except DamagedCheckpointError as error:
            damaged.append(path_of(run, step))
            warn(f"{error} Trying the one before.")
    return None
