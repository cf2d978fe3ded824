"""What a job's key is derived from, when there is no FASTLOAD_SECRET."""

import secrets
import shutil

import pytest
import torch
from torch.utils.data import default_collate

from fastload import Beton, convert
from fastload.beton import catalog
from fastload.data.finding import open_data
from fastload.storage.cache import Cache
from fastload.training.config.settings import RunSettings
from fastload.training.data.betons import BetonData
from fastload.training.data.indexed import IndexedData
from tests.pictures import encoded, picture, write_beton


def key_of(*names):
    return BetonData(open_data(list(names), Cache())).job_key()


def pictures(first, count=4):
    return [picture(seed, 16, 16) for seed in range(first, first + count)]


@pytest.fixture
def forge(monkeypatch, tmp_path):
    """Writes a beton that claims the same fingerprint whatever it holds, as a stranger who had read one would."""
    encode = catalog.encode
    monkeypatch.setattr(catalog, "encode", lambda classes, _, *rest: encode(classes, "0" * 32, *rest))
    return lambda first: write_beton(tmp_path / f"{secrets.token_hex(4)}.beton", list(map(encoded, pictures(first))))


def test_the_fingerprint_and_the_public_part_of_a_mixture_give_no_key(forge):
    public, private, guess = forge(0), forge(10), forge(20)
    assert Beton(private).fingerprint == Beton(guess).fingerprint
    assert key_of(private) == key_of(forge(10)) != key_of(guess)
    for before, after in ((0, 1), (1, 0), (70, 70)):
        ours, theirs = ([*[public] * before, middle, *[public] * after] for middle in (private, guess))
        assert key_of(*ours) != key_of(*theirs)


def test_the_key_draws_on_what_was_appended(forge, tmp_path):
    for name, first in (("private", 10), ("guess", 20)):
        convert(pictures(0), out=tmp_path / name, quiet=True)
        convert(pictures(first), out=tmp_path / name, quiet=True, append=True)
    private, guess = (open_data(tmp_path / name, Cache()) for name in ("private", "guess"))
    assert (len(private.parts), private.fingerprint) == (2, guess.fingerprint)
    assert key_of(tmp_path / "private") != key_of(tmp_path / "guess")


def test_a_damaged_image_does_not_keep_a_node_out(photos, tmp_path):
    """Training names that image, which helps more than a refusal."""
    content = bytearray(photos.read_bytes())
    content[int(Beton(photos).structure.rows["image"]["pointer"][0]) + 99] ^= 1
    (tmp_path / "copy.beton").write_bytes(content)
    assert key_of(tmp_path / "copy.beton") == key_of(photos)


def test_data_in_a_bucket_has_the_key_of_its_local_copy(bucket, tmp_path):
    convert(pictures(0), out=tmp_path / "data", quiet=True)
    convert(pictures(10), out=tmp_path / "data", quiet=True, append=True)
    shutil.copytree(tmp_path / "data", bucket.folder / "data")
    assert key_of(f"{bucket.url}/data") == key_of(tmp_path / "data")


def test_ffcvs_files_have_keys(ffcv_files):
    keys = [key_of(ffcv_files / f"{name}_label.beton") for name in ("jpg", "jpg", "raw")]
    assert keys[0] == keys[1] != keys[2]


class Named(list):
    identity = "a name that checkpoints hold"


class Unrepeatable(Named):
    def __getitem__(self, index):
        return torch.tensor(list(secrets.token_bytes(64)))


def own_key(samples, seed=0):
    return IndexedData(samples, default_collate, None).with_settings(RunSettings(seed=seed)).job_key()


def points(seed):
    return Named(torch.randn(100, 8, generator=torch.Generator().manual_seed(seed)))


def test_an_own_data_sets_key_comes_from_its_samples_and_not_from_its_identity():
    assert own_key(points(0)) == own_key(points(0), seed=1) != own_key(points(1))


@pytest.mark.parametrize(
    "samples",
    [range(10_000), ["a.jpg"] * 100, [(torch.zeros(3, 64, 64), n) for n in range(100)], Unrepeatable(range(100))],
    ids=["indices", "no tensors", "blank", "unrepeatable"],
)
def test_samples_that_could_be_guessed_or_that_differ_each_time_give_no_key(samples):
    assert own_key(samples) is None
