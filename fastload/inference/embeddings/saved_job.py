"""A file of `embed` in the place of a model, for the commands that need only its vectors."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastload.arguments import AnyPath
from fastload.errors import UsageError
from fastload.evaluation.devices import allowing_tf32, inference_devices
from fastload.inference import candidates
from fastload.inference.embeddings import writing
from fastload.inference.embeddings.reading import EmbeddingFile
from fastload.inference.inputs import Indices, Inputs, crops_without_model, require_none_skipped
from fastload.inference.job import Job, ModelOptions, open_inputs, require_suffix, working_folder
from fastload.inference.vectors import Embedded, Rows, require_space
from fastload.loader.augment.recipes import CenterCrop
from fastload.storage.cache import Cache
from fastload.terminal import progress
from fastload.wording import option

ModelJob = TypeVar("ModelJob", bound=Job)
# Saved vectors are of a centre crop with all its detail, so a thumbnail's lies far from its original's. The layout
# therefore counts for more than in a WholeImageJob: with this length, it makes up four fifths of a cosine.
_LAYOUT_LENGTH = 2


class SavedJob:
    """It has what a Job has, but for the model."""

    def __init__(self, path: Path, folder: Path, cleanup: ExitStack) -> None:
        self.file, self.folder, self._cleanup = EmbeddingFile(path, folder), folder, cleanup
        self.name, self.rgb_bands = self.file.description.model, self.file.description.rgb_bands
        self.view, self.devices = self.file.view, inference_devices()
        cleanup.enter_context(allowing_tf32(False))

    def open(self, name: AnyPath, split: str | None, cache: Cache) -> Inputs:
        return open_inputs(name, split, cache, self.name, self.file.pixels, self.folder, self._cleanup)

    def images(self, inputs: Inputs, indices: Indices, view: CenterCrop) -> Iterator[Tensor]:
        """Reads batches of images that have a vector, and so were usable."""
        done = 0
        with (
            closing(crops_without_model(inputs, view, indices)) as batches,
            progress(len(indices), passing=True) as show,
        ):
            for crops in batches:
                require_none_skipped(inputs, crops)
                yield crops.images
                show(done := done + len(crops.images), f"reading images: {done:,}/{len(indices):,}")

    def with_layouts(self, inputs: Inputs, name: str) -> Embedded:
        """Joins each vector to its image's layout, as a WholeImageJob does, in a file of that name."""
        inputs, arrays = self.file.vectors_of(inputs, unit=True)
        vectors, path, done = arrays["embeddings"], self.folder / f"{name}.f32", 0
        require_space(self.folder, vectors.size * vectors.row_bytes)
        view = candidates.whole_view(candidates.USUAL_SIZE, self.view.mean, self.view.std, self.view.bands)
        with path.open("wb") as file:
            for images in self.images(inputs, np.arange(len(inputs)), view):
                saved = torch.from_numpy(vectors.read(done, done + len(images)))
                joined = F.normalize(torch.cat([saved, _LAYOUT_LENGTH * candidates.layout_of(images)], 1))
                file.write(joined.numpy().data)
                done += len(images)
        return Embedded(inputs, {"embeddings": Rows(path, (joined.shape[1],))})


def names_a_file(options: ModelOptions) -> bool:
    """No model is stored in these formats."""
    return Path(options.model).suffix.lower() in writing.SUFFIXES


@contextmanager
def started(
    kind: type[ModelJob], options: ModelOptions, out: Path | None, *suffixes: str
) -> Iterator[ModelJob | SavedJob]:
    """Starts a job of that kind, unless a file of vectors is named as the model."""
    if not names_a_file(options):
        with kind.started(options, out, *suffixes) as job:
            yield job
        return
    usual = ModelOptions(options.model, None, None)
    for name, given, default in zip(options._fields, options, usual, strict=True):
        if given != default:
            raise UsageError(f"{option(name, given)} is for a model, and {options.model} holds vectors. Leave it out.")
    require_suffix(out, suffixes)
    with working_folder(out) as folder, ExitStack() as cleanup:
        yield SavedJob(Path(options.model), folder, cleanup)
