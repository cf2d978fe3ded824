"""Telling rasters from ordinary pictures by their content, and reading each with the library that gets it right."""

import io
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.converters.encode import pictures
from fastload.converters.encode.rasters import dicom
from fastload.converters.errors import BadImageError, import_codecs
from fastload.converters.raster import Content, Raster, picture_bands, require_within_limits, turned

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_NETPBM_HEAD = re.compile(rb"P([56])" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")


def read(content: Content) -> Raster | None:
    """None for an ordinary picture, which is found out from its header."""
    if isinstance(content, Raster):
        return content
    if isinstance(content, Image.Image):
        return _from_picture(content) if content.mode.startswith(("I", "F")) else None
    if isinstance(content, np.ndarray):
        return None if _is_picture(content) else _from_array(content)
    if dicom.is_dicom(content):
        return dicom.read(content)
    if content.startswith(TIFF_SIGNATURES):
        from fastload.converters.encode.rasters.tiff import Tiff

        tiff = Tiff(io.BytesIO(content))
        return None if tiff.is_picture else tiff.whole()
    return _from_deep_picture(content)


def read_any(content: Content) -> Raster:
    """An ordinary picture keeps its channels and its colours as they are stored."""
    if (raster := read(content)) is not None:
        return raster
    if isinstance(content, np.ndarray):
        return _from_array(content)
    assert not isinstance(content, Raster)
    return _from_picture(pictures.open_image(content) if isinstance(content, bytes) else content)


def _is_picture(array: NDArray[Any]) -> bool:
    """Three bands of floats count as one even outside 0 to 1, since they most likely were normalised by mistake."""
    bands = np.atleast_3d(array).shape[2]
    if bands > 4 or array.dtype == np.uint16:
        return False
    return (array.dtype.kind == "f" and bands == 3) or bool(0 <= array.min() <= array.max() <= pictures.white_of(array))


def _from_array(array: NDArray[Any]) -> Raster:
    height, width, bands = np.atleast_3d(array).shape
    require_within_limits(width, height, bands)
    # Nothing says that an array's last band is alpha, as it is in a picture.
    return Raster.of(array, picture_bands(3) if bands == 3 else ())


def _from_picture(image: Image.Image) -> Raster:
    require_within_limits(*image.size)
    further_frames, turn = pictures.has_further_frames(image), pictures.loaded(image)
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and (transform := pictures.to_srgb(image)):  # Its profile says nothing of RGB.
        image, profile = transform.apply(image), None
    if not image.mode.startswith(("I", "F")):
        base = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
        image = image.convert(f"{base}A" if image.has_transparency_data else base)
    values = np.atleast_3d(turned(np.asarray(image), turn))
    if image.mode == "I" and 0 <= values.min() <= values.max() <= 65_535:  # Pillow holds some 16-bit files so.
        values = values.astype(np.uint16)
    return Raster.of(values, picture_bands(values.shape[2]), pages_left_out=int(further_frames), profile=profile)


def _from_deep_picture(content: bytes) -> Raster | None:
    """Reads a picture of more than 8 bits, which Pillow would cut down to 8."""
    if content[1:4] == b"PNG" and content[24:25] == b"\x10":
        header = pictures.open_image(content)
        require_within_limits(*header.size, 4, 2)
        if header.mode == "I;16" and not header.has_transparency_data:  # Pillow reads plain grey exactly.
            return _described_by(header, np.asarray(header))
        return _described_by(header, import_codecs("a 16-bit PNG with colour or alpha").png_decode(content))
    if content.startswith(pictures.JPEG_XL_SIGNATURES):
        header = pictures.open_image(content)
        require_within_limits(*header.size)
        values = import_codecs("JPEG XL").jpegxl_decode(content, index=0)
        return None if values.dtype == np.uint8 else _described_by(header, values)
    if content.startswith(_JPEG_2000_SIGNATURES):
        return _from_jpeg_2000(content)
    if (head := _NETPBM_HEAD.match(content[:1024])) and int(head[4]) > 255:
        width, height, bands = int(head[2]), int(head[3]), 1 if head[1] == b"5" else 3
        require_within_limits(width, height, bands, 2)
        values = np.frombuffer(content, ">u2", height * width * bands, head.end()).reshape(height, width, bands)
        return Raster.of(values, picture_bands(bands), int(head[4]).bit_length())
    return None


def _described_by(header: Image.Image, values: NDArray[Any]) -> Raster:
    values = np.atleast_3d(turned(values, pictures.turn_of(header)))
    raster = Raster.of(values, picture_bands(values.shape[2]), profile=header.info.get("icc_profile"))
    return replace(raster, pages_left_out=int(pictures.has_further_frames(header)))


def _from_jpeg_2000(content: bytes) -> Raster | None:
    # The codestream's first segment has the image's size, its number of bands, and the first band's sign and bits.
    if (start := content.find(_JPEG_2000_SIGNATURES[1])) < 0 or len(content) < start + 43:
        raise BadImageError("a damaged JPEG 2000")
    right, bottom, left, top = np.frombuffer(content, ">u4", 4, start + 8).tolist()
    bands, depth = int.from_bytes(content[start + 40 : start + 42]), content[start + 42]
    if depth < 8 and bands <= 4:
        return None
    require_within_limits(right - left, bottom - top, bands, 4)
    values = np.atleast_3d(
        import_codecs("a JPEG 2000 of more than 8 bits or 4 bands").jpeg2k_decode(content, planar=False)
    )
    return Raster.of(values, picture_bands(3) if values.shape[2] == 3 else (), (depth & 127) + 1)
