"""The Python side of the workers: starting them, posting tasks and waiting for results."""

import ctypes
import os
import select
import struct
import threading
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload import interrupts
from fastload.errors import FastloadError
from fastload.loader.native import worker
from fastload.loader.native.c_functions import from_zlib, function_address
from fastload.loader.native.jpeg import decoding, library

_TICKET = struct.Struct("q")
FUNCTIONS = {name: function_address(getattr(ctypes.CDLL(None), name)) for name in worker.LIBC}
FUNCTIONS["crc32"] = from_zlib("crc32")


class ScratchSizes(NamedTuple):
    """Bytes that each worker reserves. Only the pages that it touches take memory."""

    stored: int
    pixels: int
    scratch: int


def address_of(array: NDArray[Any]) -> int:
    """`__array_interface__` would describe a record's fields in Python code, and drop a Ctrl-C that lands there."""
    return array.ctypes.data


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    block = np.empty(count + 64, np.uint8)
    return block[-address_of(block) % 64 :][:count]


class Task:
    """One batch's work. It keeps alive every array that the workers are given the address of."""

    def __init__(self, last_stage: int, samples: NDArray[np.void], plan: NDArray[np.void], **arrays: NDArray[Any]):
        self.samples, self.plan, self._arrays = samples, plan, arrays
        self.memory: object = None  # This keeps alive the memory that the targets point into.
        self.record = np.zeros((), worker.TASK)
        self.record["last_stage"] = last_stage
        self.record["count"], self.record["views"] = plan.shape
        self.record["crop_bytes"] = plan.itemsize
        for name, array in {"samples": samples, "plan": plan, **arrays}.items():
            self.record[name] = address_of(array)
        self.address = address_of(self.record)


class WorkerPool:
    """Any thread may submit and wait; only one resizes and closes. The routines that it runs must be loaded.

    After an exception in any method, the pool can only be closed. If `close` is interrupted, it may be called again.
    """

    def __init__(self, sizes: ScratchSizes) -> None:
        self.size = 0
        self._sizes = sizes
        self._tickets, self._post_ticket = os.pipe()
        self._reports, self._post_report = os.pipe()
        self._descriptors = [self._tickets, self._post_ticket, self._reports, self._post_report]
        self._poller = select.poll()
        self._poller.register(self._reports, select.POLLIN)
        self._reading = threading.Lock()
        self._threads: list[threading.Thread] = []
        # Workers enter and leave this set themselves. Once `start` or `join` has been interrupted, nobody else can tell
        # whether a thread runs.
        self._serving: set[int] = set()
        self._running: dict[int, Task] = {}
        self._failure: BaseException | None = None
        self._owner, self._is_stopping = os.getpid(), False

    def resize(self, size: int) -> None:
        if self.size < size:
            with interrupts.deferred():
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                while self.size < size:
                    thread = threading.Thread(target=self._work, name="fastload-worker", daemon=True)
                    self._threads.append(thread)
                    thread.start()
                    self.size += 1
        if self.size > size:
            leaving, self.size = self.size - size, size
            os.write(self._post_ticket, _TICKET.pack(0) * leaving)

    def submit(self, task: Task) -> None:
        tickets = min(self.size, len(task.samples))
        if tickets:
            task.record["tickets_left"] = tickets
            self._running[task.address] = task
            os.write(self._post_ticket, _TICKET.pack(task.address) * tickets)

    def wait(self, task: Task) -> None:
        while task.address in self._running:
            if self._owner != os.getpid() or not self._descriptors:
                raise FastloadError("This loop's workers are gone: it was closed or forked. Start a new loop.")
            if self._failure:
                self._abandon()  # The other workers may still write into memory that the caller is about to free.
                if isinstance(self._failure, MemoryError):
                    raise self._failure
                raise FastloadError(f"A loader worker died: {self._failure!r}") from self._failure
            with self._reading:
                if task.address in self._running and self._poller.poll(200):
                    for (address,) in _TICKET.iter_unpack(os.read(self._reports, 4096)):
                        del self._running[address]

    def close(self) -> None:
        """Each worker finishes at most the sample that it holds."""
        if self._owner != os.getpid():
            return
        self._abandon()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _abandon(self) -> None:
        with interrupts.deferred():
            self._is_stopping = True
            for task in list(self._running.values()):
                task.record["count"] = 0
            if self._descriptors and (serving := len(self._serving)):
                os.write(self._post_ticket, _TICKET.pack(0) * serving)
            for thread in self._threads:
                if thread.is_alive():
                    thread.join()
            while self._serving:  # Up to Python 3.12, a `join` that is interrupted marks its thread as ended.
                time.sleep(0.001)

    def _work(self) -> None:
        # A worker enters the set before it looks at the flag, and `_abandon` sets the flag before it counts the set.
        # So a worker either gets a ticket to leave, or never reads the pipe.
        self._serving.add(threading.get_ident())
        try:
            if not self._is_stopping:
                self._serve()
        except BaseException as error:
            self._failure = error
        finally:
            self._serving.remove(threading.get_ident())

    def _serve(self) -> None:
        arrays: dict[str, Any] = {name: aligned_bytes(size) for name, size in self._sizes._asdict().items()}
        arrays |= {"decoder": library.decoder_record(), "request": np.zeros((), decoding.REQUEST)}
        values = {"tickets": self._tickets, "reports": self._post_report, **FUNCTIONS}
        state = np.zeros((), worker.WORKER)
        for name, value in (values | {name: address_of(array) for name, array in arrays.items()}).items():
            state[name] = value
        worker.serve(address_of(state))
