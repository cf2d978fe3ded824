import os
import re

import numpy as np
import pytest
from PIL import Image

from fastload import Beton, Loader, Supervised
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order import paged
from fastload.training.data import ordering
from tests.pictures import write_beton
from tests.training.learners import ALONE, from_set

TINY = Supervised(size=4)


@pytest.fixture(scope="module")
def sorted_file(tmp_path_factory):
    """74 MB: 24,000 images of 3 kB in 400 classes, one class after the other."""
    path = tmp_path_factory.mktemp("sorted") / "a.beton"
    return write_beton(path, [Image.new("RGB", (32, 32))] * 24_000, np.arange(24_000) // 60)


@pytest.mark.parametrize("nodes", [2, 3])
def test_a_node_reads_its_share_in_long_runs_and_holds_two_windows(sorted_file, nodes, monkeypatch):
    reads, held, most_held = [], [0], [0]
    real_read, real_advise = os.preadv, os.posix_fadvise

    def preadv(file, buffers, offset):
        reads.append(len(buffers[0]))
        held[0] += reads[-1]
        most_held[0] = max(most_held[0], held[0])
        return real_read(file, buffers, offset)

    def advise(file, offset, length, advice):
        held[0] -= length * (advice == os.POSIX_FADV_DONTNEED)
        real_advise(file, offset, length, advice)

    beton = Beton(sorted_file)
    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(os, "posix_fadvise", advise)
    options = {"batch_size": 24 // nodes, "rank": 1, "world_size": nodes, "shuffle_window_mb": 8}
    assert sum(len(labels) for _, labels in Loader(beton, recipe=TINY, order="paged", **options)) == 24_000 // nodes
    assert 1 <= sum(reads) / (24_000 * 3072 / nodes) <= 1.02
    assert np.mean(reads) > 100_000
    assert held[0] == 0
    assert most_held[0] <= 1.02 * 2 * 8e6 / nodes


def distinct_classes(path, **options):
    labels = np.stack([batch.labels for batch in Loader(path, recipe=TINY, batch_size=24, **options)])
    return np.array([np.mean([len(set(row)) for row in labels.reshape(-1, 24 * span)]) for span in (1, 50)])


@pytest.mark.slow
def test_a_sorted_file_gets_a_warning_with_a_window_that_works(sorted_file, caplog, monkeypatch):
    monkeypatch.setattr(paged, "_RUN_BYTES", (60_000, 60_000))  # in proportion to these small images
    full = distinct_classes(sorted_file)
    assert min(distinct_classes(sorted_file, order="paged", shuffle_window_mb=2) / full) < 0.9
    [needed] = re.findall(r"Raise shuffle_window_mb to ([\d.]+\d)", caplog.text)
    caplog.clear()
    assert min(distinct_classes(sorted_file, order="paged", shuffle_window_mb=float(needed)) / full) >= 0.9
    assert "sorted by class" not in caplog.text


@pytest.mark.slow
def test_training_takes_a_window_that_mixes_a_sorted_file(sorted_file, monkeypatch):
    monkeypatch.setattr(paged, "_RUN_BYTES", (60_000, 60_000))
    settings, _ = ordering.with_order(
        from_set("batch_size=24", "data.order=paged"), ImageSet(Beton(sorted_file)), ALONE
    )
    full, chosen = distinct_classes(sorted_file), settings.data.shuffle_window_mb
    assert min(distinct_classes(sorted_file, order="paged") / full) < 0.9
    assert min(distinct_classes(sorted_file, order="paged", shuffle_window_mb=chosen) / full) >= 0.9


def test_a_shuffled_file_mixes_with_any_window(tmp_path, caplog):
    labels = np.random.default_rng(0).permutation(6000) // 15
    path = write_beton(tmp_path / "a.beton", [Image.new("RGB", (2, 2))] * 6000, labels)
    assert min(distinct_classes(path, order="paged") / distinct_classes(path)) >= 0.97
    assert "sorted by class" not in caplog.text


def test_runs_follow_the_file_when_ffcv_wrote_samples_out_of_order(ffcv_files):
    images = ImageSet(Beton(ffcv_files / "jpg_label.beton"))
    assert paged.paged_order(images, 0, 2, 1).by_offset.tolist() == [2, 3, 4, 5, 8, 9, 0, 1, 6, 7, 10, 11]
