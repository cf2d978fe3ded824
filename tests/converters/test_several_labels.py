"""Several labels an image, in the forms in which public data sets have them."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fastload
from fastload import Beton, CenterCrop, FastloadError, Loader, Supervised, convert
from fastload.beton.inspection import find_damage
from fastload.beton.writer import BetonWriter
from fastload.data.finding import open_data
from fastload.loader.io.image_set import ImageSet
from fastload.storage.cache import Cache
from tests.conftest import require
from tests.converters.packing import folder, tar
from tests.pictures import encoded, picture, use_small_pages

IMAGES = [encoded(picture(seed, 8, 8)) for seed in range(8)]
A, B, C = "cat", "dog", "sea lion"
HAS = [[A], [A, B], [B, C], [C], [A, B, C], [B]]
VECTORS = [[int(name in own) for name in (A, B, C)] for own in HAS]
NUMBERS = [np.flatnonzero(vector).tolist() for vector in VECTORS]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    use_small_pages(monkeypatch)


def table(heading, cells, name="labels.csv", first=0):
    rows = [f"{number}.jpg,{cell}" for number, cell in enumerate(cells, first)]
    images = {f"{number}.jpg": IMAGES[number] for number in range(first, first + len(rows))}
    return {name: "\n".join([f"file,{heading}", *rows]).encode(), **images}


def spelt(separator, names=HAS):
    return [f'"{separator.join(own)}"' for own in names]


def marked(yes="1", no="0"):
    return [",".join(yes if mark else no for mark in vector) for vector in VECTORS]


def parquet(features=None, **columns):
    pyarrow, buffer = require("pyarrow"), io.BytesIO()
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    require("pyarrow.parquet").write_table(pyarrow.table(columns, metadata=metadata), buffer)
    return buffer.getvalue()


def loaded(*places):
    """The classes, and the labels in the order of IMAGES."""
    data = open_data(list(places), Cache())
    labels = ImageSet(data).labels(np.arange(len(data))).tolist()
    assert [data[index]["label"].tolist() for index in range(len(data))] == labels
    stored = (beton.stored_bytes("image", place).tobytes() for beton, place in map(data.find, range(len(data))))
    return data.classes, [own for _, own in sorted(zip(map(IMAGES.index, stored), labels, strict=True))]


def converted(tmp_path, files, **options):
    convert(folder(tmp_path, files), out=tmp_path / "out", **options)
    return loaded(tmp_path / "out")


COLUMNS, SIX = f"{A},{B},{C}", {f"{number}.jpg": IMAGES[number] for number in range(6)}
COCO = {
    "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(6)],
    "categories": [{"id": 7 * number, "name": name} for number, name in enumerate((A, B, C))],
    "annotations": [{"image_id": n, "category_id": 7 * each} for n, own in enumerate(NUMBERS) for each in own * 2],
}
ROWS = "file,label\n" + "".join(f"{number}.jpg,{name}\n" for number, own in enumerate(HAS) for name in own)
RECORDS = "\n".join(json.dumps({"file_name": f"{number}.jpg", "labels": own}) for number, own in enumerate(HAS))
FORMS = {
    "bars": (table("Finding Labels,Age", [f"{own},5" for own in spelt("|")]), {"label_columns": "Finding Labels"}),
    "semicolons": (table("label", spelt("; ")), {}),
    "commas": (table("label", spelt(", ")), {"label_separator": "comma"}),
    "Python's lists": (table("label", [f'"{own}"' for own in HAS]), {}),
    "NumPy's arrays": (table("label", [str(np.array(own)) for own in HAS]), {}),
    "bare lists": (table("label", [f'"[{", ".join(own)}]"' for own in HAS]), {}),
    "JSON's lists": (SIX | {"metadata.jsonl": RECORDS.encode()}, {}),
    "Roboflow's columns": (table(f" {A}, {B}, {C}", marked(" 1", " 0"), "_classes.csv"), {}),
    "named columns": (
        table(f"age,{COLUMNS}", [f"5,{own}" for own in marked("1.0", "0.0")]),
        {"label_columns": COLUMNS},
    ),
    "a run of columns": (table(f"{COLUMNS},age", [f"{own},5" for own in marked()]), {"label_columns": f"{A}..{C}"}),
    "ones and blanks": (table(COLUMNS, marked("TRUE", "")), {}),
    "signs": (table(COLUMNS, marked("1", "-1")), {"minus_one_means": "absent"}),
    "rows": (SIX | {"labels.csv": ROWS.encode()}, {"multi_label": True}),
    "COCO's objects": (SIX | {"instances.json": json.dumps(COCO).encode()}, {"multi_label": True}),
    "WebDataset's records": (
        {
            "s-000.tar": tar(
                {
                    f"{n}.{k}": v
                    for n, own in enumerate(HAS)
                    for k, v in (("jpg", IMAGES[n]), ("json", json.dumps({"labels": own}).encode()))
                }
            )
        },
        {},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_labels(tmp_path, capsys, name):
    files, options = FORMS[name]
    assert converted(tmp_path, files, **options) == ([A, B, C], VECTORS)
    said = capsys.readouterr().err
    assert "each has 1 to 3 of 3 classes" in said and "Warning" not in said


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"labels": HAS}, {}),
        ({"labels": NUMBERS, "features": {"labels": {"feature": {"names": [A, B, C]}}}}, {}),
        (dict(zip((A, B, C), zip(*VECTORS, strict=True), strict=True)), {"label_columns": [C, A, B]}),
    ],
)
def test_parquets_lists_and_columns(tmp_path, columns, options):
    assert converted(tmp_path, {"a.parquet": parquet(image=IMAGES[:6], **columns)}, **options) == ([A, B, C], VECTORS)


@pytest.mark.parametrize("cells", [[f'"{own}"' for own in lists] for lists in (NUMBERS, VECTORS)])
def test_numbers_are_classes_or_a_value_for_each_class(tmp_path, cells):
    assert converted(tmp_path, table("label", cells)) == (["0", "1", "2"], VECTORS)


def test_an_array_with_a_column_for_each_class(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.arange(6, dtype=np.uint8).repeat(64).reshape(6, 8, 8), labels=VECTORS)
    beton = Beton(convert(tmp_path / "a.npz", out=tmp_path / "out")["train"])
    assert sorted((each["image"].max(), each["label"].tolist()) for each in beton) == list(enumerate(VECTORS))


class Named(list):
    classes = (A, B, C)


@pytest.mark.parametrize(
    "dataset",
    [
        Named(zip(IMAGES, HAS, strict=False)),
        Named(zip(IMAGES, NUMBERS, strict=False)),
        Named(zip(IMAGES, torch.tensor(VECTORS).float(), strict=False)),
        [{"image": image, "labels": own} for image, own in zip(IMAGES, HAS, strict=False)],
    ],
)
def test_a_python_data_sets_lists(tmp_path, dataset):
    assert list(Beton(convert(dataset, out=tmp_path)["train"])[0]) == ["image", "label"]
    assert loaded(tmp_path) == ([A, B, C], VECTORS)


def test_an_appended_python_data_set_numbers_the_known_classes(tmp_path):
    convert(Named(zip(IMAGES, HAS[:3], strict=False)), out=tmp_path)
    convert([(IMAGES[3], 2)], out=tmp_path, append=True)
    convert(list(zip(IMAGES[4:], VECTORS[4:], strict=False)), out=tmp_path, append=True)
    assert loaded(tmp_path) == ([A, B, C], VECTORS)


def test_values_to_predict_stay_what_they_are(tmp_path):
    """They have the shape of several labels, and only the last sample shows that they are none."""
    dataset = Named([(IMAGES[0], [0.0, 1.0, 1.0])] * 98 + [(IMAGES[0], [0.0, 0.5, 1.0]), (IMAGES[0], [0.0] * 3)])
    convert(dataset, out=tmp_path)
    assert not fastload.inspect(tmp_path)["multi_label"]
    assert [0, 0.5, 1] in [each["label"].tolist() for each in Beton(tmp_path / "train.beton")]


CHEXPERT = table("Sex,Edema,Mass", ["F,1.0,", "M,-1.0,0.0", "F,0.0,1.0", "M,,"])


@pytest.mark.parametrize(
    ("options", "vectors"),
    [
        ({"minus_one_means": "unknown"}, [[1, -1], [-1, 0], [0, 1], [-1, -1]]),
        ({"minus_one_means": "absent", "blank_means": "absent"}, [[1, 0], [0, 0], [0, 1], [0, 0]]),
        ({"minus_one_means": "present", "blank_means": "unknown"}, [[1, -1], [1, 0], [0, 1], [-1, -1]]),
    ],
)
def test_what_minus_one_and_an_empty_cell_mean(tmp_path, options, vectors):
    assert converted(tmp_path, CHEXPERT, label_columns="Edema,Mass", **options) == (["Edema", "Mass"], vectors)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (CHEXPERT, {"label_columns": "Edema,Mass"}, "line 3 has '-1.0' in the column 'Edema'.*--minus-one-means"),
        (CHEXPERT, {}, "--label-columns Edema,Mass"),
        (CHEXPERT, {"label_columns": "Sex..Mass"}, "line 2 has 'F' in the column 'Sex'"),
        (table("label", spelt(", ")), {}, "--label-separator comma"),
        (table("label", ["a b", "b c", "c a"]), {}, "--label-separator space"),
        (table("tags", ["sea lion", "cat"] * 2), {}, "--label-separator space.*--label-separator none"),
        (FORMS["rows"][0], {}, "line 4: 1.jpg is labelled both.*--multi-label"),
        (table("label", ["[0.9 0.1]", "[0.1 0.9]"]), {}, "have fractions"),
        (table("label", ["[3 4 9 9]", "[0 0 5 7]"]), {}, "all lists are as long.*--multi-label"),
        (table("label", ["['a' 'b']", "['a' ... 'c']"]), {}, "line 3.*no whole list"),
        (table("label", ["[0 1]", "[0 1]"]), {"multi_label": True}, "both classes or only the second"),
        (table("a,a", ["1,1", "0,1"]), {}, "several columns are headed 'a'"),
        (CHEXPERT, {"labels": "none", "multi_label": True}, "--multi-label is about labels"),
    ],
)
def test_what_cannot_be_known_is_asked(tmp_path, files, options, message):
    with pytest.raises(FastloadError, match=message):
        convert(folder(tmp_path, files), out=tmp_path / "out", **options)


def test_chexpert_and_celeba_as_they_are_downloaded(tmp_path):
    paths = [f"{split}/patient{n}/study1/view1.jpg" for n, split in enumerate(["train"] * 3 + ["valid"])]
    rows = [
        f"CheXpert/{path},F,{cells}" for path, cells in zip(paths, ["1.0,", ",-1.0", ",1.0", "0.0,1.0"], strict=True)
    ]
    tables = {
        name: "\n".join(["Path,Sex,No Finding,Mass", *own]).encode()
        for name, own in (("train.csv", rows[:3]), ("valid.csv", rows[3:]))
    }
    options = {"label_columns": "No Finding..Mass", "minus_one_means": "unknown", "blank_means": "absent"}
    found = converted(tmp_path / "a", dict(zip(paths, IMAGES, strict=False)) | tables, group="{group}/*/*", **options)
    assert found == (["Mass", "No Finding"], [[0, 1], [-1, 0], [1, 0]])
    assert Beton(tmp_path / "a/out/val.beton")[0]["label"].tolist() == [1, 0]
    files = {f"{number}.jpg": IMAGES[number] for number in range(3)}
    files["list_attr.txt"] = b"3\r\n5_o_Clock Young \r\n0.jpg -1 -1\r\n1.jpg  1  1\r\n2.jpg -1  1\r\n"
    found = converted(tmp_path / "b", files, labels="list_attr.txt", minus_one_means="absent")
    assert found == (["5_o_Clock", "Young"], [[0, 0], [1, 1], [0, 1]])


def test_spaces_part_tags_when_told(tmp_path):
    files = table("tags", ["haze primary", "clear", "[]", ""], "train_v2.csv")
    expected = [[0, 1, 1], [1, 0, 0], [0, 0, 0], [-1, -1, -1]]
    assert converted(tmp_path, files, label_separator="space") == (["clear", "haze", "primary"], expected)


@pytest.mark.parametrize(
    ("files", "options", "classes"),
    [
        (table("a,b", ["1,0", "0,1", ","]), {}, ["a", "b"]),
        (table("a,b", ["1,-1", "-1,1"]), {"minus_one_means": "absent"}, ["a", "b"]),
        (table("label", ["['a']", "['b']"]), {}, ["a", "b"]),
        (table("label", ["a|b", "c"]), {"label_separator": "none"}, ["a|b", "c"]),
        (
            table("label", ["red fox", "red ant", "grey fox", "grey ant"]),
            {},
            ["grey ant", "grey fox", "red ant", "red fox"],
        ),
        (table("label", ['"tench, Tinca tinca"', "[other]", "|"]), {}, ["[other]", "tench, Tinca tinca", "|"]),
    ],
)
def test_single_classes_stay_single(tmp_path, files, options, classes):
    beton = Beton(convert(folder(tmp_path, files), out=tmp_path / "out", **options)["train"])
    assert (beton.classes, type(beton[0]["label"])) == (classes, int)


def test_lists_in_a_table_that_gives_no_labels_stop_nothing(tmp_path):
    files = table("bbox", ["[0.5 0.1]", "[0.2 0.9]"], "objects.csv")
    assert Beton(convert(folder(tmp_path, files), out=tmp_path / "out")["train"]).classes == []


def test_an_empty_column_is_named_and_can_be_made_a_class(tmp_path, capsys):
    source = folder(tmp_path, table(f"{COLUMNS},yak", [f"{cells}," for cells in marked()]))
    assert "yak" not in Beton(convert(source, out=tmp_path / "out")["train"]).classes
    assert "no class unless --label-columns names it: 'yak'" in capsys.readouterr().err
    assert "yak" in Beton(convert(source, out=tmp_path / "all", label_columns=f"{COLUMNS},yak")["train"]).classes


def test_an_option_without_effect_is_named(tmp_path, capsys):
    converted(tmp_path, table("label", spelt("|")), minus_one_means="absent")
    assert "--minus-one-means was not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (("label", ["b|c", "c", ""]), ("label", ["a|b", "c"]), [[1, 1, 0], [0, 1, 0], [-1] * 3, [1, 0, 1], [0, 1, 0]]),
        (
            ("b,c", ["1,1", "0,1", ","]),
            ("a,b", ["1,0", "0,1"]),
            [[1, 1, -1], [0, 1, -1], [-1] * 3, [0, -1, 1], [1, -1, 0]],
        ),
    ],
)
def test_a_new_class_is_absent_from_old_lists_and_unknown_to_old_columns(tmp_path, old, new, expected):
    convert(folder(tmp_path / "old", table(*old)), out=tmp_path / "out")
    convert(folder(tmp_path / "new", table(*new, first=3)), out=tmp_path / "out", append=True)
    assert loaded(tmp_path / "out") == (["b", "c", "a"], expected)


def test_appending_names_changed_labels_and_keeps_single_classes_single(tmp_path, capsys):
    converted(tmp_path, table("label", ["a|b", "b"]))
    converted(tmp_path, table("label", ["b|a", "a|b"]), append=True)
    assert "holds 1 image with another class: 1.jpg" in capsys.readouterr().err
    convert(folder(tmp_path, table("a,b", ["1,0", "0,1"])), out=tmp_path / "single")
    with pytest.raises(FastloadError, match=r"one class for each image, and 2\.jpg has several"):
        convert(folder(tmp_path, table("a,b", ["1,0", "0,1", "1,1"])), out=tmp_path / "single", append=True)
    added = convert(folder(tmp_path, table("a,b", ["1,0", "0,1", "0,0"])), out=tmp_path / "single", append=True)
    assert Beton(added["train"])[0]["label"] == -1


def test_parts_that_see_different_classes_equal_a_whole_conversion(tmp_path):
    """The first shard has only one class, and no list."""
    shards = {
        f"{n}.parquet": parquet(image=IMAGES[a:b], labels=HAS[a:b]) for n, (a, b) in enumerate([(0, 1), (1, 2), (2, 6)])
    }
    for number in (1, 2, 3):
        convert(folder(tmp_path, shards), out=tmp_path / "out", part=(number, 3))
    assert loaded(tmp_path / "out") == ([A, B, C], VECTORS)


def test_a_data_set_says_nothing_about_anothers_classes(tmp_path):
    convert(folder(tmp_path / "a", table("label", ["a|b", "b"])), out=tmp_path / "several")
    convert(folder(tmp_path / "b", {"c/2.jpg": IMAGES[2], "b/3.jpg": IMAGES[3]}), out=tmp_path / "single")
    convert(IMAGES[4:5], out=tmp_path / "none")
    expected = [[1, 1, -1], [0, 1, -1], [-1, 0, 1], [-1, 1, 0], [-1, -1, -1]]
    places = [tmp_path / name for name in ("several", "single", "none")]
    assert loaded(*places) == (["a", "b", "c"], expected)
    [batch] = loader = Loader(places, recipe=CenterCrop(size=8), batch_size=5)
    assert batch.labels.dtype == torch.float32
    assert batch.labels.tolist() == [loader.beton[index]["label"].tolist() for index in batch.indices]


def test_mixing_never_blends_an_unknown_label(tmp_path):
    converted(tmp_path, table("a,b", ["1,", "0,1"]), blank_means="unknown")
    [batch] = Loader(tmp_path / "out", recipe=Supervised(size=8, mixup=1), batch_size=2)
    assert batch.labels[:, 1].tolist() == [-1, -1] and 0 < batch.labels[0, 0] < 1


def test_an_interrupted_conversion_resumes_to_the_same_bytes(tmp_path, monkeypatch, capsys):
    source, finish = folder(tmp_path, table("label", spelt("|"))), BetonWriter.finish
    whole = convert(source, out=tmp_path / "whole")["train"]

    def interrupt(writer):
        finish(writer)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BetonWriter, "finish", interrupt)
        convert(source, out=tmp_path / "out")
    assert convert(source, out=tmp_path / "out")["train"].read_bytes() == whole.read_bytes()
    assert "resumed after 6" in capsys.readouterr().err


def test_inspect_counts_the_labels(tmp_path):
    converted(tmp_path, CHEXPERT, label_columns="Edema,Mass", minus_one_means="unknown")
    assert fastload.inspect(tmp_path / "out")["labels"]["label"] == {
        "unlabelled": 1,
        "distinct": 2,
        "per_class": {"min": 1, "median": 1, "max": 1},
        "per_image": {"min": 0, "median": 1, "max": 1},
        "unknown": 2,
    }


def test_what_was_stored_still_opens(tmp_path):
    """It has catalogs of version 5 and a list of version 3: a part from columns, and then one from lists."""
    with tarfile.open(Path(__file__).parents[1] / "data/stored/several-labels-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    data = open_data(tmp_path / "out", Cache())
    assert not [problem for part in data.parts for problem in find_damage(part.whole(), int)]
    labels = {data.source(index): data[index]["label"].tolist() for index in range(len(data))}
    assert (data.classes, labels) == (["b", "c", "a"], {"0.jpg": [1, 1, -1], "1.jpg": [0, -1, -1], "2.jpg": [1, 0, 1]})
