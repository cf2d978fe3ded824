"""Ordinary pictures through Pillow, as a viewer shows them: upright, in sRGB, and on white."""

import functools
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from fastload.converters.errors import BadImageError, needing_extra
from fastload.converters.raster import UPRIGHT
from fastload.wording import counted

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_ROUNDING_LEVELS = 2  # A profile that moves no colour by more than this is one of the many copies of sRGB.


@contextmanager
def library_settings() -> Iterator[None]:
    """Our own pixel limit replaces Pillow's lower one, and odd metadata is not worth a warning per file."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    logs = [log for log in map(logging.getLogger, ("tifffile", "PIL.TiffImagePlugin")) if not log.disabled]
    for log in logs:
        log.disabled = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL|pydicom|pillow_|tifffile")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
        for log in logs:
            log.disabled = False


def open_image(content: bytes) -> Image.Image:
    if not content:
        raise BadImageError("the file is empty")
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    if content.startswith(JPEG_XL_SIGNATURES):
        with needing_extra("JPEG XL", "photos"):
            import pillow_jxl  # noqa: F401
        formats = ["JXL"]
    elif content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS and b"avif" not in content[:40]:
        with needing_extra("HEIC", "photos"):
            from pillow_heif import HeifImageFile
        return HeifImageFile(io.BytesIO(content))
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        raise BadImageError(_why_unidentified(content)) from None


def _why_unidentified(content: bytes) -> str:
    if content.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "a TIFF that is damaged, or whose kind of colours is unsupported"
    if content.startswith(b"\xff\xd8"):
        return "a JPEG that is damaged or of an unsupported kind, such as 12-bit"
    if content[1:4] == b"PNG":
        return "a damaged PNG"
    return "a video, or a damaged AVIF" if content[4:8] == b"ftyp" else "not an image in a known format"


def from_array(array: NDArray[Any]) -> Image.Image:
    """Makes a picture from an array of (height, width) or (height, width, bands). Floats run from 0 to 1."""
    if array.ndim == 3 and array.shape[2] > 4:
        raise BadImageError(f"it has {counted(array.shape[2], 'band')}, and at most RGB and alpha can be kept")
    full = white_of(array)
    if not 0 <= array.min() <= array.max() <= full:
        raise BadImageError(
            f"its {array.dtype} values lie outside 0 to {full}; convert the data set without normalising, or with "
            'pixels="native"'
        )
    if array.dtype != np.uint8:
        levels = array * (255 / full)
        array = np.rint(levels, out=levels).astype(np.uint8, order="C")
    return Image.fromarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)


def white_of(array: NDArray[Any]) -> int:
    return 1 if array.dtype.kind in "bf" else 65_535 if array.dtype == np.uint16 else 255


def turn_of(image: Image.Image) -> Image.Transpose | None:
    if image.format == "JXL" and not getattr(image, "jpeg", False):  # Its decoder has turned it already.
        return None
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers also ignore metadata that they cannot parse.
        return None


def has_further_frames(image: Image.Image) -> bool:
    """The second frame of a camera's JPEG is only a preview."""
    return image.format != "MPO" and bool(getattr(image, "is_animated", False))


def loaded(image: Image.Image) -> Image.Transpose | None:
    """Decodes it, and returns the turn that it still needs."""
    _rescale_transparent_colour(image)
    image.load()
    return turn_of(image)  # This must follow loading, during which Pillow turns a TIFF itself and drops the tag.


def as_viewed(image: Image.Image, size: tuple[int, int]) -> NDArray[np.uint8]:
    """`size` is the width and height to bring it to, before it is turned."""
    stored_size, turn = image.size, loaded(image)
    size = size if image.size == stored_size else size[::-1]
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if transform := to_srgb(image):
        image = transform.apply(image.convert(transform.input_mode))
    if alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("RGB")
    if size != image.size:
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3.0)
    return np.asarray(image if turn is None else image.transpose(turn))


def to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if the image has no colour profile, or one that changes nothing."""
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK", "RGB": "RGB", "RGBA": "RGB", "P": "RGB"}.get(image.mode)
    profile = image.info.get("icc_profile")
    return transform_of(profile, mode) if mode and profile and isinstance(profile, bytes) else None


def transform_of(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From that profile to sRGB. It is None if that changes nothing, whatever the profile is called."""
    # Some programs stamp each copy of a profile with a date and an ID, and building a transform takes milliseconds.
    return _transform(profile[:24] + bytes(12) + profile[36:84] + bytes(16) + profile[100:], mode)


@functools.lru_cache(maxsize=256)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers also ignore a profile that is damaged, or is for other colours.
        return None
    if mode == "CMYK":
        return transform
    grid = np.moveaxis(np.indices((8, 8, 8)) * 36, 0, -1).reshape(1, -1, 3).astype(np.uint8)
    colours = Image.fromarray(grid).convert(mode)
    change = np.abs(np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))).max()
    return transform if change > _ROUNDING_LEVELS else None


def transformed(pixels: NDArray[np.uint8], transform: ImageCms.ImageCmsTransform) -> NDArray[np.uint8]:
    """`pixels` are RGB, also if the transform is of grey."""
    if transform.input_mode == "L":
        return np.asarray(transform.apply(Image.fromarray(pixels[..., 0])))
    image = Image.fromarray(pixels)  # Pillow copies RGB pixels, so the caller's stay as they are.
    transform.apply_in_place(image)
    return np.asarray(image)


def _rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that it marks as transparent."""
    colour, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    if image.format == "PNG" and colour is not None and tiles:
        if factor := {"L;2": 85, "L;4": 17}.get(tiles[0][3]):
            image.info["transparency"] = colour * factor if colour * factor < 256 else colour
        elif tiles[0][3] == "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in colour)
