"""Appending to what an earlier release wrote, without hashes or options."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastload import Beton, FastloadError, convert
from tests.conftest import DATA
from tests.converters.stored import names_in
from tests.pictures import picture


@pytest.fixture(autouse=True)
def old_data(tmp_path, monkeypatch):
    """Of the folder "photos" it has "plain", with --val-fraction, and "raw". Of "scenes" it has "tiles"."""
    with tarfile.open(DATA / "stored/unhashed-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_only_what_would_be_stored_exactly_alike_is_held(capsys):
    before = names_in("plain")
    assert convert("photos", out="plain", append=True) == convert("photos/a", out="plain", append=True) == {}
    assert "did not store its options" in capsys.readouterr().err
    changed = next(name for name in before["val"] if name.endswith(".png"))
    values = np.array(Image.open(f"photos/{changed}"))
    values[0, 0, 0] ^= 1
    Image.fromarray(values).save(f"photos/{changed}")
    picture(0, 8, 8).save("photos/a/new.jpg")
    added = convert("photos", out="plain", append=True)
    assert [list(Beton(added[split]).sources()) for split in ("train", "val")] == [["a/new.jpg"], [changed]]
    assert convert(Path("photos").rename("moved"), out="plain", append=True, val_fraction=0.4) == {}


@pytest.mark.parametrize(
    ("source", "out", "options"),
    [("photos", "raw", {"format": "raw"}), ("scenes", "tiles", {"tile": 8, "min_foreground": 0})],
)
def test_a_forgotten_option_stops_it_and_is_remembered_once_given(source, out, options):
    with pytest.raises(FastloadError, match=r"would be stored otherwise.*repeat them"):
        convert(source, out=out, append=True)
    assert convert(source, out=out, append=True, **options) == convert(source, out=out, append=True) == {}


def test_native_values_and_further_fields_are_compared_too():
    samples = [{"image": np.full((4, 4, 5), n, "u2"), "label": n, "text": "猫" * n, "weight": n / 4} for n in range(3)]
    samples[1]["weight"] = 9.0
    assert list(Beton(convert(samples, out="fields", append=True)["train"]).sources()) == ["1"]


def test_the_same_samples_have_the_fingerprint_that_checkpoints_know():
    assert (
        Beton(convert("photos", out="again", format="raw")["train"]).fingerprint == Beton("raw/train.beton").fingerprint
    )
