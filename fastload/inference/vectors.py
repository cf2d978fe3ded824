"""Computing the vectors of all images into files. After an interruption, the work goes on where it stopped."""

import io
import json
import math
import os
import shutil
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from fastload.errors import FastloadError, UsageError
from fastload.evaluation.features import blank_image
from fastload.files import write_atomically
from fastload.inference.inputs import Crops, Indices, Inputs
from fastload.inference.job import Job
from fastload.models import outputs
from fastload.terminal import progress, say, warn
from fastload.wording import counted, examples, format_bytes, format_duration, option

_VERSION = 1  # Unfinished work of another version is done again.
_SAVING_INTERVAL_S = 5.0


class HeldFile:
    """While it lives, its `path` leads to that very file, also once the file is deleted or renamed over."""

    def __init__(self, path: Path | str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")


class Stretch(NamedTuple):
    """Where some rows lie within a file."""

    file: HeldFile
    offset: int
    rows: int


class Rows(NamedTuple):
    """A file of float32 values, with one row for each image."""

    path: Path
    row_shape: tuple[int, ...]
    stretch: Stretch | None = None  # Without one, the rows are the whole file.
    scales_to_unit: bool = False  # If true, each vector is given the length 1 as it is read.

    @property
    def row_bytes(self) -> int:
        return 4 * math.prod(self.row_shape)

    @property
    def size(self) -> int:
        """How many whole rows it has."""
        if self.stretch:
            return self.stretch.rows
        return self.path.stat().st_size // self.row_bytes if self.path.exists() else 0

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        (path, offset), values = self._place, max(min(stop, self.size) - start, 0) * self.row_bytes // 4
        block = np.fromfile(path, np.float32, values, offset=offset + start * self.row_bytes)
        return self._scaled(block.reshape(-1, *self.row_shape))

    def take(self, indices: Indices) -> NDArray[np.float32]:
        """Reads any rows. Those that follow each other take one read, and no page stays mapped into memory."""
        (path, offset), row_bytes = self._place, self.row_bytes
        block = np.empty((len(indices), *self.row_shape), np.float32)
        run_starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
        with io.BufferedReader(io.FileIO(path), row_bytes) as file:
            for start, stop in pairwise([*run_starts, len(indices)]):
                file.seek(offset + int(indices[start]) * row_bytes)
                if file.readinto(block[start:stop].data) < (stop - start) * row_bytes:
                    raise FastloadError(f"{self.path} was cut short while it was read. Run the command again.")
        return self._scaled(block)

    @property
    def _place(self) -> tuple[Path, int]:
        return (self.stretch.file.path, self.stretch.offset) if self.stretch else (self.path, 0)

    def _scaled(self, block: NDArray[np.float32]) -> NDArray[np.float32]:
        return F.normalize(torch.from_numpy(block), dim=1).numpy() if self.scales_to_unit else block

    def in_blocks(self, rows: int) -> Iterator[NDArray[np.float32]]:
        return (self.read(start, start + rows) for start in range(0, self.size, rows))


class Embedded(NamedTuple):
    inputs: Inputs  # These are the images that have a row.
    arrays: dict[str, Rows]  # It has "embeddings", and "patches" if they were asked for.


def compute(job: Job, inputs: Inputs, name: str, *, patches: bool = False, for_cosines: bool = False) -> Embedded:
    """The files are kept in the job's folder under `name`. `for_cosines` scales each vector to unit length."""
    arrays, skipped = compute_some(job, inputs, np.arange(len(inputs)), name, patches=patches, for_cosines=for_cosines)
    report_skipped(inputs, skipped, len(inputs))
    return Embedded(inputs.without(skipped), arrays)


def compute_some(
    job: Job, inputs: Inputs, indices: Indices, name: str, *, patches: bool = False, for_cosines: bool = False
) -> tuple[dict[str, Rows], dict[int, str]]:
    """Gives a row for each usable image among `indices`, and by index why each other one was skipped."""
    folder, features = job.folder / name, partial(_features, patches=patches, for_cosines=for_cosines)
    folder.mkdir(exist_ok=True)
    with torch.no_grad():
        example, _ = features(job.models[0], Crops(blank_image(job.models[0], job.view), {}))
    arrays = {key: Rows(folder / f"{key}.f32", values.shape[1:]) for key, values in example.items()}
    identity = [_VERSION, job.fingerprint, inputs.fingerprint, xxh3_128_hexdigest(indices.data), patches, for_cosines]
    record, total = _Record(folder, identity, arrays), len(indices)
    if record.done:
        say(f"Resuming after {record.done:,} of {counted(total, 'image')}.")
    # Unless the vectors are only searched, they are copied into the result at the end.
    rows_to_come = (1 if for_cosines else 2) * total - record.rows
    require_space(job.folder, rows_to_come * sum(each.row_bytes for each in arrays.values()))
    first, started = record.done, time.monotonic()
    with ExitStack() as cleanup:
        files = {key: cleanup.enter_context(rows.path.open("ab")) for key, rows in arrays.items()}
        show = cleanup.enter_context(progress(total, visible=total > 0))
        results = cleanup.enter_context(closing(job.run(features, inputs, indices[first:])))
        cleanup.callback(record.save, files)
        for count, (batch, skipped) in results:
            for key, values in batch.items():
                _require_finite(values, job)
                files[key].write(values.data)
            record.advance(first + count, skipped, files)
            rate = count / (time.monotonic() - started)
            left = format_duration((total - record.done) / rate)
            show(record.done, f"{record.done:,}/{total:,} images  {rate:,.0f}/s  {left} left")
    return arrays, record.skipped


def report_skipped(inputs: Inputs, skipped: dict[int, str], tried: int) -> None:
    named = [f"{inputs.source(index)}: {reason}" for index, reason in sorted(skipped.items())]
    if len(skipped) == tried:
        raise FastloadError(f"No file in {inputs.name} is a usable image. {examples(named)}.")
    if skipped:
        warn(f"Left out {counted(len(skipped), 'file')} of {inputs.name}:", *(f"  {line}" for line in named))


class _Record:
    """How much of the work is done. Rows beyond that may be cut short, and are dropped on resuming."""

    def __init__(self, folder: Path, identity: list[Any], arrays: dict[str, Rows]) -> None:
        self._path, self._identity, self._saved_at = folder / "progress.json", identity, time.monotonic()
        self.done, self.skipped = 0, dict[int, str]()
        with suppress(FileNotFoundError, ValueError):
            saved = json.loads(self._path.read_bytes())
            rows = saved["done"] - len(saved["skipped"])
            if saved["identity"] == identity and all(each.size >= rows for each in arrays.values()):
                self.done, self.skipped = saved["done"], dict(saved["skipped"])
            else:
                say("The unfinished work was for another model, other images or other options, so it starts again.")
                self._path.unlink()
        for each in arrays.values():
            each.path.touch()
            os.truncate(each.path, self.rows * each.row_bytes)

    @property
    def rows(self) -> int:
        return self.done - len(self.skipped)

    def advance(self, done: int, skipped: dict[int, str], files: dict[str, Any]) -> None:
        self.done, self.skipped = done, self.skipped | skipped if skipped else self.skipped
        if time.monotonic() - self._saved_at > _SAVING_INTERVAL_S:
            self.save(files)

    def save(self, files: dict[str, Any]) -> None:
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        if self.rows:
            content = {"identity": self._identity, "done": self.done, "skipped": list(self.skipped.items())}
            write_atomically(self._path, json.dumps(content))
        self._saved_at = time.monotonic()


def _features(
    model: nn.Module, crops: Crops, patches: bool, for_cosines: bool
) -> tuple[dict[str, NDArray[np.float32]], dict[int, str]]:
    found: dict[str, Tensor] = {}
    if len(crops.images) and patches:
        found["embeddings"], grid = outputs.features(model, crops.images)
        if grid is None:
            raise UsageError(f"This model has no features for single patches. Leave out {option('patches', True)}.")
        found["patches"] = grid
    elif len(crops.images):
        vectors = outputs.vectors(model, crops.images).float()
        found["embeddings"] = F.normalize(vectors, dim=1) if for_cosines else vectors
    return {key: values.float().contiguous().cpu().numpy() for key, values in found.items()}, crops.skipped


def _require_finite(values: NDArray[np.float32], job: Job) -> None:
    if not np.isfinite(values).all():
        raise FastloadError(f"{job.name} gives features that are not finite. Name a model that has not diverged.")


def require_space(working_folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(working_folder).free):
        raise FastloadError(
            f"The features need {format_bytes(needed)} while they are written, but {working_folder.parent} has "
            f"{format_bytes(free)} free. Free some space, or name another disk with {option('out')}."
        )
