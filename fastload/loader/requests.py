"""What the pipeline is asked to load, and reading it ahead for the paged order."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.errors import FastloadError
from fastload.loader.image_set import ImageSet
from fastload.loader.order import Order, PagedOrder

_READ_BYTES = 4 << 20
# This many runs are requested ahead of the one being read, because some storage needs a queue to reach its speed.
_HINTED_RUNS = 8


class Request(NamedTuple):
    epoch: int
    indices: NDArray[np.int64]
    window: tuple[int, int] | None = None  # The paged order sets this to (epoch, window number).
    order: Order | None = None  # The samples stand in this order, from the position `start` on.
    start: int = 0

    @classmethod
    def at(cls, order: Order, epoch: int, start: int, stop: int) -> "Request":
        window = (epoch, order.window(start)) if isinstance(order, PagedOrder) else None
        return cls(epoch, order.samples(epoch, start, stop), window, order, start)

    def in_whole_pairs(self, count: int) -> tuple[NDArray[np.int64], slice]:
        """The samples with their partners for mixing, and where among them the request's own lie.

        Positions 0 and 1 of an epoch are partners, as are 2 and 3, and so on, however the batches are split. The last
        of an odd number is its own partner.
        """
        own, before = len(self.indices), self.start % 2
        if not own:
            return self.indices, slice(0, 0)
        indices, stop = self.indices, self.start + own
        if self.order and (before or stop % 2):
            indices = self.order.samples(self.epoch, self.start - before, min(stop + stop % 2, count))
        return np.append(indices, indices[-1:]) if len(indices) % 2 else indices, slice(before, before + own)


def advise(descriptor: int, offset: int, length: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, getattr(os, f"POSIX_FADV_{advice}"))


class Requests:
    """Hands requests on as they come."""

    read_s = 0.0

    def __init__(self, requests: Iterator[Request]) -> None:
        self._requests = requests

    def next(self, block: bool) -> Request | None:
        """None at the end, or if `block` is false and none is ready."""
        return next(self._requests, None)

    def done(self) -> None:
        """The oldest request that was handed on needs its bytes no more."""

    def close(self) -> None:
        pass


class ReadAhead(Requests):
    """Hands a window's requests on once its runs are in the page cache, and evicts them when they are done.

    Two windows are held at most: the one in use and the one being read.
    """

    def __init__(self, requests: Iterator[Request], images: ImageSet) -> None:
        super().__init__(requests)
        self._images, self._file = images, images.beton.file.descriptor
        self._room = threading.Semaphore(2)
        self._ready: queue.SimpleQueue[Request | Exception | None] = queue.SimpleQueue()
        # Each request has an entry. It holds the window's runs for a window's last request, and is None for the others.
        self._to_evict: deque[list[tuple[int, int]] | None] = deque()
        self._spent: deque[list[tuple[int, int]]] = deque()
        self._closed = self._ended = False
        self._thread = threading.Thread(target=self._read_windows, name="fastload-read-ahead", daemon=True)
        self._thread.start()

    def next(self, block: bool) -> Request | None:
        if self._ended or (not block and self._ready.empty()):
            return None
        # This cannot block for ever, because the thread always ends by putting None or an error.
        request = self._ready.get()
        self._ended = not isinstance(request, Request)
        if isinstance(request, Exception):
            raise FastloadError(f"Cannot read {self._images.beton.path}: {request}. Check its storage.") from request
        return request

    def done(self) -> None:
        if (runs := self._to_evict.popleft()) is not None:
            self._spent.append(runs)
            self._room.release()

    def close(self) -> None:
        self._closed = True
        self._room.release()
        self._thread.join()
        self._evict()

    def _evict(self) -> None:
        while self._spent:
            for start, stop in self._spent.popleft():
                advise(self._file, start, stop - start, "DONTNEED")

    def _read_windows(self) -> None:
        buffer = memoryview(bytearray(_READ_BYTES))
        try:
            for _, group in groupby(self._requests, key=lambda request: request.window):
                requests = list(group)
                runs = self._runs(np.concatenate([request.indices for request in requests]))
                self._room.acquire()
                self._evict()
                self._read(runs, buffer)
                if self._closed:
                    break
                self._to_evict.extend([*[None] * (len(requests) - 1), runs])
                for request in requests:
                    self._ready.put(request)
            self._ready.put(None)
        except Exception as error:
            self._ready.put(error)

    def _read(self, runs: list[tuple[int, int]], buffer: memoryview) -> None:
        for number, (start, stop) in enumerate(runs):
            started = time.perf_counter()
            for later_start, later_stop in runs[number + _HINTED_RUNS : number + _HINTED_RUNS + 1]:
                advise(self._file, later_start, later_stop - later_start, "WILLNEED")
            for offset in range(start, stop, _READ_BYTES):
                if self._closed:
                    return
                os.preadv(self._file, [buffer[: stop - offset]], offset)
            self.read_s += time.perf_counter() - started

    def _runs(self, indices: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Byte ranges in file order, joined where they nearly touch."""
        if not len(indices):
            return []
        starts, stops = map(np.sort, self._images.spans(indices))
        apart = starts[1:] > stops[:-1] + 4096
        return list(zip(starts[np.r_[True, apart]].tolist(), stops[np.r_[apart, True]].tolist(), strict=True))
