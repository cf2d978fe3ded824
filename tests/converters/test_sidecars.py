"""Files that are parts of a slide or a raster, and so no samples."""

import pytest

from fastload import FastloadError, convert
from fastload.converters.source import Item
from fastload.converters.sources.sidecars import owned_files
from tests.converters.packing import folder


def owned(files):
    return owned_files([Item(name, None, len(content)) for name, content in files.items()], lambda i: files[i.name])


def test_a_slide_owns_the_files_that_it_names_and_no_others():
    keys = (
        "ImageFile=é 1.jpg\r\nImageFile(1,0)=é 1(1,0).JPG\r\nMapFile = m.jpg\r\nMacroImage=macro.jpg\r\nReference=x.jpg"
    )
    parts = ["a/é 1.jpg", "a/é 1(1,0).jpg", "a/m.jpg", "a/macro.jpg", "u.ngr", "b/s/Data0000.dat", "b/s/Slidedat.ini"]
    files = dict.fromkeys([*parts, "a/x.jpg", "m.jpg", "b/s.MRXS", "b/s2/photo.jpg"], b"")
    files["a/s.vms"] = f"[Virtual Microscope Specimen]\r\n{keys}".encode()
    files["u.vmu"] = b"[Uncompressed Virtual Microscope Specimen]\nImageFile=u.ngr\n"
    assert owned(files) == set(parts)


def test_gdals_sidecars_are_no_samples_and_those_that_matter_are_named(capsys):
    harmless = {"a.tif.ovr": b"", "a.tif.aux.xml": b'<PAMDataset><MDI key="STATISTICS_MEAN">3</MDI></PAMDataset>'}
    assert owned({"a.tif": b"", **harmless}) == set(harmless) and not capsys.readouterr().err
    owned({"a.tif.msk": b"", "b.tif.aux.xml": b"<PAMDataset><Scale>2</Scale></PAMDataset>"})
    assert "a.tif.msk, b.tif.aux.xml are not applied" in capsys.readouterr().err


def test_a_folder_of_only_sidecars_has_no_image(tmp_path):
    with pytest.raises(FastloadError, match="Found no image"):
        convert(folder(tmp_path, {"a.tif.ovr": b"II*\0"}), out=tmp_path / "out")
