"""A file that changes while it is open gives its old samples or an error, and never a crash or other pixels."""

import os
import pickle
import shutil

import pytest
import torch

from fastload import Beton, CenterCrop, FastloadError, Loader
from tests.pictures import encoded, picture, write_beton


def loader_of(beton, order="sequential"):
    return Loader(beton, recipe=CenterCrop(size=8), batch_size=4, order=order, dtype=torch.uint8)


@pytest.fixture(params=["ours", "FFCV's"])
def path(request, tmp_path, photos, ffcv_files):
    return shutil.copy(photos if request.param == "ours" else ffcv_files / "raw_label.beton", tmp_path / "a.beton")


def overwrite(path):
    larger = write_beton(path.with_name("larger.beton"), [encoded(picture(n, 900, 700)) for n in range(3)] * 30)
    shutil.copyfile(larger, path)


def blank(path):
    with path.open("r+b") as file:
        file.seek(8 << 20)
        file.write(bytes(4000))
    os.utime(path, (1, 1))  # The clock may not have ticked since the file was made.


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [overwrite, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 5000), blank]
)
def test_writing_into_an_open_file_is_an_error(path, change):
    beton = Beton(path)
    loaders = [loader_of(beton), loader_of(beton, "paged")]
    change(path)
    for read in (*(lambda loader=loader: list(loader) for loader in loaders), lambda: beton[0]):
        with pytest.raises(FastloadError, match=r"overwritten or cut short|fails its checksum"):
            read()


def test_touching_deleting_or_renaming_over_changes_nothing(path):
    beton = Beton(path)
    expected, pickled = [batch.images for batch in loader_of(beton)], pickle.dumps(beton)
    for change in (lambda: os.utime(path, (1, 1)), path.unlink, lambda: write_beton(path, [picture(0)])):
        change()
        assert all(torch.equal(batch.images, images) for batch, images in zip(loader_of(beton), expected, strict=True))
        assert beton[0]["label"] == 0
    with pytest.raises(FastloadError, match="replaced by other data"):
        pickle.loads(pickled)
