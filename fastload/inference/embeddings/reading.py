"""Reading a file of `embed`. An image's row is found by the hash of its content, whatever it is called by now."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.catalog import DIGEST_BYTES
from fastload.beton.pixels import PixelFormat
from fastload.errors import FastloadError, UsageError, summary_of
from fastload.inference.embeddings import writing
from fastload.inference.embeddings.containers import Npz, Parquet
from fastload.inference.embeddings.description import VERSION, Description
from fastload.inference.embeddings.writing import Blocks
from fastload.inference.inputs import Digests, Indices, Inputs, crops_without_model
from fastload.inference.vectors import Embedded, HeldFile, Rows, Stretch, report_skipped, require_space
from fastload.loader.augment.recipes import CenterCrop
from fastload.wording import counted, examples, option

_MOST_NAMED = 3


class EmbeddingFile:
    """It stays the same file if another takes its path. What must be unpacked or reordered goes into `scratch`."""

    def __init__(self, path: Path, scratch: Path) -> None:
        if path.suffix.lower() not in writing.SUFFIXES or not path.is_file():
            raise UsageError(f"{path} is no .npz or .parquet file. Name one that `fastload embed` has written.")
        writing.require_library(path)
        self.path, self._scratch, self._opened = path, scratch, HeldFile(path)
        self._arrays: dict[str, Rows] = {}
        with self._naming_damage():
            self._container = (Parquet if writing.is_parquet(path) else Npz)(self._opened.path)
            self.description = self._described()
            self.view = CenterCrop(**self.description.view)
            self.pixels = PixelFormat.of(**self.description.pixels)
            self.columns, self.classes = self._container.columns, self._container.classes
            self.digests: Digests = np.concatenate(list(self._container.blocks("digests")))
            if self.digests.shape[1:] != (DIGEST_BYTES,) or self.digests.dtype != np.uint8:
                raise ValueError("its digests have another type")

    def __len__(self) -> int:
        return len(self.digests)

    def require_alike(self, other: "EmbeddingFile") -> None:
        self.description.require_alike(other.description, self.path)

    def blocks(self, name: str) -> Blocks:
        """Reads a column, and checks it."""
        rows = 0
        with self._naming_damage():
            for block in self._container.blocks(name):
                rows += len(block)
                yield block
            if rows != len(self):
                raise ValueError(f"it has {len(self):,} digests, and {rows:,} {name}")

    def array(self, name: str) -> Rows:
        """Gives "embeddings" or "patches" in the file's order. They are read once first, so that damage shows."""
        if name not in self._arrays:
            with self._naming_damage():
                blocks, offset = map(_checked_vectors, self.blocks(name)), self._container.offset(name)
                if offset is None:
                    self._arrays[name] = self._copy_of(blocks, len(self))
                else:
                    [row_shape] = {block.shape[1:] for block in blocks}
                    self._arrays[name] = Rows(self.path, row_shape, Stretch(self._opened, offset, len(self)))
        return self._arrays[name]

    def rows_of(self, inputs: Inputs, indices: Indices | None = None) -> Indices:
        """The row of each image, or of those at `indices`. It is -1 for an image that has none."""
        return find(self.digests, inputs.digests(np.arange(len(inputs)) if indices is None else indices))

    def usable(self, inputs: Inputs, indices: Indices) -> tuple[Indices, Indices]:
        """Gives those of `indices` that are usable images, and their rows. Raises if such an image has no row."""
        rows = self.rows_of(inputs, indices)
        lacking, skipped = indices[rows < 0], dict[int, str]()
        # `embed` gives a broken file no row, and only decoding it tells that from a new image.
        with closing(crops_without_model(inputs, self.view, lacking)) as tried:
            for crops in tried:
                skipped |= crops.skipped
                if len(crops.images):
                    raise self._lacking_error(inputs, np.setdiff1d(lacking, list(skipped)), len(indices))
        report_skipped(inputs, skipped, len(indices))
        return indices[rows >= 0], rows[rows >= 0]

    def vectors_of(self, inputs: Inputs, *, unit: bool = False) -> Embedded:
        """The vectors of all usable images, in their order. With `unit`, they are scaled to length 1 when read."""
        kept, rows = self.usable(inputs, np.arange(len(inputs)))
        vectors = self.array("embeddings")
        assert vectors.stretch is not None
        if (np.diff(rows) == 1).all():
            offset = vectors.stretch.offset + int(rows[0]) * vectors.row_bytes
            vectors = vectors._replace(stretch=Stretch(vectors.stretch.file, offset, len(rows)))
        else:
            step = writing.rows_per_block({"embeddings": vectors})
            vectors = self._copy_of(map(vectors.take, writing.blocks_of(rows, step)), len(rows))
        if len(kept) < len(inputs):
            inputs = inputs.without(np.setdiff1d(np.arange(len(inputs)), kept).tolist())
        return Embedded(inputs, {"embeddings": vectors._replace(scales_to_unit=unit)})

    def _described(self) -> Description:
        if self._container.description is None:
            raise FastloadError(
                f"{self.path} does not say which model and which images its rows are of. An earlier fastload or "
                "another program wrote it. Make a new file with `fastload embed`."
            )
        stored = json.loads(self._container.description)
        if stored["version"] > VERSION:
            raise FastloadError(
                f"{self.path} has version {stored['version']}, and this fastload reads up to {VERSION}. Upgrade "
                "fastload."
            )
        if (description := Description(**stored)).is_pooled:
            raise UsageError(
                f"{self.path} has a row for each group, and none for single images. Name a file that `fastload embed` "
                f"wrote without {option('pool', True)}."
            )
        return description

    def _copy_of(self, blocks: Iterable[NDArray[np.float32]], rows: int) -> Rows:
        with tempfile.NamedTemporaryFile(suffix=".f32", dir=self._scratch) as file:
            for number, block in enumerate(blocks):
                if number == 0:
                    require_space(self._scratch, rows * block[0].nbytes)
                file.write(block.data)
            file.flush()
            # The copy loses its name here, so its space is freed when the last of its readers is gone.
            return Rows(self.path, block.shape[1:], Stretch(HeldFile(file.name), 0, rows))

    def _lacking_error(self, inputs: Inputs, lacking: Indices, sought: int) -> FastloadError:
        named = examples(inputs.source(index) for index in lacking[:_MOST_NAMED].tolist())
        advice = f"Add them with `fastload embed`, the model {self.description.model}, "
        advice += f"{option('out', self.path)} and {option('append', True)}."
        if len(lacking) == sought:
            advice = f"It was made from {examples(self.description.places)}. Name that data, or make a file for this."
        return FastloadError(
            f"{self.path} has no vector for {len(lacking):,} of {counted(sought, 'image')} in {inputs.name}, such as "
            f"{named}. {advice}"
        )

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except FastloadError:
            raise
        except (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
            if isinstance(error, OSError) and error.errno:  # The system has failed. pyarrow's errors have no number.
                raise
            raise FastloadError(
                f"{self.path} is damaged, or not as `fastload embed` wrote it ({summary_of(error)}). Put the right "
                "file back, or embed the images again."
            ) from None


def find(known: Digests, sought: Digests) -> Indices:
    """The place of each sought hash among the known ones, or -1. Zeros stand for an unknown hash, and match nothing."""
    known_words, words = known.view("<u8"), sought.view("<u8")
    # Sorting by the first eight bytes is many times as fast as sorting by all. All are compared afterwards.
    order = np.argsort(known_words[:, 0], kind="stable")
    places = order[np.searchsorted(known_words[order, 0], words[:, 0]).clip(max=len(order) - 1)]
    return np.where((known_words[places] == words).all(1) & words.any(1), places, -1)


def _checked_vectors(block: NDArray[Any]) -> NDArray[np.float32]:
    if block.dtype != np.float32 or block.ndim < 2 or not np.isfinite(block).all():
        raise ValueError("its vectors are not all finite float32 values")
    return block
