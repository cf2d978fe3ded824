"""Appending to parts from earlier releases, which know neither their sources' digests nor their options.

Such a part holds a sample only if converting it gives exactly what is stored.
"""

import io
from collections import defaultdict
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from fastload.beton import layout
from fastload.converters.encode.images import Encoding, Prepared
from fastload.converters.encode.parallel import prepare_all
from fastload.converters.options import Task
from fastload.converters.samples import Samples
from fastload.converters.write.deduplication import Deduplicator, endings
from fastload.converters.write.stored_samples import StoredSample, stored_digest
from fastload.data.groups import file_of
from fastload.data.parts import Part
from fastload.errors import FastloadError
from fastload.storage.urls import Location
from fastload.terminal import progress
from fastload.wording import counted, examples, option


class _Form(NamedTuple):
    """What the options of `convert` decide of a stored image."""

    mode: int
    width: int
    height: int
    quantisation: str

    @classmethod
    def of(cls, stored: bytes, mode: int, width: int, height: int) -> Self:
        tables = getattr(Image.open(io.BytesIO(stored)), "quantization", "") if mode == layout.JPEG else ""
        return cls(mode, width, height, str(tables))

    def may_be_other_options(self, other: Self) -> bool:
        """Whether one picture could have been stored in both forms. Shrinking keeps its shape, but for rounding."""
        rounding = max(self.width + self.height, other.width + other.height)
        return self != other and abs(self.width * other.height - self.height * other.width) <= rounding


def compare_as_stored(
    deduplicator: Deduplicator, samples: Samples, encoding: Encoding, task: Task, place: Location
) -> int:
    """Converts the samples that still seem new, and returns how many of them turn out to be there.

    It stops if one may be an image that is there, stored with other options.
    """
    if not deduplicator.has_unhashed:
        return 0
    places, digests, forms = list(deduplicator.new), {}, {}
    items = [deduplicator.items[at] for at in places]
    files = {_file_of(sample.name) for sample in deduplicator.unpaired() if not sample.is_hashed}
    with (
        closing(prepare_all(samples, items, encoding, task.workers, task.skips_unreadable)) as results,
        progress(len(items), visible=not task.quiet, passing=True) as show,
    ):
        for done, (at, item, result) in enumerate(zip(places, items, results, strict=True), 1):
            if isinstance(result, Prepared):
                digests[at] = stored_digest(np.frombuffer(result.stored, np.uint8), *result.info[:3], result.fields)
                if _file_of(item.name) in files:
                    forms[at] = _Form.of(result.stored, *result.info[:3])
            show(done, f"Comparing with {place}: {done:,}/{len(items):,} images")
    deduplicator.pair(digests)
    if doubtful := _doubtful(deduplicator, {at: form for at, form in forms.items() if at in deduplicator.new}):
        raise FastloadError(
            f"{counted(len(doubtful), 'image')} would be stored otherwise than those of the same paths in {place}: "
            f"{examples(doubtful)}. An earlier release wrote it without hashes, so nothing shows whether they are new. "
            f"If it was made with options such as {option('max_side')}, {option('quality')} or {option('tile')}, "
            f"repeat them. Otherwise convert all again with {option('overwrite', True)}, or these to another "
            f"{option('out')} and train on both."
        )
    return len(places) - len(deduplicator.new)


def _doubtful(deduplicator: Deduplicator, forms: dict[int, _Form]) -> list[str]:
    by_file: dict[str, list[StoredSample]] = defaultdict(list)
    for sample in deduplicator.unpaired() if forms else ():
        if not sample.is_hashed:
            by_file[_file_of(sample.name)].append(sample)
    opened = lru_cache(8)(Part.whole)

    def may_be_stored(name: str, form: _Form, old: StoredSample) -> bool:
        file, other = file_of(name), file_of(old.name)
        if file not in endings(other) and other not in endings(file):
            return False
        if (file, other) != (name, old.name):  # Tiles have one size at every resolution, so that proves nothing.
            return True
        beton = opened(old.part)
        sides = (int(beton.structure.rows["image"][old.place][key]) for key in ("mode", "width", "height"))
        return form.may_be_other_options(_Form.of(beton.stored_bytes("image", old.place).tobytes(), *sides))

    named = ((deduplicator.items[at].name, form) for at, form in forms.items())
    return [name for name, form in named if any(may_be_stored(name, form, old) for old in by_file[_file_of(name)])]


def _file_of(name: str) -> str:
    return file_of(name).rpartition("/")[2]
