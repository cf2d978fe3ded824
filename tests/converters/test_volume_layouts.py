"""`--slices` with labels, groups, archives, parts and appending."""

import shutil

import numpy as np
import pytest

from fastload import Beton, convert
from fastload.data.groups import stored_groups
from fastload.errors import FastloadError
from tests.conftest import require
from tests.converters.stored import names_in, samples_in
from tests.rasters import tiff
from tests.volumes import anatomy, nifti, series, stored_as, write_files


@pytest.fixture(autouse=True)
def _readers():
    require("pydicom"), require("nibabel")


def volume(seed):
    return stored_as(anatomy((3, 8, 8), seed), spacing=(3, 1, 1))


def scans(patients, visits=("a", "b")):
    """The folder of each visit has a name that says nothing of the patient."""
    files = {}
    for patient in patients:
        for visit in visits:
            own = volume([patient, ord(visit)])
            files |= series(*own, prefix=f"{visit}{patient}/IM", PatientID=f"secret{patient}")
    return files


def patients_by_split(out):
    return {split: {name.partition("/")[0][1:] for name in names} for split, names in names_in(out).items()}


def labels_in(out):
    classes = Beton(out / "train.beton").classes
    return {name: classes[sample["label"]] for name, sample in samples_in(out)}


@pytest.mark.slow
def test_a_patient_stays_in_one_split_also_in_parts_and_when_appended(tmp_path):
    options = {"slices": 2, "val_fraction": 0.4, "labels": "none"}
    source = write_files(tmp_path / "in", scans(range(8), "a"))
    convert(source, out=tmp_path / "grown", **options)
    write_files(source, scans(range(8), "b"))
    convert(source / "b0", out=tmp_path / "grown", append=True)
    convert(source, out=tmp_path / "grown", append=True, slices="2")
    assert convert(source, out=tmp_path / "grown", append=True) == {}
    for part in ("1/2", "2/2"):
        convert(source, out=tmp_path / "parts", part=part, **options)
    convert(source, out=tmp_path / "whole", **options)
    assert names_in(tmp_path / "grown") == names_in(tmp_path / "parts") == names_in(tmp_path / "whole")
    assert sum(map(len, names_in(tmp_path / "whole").values())) == 32
    sides = patients_by_split(tmp_path / "whole")
    assert sides["train"].isdisjoint(sides["val"])
    stored = Beton(tmp_path / "whole/train.beton")
    assert len(set(stored_groups(stored))) == len(sides["train"])
    assert not any(text in str(stored_groups(stored)) for text in ("secret", "Roe"))
    with pytest.raises(FastloadError, match="was made with --slices 2"):
        convert(source, out=tmp_path / "grown", append=True, slices="all")


def test_group_overrides_the_patient_and_divided_patients_are_named(tmp_path, capsys):
    files = scans([1, 2])
    made = convert(write_files(tmp_path / "in", files), out=tmp_path / "out", slices=1, group="^([ab])")
    assert sorted(stored_groups(Beton(made["train"]))) == ["a", "a", "b", "b"]
    divided = {f"{'val' if name.startswith('b1') else 'train'}/{name}": content for name, content in files.items()}
    convert(write_files(tmp_path / "divided", divided), out=tmp_path / "other", slices=1, labels="none")
    assert "train/a1/IM0 in train and val/b1/IM0 in val" in capsys.readouterr().err


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_table_may_name_patients_folders_or_niftis_without_their_suffix(tmp_path, is_zipped):
    files = {"labels.csv": b"id,label\n1,ill\n2,well\nbrain,well\n", "brain.nii.gz": nifti(*volume(0))}
    for patient, contrast in ((1, "T1"), (1, "T2"), (2, "T1")):
        files |= series(*volume(patient), prefix=f"0000{patient}/{contrast}/")  # These files are called 0, 1 and 2.
    source = write_files(tmp_path / "in", files)
    source = shutil.make_archive(str(source), "zip", source) if is_zipped else source
    convert(source, out=tmp_path / "out", slices=1, labels=tmp_path / "in/labels.csv")
    assert labels_in(tmp_path / "out") == {
        "00001/T1/0#slice=1": "ill",
        "00001/T2/0#slice=1": "ill",
        "00002/T1/0#slice=1": "well",
        "brain.nii.gz#slice=1": "well",
    }


def test_folders_give_labels_and_range_scales_the_slices(tmp_path):
    files = {"ill/a.nii.gz": nifti(*volume(0))} | series(*volume(1), prefix="well/p1/IM")
    source = write_files(tmp_path / "in", files)
    convert(source, out=tmp_path / "rgb", slices=1, pixels="rgb8", range="500:1500")
    assert labels_in(tmp_path / "rgb") == {"ill/a.nii.gz#slice=1": "ill", "well/p1/IM0#slice=1": "well"}
    middles = np.stack([volume(seed)[0][1] for seed in (0, 1)])
    found = np.stack([sample["image"][..., 0] for _, sample in samples_in(tmp_path / "rgb")])
    assert np.abs(found - ((middles - 500) * 0.255).clip(0, 255)).max() <= 0.51
    pixels = Beton(convert(source, out=tmp_path / "native", slices=1)["train"]).pixels
    assert (pixels.mean[0], pixels.std[0]) == pytest.approx((middles.mean(), middles.std()))


def test_volumes_of_labels_beside_the_scans_are_no_samples(tmp_path):
    files = {f"imagesTr/liver_{n}_0000.nii.gz": nifti(*volume(n)) for n in range(2)}
    files |= {f"labelsTr/liver_{n}.nii.gz": nifti(*volume(9)) for n in range(2)}
    source = write_files(tmp_path / "nnunet", files)
    with pytest.raises(FastloadError, match=r"may hold their masks.*--ignore labelsTr"):
        convert(source, out=tmp_path / "out", slices=1)
    source = write_files(tmp_path / "decathlon", {name.replace("_0000", ""): own for name, own in files.items()})
    convert(source, out=tmp_path / "out", slices=1)
    assert names_in(tmp_path / "out") == {"train": [f"imagesTr/liver_{n}.nii.gz#slice=1" for n in range(2)]}


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_volume_of_labels_is_sliced_as_its_scan_whatever_its_axis_order(tmp_path, is_inside):
    body, spacing = anatomy((5, 8, 6)), (4, 1, 2)
    classes = (body // 1000).astype("u1").repeat(2, 0)[:5]
    scan = stored_as(body, (2, 1, 0), (1,), spacing)
    values, steps, origin = stored_as(classes, (1, 0, 2), (0, 2), spacing)
    masks = {"good": nifti(values, steps, origin), "4d": nifti(values.astype("f4"), steps, origin)}
    masks |= {"shifted": nifti(values, steps, origin + 1), "small": nifti(values[1:], steps, origin)}
    files = {f"labelsTr/{name}.nii.gz": content for name, content in masks.items()}
    files |= {f"imagesTr/{name}_0000.nii.gz": nifti(*scan) for name in masks}
    files["imagesTr/4d_0000.nii.gz"] = nifti(np.stack([scan[0]] * 2, 3), *scan[1:])
    root = write_files(tmp_path / "in", files)
    source, names = root if is_inside else root / "imagesTr", "air,liver,tumour"
    convert(source, out=tmp_path / "out", slices=2, masks=root / "labelsTr", mask_classes=names)
    found = samples_in(tmp_path / "out")
    assert len(found) == 6
    for name, sample in found:
        assert sample["image"].shape == (8, 12, 1)
        assert np.array_equal(sample["mask"].squeeze(), classes[int(name[-1])].repeat(2, 1))
    skipped = (tmp_path / "out/skipped.txt").read_text()
    assert "shifted.nii.gz: its affine puts it elsewhere" in skipped
    assert "small.nii.gz: it has 6 × 7 × 5 voxels, and the scan 6 × 8 × 5" in skipped


def test_one_scan_takes_one_mask_of_any_name(tmp_path):
    scan, mask = volume(0), stored_as(np.ones((3, 8, 8), "u1"), spacing=(3, 1, 1))
    write_files(tmp_path, {"t1.nii.gz": nifti(*scan), "atlas.nii.gz": nifti(*mask)})
    convert(tmp_path / "t1.nii.gz", out=tmp_path / "out", slices=1, masks=tmp_path / "atlas.nii.gz", mask_classes="a,b")
    [(name, sample)] = samples_in(tmp_path / "out")
    assert (name, sample["mask"].sum()) == ("t1.nii.gz#slice=1", 64)


def test_without_slices_files_stay_samples_and_pages_bands(tmp_path, capsys):
    made = convert(write_files(tmp_path / "ct", scans([1], "a")), out=tmp_path / "a")
    assert sorted(Beton(made["train"]).sources()) == ["a1/IM0", "a1/IM1", "a1/IM2"]
    assert "a1/IM0 is a slice of a series" in capsys.readouterr().err
    files = {"a.tif": tiff(anatomy((5, 8, 8)), metadata=None), "b.nii.gz": nifti(*volume(0))}
    made = convert(write_files(tmp_path / "stacks", files), out=tmp_path / "b")
    assert Beton(made["train"])[0]["image"].shape == (8, 8, 5)
    said = capsys.readouterr().err
    assert "If they are slices, pass --slices" in said
    assert "1 NIfTI file is left out" in said


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("nifti", {}, "but volumes: a.nii.gz. Convert them to slices, with --slices 16 or --slices all"),
        ("nifti/a.nii.gz", {}, "Convert them to slices"),
        ("nifti", {"slices": 0}, "from 1 up, or all"),
        ("nifti", {"slices": "some"}, "from 1 up, or all"),
        ("nifti", {"slices": 2, "tile": 8}, "--tile does not go with --slices"),
        ("nifti", {"slices": 2, "bands": "{band}.tif"}, "--bands does not go with --slices"),
        (
            "dicom",
            {"slices": 2, "masks": "masks", "labels": "none", "ignore": "*.csv"},
            "only NIfTI volumes can have masks",
        ),
        ("flat", {"slices": 2}, "has no DICOM scan, NIfTI file or TIFF stack"),
        ("dicom", {"slices": 2}, "Files of one DICOM series have different labels"),
    ],
)
def test_refusals(tmp_path, monkeypatch, source, options, message):
    files = {"nifti/a.nii.gz": nifti(*volume(0)), "flat/a.tif": tiff(anatomy((8, 8)))}
    files |= series(*volume(0), prefix="dicom/IM") | {"dicom/labels.csv": b"file,label\nIM0,a\nIM1,b\nIM2,a\n"}
    files["masks/IM0.tif"] = tiff(np.zeros((8, 8), "u1"))
    monkeypatch.chdir(write_files(tmp_path, files))
    with pytest.raises(FastloadError, match=message):
        convert(source, **options)
