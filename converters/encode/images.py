"""Turning one image, in any format, into the bytes that are stored.

Those of 8-bit RGB are decoded alike by FFCV, DALI and fastload, to what a viewer shows.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, ImageCms

from fastload.beton import layout
from fastload.beton.pixels import RGB, PixelFormat
from fastload.beton.writer import Blob, ImageInfo
from fastload.converters.encode import jpegs, pictures
from fastload.converters.encode.pictures import open_image, turn_of
from fastload.converters.encode.rasters import eight_bits, lossless, native, reading
from fastload.converters.encode.rasters.resampling import Resampled
from fastload.converters.errors import BadImageError
from fastload.converters.raster import EIGHT_BITS, Content, FinishedJpeg, Raster, require_within_limits
from fastload.errors import FastloadError
from fastload.wording import option

_DEFAULT_QUALITY = 95
# Images up to this size are stored raw, because so small a JPEG is mostly header and its artefacts hide the details.
_RAW_UP_TO_PIXELS = 64 * 64
_JPEG_MAX_SIDE = 65_500
_PROFILE_MARK = b"ICC_PROFILE\0"
_REDUCED = f"were reduced to 8-bit RGB; {option('pixels', 'native')} keeps their values"
_FIRST_PAGE_ONLY = "have further pages or frames, of which only the first was kept"


@dataclass(frozen=True)
class Encoding:
    max_side: int | None = None
    quality: int | None = None
    # None means JPEG, except that tiny images are stored raw if they would have to be encoded.
    format: str | None = None
    pixels: PixelFormat = RGB
    renames_bands: bool = False  # If true, native images get the format's names by their bands' places.
    # If true, an image that the format cannot hold ends the attempt. It is no part of what a conversion resumes by.
    keeps_all: bool = field(default=False, repr=False)
    # If true, also a JPEG that must be turned is decoded at a reduced scale.
    always_reduces_jpegs: ClassVar[bool] = False

    @property
    def asks_for_pictures(self) -> bool:
        """`--format` and `--quality` say how to store pictures, so whoever gives one has chosen pictures."""
        return bool(self.format or self.quality)

    @property
    def jpeg_quality(self) -> int:
        return self.quality or _DEFAULT_QUALITY

    @property
    def jpeg_chroma(self) -> str:
        return "444" if self.jpeg_quality > 90 else "420"

    def stores_raw(self, width: int, height: int) -> bool:
        """Whether a picture of this size that has to be encoded is stored raw."""
        return self.format == "raw" or (not self.asks_for_pictures and width * height <= _RAW_UP_TO_PIXELS)

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self.max_side / max(width, height), 1) if self.max_side else 1
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def may_reduce(self, width: int, height: int) -> bool:
        """Whether a JPEG of this size may be decoded at a reduced scale, which is fast but not exact."""
        return True

    def decode_jpeg(self, content: bytes, size: tuple[int, int], shrink: int) -> NDArray[np.uint8]:
        """Decodes a JPEG of that size at 1/shrink scale. Raises ValueError if libjpeg-turbo gives a warning."""
        least_width, least_height = (math.ceil(side / shrink) for side in size)
        smallest = {"min_width": least_width, "min_height": least_height} if shrink > 1 else {}
        return simplejpeg.decode_jpeg(content, **smallest)


class Prepared(NamedTuple):
    stored: bytes
    info: ImageInfo
    copied: bool
    label: int | None = None  # It is set if the label came with reading the image.
    fields: Mapping[str, Blob | float] = {}
    digest: bytes = b""  # This is the hash of the sample as it was read.
    remarks: tuple[str, ...] = ()  # These say what was lost or is doubtful. Each continues "N images ...".

    @property
    def length(self) -> int:
        blobs = (value for value in self.fields.values() if isinstance(value, Blob))
        return self.info.length + sum(len(blob.content) for blob in blobs)


@contextmanager
def reading_errors() -> Iterator[None]:
    """The libraries' parsers raise many types of error on damaged input. All become a BadImageError."""
    try:
        yield
    except (BadImageError, FastloadError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # Pillow reads a data set's image only now, so this is its storage failing.
        raise BadImageError(str(error) or type(error).__name__) from error


def prepare(content: Content, encoding: Encoding) -> Prepared:
    """Makes the bytes to store.

    It decodes the image once, so that a damaged one raises BadImageError now and not in training.
    """
    try:
        with reading_errors():
            return _prepare(content, encoding)
    except OSError as error:
        if isinstance(content, bytes):  # No storage is involved, so a parser has raised this.
            raise BadImageError(str(error)) from error
        raise


def _prepare(content: Content, encoding: Encoding) -> Prepared:
    if encoding.pixels.is_native:
        return _prepare_native(content, encoding)
    if isinstance(content, FinishedJpeg) and max(content.width, content.height) <= (encoding.max_side or math.inf):
        return Prepared(content, ImageInfo.of(content, layout.JPEG, content.width, content.height), copied=False)
    if isinstance(content, bytes) and (prepared := _prepare_plain_jpeg(content, encoding)):
        return prepared
    raster = reading.read(content)
    is_guarded = encoding.keeps_all and not _is_scaled(raster, encoding.pixels)
    loss = lossless.lost_in_rgb8(content, raster) if is_guarded else None
    if loss and not encoding.asks_for_pictures:
        raise lossless.MisfitError(loss)
    if raster is not None:
        _check_size(raster.width, raster.height, encoding)
        image, remarks = eight_bits.as_picture(raster, encoding.pixels)
        remarks += [_FIRST_PAGE_ONLY] if raster.pages_left_out else []
    else:
        image = _opened(content)
        _check_size(*image.size, encoding)
        remarks = [_FIRST_PAGE_ONLY] if pictures.has_further_frames(image) else []
        remarks += [_REDUCED] if loss else []
    if isinstance(content, bytes) and image.format in ("JPEG", "MPO") and (whole := jpegs.whole(content)) != content:
        if prepared := _prepare_plain_jpeg(whole, encoding):
            return prepared
        image = open_image(whole)
    width, height = encoding.fitted(*image.size)
    if encoding.always_reduces_jpegs and image.format in ("JPEG", "MPO") and encoding.may_reduce(*image.size):
        image.draft(None, (2 * width, 2 * height))
    return _encode(pictures.as_viewed(image, (width, height)), encoding)._replace(remarks=tuple(remarks))


def _is_scaled(raster: Raster | None, pixels: PixelFormat) -> bool:
    """A data set that has a range for such images was made to reduce them."""
    if raster is None or raster.kind == EIGHT_BITS:
        return False
    return raster.kind in pixels.scaled or eight_bits.ALL_KINDS in pixels.scaled


def _opened(content: Content) -> Image.Image:
    if isinstance(content, np.ndarray):
        return pictures.from_array(content)
    assert isinstance(content, bytes | Image.Image)
    return open_image(content) if isinstance(content, bytes) else content


def _prepare_native(content: Content, encoding: Encoding) -> Prepared:
    """8-bit RGB loses nothing in FFCV's own forms either, as raw pixels or as the very JPEG that it came in."""
    pixels = encoding.pixels
    if isinstance(content, bytes) and content.startswith(b"\xff\xd8"):
        content = jpegs.whole(content) if open_image(content).format in ("JPEG", "MPO") else content
        plain = _plain_jpeg(content) if layout.JPEG in pixels.image_modes else None
        if (
            plain
            and plain.size == encoding.fitted(*plain.size)
            and (prepared := _prepare_plain_jpeg(content, encoding))
        ):
            return prepared
    raster = reading.read_any(content)
    native.require_all_pages(raster)
    raster = native.with_bands(raster, pixels.bands, encoding.renames_bands)
    width, height = encoding.fitted(raster.width, raster.height)
    raster = Resampled(raster, width, height).rows(0, height)
    remarks = tuple(native.require_storable(raster, pixels))
    mode, stored = pixels.encode(raster.values, raster.no_data, may_compress=encoding.format != "raw")
    return Prepared(stored, ImageInfo.of(stored, mode, width, height), copied=False, remarks=remarks)


def _check_size(width: int, height: int, encoding: Encoding) -> None:
    require_within_limits(width, height)
    if max(encoding.fitted(width, height)) > _JPEG_MAX_SIDE:
        raise BadImageError(
            f"{width}×{height} has a side above the limit of {_JPEG_MAX_SIDE:,}; use {option('max_side')}"
        )


class _PlainJpeg(NamedTuple):
    size: tuple[int, int]
    to_srgb: ImageCms.ImageCmsTransform | None


def _plain_jpeg(content: bytes) -> _PlainJpeg | None:
    """Describes a JPEG that every decoder reads alike: upright, 8-bit, Huffman-coded, and grey or YCbCr."""
    if not content.startswith(b"\xff\xd8\xff"):
        return None
    position, frame, has_metadata, profile_parts = 2, b"", False, []
    while content[position : position + 1] == b"\xff" and content[position + 1 : position + 2] not in (b"\xda", b""):
        marker, length = content[position + 1], int.from_bytes(content[position + 2 : position + 4], "big")
        if marker in (0xC0, 0xC1, 0xC2):
            frame = content[position + 4 : position + 2 + length]
        elif marker == 0xE2 and content.startswith(_PROFILE_MARK, position + 4):
            profile_parts.append(content[position + 4 + len(_PROFILE_MARK) : position + 2 + length])
        has_metadata |= marker == 0xE1
        position += 1 if marker == 0xFF else 2 + length
    samplings = frame[7::3]
    usual_sampling = samplings in (b"\x11", b"\x22") or (
        samplings[1:] == b"\x11\x11" and samplings[0] in b"\x11\x21\x22\x12\x41"
    )
    if not usual_sampling or frame[0] != 8:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return None
    if colours not in ("YCbCr", "Gray") or (has_metadata and turn_of(open_image(content)) is not None):
        return None
    # Each part of a profile starts with its number and the count of the parts.
    profile, mode = b"".join(part[2:] for part in sorted(profile_parts)), "L" if colours == "Gray" else "RGB"
    return _PlainJpeg((width, height), pictures.transform_of(profile, mode) if profile else None)


def _prepare_plain_jpeg(content: bytes, encoding: Encoding) -> Prepared | None:
    """Prepares such a JPEG without Pillow.

    It returns None for any other kind of image, and if libjpeg-turbo gives a warning.
    """
    if (plain := _plain_jpeg(content)) is None:
        return None
    size, to_srgb = plain.size, None if encoding.pixels.is_native else plain.to_srgb
    _check_size(*size, encoding)
    width, height = fitted = encoding.fitted(*size)
    try:
        if fitted == size and not to_srgb and encoding.quality is None and encoding.format != "raw":
            if jpegs.first_warning(content):
                return None
            return Prepared(content, ImageInfo.of(content, layout.JPEG, *size), copied=True)
        shrink = _shrink(size, fitted) if encoding.may_reduce(*size) else 1
        pixels = encoding.decode_jpeg(content, size, shrink)
    except ValueError:
        return None
    if to_srgb:
        pixels = pictures.transformed(pixels, to_srgb)
    if pixels.shape[:2] != (height, width):
        box = (0, 0, size[0] / shrink, size[1] / shrink)
        pixels = np.asarray(Image.fromarray(pixels).resize(fitted, Image.Resampling.BICUBIC, box))
    return _encode(pixels, encoding)


def _shrink(size: tuple[int, int], fitted: tuple[int, int]) -> int:
    """Chooses how much the JPEG decoder itself reduces the image.

    At least a factor of 2 is left to the bicubic filter.
    """
    return next(n for n in (8, 4, 2, 1) if n == 1 or (size[0] >= 2 * n * fitted[0] and size[1] >= 2 * n * fitted[1]))


def _encode(pixels: NDArray[np.uint8], encoding: Encoding) -> Prepared:
    height, width, _ = pixels.shape
    if encoding.stores_raw(width, height):
        mode, stored = layout.RAW, pixels.tobytes()
    else:
        quality, chroma = encoding.jpeg_quality, encoding.jpeg_chroma
        mode, stored = layout.JPEG, simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, "RGB", chroma, False)
    return Prepared(stored, ImageInfo.of(stored, mode, width, height), copied=False)
