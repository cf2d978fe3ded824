import shutil
import signal
import sys

import pytest

from fastload import Beton, CenterCrop, FastloadError, Loader, convert
from tests.commands import finished, started
from tests.converters.packing import MISHAP, files_in, folder, held
from tests.pictures import encoded, picture, write_tree

FIRST = [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(15)]
LATER = [f"{name}/later{n}.jpg" for name in ("ant", "dog") for n in range(10)]


def by_folder(names):
    return {name: name.partition("/")[0] for name in names}


@pytest.fixture
def grown(tmp_path):
    """A source that has gained images, and a class that sorts first, since it was converted."""
    convert(write_tree(tmp_path / "in", FIRST), out=tmp_path / "out")
    return write_tree(tmp_path / "in", FIRST + LATER), tmp_path / "out"


def test_only_new_images_are_added_and_classes_keep_their_numbers(grown):
    source, out = grown
    before = files_in(out)
    added = convert(source, out=out, append=True)
    assert sorted(map(Beton(added["train"]).source, range(20))) == sorted(LATER)
    assert (held(out), Loader(out, batch_size=1).classes) == (by_folder(FIRST + LATER), ["cat", "dog", "ant"])
    after = files_in(out)
    assert before.items() < after.items()
    assert (convert(source, out=out, append=True), files_in(out)) == ({}, after)


def test_a_folder_inside_or_around_the_first_source_adds_nothing_twice(tmp_path):
    source = write_tree(tmp_path / "in", [f"{split}/{name}" for split in ("train", "val") for name in FIRST[::5]])
    convert(source, out=tmp_path / "whole")
    assert convert(source / "val", out=tmp_path / "whole", append=True) == {}
    convert(source / "train", out=tmp_path / "half")
    assert list(convert(source, out=tmp_path / "half", append=True)) == ["val"]


def test_the_source_may_hold_only_the_new_images_or_have_moved(grown, tmp_path):
    source, out = grown
    shutil.copytree(source, tmp_path / "week2", ignore=shutil.ignore_patterns("[0-9]*"))
    convert(tmp_path / "week2", out=out, append=True)
    assert held(out) == by_folder(FIRST + LATER)
    assert convert(source.rename(tmp_path / "moved"), out=out, append=True) == {}


@pytest.mark.parametrize("options", [{}, {"max_side": 48}, {"format": "raw"}])
def test_another_picture_under_a_known_path_is_added(tmp_path, options):
    convert(source := write_tree(tmp_path / "in", FIRST), out=tmp_path / "out", **options)
    (source / "cat/3.jpg").write_bytes(encoded(picture(99)))
    added = Beton(convert(source, out=tmp_path / "out", append=True, **options)["train"])
    assert (len(added), added.source(0)) == (1, "cat/3.jpg")


@pytest.mark.parametrize(("first", "later"), [(["-1", "1"], ["-1", "-1"]), (["5", "9", "72000"], ["5", "9"])])
def test_numbers_that_name_known_classes_are_those_classes(tmp_path, first, later):
    for start, labels in ((0, first), (10, later)):
        rows = {f"{n}.jpg": label for n, label in enumerate(labels, start)}
        table = "file,label\n" + "".join(f"{name},{label}\n" for name, label in rows.items())
        files = {name: encoded(picture(n, 8, 8)) for n, name in enumerate(rows, start)} | {"labels.csv": table.encode()}
        added = Beton(convert(folder(tmp_path / str(start), files), out=tmp_path / "out", append=True)["train"])
        assert added.classes == first
        assert {name: added[place]["label"] for place, name in enumerate(added.sources())} == {
            name: first.index(label) for name, label in rows.items()
        }


def test_a_kill_leaves_the_data_set_as_it_was(grown, tmp_path):
    source, out = grown
    convert(source, out=shutil.copytree(out, tmp_path / "unbroken"), append=True)
    with started(
        [sys.executable, "-c", MISHAP, "add", 12, "SIGKILL", "convert", source, "--out", out, "--append"]
    ) as run:
        finished(run, -signal.SIGKILL)
    assert held(out) == by_folder(FIRST)
    convert(source, out=out, append=True)
    assert files_in(out) == files_in(tmp_path / "unbroken")


def test_a_loader_keeps_its_data_until_it_is_told_to_add_the_new(grown, caplog):
    source, out = grown
    options = {"recipe": CenterCrop(size=8), "batch_size": 5, "order": "random"}
    running = Loader(out, **options)
    batches = iter(running)
    next(batches)
    state = running.state_dict()
    convert(source, out=out, append=True)
    rest = [batch.indices.tolist() for batch in batches]
    resumed = Loader(out, **options)
    resumed.load_state_dict(state)
    assert ([batch.indices.tolist() for batch in resumed], len(rest), resumed.classes) == (rest, 5, ["cat", "dog"])
    assert "has gained 20 images" in caplog.text
    resumed.load_state_dict(state, add_new_data=True)
    assert sorted(index for batch in resumed for index in batch.indices.tolist()) == list(range(50))


def test_overwriting_removes_the_parts(grown):
    source, out = grown
    convert(source, out=out, append=True)
    with pytest.raises(FastloadError, match="--overwrite to replace it or --append"):
        convert(source, out=out)
    convert(source, out=out, overwrite=True)
    assert (sorted(files_in(out)), held(out)) == ([".lock", "train.beton"], by_folder(FIRST + LATER))


def test_samples_with_other_fields_are_refused(tmp_path):
    convert([{"image": picture(n), "label": 0, "weight": 0.5} for n in range(3)], out=tmp_path)
    with pytest.raises(FastloadError, match="differ in their fields: weight"):
        convert([(picture(n), 0) for n in range(3, 6)], out=tmp_path, append=True)
    convert([{"image": picture(n), "label": 1, "weight": 1.5} for n in range(3, 6)], out=tmp_path, append=True)
    [batch] = Loader(tmp_path, recipe=CenterCrop(), fields=["weight"])
    assert batch.fields["weight"].tolist() == [0.5] * 3 + [1.5] * 3
