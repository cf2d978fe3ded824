"""Several betons as one data set, against one beton of the same samples."""

import pickle
import sys

import pytest
import torch

from fastload import Beton, CenterCrop, FastloadError, Loader, MultiCrop, convert
from fastload.data import index
from tests.commands import finished, started
from tests.pictures import encoded, picture, write_beton

RECIPE = MultiCrop(global_size=16, local_size=8, local_crops=2)
IMAGES = [encoded(picture(seed, 24, 24)) for seed in range(60)]


def assert_same_batches(loader, other):
    pairs = list(zip(loader, other, strict=True))
    assert pairs
    for ours, theirs in pairs:
        assert (ours.indices.tolist(), ours.labels.tolist()) == (theirs.indices.tolist(), theirs.labels.tolist())
        assert all(map(torch.equal, ours.images, theirs.images))


def cut_into(folder, size):
    starts = range(0, len(IMAGES), size)
    return [write_beton(folder / f"{at}.beton", IMAGES[at : at + size], range(at, at + size)) for at in starts]


@pytest.mark.parametrize("order", ["random", "paged", "sequential"])
@pytest.mark.parametrize("size", [25, 5], ids=["held open", "read by pages"])
def test_a_list_gives_the_batches_of_one_file(tmp_path, order, size):
    whole = write_beton(tmp_path / "whole.beton", IMAGES, range(60))
    options = {"recipe": RECIPE, "batch_size": 4, "order": order, "rank": 1, "world_size": 2}
    loader = Loader(cut_into(tmp_path, size), **options)
    assert_same_batches(pickle.loads(pickle.dumps(loader)), Loader(whole, **options))


def test_an_index_that_is_too_large_to_keep(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_WHOLE_INDEX_BYTES", 0)
    monkeypatch.setattr(index, "_RECENT_PAGES_BYTES", 0)
    dots = [(picture(n % 3, 2, 2), n) for n in range(3000)]
    files = [Beton(convert(dots, out=tmp_path, part=(number, 2), quiet=True)["train"]) for number in (1, 2)]
    labels = [file[place]["label"] for file in files for place in range(len(file))]
    batches = list(Loader(tmp_path, recipe=CenterCrop(size=2), order="random", batch_size=500))
    assert len(batches) == 6
    assert all(batch.labels.tolist() == [labels[i] for i in batch.indices.tolist()] for batch in batches)


def test_more_parts_than_open_files(tmp_path):
    files = [write_beton(tmp_path / f"{n}.beton", IMAGES[:1], [n]) for n in range(150)]
    code = """
import resource, sys
from fastload import CenterCrop, Loader
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for order in ("sequential", "paged"):
    [batch] = Loader(sys.argv[1:], recipe=CenterCrop(size=8), batch_size=150, order=order)
    print(sorted(batch.labels.tolist()))
"""
    with started([sys.executable, "-c", code, *files]) as process:
        assert finished(process)[0][0] == f"{list(range(150))}\n" * 2


def test_classes_are_joined_by_name(tmp_path):
    first = write_beton(tmp_path / "a.beton", IMAGES[:3], [0, 1, -1], ["cat", "dog"])
    second = write_beton(tmp_path / "b.beton", IMAGES[:2], [0, 1], ["ant", "cat"])
    loader = Loader([first, second], recipe=CenterCrop(size=8))
    assert (loader.classes, next(iter(loader)).labels.tolist()) == (["cat", "dog", "ant"], [0, 1, -1, 2, 0])
    assert (len(loader.beton), loader.beton[3]["label"], loader.beton.source(4)) == (5, 2, "folder/1.jpg")


def test_a_damaged_sample_is_named_with_its_part(tmp_path):
    files = cut_into(tmp_path, 5)
    content = bytearray(files[3].read_bytes())
    content[content.index(IMAGES[17]) + 700] ^= 1
    files[3].write_bytes(content)
    with pytest.raises(FastloadError, match=r"folder/2\.jpg.*15\.beton|15\.beton.*folder/2\.jpg"):
        list(Loader(files, recipe=RECIPE, batch_size=4))


def test_a_state_is_refused_by_the_same_files_in_another_order(tmp_path):
    files = cut_into(tmp_path, 30)
    with pytest.raises(FastloadError, match="This state was saved with data"):
        Loader(files[::-1], batch_size=4).load_state_dict(Loader(files, batch_size=4).state_dict())
