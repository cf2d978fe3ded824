"""`--slices`: geometry and values, against SimpleITK, nibabel, tifffile and the anatomy that was drawn."""

import io
import itertools

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.spatial.transform import Rotation

from fastload import Beton, FastloadError, convert
from fastload.converters.volumes.nifti import Nifti
from tests.conftest import require
from tests.converters.stored import samples_in
from tests.rasters import dicom, tiff
from tests.volumes import anatomy, enhanced, nifti, series, stored_as, write_files

BODY = anatomy()
LAYOUTS = [((0, 1, 2), ()), ((0, 1, 2), (0, 2)), ((1, 0, 2), (0,)), ((2, 0, 1), (0, 1)), ((2, 1, 0), (1, 2))]


@pytest.fixture(autouse=True)
def _readers():
    require("pydicom"), require("nibabel")


@pytest.fixture
def sliced(tmp_path):
    """Gives the pictures of each file or series by their places, in the order of their numbers."""

    def run(files, slices="all", **options):
        convert(write_files(tmp_path / "in", files), out=tmp_path / "out", slices=slices, **options)
        found = {}
        for name, sample in sorted(samples_in(tmp_path / "out"), key=lambda pair: (len(pair[0]), pair[0])):
            file, _, place = name.partition("#")
            found.setdefault(file, {})[place] = sample["image"].squeeze()
        return found

    return run


def stack(pictures):
    return np.stack(list(pictures.values()))


def in_every_layout(**geometry):
    files = {}
    for number, (order, flips) in enumerate(LAYOUTS):
        volume = stored_as(BODY, order, flips, **geometry)
        files |= series(*volume, prefix=f"series{number}/IM")
        files[f"{number}.nii.gz"] = nifti(*volume)
        files[f"{number}.dcm"] = enhanced(volume[0][None], *volume[1:], SeriesInstanceUID=f"1.{number}")
    return files


@pytest.mark.parametrize("degrees", [(0, 0, 0), (20, -15, 25)])
def test_every_format_and_axis_order_gives_simpleitks_axial_slices(sliced, tmp_path, degrees):
    itk = require("SimpleITK")
    found = sliced(in_every_layout(rotation=Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()))
    assert len(found) == 3 * len(LAYOUTS)
    for name, pictures in found.items():
        path = tmp_path / "in" / name
        image = itk.ReadImage(itk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path.parent)) if "/" in name else path)
        assert np.array_equal(stack(pictures), BODY), name
        if not name.endswith(".dcm"):  # SimpleITK does not sort an enhanced file's frames.
            assert np.array_equal(stack(pictures), itk.GetArrayFromImage(itk.DICOMOrient(image, "LPS"))), name


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [
        ((1, 1, 4), BODY.transpose(2, 0, 1)[:, ::-1]),  # Sagittal: the head is up, and the face on the left.
        ((1, 3, 1), BODY.transpose(1, 0, 2)[:, ::-1]),  # Coronal: the patient's left is on the right.
        ((2, 1, 1), BODY),
    ],
)
def test_thick_slices_keep_their_plane(sliced, spacing, expected):
    for name, pictures in sliced(in_every_layout(spacing=spacing), slices=2).items():
        count = len(expected)
        assert list(pictures) == [f"slice={count // 4}", f"slice={3 * count // 4}"], name
        assert np.array_equal(stack(pictures), expected[[count // 4, 3 * count // 4]]), name


@pytest.mark.parametrize("degrees", [0, 45])
def test_all_48_axis_orders_agree_even_half_way_between_two_planes(degrees):
    rotation, results = Rotation.from_euler("x", degrees, degrees=True).as_matrix(), set()
    for order, *is_flipped in itertools.product(itertools.permutations(range(3)), *[(0, 1)] * 3):
        content = nifti(*stored_as(BODY, order, np.flatnonzero(is_flipped), (1.5, 1, 1), rotation))
        results.add(tuple(each.image.values.tobytes() for each in Nifti(io.BytesIO(content)).slices(2)))
    assert len(results) == 1


def test_a_thin_slab_keeps_its_plane_and_pixels_become_square(sliced):
    slab = anatomy((12, 14, 3))
    files = {"slab.nii": nifti(*stored_as(slab), packed=False, version=2, byte_order=">")}
    wide = stored_as(BODY, spacing=(4, 1, 2))
    found = sliced(files | {"wide.nii.gz": nifti(*wide)} | series(*wide))
    assert np.array_equal(stack(found["slab.nii"]), slab.transpose(2, 0, 1)[:, ::-1])
    stretched = [Image.fromarray(plane.astype("f4")).resize((20, 8), Image.Resampling.BILINEAR) for plane in BODY]
    for name in ("wide.nii.gz", "IM0"):
        assert np.abs(stack(found[name]) - np.stack(stretched)).max() <= 0.5


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_each_slice_has_its_own_slope(sliced, tmp_path, order):
    values, *place = stored_as(BODY, order)
    slopes = 0.25 * (1 + np.arange(len(values)))
    files = series(values, *place, each=lambda n: {"RescaleSlope": slopes[n], "RescaleIntercept": -1024})
    files["enhanced/a.dcm"] = enhanced(values[None], *place, slope=slopes.__getitem__)
    files["a.nii.gz"] = nifti(values, *place, scl_slope=0.3, scl_inter=-7)
    files |= series(values.astype("u2"), *place, prefix="white/", photometric="MONOCHROME1", bits=12)
    found, back = sliced(files), np.argsort(order)
    assert np.array_equal(stack(found["IM0"]), (values * slopes[:, None, None] - 1024).transpose(back))
    assert np.array_equal(stack(found["enhanced/a.dcm"]), (values * slopes[:, None, None]).transpose(back))
    assert np.array_equal(stack(found["white/0"]), 4095 - BODY)
    theirs = require("nibabel").load(tmp_path / "in/a.nii.gz").get_fdata().transpose(back)
    assert np.allclose(stack(found["a.nii.gz"]), theirs, 1e-6)


def test_times_and_echoes_are_volumes_of_their_own(sliced):
    times, (_, *place) = np.stack([anatomy(seed=seed) for seed in range(3)]), stored_as(BODY, spacing=(2, 1, 1))
    files = {"4d.nii.gz": nifti(np.moveaxis(times, 0, 3), *place), "4d.dcm": enhanced(times, *place)}
    for time, tag in itertools.product(range(3), ("EchoTime", "TemporalPositionIdentifier", "TriggerTime")):
        files |= series(times[time], *place, prefix=f"{tag}/{2 - time}-", **{tag: 10 * time + 5})
    del files["TemporalPositionIdentifier/2-0"]  # The later times must not move up into this gap.
    found = sliced(files, slices=1)
    assert len(found) == 5
    for name, pictures in found.items():
        assert [place.partition(",")[0] for place in pictures] == ["volume=0", "volume=1", "volume=2"], name
        assert np.array_equal(stack(pictures)[1:], times[1:, 3]), name
        assert any(np.array_equal(stack(pictures)[0], plane) for plane in times[0]), name


def test_a_film_of_one_plane_is_thinned_in_time(sliced):
    files = {"echo.dcm": dicom(BODY), "cine.dcm": enhanced(BODY[:, None], *stored_as(BODY)[1:])}
    files["cells.tif"] = tiff(BODY.astype("u2"), imagej=True, metadata={"axes": "TYX"})
    found = sliced(files, slices=2)
    assert all(np.array_equal(stack(found[name]), BODY[[1, 4]]) for name in files)


def test_localisers_reports_and_copies_are_left_out_and_named(sliced, capsys):
    files = series(*stored_as(BODY))
    files |= {"IM3 (1)": files["IM3"], "dose": dicom(BODY[0], Modality="RTDOSE")}
    files |= series(*stored_as(BODY[:, :1], (1, 0, 2)), prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    found, said = sliced(files), capsys.readouterr().err
    assert list(found) == ["IM0"]
    assert np.array_equal(stack(found["IM0"]), BODY)
    assert all(text in said for text in ("screenshots: scout0", "other files: IM3 (1)", "plans: dose"))


def test_a_series_with_a_gap_or_a_damaged_file_gives_its_own_frames(sliced, tmp_path):
    sagittal, expected = stored_as(BODY, (2, 0, 1)), BODY.transpose(2, 0, 1)[:, ::-1]
    gap, cut = series(*sagittal, prefix="gap/"), series(*sagittal, prefix="cut/")
    del gap[list(gap)[4]]
    cut[damaged] = cut[damaged := list(cut)[4]][:-20]
    for pictures in sliced(gap | cut).values():
        assert np.array_equal(stack(pictures), np.delete(expected, 4, 0))
    assert (tmp_path / "out/skipped.txt").read_text().count(f"its file {damaged}:") == 1


def test_damaged_niftis_are_named_and_one_without_an_affine_is_taken_as_stored(sliced, tmp_path, capsys):
    volume = stored_as(BODY, (2, 1, 0))
    good, plain = nifti(*volume), nifti(*volume, packed=False)
    bad = {
        "cut.nii.gz": (good[:-200], "ended before"),
        "cut.nii": (plain[:-1], "cut short"),
        "changed.nii.gz": (good[:-8] + bytes(4) + good[-4:], "CRC"),
        "empty.nii": (b"", "no header"),
        "huge.nii": (nifti(*volume, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]), "limit of 2 GiB"),
        "mirrored.nii": (nifti(*volume, srow_x=[1, 0, 0, 0]), "left and right"),
    }
    files = {name: content for name, (content, _) in bad.items()}
    files["qform.nii.gz"] = nifti(*stored_as(BODY, (1, 0, 2), (0,)), srow_x=[0, 0, 0, 0])
    files["none.nii.gz"] = nifti(*volume, sform_code=0, qform_code=0)
    found = sliced(files)
    assert sorted(found) == ["none.nii.gz", "qform.nii.gz"]
    assert all(np.array_equal(stack(pictures), BODY) for pictures in found.values())
    assert "1 NIfTI file has no valid sform or qform: none.nii.gz" in capsys.readouterr().err
    reasons = dict(line.split(": ", 1) for line in (tmp_path / "out/skipped.txt").read_text().splitlines())
    assert all(reason in reasons[name] for name, (_, reason) in bad.items()), reasons


def test_a_packed_nifti_is_read_once():
    class Counting(io.BytesIO):
        count = 0

        def readinto(self, buffer):
            self.count += (size := super().readinto(buffer))
            return size

        def read(self, size=-1):
            self.count += len(content := super().read(size))
            return content

    file = Counting(nifti(anatomy((40, 40, 40, 3)), *stored_as(BODY)[1:]))
    assert len(list(Nifti(file).slices(None))) == 120
    assert 1 <= file.count / len(file.getvalue()) < 1.01


HYPERSTACK = anatomy((2, 5, 3, 8, 10)).astype("u2")  # Time, depth, channel, row and column.
CHANNELS = ["DNA", "ER", "actin"]


def ome(axes, **options):
    values = HYPERSTACK.transpose(["TZCYX".index(axis) for axis in axes])
    metadata = {"axes": axes, "Channel": {"Name": CHANNELS}}
    return tiff(values, ome=True, photometric="minisblack", metadata=metadata, **options)


def test_hyperstacks_in_any_order_give_channels_as_bands(sliced, tmp_path):
    imagej = {"imagej": True, "metadata": {"axes": "TZCYX", "Labels": CHANNELS * 10}}
    files = {f"{axes}.ome.tif": ome(axes, compression="deflate") for axes in ("TZCYX", "CTZYX", "ZCTYX")}
    files |= {
        "fiji.tif": tiff(HYPERSTACK, **imagej),
        "big.tif": tiff(HYPERSTACK, truncate=True, byteorder=">", **imagej),
    }
    pages = tiff(HYPERSTACK[0, :, 0], metadata=None, compression="deflate")
    cut = {"cut.tif": files["fiji.tif"][:4000], "cut-big.tif": files["big.tif"][:4000]}
    cut["cut-pages.tif"] = pages[: tifffile.TiffFile(io.BytesIO(pages)).pages[3].offset]  # Three whole pages are left.
    found = sliced(files | cut, slices=2)
    assert found.keys() == files.keys()
    for pictures in found.values():
        assert list(pictures) == [f"volume={time},slice={depth}" for time in (0, 1) for depth in (1, 3)]
        assert np.array_equal(stack(pictures), np.moveaxis(HYPERSTACK[:, [1, 3]], 2, 4).reshape(4, 8, 10, 3))
    assert list(Beton(tmp_path / "out/train.beton").pixels.bands) == CHANNELS
    skipped = (tmp_path / "out/skipped.txt").read_text().splitlines()
    assert sorted(skipped) == sorted(f"{name}: a TIFF that is truncated" for name in cut)


def test_plain_pages_and_stage_positions_are_sliced_and_unnamed_axes_refused(sliced, tmp_path):
    planes = HYPERSTACK[:, :, 0]
    with tifffile.TiffWriter(positions := io.BytesIO(), ome=True) as writer:
        for own in planes:
            writer.write(own, metadata={"axes": "ZYX"})
    files = {"pages.tif": tiff(planes[0], metadata=None), "flat.tif": tiff(planes[0, 0])}
    files["tall.tif"] = tiff(planes[0], imagej=True, resolution=(2, 1), metadata={"axes": "ZYX"})
    files["tall.ome.tif"] = tiff(planes[0], ome=True, metadata={"axes": "ZYX", "PhysicalSizeX": 1, "PhysicalSizeY": 2})
    found = sliced(files | {"wells.ome.tif": positions.getvalue(), "what.tif": tiff(planes, photometric="minisblack")})
    assert np.array_equal(stack(found["pages.tif"]), planes[0])
    assert np.array_equal(found["flat.tif"][""], planes[0, 0])
    assert np.array_equal(stack(found["wells.ome.tif"]), planes.reshape(10, 8, 10))
    assert stack(found["tall.tif"]).shape == stack(found["tall.ome.tif"]).shape == (5, 16, 10)
    assert "what.tif: nothing says what the axes" in (tmp_path / "out/skipped.txt").read_text()


def test_one_id_for_all_patients_is_named(sliced, capsys):
    files = {}
    for patient in range(4):
        files |= series(*stored_as(anatomy(seed=patient)), prefix=f"p{patient}/IM", PatientID="ANON")
    with pytest.raises(FastloadError, match="gave several patients one ID"):
        sliced(files, 2, labels="none", val_fraction=0.4)
    sliced(files, 2, labels="none")
    assert "are of 1 patient" in capsys.readouterr().err
