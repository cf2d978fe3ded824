"""The renderer for native images, against NumPy, Pillow's floats and torchvision."""

import ctypes.util
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastload import Beton, CenterCrop, FastloadError, Loader, MultiCrop, Supervised, View, Views, convert, ops
from fastload.beton import packing
from fastload.loader.augment import plan
from fastload.loader.augment.planner import Planner
from fastload.loader.native import c_functions
from tests.converters.packing import folder
from tests.loader.fences import fenced
from tests.rasters import EVERY_BAND_OPERATION, scene, tiff

SCENES = [scene(seed, 30 + 41 * seed, 150 - 29 * seed, 5) for seed in range(4)]


def native(samples, out, **options):
    return convert([(each, n) for n, each in enumerate(samples)], out=out, pixels="native", quiet=True, **options)[
        "train"
    ]


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    return native(SCENES, tmp_path_factory.mktemp("bands"))


def first_batch(path, recipe, **options):
    return next(iter(Loader(path, recipe=recipe, batch_size=4, order="sequential", drop_last=False, **options)))


@pytest.mark.parametrize("format", [None, "raw"])
@pytest.mark.parametrize("element", packing.ELEMENTS)
def test_every_value_arrives_normalised_by_the_stored_statistics(tmp_path, element, format):
    values = scene(0, 33, 47, 2, element, 120 if "8" in element else 30_000)
    values -= 50 if element.startswith(("int", "float")) else 0
    images = first_batch(native([values], tmp_path, format=format), CenterCrop(size=(33, 47), resize=33)).images
    expected = (values - values.mean((0, 1), float)) / values.std((0, 1), float)
    assert np.abs(images[0].permute(1, 2, 0).numpy() - expected).max() < 2e-6


def test_missing_values_become_the_mean(tmp_path):
    values = scene(0, 8, 8, 1, "f4")
    values[0, :4, 0] = -9999, np.nan, np.inf, -3.4e38
    path = convert(folder(tmp_path, {"a.tif": tiff(values, no_data=-9999)}), out=tmp_path, pixels="native")["train"]
    image = first_batch(path, CenterCrop(size=8, resize=8)).images.flatten()
    assert image[:4].abs().max() < 1e-6 and image[4:].std(correction=0) == pytest.approx(1)


def by_the_plan(values, crop, pixels):
    low, high = np.array(pixels.ranges).T[..., None, None]
    mean, std = (np.array(each)[:, None, None] for each in (pixels.mean, pixels.std))
    box = [int(crop[edge]) for edge in ("left", "top", "right", "bottom")]
    planes = [
        Image.fromarray(plane.astype("f4")).crop(box) for plane in (values.transpose(2, 0, 1) - low) / (high - low)
    ]
    levels = torch.from_numpy(
        np.stack([plane.resize((crop["width"], crop["height"]), Image.BICUBIC) for plane in planes])
    )
    levels = levels.flip([axis for axis, name in ((1, "flip_y"), (2, "flip_x")) if crop[name]])
    levels = levels.transpose(1, 2) if crop["transpose"] else levels
    for kind, (amount, *others) in crop["steps"].tolist():
        if kind == plan.WARP:
            fills, matrix = ((mean - low) / (high - low)).ravel(), (amount, *others[:5])
            planes = [Image.fromarray(plane.contiguous().numpy()) for plane in levels]
            planes = [
                p.transform(p.size, Image.AFFINE, matrix, Image.BICUBIC, fillcolor=f)
                for p, f in zip(planes, fills, strict=True)
            ]
            levels = torch.from_numpy(np.stack(planes))
        elif kind == plan.BLUR:
            levels = TF.gaussian_blur(levels, 9, float(amount))
        elif kind == plan.SOLARIZE:
            levels = torch.where(levels < amount / 255, levels, 1 - levels)
        elif kind != plan.NOTHING:
            other = {plan.BRIGHTNESS: 0, plan.CONTRAST: levels.mean((1, 2), True), plan.SATURATION: levels.mean(0)}[
                kind
            ]
            levels = other + float(amount) * (levels - other)
    return (levels.numpy() * (high - low) + low - mean) / std


@pytest.mark.parametrize("size", [(21, 37), 64])
def test_crops_follow_their_plan(bands, size):
    chain = [op for op in EVERY_BAND_OPERATION if not isinstance(op, ops.BandJitter | ops.BandDrop | ops.RandomErasing)]
    recipe = Views(View(size=size, count=12, ops=[*chain, ops.Grayscale()]))
    batch, beton = first_batch(bands, recipe), Beton(bands)
    heights, widths = np.array([SCENES[label].shape[:2] for label in batch.labels]).T
    crops = Planner(recipe.views(), recipe.mean, 0).draw(0, np.arange(4), widths, heights)
    for row, view in np.ndindex(crops.shape):
        expected = by_the_plan(beton[row]["image"], crops[row, view], beton.pixels)
        # A pixel on the very edge of a turned crop, or of the solarising threshold, may fall on either side.
        assert (np.abs(batch.images[0][view, row].numpy() - expected) > 2e-4).mean() < 2e-3


def test_band_operations_treat_each_band_by_itself(bands):
    def in_levels(*operations):
        crops = first_batch(bands, Views(View(size=16, count=30, ops=operations))).images[0].flatten(0, 1)
        pixels = Beton(bands).pixels
        mean, std, low = (
            torch.tensor(each)[:, None, None] for each in (pixels.mean, pixels.std, np.array(pixels.ranges)[:, 0])
        )
        return (crops * std + mean - low).flatten(2)

    plain, jittered = in_levels(), in_levels(ops.BandJitter(brightness=0.3, contrast=0.2, probability=1))
    brightness = jittered.mean(2) / plain.mean(2)
    contrast = jittered.std(2) / plain.std(2) / brightness
    for factors, reach in ((brightness, 0.3), (contrast, 0.2)):
        assert 0.95 * reach < (factors - 1).abs().max() < 1.001 * reach and factors.std(1).mean() > reach / 3
    is_dropped = in_levels(ops.BandDrop(probability=1)).abs().amax(2) < 0.01
    assert (is_dropped.sum(1) == 1).all() and is_dropped.any(0).all()


def test_bands_are_chosen_by_name_and_cast(bands):
    everything = first_batch(bands, Supervised(size=16)).images
    chosen = first_batch(bands, Supervised(size=16, bands=[5, "2"]), dtype=torch.bfloat16).images
    assert torch.equal(chosen, everything[:, [4, 1]].bfloat16())
    as_stored = first_batch(bands, CenterCrop(size=(30, 150), resize=30, mean=[0] * 5, std=[1] * 5))
    assert np.allclose(as_stored.images[as_stored.labels == 0][0].permute(1, 2, 0), SCENES[0], atol=0.01)


@pytest.mark.parametrize(
    ("field", "for_bands", "for_rgb"),
    [
        (None, "HorizontalFlip ColorJitter GaussianBlur", "HorizontalFlip ColorJitter Grayscale GaussianBlur Solarize"),
        ("xray", "Rotate ColorJitter GaussianBlur", "Rotate ColorJitter GaussianBlur"),
        (
            "microscopy",
            "HorizontalFlip VerticalFlip QuarterTurns BandJitter BandDrop",
            "HorizontalFlip VerticalFlip QuarterTurns ColorJitter",
        ),
        (
            "pathology",
            "HorizontalFlip VerticalFlip QuarterTurns ColorJitter GaussianBlur",
            "HorizontalFlip VerticalFlip QuarterTurns StainJitter ColorJitter Grayscale GaussianBlur",
        ),
    ],
)
def test_a_field_selects_what_suits_the_pixels(bands, photos, field, for_bands, for_rgb):
    for path, expected in ((bands, for_bands), (photos, for_rgb)):
        recipe = Loader(path, recipe=MultiCrop(augment=field), batch_size=1).recipe
        assert [type(op).__name__ for op in recipe.views()[0].ops[1:]] == expected.split()
    assert Loader(bands, recipe=MultiCrop(augment=field, grey_probability=0.2), batch_size=1).recipe.grey_probability


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": MultiCrop(hue=0.1)}, "5 bands of uint16 .* Set hue to 0"),
        ({"recipe": Supervised(randaugment=(2, 9))}, "RandAugment is only for 8-bit RGB"),
        ({"recipe": Supervised(mean=(0.5, 0.5, 0.5))}, r"mean has 3 values, and the data is 5 bands"),
        ({"recipe": Supervised(bands=["red"])}, "has no band 'red'"),
        ({"dtype": torch.uint8}, "cannot carry"),
    ],
)
def test_what_cannot_suit_the_bands_is_refused(bands, options, message):
    with pytest.raises(FastloadError, match=message):
        Loader(bands, batch_size=1, **options)


@settings(max_examples=25)
@given(*[st.integers(1, 70)] * 4, st.sampled_from([1, 5, 64]))
def test_no_operation_leaves_its_memory(tmp_path_factory, width, height, rows, columns, count):
    values = tiff(
        scene(0, height, width, count), photometric="minisblack", **{"planarconfig": "contig"} if count > 1 else {}
    )
    values = values if count > 1 else tiff(scene(0, height, width)[..., 0], photometric="minisblack")
    path = native([values] * 2, tmp_path_factory.mktemp("fenced"))
    recipe = Views(View(size=(rows, columns), count=4, ops=EVERY_BAND_OPERATION))
    [expected] = first_batch(path, recipe).images
    with pytest.MonkeyPatch.context() as patch:
        for module in ("native.pool", "pipeline.buffers"):
            patch.setattr(f"fastload.loader.{module}.aligned_bytes", fenced)
        assert expected.isfinite().all() and torch.equal(first_batch(path, recipe).images[0], expected)


PORTABLE = """
import sys, torch, fastload
recipe = fastload.MultiCrop(global_size=37, local_size=9, augment="satellite")
torch.save(next(iter(fastload.Loader(sys.argv[1], recipe=recipe, batch_size=4))).images, sys.argv[2])
"""


@pytest.mark.slow
def test_narrower_vectors_give_the_same(bands, tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PORTABLE, bands, tmp_path / "a.pt"], env=environment, check=True)
    ours = next(iter(Loader(bands, recipe=MultiCrop(global_size=37, local_size=9, augment="satellite"), batch_size=4)))
    torch.testing.assert_close(torch.load(tmp_path / "a.pt"), ours.images)


@pytest.mark.parametrize("spoil", [lambda packed: packed[:-1], lambda packed: b"\1\0" + packed[2:]])
def test_a_body_that_is_shorter_or_longer_than_its_head_says_does_not_unpack(spoil):
    with pytest.raises(ValueError, match="does not unpack"):
        packing.unpack(spoil(packing.pack(np.ones((50, 50, 2), "u2"), np.nan)))


@pytest.mark.skipif(not ctypes.util.find_library("zstd"), reason="this machine has no libzstd")
def test_the_systems_zstandard_serves_where_python_hides_its_own(bands, monkeypatch):
    expected = first_batch(bands, Supervised(size=8)).images
    monkeypatch.setattr(c_functions, "_exported", lambda *_: 0)
    assert torch.equal(first_batch(bands, Supervised(size=8)).images, expected)


def test_a_damaged_sample_is_named(bands, tmp_path):
    content = bytearray(bands.read_bytes())
    content[(8 << 20) + 100] ^= 1
    (tmp_path / "a.beton").write_bytes(content)
    with pytest.raises(FastloadError, match=r"Sample 0 .* fails its checksum"):
        first_batch(tmp_path / "a.beton", Supervised(size=8))
