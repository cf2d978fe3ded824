"""Public data sets, laid out as their makers ship them."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy.io import savemat

from fastload import FastloadError
from tests.converters.packing import JPEGS, contents, folder, tar, zipped
from tests.pictures import encoded, picture

MASK = encoded(picture(9).convert("L"), "PNG")


@pytest.fixture(params=["folder", "zip", "tar.gz"])
def shipped(request, tmp_path):
    """Converts the files as a folder, or as an archive with one folder around them."""

    def run(files, **options):
        if request.param == "folder":
            return contents(folder(tmp_path, files), tmp_path, **options)
        members = {f"set/{name}": content for name, content in files.items()}
        packed = zipped(members) if request.param == "zip" else tar(members, "gz")
        name = f"set.{request.param}"
        return contents(folder(tmp_path, {name: packed}) / name, tmp_path, **options)

    return run


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def coco(images, categories):
    """`images` has the (category id, area) of each object, by file name."""
    objects = [(number, *one) for number, own in enumerate(images.values()) for one in own]
    return json.dumps(
        {
            "images": [{"id": number, "file_name": name} for number, name in enumerate(images)],
            "annotations": [{"image_id": i, "category_id": c, "area": area} for i, c, area in objects],
            "categories": [{"id": number, "name": name} for number, name in categories.items()],
        }
    ).encode()


@pytest.mark.parametrize("as_tars", [True, False])
@pytest.mark.parametrize("label", [None, "cat"])
def test_img2dataset(tmp_path, as_tars, label, capsys):
    files = {}
    for shard in range(2):
        record = json.dumps({"status": "success"} | ({"label": label} if label else {})).encode()
        members = {
            f"0000{shard}0000.{suffix}": c for suffix, c in (("jpg", JPEGS[shard]), ("json", record), ("txt", b"x"))
        }
        files |= {f"0000{shard}.tar": tar(members)} if as_tars else {f"0000{shard}/{n}": c for n, c in members.items()}
        files |= {f"0000{shard}.parquet": parquet(key=["a"] * 9999), f"0000{shard}_stats.json": b"{}"}
    assert contents(folder(tmp_path, files), tmp_path) == {"train": {0: label, 1: label}}
    said = capsys.readouterr().err
    assert ("WebDataset shards" if as_tars else "img2dataset") in said
    assert all(text in said.partition("Left unused")[2] for text in ("txt", "00001.parquet"))


def test_coco(shipped, capsys):
    categories = {7: "zebra", 1: "person", 9: "boat"}
    files = {
        "train2017/1.jpg": JPEGS[0],
        "train2017/2.jpg": JPEGS[1],
        "train2017/3.jpg": JPEGS[2],
        "val2017/4.jpg": JPEGS[3],
        "annotations/panoptic_val2017/4.png": MASK,
        "annotations/captions_train2017.json": b'{"images": [], "annotations": []}',
        "annotations/instances_train2017.json": coco(
            {"1.jpg": [(7, 5)], "2.jpg": [(7, 5), (1, 9)], "3.jpg": []}, categories
        ),
        "annotations/instances_val2017.json": coco({"4.jpg": [(9, 1)]}, categories),
    }
    assert shipped(files) == {"train": {0: "zebra", 1: "person", 2: None}, "val": {3: "boat"}}
    said = capsys.readouterr().err
    assert all(text in said for text in ("instances_val2017.json", "largest object", "captions_train2017.json"))
    assert "panoptic_val2017/4.png. If they are samples" in said


def test_cocos_three_downloads(tmp_path):
    labels = {f"annotations/instances_{s}2017.json": coco({f"{s}.jpg": [(1, 1)]}, {1: "a"}) for s in ("train", "val")}
    files = {f"{s}2017.zip": zipped({f"{s}2017/{s}.jpg": JPEGS[n]}) for n, s in enumerate(("train", "val"))}
    files["annotations_trainval2017.zip"] = zipped(labels)
    assert contents(folder(tmp_path, files), tmp_path) == {"train": {0: "a"}, "val": {1: "a"}}


@pytest.mark.parametrize(("train", "val"), [("train2017", "val2017"), ("seg_train", "seg_val"), ("training", "val")])
def test_split_folders_without_labels_are_no_classes(shipped, train, val):
    files = {f"{train}/1.jpg": JPEGS[0], f"{val}/1.jpg": JPEGS[1], "annotations/a.json": b"{}"}
    assert shipped(files) == {"train": {0: None}, "val": {1: None}}


def test_inaturalists_tables_say_which_images_are_held_out(shipped):
    names, species = [f"train_val2018/Aves/{n % 2}/{n}.jpg" for n in range(3)], {0: "wren", 1: "owl"}
    files = dict(zip(names, JPEGS, strict=False))
    files["train2018.json"] = coco({names[0]: [(0, None)], names[1]: [(1, None)]}, species)
    files["val2018.json"] = coco({names[2]: [(0, None)]}, species)
    assert shipped(files) == {"train": {0: "wren", 1: "owl"}, "val": {2: "wren"}}


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_hugging_faces_metadata_in_each_split(shipped, name):
    def table(labels):
        names = ["0.jpg", "1.jpg"]
        return {
            "metadata.jsonl": json_lines(*({"file_name": n, "label": c} for n, c in zip(names, labels, strict=True))),
            "metadata.csv": f"file_name,label\n0.jpg,{labels[0]}\n1.jpg,{labels[1]}\n".encode(),
            "metadata.parquet": parquet(file_name=names, label=list(labels)),
        }[name]

    files = {"train/0.jpg": JPEGS[0], "train/1.jpg": JPEGS[1], "test/0.jpg": JPEGS[2], "test/1.jpg": JPEGS[3]}
    found = shipped(files | {f"train/{name}": table("ab"), f"test/{name}": table("ca")})
    assert found == {"train": {0: "a", 1: "b"}, "test": {2: "c", 3: "a"}}


def test_captions_are_no_classes(shipped, capsys):
    captions = json_lines(*({"file_name": f"{n}.jpg", "text": f"a photo of {'ab'[n % 2]}"} for n in range(6)))
    files = {f"{n}.jpg": JPEGS[n] for n in range(6)} | {"metadata.jsonl": captions}
    assert shipped(files) == {"train": dict.fromkeys(range(6))}
    assert "metadata.jsonl names 6 images; unused: 'text'" in capsys.readouterr().err


def test_a_stray_table_does_not_wipe_out_class_folders(shipped):
    files = {f"{'ab'[n % 2]}/{n}.jpg": JPEGS[n] for n in range(4)} | {"few.json": coco({"a/0.jpg": [(1, 1)]}, {1: "x"})}
    assert shipped(files) == {"train": {0: "a", 1: "b", 2: "a", 3: "b"}}


def test_tiny_imagenet(shipped, capsys, tmp_path):
    files = {"train/n1/images/a.JPEG": JPEGS[0], "train/n2/images/b.JPEG": JPEGS[1], "val/images/val_0.JPEG": JPEGS[2]}
    files |= {"val/val_annotations.txt": b"val_0.JPEG\tn2\t0\t9\t40\t60\n"}
    assert shipped(files) == {"train": {0: "n1", 1: "n2"}, "val": {2: "n2"}}
    assert "-1" not in capsys.readouterr().err.replace(str(tmp_path), "")


def test_kaggles_imagenet_in_any_wrapping(shipped):
    images = {"train/n01/a.JPEG": JPEGS[0], "train/n02/a.JPEG": JPEGS[1], "val/ILSVRC2012_val_01.JPEG": JPEGS[2]}
    files = {f"ILSVRC/Data/CLS-LOC/{name}": content for name, content in images.items()}
    files["LOC_val_solution.csv"] = b"ImageId,PredictionString\nILSVRC2012_val_01,n02 1 2 3 4\n"
    assert shipped(files) == {"train": {0: "n01", 1: "n02"}, "val": {2: "n02"}}


def test_imagenets_devkit_as_it_is_downloaded(tmp_path):
    savemat(
        meta := io.BytesIO(),
        {"synsets": np.array([(1, "n02"), (2, "n01")], [("ILSVRC2012_ID", int), ("WNID", object)])},
    )
    devkit = {"ILSVRC2012_validation_ground_truth.txt": b"1\n", "meta.mat": meta.getvalue()}
    files = {
        "ILSVRC2012_img_train.tar": tar({f"n0{n + 1}.tar": tar({"a.JPEG": JPEGS[n]}) for n in range(2)}),
        "ILSVRC2012_img_val.tar": tar({"ILSVRC2012_val_00000001.JPEG": JPEGS[2]}),
        "ILSVRC2012_devkit_t12.tar.gz": tar({f"ILSVRC2012_devkit_t12/data/{n}": c for n, c in devkit.items()}, "gz"),
    }
    assert contents(folder(tmp_path, files), tmp_path) == {"train": {0: "n01", 1: "n02"}, "val": {2: "n02"}}


@pytest.mark.parametrize(
    ("table", "path"), [("b/t.csv", "x.jpg"), ("lists/t.csv", "../b/x.jpg"), ("b/t.csv", "b/x.jpg")]
)
def test_paths_may_be_relative_to_the_tables_folder(tmp_path, table, path):
    root = folder(
        tmp_path, {"x.jpg": JPEGS[0], "a/b/x.jpg": JPEGS[1], "b/x.jpg": JPEGS[2], table: f"{path},c".encode()}
    )
    assert contents(root, tmp_path, labels=root / table) == {"train": {0: None, 1: None, 2: "c"}}


def test_a_named_table_may_lie_inside_the_archive(tmp_path):
    root = folder(tmp_path, {"a.zip": zipped({"set/x.jpg": JPEGS[0], "set/train.csv": b"x.jpg,c\n"})})
    assert contents(root / "a.zip", tmp_path, labels="train.csv") == {"train": {0: "c"}}


@pytest.mark.parametrize(
    ("key", "image", "label", "others"),
    [
        ("scan_2.{}", "jpg", "cls", {}),
        ("scan_2.{}", "jpg", "cls", {"seg.png": MASK}),
        ("www.site{}.com", "jpg", "cls", {}),
        ("s{}", "jpg", "cls", {"png": MASK}),
        ("s{}", "input.jpg", "output.cls", {"depth.png": MASK}),
        ("s{}", "left.jpg", "label.txt", {"mask.jpg": MASK}),
        ("a/s{}", "jpg", "cls", {"box": b"1 2 3 4", "cap": b"a caption"}),
    ],
)
def test_webdataset_members_are_grouped_into_samples(tmp_path, key, image, label, others, capsys):
    fields = [{**others, image: JPEGS[n], label: str(n).encode()} for n in range(3)]
    shard = tar({f"{key.format(n)}.{field}": content for n in range(3) for field, content in fields[n].items()})
    assert contents(folder(tmp_path, {"shard-0000.tar": shard}), tmp_path) == {"train": {0: "0", 1: "1", 2: "2"}}
    said = capsys.readouterr().err
    assert "skipped" not in said
    assert all(f"{field!r} of 3 samples" in said for field in others)


def test_dotted_names_without_fields_are_all_samples(tmp_path):
    names = ["cat.1.jpg", "cat.2.jpg", "dog.1.jpg", "x_jpg.rf.ab12.jpg", "x_jpg.rf.cd34.jpg"]
    root = folder(tmp_path, {"0000.tar": tar(dict(zip(names, JPEGS, strict=False)))})
    assert contents(root, tmp_path) == {"train": dict.fromkeys(range(5))}


def test_parquet_rows_that_hold_only_a_path(tmp_path):
    kind = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])
    cells = pyarrow.array([{"bytes": None, "path": "pictures/0.jpg"}], kind)
    root = folder(tmp_path, {"train.parquet": parquet(image=cells), "pictures/0.jpg": JPEGS[0]})
    assert contents(root / "train.parquet", tmp_path) == {"train": {0: None}}
    (root / "pictures/0.jpg").unlink()
    with pytest.raises(FastloadError, match="a path in place of the image's bytes"):
        contents(root / "train.parquet", tmp_path)
