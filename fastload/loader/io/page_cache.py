"""Reading runs of local files into the system's page cache, and dropping them from it."""

import os
import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fastload.beton.file import OpenFile
from fastload.data.data_set import DataSet
from fastload.data.parts import Part
from fastload.errors import FastloadError
from fastload.loader.io.locations import Located

_READ_BYTES = 4 << 20
_NEARLY_TOUCHING = 4096
# This many runs are requested ahead of the one being read, because some storage needs a queue to reach its speed.
_HINTED_RUNS = 8


class Run(NamedTuple):
    part: Part
    start: int
    stop: int


def advise(part: Part, offset: int, length: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise") and isinstance(file := part.file(), OpenFile):
        os.posix_fadvise(file.descriptor, offset, length, getattr(os, f"POSIX_FADV_{advice}"))


def expect_reads(data: DataSet, advice: str) -> None:
    for part in data.parts:
        if part.kept_file:
            advise(part, 0, 0, advice)


def runs_of(data: DataSet, located: Located) -> list[Run]:
    """The local samples' bytes, in file order and joined where they nearly touch."""
    samples, parts = np.concatenate(list(located.samples.values())), np.tile(located.parts, len(located.samples))
    if not len(samples):
        return []
    by_place = np.lexsort((samples["pointer"], parts))
    parts, starts = parts[by_place], samples["pointer"][by_place]
    stops = starts + samples["length"][by_place]
    apart = (parts[1:] != parts[:-1]) | (starts[1:] > stops[:-1] + _NEARLY_TOUCHING)
    firsts = np.flatnonzero(np.r_[True, apart])
    spans = zip(
        parts[firsts].tolist(), starts[firsts].tolist(), np.maximum.reduceat(stops, firsts).tolist(), strict=True
    )
    return [Run(data.parts[part], start, stop) for part, start, stop in spans if not data.parts[part].is_remote]


def read(runs: list[Run], cancel: threading.Event) -> None:
    buffer = memoryview(bytearray(_READ_BYTES if runs else 0))
    for number, (part, start, stop) in enumerate(runs):
        for later in runs[number + _HINTED_RUNS : number + _HINTED_RUNS + 1]:
            advise(later.part, later.start, later.stop - later.start, "WILLNEED")
        file = part.file()
        assert isinstance(file, OpenFile)
        for offset in range(start, stop, _READ_BYTES):
            if cancel.is_set():
                return
            os.preadv(file.descriptor, [buffer[: stop - offset]], offset)


def evict(runs: list[Run]) -> None:
    # This only frees memory sooner, so a file that has gone in the meantime does not matter.
    with suppress(FastloadError):
        for part, start, stop in runs:
            advise(part, start, stop - start, "DONTNEED")
