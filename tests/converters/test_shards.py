"""Sets of shards that are incomplete or mixed, samples whose keys recur, and NumPy's arrays."""

import io
import json
import tarfile

import numpy as np
import pytest

from fastload import Beton, FastloadError, Loader, convert
from tests.converters.packing import JPEGS, contents, folder, tar
from tests.converters.test_layouts import parquet


def shard(name, number):
    if name.endswith(".tar"):
        return tar({"a.jpg": JPEGS[number], "a.cls": b"0"})
    return parquet(image=[JPEGS[number]], label=[0])


def shards(tmp_path, names):
    return folder(tmp_path, {name: shard(name, number) for number, name in enumerate(names)})


@pytest.mark.parametrize("end", [".parquet", "-6f1e2d3c4b5a6978.parquet", ".tar"])
@pytest.mark.parametrize(("numbers", "missing"), [((0, 2), 1), ((0, 1), 2), ((1, 3), 2)])
def test_a_missing_shard_is_named(tmp_path, end, numbers, missing, capsys):
    source = shards(tmp_path, [f"data/train-0000{n}-of-00003{end}" for n in numbers])
    with pytest.raises(FastloadError, match=f"missing: data/train-0000{missing}-of-00003"):
        contents(source, tmp_path)
    assert contents(source, tmp_path, on_error="skip-unreadable") == {"train": {0: "0", 1: "0"}}
    assert f"train-0000{missing}-of" in capsys.readouterr().err


def test_a_gap_in_the_shards_numbers_is_noted(tmp_path, capsys):
    contents(shards(tmp_path, ["s-000000.tar", "s-000001.tar", "s-000003.tar"]), tmp_path)
    assert "not there: s-000002.tar." in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern",
    ["{}px/train-00000-of-00001.parquet", "{}/train/0000.parquet", "{}px-train-0-of-1.parquet", "{}px/train-000.tar"],
)
def test_configurations_are_not_merged(tmp_path, pattern):
    source = shards(tmp_path, [pattern.format(160), pattern.format(320)])
    with pytest.raises(FastloadError, match="different sets of shards"):
        contents(source, tmp_path)
    assert contents(source, tmp_path, ignore="160*") == {"train": {1: "0"}}
    assert contents(source, tmp_path, folders="any") == {"train": {0: "0", 1: "0"}}


def test_numbered_folders_of_shards_are_one_set(tmp_path):
    source = shards(tmp_path, ["train/part-0/0000.parquet", "train/part-1/0000.parquet", "test/0000.parquet"])
    assert contents(source, tmp_path) == {"train": {0: "0", 1: "0"}, "test": {2: "0"}}


def test_parts_number_catalogue_numbers_as_a_whole_conversion_does(tmp_path):
    labels = {"s-000.tar": b"180543", "s-001.tar": b"52479"}
    source = folder(tmp_path, {name: tar({"a.jpg": JPEGS[0], "a.cls": label}) for name, label in labels.items()})
    for number in (1, 2):
        convert(source, out=tmp_path / "out", part=(number, 2))
    assert Loader(tmp_path / "out", batch_size=1).classes == ["52479", "180543"]


def test_parquets_columns_of_splits_and_labels(tmp_path):
    table = parquet(image=JPEGS[:3], split=["train", "test", "train"], label=[[1], [0], [0, 1]], kind=["a", "b", "b"])
    source = folder(tmp_path, {"all.parquet": table})
    assert contents(source, tmp_path, label_columns="kind") == {"train": {0: "a", 2: "b"}, "test": {1: "b"}}


def test_parquets_column_of_recurring_words_is_asked_about(tmp_path):
    source = folder(tmp_path, {"all.parquet": parquet(image=JPEGS[:4], caption=list("wxyz"), species=list("abab"))})
    with pytest.raises(FastloadError, match="--label-columns species"):
        contents(source, tmp_path)
    assert contents(source, tmp_path, labels="none") == {"train": dict.fromkeys(range(4))}


def tar_of(members):
    """Unlike a dict, a list of members can repeat a name."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def test_a_key_may_recur_in_a_shard(tmp_path):
    members = [("a.jpg", JPEGS[0]), ("b.cls", b"x"), ("b.jpg", JPEGS[1]), ("a.cls", b"y"), ("a.jpg", JPEGS[2])]
    members += [("a.cls", b"z"), ("a.jpg", JPEGS[3]), ("c.jpg", JPEGS[4]), ("d.jpg", JPEGS[5]), ("c.cls", b"x")]
    found = contents(folder(tmp_path, {"s-000.tar": tar_of(members)}), tmp_path)
    assert found == {"train": {0: None, 1: "x", 2: "y", 3: "z", 4: "x", 5: None}}
    assert len(set(Beton(tmp_path / "out/train.beton").sources())) == 6


def test_every_record_of_a_shard_is_read(tmp_path):
    members = {f"{n:03}.{end}": content for n in range(202) for end, content in (("jpg", JPEGS[0]), ("json", b"{}"))}
    members |= {"101.jpg": JPEGS[1], "101.json": json.dumps({"label": "rare", "split": "test"}).encode()}
    assert contents(folder(tmp_path, {"s-000.tar": tar(members)}), tmp_path) == {
        "train": {0: None},
        "test": {1: "rare"},
    }


IMAGES = np.random.default_rng(0).integers(0, 256, (6, 9, 7, 3), np.uint8)
LABELS = np.array([2, 0, 1, 0, 2, 1])


def samples(paths):
    """Gives each split's images by their place in IMAGES, with their classes."""
    found = {}
    for split, path in paths.items():
        beton = Beton(path)
        places = [[image.tolist() for image in IMAGES].index(sample["image"].tolist()) for sample in beton]
        found[split] = {place: beton.classes[sample["label"]] for place, sample in zip(places, beton, strict=True)}
    return found


ALL = {"train": {place: str(label) for place, label in enumerate(LABELS)}}
DIVIDED = {"train": dict(list(ALL["train"].items())[:4]), "test": {4: "2", 5: "1"}}


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x_train": IMAGES[:4], "y_train": LABELS[:4], "x_test": IMAGES[4:], "y_test": LABELS[4:]}, DIVIDED),
        ({"Xtr": IMAGES[:4], "Ytr": LABELS[:4], "Xte": IMAGES[4:], "Yte": LABELS[4:]}, DIVIDED),
        ({"images": IMAGES, "labels": LABELS, "is_test": np.arange(6) > 3}, DIVIDED),
        ({"images": IMAGES, "labels": LABELS, "split": np.array(["train"] * 4 + ["test"] * 2)}, DIVIDED),
        ({"train_images": IMAGES, "train_labels": LABELS[:, None].astype(np.uint8)}, ALL),
        ({"X": np.asfortranarray(IMAGES.transpose(0, 3, 1, 2)), "Y": np.eye(3)[LABELS]}, ALL),
        ({"images": IMAGES, "masks": IMAGES[..., 0], "labels": LABELS.astype(float), "age": LABELS + 30}, ALL),
        ({"images": IMAGES, "labels": 2 - LABELS, "class_names": np.array(["2", "1", "0"])}, ALL),
    ],
)
@pytest.mark.parametrize("as_one_file", [True, False])
def test_stacks_of_images(tmp_path, arrays, expected, as_one_file):
    (source := tmp_path / "in").mkdir()
    if as_one_file:
        np.savez_compressed(source := source / "set.npz", **arrays)
    else:
        for name, values in arrays.items():
            np.save(source / name, values)
    assert samples(convert(source, out=tmp_path / "out")) == expected


def test_a_large_compressed_stack_of_grey_images(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (300, 64, 64), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", images, np.arange(300) % 7)
    beton = Beton(convert(tmp_path / "a.npz", out=tmp_path / "out")["train"])
    for index, sample in enumerate(beton):
        row = int(beton.source(index).rpartition("/")[2])
        assert ((sample["image"] == images[row, ..., None]).all(), sample["label"]) == (True, row % 7)


def test_one_nameless_array_in_each_file(tmp_path):
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/k-train-imgs.npz", IMAGES)
    np.savez(tmp_path / "in/k-train-labels.npz", LABELS)
    assert samples(convert(tmp_path / "in", out=tmp_path / "out")) == ALL


def test_a_stack_named_alone_finds_its_labels(tmp_path):
    for name, values in {"x_train": IMAGES, "y_train": LABELS, "y_test": LABELS[:2]}.items():
        np.save(tmp_path / name, values)
    assert samples(convert(tmp_path / "x_train.npy", out=tmp_path / "out")) == ALL


@pytest.mark.parametrize("name", ["{}", "image_{}", "train_{}"])
def test_one_array_for_each_image(tmp_path, name):
    for place, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (tmp_path / f"in/{label}").mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / f"in/{label}" / name.format(place), image)
    assert samples(convert(tmp_path / "in", out=tmp_path / "out")) == ALL


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "labels": LABELS[:5]}, "5 labels for the 6 images"),
        ({"images": IMAGES, "labels": np.full((6, 3), 0.5)}, "have fractions"),
        ({"images": np.zeros((6, 9, 9, 9))}, "not clearly a stack"),
        ({"images": IMAGES[0]}, "not clearly a stack"),
        ({"image": np.zeros((13, 32, 32))}, "not clearly a stack"),
        ({"images": IMAGES, "test_idx": np.array([4, 5])}, "seems to hold images out"),
        ({"images": IMAGES, "diagnosis": LABELS}, "--label-columns"),
        ({"a": IMAGES, "b": IMAGES}, "which of these arrays"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "can run code"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(FastloadError, match=message):
        convert(tmp_path / "a.npz", out=tmp_path / "out")


@pytest.mark.parametrize("name", ["images.npy", "images.npz"])
def test_a_truncated_array_is_refused(tmp_path, name):
    (np.save if name.endswith("y") else np.savez)(tmp_path / name, IMAGES)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-300])
    with pytest.raises(FastloadError, match="truncated or damaged"):
        convert(tmp_path / name, out=tmp_path / "out")
