"""One image, in any format, to bytes that FFCV, DALI and fastload all decode to what a viewer shows."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from fastload.beton import layout
from fastload.beton.writer import Blob, ImageInfo
from fastload.converters import jpegs
from fastload.converters.source import BadImageError

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_DEFAULT_QUALITY = 95
# Images up to this size are stored raw, because so small a JPEG is mostly header and its artefacts hide the details.
_RAW_UP_TO_PIXELS = 64 * 64
_JPEG_MAX_SIDE = 65_500
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Encoding:
    max_side: int | None = None
    quality: int | None = None
    # None means JPEG, except that tiny images are stored raw if they would have to be encoded.
    format: str | None = None

    def fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = min((self.max_side or layout.MAX_SIDE) / max(width, height), 1) if self.max_side else 1
        return max(round(width * scale), 1), max(round(height * scale), 1)


class Prepared(NamedTuple):
    stored: bytes
    info: ImageInfo
    copied: bool
    label: int | None = None  # It is set if the label came with reading the image.
    further: Mapping[str, Blob | float] | None = None

    @property
    def length(self) -> int:
        blobs = (value for value in (self.further or {}).values() if isinstance(value, Blob))
        return self.info.length + sum(len(blob.content) for blob in blobs)


@contextmanager
def pillow_settings() -> Iterator[None]:
    """Our own pixel limit replaces Pillow's lower one, and odd metadata is not worth a warning per file."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def reading_errors() -> Iterator[None]:
    """Pillow's parsers raise many types of error on damaged input. All become a BadImageError."""
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # Pillow reads a data set's image only now, so this is its storage failing.
        raise BadImageError(str(error) or type(error).__name__) from error


def prepare(content: bytes | Image.Image, encoding: Encoding) -> Prepared:
    """Decodes the image once, to prove it. Raises BadImageError."""
    try:
        with reading_errors():
            return _prepare(content, encoding)
    except OSError as error:
        if isinstance(content, bytes):  # No storage is involved, so a parser has raised this.
            raise BadImageError(str(error)) from error
        raise


def _prepare(content: bytes | Image.Image, encoding: Encoding) -> Prepared:
    if isinstance(content, bytes) and (prepared := _prepare_plain_jpeg(content, encoding)):
        return prepared
    image = open_image(content) if isinstance(content, bytes) else content
    _check_size(*image.size, encoding)
    if isinstance(content, bytes) and image.format in ("JPEG", "MPO") and (whole := jpegs.whole(content)) != content:
        return _prepare_plain_jpeg(whole, encoding) or _encode(_as_viewed(open_image(whole), encoding), encoding)
    return _encode(_as_viewed(image, encoding), encoding)


def from_array(array: NDArray[Any]) -> Image.Image:
    """From (height, width) or (height, width, bands). Floats run from 0 to 1."""
    if array.ndim == 3 and array.shape[2] > 4:
        raise BadImageError(f"it has {array.shape[2]} bands, and at most RGB and alpha can be kept")
    full = 1 if array.dtype.kind in "bf" else 65_535 if array.dtype == np.uint16 else 255
    if not 0 <= array.min() <= array.max() <= full:
        raise BadImageError(
            f"its {array.dtype} values lie outside 0 to {full}; convert the data set without normalising"
        )
    array = array if array.dtype == np.uint8 else np.rint(array * (255 / full)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)


def _check_size(width: int, height: int, encoding: Encoding) -> None:
    if width * height > layout.MAX_PIXELS:
        raise BadImageError(f"{width}×{height} is above the limit of {layout.MAX_PIXELS // 10**6} megapixels")
    if max(encoding.fitted(width, height)) > _JPEG_MAX_SIDE:
        raise BadImageError(f"{width}×{height} has a side above the limit of {_JPEG_MAX_SIDE:,}; use --max-side")


def _plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Of an upright 8-bit Huffman-coded JPEG, grey or YCbCr: the kind that every decoder reads alike."""
    if not content.startswith(b"\xff\xd8\xff"):
        return None
    position, frame, has_metadata = 2, b"", False
    while content[position : position + 1] == b"\xff" and content[position + 1 : position + 2] not in (b"\xda", b""):
        marker, length = content[position + 1], int.from_bytes(content[position + 2 : position + 4], "big")
        if marker in (0xC0, 0xC1, 0xC2):
            frame = content[position + 4 : position + 2 + length]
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
    return width, height


def _prepare_plain_jpeg(content: bytes, encoding: Encoding) -> Prepared | None:
    """None for any other kind of image, and if libjpeg-turbo so much as warns."""
    if (size := _plain_jpeg_size(content)) is None:
        return None
    _check_size(*size, encoding)
    width, height = fitted = encoding.fitted(*size)
    try:
        if fitted == size and encoding.quality is None and encoding.format != "raw":
            if jpegs.first_warning(content):
                return None
            return Prepared(content, ImageInfo.of(content, layout.JPEG, *size), copied=True)
        shrink = _shrink(size, fitted)
        least_width, least_height = (math.ceil(side / shrink) for side in size)
        smallest = {"min_width": least_width, "min_height": least_height} if shrink > 1 else {}
        pixels = simplejpeg.decode_jpeg(content, **smallest)
    except ValueError:
        return None
    if pixels.shape[:2] != (height, width):
        box = (0, 0, size[0] / shrink, size[1] / shrink)
        pixels = np.asarray(Image.fromarray(pixels).resize(fitted, Image.Resampling.BICUBIC, box))
    return _encode(pixels, encoding)


def _shrink(size: tuple[int, int], fitted: tuple[int, int]) -> int:
    """The decoder's own reduction, leaving at least a factor of 2 to bicubic."""
    return next(n for n in (8, 4, 2, 1) if n == 1 or (size[0] >= 2 * n * fitted[0] and size[1] >= 2 * n * fitted[1]))


def open_image(content: bytes) -> Image.Image:
    if not content:
        raise BadImageError("the file is empty")
    Image.init()
    try:
        return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise BadImageError(_why_unidentified(content)) from None


def _why_unidentified(content: bytes) -> str:
    if content.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "a TIFF that is damaged, or has more bands than RGB and alpha, or an unsupported sample type"
    if content.startswith(b"\xff\xd8"):
        return "a JPEG that is damaged or of an unsupported kind, such as 12-bit"
    if content[1:4] == b"PNG":
        return "a damaged PNG"
    if content[4:8] == b"ftyp":
        return "a HEIC image or a video; save it as JPEG first"
    return "not an image in a known format"


def turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers also ignore metadata that they cannot parse.
        return None


def _as_viewed(image: Image.Image, encoding: Encoding) -> NDArray[np.uint8]:
    _rescale_transparent_colour(image)
    image.load()
    turn = turn_of(image)  # This must follow loading, during which Pillow turns a TIFF itself and drops the tag.
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if (fitted := encoding.fitted(*image.size)) != image.size:
        image = image.resize(fitted, Image.Resampling.BICUBIC, reducing_gap=3.0)
    return np.asarray(image if turn is None else image.transpose(turn))


def _rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that it marks as transparent."""
    colour, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if image.format == "PNG" and colour is not None and tiles:
        if factor := {"L;2": 85, "L;4": 17}.get(tiles[0][3]):
            image.info["transparency"] = colour * factor if colour * factor < 256 else colour
        elif tiles[0][3] == "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in colour)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """The type's full range maps to 0–255: 0–65,535 for integers and 0–1 for floats. Pillow would clip instead."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    full = 1.0 if image.mode == "F" else 65_535.0
    low, high = min(values.min(), 0.0), max(values.max(), full)
    if low < 0 or high > full:  # Signed or unbounded data has no full range, so its own extremes are used.
        high = max(values.max(), low + 1e-30)
    grey = Image.fromarray(np.rint((values - low) * (255 / (high - low))).astype(np.uint8))
    if isinstance(transparent := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(np.where(values == transparent, 0, 255).astype(np.uint8)))
    return grey


def _encode(pixels: NDArray[np.uint8], encoding: Encoding) -> Prepared:
    height, width, _ = pixels.shape
    tiny = encoding.format is None and encoding.quality is None and width * height <= _RAW_UP_TO_PIXELS
    if encoding.format == "raw" or tiny:
        mode, stored = layout.RAW, pixels.tobytes()
    else:
        quality = encoding.quality or _DEFAULT_QUALITY
        chroma = "444" if quality > 90 else "420"
        mode, stored = layout.JPEG, simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, "RGB", chroma, False)
    return Prepared(stored, ImageInfo.of(stored, mode, width, height), copied=False)
