"""`--tile`, against OpenSlide and against slices of what was drawn."""

import re
import sys
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from fastload import FastloadError, convert
from tests.conftest import require
from tests.converters.packing import folder, held
from tests.converters.test_rasters import claiming, converted
from tests.rasters import scene, slide, tiff

SCENE = scene(0, 100, 140, 3)
PLANES = SCENE.transpose(2, 0, 1)


def by_corner(images):
    return {tuple(map(int, re.fullmatch(r".*#x=(\d+),y=(\d+)", name).groups())): tile for name, tile in images.items()}


@pytest.mark.parametrize(("options", "level"), [({"tile": 128}, 0), ({"tile": 32, "mpp": 2}, 1)])
def test_a_slides_tissue_equals_openslides(tmp_path, options, level):
    tiles = by_corner(converted(tmp_path, {"a.svs": slide(0)}, pixels="native", **options)[0])
    assert sorted(tiles) == [(x, y) for x in (0, 128, 256) for y in (0, 128)]
    with require("openslide").OpenSlide(tmp_path / "in/a.svs") as theirs:
        for corner, tile in tiles.items():
            assert np.array_equal(tile, theirs.read_region(corner, level, tile.shape[:2]).convert("RGB"))


def test_a_lone_slide_between_its_levels_with_its_background(tmp_path):
    path = folder(tmp_path, {"a.svs": slide(0)}) / "a.svs"
    convert(path, out=tmp_path / "out", tile=64, mpp=1, min_foreground=0)
    assert len(held(tmp_path / "out")) == 24
    tile = converted(tmp_path, {}, tile=64, mpp=1, overwrite=True)[0]["a.svs#x=128,y=0"]
    expected = tifffile.imread(path)[:128, 128:256].reshape(64, 2, 64, 2, 3).mean((1, 3))
    assert np.abs(tile - expected).mean() < 1


@pytest.mark.parametrize(
    "content",
    [
        tiff(SCENE),
        tiff(PLANES, photometric="minisblack", planarconfig="separate", byteorder=">"),
        tiff(PLANES, photometric="minisblack", planarconfig="separate", compression="lzw", rowsperstrip=7),
        tiff(SCENE, photometric="minisblack", planarconfig="contig", compression="deflate", tile=(48, 16)),
        tiff(PLANES, imagej=True, compression="deflate", rowsperstrip=100),
        tiff(PLANES, imagej=True, truncate=True),
    ],
    ids=["one strip", "planes", "strips", "tiles", "pages", "one directory"],
)
def test_a_scenes_tiles_are_its_slices(tmp_path, content):
    tiles = by_corner(converted(tmp_path, {"a.tif": content}, tile=32)[0])
    assert len(tiles) == 12
    assert all(np.array_equal(tile, SCENE[y : y + 32, x : x + 32]) for (x, y), tile in tiles.items())


def test_joined_bands_are_tiled_at_a_coarser_resolution_without_their_empty_part(tmp_path):
    fine, coarse = SCENE[..., 0].copy(), SCENE[::2, ::2, 1].copy()
    fine[:, 64:], coarse[:, 32:] = 0, 0
    files = {"s/B2.tif": tiff(fine), "s/B5.tif": tiff(coarse)}
    tiles = by_corner(converted(tmp_path, files, bands="{band}.tif", tile=16, downsample=2)[0])
    assert sorted(tiles) == [(x, y) for x in (0, 32) for y in (0, 32, 64)]
    expected = np.asarray(Image.fromarray(fine.astype("f4")).resize((70, 50), Image.BILINEAR))
    for (x, y), tile in tiles.items():
        assert np.abs(tile[..., 0] - expected[y // 2 :, x // 2 :][:16, :16]).max() <= 0.51


def test_a_large_scene_is_never_held_whole(tmp_path):
    values = np.zeros((16_000, 1024, 2), "u2")
    values[:128] = scene(0, 128, 1024, 2)
    folder(tmp_path, {"a.tif": tiff(values, photometric="minisblack", planarconfig="contig", compression="zstd")})
    tracemalloc.start()
    try:
        convert(tmp_path / "in", out=tmp_path / "out", tile=128)
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
    finally:
        tracemalloc.stop()
    assert len(held(tmp_path / "out")) == 8


def test_no_slide_is_on_both_sides_also_in_parts_and_after_appending(tmp_path):
    source = folder(tmp_path, {f"{label}/{n}.svs": slide(n, 256, 256) for label in ("ill", "well") for n in range(4)})
    options = {"out": tmp_path / "out", "tile": 64, "val_fraction": 0.3}
    for part in ("1/2", "2/2"):
        convert(source, part=part, **options)
    folder(tmp_path, {"ill/new.svs": slide(9, 256, 256)})
    convert(source, append=True, min_foreground=0, **options)
    train, val = (held(tmp_path / "out", split) for split in ("train", "val"))
    assert len(train) + len(val) == 9 * 16 and all(name.startswith(label) for name, label in train.items())
    assert val and not {name.split("#")[0] for name in train} & {name.split("#")[0] for name in val}


def test_files_that_give_no_tile_are_listed(tmp_path):
    files = {"a.svs": slide(0), "cut.svs": slide(0)[:200], "empty.tif": tiff(0 * SCENE), "small.tif": tiff(SCENE[:9])}
    converted(tmp_path, files | {"vast.tif": claiming(ImageWidth=2_000_000)}, tile=64)
    reasons = dict(line.split(": ", 1) for line in (tmp_path / "out/skipped.txt").read_text().splitlines())
    expected = {"cut.svs": "cannot read", "empty.tif": "background", "small.tif": "smaller than", "vast.tif": "limit"}
    assert reasons.keys() == expected.keys() and all(words in reasons[name] for name, words in expected.items())


def test_slides_name_their_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(FastloadError, match=r'pip install "\.\[slides\]"'):
        converted(tmp_path, {"a.svs": slide(0)}, tile=64)
