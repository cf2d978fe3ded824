"""The vectors that a selection needs: those of its data, and those of the images to avoid."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from fastload.arguments import AnyPath
from fastload.data.data_set import DataSet, Source
from fastload.data.finding import SPLITS, data_name, open_data, open_split
from fastload.errors import UsageError
from fastload.inference.embeddings import embedding, writing
from fastload.inference.embeddings.description import Description
from fastload.inference.embeddings.reading import EmbeddingFile
from fastload.inference.inputs import Indices, Inputs, StoredInputs, is_converted
from fastload.inference.job import Job, ModelOptions
from fastload.inference.vectors import Rows
from fastload.storage.cache import Cache
from fastload.storage.urls import Location, location_of
from fastload.terminal import say
from fastload.wording import option


class Avoided(NamedTuple):
    """One set of images to avoid. If only its file of vectors was given, there is nothing to look at."""

    name: str
    vectors: Rows
    images: Inputs | EmbeddingFile

    def sources(self) -> Iterator[str]:
        if isinstance(self.images, EmbeddingFile):
            return map(str, chain.from_iterable(self.images.blocks("sources")))
        return self.images.sources()


def names_among(avoided: Sequence[Avoided], indices: Indices) -> dict[int, str]:
    """Names some of the images to avoid, by their set and their path. The indices count on through all sets."""
    wanted, images = set(indices.tolist()), ((each.name, source) for each in avoided for source in each.sources())
    return {index: f"{name}: {source}" for index, (name, source) in enumerate(images) if index in wanted}


class Embedder:
    """Vectors that a model has to compute are kept in `folder`, in files of `embed`. All come with unit length."""

    def __init__(self, model: AnyPath | None, folder: Path, scratch: Path, cache: Cache, cleanup: ExitStack) -> None:
        self._folder, self._scratch, self._cache = folder, scratch, cache
        self._job = None if model is None else Job(ModelOptions(model, None, None), scratch, cleanup)

    def vectors(
        self, data: DataSet, inputs: Inputs, given: AnyPath | None, others: Sequence[AnyPath]
    ) -> tuple[Rows, list[Avoided]]:
        """`given` is a file with the vectors of the data. All is opened and checked before anything is computed."""
        [source] = data.sources
        own = None if given is None else EmbeddingFile(Path(given), self._scratch)
        opened = [each for other in others for each in self._open(location_of(other), source)]
        files = [each for each in (own, *(images for _, images in opened)) if isinstance(each, EmbeddingFile)]
        for file in files:
            if self._job:
                file.description.require_alike(Description.of(self._job, inputs), file.path)
            file.require_alike(files[0])
        own = own or self._computed(inputs, data_name((source.base or source).path))
        vectors, avoided = own.vectors_of(inputs, unit=True).arrays["embeddings"], []
        for short_name, images in opened:
            if isinstance(images, EmbeddingFile):
                rows = images.array("embeddings")._replace(scales_to_unit=True)
                avoided.append(Avoided(str(images.path), rows, images))
            else:
                usable, arrays = self._computed(images, short_name).vectors_of(images, unit=True)
                avoided.append(Avoided(images.name, arrays["embeddings"], usable))
        return vectors, avoided

    def _open(self, other: Location, own: Source) -> list[tuple[str, Inputs | EmbeddingFile]]:
        """Gives each split of `other`, with a short name. The data's own split is not among them."""
        if isinstance(other, Path) and other.suffix.lower() in writing.SUFFIXES and other.is_file():
            return [("", EmbeddingFile(other, self._scratch))]
        if self._job is None:
            raise UsageError(
                f"The images of {other} need vectors too. Pass {option('model')}, or give {option('not_like')} a file "
                "that `fastload embed` has made of them."
            )
        if isinstance(other, Path) and not is_converted(other):
            return [(data_name(other), self._job.open(other, None, self._cache))]
        splits = {split: open_split(other, split, self._cache) for split in SPLITS} if other.is_dir() else {}
        found = {f"{other} ({split})": (f"-{split}", each) for split, each in splits.items() if each}
        found = found or {str(other): ("", open_data(other, self._cache).sources[0])}
        ours = own.fingerprints[-1], (own.base or own).fingerprints[-1]
        opened: list[tuple[str, Inputs | EmbeddingFile]] = []
        for name, (ending, source) in found.items():
            if source.fingerprints[-1] in ours:
                say(f"{name} is what is being selected from, so it is not avoided.")
            elif len(source):
                source.pixels.require_fit_for(self._job.weights.pixels, self._job.name, other)
                opened.append((data_name(other) + ending, StoredInputs(DataSet([source]), name)))
        if not opened:
            raise UsageError(f"{other} has no other images to avoid. Give {option('not_like')} a test set.")
        return opened

    def _computed(self, inputs: Inputs, short_name: str) -> EmbeddingFile:
        """The file is named for the images, their conversion and the model, so a later selection finds it."""
        assert self._job is not None
        inputs.pixels.require_fit_for(self._job.weights.pixels, self._job.name, inputs.name)
        kind = xxh3_64_hexdigest(json.dumps([self._job.fingerprint, inputs.conversion], sort_keys=True).encode())
        path = self._folder / f"vectors-{short_name}-{kind[:8]}.npz"
        if path.exists() and (file := EmbeddingFile(path, self._scratch)).rows_of(inputs).min() >= 0:
            say(f"The vectors of {inputs.name} are already in {path}.")
        else:
            with Job.started(self._job.options, path, appends=True) as job:
                embedding.embed(job, inputs, False, path)
            file = EmbeddingFile(path, self._scratch)
        # A run that is still training may have saved another checkpoint since the first job read it.
        file.description.require_alike(Description.of(self._job, inputs), path)
        return file
