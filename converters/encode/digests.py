"""A sample's identity: a hash of all of its source's bytes.

The hash is XXH3 with 128 bits. It has to tell files apart, not to resist forgery, and SHA-256 would slow the copying
of JPEGs.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from xxhash import xxh3_128_digest

from fastload.beton.writer import Blob
from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.pictures import loaded
from fastload.converters.encode.rasters.band_files import BandFiles
from fastload.converters.raster import Content, FinishedJpeg, Raster, require_within_limits
from fastload.converters.source import Record, Source

# These change what a Pillow image shows, though its values stay the same.
_VIEWING_KEYS = ("exif", "icc_profile", "transparency")


def digest_of_files(source: Source, joined: BandFiles) -> bytes:
    """A sample of joined bands is hashed by its files."""
    contents = (source.read(file) for _, file in joined.files)
    return _of_pieces(digest_of(each.image if isinstance(each, Record) else each) for each in contents)


def digest_of(content: Content) -> bytes:
    """A file is hashed as it is. An array, a tile or a Pillow image is hashed by its shape, its type and its values."""
    if isinstance(content, FinishedJpeg):
        return content.digest
    if isinstance(content, bytes):
        return xxh3_128_digest(content)
    if isinstance(content, Image.Image):
        return _of_picture(content)
    array = np.ascontiguousarray(content.values if isinstance(content, Raster) else content)
    return xxh3_128_digest(f"{array.dtype.str} {array.shape}".encode() + xxh3_128_digest(array.data))


def with_fields(digest: bytes, fields: Mapping[str, Blob | float]) -> bytes:
    """Extends an image's digest by the fields of its sample, as they are stored.

    One picture with two captions or masks is two samples.
    """
    values = (fields[name] for name in sorted(fields))
    pieces = (xxh3_128_digest(v.content if isinstance(v, Blob) else np.asarray(v).tobytes()) for v in values)
    return _of_pieces([digest, *pieces]) if fields else digest


def _of_picture(image: Image.Image) -> bytes:
    if isinstance(image, ImageFile):  # It may not have been decoded yet.
        require_within_limits(*image.size)
        with reading_errors():
            loaded(image)
    form = f"{image.mode} {image.size}"
    if image.palette:
        form += f" {image.getpalette(None)}"
    if image.info:
        form += "".join(f" {key} {image.info[key]!r}" for key in _VIEWING_KEYS if key in image.info)
    return xxh3_128_digest(form.encode() + xxh3_128_digest(image.tobytes()))


def _of_pieces(digests: Iterable[bytes]) -> bytes:
    return xxh3_128_digest(b"".join(digests))
