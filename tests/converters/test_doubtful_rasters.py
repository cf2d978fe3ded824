"""Scientific images that could be misunderstood without anyone noticing."""

import numpy as np
import pytest
import tifffile

from fastload import Beton, FastloadError, convert
from tests.conftest import require
from tests.rasters import dicom, scene, slide, tiff


@pytest.fixture
def converted(tmp_path, capsys):
    """Gives the images by their files' names, and what was said."""

    def run(files, folder="in", out="out", **options):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_bytes(content)
        beton = Beton(convert(tmp_path / folder, out=tmp_path / out, **options)["train"])
        return {beton.source(n): beton[n]["image"] for n in range(len(beton))}, capsys.readouterr().err

    return run


def test_band_names_never_swap_bands_that_the_files_name(converted):
    planes = dict(zip(["DAPI", "GFP", "RFP", "Cy5"], np.moveaxis(scene(0, bands=4), 2, 0), strict=True))
    orders = {"a": "DAPI GFP RFP", "b": "DAPI GFP RFP", "c": "RFP DAPI GFP", "d": "Cy5 DAPI RFP"}
    files = {
        f"{name}.ome.tif": tiff(
            np.stack([planes[band] for band in order.split()]),
            ome=True,
            photometric="minisblack",
            metadata={"axes": "CYX", "Channel": {"Name": order.split()}},
        )
        for name, order in orders.items()
    }
    with pytest.raises(FastloadError, match="several orders"):
        converted(files, band_names="x,y,z")
    images, _ = converted(files, band_names="DAPI,GFP,RFP")
    assert sorted(images) == ["a.ome.tif", "b.ome.tif", "c.ome.tif"]
    assert np.array_equal(images["c.ome.tif"], images["a.ome.tif"])


def test_radiographs_of_several_depths(converted):
    require("pydicom")
    files = {f"{bits}.dcm": dicom(scene(0, white=2**bits - 1)[..., 0], bits=bits) for bits in (10, 12, 16)}
    images, _ = converted(files, pixels="rgb8")
    assert np.abs(images["10.dcm"].astype(int) - images["16.dcm"]).max() <= 1
    assert "10-bit DICOM, 12-bit DICOM, 16-bit DICOM" in converted(files, out="native")[1]


def test_pages_that_were_appended_one_by_one_are_bands(converted, tmp_path):
    for plane in np.moveaxis(values := scene(0, bands=5), 2, 0):
        tifffile.imwrite(tmp_path / "stack.tif", plane, append=True)
    assert np.array_equal(
        converted({"a.tif": (tmp_path / "stack.tif").read_bytes()}, pixels="native")[0]["a.tif"], values
    )


def test_another_scale_of_the_same_type_is_named(converted, tmp_path, capsys):
    files, scaled = (
        {f"{n}-{white}.tif": tiff(scene(n, bands=6, white=white)) for n in range(4)} for white in (4000, 32_000)
    )
    assert "Warning" not in converted(files, pixels="native")[1]
    converted(scaled, "other", "scaled", pixels="native")
    Beton(tmp_path / "scaled/train.beton").pixels.require_fit_for(Beton(tmp_path / "out/train.beton").pixels, "m", "d")
    assert "Check that both are on one scale" in capsys.readouterr().err
    assert "far outside the data set's usual ones" in converted(scaled, "other", append=True)[1]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (lambda: {"a.svs": slide(0)}, "--tile 256 cuts slides"),
        (lambda: {f"B{n}.tif": tiff(scene(n)) for n in (2, 3, 4)}, "--bands joins them"),
    ],
)
def test_a_likely_misunderstanding_gets_a_warning(converted, files, words):
    assert words in converted(files(), quiet=True)[1]
