"""`--append` makes new images as the data set's earlier ones were made."""

import os
import shutil

import pytest

from fastload import Beton, FastloadError, convert
from fastload.cli import app
from tests.converters.packing import files_in, folder
from tests.converters.stored import names_in, samples_in
from tests.pictures import encoded, picture


def photos(numbers):
    return {f"{'ab'[n % 2]}/{n}.jpg": encoded(picture(n, 32, 32)) for n in numbers}


def contents(out):
    return {
        split: [(name, sample["label"], sample["image"].tobytes()) for name, sample in samples_in(out, split)]
        for split in names_in(out)
    }


@pytest.mark.parametrize("parts", [[None], ["2/2", "1/2"]], ids=["whole", "parts"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_side": 12, "quality": 40, "val_fraction": 0.3},
        {"format": "raw", "labels": "none"},
        {"tile": 8, "downsample": 2, "min_foreground": 0.0, "val_fraction": 0.3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_appending_gives_what_a_whole_conversion_does(tmp_path, options, parts, capsys):
    for part in parts:
        convert(folder(tmp_path, photos(range(12))), out=tmp_path / "out", part=part, **options)
    for stop in (18, 24):
        convert(source := folder(tmp_path, photos(range(stop))), out=tmp_path / "out", append=True)
    convert(source, out=tmp_path / "whole", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert (
        f"Reusing what {tmp_path / 'out'} was made with: --{min(options).replace('_', '-')}" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_side": 8}, "made with --max-side 16.*Leave out --max-side 8"),
        ({"val_fraction": 0.5}, "made with --val-fraction 0.3"),
        ({"quality": 50}, "made without --quality"),
        ({"tile": 8}, "made without --tile"),
    ],
)
def test_a_conflicting_option_is_refused(tmp_path, given, message):
    options = {"out": tmp_path / "out", "max_side": 16, "val_fraction": 0.3}
    convert(source := folder(tmp_path, photos(range(12))), **options)
    with pytest.raises(FastloadError, match=message):
        convert(source, append=True, **options | given)
    assert convert(source, append=True, **options) == {}


def test_what_was_left_out_stays_out_by_its_bytes(tmp_path, capsys):
    files, out, table = photos(range(6)), tmp_path / "out", tmp_path / "bad.txt"
    odd = os.fsdecode(b"a/caf\xe9.jpg")
    source = folder(tmp_path, files | {"b/copy.jpg": files["b/1.jpg"], odd: encoded(picture(50))})
    table.write_text("a/0.jpg\nb/copy.jpg\na/caf\\xe9.jpg\na/6.jpg\n")
    convert(source, out=out, exclude=table)
    table.write_text("b/7.jpg\n")
    assert convert(folder(tmp_path, photos([6, 7])), out=out, append=True, exclude=table) == {}
    table.unlink()
    assert convert(source, out=out, append=True) == convert(source / "b", out=out, append=True) == {}
    folder(tmp_path, {"a/0.jpg": encoded(picture(99))})
    assert list(Beton(convert(source, out=out, append=True)["train"]).sources()) == ["a/0.jpg"]
    app(["inspect", str(out)], standalone_mode=False)
    assert "made with    --exclude of 5 images" in capsys.readouterr().out


def test_the_bytes_do_not_depend_on_where_the_source_and_its_lists_lie(tmp_path):
    table = "".join(["file,label\n", *(f"{name},x{len(name) % 2}\n" for name in photos(range(12)))]).encode()
    source = folder(tmp_path, photos(range(12)) | {"kinds.csv": table})
    for name, root in (("here", source), ("there", shutil.copytree(source, tmp_path / "moved"))):
        (listing := tmp_path / f"{name}.txt").write_text("a/0.jpg")
        convert(root, out=tmp_path / name, labels=root / "kinds.csv", exclude=listing)
    assert files_in(tmp_path / "here") == files_in(tmp_path / "there")


def test_a_table_in_the_source_is_used_again_and_any_other_is_asked_for(tmp_path):
    def grown(count):
        table = "".join(["file,label\n", *(f"{name},{'xyz'[n % 3]}\n" for n, name in enumerate(photos(range(count))))])
        return folder(tmp_path, photos(range(count)) | {"kinds.csv": table.encode()})

    convert(source := grown(6), out=(out := tmp_path / "out"), labels=tmp_path / "in/kinds.csv")
    assert Beton(convert(grown(7), out=out, append=True)["train"]).classes == ["x", "y", "z"]
    (source / "kinds.csv").unlink()
    with pytest.raises(FastloadError, match=r"came from the table kinds\.csv.*--labels FILE"):
        convert(source, out=out, append=True)
    assert Beton(convert(folder(tmp_path, photos([8])), out=out, append=True, labels="")["train"]).classes[3] == "a"


def test_one_batch_without_labels_does_not_drop_later_ones(tmp_path):
    convert(folder(tmp_path, photos(range(2))), out=tmp_path / "out")
    convert(folder(tmp_path, photos([2])), out=tmp_path / "out", append=True, labels="none")
    convert(folder(tmp_path, photos([3])), out=tmp_path / "out", append=True)
    assert [sample["label"] for _, sample in samples_in(tmp_path / "out")] == [0, -1, 1, 1]


def test_a_bucket_remembers_too(bucket, tmp_path):
    (table := tmp_path / "bad.txt").write_text("a/0.jpg")
    options = {"max_side": 8, "val_fraction": 0.3, "exclude": table}
    convert(folder(tmp_path, photos(range(12))), out=f"{bucket.url}/out", **options)
    convert(source := folder(tmp_path, photos(range(20))), out=f"{bucket.url}/out", append=True)
    convert(source, out=tmp_path / "whole", **options)
    assert contents(bucket.folder / "out") == contents(tmp_path / "whole")
