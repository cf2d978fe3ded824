"""`--group`: no group lies on both sides of a split."""

import json
from collections import defaultdict

import numpy as np
import pytest

from fastload import FastloadError, convert
from fastload.data.finding import open_data
from fastload.evaluation.splitting import open_splits
from fastload.storage.cache import Cache
from tests.converters.packing import folder, tar
from tests.converters.stored import names_in
from tests.converters.test_several_labels import parquet
from tests.pictures import encoded, picture, use_small_pages

PATIENTS, VISITS = 12, 4
IMAGES = [encoded(picture(seed, 16, 16)) for seed in range(PATIENTS * VISITS)]
PATIENT_OF = [number // VISITS for number in range(len(IMAGES))]
NAMES = [f"{'ab'[number % 2]}/p{patient}_{number}.jpg" for number, patient in enumerate(PATIENT_OF)]
FILES = dict(zip(NAMES, IMAGES, strict=True))


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    use_small_pages(monkeypatch)


def patients(spelling="{:03}"):
    rows = (f"{name},{spelling.format(patient)}" for name, patient in zip(NAMES, PATIENT_OF, strict=True))
    return {"meta.csv": "\n".join(["path,Patient ID", *rows]).encode()}


def assert_whole_patients(out, patient_of=lambda name: name.partition("_")[0].rpartition("/")[2]):
    sides = defaultdict(set)
    for split, names in names_in(out).items():
        for name in names:
            sides[patient_of(name)].add(split)
    assert len(sides) == PATIENTS and {frozenset(own) for own in sides.values()} == {
        frozenset(["train"]),
        frozenset(["val"]),
    }


@pytest.mark.parametrize(
    "options", [{"group": "patient_id"}, {"group": "{group}_*"}, {"group": r"(p\d+)_"}, {"group": r"p\d+", "tile": 8}]
)
def test_a_fraction_takes_whole_groups(tmp_path, options):
    files = FILES | (patients() if options["group"] == "patient_id" else {})
    convert(folder(tmp_path, files), out=tmp_path / "out", val_fraction=0.4, **options)
    assert_whole_patients(tmp_path / "out")


@pytest.mark.parametrize("kind", ["parquet", "tar", "npz", "python"])
def test_groups_from_other_sources(tmp_path, kind):
    source, number_in = tmp_path / "in", lambda name: int(name.rpartition("/")[2].removesuffix(".jpg"))
    if kind == "parquet":
        folder(tmp_path, {"a.parquet": parquet(image=IMAGES, patient=list(map(str, PATIENT_OF)))})
    elif kind == "tar":
        records = {f"{n}.json": json.dumps({"patient": patient}).encode() for n, patient in enumerate(PATIENT_OF)}
        folder(tmp_path, {"a.tar": tar({f"{n}.jpg": image for n, image in enumerate(IMAGES)} | records)})
    elif kind == "npz":
        np.savez(source := tmp_path / "a.npz", images=np.zeros((len(IMAGES), 8, 8), np.uint8), patient=PATIENT_OF)
    else:
        source = [{"image": image, "patient": np.int64(own)} for image, own in zip(IMAGES, PATIENT_OF, strict=True)]
    convert(source, out=tmp_path / "out", val_fraction=0.4, group="patient")
    assert_whole_patients(tmp_path / "out", lambda name: PATIENT_OF[number_in(name)])


def test_parts_hold_out_the_same_groups_and_number_them_alike(tmp_path):
    source, options = folder(tmp_path, FILES), {"val_fraction": 0.4, "group": "{group}_*"}
    convert(source, out=tmp_path / "whole", **options)
    for number in (1, 2):
        convert(source, out=tmp_path / "out", part=(number, 2), **options)
    assert names_in(tmp_path / "out") == names_in(tmp_path / "whole")
    data = open_data(tmp_path / "out", Cache())
    patient_of = [PATIENT_OF[NAMES.index(data.source(index))] for index in range(len(data))]
    groups = data.groups(np.arange(len(data)))
    assert np.array_equal(np.equal.outer(groups, groups), np.equal.outer(patient_of, patient_of))


def test_appended_images_join_their_group_whatever_their_folder_says(tmp_path):
    """The first images have splits of their own, and a spreadsheet has saved the table anew."""
    first = {f"{'val' if PATIENT_OF[n] < 3 else 'train'}/{NAMES[n]}": IMAGES[n] for n in range(len(IMAGES)) if n % 4}
    convert(folder(tmp_path / "old", first | patients()), out=tmp_path / "out", group="Patient ID")
    later = {name: FILES[name] for name in NAMES[::4]}
    convert(folder(tmp_path / "new", later | patients("{}.0")), out=tmp_path / "out", append=True)
    assert_whole_patients(tmp_path / "out")
    assert sum(map(len, names_in(tmp_path / "out").values())) == len(IMAGES)


def test_groups_cannot_begin_on_appending(tmp_path):
    convert(folder(tmp_path, FILES), out=tmp_path / "out")
    with pytest.raises(FastloadError, match="was made without --group"):
        convert(tmp_path / "in", out=tmp_path / "out", append=True, group="{group}_*")


def test_eval_holds_out_whole_groups(tmp_path):
    convert(folder(tmp_path, FILES), out=tmp_path / "out", group="{group}_*")
    voters, queries = (
        {PATIENT_OF[NAMES.index(side.images.data.source(index))] for index in side.indices}
        for side in open_splits(tmp_path / "out", Cache())
    )
    assert voters and queries and voters.isdisjoint(queries)


def test_an_image_without_a_group_is_named_and_stands_alone(tmp_path, capsys):
    files = {"p1_a.jpg": IMAGES[0], "p1_b.jpg": IMAGES[1], "x.jpg": IMAGES[2], "y.jpg": IMAGES[3]}
    convert(folder(tmp_path, files), out=tmp_path / "out", group="{group}_*", quiet=True)
    assert "no group to 2 images, which may then lie in any split: x.jpg, y.jpg" in capsys.readouterr().err
    assert len(set(open_data(tmp_path / "out", Cache()).groups(np.arange(4)))) == 3


DIVIDED = {"train/p1_0.jpg": IMAGES[0], "train/p2_0.jpg": IMAGES[1], "test/p1_1.jpg": IMAGES[2]}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (DIVIDED, {"group": "{group}_*"}, r"divide 1 group: 'p1'.*train/p1_0\.jpg in train and test/p1_1\.jpg in test"),
        (DIVIDED, {"group": "{group}_*", "part": "1/3"}, "divide 1 group"),
        (DIVIDED, {"group": "{group}-*"}, "gives no image a group"),
        (DIVIDED, {"group": "(p"}, "nor a regular expression"),
        (FILES | patients(), {"group": "patient"}, "is no column.*'Patient ID'"),
        (DIVIDED | {"a.csv": b"file,id\np2_0.jpg,x\np2_0.jpg,y"}, {"group": "id"}, "Line 3.*already in 'x'"),
    ],
)
def test_what_would_part_a_group_is_refused(tmp_path, files, options, message):
    with pytest.raises(FastloadError, match=message):
        convert(folder(tmp_path, files), out=tmp_path / "out", **options)


def test_copies_that_the_sources_splits_part_are_named(tmp_path, capsys):
    files = {"a.rf.1.jpg": IMAGES[0], "a.rf.2.jpg": IMAGES[1], "val.txt": b"a.rf.2.jpg"}
    convert(folder(tmp_path, files), out=tmp_path / "out", quiet=True)
    assert "own splits divide 1 group: 'a'" in capsys.readouterr().err
