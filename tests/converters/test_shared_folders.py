"""Scans that share a folder may be of one patient, so no hold-out divides them unless the user says that it may."""

import re

import pytest

from fastload import FastloadError, convert
from fastload.evaluation.splitting import open_splits
from fastload.storage.cache import Cache
from tests.conftest import require
from tests.converters.stored import names_in
from tests.volumes import anatomy, nifti, stored_as, write_files

KINDS = ("t1", "t2", "flair")


@pytest.fixture
def add(tmp_path):
    """Puts scans into the source, and converts it. Gives the folders that then lie in both train and val."""
    require("nibabel")
    written = []

    def run(paths, **options):
        scans = {path: nifti(*stored_as(anatomy(seed=len(written) + n))) for n, path in enumerate(paths)}
        written.extend(paths)
        convert(write_files(tmp_path / "in", scans), out=tmp_path / "out", slices=1, **options)
        sides = names_in(tmp_path / "out")
        return folders_of(sides["train"]) & folders_of(sides.get("val", ()))

    return run


def folders_of(names):
    return {name.rpartition("/")[0] for name in names}


def scans_of(patients, kinds=KINDS):
    return [f"p{patient}/{kind}.nii.gz" for patient in patients for kind in kinds]


@pytest.mark.parametrize("append", [False, True])
def test_holding_out_asks_whether_a_folder_is_a_patient(add, append):
    with pytest.raises(FastloadError, match="could divide 8 folders"):
        add(scans_of(range(8)), val_fraction=0.4, labels="none", append=append)
    again = {"val_fraction": 0.4, "overwrite": True}
    assert not add([], labels="none", group="{group}/*", **again)
    assert add([], labels="none", group="(.+)", **again)


def test_many_small_folders_are_asked_about_though_they_are_read_as_classes(add):
    with pytest.raises(FastloadError, match="could divide 8 folders"):
        add(scans_of(range(8)), val_fraction=0.4)
    assert not add([], val_fraction=0.4, group="{group}/*")


def test_a_damaged_scan_is_not_counted_in_the_share(add, tmp_path, capsys):
    write_files(tmp_path / "in", {"p0/cut.nii.gz": nifti(*stored_as(anatomy()))[:400]})
    add(scans_of(range(8)), val_fraction=0.4, group="(.+)")
    assert " of 24 images as val" in capsys.readouterr().err


def test_a_folder_is_asked_about_though_its_scans_differ_in_their_labels(add, tmp_path):
    paths = scans_of(range(8), KINDS[:2])
    (table := tmp_path / "labels.csv").write_text(
        "path,label\n" + "".join(f"{path},{'sick' if 't1' in path else 'well'}\n" for path in paths)
    )
    with pytest.raises(FastloadError, match="could divide 8 folders"):
        add(paths, val_fraction=0.4, labels=table)


def test_appending_asks_once_a_new_scan_joins_a_stored_one(add, tmp_path):
    add(scans_of(range(8), ["t1"]), val_fraction=0.5, labels="none")
    assert not add(scans_of([8], ["t1"]), append=True)
    before = names_in(tmp_path / "out")
    with pytest.raises(FastloadError, match=r"(?s)divide 8 folders.*--slices 1 --val-fraction 0.5 --group"):
        add(scans_of(range(8), ["t2"]), append=True)
    assert names_in(tmp_path / "out") == before
    assert add([], append=True, group="(.+)")
    add(scans_of([0], ["flair"]), append=True)  # The answer is remembered.
    assert sum(map(len, names_in(tmp_path / "out").values())) == 18


def test_appending_to_the_folders_of_classes_asks_nothing(add):
    assert add(scans_of(range(4), "abcdef"), val_fraction=0.4)
    assert add(scans_of(range(4), ["dwi"]), append=True)


@pytest.mark.parametrize(
    ("layouts", "pattern"),
    [
        (["{kind}"], "{group}/*"),
        (["{kind}/scan"], "{group}/*/*"),
        (["{kind}", "later/{kind}"], "/*/{group}/**"),
    ],
)
def test_the_suggested_pattern_keeps_patients_whole_at_any_depth(add, tmp_path, layouts, pattern):
    scans = [layout.format(kind=kind) for layout in layouts for kind in KINDS[:2]]
    paths = [f"{('sick', 'well')[n % 2]}/p{n}/{scan}.nii.gz" for n in range(12) for scan in scans]
    with pytest.raises(FastloadError, match=f"could divide 12 folders.* --group '{re.escape(pattern)}'"):
        add(paths, val_fraction=0.5, folders="class")
    add([], val_fraction=0.5, folders="class", group=pattern)
    train, val = ({name.split("/")[1] for name in names} for names in names_in(tmp_path / "out").values())
    assert train and val and not train & val


def test_every_part_asks_though_it_has_at_most_one_scan_of_a_patient(add, tmp_path):
    options = {"val_fraction": 0.4, "labels": "none"}
    with pytest.raises(FastloadError, match="could divide 8 folders"):
        add(scans_of(range(8)), part=(1, 6), **options)
    for number in range(2, 7):
        with pytest.raises(FastloadError, match="could divide 8 folders"):
            add([], part=(number, 6), **options)


@pytest.mark.parametrize(
    ("options", "advice"), [({}, "could divide 1 folder.*the top folder"), ({"group": "{group}/*"}, "folder above it")]
)
def test_a_patients_folder_from_elsewhere_is_not_appended_as_a_stranger(add, tmp_path, options, advice):
    add(scans_of(range(8), ["t1"]), val_fraction=0.5, labels="none", **options)
    source = write_files(tmp_path / "away/deeper/p3", {"t2.nii.gz": nifti(*stored_as(anatomy(seed=99)))})
    with pytest.raises(FastloadError, match=advice):
        convert(source, out=tmp_path / "out", append=True)


def test_eval_asks_before_it_holds_out_and_goes_by_the_answer(add, tmp_path):
    def divided_folders():
        voters, queries = (
            folders_of(beton.source(place) for beton, place in map(images.data.find, indices.tolist()))
            for images, indices in open_splits(tmp_path / "out", Cache())
        )
        return voters & queries

    add([f"{label}/{label}-{path}" for label in ("sick", "well") for path in scans_of(range(8))], folders="class")
    with pytest.raises(FastloadError, match="holding one out could divide 16 folders"):
        divided_folders()
    add([], folders="class", group="{group}/*", overwrite=True)
    assert not divided_folders()
    add([], folders="class", group="(.+)", overwrite=True)
    assert divided_folders()
