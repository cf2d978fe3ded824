"""Our decoder against libjpeg-turbo, which simplejpeg and Pillow bring."""

import math
from unittest import mock

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from fastload.loader.native import loading
from fastload.loader.native.jpeg import decoding
from tests.loader.fences import fenced
from tests.pictures import encoded, picture

SCANS = encoded(picture(0, 40, 30), progressive=True).split(b"\xff\xda")


def decode(jpeg, width, height, shrink=1, box=None):
    """The pixels, or None if the file is left to the library."""
    loading.load([decoding.decode])
    shape = math.ceil(height / shrink), math.ceil(width / shrink), 3
    stored, pixels = fenced(len(jpeg) + 32), fenced(math.prod(shape))
    scratch = fenced(decoding.scratch_bytes(max(width, height), width * height, len(jpeg)) // 64 * 64 + 64)
    stored[: len(jpeg)] = np.frombuffer(jpeg, np.uint8)
    place = stored.ctypes.data, len(jpeg), width, height, shrink, pixels.ctypes.data
    request = np.array((*place, *(box or (0, 0, shape[1], shape[0]))), decoding.REQUEST)
    return pixels.reshape(shape) if decoding.decode(request.ctypes.data, scratch.ctypes.data) else None


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.integers(33, 150) | st.sampled_from([256, 257, 530]),
    st.integers(1, 150),
    st.sampled_from(["L", 0, 1, 2]),
    st.sampled_from([1, 30, 75, 95, 100]),
    st.sampled_from(["standard", "optimize", "progressive"]),
    st.sampled_from([0, 0, 1, 7]),
    st.sampled_from([1, 1, 2, 4, 8]),
    st.data(),
)
def test_any_region_has_the_librarys_pixels(width, height, chroma, quality, codes, restarts, shrink, data):
    image, height = picture(width, width, height + 8), height + 8
    if data.draw(st.booleans()):  # Noise has the long codes, and blocks that are full to their last place.
        image = Image.fromarray(np.random.default_rng(width).integers(0, 2, (height, width, 3), np.uint8) * 255)
    options = {"quality": quality, "restart_marker_blocks": restarts, **({} if codes == "standard" else {codes: True})}
    with mock.patch.object(ImageFile, "MAXBLOCK", 2**20):  # Pillow's guess of the file's size is too small for noise.
        jpeg = (
            encoded(image.convert("L"), **options) if chroma == "L" else encoded(image, subsampling=chroma, **options)
        )
    columns, rows = math.ceil(width / shrink), math.ceil(height / shrink)
    expected = simplejpeg.decode_jpeg(jpeg, **({"min_width": columns, "min_height": rows} if shrink > 1 else {}))
    left, top = data.draw(st.integers(0, columns - 1)), data.draw(st.integers(0, rows - 1))
    right, bottom = data.draw(st.integers(left + 1, columns)), data.draw(st.integers(top + 1, rows))
    if (chroma, shrink) == (1, 8):
        assert decode(jpeg, width, height, shrink) is None
        return
    assert np.array_equal(decode(jpeg, width, height, shrink), expected)
    region = decode(jpeg, width, height, shrink, (left, top, right, bottom))
    assert np.array_equal(region[top:bottom, left:right], expected[top:bottom, left:right])


@pytest.mark.parametrize(
    "jpeg",
    [
        b"\xff\xda".join(SCANS[:-1]) + b"\xff\xd9",
        b"\xff\xda".join([*SCANS[:2], *SCANS[1:]]),
        encoded(picture(0, 40, 30).convert("CMYK")),
        encoded(picture(0, 40, 30), keep_rgb=True),
        simplejpeg.encode_jpeg(np.asarray(picture(0, 40, 30)), colorsubsampling="411"),
        encoded(picture(0, 41, 30)),
        encoded(picture(0, 40, 30))[:-2],
        encoded(picture(0, 40, 30))[:-2] + b"extra\xff\xd9",
        encoded(picture(0, 40, 30))[:-40] + b"\xff\xd9",
        b"\xff\xd8",
    ],
    ids=[
        "a scan too few",
        "a scan twice",
        "CMYK",
        "RGB",
        "4:1:1",
        "another size",
        "no end",
        "extra bytes",
        "cut short",
        "empty",
    ],
)
def test_anything_else_is_left_to_the_library(jpeg):
    assert decode(jpeg, 40, 30) is None


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 2, "restart_marker_blocks": 2},
        {"subsampling": 0, "optimize": True},
        {"subsampling": 2, "progressive": True, "restart_marker_blocks": 5},
    ],
)
def test_damaged_files_stay_in_bounds_and_are_accepted_only_if_the_library_accepts_them(options):
    jpeg, random, accepted = encoded(picture(0, 40, 30), quality=90, **options), np.random.default_rng(0), 0
    for _ in range(3000):
        damaged = np.frombuffer(jpeg, np.uint8).copy()
        places = random.integers(20, len(jpeg), random.integers(1, 4))  # The first bytes are only JFIF's version.
        damaged[places] = random.choice([0, 1, 255, *random.integers(0, 256, 3)], len(places))
        if (pixels := decode(damaged.tobytes(), 40, 30)) is not None:
            # Damage can make coefficients overflow, and what then comes out differs even between builds of libjpeg.
            accepted += np.array_equal(pixels, simplejpeg.decode_jpeg(damaged.tobytes()))
    assert accepted > 200
