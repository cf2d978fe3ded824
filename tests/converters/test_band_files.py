"""`--bands`: one file for each band."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastload import Beton, convert
from tests.converters.packing import folder, held, zipped
from tests.converters.test_rasters import converted
from tests.rasters import scene, tiff

VALUES = scene(0, 24, 36, 2)


@pytest.mark.parametrize(
    ("path", "pattern", "source", "bands"),
    [
        ("{label}/scene{n}/B{band}.tif", "{band}.tif", "{label}/scene{n}", ("B2", "B10")),
        ("{label}/scene{n}/B{band}.tif", r"B(\d+)", "{label}/scene{n}", ("2", "10")),
        ("{label}/p_{n}/p_{n}_B{band}.TIF", "*_{band}.tif", "{label}/p_{n}", ("B2", "B10")),
        ("{label}/r{n}-ch{band}sk1.tiff", "*-{band}sk*", "{label}/r{n}-sk1.tiff", ("ch2", "ch10")),
        ("{label}/r{n}-ch{band}sk1.tiff", r"ch\d+", "{label}/r{n}-sk1.tiff", ("ch2", "ch10")),
        ("{label}/a_{n}_w{band}.tif", "*_{band}.tif", "{label}/a_{n}.tif", ("w2", "w10")),
        ("w{band}/{label}/{n}.tif", "{band}/*/*.tif", "{label}/{n}.tif", ("w2", "w10")),
    ],
)
def test_layouts(tmp_path, path, pattern, source, bands):
    samples = [{"label": label, "n": n} for label in ("cat", "dog") for n in (1, 2)]
    files = {path.format(band=b, **each): tiff(VALUES[..., at]) for each in samples for at, b in enumerate((2, 10))}
    images, pixels = converted(tmp_path, files, bands=pattern)
    assert held(tmp_path / "out") == {source.format(**each): each["label"] for each in samples}
    assert Beton(tmp_path / "out/train.beton").classes == ["cat", "dog"]
    assert pixels.bands == bands and all(np.array_equal(image, VALUES) for image in images.values())


def test_coarser_bands_are_resampled_and_incomplete_samples_listed(tmp_path):
    fine, coarse = VALUES[..., 0], scene(1, 4, 6)[..., 0]
    files = {f"{n}/{band}.tif": tiff(values) for n in "abcde" for band, values in (("B8", fine), ("B9", coarse))}
    files |= {"d/B9.tif": tiff(coarse.T), "a/cloud.tif": tiff(fine)}
    del files["e/B9.tif"]
    images, _ = converted(tmp_path, files, bands="{band}.tif")
    expected = F.interpolate(torch.from_numpy(coarse.astype(float))[None, None], (24, 36), mode="bilinear")[0, 0]
    assert sorted(images) == ["a", "b", "c"] and np.array_equal(images["a"][..., 0], fine)
    assert np.abs(images["a"][..., 1] - expected.numpy()).max() <= 0.51
    assert (tmp_path / "out/skipped.txt").read_text().splitlines() == [
        "d: its band B9 is 4×6 and B8 is 36×24, so they do not show the same area",
        "e: it lacks 1 band: B9",
    ]


def test_missing_values_do_not_bleed_into_resampled_ones(tmp_path):
    coarse = np.array([[-9999, 5], [5, 5]], "i2")
    files = {"B1.tif": tiff(np.ones((8, 8), "i2")), "B2.tif": tiff(coarse, no_data=-9999)}
    [image] = converted(tmp_path, files, bands="{band}.tif")[0].values()
    assert np.unique(image[..., 1]).tolist() == [-9999, 5] and image[0, 0, 1] == -9999


def test_from_an_archive_in_parts_with_a_table_and_chosen_bands(tmp_path):
    files = {f"x/{n}_{name}.tif": tiff(scene(n + at)) for n in range(6) for at, name in enumerate(("red", "nir", "qa"))}
    table = "".join(f"{n},{'ab'[n % 2]}\n" for n in range(6))
    source = folder(tmp_path, {"all.zip": zipped(files), "labels.csv": f"id,label\n{table}".encode()})
    for part in ("1/2", "2/2"):
        options = {"bands": "*_{band}.tif", "band_names": "red,nir", "labels": source / "labels.csv"}
        convert(source / "all.zip", out=tmp_path / "out", part=part, **options)
    assert held(tmp_path / "out") == {f"x/{n}.tif": "ab"[n % 2] for n in range(6)}
