"""One file has the same colours on every path. Pillow's ImageCms is the oracle."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from fastload import CenterCrop
from fastload.beton.pixels import RGB
from fastload.converters.encode.fields import FieldOptions, Schema
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.sources.python_dataset import open_dataset
from fastload.inference.file_crops import crop_of
from tests.conftest import require
from tests.converters.test_images import stored
from tests.converters.test_rasters import converted
from tests.pictures import encoded, mean_error, picture
from tests.rasters import slide

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# This profile is sRGB with its red and blue primaries exchanged, and it is still called sRGB.
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
PHOTO = picture(3, 96, 96)


def profile_of(space, connection, name, tag):
    """A profile with one tag."""
    head = SRGB[4:8] + b"\2\x10\0\0scnr" + space + connection + SRGB[24:128]
    return struct.pack(">I", 144 + len(tag)) + head + struct.pack(">I4sII", 1, name, 144, len(tag)) + tag


LINEAR_GREY = profile_of(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
# In this table, each ink darkens a little, and cyan also reddens.
_INKS = np.indices((2,) * 4).reshape(4, -1)
_LAB = np.stack([255 - 50 * _INKS.sum(0), 128 + 30 * _INKS[0], 128 + 0 * _INKS[0]], 1).astype("u1").tobytes()
_HEAD = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65_536).astype(">i4").tobytes()
INKS = profile_of(b"CMYK", b"Lab ", b"A2B0", _HEAD + 4 * bytes(range(256)) + _LAB + 3 * bytes(range(256)))


@pytest.mark.parametrize(
    ("mode", "format", "profile"),
    [
        ("RGB", "JPEG", SWAPPED),
        ("RGB", "JPEG", SWAPPED + bytes(70_000)),
        ("RGB", "TIFF", SWAPPED),
        ("L", "JPEG", LINEAR_GREY),
        ("CMYK", "JPEG", INKS),
    ],
    ids=["RGB", "in two parts", "TIFF", "grey", "CMYK"],
)
def test_every_path_gives_the_colours_of_a_viewer(tmp_path, mode, format, profile):
    content = encoded(PHOTO.convert(mode), format, icc_profile=profile)
    plain = Image.open(io.BytesIO(content))
    seen = ImageCms.profileToProfile(plain, io.BytesIO(profile), io.BytesIO(SRGB), outputMode="RGB")
    assert mean_error(plain.convert("RGB"), seen) > 15
    for options in ({}, {"format": "raw"}, {"tile": 96, "min_foreground": 0}, {"max_side": 48}):
        pixels, copied = stored(tmp_path, content, **options)
        assert not copied and mean_error(pixels, seen.resize(pixels.shape[:2])) < 4
    samples = open_dataset([content], FieldOptions({}), LayoutOptions(), Schema())
    crop = crop_of(samples, next(samples.items()), CenterCrop(size=96, resize=96), RGB)
    assert mean_error(crop.image.movedim(0, 2).numpy(), seen) < 1


def test_a_jpeg_is_copied_if_its_profile_changes_nothing_or_its_values_are_wanted(tmp_path):
    for harmless in (SRGB, SRGB.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be")), b"damaged"):
        assert stored(tmp_path, encoded(PHOTO, icc_profile=harmless))[1]
    assert stored(tmp_path, encoded(PHOTO, icc_profile=SWAPPED), pixels="native")[1]


def test_a_slides_tiles_get_its_profile(tmp_path):
    openslide = require("openslide")
    tiles, _ = converted(tmp_path, {"a.svs": slide(0, profile=SWAPPED)}, tile=64)
    with openslide.OpenSlide(tmp_path / "in/a.svs") as theirs:
        assert mean_error(tiles["a.svs#x=0,y=0"], np.asarray(theirs.read_region((0, 0), 0, (64, 64)))[..., 2::-1]) < 1
