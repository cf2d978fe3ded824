"""Further fields of a Python data set."""

import imagecodecs
import numpy as np
import pytest
import torch
import torchvision.transforms.functional as F
from PIL import Image, ImageOps

from fastload import Beton, FastloadError, Loader, Supervised, convert
from tests.pictures import encoded, mean_error, picture

IMAGE = picture(0, 24, 16)
REGIONS = np.arange(16 * 24).reshape(16, 24) // 100
FLOW = np.arange(16 * 24 * 3, dtype=np.uint16).reshape(16, 24, 3)


def stored(samples, tmp_path, **options):
    """In the data set's own order."""
    beton = Beton(convert(samples, out=tmp_path / "out", overwrite=True, **options)["train"])
    return [beton[index] for index in sorted(range(len(beton)), key=lambda index: int(beton.source(index)))]


@pytest.mark.parametrize(
    ("name", "value", "kind", "expected"),
    [
        ("mask", REGIONS - 1, "a mask", None),
        ("y", torch.from_numpy(REGIONS)[None], "a mask", REGIONS),
        ("y", Image.fromarray(REGIONS.astype(np.uint8)).convert("P"), "a mask", REGIONS),
        ("y", Image.fromarray(REGIONS.astype(np.uint8)), "a mask", REGIONS),
        ("y", encoded(Image.fromarray(300 * REGIONS.astype(np.uint16)), "PNG"), "a mask", 300 * REGIONS),
        ("y", Image.fromarray(REGIONS > 1), "a mask", REGIONS > 1),
        ("y", REGIONS / 7, "a mask", None),
        ("y", torch.linspace(0, 0.2, 384).view(1, 16, 24), "a mask", torch.linspace(0, 0.2, 384).view(16, 24)),
        ("y", Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8)).resize((240, 160), 0), "a mask", None),
        ("y", F.to_tensor(IMAGE.convert("L")), "a picture", IMAGE.convert("L").convert("RGB")),
        ("y", F.to_tensor(IMAGE) * 0.9, "a mask", (F.to_tensor(IMAGE) * 0.9).permute(1, 2, 0)),
        ("y", imagecodecs.png_encode(FLOW), "a mask", FLOW),
        ("annotation", IMAGE, "a mask", None),
        ("masks", torch.rand(30, 16, 24).round().bool(), "a mask", "channels last"),
        ("target", picture(1, 48, 32), "a picture", None),
        ("target", F.to_tensor(picture(1, 48, 32)), "a picture", picture(1, 48, 32)),
        ("y", np.asarray(picture(1, 9, 50)), "a picture", None),
        ("y", IMAGE.convert("L"), "a picture", IMAGE.convert("L").convert("RGB")),
        ("target", 0.25, "a number", None),
        ("y", torch.tensor(0.5, dtype=torch.bfloat16), "a number", 0.5),
        ("id", np.int16(-4), "a whole number", None),
        ("labels", [0, 1, 1], "an array of (3,), int64", None),
        ("y", [0.5, 1], "an array of (2,), float32", None),
        ("y", np.eye(3, dtype=">f8"), "an array of (3, 3), float64", None),
        ("attention_mask", torch.ones(10, 100), "an array of (10, 100), float32", None),
        ("a key of more than sixteen 字", "text\n", "JSON", None),
        ("y", {"box": np.arange(2), "names": ["a"]}, "JSON", {"box": [0, 1], "names": ["a"]}),
        ("y", 2**70, "JSON", None),
        ("y", b"", "bytes", None),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_each_kind_of_value_is_recognised_and_kept(tmp_path, capsys, name, value, kind, expected):
    [_, sample] = stored([{"image": IMAGE, "label": 3, name: value}] * 2, tmp_path)
    assert f"{name!r} as {kind}" in capsys.readouterr().err
    expected = value.permute(1, 2, 0) if isinstance(expected, str) else value if expected is None else expected
    assert sample["label"] == 3 and np.array_equal(sample[name], np.asarray(expected))


@pytest.mark.parametrize(
    ("usual", "odd", "expected"),
    [
        (1, 0.5, 0.5),
        ([1, 2], [1, 2, 3], [1, 2, 3]),
        (np.zeros((2, 4)), np.zeros((0, 4)), []),
        (0.5, None, None),
        (REGIONS.astype(np.uint8), REGIONS * 1000, REGIONS * 1000),
        (IMAGE.convert("L"), Image.fromarray(REGIONS.astype(np.uint8)), REGIONS),
        (F.to_tensor(IMAGE), torch.full((3, 16, 24), 7.5), np.full((16, 24, 3), 7.5)),
    ],
)
def test_a_late_sample_of_another_form_loses_nothing(tmp_path, capsys, usual, odd, expected):
    samples = stored([{"image": IMAGE, "y": odd if n == 50 else usual} for n in range(100)], tmp_path)
    assert "sample 50 differs" in capsys.readouterr().err
    assert len(samples) == 100 and np.array_equal(samples[50]["y"], expected)


def test_keys_that_cannot_be_stored_are_named_even_when_quiet(tmp_path, capsys):
    samples = [{"image": IMAGE, "reader": object(), "mask": REGIONS, "n": n} for n in range(100)]
    del samples[50]["mask"]
    samples[60]["late"] = object()
    assert list(stored(samples, tmp_path, quiet=True)[7].items())[1:] == [("label", -1), ("n", 7)]
    warnings = capsys.readouterr().err.splitlines()
    assert sorted(line.split("'")[1] for line in warnings) == ["late", "mask", "reader"]
    assert all("could not be stored, since" in line for line in warnings)
    assert len(stored(samples, tmp_path, fields={"mask": "mask"})) == 99
    assert "50: its key 'mask' is missing" in (tmp_path / "out/skipped.txt").read_text()


@pytest.mark.parametrize(
    ("usual", "odd", "warning"),
    [
        ({"y": Image.new("L", (24, 16))}, {"y": IMAGE.convert("L")}, "'y' looks like a picture in some samples"),
        ({"mask": REGIONS}, {"mask": REGIONS.T}, "'mask' is 16 px wide and 24 px high where its image is 24 by 16"),
        ({"label": 2.5}, {"label": None}, "'label' is stored as JSON, so `batch.labels` is -1"),
        ({"masks": torch.ones(2, 16, 24)}, {"masks": torch.ones(3, 16, 24)}, "a mask of 2 channels in one sample"),
    ],
)
def test_what_is_doubtful_is_told_even_when_quiet(tmp_path, capsys, usual, odd, warning):
    stored([{"image": IMAGE, **(odd if n == 50 else usual)} for n in range(100)], tmp_path, quiet=True)
    assert warning in capsys.readouterr().err


def test_the_image_may_have_another_key_and_be_undecoded(tmp_path):
    samples = [
        {"lr": {"bytes": encoded(IMAGE, "PNG"), "path": None}, "image": picture(1, 48, 32), "labels": [0, 1]}
    ] * 2
    [sample, _] = stored(samples, tmp_path, fields={"lr": "image"})
    assert (mean_error(sample["image"], IMAGE), sample["other_image"].shape) == (0, (32, 48, 3))
    [batch] = Loader(tmp_path / "out/train.beton", recipe=Supervised(size=4), batch_size=2)
    assert batch.labels.tolist() == [[0, 1]] * 2
    with pytest.raises(FastloadError, match="no key 'image', only 'lr', 'hr'; choose the image with fields"):
        stored([{"lr": IMAGE, "hr": IMAGE}], tmp_path)


def test_choosing_keys_and_kinds(tmp_path):
    samples = [{"image": IMAGE, "label": 1, "a": REGIONS, "b": IMAGE, "c": 2}] * 2
    assert list(stored(samples, tmp_path, fields=["c"])[0]) == ["image", "label", "c"]
    assert list(stored(samples, tmp_path, fields={"a": "array", "b": "mask", "c": "skip"})[0])[2:] == ["a", "b"]
    assert list(Beton(tmp_path / "out/train.beton").structure.masks) == ["b"]
    stored(samples, tmp_path, fields=[])
    assert (tmp_path / "out/train.beton").read_bytes() == convert([(IMAGE, 1)] * 2, out=tmp_path / "plain")[
        "train"
    ].read_bytes()
    for fields, message in ((["d"], "no key 'd'"), ({"a": "masc"}, "Did you mean 'mask'"), ("a", "must be a list")):
        with pytest.raises(FastloadError, match=message):
            stored(samples, tmp_path, fields=fields)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ((IMAGE, 0.5), {"label": 0.5}),
        ((IMAGE, torch.tensor([0.0, 1.0])), {"label": [0, 1]}),
        ((IMAGE, REGIONS), {"label": -1, "target": REGIONS}),
        ((IMAGE, np.array([3], np.uint8)), {"label": 3}),
        ({"image": IMAGE, "target": torch.tensor([3])}, {"label": 3}),
        ((IMAGE, np.array([0.5])), {"label": [0.5]}),
        ((IMAGE, 2, 0.5), {"label": 2, "field_2": 0.5}),
        ((IMAGE, {"class": 4, "area": 0.5}), {"label": 4, "area": 0.5}),
        ({"img": IMAGE, "target": 5, "id": 9}, {"label": 5, "id": 9}),
        ({"image": IMAGE, "label": REGIONS, "id": 9}, {"label": REGIONS, "id": 9}),
    ],
)
def test_labels_and_tuples(tmp_path, sample, expected):
    [found, _] = stored([sample] * 2, tmp_path)
    assert list(found)[1:] == list(expected) and all(np.array_equal(found[key], expected[key]) for key in expected)
    labels = next(iter(Loader(tmp_path / "out/train.beton", recipe=Supervised(size=4), batch_size=2))).labels
    assert np.array_equal(labels[0], expected["label"] if np.ndim(expected["label"]) < 2 else -1)


def test_whole_labels_become_floats_if_a_late_one_is(tmp_path):
    stored([(IMAGE, 0.5 if n == 50 else n) for n in range(100)], tmp_path)
    [batch] = Loader(tmp_path / "out/train.beton", recipe=Supervised(size=4), batch_size=100)
    assert sorted(batch.labels.tolist()) == sorted(0.5 if n == 50 else n for n in range(100))


def test_a_label_that_is_a_word_is_refused(tmp_path):
    with pytest.raises(FastloadError, match="has the label 'cat'"):
        convert([(IMAGE, "cat")], out=tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_upright", [False, True])
def test_fields_stay_aligned_with_an_image_that_is_turned_upright(tmp_path, orientation, is_upright):
    exif = Image.Exif()
    exif[0x112] = orientation
    (tmp_path / "a.png").write_bytes(encoded(IMAGE, "PNG", exif=exif))
    # Only where the sides are swapped can a field's shape show that it has been turned already.
    other = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")) if is_upright and orientation > 4 else IMAGE
    Image.fromarray(np.asarray(other)).save(tmp_path / "b.png")
    values = {"image": str(tmp_path / "a.png"), "copy": str(tmp_path / "b.png"), "red": np.asarray(other)[..., 0] + 0.0}
    [sample] = stored([values], tmp_path)
    assert np.array_equal(sample["copy"], sample["image"]) and np.array_equal(sample["red"], sample["image"][..., 0])


def test_max_side_keeps_each_fields_scale(tmp_path):
    samples = [
        {
            "image": picture(n, 60 + n, 40),
            "target": picture(n, 60 + n, 40).resize((180 + 3 * n, 120)),
            "mask": np.ones((40, 60 + n), bool),
        }
        for n in range(9)
    ]
    [sample, *_] = stored(samples, tmp_path, max_side=30, format="raw")
    assert (sample["image"].shape, sample["target"].shape, sample["mask"].shape) == ((20, 30, 3), (60, 90, 3), (20, 30))
    assert mean_error(Image.fromarray(sample["target"]).reduce(3), sample["image"]) < 4
    loader = Loader(tmp_path / "out/train.beton", recipe=Supervised(size=10), batch_size=2, fields=["target", "mask"])
    assert [field.shape[-1] for field in next(iter(loader)).fields.values()] == [30, 10]
