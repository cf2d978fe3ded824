"""A source that writes only `samples` and `read` gets all that the built-in ones have."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from fastload import Beton, FastloadError, convert
from fastload.beton import writer
from fastload.beton.layout import Field, Kind
from fastload.beton.writer import BetonWriter
from fastload.converters.source import Item, Record
from fastload.converters.sources import registry
from fastload.converters.sources.file_source import FileSource
from tests.commands import finished, started
from tests.converters.packing import files_in, folder
from tests.converters.stored import names_in, samples_in
from tests.pictures import encoded, picture

EXAMPLE = Path(__file__).parents[2] / "docs/examples/pack_source.py"
JPEGS = [encoded(picture(seed)) for seed in range(40)]


class Films(FileSource):
    """Like a video, a file gives many samples, and its folder gives their class."""

    name, suffixes, is_tree = "films", (".film",), True
    fields = (Field("second", Kind.INT),)

    def samples(self):
        return (Item(f"{path}#t={second}", key=[second], group=path) for path in self.paths for second in range(4))

    def read(self, item):
        return Record(np.full((8, 8, 3), item.key[0], np.uint8), encode_fields=lambda _: {"second": item.key[0]})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "SOURCES", [runpy.run_path(EXAMPLE)["PackSource"], Films, *registry.SOURCES])


def pack(numbers, **keys):
    heads = [{"name": f"{n}.jpg", "label": ["owl", "ant"][n % 2], "bytes": len(JPEGS[n])} for n in numbers]
    heads = [head | {key: of(n) for key, of in keys.items()} for n, head in zip(numbers, heads, strict=True)]
    return b"".join(json.dumps(head).encode() + b"\n" + JPEGS[n] for n, head in zip(numbers, heads, strict=True))


def films(tmp_path):
    return folder(tmp_path, {f"{kind}/{number}.film": b"frames" for kind in ("cat", "dog") for number in range(12)})


def interrupt(monkeypatch, source, out):
    add = BetonWriter.add

    def add_a_few(self, *arguments):
        if self.count == 9:
            raise KeyboardInterrupt
        add(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BetonWriter, "add", add_a_few)
        patch.setattr(writer, "_GATHERED_BYTES", 0)  # Otherwise these small images would not have reached the disk.
        convert(source, out=out)


def test_the_command_line_and_python_store_each_image_in_its_split_with_its_class(tmp_path):
    (tmp_path / "birds.pack").write_bytes(pack(range(20), split=lambda n: "validation" if n < 6 else "train"))
    with started([sys.executable, EXAMPLE, "convert", "birds.pack"], cwd=tmp_path) as process:
        [(_, told)] = finished(process)
    assert "Read birds.pack as packs. train: 14 images, labels from the files; val: 6 images" in told
    files = convert(tmp_path / "birds.pack", out=tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "betons/birds")
    for split, numbers in (("val", range(6)), ("train", range(6, 20))):
        beton = Beton(files[split])
        order = [JPEGS.index(beton.stored_bytes("image", place).tobytes()) for place in range(len(beton))]
        assert sorted(order) == list(numbers) != order
        assert [beton.classes[beton[place]["label"]] for place in range(len(beton))] == [
            ["owl", "ant"][n % 2] for n in order
        ]


def test_a_damaged_sample_is_skipped_and_other_files_are_named(tmp_path, capsys):
    source = folder(tmp_path, {"a.pack": pack(range(4))[:-1], "b.pack": pack([4]), "cover.jpg": JPEGS[9]})
    convert(source, out=tmp_path / "out")
    assert names_in(tmp_path / "out") == {"train": ["a.pack/0.jpg", "a.pack/1.jpg", "a.pack/2.jpg", "b.pack/4.jpg"]}
    assert (tmp_path / "out/skipped.txt").read_text() == "a.pack/3.jpg: its pack ends early\n"
    assert "Left unused: cover.jpg." in capsys.readouterr().err


def test_a_split_of_an_unknown_name_is_refused(tmp_path):
    with pytest.raises(FastloadError, match=r"a\.pack/0\.jpg is in the split 'gallery'"):
        convert(folder(tmp_path, {"a.pack": pack([0], split=lambda _: "gallery")}), out=tmp_path / "out")


def test_a_group_is_held_out_whole(tmp_path):
    source = folder(tmp_path, {"a.pack": pack(range(40), photographer=lambda n: f"p{n // 4}")})
    convert(source, out=tmp_path / "out", val_fraction=0.4)
    sides = [{int(Path(name).stem) // 4 for name in names} for names in names_in(tmp_path / "out").values()]
    assert len(sides) == 2 and sides[0].isdisjoint(sides[1])


def test_it_resumes_and_is_appended_to(tmp_path, monkeypatch, capsys):
    source, out = folder(tmp_path, {"a.pack": pack(range(20))}), tmp_path / "out"
    interrupt(monkeypatch, source, out)
    convert(source, out=out)
    assert "resumed after 9" in capsys.readouterr().err
    convert(source, out=tmp_path / "at once")
    assert files_in(out) == files_in(tmp_path / "at once")
    (source / "b.pack").write_bytes(pack(range(18, 23)))
    [added] = convert(source, out=out, append=True).values()
    assert sorted(Beton(added).sources()) == [f"b.pack/{n}.jpg" for n in range(18, 23)]


def test_parts_together_hold_every_sample_once(tmp_path):
    source = folder(tmp_path, {"a.pack": pack(range(20))})
    for number in (1, 2):
        convert(source, out=tmp_path / "out", part=(number, 2))
    assert names_in(tmp_path / "out") == {"train": sorted(f"a.pack/{n}.jpg" for n in range(20))}


def test_folders_label_the_samples_of_a_file_and_the_file_stays_in_one_split(tmp_path):
    files = convert(films(tmp_path), out=tmp_path / "out", val_fraction=0.3)
    assert Beton(files["train"]).classes == ["cat", "dog"]
    train, val = ({name.partition("#")[0] for name in names} for names in names_in(tmp_path / "out").values())
    assert train.isdisjoint(val) and len(train | val) == 24
    assert all(sample["label"] == name.startswith("dog") for name, sample in samples_in(tmp_path / "out"))


def test_fields_are_stored_also_after_an_interruption(tmp_path, monkeypatch):
    interrupt(monkeypatch, source := films(tmp_path), tmp_path / "out")
    convert(source, out=tmp_path / "out")
    assert [sample["second"] for _, sample in samples_in(tmp_path / "out")] == [0, 1, 2, 3] * 24


def test_labels_that_come_with_reading_survive_an_interruption(tmp_path, monkeypatch, capsys):
    class Unindexed(Films):
        is_tree, fields, classes = False, (), ("a", "b", "c", "d")

        def read(self, item):
            return Record(JPEGS[0], label=item.key[0])

    registry.SOURCES.insert(0, Unindexed)
    interrupt(monkeypatch, source := films(tmp_path), tmp_path / "out")
    convert(source, out=tmp_path / "out")
    assert "resumed after 9" in capsys.readouterr().err
    assert [sample["label"] for _, sample in samples_in(tmp_path / "out")] == [0, 1, 2, 3] * 24


@pytest.mark.parametrize(
    ("changes", "content", "message"),
    [
        ({"name": "same"}, JPEGS[0], "gave the name 'same' twice"),
        ({"group": 7}, JPEGS[0], "name and any group are strings"),
        ({"label": 2}, JPEGS[0], "include 2, and the source names only 2 classes"),
        ({}, Record(JPEGS[0], label=2), "the label 2, which is no place"),
        ({}, None, "gave a NoneType"),
        ({}, np.zeros((3, 32, 32), np.uint8), r"shape \(3, 32, 32\)"),
        ({}, np.zeros(3072, np.uint8), r"shape \(3072,\)"),
    ],
    ids=["name", "group", "label", "label read", "nothing", "colours first", "flat"],
)
def test_a_mistake_in_a_source_stops_the_conversion(tmp_path, changes, content, message):
    class Mistaken(FileSource):
        name, suffixes, classes = "films", (".film",), ("a", "b")

        def samples(self):
            return (Item(path, label=0)._replace(**changes) for path in self.paths)

        def read(self, item):
            return content

    registry.SOURCES.insert(0, Mistaken)
    with pytest.raises(FastloadError, match=message):
        convert(films(tmp_path), out=tmp_path / "out")
    assert not list(tmp_path.glob("out/*.beton"))
