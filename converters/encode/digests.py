"""A sample's identity: a hash of all of its source's bytes.

The hash is XXH3 with 128 bits. It has to tell files apart, not to resist forgery, and SHA-256 would slow the copying
of JPEGs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from xxhash import xxh3_128_digest

from fastload.beton.writer import Blob
from fastload.converters.encode.images import Encoding, reading_errors
from fastload.converters.encode.rasters.band_files import BandFiles
from fastload.converters.encode.rasters.raster import Raster, require_within_limits
from fastload.converters.encode.rasters.reading import Content
from fastload.converters.retrying import UnreadableError, retrying
from fastload.converters.samples import Samples
from fastload.converters.source import BadImageError, Item, Labelled
from fastload.terminal import progress

_ITEMS_AT_ONCE = 32
# These change what a Pillow image shows, though its values stay the same.
_VIEWING_KEYS = ("exif", "icc_profile", "transparency")


class Hashed(NamedTuple):
    digest: bytes  # It is empty if the sample cannot be read.
    label: str | int | None


class Hasher:
    def __init__(self, files: Samples) -> None:
        """`files` is the source before its files are joined or cut into samples."""
        self._read_file = files.read
        self._digests: dict[int, bytes] = {}  # They are kept by the item's id, since two items may have one name.

    def watching(self, samples: Samples) -> Samples:
        """Gives a source that hashes each sample on the thread that reads it."""
        return replace(samples, read=partial(self._read, samples.read))

    def take(self, item: Item) -> bytes:
        """Gives the digest of an item that has been read in that way."""
        return self._digests.pop(id(item), b"")

    def scan(
        self, samples: Samples, items: Sequence[Item], encoding: Encoding, workers: int, skips: bool, visible: bool
    ) -> list[Hashed]:
        """Hashes samples without converting them. With `skips`, a failing storage is not tried again."""

        def attempt(item: Item) -> Hashed:
            if isinstance(item.key, BandFiles) and item.key.files:
                return Hashed(self._of_files(item.key), item.label)
            content = self._read(samples.read, item)
            if not isinstance(content, Labelled):
                return Hashed(self.take(item), item.label)
            if content.encode_further:
                with reading_errors():
                    content.encode_further(encoding)
            return Hashed(self.take(item), content.label)

        def hash_one(item: Item) -> Hashed:
            try:
                return attempt(item) if skips else retrying(partial(attempt, item), item.name)
            except UnreadableError:
                raise
            except (BadImageError, OSError, MemoryError):  # Converting it will report the reason.
                return Hashed(b"", item.label)

        found: list[Hashed] = []
        chunks = (items[start : start + _ITEMS_AT_ONCE] for start in range(0, len(items), _ITEMS_AT_ONCE))
        threads = ThreadPoolExecutor(workers)
        try:
            with progress(len(items), visible=visible, passing=True) as show:
                for hashed in threads.map(lambda chunk: list(map(hash_one, chunk)), chunks):
                    found += hashed
                    show(len(found), f"Hashing the source: {len(found):,}/{len(items):,} images")
        finally:
            threads.shutdown(cancel_futures=True)
        return found

    def _read(self, read: Callable[[Item], Content | Labelled], item: Item) -> Content | Labelled:
        content = read(item)
        if not isinstance(content, Labelled):
            self._digests[id(item)] = (
                self._of_files(item.key) if isinstance(item.key, BandFiles) else digest_of(content)
            )
            return content
        digest = self._digests[id(item)] = digest_of(content.content)
        if (encode_further := content.encode_further) is None:
            return content

        def encode_and_hash(encoding: Encoding) -> dict[str, Any]:
            """One picture with two captions or masks is two samples."""
            further = encode_further(encoding)
            self._digests[id(item)] = with_fields(digest, further)
            return further

        return content._replace(encode_further=encode_and_hash)

    def _of_files(self, joined: BandFiles) -> bytes:
        contents = (self._read_file(file) for _, file in joined.files)
        return _of_pieces(digest_of(each.content if isinstance(each, Labelled) else each) for each in contents)


def digest_of(content: Content) -> bytes:
    """A file is hashed as it is. An array, a tile or a Pillow image is hashed by its shape, its type and its values."""
    if isinstance(content, bytes):
        return xxh3_128_digest(content)
    if isinstance(content, Image.Image):
        return _of_picture(content)
    array = np.ascontiguousarray(content.values if isinstance(content, Raster) else content)
    return xxh3_128_digest(f"{array.dtype.str} {array.shape}".encode() + xxh3_128_digest(array.data))


def with_fields(digest: bytes, further: Mapping[str, Blob | float]) -> bytes:
    """Extends an image's digest by the further fields of its sample, as they are stored."""
    values = (further[name] for name in sorted(further))
    pieces = (xxh3_128_digest(v.content if isinstance(v, Blob) else np.asarray(v).tobytes()) for v in values)
    return _of_pieces([digest, *pieces]) if further else digest


def _of_picture(image: Image.Image) -> bytes:
    if isinstance(image, ImageFile):  # It may not have been decoded yet.
        require_within_limits(*image.size)
        with reading_errors():
            image.load()
    form = f"{image.mode} {image.size}"
    if image.palette:
        form += f" {image.getpalette(None)}"
    if image.info:
        form += "".join(f" {key} {image.info[key]!r}" for key in _VIEWING_KEYS if key in image.info)
    return xxh3_128_digest(form.encode() + xxh3_128_digest(image.tobytes()))


def _of_pieces(digests: Iterable[bytes]) -> bytes:
    return xxh3_128_digest(b"".join(digests))
