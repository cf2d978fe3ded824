import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastload import FastloadError
from fastload.storage.cache import LEAST_GB, Cache
from tests.buckets import disk_use
from tests.commands import started, wait_until

CONTENT = memoryview(os.urandom(3_000_000))
KEY, OTHER_KEY = "a" * 32, "b" * 32
WRITER = """
import itertools, sys
from fastload.storage.cache import Cache
content = memoryview(open(sys.argv[2], "rb").read())
for job in itertools.count():
    cache = Cache(sys.argv[1], 0.002)
    for start in range(0, len(content), 50_000):
        cache.write(f"{job % 5:032}", start, content[start : start + 50_000])
    open(sys.argv[2] + ".progress", "a").write("x")
"""


def held_bytes(cache, key):
    pieces = cache.read(key, 0, len(CONTENT))
    assert all(piece == CONTENT[start : start + len(piece)] for start, piece in pieces)
    return sum(len(piece) for _, piece in pieces)


spans = st.tuples(st.integers(0, 900_000), st.integers(1, 600_000)).map(lambda pair: range(pair[0], sum(pair)))


@given(st.lists(spans, max_size=6), spans)
def test_it_gives_back_exactly_what_it_was_given(tmp_path_factory, written, wanted):
    cache, is_held = Cache(tmp_path_factory.mktemp("cache"), 1), bytearray(len(CONTENT))
    for span in written:
        cache.write(KEY, span.start, CONTENT[span.start : span.stop])
        is_held[span.start : span.stop] = b"\1" * len(span)
    pieces = cache.read(KEY, wanted.start, wanted.stop)
    assert sum(len(piece) for _, piece in pieces) == is_held[wanted.start : wanted.stop].count(1)
    assert all(piece == CONTENT[start : start + len(piece)] for start, piece in pieces)


def test_processes_that_share_it_stay_within_the_limit_and_may_be_killed(tmp_path):
    (tmp_path / "content").write_bytes(CONTENT)
    (progress := tmp_path / "content.progress").touch()
    folder, sizes = tmp_path / "cache", []
    with started(*[[sys.executable, "-c", WRITER, folder, tmp_path / "content"]] * 2):
        wait_until(lambda: sizes.append(disk_use(folder)) or progress.stat().st_size > 60)
    assert 1_000_000 < max(sizes) <= 2_000_000
    cache = Cache(folder, 0.002)
    assert sum(held_bytes(cache, f"{job:032}") for job in range(5)) < 2_000_000
    cache = Cache(folder, 0.002)
    cache.write(KEY, 0, CONTENT[:1_500_000])
    assert held_bytes(cache, KEY) == 1_500_000


def test_a_later_job_and_a_lower_limit_drop_only_its_own_files(tmp_path):
    first = Cache(tmp_path, 0.004)
    first.write(KEY, 0, CONTENT)
    foreign = [tmp_path / "train.beton", tmp_path / f"{KEY}.bytes", first.folder / "notes.bytes"]
    for file in foreign:
        file.write_text("mine")
    second = Cache(tmp_path, 0.004)
    second.write(OTHER_KEY, 0, CONTENT)
    assert (held_bytes(second, KEY), held_bytes(second, OTHER_KEY)) == (0, len(CONTENT))
    assert (held_bytes(Cache(tmp_path, 0.001), OTHER_KEY), disk_use(tmp_path) < 1e6) == (0, True)
    assert [file.read_text() for file in foreign] == ["mine"] * 3


@pytest.mark.parametrize("name", [f"{KEY}.bytes", "index.sqlite"])
def test_what_a_power_cut_has_damaged_is_not_used(tmp_path, name):
    Cache(tmp_path).write(KEY, 0, CONTENT)
    with (Cache(tmp_path).folder / name).open("r+b") as file:
        file.write(bytes(100))
    cache = Cache(tmp_path)
    assert held_bytes(cache, KEY) < len(CONTENT)
    cache.write(KEY, 0, CONTENT)
    assert held_bytes(cache, KEY) == len(CONTENT)


def test_a_limit_that_is_too_small_is_refused_with_one_that_works(tmp_path):
    with pytest.raises(FastloadError, match=f"The least that works is cache_gb={LEAST_GB}"):
        Cache(tmp_path, LEAST_GB / 2)
    cache = Cache(tmp_path, LEAST_GB)
    cache.write(KEY, 0, CONTENT[:500_000])
    assert held_bytes(cache, KEY) == 500_000
