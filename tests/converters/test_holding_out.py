"""`--val-fraction`: a sample's side depends on nothing but its key."""

import re
from dataclasses import replace

import pytest

from fastload import FastloadError, convert
from fastload.converters import convert as pipeline
from fastload.converters.write.splits import HoldOut
from fastload.evaluation.splitting import open_splits
from fastload.storage.cache import Cache
from tests.converters.packing import folder, zipped
from tests.converters.stored import names_in
from tests.pictures import encoded, picture

FILES = {f"{'ab'[n % 2]}/{n}.jpg": encoded(picture(n, 8, 8)) for n in range(80)}


def first(count):
    return dict(list(FILES.items())[:count])


def sides(source, out, **options):
    convert(source, out=out, **{"val_fraction": 0.2} | options)
    return {name: split for split, names in names_in(out).items() for name in names}


@pytest.fixture
def in_groups(monkeypatch):
    """The source says that the files of each ten numbers are copies of one photograph."""
    original = pipeline.open_source

    def open_source(*arguments):
        source = original(*arguments)
        grouped = {s: [i._replace(group=i.name[2:-5] or "0") for i in items] for s, items in source.splits.items()}
        return replace(source, splits=grouped)

    monkeypatch.setattr(pipeline, "open_source", open_source)


def test_the_rule_never_changes_and_gives_its_share():
    """Models have been trained on splits that it drew."""
    rule = HoldOut(0.2)
    assert [n for n in range(20) if rule.takes(f"cat/{n}.jpg")] == [1, 9]
    assert sum(rule.takes(f"{n % 1000}/{n // 1000}.png") for n in range(10_000)) == pytest.approx(2000, abs=120)
    assert {rule._draw(key) for key in ("café/1.jpg", "x/train/cafe\u0301/1.PNG")} == {rule._draw("café/1")}


def test_a_sample_keeps_its_side_as_the_folder_grows_or_is_named_otherwise(tmp_path, capsys):
    early = sides(folder(tmp_path, first(50)), tmp_path / "early")
    assert f"Held out {list(early.values()).count('val')} of 50 images as val" in capsys.readouterr().err
    late = sides(source := folder(tmp_path, FILES), tmp_path / "late")
    assert early.items() < late.items()
    assert sides(source, tmp_path / "unlabelled", labels="none") == late
    (tmp_path / "all.zip").write_bytes(zipped({f"photos/train/{name}": content for name, content in FILES.items()}))
    assert sides(tmp_path / "all.zip", tmp_path / "zip") == {f"photos/train/{n}": side for n, side in late.items()}


def test_paths_that_all_end_alike_are_divided_too(tmp_path):
    source = folder(tmp_path, {f"{name[:-4]}/images/scan.jpg": content for name, content in FILES.items()})
    assert 8 <= list(sides(source, tmp_path / "out", labels="none").values()).count("val") <= 24


def test_patients_with_the_same_file_names_keep_their_sides_as_more_come(tmp_path):
    earlier = {}
    for patients in (1, 2, 4):
        files = {f"p{n // 20}/images/s{n % 20}.jpg": content for n, content in enumerate(first(20 * patients).values())}
        later = sides(folder(tmp_path, files), tmp_path / str(patients), labels="none")
        assert earlier.items() < later.items()
        earlier = later
    assert len({HoldOut(0.2)._draw(f"{above}images/1.jpg") for above in ("", "train/", "x/train/")}) == 1


@pytest.mark.parametrize("own_names", [0, 30])
def test_paths_that_share_too_few_draws_are_refused(tmp_path, own_names):
    side = next(name for name in map(str, range(99)) if HoldOut(0.2).takes(f"left/{name}.jpg"))
    names = (f"{'ab'[n % 2]}/p{n}/left/{f'own{n}' if n < own_names else side}.jpg" for n in range(80))
    source = folder(tmp_path, dict(zip(names, FILES.values(), strict=True)))
    with pytest.raises(FastloadError, match=f"end alike: {80 - own_names} in left/{side}.*val folder"):
        sides(source, tmp_path / "out", folders="class")
    convert(source, out=tmp_path / "out", folders="class")
    with pytest.raises(FastloadError, match="end alike"):
        open_splits(tmp_path / "out", Cache())


def test_an_empty_split_is_refused_with_a_share_that_works(tmp_path):
    source = folder(tmp_path, first(4))
    with pytest.raises(FastloadError, match="of 4 images leaves a split empty") as error:
        sides(source, tmp_path / "out", val_fraction=0.001)
    for share in re.search(r"from ([\d.]+) to ([\d.]+),", str(error.value)).groups():
        assert len(set(sides(source, tmp_path / share, val_fraction=float(share)).values())) == 2
    convert(source, out=tmp_path / "parts", val_fraction=0.001, part="1/2")
    with pytest.raises(FastloadError, match=r"leaves a split of .* empty"):
        convert(source, out=tmp_path / "parts", val_fraction=0.001, part="2/2")


def test_classes_that_lack_a_side_are_named(tmp_path, capsys):
    lone = next(f"c{n}" for n in range(99) if HoldOut(0.2).takes(f"c{n}/0.jpg"))
    sides(folder(tmp_path, first(30) | {f"{lone}/0.jpg": FILES["a/0.jpg"]}), tmp_path / "out", quiet=True)
    assert f"all images of 1 class are held out: {lone}" in capsys.readouterr().err


@pytest.mark.parametrize("grouped", [False, True])
def test_eval_holds_out_what_convert_would(tmp_path, grouped, request):
    if grouped:
        request.getfixturevalue("in_groups")
    expected = sides(source := folder(tmp_path, FILES), tmp_path / "divided")
    convert(source, out=tmp_path / "plain")
    _, (images, queries) = open_splits(tmp_path / "plain", Cache())
    assert {images.data.source(index) for index in queries} == {n for n, side in expected.items() if side == "val"}
    assert not grouped or len(queries) % 10 == 0


def test_a_new_member_goes_to_its_group_whatever_the_fraction_says(tmp_path, in_groups):
    convert(folder(tmp_path, {n: content for n, content in FILES.items() if n.endswith("0.jpg")}), out=tmp_path / "out")
    later = folder(tmp_path / "later", {name: content for name, content in FILES.items() if name.endswith("1.jpg")})
    assert set(sides(later, tmp_path / "out", append=True, val_fraction=0.9).values()) == {"train"}
