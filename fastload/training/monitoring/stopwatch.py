"""Adding up how long the computation stood still, without making the host wait for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """On a GPU the host runs ahead, so it marks the stream with events and reads them only when asked."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._marks: list[Any] = []
        self._total_s = 0.0
        self._graph_marks: list[Any] = []  # A CUDA graph records these again at each replay.
        self._replays = 0

    def mark(self, *_: object) -> None:
        """Starts, or stops if it is running."""
        if self._on_gpu:  # Only an external event can be read after a graph has recorded it.
            event = torch.cuda.Event(enable_timing=True, external=True)
            self._marks.append(torch.cuda.current_stream(self._device).record_event(event))
        else:
            self._marks.append(time.perf_counter())

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """The marks made inside belong to a new CUDA graph, which takes the place of any earlier one."""
        self.total_s()
        try:
            yield
        finally:
            self._graph_marks, self._marks = self._marks, []

    def note_replay(self) -> None:
        self._replays += 1

    @contextmanager
    def running(self) -> Iterator[None]:
        self.mark()
        yield
        self.mark()

    def total_s(self) -> float:
        """A graph's events hold the times of its latest replay, which stands for all replays since the last call."""
        if self._on_gpu and (self._marks or self._replays):
            torch.cuda.current_stream(self._device).synchronize()
        self._total_s += self._seconds(self._marks)
        if self._replays:
            self._total_s += self._replays * self._seconds(self._graph_marks)
        self._marks, self._replays = [], 0
        return self._total_s

    def _seconds(self, marks: list[Any]) -> float:
        pairs = zip(marks[::2], marks[1::2], strict=True)
        return sum(start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start for start, stop in pairs)
