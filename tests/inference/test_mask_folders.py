"""`predict` with a segmenter. Pillow and rasterio read what it writes."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fastload
from fastload import FastloadError
from fastload.beton.pixels import PixelFormat
from fastload.evaluation import windows
from fastload.inference import mask_files
from fastload.inference.mask_folders import stems_for
from fastload.models.convnet import ConvNetSettings
from fastload.models.heads import PixelHead
from fastload.weights import reader
from fastload.weights.weights import Weights
from tests.conftest import require

COLOURS = ((9, 9, 9), (0, 128, 0), (0, 0, 255))


@pytest.fixture
def use_model(monkeypatch):
    """The model that any name then stands for gives each pixel the number of its highest band, of the first three."""

    def use(classes=("road", "tree", "水"), **fields):
        architecture, bands = ConvNetSettings(widths=(2,), outputs=2), 3
        head = PixelHead(classes=classes, width=2, bands=bands, decoder_widths=(3,), window=(16, 16))
        head = head.model_copy(update={"colours": COLOURS if len(classes) == 3 else ()})
        layers = head.build().requires_grad_(False)
        for layer in (layers.stem, layers.from_tokens):
            layer.weight.zero_()
        layers.stem.weight[:, :, 1, 1] = layers.pixel_logits.weight[-3:, :, 0, 0] = torch.eye(3)
        torch.manual_seed(0)
        weights = Weights(architecture, architecture.build(bands).state_dict(), 16, mean=(0,) * 3, std=(1,) * 3)
        weights = replace(weights, head=head, head_tensors=layers.state_dict(prefix="head."), **fields)
        monkeypatch.setattr(reader, "read_named", lambda *_, **__: weights)

    use()
    return use


def truth(height=21, width=40, seed=0):
    return np.random.default_rng(seed).integers(0, 3, (height, width))


def picture_of(mask):
    return (np.eye(3)[mask] * 200 + 9).astype(np.uint8)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos/deep").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b.bmp", "deep/c.tif"]):
        Image.fromarray(picture_of(truth(seed=seed))).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def test_an_interrupted_command_goes_on_to_a_folder_of_palette_pngs(use_model, photos, tmp_path, monkeypatch, capfd):
    (photos / "broken.png").write_bytes(b"\x89PNG and no more")
    out, mask_of, calls = tmp_path / "masks", windows.mask_of, []

    def interrupted_once(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return mask_of(*arguments)

    monkeypatch.setattr(windows, "mask_of", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        fastload.predict("model", photos, out=out)
    assert not out.exists()
    assert fastload.predict("model", photos, out=out) == out and len(calls) == 4
    assert "broken.png" in capfd.readouterr().err and sorted(tmp_path.iterdir()) == [out, photos]
    for seed, name in enumerate(["a.png", "b.png", "deep/c.png"]):
        with Image.open(out / name) as mask:
            assert mask.mode == "P" and np.array_equal(mask, truth(seed=seed))
            assert np.array_equal(mask.convert("RGB"), np.array(COLOURS)[truth(seed=seed)])
    rows = list(csv.reader((out / "class_dict.csv").read_text("utf-8-sig").splitlines()))
    assert rows[0][:2] == ["value", "class"] and rows[3] == ["2", "水", "0", "0", "255"]
    assert len(list(out.rglob("*"))) == 5
    (photos / "broken.png").unlink()
    again = fastload.Beton(fastload.convert(photos, masks=out, out=tmp_path / "betons", quiet=True)["train"])
    assert (again.mask_format.classes, again.mask_format.colours) == (("road", "tree", "水"), COLOURS)


def test_unfinished_masks_of_another_model_are_not_kept(use_model, photos, tmp_path, monkeypatch):
    write_png = mask_files.write_png

    def only_once(*arguments):
        monkeypatch.setattr(mask_files, "write_png", lambda *_: 1 / 0)
        write_png(*arguments)

    monkeypatch.setattr(mask_files, "write_png", only_once)
    with pytest.raises(ZeroDivisionError):
        fastload.predict("model", photos, out=tmp_path / "masks")
    monkeypatch.setattr(mask_files, "write_png", write_png)
    use_model(classes=tuple(map(str, range(300))))
    with Image.open(fastload.predict("model", photos, out=tmp_path / "masks") / "a.png") as mask:
        assert np.array_equal(mask, truth() + 297)


@pytest.mark.parametrize("placing", ["upright", "slanted", "big-endian", "points", "turned"])
def test_a_geotiffs_mask_lies_where_its_image_does(use_model, tmp_path, placing):
    require("rasterio")
    import rasterio
    from rasterio.control import GroundControlPoint

    values = picture_of(truth()).transpose(2, 0, 1).astype(np.uint16)
    values[:, 3, 5:9] = 7
    # A coordinate system of its own is spelt out in all three of the tags that hold keys.
    place = {"crs": "+proj=laea +lat_0=51.5 +lon_0=9.25 +ellps=GRS80 +units=m"}
    if placing == "points":
        place["gcps"] = [GroundControlPoint(row, column, 9 * column, -7 * row) for row in (0, 21) for column in (0, 40)]
    else:
        place["transform"] = rasterio.Affine(10, 2 * (placing == "slanted"), 4e5, 0, -10, 5e6)
    shape = {"width": 40, "height": 21, "count": 3, "dtype": "uint16", "nodata": 7}
    order = "big" if placing == "big-endian" else "little"
    with rasterio.open(path := tmp_path / "scene.tiff", "w", "GTiff", endianness=order, **shape, **place) as file:
        file.write(values)
    if placing == "turned":
        with tifffile.TiffFile(path) as file:
            tags = [file.pages[0].tags[code].astuple() for code in (33550, 33922, 34735, 34736, 34737, 42113)]
        tags.append((274, "H", 1, 6))
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="separate", extratags=tags, metadata=None)
    statistics = {"ranges": ((0, 255),) * 3, "mean": (75,) * 3, "std": (94,) * 3}
    use_model(pixels=PixelFormat.of(bands=("1", "2", "3"), element="uint16", **statistics))
    out = fastload.predict("model", path, out=tmp_path / "masks")
    with rasterio.open(path) as image, rasterio.open(out / "scene.tif") as mask:
        assert (mask.crs, mask.transform, mask.gcps[1]) == (image.crs, image.transform, image.gcps[1])
        assert [vars(point) for point in mask.gcps[0]] == [vars(point) for point in image.gcps[0]]
        assert np.array_equal(mask.read_masks(1), image.read_masks(1)) and mask.colormap(1)[1][:3] == COLOURS[1]
        assert (mask.read(1, masked=True) == truth()).all()


def test_masks_stay_in_their_folder_and_never_share_a_name():
    sources = [
        "x/a.jpg",
        "x/A.png",
        "x/a.jpg.png",
        "../../up.jpg",
        "/root.jpg",
        "map.tif#x=0,y=8",
        "#3",
        "b.png",
        "b.png",
    ]
    expected = ["x/a.jpg#0", "x/A.png", "x/a.jpg#2", "up", "root", "map.tif#x=0,y=8", "#3", "b.png#7", "b.png#8"]
    assert stems_for(sources) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top": 2}, "out `top`"),
        ({"threshold": 0}, "out `threshold`"),
        ({"size": 32}, "out `size`"),
        ({"out": "a.csv"}, "folder"),
    ],
)
def test_what_is_for_classifiers_is_refused(use_model, photos, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FastloadError, match=message):
        fastload.predict("model", photos, **options)
