"""Bringing samples from object storage into memory, in as few and as large requests as their places allow."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fastload.beton.file import REMEDY
from fastload.errors import FastloadError
from fastload.loader.io.image_set import ImageSet
from fastload.loader.io.locations import Located
from fastload.loader.native import loading, worker
from fastload.loader.native.pool import FUNCTIONS, address_of
from fastload.storage.remote_file import PARALLEL_REQUESTS, REQUEST_BYTES, RemoteFile, results_of

_PADDING_BYTES = 64  # A gap of this size holds no other sample.
# This many bytes of samples that a selection has dropped are fetched along, since a further request would cost more.
_MOST_DROPPED_BYTES = 8 << 10


class Fetcher:
    def __init__(self, images: ImageSet, cancel: threading.Event) -> None:
        self._data, self._cancel = images.data, cancel
        self._is_remote = np.array([part.is_remote for part in images.data.parts])
        self._threads = ThreadPoolExecutor(PARALLEL_REQUESTS, "fastload-fetch")
        loading.load([worker.first_damaged])

    def fetch(self, located: Located, following: Located | None = None) -> None:
        """Afterwards the samples point to checked bytes in memory.

        A run of the paged order mostly straddles two windows. So those of the `following` window's samples that adjoin
        these come along, which halves the requests.
        """
        owners = [located, *filter(None, [following])]
        columns = [(owner, samples) for owner in owners for samples in owner.samples.values()]
        blobs = np.concatenate([samples for _, samples in columns])
        parts = np.concatenate([owner.parts for owner, _ in columns])
        indices = np.concatenate([owner.indices for owner, _ in columns])
        rows = np.flatnonzero(self._is_remote[parts] & (blobs["file"] != worker.FETCHED))
        rows = rows[np.lexsort((blobs["pointer"][rows], parts[rows]))]
        wanted, parts, indices = blobs[rows], parts[rows], indices[rows]
        is_due = rows < len(located) * len(located.samples)
        spans = _ranges(wanted, parts, indices, self._data.locate(indices)[1])
        ranges = [slice(*span) for span in spans if is_due[slice(*span)].any()]
        tasks = [
            self._threads.submit(self._fetch_range, wanted[span], int(parts[span.start]), indices[span], owners)
            for span in ranges
        ]
        for span, content in zip(ranges, results_of(tasks, self._cancel), strict=True):
            # The checksums have been checked, so the workers need not.
            wanted["file"][span], wanted["row"][span] = worker.FETCHED, 0
            for owner in owners[:1] if is_due[span].all() else owners:
                owner.memory.append(content)
        blobs[rows] = wanted
        ends = np.cumsum([len(samples) for _, samples in columns])
        for (_, samples), fetched in zip(columns, np.split(blobs, ends[:-1]), strict=True):
            samples[:] = fetched

    def close(self) -> None:
        self._cancel.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fetch_range(
        self, blobs: NDArray[np.void], number: int, indices: NDArray[np.int64], owners: list[Located]
    ) -> NDArray[np.uint8]:
        """Changes the blobs' pointers from offsets in the object to addresses in the array that it returns.

        The blobs point to rows that the `owners` hold, so those are kept alive even if the loop has ended.
        """
        part = self._data.parts[number]
        file, start, stop = part.file(), int(blobs["pointer"][0]), int((blobs["pointer"] + blobs["length"]).max())
        assert isinstance(file, RemoteFile)
        damaged = 0

        def is_right(content: NDArray[np.uint8]) -> bool:
            nonlocal damaged
            shift = address_of(content) - start
            damaged = worker.first_damaged(address_of(blobs), len(blobs), shift, FUNCTIONS["crc32"])
            return damaged == len(blobs)

        content = file.read_checked(start, stop, is_right, self._cancel)
        if content is None:
            beton, place = self._data.find(int(indices[damaged]))
            # It may be the index that was damaged on its way into the cache.
            file.forget(0, beton.structure.blobs.start)
            file.forget(beton.structure.blobs.stop, file.size)
            raise FastloadError(f"{beton.name_sample(place)} is damaged: it fails its checksum. {REMEDY}")
        blobs["pointer"] += address_of(content) - start
        return content


def locate_and_fetch(images: ImageSet, indices: NDArray[np.int64]) -> Located:
    """Finds and fetches a few samples at once, for use outside a loop."""
    located = images.locate(indices)
    if images.data.is_remote:
        with closing(Fetcher(images, threading.Event())) as fetcher:
            fetcher.fetch(located)
    return located


def _ranges(
    blobs: NDArray[np.void], parts: NDArray[np.int64], indices: NDArray[np.int64], places: NDArray[np.int64]
) -> list[tuple[int, int]]:
    """The rows of the blobs, which are in file order, that each request brings. None brings another rank's samples."""
    if not len(blobs):
        return []
    starts = blobs["pointer"]
    gaps = starts[1:] - starts[:-1] - blobs["length"][:-1]
    # Between neighbours there may be the rest of a page, or fields that were not asked for.
    widest_gaps = np.where(np.abs(np.diff(places)) <= 1, REQUEST_BYTES // 8, _MOST_DROPPED_BYTES)
    are_neighbours = (np.abs(np.diff(indices)) <= 1) & (gaps < widest_gaps)
    begins_run = np.r_[True, (parts[1:] != parts[:-1]) | ~(are_neighbours | (gaps <= _PADDING_BYTES))]
    run_starts = starts[np.flatnonzero(begins_run)][np.cumsum(begins_run) - 1]
    begins_request = begins_run | np.r_[False, np.diff((starts - run_starts) // REQUEST_BYTES) != 0]
    return list(pairwise([*np.flatnonzero(begins_request).tolist(), len(blobs)]))
