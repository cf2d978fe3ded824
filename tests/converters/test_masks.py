"""`--masks`: each form in which users have them gives the right class numbers, or a question with its answer."""

import io
import json
import tarfile

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks

import fastload
from fastload.beton.mask_format import MaskFormat, default_colour
from fastload.cli.results import _inspect_lines
from fastload.converters.masks import coco
from fastload.data.finding import open_data
from fastload.errors import FastloadError
from fastload.storage.cache import Cache
from tests import rasters
from tests.conftest import DATA, require
from tests.converters.packing import folder, zipped
from tests.converters.stored import names_in, samples_in
from tests.pictures import encoded

# Each block has two pixels by two. No turn or flip maps the whole onto itself.
CLASSES = np.kron([[0, 1, 1, 2], [0, 0, 2, 2], [1, 0, 0, 0]], np.ones((2, 2))).astype(np.uint8)
WITH_VOID = np.where(np.arange(8) < 2, 255, CLASSES).astype(np.uint8)
BINARY = (CLASSES > 0).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [200, 30, 30], [128, 128, 128]], np.uint8)
VOCS_PALETTE = np.array([default_colour(n) for n in range(256)], np.uint8)
NUMBERED = ("0", "1", "2")


def png(values, palette=None, format="PNG", **options):
    image = Image.fromarray(np.asarray(values))
    if palette is not None:
        image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return encoded(image, format, **options)


def tif(values, no_data=None, origin=None, **options):
    tags = [(42113, "s", 0, str(no_data))] if no_data is not None else []
    tags += [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, *origin, 0))] if origin else []
    tifffile.imwrite(file := io.BytesIO(), values, extratags=tags, **options)
    return file.getvalue()


PHOTO = png(COLOURS[CLASSES], format="JPEG")


def pairs(*masks, suffix=".png", start=0):
    return {
        name: content
        for n, mask in enumerate(masks, start)
        for name, content in ((f"images/{n}.jpg", PHOTO), (f"masks/{n}{suffix}", mask))
    }


@pytest.fixture
def convert(tmp_path):
    def convert(files, masks="masks", out="out", **options):
        source = folder(tmp_path, files)
        fastload.convert(source, out=tmp_path / out, masks=masks and source / masks, workers=1, **options)
        return tmp_path / out

    return convert


def data_in(*outs):
    return open_data(list(outs), Cache(limit_gb=0))


def masks_in(out, split="train"):
    return [sample["mask"].tolist() for _, sample in samples_in(out, split)]


LABELMAP = b"# label:color_rgb:parts:actions\nbackground:0,0,0::\nroof:200,30,30::\nroad:128,128,128::\n"
NAMED = ("background", "roof", "road")
SHUFFLED = png(np.array([2, 0, 1], np.uint8)[CLASSES], COLOURS[[1, 2, 0]])
CITY = "aachen/aachen_000000_000019"
FORMS = {
    "indices": (pairs(png(WITH_VOID)), {}, NUMBERED, WITH_VOID),
    "palette": (pairs(png(CLASSES, COLOURS[::-1])), {}, NUMBERED, CLASSES),
    "indices in three channels": (pairs(png(np.dstack([CLASSES] * 3))), {}, NUMBERED, CLASSES),
    "binary": (pairs(png(255 * BINARY), png(BINARY > 0)), {}, ("background", "object"), BINARY),
    "VOC's void beside only background": (
        pairs(png(255 * BINARY, VOCS_PALETTE)), {"mask_classes": "a,b"}, ("a", "b"), 255 * BINARY,
    ),
    "JPEG": (
        pairs(png(255 * BINARY, format="JPEG"), suffix=".jpg"), {"mask_threshold": 128},
        ("background", "object"), BINARY,
    ),
    "greys": (pairs(png(100 * CLASSES)), {}, ("0", "100", "200"), CLASSES),
    "white as a class": (
        pairs(png(np.array([0, 128, 255], np.uint8)[CLASSES])), {"mask_ignored": "none"}, ("0", "128", "255"), CLASSES,
    ),
    "16 bits": (pairs(png(1000 * CLASSES.astype(np.uint16))), {}, ("0", "1000", "2000"), CLASSES),
    "colours": (pairs(png(COLOURS[[0, 2, 1]][CLASSES])), {}, ("#000000", "#808080", "#c81e1e"), CLASSES),
    "CVAT, partly shrunk to palettes": (
        pairs(png(COLOURS[CLASSES]), SHUFFLED) | {"labelmap.txt": LABELMAP}, {}, NAMED, CLASSES,
    ),
    "a table of both indices and colours": (
        pairs(png(COLOURS[[1, 0, 2]][CLASSES]))
        | {"t.csv": b"id;name;r;g;b\n1;roof;0;0;0\n0;background;200;30;30\n2;road;128;128;128\n"},
        {"mask_classes": "t.csv"}, NAMED, CLASSES,
    ),
    "merged and ignored by name": (
        pairs(png(np.where(WITH_VOID == 255, 7, CLASSES).astype(np.uint8))),
        {"mask_classes": {0: "a", 1: "b", 2: "b", 7: "edge"}, "mask_ignored": "edge"},
        ("a", "b"), np.where(WITH_VOID == 255, 255, BINARY),
    ),
    "Roboflow": (
        {
            "train/mask_on_jpg.rf.1a.jpg": PHOTO,
            "train/mask_on_jpg.rf.1a_mask.png": png(CLASSES),
            "train/_classes.csv": b"Pixel Value, Class\n0, background\n1, roof\n2, road",
        },
        {"masks": "."}, NAMED, CLASSES,
    ),
    "ADE20K": (
        {"images/training/ADE_train_00000001.jpg": PHOTO, "annotations/training/ADE_train_00000001.png": png(CLASSES)},
        {"masks": "annotations"}, tuple(map(str, range(1, 151))), CLASSES - 1,
    ),
    "ADE20K's names": (
        {"images/ADE_val_00000001.jpg": PHOTO, "masks/ADE_val_00000001.png": png(CLASSES)}
        | {"objectInfo150.txt": b"Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t9\t3\twall\n2\t0.1\t6\t2\thouse, home\n"},
        {}, ("wall", "house, home"), CLASSES - 1,
    ),
    "0 ignored": (pairs(png(CLASSES)), {"mask_ignored": 0}, ("1", "2"), CLASSES - 1),
    "no data": (
        pairs(tif(np.where(WITH_VOID == 255, -9999.0, CLASSES).astype(np.float32), -9999), suffix=".tif"),
        {}, NUMBERED, WITH_VOID,
    ),
    "a TIFF's palette": (pairs(png(CLASSES, COLOURS[::-1], "TIFF"), suffix=".tif"), {}, NUMBERED, CLASSES),
    "endings of their own": (
        {f"images/{n}_training.jpg": PHOTO for n in (1, 2)} | {f"m/{n}_L.png": png(CLASSES) for n in (1, 2)},
        {"masks": "m"}, NUMBERED, CLASSES,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("files", "options", "classes", "expected"), FORMS.values(), ids=FORMS)
def test_each_form_gives_class_numbers(convert, files, options, classes, expected):
    out = convert(files, **options)
    data = data_in(out)
    assert (data.mask_format.classes, data.mask_format.ignored) == (classes, 255)
    assert masks_in(out) == [expected.tolist()] * sum(name.endswith("jpg") and "masks/" not in name for name in files)
    assert data.mask_pixels.tolist() == [len(data) * (expected == n).sum() for n in (*range(len(classes)), 255)]


BLURRED = np.asarray(Image.open(io.BytesIO(png(255 * BINARY, format="JPEG"))))
QUESTIONS = {
    "0 and 1 in one, 0 and 255 in another": (pairs(png(BINARY), png(255 * BINARY)), {}, r"255 \(in masks/1.png\)"),
    "white among greys": (pairs(png(np.array([0, 128, 255], np.uint8)[CLASSES])), {}, "--mask-ignored none"),
    "names of 0 and 1 for 0 and 255": (pairs(png(255 * BINARY)), {"mask_classes": "a,b"}, "255=object"),
    "JPEG": (pairs(png(255 * BINARY, format="JPEG"), suffix=".jpg"), {}, "masks/0.jpg is a JPEG.*--mask-threshold"),
    "JPEG saved as PNG": (pairs(png(BLURRED)), {}, "blurred.*--mask-threshold"),
    "smoothed colours": (pairs(png(np.dstack([BLURRED, 0 * BLURRED, 0 * BLURRED]))), {}, "blurred"),
    "palettes of their own": (pairs(png(CLASSES, COLOURS), SHUFFLED), {}, "masks/0.png and another in masks/1.png"),
    "an unknown colour": (
        pairs(png(COLOURS[CLASSES]), png(COLOURS[CLASSES] // 2)) | {"labelmap.txt": LABELMAP},
        {}, r"labelmap.txt does not name: #404040 \(in masks/1.png\), #640f0f",
    ),
    "no name for the background": (pairs(png(CLASSES)), {"mask_classes": "road,roof"}, "0 is now 'road'. If 0 is the"),
    "0 as no data": (pairs(tif(CLASSES, 0), suffix=".tif"), {}, "no data, but it may be the background"),
    "only alpha": (pairs(png(np.dstack([0 * BLURRED] * 3 + [BLURRED]))), {}, "masks/0.png: it is partly transparent"),
    "one class": (pairs(png(0 * CLASSES)), {}, "1 class"),
    "two masks of an image": (pairs(png(CLASSES)) | {"masks/b/0.png": png(BINARY)}, {}, "Both masks/0.png and"),
    "two images of a mask": (pairs(png(CLASSES)) | {"images/b/0.jpg": PHOTO}, {}, "of both images/0.jpg and"),
    "other names": ({"images/a.jpg": PHOTO, "masks/b.png": png(CLASSES)}, {}, "No mask in .* is named after"),
    "a misspelt class": (pairs(png(CLASSES)), {"mask_classes": NAMED, "mask_ignored": "rood"}, "rood is no value"),
    "values without headings": (
        pairs(png(CLASSES)) | {"t.txt": b"1 roof\n2 road\n0 sky\n"}, {"mask_classes": "t.txt"}, "line 1 is '1 roof'",
    ),
    "names under a heading": (
        pairs(png(CLASSES)) | {"t.csv": b"Class\na\nb\nc\n"}, {"mask_classes": "t.csv"}, "only the heading 'Class'",
    ),
    "a part without classes": (pairs(png(CLASSES)), {"part": "1/2"}, "--mask-classes"),
    "no masks": (pairs(png(CLASSES)), {"masks": None, "mask_ignored": 0}, "--mask-ignored goes with --masks"),
    "a missing mask": (pairs(png(CLASSES)) | {"images/7.jpg": PHOTO}, {"on_error": "fail"}, "7.jpg: it has no mask"),
}  # fmt: skip


@pytest.mark.parametrize(("files", "options", "question"), QUESTIONS.values(), ids=QUESTIONS)
def test_a_doubt_stops_the_conversion(convert, tmp_path, files, options, question):
    with pytest.raises(FastloadError, match=question):
        convert(files, **options)
    assert not list(tmp_path.glob("out/*.beton"))


def test_cityscapes_has_the_train_ids_of_torchvision(convert):
    from torchvision.datasets import Cityscapes

    ids = np.resize(np.arange(34, dtype=np.uint8), CLASSES.shape)
    files = {}
    for split, city in (("train", CITY), ("val", CITY.replace("aachen", "lindau"))):
        files[f"leftImg8bit/{split}/{city}_leftImg8bit.png"] = PHOTO
        files |= {f"gtFine/{split}/{city}_gtFine_{kind}.png": png(ids) for kind in ("labelIds", "color", "instanceIds")}
        files[f"gtFine/{split}/{city}_gtFine_polygons.json"] = b"{}"
    out = convert(files, "gtFine")
    assert masks_in(out, "val") == [np.array([each.train_id for each in Cityscapes.classes])[ids].tolist()]
    assert data_in(out).mask_format.classes == tuple(
        each.name for each in Cityscapes.classes if not each.ignore_in_eval
    )


def test_voc_is_read_from_an_archive_with_the_splits_for_segmenting(tmp_path):
    names = [f"2007_00000{n}" for n in range(4)]
    files = {f"JPEGImages/{name}.jpg": PHOTO for name in names}
    for kind in ("Class", "Object"):
        files |= {f"Segmentation{kind}/{name}.png": png(WITH_VOID, VOCS_PALETTE) for name in names[:3]}
    lists = {"Segmentation/train": names[:2], "Segmentation/val": names[2:3], "Main/val": names[:1]}
    files |= {f"ImageSets/{name}.txt": "\n".join(own).encode() for name, own in lists.items()}
    (tmp_path / "voc.zip").write_bytes(zipped({f"VOC2012/{name}": content for name, content in files.items()}))
    fastload.convert(tmp_path / "voc.zip", out=(out := tmp_path / "out"), masks="SegmentationClass")
    assert (masks_in(out), masks_in(out, "val")) == ([WITH_VOID.tolist()] * 2, [WITH_VOID.tolist()])
    mask_format = data_in(out).mask_format
    assert (mask_format.classes[15], mask_format.colours[15]) == ("person", (192, 128, 128))


def test_what_is_left_out_is_named_by_file(convert, capsys):
    files = pairs(png(CLASSES), png(CLASSES), png(CLASSES), png(CLASSES[:4]))
    files |= {"images/7.jpg": PHOTO, "masks/8.png": png(CLASSES)}
    files |= {"images/far.tif": tif(CLASSES, origin=(500, 0)), "masks/far.tif": tif(CLASSES, origin=(520, 0))}
    files |= {"images/near.tif": tif(CLASSES, origin=(500, 0)), "masks/near.tif": tif(CLASSES, origin=(500, 0))}
    out = convert(files)
    assert len(masks_in(out)) == 4
    assert (out / "skipped.txt").read_text().splitlines() == [
        "images/3.jpg: its mask masks/3.png: it is 8×4, and the image 8×6",
        "images/far.tif: its mask masks/far.tif: its georeference is not the image's; warp it to that grid",
        "images/7.jpg: it has no mask",
        "masks/8.png: it is a mask without an image",
    ]
    said = " ".join("".join(capsys.readouterr()).split())
    shares = "0 50%, 2 25%, 1 25%"
    assert all(text in said for text in ("images/7.jpg", "masks/8.png", "masks/3.png", "with 3 classes", shares))
    assert f"masks        3 classes: {shares}" in _inspect_lines(fastload.inspect(out), {})


def test_recurring_names_pair_within_their_folders(convert):
    files = {f"{split}/images/{n}.jpg": PHOTO for split in ("train", "valid") for n in (1, 2)}
    files |= {"train/masks/1.png": png(CLASSES), "train/masks/2.png": png(BINARY), "valid/masks/2.png": png(2 * BINARY)}
    out = convert(files, ".")
    assert masks_in(out) == [CLASSES.tolist(), BINARY.tolist()]
    assert (names_in(out)["val"], masks_in(out, "val")) == (["valid/images/2.jpg"], [(2 * BINARY).tolist()])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_is_turned_with_its_image_or_the_user_is_asked(convert, orientation):
    (exif := Image.Exif())[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(png(CLASSES, exif=exif)))))
    forms = {"stored": png(CLASSES), "upright": png(upright), None: png(CLASSES, exif=exif)}
    for given, mask in forms.items():
        files = {"images/0.png": png(COLOURS[CLASSES], exif=exif), "masks/0.png": mask}
        if given and orientation < 5:
            with pytest.raises(FastloadError, match=r"images/0.png is turned .* --mask-orientation upright"):
                convert(files, overwrite=True)
        [(_, sample)] = samples_in(convert(files, overwrite=True, mask_orientation=given if orientation < 5 else None))
        assert (sample["mask"].tolist(), sample["image"].tolist()) == (upright.tolist(), COLOURS[upright].tolist())


def test_a_shrunk_mask_is_pillows_nearest(convert):
    noise = np.random.default_rng(0).integers(0, 3, (37, 53), np.uint8)
    [(_, sample)] = samples_in(convert({"images/0.png": png(COLOURS[noise]), "masks/0.png": png(noise)}, max_side=21))
    nearest = Image.fromarray(noise).resize(sample["image"].shape[1::-1], Image.Resampling.NEAREST)
    assert sample["mask"].tolist() == np.asarray(nearest).tolist()


@pytest.mark.parametrize("downsample", [1, 3])
def test_tiles_of_native_bands_have_the_masks_under_them(convert, downsample):
    classes = np.kron(np.random.default_rng(0).integers(0, 5, (7, 9)), np.ones((9, 9))).astype(np.uint8)
    bands = np.dstack([1000 * (classes.astype(np.uint16) + 1)] * 5)
    files = {
        "images/a.tif": tif(bands, photometric="minisblack", planarconfig="contig"),
        "masks/a.tif": tif(classes, rowsperstrip=5),
    }
    samples = samples_in(convert(files, tile=8, downsample=downsample))
    assert len(samples) == {1: 70, 3: 6}[downsample]
    for name, sample in samples:
        x, y = (int(number) // downsample for number in name.partition("#x=")[2].split(",y="))
        assert (
            sample["mask"].tolist()
            == classes[downsample // 2 :: downsample, downsample // 2 :: downsample][y : y + 8, x : x + 8].tolist()
        )
        assert np.abs(sample["image"][..., 0] / 1000 - 1 - sample["mask"]).mean() < 0.5


def test_a_slides_tiles_have_the_masks_under_them(tmp_path):
    require("openslide")
    classes = np.kron(np.random.default_rng(0).integers(0, 5, (16, 24)), np.ones((32, 32))).astype(np.uint8)
    (tmp_path / "a.svs").write_bytes(rasters.slide(0))
    (tmp_path / "truth.tif").write_bytes(tif(classes, tile=(64, 64)))
    options = {"tile": 64, "downsample": 4, "min_foreground": 0}
    fastload.convert(tmp_path / "a.svs", out=tmp_path / "out", masks=tmp_path / "truth.tif", **options)
    tiles = dict(samples_in(tmp_path / "out"))
    assert tiles["a.svs#x=512,y=256"]["mask"].tolist() == classes[256::4, 512::4].tolist()


def test_appending_keeps_the_numbers_and_adds_classes(convert, tmp_path):
    first = pairs(*[png(COLOURS[BINARY])] * 8) | {"labelmap.txt": b"background:0,0,0::\nroof:200,30,30::"}
    before = data_in(out := convert(first, val_fraction=0.4))
    more = pairs(png(COLOURS[CLASSES]), start=8) | {"labelmap.txt": b"road:128,128,128::\n" + first["labelmap.txt"]}
    convert(more, None, append=True)
    data, held = data_in(out), dict(samples_in(out) + samples_in(out, "val"))
    assert (data.mask_format.classes, data.mask_format.colours) == (NAMED, tuple(map(tuple, COLOURS.tolist())))
    assert len(held) == 9
    assert (held["images/0.jpg"]["mask"] == BINARY).all()
    assert (held["images/8.jpg"]["mask"] == CLASSES).all()
    assert open_data(out, Cache(limit_gb=0), "val").mask_format == data.mask_format
    grown = next(d for d in (data, open_data(out, Cache(limit_gb=0), "val")) if len(d.parts) > 1)
    assert grown.as_it_was(grown.sources[0].fingerprints[:1]).mask_format == before.mask_format
    elsewhere = folder(tmp_path / "new", pairs(png(CLASSES), start=9))
    with pytest.raises(FastloadError, match="nothing says which of them"):
        fastload.convert(elsewhere, out=out, append=True)


def test_appended_colours_keep_their_classes_however_they_are_saved(convert, tmp_path):
    colours = np.array([[0, 0, 0], [255, 255, 255], [200, 30, 30]], np.uint8)
    out = convert(pairs(png(colours[CLASSES])))
    for n, mask in enumerate([png(255 * BINARY), png(BINARY, colours[[0, 2]])], 1):
        fastload.convert(folder(tmp_path / str(n), pairs(mask, start=n)), out=out, append=True)
    assert masks_in(out) == [CLASSES.tolist(), BINARY.tolist(), (2 * BINARY).tolist()]
    numbered = convert(pairs(png(CLASSES)), out="numbered")
    with pytest.raises(FastloadError, match="nothing says which of them"):
        fastload.convert(
            tmp_path / "2/in", out=numbered, append=True, masks=folder(tmp_path / "3", {"2.png": png(colours[CLASSES])})
        )


def test_only_folders_from_the_masks_own_down_tell_whose_they_are(tmp_path):
    places = {"train/test_a": CLASSES, "train/test_b": BINARY, "val/test_a": 2 * BINARY}
    source = folder(tmp_path, {f"{place}/1.jpg": PHOTO for place in places})
    masks = folder(tmp_path / "val", {f"{place}/1.png": png(mask) for place, mask in places.items()})
    fastload.convert(source, out=(out := tmp_path / "out"), masks=masks, folders="split/any")
    assert masks_in(out) + masks_in(out, "val") == [mask.tolist() for mask in places.values()]


def test_stored_masks_of_catalog_5_and_lists_of_parts_version_3_open(tmp_path):
    """A second part has added the class "road"."""
    with tarfile.open(DATA / "stored/masks-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    data = data_in(tmp_path / "masks")
    assert data.mask_format == MaskFormat(classes=NAMED, colours=COLOURS.tolist(), ignored=255)
    assert (masks_in(tmp_path / "masks"), data.mask_pixels.tolist()) == (
        [BINARY.tolist(), WITH_VOID.tolist()],
        [40, 32, 12, 12],
    )
    assert fastload.Beton(tmp_path / "masks/train.beton").mask_format.classes == NAMED[:2]


def test_parts_hold_what_one_conversion_does(convert):
    files = pairs(*(png(np.roll(CLASSES, n, 1)) for n in range(6)))
    whole = convert(files, out="whole", mask_classes=NAMED)
    parts = [convert(files, part=(number, 3), mask_classes=NAMED) for number in (1, 2, 3)][-1]
    assert masks_in(parts) == masks_in(whole)
    assert fastload.inspect(parts)["masks"] == fastload.inspect(whole)["masks"]


def test_joined_data_sets_must_agree_on_their_mask_classes(convert):
    one, other = (convert(pairs(png(CLASSES)), out=names, mask_classes=names) for names in ("a,b,c", "a,c,b"))
    assert data_in(one, convert(pairs(png(BINARY)), mask_classes="a,b")).mask_format.classes == ("a", "b", "c")
    options = {"recipe": fastload.Supervised(size=4), "batch_size": 2}
    assert len(fastload.Loader([one, other], **options)) == 1
    with pytest.raises(FastloadError, match=r"\(a, b, c\), and .* \(a, c, b\)"):
        fastload.Loader([one, other], fields=["mask"], **options)


def test_more_than_255_classes_take_two_bytes(convert):
    values = np.arange(300, dtype=np.uint16).reshape(15, 20)
    values[0, 1] = 65_535
    out = convert({"images/0.png": png(values.astype(np.uint8)), "masks/0.png": png(values)})
    assert (masks_in(out), data_in(out).mask_format.ignored) == ([values.tolist()], 65_535)


@pytest.mark.parametrize(
    ("mask", "options", "classes", "expected"),
    [
        (WITH_VOID.astype(np.int64), {}, NUMBERED, WITH_VOID),
        (255 * BINARY, {}, None, 255 * BINARY),
        (255 * BINARY, {"mask_classes": {0: "sky", 255: "roof"}}, ("sky", "roof"), BINARY),
        (BINARY > 0, {"mask_classes": ["sky", "roof"]}, ("sky", "roof"), BINARY),
        (CLASSES, {"mask_ignored": 0}, ("1", "2"), CLASSES - 1),
    ],
)
def test_a_data_sets_masks_change_only_on_request(tmp_path, mask, options, classes, expected):
    samples = [{"image": COLOURS[CLASSES], "mask": mask}] * 2
    fastload.convert(samples, out=tmp_path, **options)
    mask_format = data_in(tmp_path).mask_format
    assert (mask_format and mask_format.classes, masks_in(tmp_path)) == (classes, [expected.tolist()] * 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_outlines_have_the_pixels_of_pycocotools():
    random = np.random.default_rng(0)
    for _ in range(150):
        width, height = random.integers(3, 40, 2).tolist()
        polygons = [random.uniform(-8, 48, 2 * random.integers(3, 9)).round(random.integers(3)) for _ in range(2)]
        runs = coco_masks.merge(coco_masks.frPyObjects([p.tolist() for p in polygons], height, width))
        for outline in (polygons, runs | {"counts": runs["counts"].decode()}):
            drawn = coco.draw(coco.Drawing(width, height, [("a", outline)]), ["background", "a"])
            assert (drawn.rows(0, height) == coco_masks.decode(runs)).all()


def coco_file(images, *objects):
    return json.dumps(
        {
            "images": [{"id": n, "file_name": f"{n}.jpg", "width": 8, "height": 6} for n in images],
            "categories": [{"id": 90, "name": "road"}, {"id": 3, "name": "roof"}],
            "annotations": [{"image_id": n, "category_id": kind, "segmentation": own} for n, kind, own in objects],
        }
    ).encode()


def test_cocos_files_give_masks_classes_and_splits(convert):
    small, large = [[2, 0, 4, 0, 4, 2, 2, 2]], {"size": [6, 8], "counts": [0, 36, 12]}
    files = {f"images/{n}.jpg": PHOTO for n in range(5)}
    cut_short = {"size": [6, 8], "counts": [0, 36]}
    files["ann/instances_train.json"] = coco_file(
        [0, 1, 2, 4], (0, 3, small), (0, 90, large), (2, 3, []), (4, 3, cut_short)
    )
    files["ann/instances_val.json"] = coco_file([3], (3, 3, large))
    out = convert(files, "ann/instances_train.json")
    expected = np.zeros((6, 8), int)
    expected[:, :6], expected[:2, 2:4] = 2, 1
    assert (masks_in(out), data_in(out).mask_format.classes) == ([expected.tolist(), (0 * expected).tolist()], NAMED)
    assert masks_in(out, "val") == [(expected > 0).astype(int).tolist()]
    assert [line.rpartition(": ")[2] for line in (out / "skipped.txt").read_text().splitlines()] == [
        "an object has only a box, and would count as background",
        "an object's run lengths do not cover 8×6",
    ]


@pytest.mark.parametrize("tile", [None, 8])
def test_joined_bands_take_their_masks_from_an_archive(tmp_path, tile):
    classes = np.tile(CLASSES, (2, 1))[:8]
    bands = {f"{n}_{band}.tif": tif(1000 + classes.astype(np.uint16)) for n in (1, 2) for band in ("red", "nir")}
    (archive := tmp_path / "truth.zip").write_bytes(zipped({"1.png": png(classes), "2.png": png(2 - classes)}))
    fastload.convert(folder(tmp_path, bands), out=tmp_path / "out", masks=archive, bands="*_{band}.tif", tile=tile)
    assert masks_in(tmp_path / "out") == [classes.tolist(), (2 - classes).tolist()]
