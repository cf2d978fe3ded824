"""`--pixels auto` keeps every image whole, or stops and names it, also if it lies beyond the survey's sample."""

import imagecodecs
import numpy as np
import pytest

from fastload import Beton, FastloadError, convert
from fastload.converters.encode.rasters import survey
from fastload.converters.samples import name_hash
from tests.converters.test_rasters import converted
from tests.pictures import encoded, picture
from tests.rasters import scene, tiff

DEEP, BYTES = scene(0, bands=4), scene(0, bands=4, dtype=np.uint8, white=255)
PNG, DEEP_PNG = encoded(picture(0), "PNG"), imagecodecs.png_encode(DEEP[..., 0].copy())
# The survey looks at them in this order.
*FIRST, LAST = sorted((f"{number}.img" for number in range(20)), key=name_hash)


@pytest.fixture
def short_survey(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_IMAGES", 4)


@pytest.mark.parametrize("is_surveyed", [True, False])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (PNG, DEEP_PNG),
        (PNG, tiff(BYTES, photometric="rgb")),
        (DEEP_PNG, PNG),
        (tiff(BYTES[..., 0]), tiff(DEEP[..., 0])),
        (tiff(DEEP[..., :3]), tiff(DEEP)),
    ],
    ids=["deep", "infrared", "picture", "bits", "bands"],
)
def test_an_image_of_another_kind_is_named(tmp_path, request, usual, odd, is_surveyed):
    if not is_surveyed:
        request.getfixturevalue("short_survey")
    with pytest.raises(FastloadError, match=rf"{LAST}.*--pixels rgb8"):
        converted(tmp_path, dict.fromkeys(FIRST, usual) | {LAST: odd})
    assert len(converted(tmp_path, {}, pixels="rgb8")[0]) == 20


def test_a_late_array_widens_the_format(tmp_path, short_survey):
    late = max(range(20), key=lambda number: name_hash(str(number)))
    arrays = [np.full((8, 8), 70_000 if number == late else number) for number in range(20)]
    beton = Beton(convert(arrays, out=tmp_path)["train"])
    assert all(np.array_equal(beton[n]["image"][..., 0], arrays[int(beton.source(n))]) for n in range(20))


@pytest.mark.parametrize("array", [BYTES, BYTES[..., :2], DEEP[..., :3] / 4000, DEEP[..., 0]], ids=range(4))
def test_arrays_are_kept(tmp_path, array):
    assert np.array_equal(Beton(convert([array], out=tmp_path)["train"])[0]["image"], np.atleast_3d(array))


def test_transparency_for_the_eye_is_no_band(tmp_path):
    cut_out = np.dstack([BYTES[..., :3], np.where(BYTES[..., 3] > 60, 255, 0).astype("u1")])
    files = {"a.png": imagecodecs.png_encode(BYTES), "b.tif": tiff(cut_out, photometric="rgb"), "c.png": PNG}
    images, pixels = converted(tmp_path, files)
    assert not pixels.is_native and np.array_equal(images["b.tif"], np.where(cut_out[..., 3:], BYTES[..., :3], 255))


def test_a_format_for_pictures_reduces_only_a_minority(tmp_path, capsys):
    converted(tmp_path, {"a.png": PNG, "b.png": PNG, "c.png": DEEP_PNG}, format="raw")
    assert "Scaling to 8-bit RGB" in capsys.readouterr().err
    with pytest.raises(FastloadError, match="--pixels rgb8"):
        converted(tmp_path, {"d.png": DEEP_PNG, "e.png": DEEP_PNG}, format="raw", overwrite=True)


def test_appending_reduces_nothing_unasked(tmp_path):
    converted(tmp_path, {"a.png": PNG})
    with pytest.raises(FastloadError, match=r"b\.png .* it is 16-bit.*--pixels rgb8"):
        converted(tmp_path, {"b.png": DEEP_PNG}, append=True)
    assert len(converted(tmp_path, {}, append=True, pixels="rgb8")[0]) == 2
