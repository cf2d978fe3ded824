import os

import pytest
from torchvision.datasets import ImageFolder

from fastload import Beton, FastloadError, convert
from tests.pictures import write_tree


def labels(path):
    beton = Beton(path)
    return {beton.source(index): beton[index]["label"] for index in range(len(beton))}


def converted(tmp_path, names, **options):
    paths = convert(write_tree(tmp_path / "in", names), out=tmp_path / "out", **options)
    return {split: labels(path) for split, path in paths.items()}


def test_class_folders_match_imagefolder_and_are_copied_and_shuffled(tmp_path):
    names = [f"{name}/{'deep/' * (n == 0)}{n}.jpg" for name in ("b", "Z", "10", "9", "é") for n in range(8)]
    root = write_tree(tmp_path / "in", names)
    beton, oracle = Beton(convert(root, out=tmp_path / "out")["train"]), ImageFolder(root)
    assert beton.classes == oracle.classes
    assert labels(beton.path) == {os.path.relpath(path, root): label for path, label in oracle.samples}
    assert all(beton.stored_bytes("image", i).tobytes() == (root / beton.source(i)).read_bytes() for i in range(40))
    assert sum(beton[i]["label"] == beton[i + 1]["label"] for i in range(39)) < 16


def test_flat_folder_has_no_labels_and_a_default_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    convert(f"{write_tree(tmp_path / 'holiday', ['a.jpg', 'no_extension', 'jpeg.txt'])}/")
    assert labels("betons/holiday/train.beton") == {"a.jpg": -1, "no_extension": -1, "jpeg.txt": -1}


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("TRAIN", "Validation"), ("set/Train", "set/valid")])
def test_classes_are_numbered_alike_in_every_split(tmp_path, train, val):
    found = converted(tmp_path, [f"{train}/b/1.jpg", f"{train}/c/1.jpg", f"{val}/c/1.jpg", f"{val}/a/1.jpg"])
    assert found == {
        "train": {f"{train}/b/1.jpg": 0, f"{train}/c/1.jpg": 1},
        "val": {f"{val}/c/1.jpg": 1, f"{val}/a/1.jpg": 2},
    }
    assert Beton(tmp_path / "out/train.beton").classes == Beton(tmp_path / "out/val.beton").classes == ["b", "c", "a"]


def test_a_class_may_be_called_train(tmp_path):
    assert converted(tmp_path, ["bus/1.jpg", "train/1.jpg"]) == {"train": {"bus/1.jpg": 0, "train/1.jpg": 1}}


def test_splits_without_class_folders_are_unlabelled(tmp_path):
    found = converted(tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "val/images/1.jpg", "test/1.jpg"])
    assert (found["val"], found["test"]) == ({"val/images/1.jpg": -1}, {"test/1.jpg": -1})


def test_validation_classes_must_match(tmp_path):
    with pytest.raises(FastloadError, match="match none of the training classes"):
        converted(tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "val/0/1.jpg", "val/1/1.jpg"])


def test_splits_under_unknown_names_are_not_taken_for_classes(tmp_path):
    with pytest.raises(FastloadError, match="look like splits"):
        converted(tmp_path, ["train/a/1.jpg", "train/b/1.jpg", "held/a/1.jpg"])


def test_a_wrapper_inside_a_split_is_no_class(tmp_path):
    found = converted(tmp_path, ["train/train/a/1.jpg", "train/train/b/1.jpg", "val/x/b/1.jpg"])
    assert found == {"train": {"train/train/a/1.jpg": 0, "train/train/b/1.jpg": 1}, "val": {"val/x/b/1.jpg": 1}}


def test_a_table_for_train_leaves_val_its_folders(tmp_path):
    (table := tmp_path / "train.csv").write_text("x.jpg,b\ny.jpg,a\n")
    found = converted(tmp_path, ["train/x.jpg", "train/y.jpg", "val/a/1.jpg", "val/b/1.jpg"], labels=table)
    assert found == {"train": {"train/x.jpg": 1, "train/y.jpg": 0}, "val": {"val/a/1.jpg": 0, "val/b/1.jpg": 1}}


def test_junk_is_neither_sample_nor_class(tmp_path):
    junk = [".DS_Store", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/1.jpg", ".ipynb_checkpoints/1.jpg"]
    assert converted(tmp_path, ["a/1.jpg", "b/1.jpg", *junk]) == {"train": {"a/1.jpg": 0, "b/1.jpg": 1}}
    assert not (tmp_path / "out/skipped.txt").exists()


def test_links_are_followed_but_not_in_circles(tmp_path):
    root, elsewhere = write_tree(tmp_path / "in", ["a/1.jpg"]), write_tree(tmp_path / "elsewhere", ["1.jpg"])
    for link, target in {"b": elsewhere, "a/up": "../..", "a/self": ".", "a/2.jpg": "1.jpg", "a/3.jpg": "gone"}.items():
        (root / link).symlink_to(target)
    (elsewhere / "back").symlink_to(root / "a")
    os.mkfifo(root / "a/pipe.jpg")
    assert converted(tmp_path, []) == {"train": {"a/1.jpg": 0, "a/2.jpg": 0, "b/1.jpg": 1}}
    assert (tmp_path / "out/skipped.txt").read_text().startswith("a/3.jpg: it is a link to nothing")


def test_any_file_name_works(tmp_path):
    names = ["caf\udce9/\udcff.jpg", "猫/a\nb.jpg", "猫/[red]\x1b[0m.jpg"]
    assert converted(tmp_path, names) == {"train": dict(zip(names, (0, 1, 1), strict=True))}


def test_an_output_inside_the_source_is_no_class(tmp_path):
    root = write_tree(tmp_path, ["a/1.jpg", "z/1.jpg"])
    for _ in range(2):
        assert Beton(convert(root, out=root / "betons/x", overwrite=True)["train"]).classes == ["a", "z"]
