"""Appending one folder of a source gives its images what a whole conversion would."""

import shutil
import zlib

import numpy as np
import pytest

from fastload import Beton, FastloadError, convert
from tests.converters.packing import folder
from tests.pictures import encoded, picture
from tests.rasters import tiff

SPLIT_AND_CLASS = [f"{split}/{name}/1.jpg" for split in ("train", "val") for name in ("cat", "dog")]
BY_TABLE = ["images/1.jpg", "images/2.jpg", "images/3.jpg"]
TABLE = "file,label,split\n1.jpg,cat,train\n2.jpg,dog,train\n3.jpg,dog,test\n"


def tree(place, names, texts=None):
    """Each path has a picture of its own."""
    pictures = {name: encoded(picture(zlib.crc32(name.encode()), 8, 8)) for name in names}
    return folder(place, pictures | {name: text.encode() for name, text in (texts or {}).items()})


@pytest.fixture
def append(tmp_path):
    """It gives the split and the class of each new sample, by its path."""

    def append(source, **options):
        files = convert(source, out=tmp_path / "out", append=True, workers=1, **options)
        return {
            name: (split, beton.classes[label] if (label := beton[place]["label"]) >= 0 else None)
            for split, beton in ((split, Beton(file)) for split, file in files.items())
            for place, name in enumerate(beton.sources())
        }

    return append


@pytest.mark.parametrize("where", ["", "elsewhere"])
@pytest.mark.parametrize(
    "inner", [("train", "val"), ("val", "train"), ("train/cat", "val/dog"), ("val/cat", "train/cat")], ids="+".join
)
def test_namesakes_keep_their_own_splits_and_classes(tmp_path, append, inner, where):
    append(tree(tmp_path, SPLIT_AND_CLASS))
    places = [(*name.split("/"), "cat")[:2] for name in inner]
    source = tree(tmp_path / where, [f"{split}/{name}/2.jpg" for split, name in places])
    assert [list(append(source / name).values()) for name in inner] == [[place] for place in places]
    assert append(source) == {}


@pytest.mark.parametrize("where", ["", "elsewhere"])
def test_the_tiles_of_namesakes_do_too(tmp_path, append, where):
    append(tree(tmp_path, SPLIT_AND_CLASS), tile=8, min_foreground=0)
    source = tree(tmp_path / where, ["train/cat/2.jpg", "val/cat/2.jpg"])
    assert [[*append(source / split).values()] for split in ("train", "val")] == [[("train", "cat")], [("val", "cat")]]


def test_joined_bands_find_their_folder(tmp_path, append):
    def scenes(*names):
        planes = {f"{name}_B{band}.tif": np.full((8, 8), len(name) + band, "u2") for name in names for band in (1, 2)}
        return folder(tmp_path, {name: tiff(values) for name, values in planes.items()})

    append(scenes("train/sea/a", "train/field/b"), bands="*_{band}.tif")
    assert append(scenes("train/forest/c") / "train/forest") == {"train/forest/c.tif": ("train", "forest")}


def test_a_new_class_comes_only_with_its_own_folder(tmp_path, append):
    append(tree(tmp_path, SPLIT_AND_CLASS))
    source = tree(tmp_path, ["train/ant/7.jpg", "train/bee/8.jpg"])
    assert append(source / "train/bee") == {"train/bee/8.jpg": ("train", "bee")}
    assert Beton(next((tmp_path / "out").glob("train-*.beton"))).classes == ["cat", "dog", "bee"]
    assert append(source / "train/ant/7.jpg") == {"train/ant/7.jpg": ("train", "ant")}


@pytest.mark.parametrize("is_named", [False, True])
def test_a_table_above_gives_the_split_and_the_class(tmp_path, append, is_named):
    source = tree(tmp_path, BY_TABLE, {"labels.csv": TABLE})
    append(source, labels=source / "labels.csv" if is_named else None)
    tree(tmp_path, ["images/4.jpg"], {"labels.csv": f"{TABLE}4.jpg,cat,test\n"})
    assert append(source / "images") == {"images/4.jpg": ("test", "cat")}


def test_a_list_above_gives_the_split(tmp_path, append):
    names = [f"images/{name}/{name}{n}.jpg" for name in ("cat", "dog") for n in (1, 2)]
    append(tree(tmp_path, names, {"meta/train.txt": "cat/cat1\ndog/dog1\n", "meta/test.txt": "cat/cat2\ndog/dog2\n"}))
    source = tree(tmp_path, ["images/cat/cat3.jpg"], {"meta/test.txt": "cat/cat2\ndog/dog2\ncat/cat3\n"})
    assert append(source / "images") == {"images/cat/cat3.jpg": ("test", "cat")}


def test_what_was_ignored_stays_out(tmp_path, append):
    append(tree(tmp_path, [*SPLIT_AND_CLASS, "train/junk/3.jpg"]), ignore="/train/junk")
    source = tree(tmp_path, ["train/cat/5.jpg"])
    assert list(append(source / "train")) == ["train/cat/5.jpg"]
    with pytest.raises(FastloadError, match="train/junk gives no image"):
        append(source / "train/junk")
    with pytest.raises(FastloadError, match="--ignore counts from the top"):
        append(source / "train", ignore="/junk")


def test_the_levels_count_from_the_first_source(tmp_path, append):
    append(tree(tmp_path, [f"{a}/{b}/1.jpg" for a in ("photo", "sketch") for b in ("cat", "dog")]), folders="any/class")
    source = tree(tmp_path, ["photo/cat/2.jpg", "paint/dog/2.jpg"])
    with pytest.raises(FastloadError, match="--folders counts from the top"):
        append(source / "photo", folders="class")
    assert append(source / "photo/cat") == {"photo/cat/2.jpg": ("train", "cat")}
    assert append(source / "paint") == {"paint/dog/2.jpg": ("train", "dog")}
    with pytest.raises(FastloadError, match="pass --folders ''"):
        append(other := tree(tmp_path / "elsewhere", ["cat/3.jpg"]))
    assert append(other, folders="") == {"cat/3.jpg": ("train", "cat")}


def test_a_folder_that_repeats_the_layout_is_no_class(tmp_path, append):
    append(tree(tmp_path, ["cat/1.jpg", "dog/1.jpg"]))
    assert append(tree(tmp_path, ["new/dog/2.jpg"]) / "new") == {"dog/2.jpg": ("train", "dog")}


def test_neither_a_known_path_nor_a_stray_class_folder_makes_a_folder_the_source(tmp_path, append):
    append(tree(tmp_path, ["cat/1.jpg", "dog/1.jpg"]))
    downloads = tree(tmp_path / "elsewhere", ["cat/2.jpg", "week2/ant/3.jpg"], {"dog/1.jpg": "other bytes"})
    append(downloads / "cat")
    assert append(downloads / "week2") == {"ant/3.jpg": ("train", "ant")}


def test_it_stops_where_the_split_or_the_class_cannot_be_known(tmp_path, append):
    append(tree(tmp_path, BY_TABLE, {"labels.csv": TABLE}))
    copy = shutil.copytree(tree(tmp_path, ["images/4.jpg"]) / "images", tmp_path / "copy")
    with pytest.raises(FastloadError, match=r"only an inner folder.*Put it back"):
        append(copy)
    ants = tree(tmp_path / "elsewhere", ["ant/5.jpg"]) / "ant"
    with pytest.raises(FastloadError, match=r"nothing gives one to 5\.jpg.*--labels none"):
        append(ants)
    assert append(ants, labels="none") == {"5.jpg": ("train", None)}
