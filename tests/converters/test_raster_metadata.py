"""What GeoTIFF, OME, ImageJ and DICOM say about values and bands. The files are laid out as GDAL 3.10 writes them."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile

from fastload.converters.encode.rasters import reading
from fastload.converters.encode.rasters.band_files import JoinedScene
from fastload.converters.encode.rasters.resampling import Resampled
from fastload.converters.encode.rasters.tiff import Tiff
from fastload.converters.raster import Raster
from tests.conftest import require
from tests.converters.test_rasters import converted
from tests.rasters import dicom, scene, tiff

VALUES = scene(0, 32, 48, 3)
GAP = np.zeros((32, 48, 1), bool)
GAP[3:20, 5:9] = True
GREYS = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}


def with_nan(raster):
    return np.where(raster.is_present(), raster.values, np.nan)


def assert_reads_as(content, expected):
    """Both whole and in rows, as `--tile` reads."""
    rows = Tiff(io.BytesIO(content))
    for parts in ([reading.read(content)], [rows.rows(0, 10), rows.rows(10, 32)]):
        np.testing.assert_allclose(np.concatenate([with_nan(part) for part in parts]), expected, rtol=1e-7)
        assert not parts[0].pages_left_out


@pytest.mark.parametrize(("element", "missing"), [("u1", 0), ("u2", np.nan)])
def test_a_colour_is_missing_only_if_all_its_bands_are(element, missing):
    roof = np.full((32, 48, 3), (255, 40, 40), element)
    assert_reads_as(tiff(np.where(GAP, 255, roof), 255, photometric="rgb"), np.where(GAP, missing, roof))


@pytest.mark.parametrize(
    "values", [VALUES, VALUES / 7, np.arange(32 * 48).astype("u1").reshape(32, 48, 1)], ids=range(3)
)
def test_a_mask_band_hides_just_its_pixels_even_if_all_values_occur(tmp_path, values):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(values.squeeze(), **GREYS)
        writer.write(~GAP[..., 0], subfiletype=4, photometric="mask", tile=(16, 16), metadata=None)
    assert_reads_as(file.getvalue(), np.where(GAP, np.nan, values))
    assert len(converted(tmp_path, {"a.tif": file.getvalue()}, pixels="native", on_error="fail")[0]) == 1


@pytest.mark.parametrize("by_band", [False, True])
def test_lercs_gaps_are_missing(by_band):
    values, is_valid = VALUES.astype("f4"), ~GAP.repeat(3, 2)
    is_valid[0, 0, 1] = not by_band
    planes, masks = (each.transpose(2, 0, 1).copy() for each in (values, is_valid))
    if by_band:
        strip = imagecodecs.lerc_encode(planes, masks=masks, planar=True)
    else:
        strip = imagecodecs.lerc_encode(values, masks=masks[0])
    content = tiff(iter([strip]), shape=values.shape, dtype="f4", compression="lerc", rowsperstrip=32, **GREYS)
    assert_reads_as(content, np.where(is_valid, values, np.nan))


def test_scale_and_offset_are_applied_to_what_is_not_missing():
    items = (
        '<GDALMetadata><Item name="OFFSET" sample="0" role="offset">-0.1</Item><Item name="SCALE" sample="0" '
        'role="scale">0.0001</Item><Item name="SCALE" sample="2" role="scale">2</Item></GDALMetadata>'
    )
    content = tiff(np.where(GAP, 0, VALUES), 0, extratags=[(42112, "s", 0, items, True)], **GREYS)
    assert_reads_as(content, np.where(GAP, np.nan, VALUES * [1e-4, 1, 2] + [-0.1, 0, 0]))


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX"])
def test_omes_dimension_order_changes_nothing(axes):
    values = scene(0, 32, 48, 6)
    stack = values.transpose(2, 0, 1).reshape(3, 2, 32, 48)
    metadata = {"axes": axes, "Channel": {"Name": ["DNA", "ER"]}}
    content = tiff(
        stack if axes == "ZCYX" else stack.swapaxes(0, 1), ome=True, photometric="minisblack", metadata=metadata
    )
    assert_reads_as(content, values)
    assert reading.read(content).bands == ("DNA.1", "ER.1", "DNA.2", "ER.2", "DNA.3", "ER.3")


@pytest.mark.parametrize(
    ("axes", "labels", "bands"),
    [
        ("CYX", ["GFP\nexposure=3", "DAPI"], ("GFP", "DAPI")),
        ("CYX", ["c:1/2 - well 7", "c:2/2 - well 7"], ("1", "2")),
        ("CYX", ["well7_a.tif", "well7_b.tif"], ("1", "2")),
        ("ZYX", ["top", "bottom"], ("1", "2")),
    ],
)
def test_imagejs_labels_name_only_channels(axes, labels, bands):
    content = tiff(VALUES.transpose(2, 0, 1)[:2], imagej=True, metadata={"axes": axes, "Labels": labels})
    assert reading.read(content).bands == bands


@pytest.mark.parametrize(
    ("element", "ends", "missing"),
    [("i2", (-2000, -1990), 11), ("i2", (-1990, -2000), 11), ("u2", (0, 9), 10), ("u2", (7,), 1), ("u2", (0,), 0)],
)
def test_dicoms_padding_is_a_range(element, ends, missing):
    require("pydicom")
    values = (np.arange(64).reshape(8, 8) + (-2000 if element == "i2" else 0)).astype(element)
    padding = dict(zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), ends, strict=False))
    found = with_nan(reading.read(dicom(values, RescaleSlope=2, RescaleIntercept=-5, **padding)))[..., 0]
    is_padding = (min(ends) <= values) & (values <= max(ends)) & bool(missing)
    assert is_padding.sum() == missing
    np.testing.assert_array_equal(found, np.where(is_padding, np.nan, 2.0 * values - 5))


def test_joining_and_resampling_make_no_value_missing():
    halves = Raster.of(np.array([[-1, 1], [-1, 1]], "i2"), no_data=0)
    assert with_nan(Resampled(halves, 1, 1).rows(0, 1)).item() == 0
    joined = JoinedScene(
        [("a", Raster.of(np.array([[0, 5]], "u2"), no_data=0)), ("b", Raster.of(np.zeros((1, 2), "u2")))]
    )
    np.testing.assert_array_equal(with_nan(joined.rows(0, 1)), [[[np.nan, 0], [5, 0]]])


@pytest.mark.parametrize("value", [np.uint32(2**32 - 1), np.int32(2**24 + 1), np.float64(1e9 + 0.25)])
def test_resampling_keeps_the_digits_of_wide_types(value):
    assert (Resampled(Raster.of(np.full((4, 4), value)), 2, 2).rows(0, 2).values == value).all()
