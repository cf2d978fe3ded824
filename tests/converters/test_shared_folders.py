"""Scans that share a folder may be of one patient, so no hold-out divides them unless the user says that it may."""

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
    assert add([], **again)  # The folders are classes here.


def test_a_damaged_scan_is_not_counted_in_the_share(add, tmp_path, capsys):
    write_files(tmp_path / "in", {"p0/cut.nii.gz": nifti(*stored_as(anatomy()))[:400]})
    add(scans_of(range(8)), val_fraction=0.4)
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
    with pytest.raises(FastloadError, match=r"could divide 8 folders.*convert all files again"):
        add(scans_of(range(8), ["t2"]), append=True)
    assert names_in(tmp_path / "out") == before
    assert add([], append=True, group="(.+)")
    add(scans_of([0], ["flair"]), append=True)  # The answer is remembered.
    assert sum(map(len, names_in(tmp_path / "out").values())) == 18


def test_appending_to_the_folders_of_classes_asks_nothing(add):
    add(scans_of(range(4)), val_fraction=0.4)
    assert add(scans_of(range(4), ["dwi"]), append=True)


@pytest.mark.parametrize(("options", "is_divided"), [({}, False), ({"group": "(.+)"}, True)])
def test_eval_keeps_a_folder_whole_unless_each_file_was_said_to_stand_alone(add, tmp_path, options, is_divided):
    paths = [f"{label}/{label}-{path}" for label in ("sick", "well") for path in scans_of(range(8))]
    add(paths, folders="class", **options)
    voters, queries = (
        folders_of(beton.source(place) for beton, place in map(images.data.find, indices.tolist()))
        for images, indices in open_splits(tmp_path / "out", Cache())
    )
    assert queries and bool(voters & queries) == is_divided
