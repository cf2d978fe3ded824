"""What folder levels, columns and lists mean, in the layouts of public data sets.

Each case lists its images with the split and the class that their makers document. A case that cannot be known has the
words of the question, and the options that answer it.
"""

import unicodedata
import zipfile
import zlib
from typing import NamedTuple

import pytest

from fastload import Beton, FastloadError, convert
from fastload.converters.labels.names import UnclearLayoutError
from tests.converters.packing import folder, held, zipped
from tests.pictures import encoded, picture

JPEG, PNG = encoded(picture(0, 8, 8)), encoded(picture(0, 8, 8), "PNG")
LEFT_OUT = None
NFD = unicodedata.normalize("NFD", "été")


class Case(NamedTuple):
    images: dict  # Each path has "SPLIT", "SPLIT CLASS" or LEFT_OUT.
    tables: dict = {}  # noqa: RUF012
    question: str = ""
    answer: dict = {}  # noqa: RUF012


def each(pattern, meaning, classes="ab", count=2):
    """Fills in {c} and {n} for every class and number."""
    return {pattern.format(c=c, n=n): meaning and meaning.format(c=c, n=n) for c in classes for n in range(count)}


def flat(*meanings, pattern="{}.jpg"):
    return {pattern.format(number): meaning for number, meaning in enumerate(meanings)}


AB = flat("train a", "train b", "train a", "train b")
HELD = flat("train a", "train b", "val a", "test b")
PETS = ("cat", "dog")

KNOWN = {
    "initials": Case(
        {"a/alley/1.jpg": "train alley", "a/arena/hockey/1.jpg": "train arena/hockey", "b/barn/1.jpg": "train barn"}
    ),
    "initials in splits": Case(
        {"train/a/alley/1.jpg": "train alley", "train/b/barn/1.jpg": "train barn", "val/b/barn/1.jpg": "val barn"}
    ),
    "letters as classes": Case(each("{c}/{c}{n}.jpg", "train {c}", "AB")),
    "digits as classes": Case(each("{c}/{c}000000{n}.jpg", "train {c}", "01")),
    "download parts": Case(each("images_00{n}/images/{c}{n}.jpg", "train")),
    "parts around classes": Case(each("part{n}/{c}/1.jpg", "train {c}", PETS)),
    "hash prefixes": Case(each("{c}/{n}/{c}{n}f3e9a1.jpg", "train", "0a")),
    "thousands": Case(each("0{c}000/0{c}00{n}.jpg", "train", "01")),
    "a wrapper": Case(each("PetImages/{c}/{n}.jpg", "train {c}")),
    "one class": Case({"cat/1.jpg": "train cat"}),
    "only images": Case({"images/1.jpg": "train"}),
    "clips inside classes": Case(each("{c}/clip{n}/1.jpg", "train {c}", PETS)),
    "splits inside classes": Case(each("{c}/train/{n}.jpg", "train {c}", "abc") | each("{c}/test/{n}.jpg", "test {c}")),
    "splits in each part": Case(
        each("part{n}/train/{c}/1.jpg", "train {c}") | each("part{n}/val/{c}/1.jpg", "val {c}")
    ),
    "valid and invalid": Case(each("{c}/{n}.jpg", "train {c}", ["valid", "invalid"])),
    "two Unicode forms": Case(
        {"train/été/1.jpg": "train été", "train/a/1.jpg": "train a", f"val/{NFD}/1.jpg": "val été"}
    ),
    "masks in each class": Case(each("{c}/images/{n}.png", "train {c}") | each("{c}/masks/{n}.png", LEFT_OUT)),
    "masks by suffix": Case(
        each("{c}/{c} ({n}).png", "train {c}") | each("{c}/{c} ({n})_mask.png", LEFT_OUT) | {"a/a (0)_mask_1.png": None}
    ),
    "Carvana": Case(
        each("train/{c}{n}.jpg", "train") | each("test/t{c}{n}.jpg", "test") | each("train_masks/{c}{n}_mask.png", None)
    ),
    "VOC": Case(
        flat("train", "train", "val", pattern="JPEGImages/2007_{}.jpg") | {"SegmentationClass/2007_0.png": LEFT_OUT},
        {"ImageSets/train.txt": "2007_0\n2007_1\n", "ImageSets/val.txt": "2007_2\n", "Annotations/2007_0.xml": "<a/>"},
    ),
    "Cityscapes": Case(
        each("leftImg8bit/{c}/ulm/ulm_{n}_leftImg8bit.png", "{c} ulm", ["train", "val"])
        | each("gtFine/{c}/ulm/ulm_{n}_gtFine_color.png", LEFT_OUT, ["train", "val"])
    ),
    "people in masks": Case(each("{c}/{n}.jpg", "train {c}", ["with_mask", "without_mask"])),
    "a class called mask": Case(each("{c}/{n}.png", "train {c}", ["mask", "nomask", "gas_mask"])),
    "Food-101": Case(
        each("images/{c}/{n}.jpg", "train {c}") | each("images/{c}/9{n}.jpg", "test {c}"),
        {
            "meta/train.txt": "a/0\na/1\nb/0\nb/1\n",
            "meta/test.txt": "a/90\na/91\nb/90\nb/91\n",
            "meta/test.json": '{"a": ["a/90"]}',
            "meta/labels.txt": "A\nB\n",
        },
    ),
    "a list of only the held-out images": Case(flat("train", "train", "val"), {"val.txt": "2.jpg\n"}),
    "lists with labels": Case(
        HELD, {"train.txt": "0.jpg a\n1.jpg b\n", "val.txt": "2.jpg a\n", "test_labels.csv": "file,label\n3.jpg,b\n"}
    ),
    "lists that number the folders in their own order": Case(
        each("train/{c}/{n}.jpg", "train {c}", count=1) | {"val/x.jpg": "val b", "val/y.jpg": "val a"},
        {"train.txt": "a/0.jpg 1\nb/0.jpg 0\n", "val.txt": "x.jpg 0\ny.jpg 1\n"},
    ),
    "a split column": Case(HELD, {"t.csv": "name,label,split\n0,a,train\n1,b,Train\n2,a,dev\n3,b,TEST\n"}),
    "a split column of any name": Case(HELD, {"t.csv": "name,label,x\n0,a,train\n1,b,train\n2,a,valid\n3,b,test\n"}),
    "fastai's flag": Case(flat("train a", "val a"), {"t.csv": "path,label,is_valid\n0.jpg,a,False\n1.jpg,a,True\n"}),
    "ArtBench": Case(
        each("{c}/0.jpg", "train {c}") | each("{c}/1.jpg", "test {c}"),
        {"t.csv": "name,artist,label,split\n0.jpg,x,a,train\n0.jpg,y,b,train\n1.jpg,z,a,test\n1.jpg,x,b,test\n"},
    ),
    "Kaggle": Case(
        flat("train a", "train b", "train a", "train b", pattern="train/{}.jpg")
        | flat("test", "test", pattern="test/{}.jpg"),
        {"trainLabels.csv": "id,breed\n0,a\n1,b\n2,a\n3,b\n", "sample_submission.csv": "id,label\n0,a\n1,a\n"},
    ),
    "one-hot": Case(
        AB, {"_classes.csv": "filename, a, b, c\n0.jpg, 1, 0, 0\n1.jpg, 0, 1, 0\n2.jpg,1,0,0\n3.jpg,0,1.0,0\n"}
    ),
    "one-hot with a class called target": Case(
        flat("train target", "train b"), {"t.csv": "file,target,b\n0.jpg,1,0\n1.jpg,0,1\n"}
    ),
    "lost zeros": Case(flat("train a", "train b", pattern="{:05}.jpg"), {"labels.csv": "id,label\n0,a\n1.0,b\n"}),
    "row numbers": Case(AB, {"labels.csv": "Unnamed: 0,id,kind\n1,0,a\n0,1,b\n3,2,a\n2,3,b\n"}),
    "row numbers without a heading": Case(AB, {"labels.csv": "0,1.jpg,b\n1,0.jpg,a\n2,3.jpg,b\n3,2.jpg,a\n"}),
    "row numbers as ids": Case(AB, {"labels.csv": ",label\n0,a\n1,b\n2,a\n3,b\n"}),
    "signs": Case(flat("train -1", "train 1"), {"labels.csv": "file,Smiling\n0.jpg,-1\n1.jpg,1\n"}),
    "symbols": Case(
        flat("train \u211d", "train R", "train x²", "train |"),
        {"labels.csv": "file,label\n0.jpg,\u211d\n1.jpg,R\n2.jpg,x²\n3.jpg,|\n"},
    ),
    "names with spaces and commas": Case(
        flat("train sea lion", "train lion", "train sea", "train tench, Tinca tinca"),
        {"labels.tsv": "0.jpg\tsea lion\n1.jpg\tlion\n2.jpg\tsea\n3.jpg\ttench, Tinca tinca\n"},
    ),
    "serial numbers": Case(flat(*["test"] * 12, "train"), {"test.txt": "".join(f"{n} {n + 101}\n" for n in range(12))}),
    **{
        f"the folders {train} and {other}": Case({f"{train}/1.jpg": "train", f"{other}/2.jpg": split})
        for train, other, split in [
            ("train", "eval", "val"),
            ("trainval", "test", "test"),
            ("imagesTr", "imagesTs", "test"),
        ]
    },
    **{
        f"the lists {train} and {other}": Case(
            flat("train a", "train b", f"{split} a", f"{split} b"),
            {train: "0.jpg a\n1.jpg b\n", other: "2.jpg a\n3.jpg b\n"},
        )
        for train, other, split in [
            ("train.csv", "dev.csv", "val"),
            ("trainlist01.txt", "testlist01.txt", "test"),
            ("trainval.txt", "holdout.txt", "test"),
            ("lists/train/files.txt", "lists/test/files.txt", "test"),
            ("train.lst", "minival.lst", "val"),
        ]
    },
    "a column called test": Case(flat("train 0", "test 1"), {"t.csv": "f,label,test\n0.jpg,0,False\n1.jpg,1,True\n"}),
    "a one-hot class called train": Case(
        flat("train bus", "train train"), {"t.csv": "f,bus,train\n0.jpg,1,0\n1.jpg,0,1\n"}
    ),
    "JSON by split": Case(flat("train", "test"), {"dataset.json": '{"train": ["0.jpg"],\n"test": ["1.jpg"]}'}),
    "JSON by path": Case(flat("train a", "train b"), {"labels.json": '{"0.jpg": "a", "1.jpg": "b"}'}),
    "Karpathy's JSON": Case(
        flat("train", "val"),
        {"d.json": '{"images": [{"filename": "0.jpg", "split": "train"}, {"filename": "1.jpg", "split": "val"}]}'},
    ),
    "the path last": Case(flat("train", "test"), {"test.txt": "id kind path\n7 x 1.jpg\n"}),
    "wrappers and a cover": Case(each("Data/images/{c}/{n}.jpg", "train {c}") | {"cover.jpg": "train"}),
    "splits in the files' names": Case({"train_1.png": "train", "testA_1.png": "test", "Test_2.png": "test"}),
    "two columns of numbers": Case(
        flat("train 2", "train 1"), {"train.csv": "patient_id,image_id,target\n1,0,2.000000\n0,1,1.000000\n"}
    ),
    "albums": Case(each("{c}/{n}.jpg", "train {c}", ["Paris", "Driving test", "Train trip"])),
    "a class called annotations": Case(each("{c}/{c}_x{n}.png", "train {c}", ["annotations", "figures", "tables"])),
    "a column of masks": Case(
        flat("train", "train", "train", "train"),
        {"metadata.csv": "file,mask\n0.jpg,m0.gif\n1.jpg,m1.gif\n2.jpg,\n3.jpg,\n"},
    ),
    "a list of the classes": Case(
        each("{c}/{n}.jpg", "train {c}", count=20), {"classes.csv": "id,name\n0,a\n1,b\n", "notes.csv": b"caf\xe9,1\n"}
    ),
}

UNKNOWN = {
    "domains and classes": Case(
        each("photo/{c}/{n}.jpg", "train {c}", PETS) | each("sketch/{c}/{n}.jpg", "train {c}", PETS),
        question="--folders any/class for the second",
        answer={"folders": "any/class"},
    ),
    "classes far inside, and a stray figure": Case(
        each("candle/Data/{c}/{n}.jpg", "train {c}", PETS, 6) | {"docs/figure.png": "train"},
        question="--folders any/any/class for the second",
        answer={"folders": "any/any/class"},
    ),
    "patients and classes": Case(
        each("train/1025{c}/{n}/1.jpg", "train {n}", "34") | {"val/10259/1/1.jpg": "val 1"},
        question="--folders split/any/class for the second",
        answer={"folders": "split/any/class"},
    ),
    "parts": Case(each("part{n}/{c}.jpg", "train"), question="if not, --folders any", answer={"folders": "any"}),
    "files by initial": Case(each("{c}/{c}x{n}.jpg", "train"), question="only group files", answer={"folders": "any"}),
    "a lone test folder": Case(
        each("{c}/{n}.jpg", "train {c}", ["control", "test"]), question="--folders class", answer={"folders": "class"}
    ),
    "splits that are not named alike": Case(
        each("train_256/{c}/1.jpg", "train {c}") | each("val_large/{c}/1.jpg", "val {c}"),
        question="--folders split/class",
        answer={"folders": "split/class"},
    ),
    "masks beside a folder of any name": Case(
        each("CXR_png/{n}.png", "train CXR_png") | each("Ground Truth/{n}.png", LEFT_OUT),
        question="--ignore 'Ground Truth'",
        answer={"ignore": "Ground Truth"},
    ),
    "CHASE": Case(
        each("{n}L.jpg", "train") | each("{n}L_1stHO.png", LEFT_OUT),
        question="named after an image",
        answer={"ignore": "*.png"},
    ),
    "a copy of the whole inside it": Case(
        each("flowers/{c}/1.jpg", "train {c}") | each("flowers/flowers/{c}/1.jpg", LEFT_OUT),
        question="--ignore /flowers/flowers",
        answer={"ignore": "/flowers/flowers"},
    ),
    "several lists of labels for each split": Case(
        flat("train a", "train b", "test a", "test b"),
        {
            "variant_train.txt": "0 a\n1 b\n",
            "variant_test.txt": "2 a\n3 b\n",
            "family_train.txt": "0 x\n1 x\n",
            "family_test.txt": "2 x\n3 x\n",
        },
        "Choose one table with --labels",
        {"labels": "variant_train.txt"},
    ),
    "tags": Case(
        flat(*["train"] * 4),
        {"train.csv": "name,tags\n0,haze primary\n1,clear\n2,haze primary\n3,clear\n"},
        "several labels",
        {"labels": "none"},
    ),
    "a folder beside the splits": Case(
        {"train/other/1.jpg": "train other", "test/1.jpg": "test", "other/1.jpg": LEFT_OUT},
        question="--ignore /other",
        answer={"ignore": "/other"},
    ),
    "folds": Case(
        {"fold1/train/1.jpg": "train", "fold1/val/2.jpg": "val", "fold2/train/2.jpg": None, "fold2/val/1.jpg": None},
        question="look like folds",
        answer={"ignore": ["fold2"]},
    ),
    "lists of folds": Case(
        flat("train", "test"),
        {"train1.txt": "0.jpg", "test1.txt": "1.jpg", "train2.txt": "1.jpg", "test2.txt": "0.jpg"},
        "--ignore test2.txt --ignore train2.txt",
        {"ignore": ["test2.txt", "train2.txt"]},
    ),
    "depth maps": Case(
        each("images/{n}.png", "train") | each("depth/{n}.png", LEFT_OUT),
        question="--ignore depth",
        answer={"ignore": "depth"},
    ),
    "twins": Case(
        each("{n}.jpg", "train") | each("{n}.png", LEFT_OUT), question=r"--ignore '\*.png'", answer={"ignore": "*.png"}
    ),
    "portraits with and without a mask": Case(
        each("{c}{n}.jpg", "train") | each("{c}{n}_mask.jpg", "train"),
        question="--masks none",
        answer={"masks": "none"},
    ),
    "numbered splits": Case(
        flat("train", "test"),
        {"eval_partition.csv": "image_id,partition\n0.jpg,0\n1.jpg,2\n"},
        "--split-column partition:train,val,test",
        {"split_column": "partition:train,val,test"},
    ),
    "two split columns": Case(
        flat("test", "train"),
        {"t.csv": "file,split1,split2\n0.jpg,train,test\n1.jpg,test,train\n"},
        "--split-column",
        {"split_column": "split2"},
    ),
    "numbered splits without a heading": Case(
        each("{c}/{c}0.jpg", "train {c}") | each("{c}/{c}1.jpg", "val {c}"),
        {"list_eval_partition.txt": "a0.jpg 0\na1.jpg 1\nb0.jpg 0\nb1.jpg 1\n"},
        "seems to hold images out",
        {"split_column": "2:train,val,test"},
    ),
    "measurements": Case(
        flat("train", "train"), {"t.csv": "file,target\n0.jpg,0.37\n1.jpg,0.52\n"}, "measurements", {"labels": "none"}
    ),
    "splits by ids": Case(
        flat("train", pattern="a{}.jpg"),
        {"train_test_split.txt": "1 0\n"},
        "--ignore train_test_split.txt",
        {"ignore": "train_test_split.txt"},
    ),
    "labels in a spreadsheet": Case(flat("train"), {"labels.xlsx": b"PK\3\4"}, "--labels none", {"labels": "none"}),
    "several columns": Case(
        AB,
        {"t.csv": "file,dx,sex\n0.jpg,a,f\n1.jpg,b,f\n2.jpg,a,m\n3.jpg,b,m\n"},
        "--label-columns dx",
        {"label_columns": "dx"},
    ),
    "one-hot among other columns": Case(
        AB,
        {"t.csv": "file,age,a,b\n0.jpg,30,1,0\n1.jpg,41,0,1\n2.jpg,52,1,0\n3.jpg,63,0,1\n"},
        "--label-columns a,b",
        {"label_columns": ["a", "b"]},
    ),
    "one-hot with a bad cell": Case(
        flat(*["train"] * 4),
        {"t.csv": "file,a,b\n0.jpg,1.0E+00,0\n1.jpg,0,1\n2.jpg,1,#REF!\n3.jpg,0,1\n"},
        "line 4 has '#REF!' in the column 'b'",
        {"labels": "none"},
    ),
    "a broken line in a table of any name": Case(
        flat("train", "train"),
        {"train.jsonl": '{"file": "0.jpg", "label": "a"}\n{"file": "1.jpg"\n'},
        "line 2 is not a JSON object",
        {"ignore": "train.jsonl"},
    ),
    "broken JSON": Case(
        flat("train"), {"d.json": '{"train": [], "test": ["0.jpg",]}'}, "not valid JSON", {"ignore": "d.json"}
    ),
    "PH2": Case(
        each("I{n}/I{n}.png", "train I{n}") | each("I{n}/lesion/I{n}_lesion.png", LEFT_OUT),
        question=r"--ignore '\*_lesion.png'",
        answer={"ignore": "*_lesion.png"},
    ),
    "a held-out list of any name": Case(
        flat("train", "train"),
        {"train.txt": "0.jpg\n", "query.txt": "1.jpg\n"},
        "query.txt lists images that train.txt does not",
        {"ignore": "query.txt"},
    ),
    "empty metadata": Case(flat("train"), {"metadata.csv": ""}, "metadata.csv", {"ignore": "metadata.csv"}),
    "CelebA's attributes": Case(
        flat("train -1", "train 1", "train 1", "train -1"),
        {"attribute_labels.txt": "4\nSmiling Young\n0.jpg -1  1\n1.jpg  1  1\n2.jpg  1 -1\n3.jpg -1 -1\n"},
        "--label-columns Smiling",
        {"label_columns": "Smiling"},
    ),
    **{
        f"labels joined by {separator!r}": Case(
            flat(*["train"] * 4),
            {"labels.tsv": f"f\tlabel\n0.jpg\ta\n1.jpg\tb\n2.jpg\ta{separator}b\n3.jpg\tb{separator}a\n"},
            "line 4 has several labels",
            {"labels": "none"},
        )
        for separator in (", ", " ")
    },
    "a bad label in the metadata": Case(
        flat(*["train"] * 4),
        {"metadata.csv": "file_name,label\n0.jpg,0\n1.jpg,1\n2.jpg,2\n3.jpg,tow\n"},
        "line 5: 'tow'",
        {"ignore": "metadata.csv"},
    ),
    "metadata of other images": Case(
        flat("train"), {"metadata.csv": "file_name,label\nx.jpg,a\n"}, "metadata.csv", {"ignore": "metadata.csv"}
    ),
    "a table against the folders": Case(
        {"a/0.jpg": "train x", "a/1.jpg": "train y", "b/2.jpg": "train y"},
        {"t.csv": "file,label\n0.jpg,x\n1.jpg,y\n2.jpg,y\n"},
        "--labels t.csv",
        {"labels": "t.csv"},
    ),
    "a legacy encoding": Case(
        flat("train кот", "train пёс"),
        {"labels.csv": "0.jpg,кот\n1.jpg,пёс\n".encode("cp1251")},
        "line 1 is not Unicode",
        {"labels_encoding": "cp1251"},
    ),
}


def files_of(case):
    tables = {name: text.encode() if isinstance(text, str) else text for name, text in case.tables.items()}
    return {name: PNG if name.endswith(".png") else JPEG for name in case.images} | tables


def stored(source, out, **options):
    found = {}
    for split, path in convert(source, out=out, workers=1, **options).items():
        beton = Beton(path)
        for index, sample in enumerate(beton):
            found[beton.source(index)] = f"{split} {[*beton.classes, ''][sample['label']]}".strip()
    return found


def expected(case, prefix=""):
    return {prefix + name: meaning for name, meaning in case.images.items() if meaning}


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_layout_needs_no_flag(tmp_path, name):
    case = KNOWN[name]
    assert stored(folder(tmp_path, files_of(case)), tmp_path / "out") == expected(case)
    (tmp_path / "set.zip").write_bytes(zipped({f"set/{path}": content for path, content in files_of(case).items()}))
    assert stored(tmp_path / "set.zip", tmp_path / "zipped") == expected(case, "set/")


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_doubt_stops_with_the_flag_that_settles_it(tmp_path, name):
    case = UNKNOWN[name]
    source = folder(tmp_path, files_of(case))
    with pytest.raises(UnclearLayoutError, match=case.question):
        convert(source, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert stored(source, tmp_path / "out", **case.answer) == expected(case)


@pytest.mark.parametrize("name", ["Food-101", "a split column", "masks in each class", "VOC"])
def test_splits_and_masks_hold_without_labels(tmp_path, name):
    splits = {path: meaning.split()[0] for path, meaning in expected(KNOWN[name]).items()}
    assert stored(folder(tmp_path, files_of(KNOWN[name])), tmp_path / "out", labels="none") == splits


@pytest.mark.parametrize("masks", ["{c}/masks/{n}.png", "{c}/images/{n}_mask.png"])
def test_parts_see_the_same_masks_and_lists(tmp_path, masks):
    images = each("{c}/images/{n}.png", "train {c}", count=30)
    source = folder(tmp_path, files_of(Case(images | each(masks, LEFT_OUT, count=30))))
    for number in (1, 2, 3):
        convert(source, out=tmp_path / "out", part=(number, 3), workers=1)
    assert held(tmp_path / "out") == {name: name[0] for name in images}


def test_a_named_table_outside_the_source_brings_its_other_splits(tmp_path):
    tables = {"meta/train.csv": "0.jpg,a\n1.jpg,b\n", "meta/val.csv": "2.jpg,a\n", "meta/test.csv": "3.jpg,b\n"}
    root = folder(tmp_path, files_of(Case({f"images/{name}": "" for name in HELD}, tables)))
    assert stored(root / "images", tmp_path / "out", labels=root / "meta/train.csv") == HELD


def test_appending_joins_a_class_that_was_stored_in_the_other_unicode_form(tmp_path):
    samples = type("Samples", (list,), {"classes": ["a", NFD]})([(picture(1), 0), (picture(2), 1)])
    convert(samples, out=tmp_path / "out")
    convert(folder(tmp_path, {"été/1.jpg": JPEG}), out=tmp_path / "out", append=True)
    assert held(tmp_path / "out") == {"0": "a", "1": NFD, "été/1.jpg": NFD}


def test_a_part_asks_about_masks_whose_images_are_in_other_parts(tmp_path):
    source = folder(tmp_path, files_of(Case(each("{n}.png", "", count=60) | each("{n}_lesion.png", "", count=60))))
    with pytest.raises(UnclearLayoutError, match="named after an image"):
        convert(source, out=tmp_path / "out", part="1/4")


def test_the_plan_is_printed(tmp_path, capsys):
    case = KNOWN["Food-101"]
    stored(folder(tmp_path, files_of(case)), tmp_path / "out", ignore="nothing")
    said = capsys.readouterr().err
    for line in (
        "Folders at level 1 (images): neither splits nor classes.",
        "Folders at level 2 (a, b): the classes.",
        "meta/test.txt names 4 images; its name: the split.",
        "--ignore nothing fits no file",
    ):
        assert line in said
    assert "meta/labels.txt" in said.partition("Left unused")[2]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([726821, 180543, 52479], ["52479", "180543", "726821"]),
        ([2021, 1999, -1], ["1999", "2021"]),
        ([-2, 0, 2], ["-2", "0", "2"]),
        ([2, -1, 0], ["0", "1", "2"]),
    ],
)
def test_only_plausible_numbers_are_class_numbers(tmp_path, labels, classes):
    table = "".join(f"{n}.jpg,{label}\n" for n, label in enumerate(labels))
    found = stored(folder(tmp_path, files_of(Case(flat(*"abc"), {"labels.csv": table}))), tmp_path / "out")
    assert found == flat(*(f"train {label}".removesuffix(" -1") for label in labels))
    assert Beton(tmp_path / "out/train.beton").classes == classes


def test_roboflows_copies_stay_together(tmp_path):
    images = {f"a/photo{n}_jpg.rf.{n * 7919 + copy:032x}.jpg": "" for n in range(20) for copy in range(3)}
    found = stored(folder(tmp_path, files_of(Case(images))), tmp_path / "out", val_fraction=0.3)
    sides = {(name.partition(".rf.")[0], meaning) for name, meaning in found.items()}
    assert (len(sides), {meaning for _, meaning in sides}) == (20, {"train a", "val a"})


@pytest.mark.parametrize("option", [{"label_columns": "kind"}, {"split_column": "kind"}, {"folders": "any/class"}])
def test_a_flag_that_fits_nothing_is_an_error(tmp_path, option):
    with pytest.raises(FastloadError, match=r"kind|No table has|no image lies that deep"):
        convert(folder(tmp_path, files_of(KNOWN["a split column"])), out=tmp_path / "out", **option)


def legacy_zip(path, names, encoding, with_unicode_field=False):
    """Python writes UTF-8 with its flag, so the names are written as placeholders of the same length first."""
    encodings = {bytes([ord("A") + n]) * len(name.encode(encoding)): name for n, name in enumerate(names)}
    with zipfile.ZipFile(path, "w") as archive:
        for placeholder, name in encodings.items():
            info = zipfile.ZipInfo(placeholder.decode())
            field = b"\1" + zlib.crc32(name.encode(encoding)).to_bytes(4, "little") + name.encode()
            info.extra = b"up" + len(field).to_bytes(2, "little") + field if with_unicode_field else b""
            archive.writestr(info, JPEG)
    content = path.read_bytes()
    for placeholder, name in encodings.items():
        content = content.replace(placeholder, name.encode(encoding))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("encoding", "classes"), [("gbk", ["苹果", "香蕉"]), ("cp932", ["表", "猫"]), ("cp850", "äö")])
def test_a_zip_in_a_code_page(tmp_path, encoding, classes):
    images = each("{c}/image{n}.jpg", "train {c}", classes)
    source = legacy_zip(tmp_path / "a.zip", images, encoding)
    with pytest.raises(UnclearLayoutError, match="--zip-encoding"):
        convert(source, out=tmp_path / "out")
    assert stored(source, tmp_path / "out", zip_encoding=encoding) == images
    assert stored(legacy_zip(source, images, encoding, with_unicode_field=True), tmp_path / "again") == images
