"""`convert --part K/N`, against a plain conversion of the same source."""

import json

import pytest

from fastload import FastloadError, Loader, convert
from tests.commands import FASTLOAD, finished, started
from tests.converters.packing import folder, held, tar, zipped
from tests.pictures import encoded, picture

IMAGES = {f"{name}/{n}.jpg": encoded(picture(n, 16, 16)) for name in ("ant", "cat", "dog") for n in range(12)}
IMAGES["bee/only.jpg"] = IMAGES["ant/0.jpg"]
FLAT = {name.replace("/", ""): content for name, content in IMAGES.items()}


def shards(count):
    """Each holds few classes, so no partition sees them all."""
    groups = [sorted(FLAT)[len(FLAT) * n // count : len(FLAT) * (n + 1) // count] for n in range(count)]
    return {
        f"train-{number:03}.tar": tar(
            {
                member: data
                for name in names
                for member, data in ((name, FLAT[name]), (name[:-3] + "cls", name[:3].encode()))
            }
        )
        for number, names in enumerate(groups)
    }


SOURCES = {
    "folder": IMAGES,
    "splits": {f"{'val' if '1' in name else 'train'}/{name}": content for name, content in IMAGES.items()},
    "zip": {"all.zip": zipped(IMAGES)},
    "tar.gz": {"all.tar.gz": tar(IMAGES, "gz")},
    "table": FLAT | {"metadata.csv": "".join(["file_name,label\n", *(f"{n},{n[:3]}\n" for n in FLAT)]).encode()},
    "many shards": shards(5),
    "few shards": shards(2),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_parts_together_hold_what_a_plain_conversion_does(tmp_path, kind):
    source, whole, parts = folder(tmp_path, SOURCES[kind]), tmp_path / "whole", tmp_path / "parts"
    for number in (2, 3, 1):
        convert(source, out=parts, part=f"{number}/3")
    for split in convert(source, out=whole):
        assert held(parts, split) == held(whole, split)
    assert Loader(parts, batch_size=1).classes == Loader(whole, batch_size=1).classes == ["ant", "bee", "cat", "dog"]


def test_a_python_data_set_in_more_parts_than_it_has_images(tmp_path):
    for number in range(1, 6):
        convert([(picture(n), n) for n in range(3)], out=tmp_path, part=(number, 5))
    assert sorted(next(iter(Loader(tmp_path, batch_size=3))).labels.tolist()) == [0, 1, 2]


def test_side_by_side_and_a_missing_part_is_named(tmp_path):
    source, out = folder(tmp_path, IMAGES), tmp_path / "out"
    with started(*([*FASTLOAD, "convert", source, "--out", out, "--part", f"{k}/4"] for k in (1, 2, 4))) as processes:
        finished(processes)
    with pytest.raises(FastloadError, match=r"part 3 of 4 is missing.*--part 3/4"):
        Loader(out)
    with pytest.raises(FastloadError, match="Part 2 of 4 is already"):
        convert(source, out=out, part="2/4")
    with pytest.raises(FastloadError, match="other data than that of a conversion into 5 parts"):
        convert(source, out=out, part="3/5")
    with pytest.raises(FastloadError, match=r"Parts 1 and 3 .* different options"):
        convert(source, out=out, part="3/4", max_side=8)
    convert(source, out=out, part="3/4", overwrite=True)
    assert held(out).keys() == IMAGES.keys()


@pytest.mark.parametrize("part", ["0/4", "5/4", "3", "1/0", "a/b", "1/100000", (5, 4)])
def test_a_wrong_part_is_refused(tmp_path, part):
    with pytest.raises(FastloadError, match="K counts from 1 to N"):
        convert(tmp_path, part=part)


def test_a_lost_replaced_or_edited_file_is_named(tmp_path):
    source, out = folder(tmp_path, IMAGES), tmp_path / "out"
    first, second = (convert(source, out=out, part=(number, 2))["train"] for number in (1, 2))
    listing = json.loads((out / "fastload.json").read_text())
    (out / "fastload.json").write_text(json.dumps(listing, indent=2), "utf-16")
    assert len(held(out)) == len(IMAGES)
    second.write_bytes(first.read_bytes())
    with pytest.raises(FastloadError, match=f"{second.name} is damaged, or has been replaced"):
        list(Loader(out, batch_size=len(IMAGES)))
    second.unlink()
    with pytest.raises(FastloadError, match=f"lacks {second.name}"):
        Loader(out)
    for edit, message in [({"classes": ["a"]}, "was edited"), ({"version": 99}, "Upgrade fastload")]:
        (out / "fastload.json").write_text(json.dumps(listing | edit))
        with pytest.raises(FastloadError, match=message):
            Loader(out)
