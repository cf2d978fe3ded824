import gzip
import io
import json
import struct
import sys
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision.datasets import FakeData, ImageFolder

from fastload import Beton, FastloadError, convert
from tests.converters.packing import JPEGS, contents, folder, tar, zipped
from tests.pictures import write_tree

PACKERS = {"a.tar": tar, "a.tar.gz": lambda members: tar(members, "gz"), "a.zip": zipped, "download": zipped}
TREE = {"./pets/cat/1.jpg": JPEGS[0], "pets/猫/1.jpg": JPEGS[1], "__MACOSX/pets/._1.jpg": b"x", "pets/README.md": b"x"}


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_equals_its_folder(tmp_path, name, capsys):
    assert contents(folder(tmp_path, {name: PACKERS[name](TREE)}) / name, tmp_path) == {"train": {0: "cat", 1: "猫"}}
    assert ("scratch space" in capsys.readouterr().err) == name.endswith(".gz")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".lock", "train.beton"]


@pytest.mark.parametrize("name", list(PACKERS)[:3])
@pytest.mark.parametrize("kept", [0.5, 512 + -(-len(JPEGS[0]) // 512) * 512])
def test_a_truncated_archive_is_an_error(tmp_path, name, kept):
    whole = PACKERS[name]({f"a/{number}.jpg": jpeg for number, jpeg in enumerate(JPEGS)})
    with pytest.raises(FastloadError, match="truncated or damaged"):
        contents(folder(tmp_path, {name: whole[: int(kept * len(whole) if kept < 1 else kept)]}) / name, tmp_path)


def test_an_archive_for_each_split_or_class(tmp_path):
    splits = {
        "train.zip": zipped({"a/1.jpg": JPEGS[0], "b/1.jpg": JPEGS[1]}),
        "val.tar": tar({"val/b/1.jpg": JPEGS[2]}),
    }
    assert contents(folder(tmp_path, splits), tmp_path) == {"train": {0: "a", 1: "b"}, "val": {2: "b"}}
    classes = {"x/n01440764.tar": tar({"1.JPEG": JPEGS[0]}), "x/n01443537.tar": tar({"1.JPEG": JPEGS[1]})}
    assert contents(folder(tmp_path, classes) / "x", tmp_path) == {"train": {0: "n01440764", 1: "n01443537"}}


VAL = {"ILSVRC2012_val_00000002.JPEG": JPEGS[3], "ILSVRC2012_val_00000001.JPEG": JPEGS[2]}
IMAGENET = {"train": {0: "n01", 1: "n02"}, "val": {2: "n02", 3: "n01"}}


def test_imagenet_tars_with_the_devkits_labels(tmp_path):
    train = tar({"n02.tar": tar({"n02_1.JPEG": JPEGS[1]}), "n01.tar": tar({"n01_1.JPEG": JPEGS[0]})})
    truth = "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt"
    root = folder(tmp_path, {"ILSVRC2012_img_train.tar": train, "ILSVRC2012_img_val.tar": tar(VAL), truth: b"1\n2\n"})
    with pytest.raises(FastloadError, match=r"meta\.mat"):
        contents(root, tmp_path)
    synsets = np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", int), ("WNID", object)])
    savemat((root / truth).with_name("meta.mat"), {"synsets": synsets})
    assert contents(root, tmp_path) == IMAGENET
    assert contents(root / "ILSVRC2012_img_train.tar", tmp_path) == {"train": IMAGENET["train"]}


@pytest.mark.parametrize("inside", ["", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_imagenet(tmp_path, inside):
    images = {"train/n01/a.JPEG": JPEGS[0], "train/n02/a.JPEG": JPEGS[1]} | {f"val/{name}": VAL[name] for name in VAL}
    solution = b"ImageId,PredictionString\nILSVRC2012_val_00000002,n01 1 2 3 4 n01 5 6 7 8 \n"
    solution += b"ILSVRC2012_val_00000001,n02 1 2 3 4 \n"
    root = folder(
        tmp_path, {f"ILSVRC/Data/CLS-LOC/{name}": images[name] for name in images} | {"LOC_val_solution.csv": solution}
    )
    assert contents(root / inside, tmp_path) == IMAGENET


@pytest.mark.parametrize(
    "text", ["n02\nn01\n", "ILSVRC2012_val_00000001.JPEG 1\nILSVRC2012_val_00000002.JPEG 0\n", "n02\nn03\n"]
)
def test_flat_validation_set_with_a_labels_file(tmp_path, text):
    images = {"train/n01/a.JPEG": JPEGS[0], "train/n02/a.JPEG": JPEGS[1]} | {f"val/{name}": VAL[name] for name in VAL}
    root = folder(tmp_path, images | {"val.txt": text.encode()})
    if "n03" in text:
        with pytest.raises(FastloadError, match="n03 are not among the training classes"):
            contents(root, tmp_path, labels=root / "val.txt")
    else:
        assert contents(root, tmp_path, labels=root / "val.txt") == IMAGENET


def test_webdataset_shards(tmp_path):
    shards = {
        "set-train-0000.tar": tar({"a.jpg": JPEGS[0], "a.cls": b"10", "b.input.jpg": JPEGS[1], "b.cls": b"2\n"}),
        "set-train-0001.tar.gz": tar({"a.jpg": JPEGS[2], "a.txt": b"a caption"}, "gz"),
        "set-validation-0000.tar": tar({"images/a.jpg": JPEGS[3], "images/a.json": b'{"label": 2}'}),
    }
    assert contents(folder(tmp_path, shards), tmp_path) == {"train": {0: "10", 1: "2", 2: None}, "val": {3: "2"}}
    assert Beton(tmp_path / "out/val.beton")[0]["label"] == 2
    with pytest.raises(FastloadError, match=r"set-extra-0000\.tar does not"):
        contents(folder(tmp_path, {"set-extra-0000.tar": shards["set-train-0000.tar"]}), tmp_path)


def test_one_folder_in_several_archives(tmp_path):
    parts = {"pets-001.zip": zipped({"pets/a/1.jpg": JPEGS[0]}), "pets-002.zip": zipped({"pets/b/1.jpg": JPEGS[1]})}
    assert contents(folder(tmp_path, parts), tmp_path) == {"train": {0: "a", 1: "b"}}


def test_parquet_shards(tmp_path, monkeypatch):
    features = {"image": {"_type": "Image"}, "label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}
    (tmp_path / "in/data").mkdir(parents=True)
    for name, rows in {
        "train-00000-of-00002": {0: 1},
        "train-00001-of-00002": {1: 0},
        "test-00000-of-00001": {2: -1},
    }.items():
        table = pyarrow.table(
            {"image": [{"bytes": JPEGS[n], "path": None} for n in rows], "label": list(rows.values())}
        )
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / f"in/data/{name}.parquet")
    assert contents(tmp_path / "in", tmp_path) == {"train": {0: "ant", 1: "zebra"}, "test": {2: None}}
    assert Beton(tmp_path / "out/train.beton").classes == ["zebra", "ant"]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(FastloadError, match=r"\.\[parquet\]"):
        contents(tmp_path / "in", tmp_path)


def test_idx_files(tmp_path):
    pixels, labels = np.random.default_rng(0).integers(0, 256, (3, 5, 4), np.uint8), [11, 2, 0]
    images, classes = (
        struct.pack(">4I", 0x803, 3, 5, 4) + pixels.tobytes(),
        struct.pack(">2I", 0x801, 3) + bytes(labels),
    )
    files = {"train-images-idx3-ubyte.gz": gzip.compress(images), "train-labels-idx1-ubyte.gz": gzip.compress(classes)}
    root = folder(
        tmp_path, files | {"t10k-images-idx3-ubyte": images, "t10k-labels-idx1-ubyte.gz": gzip.compress(classes)}
    )
    paths = convert(root, out=tmp_path / "out")
    assert list(paths) == ["train", "test"]
    for sample in (*Beton(paths["train"]), *Beton(paths["test"])):
        assert (sample["image"] == pixels[labels.index(sample["label"])][..., None]).all()
    (root / "t10k-images-idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(FastloadError, match="not a whole IDX file"):
        convert(root, out=tmp_path / "other")


def test_indexed_data_sets(tmp_path):
    fake = FakeData(5, (3, 9, 7))
    arrays = [np.array(image) for image, _ in (fake[n] for n in range(5))]
    tensors = [
        (torch.from_numpy(array).permute(2, 0, 1) / 255, torch.tensor(fake[n][1])) for n, array in enumerate(arrays)
    ]
    for dataset in (fake, tensors, [{"image": array, "fine_label": fake[n][1]} for n, array in enumerate(arrays)]):
        beton = Beton(convert(dataset, out=tmp_path, overwrite=True)["train"])
        for index in range(5):
            original = int(beton.source(index))
            assert (beton[index]["image"].tolist(), beton[index]["label"]) == (
                arrays[original].tolist(),
                fake[original][1],
            )
    with pytest.raises(FastloadError, match="without normalising"):
        convert([(image - 0.5, label) for image, label in tensors], out=tmp_path / "bad", pixels="rgb8")
    images = ImageFolder(folder(tmp_path, {"a/1.jpg": JPEGS[0], "b/1.jpg": JPEGS[1]}))
    assert contents(images, tmp_path) == {"train": {0: "a", 1: "b"}}


def test_labels_none_and_val_fraction(tmp_path):
    root = write_tree(
        tmp_path / "in", [f"{name}/{n}.jpg" for name, count in (("a", 20), ("b", 10)) for n in range(count)]
    )
    train, val = map(Beton, convert(root, out=tmp_path / "held", val_fraction=0.2).values())
    assert sorted(sample["label"] for sample in val) == [0, 0, 0, 0, 1]
    assert len({beton.source(index) for beton in (train, val) for index in range(len(beton))}) == 30 == len(train) + 5
    plain = Beton(convert(root, out=tmp_path / "plain", labels="none")["train"])
    assert (plain.classes, {sample["label"] for sample in plain}) == ([], {-1})


@pytest.mark.parametrize("transform", [None, np.asarray])
def test_labels_none_drops_the_labels_and_classes_of_a_data_set(tmp_path, transform):
    images = ImageFolder(folder(tmp_path, {"a/1.jpg": JPEGS[0], "b/1.jpg": JPEGS[1]}), transform)
    plain = Beton(convert(images, out=tmp_path / "out", labels="none")["train"])
    assert (plain.classes, [sample["label"] for sample in plain]) == ([], [-1, -1])


def test_pictures_beside_a_folder_of_arrays_are_named(tmp_path, capsys):
    root = folder(tmp_path, {"preview.jpg": JPEGS[0]})
    (root / "images").mkdir()
    for number in range(3):
        np.save(root / f"images/{number}.npy", np.zeros((200, 200, 3), np.uint8))
    assert len(Beton(convert(root, out=tmp_path / "out")["train"])) == 3
    assert "Left unused: preview.jpg" in capsys.readouterr().err


def test_a_png_that_is_not_decoded_yet_keeps_its_transparent_colour(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    # The two pixels have the grey levels 1 and 2 of 15, and level 1 is transparent.
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, 4, 0, 0, 0, 0)) + chunk(b"tRNS", b"\0\1")
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0\x12")) + chunk(b"IEND", b"")
    stored = Beton(convert([Image.open(io.BytesIO(png))], out=tmp_path / "out")["train"])
    assert stored[0]["image"][0, :, 0].tolist() == [255, 34]
