"""Timing how fast a node reads its data, from a disk or over the network."""

import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastload.data.parts import Part
from fastload.loader.io.image_set import ImageSet
from fastload.loader.io.page_cache import advise
from fastload.storage.remote_file import PARALLEL_REQUESTS, RemoteFile

_RUN_BYTES, _MOST_RUNS = 4 << 20, 64
_NETWORK_S = 1.5

Span = tuple[int, int]  # These are an offset and a length.


def measure(images: ImageSet) -> dict[str, float]:
    """Times reading the largest part. If some parts are in object storage, it takes the largest of those."""
    data = images.data
    number = max(range(len(data.parts)), key=lambda n: (data.parts[n].is_remote, len(data.parts[n])))
    part = data.parts[number]
    places = np.r_[0, np.random.default_rng().integers(min(len(part), 4096) if part.is_remote else len(part), size=300)]
    samples = images.locate(data.starts[number] + places).samples[images.image.field]
    singles = list(zip(samples["pointer"].tolist(), samples["length"].tolist(), strict=True))
    first = int(samples["pointer"].min())
    if part.is_remote:
        return _measure_network(part, singles, first)
    advise(part, 0, 0, "RANDOM")
    count, _, random_s = _read_from_disk(part, singles)
    runs = ((start, _RUN_BYTES) for start in range(first, part.facts.size, _RUN_BYTES)[:_MOST_RUNS])
    _, size, sequential_s = _read_from_disk(part, runs)
    return {"random_images_per_s": count / random_s, "sequential_mb_per_s": size / sequential_s / 1e6}


def _read_from_disk(part: Part, spans: Iterable[Span]) -> tuple[int, int, float]:
    """The reads, bytes and seconds of one reader. Only what is about to be read is evicted from the page cache."""
    file, count, size, spent_s = part.file(), 0, 0, 0.0
    for offset, length in spans:
        advise(part, offset >> 21 << 21, length + _RUN_BYTES, "DONTNEED")
        started = time.perf_counter()
        size += len(file.read(offset, offset + length))
        count, spent_s = count + 1, spent_s + time.perf_counter() - started
        if spent_s > 0.5:
            break
    return count, size, spent_s


def _measure_network(part: Part, singles: list[Span], first: int) -> dict[str, float]:
    """Times fetching, past the cache, with as many requests at once as the loader makes."""
    file = part.file()
    assert isinstance(file, RemoteFile)

    def seconds_for(span: Span) -> float:
        started = time.perf_counter()
        file.fetch(span[0], span[0] + span[1])
        return time.perf_counter() - started

    latency_s = statistics.median(map(seconds_for, singles[:5]))
    # The requests grow until a round of them takes long enough, so that a slow link is not flooded.
    room, length = file.size - first, 16 << 10
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
        while True:
            length, started = min(length, room), time.perf_counter()
            starts = (first + number * length % (room - length + 1) for number in range(PARALLEL_REQUESTS))
            list(threads.map(seconds_for, [(start, length) for start in starts]))
            spent_s = time.perf_counter() - started
            if spent_s > _NETWORK_S / 2 or length >= min(_RUN_BYTES, room):
                break
            length *= 2
    bytes_per_s = PARALLEL_REQUESTS * length / spent_s
    by_size = bytes_per_s / statistics.fmean(size for _, size in singles)
    return {
        "random_images_per_s": min(PARALLEL_REQUESTS / latency_s, by_size),
        "sequential_mb_per_s": bytes_per_s / 1e6,
        "network_latency_ms": 1000 * latency_s,
    }
