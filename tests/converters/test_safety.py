import errno
import os
import shutil
import signal
import sys

import pytest

from fastload import Beton, FastloadError, convert
from fastload.converters import errors
from fastload.converters.encode import parallel
from fastload.converters.sources.folder_reader import FolderReader
from fastload.files import exclusive_use
from tests.commands import finished, started
from tests.converters.packing import MISHAP, files_in
from tests.pictures import picture, write_tree


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = write_tree(tmp_path_factory.mktemp("images"), [f"{name}/{n}.jpg" for name in "ab" for n in range(100)])
    (root / "a/empty.jpg").touch()
    picture(0).save(root / "b/other.png")
    return root


@pytest.fixture(scope="module")
def expected(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("expected")
    convert(images, out=out, val_fraction=0.1, workers=1)
    return files_in(out)


def test_bytes_depend_on_neither_workers_nor_place(images, expected, tmp_path):
    convert(shutil.copytree(images, tmp_path / "moved"), out=tmp_path / "out", val_fraction=0.1, workers=5)
    assert files_in(tmp_path / "out") == expected
    assert expected["skipped.txt"] == b"a/empty.jpg: the file is empty\n"


@pytest.mark.parametrize(
    ("mishap", "status"),
    [(["add", 150, "SIGKILL"], -signal.SIGKILL), (["add", 190, "SIGINT"], 130), (["add", 150, "full"], 1)],
)
def test_an_interruption_keeps_the_old_output_and_resumes(images, expected, tmp_path, mishap, status, capsys):
    old = convert(images, out=tmp_path, labels="none")["train"].read_bytes()
    arguments = ["convert", images, "--out", tmp_path, "--val-fraction", 0.1, "--overwrite"]
    with started([sys.executable, "-c", MISHAP, *mishap, *arguments]) as run:
        assert "Traceback" not in finished(run, status)[0][1]
    assert [path.read_bytes() for path in tmp_path.glob("*.beton")] == [old]
    with (tmp_path / "train.beton.partial").open("r+b") as file:  # as if the power had failed too
        file.seek((8 << 20) + 300_000)
        file.write(bytes(64))
    convert(images, out=tmp_path, val_fraction=0.1, overwrite=True)
    assert "resumed after" in capsys.readouterr().err
    assert files_in(tmp_path) == expected


def test_a_changed_source_is_not_resumed(tmp_path):
    root = write_tree(tmp_path / "in", [f"{n}.jpg" for n in range(30)])
    (root / "bad.jpg").touch()
    with pytest.raises(FastloadError, match=r"bad\.jpg"):
        convert(root, out=tmp_path / "out", on_error="fail")
    write_tree(root, [f"{n}.jpg" for n in reversed(range(30))])
    assert (
        Beton(convert(root, out=tmp_path / "out")["train"]).fingerprint
        == Beton(convert(root, out=tmp_path / "new")["train"]).fingerprint
    )


def test_an_existing_output_needs_overwrite_and_one_writer(images, tmp_path):
    convert(images, out=tmp_path, val_fraction=0.1)
    with pytest.raises(FastloadError, match="Pass --overwrite"):
        convert(images, out=tmp_path)
    with exclusive_use(tmp_path, "test"), pytest.raises(FastloadError, match="Another conversion"):
        convert(images, out=tmp_path, overwrite=True)
    convert(images, out=tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("*.beton")] == ["train.beton"]


def test_too_little_space_is_refused_before_writing(images, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 500_000}))
    with pytest.raises(FastloadError, match=r"needs about [\d.]+ [kM]B, but .* has 500 kB free"):
        convert(images, out=tmp_path)
    assert not list(tmp_path.glob("train*"))


def test_each_image_is_prepared_once_and_large_ones_get_advice(tmp_path, monkeypatch, capsys):
    (tmp_path / "in").mkdir()
    picture(0, 2000, 1500).save(tmp_path / "in/a.jpg")
    calls, prepare = [], parallel.prepare
    monkeypatch.setattr(parallel, "prepare", lambda *arguments: calls.append(0) or prepare(*arguments))
    convert(tmp_path / "in", out=tmp_path / "out")
    assert (len(calls), "With --max-side 512" in capsys.readouterr().err) == (1, True)


def test_a_split_that_loses_most_is_not_published(tmp_path):
    root = write_tree(tmp_path / "in", ["train/1.jpg", "train/2.jpg", "val/1.jpg"])
    (root / "val/2.jpg").touch(), (root / "val/3.jpg").touch()
    with pytest.raises(FastloadError, match="Only 1 of 3 files tried for val"):
        convert(root, out=tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.beton"))


def test_finding_nothing_or_losing_most_says_what_was_found(tmp_path):
    root = write_tree(tmp_path / "in", ["good.jpg"])
    for name in ("a.jpg", "b.jpg", "c.mp4"):
        (root / name).write_text("no picture")
    with pytest.raises(FastloadError, match=r"Only 1 of 3 .* not an image in a known format \(2 files\)"):
        convert(root, out=tmp_path / "out")
    assert not list((tmp_path / "out").glob("train*"))
    for path in root.glob("*.jpg"):
        path.unlink()
    with pytest.raises(FastloadError, match=r"Found no image .* c\.mp4"):
        convert(root, out=tmp_path / "out")


def failing(monkeypatch, owner, name, part, times):
    """The first calls that mention `part` meet an error of the storage."""
    original, left = getattr(owner, name), [times]

    def call(*arguments):
        if part in str(arguments[-1]) and left[0]:
            left[0] -= 1
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return original(*arguments)

    monkeypatch.setattr(errors, "WAITS_S", (0, 0, 0))
    monkeypatch.setattr(owner, name, call)


OUTAGES = [(FolderReader, "read", "b/77.jpg"), (os, "scandir", "/b")]


@pytest.mark.parametrize("outage", OUTAGES, ids=["file", "folder"])
def test_storage_that_fails_briefly_loses_nothing(images, expected, tmp_path, monkeypatch, outage):
    failing(monkeypatch, *outage, times=3)
    convert(images, out=tmp_path, val_fraction=0.1)
    assert files_in(tmp_path) == expected


@pytest.mark.parametrize("outage", OUTAGES, ids=["file", "folder"])
def test_storage_that_keeps_failing_stops_and_resumes(images, expected, tmp_path, monkeypatch, outage):
    with monkeypatch.context() as patch:
        failing(patch, *outage, times=99)
        with pytest.raises(FastloadError, match=r"Cannot read .*b/.*Input/output error.*same command resumes"):
            convert(images, out=tmp_path / "out", val_fraction=0.1)
        assert not list(tmp_path.glob("out/*.beton"))
        convert(images, out=tmp_path / "without", on_error="skip-unreadable")
        assert "cannot be read: Input/output error" in (tmp_path / "without/skipped.txt").read_text()
    convert(images, out=tmp_path / "out", val_fraction=0.1)
    assert files_in(tmp_path / "out") == expected


def test_an_image_too_large_for_memory_is_named(images, tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("fastload.converters.encode.pictures.as_viewed", exhausted)
    with pytest.raises(FastloadError, match=r"not enough memory to convert b/other\.png"):
        convert(images, out=tmp_path)


@pytest.mark.parametrize("count", [3, 200])
def test_refused_files_need_no_space(tmp_path, monkeypatch, count):
    root = write_tree(tmp_path / "in", [f"{n}.jpg" for n in range(count)])
    with (root / "disk.iso").open("wb") as file:
        file.truncate(5 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 20_000_000}))
    assert len(Beton(convert(root, out=tmp_path / "out")["train"])) == count


def test_a_long_listing_shows_progress(tmp_path, monkeypatch, capsys):
    root = write_tree(tmp_path / "in", ["a.jpg"])
    for number in range(300):
        (root / f"{number}.txt").touch()
    monkeypatch.setattr("fastload.terminal.LOG_INTERVAL_S", 0)
    convert(root, out=tmp_path / "out")
    assert "256 files so far" in capsys.readouterr().err
