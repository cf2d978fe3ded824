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

    def mark(self, *_: object) -> None:
        """Starts, or stops if it is running."""
        self._marks.append(
            torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
            if self._on_gpu
            else time.perf_counter()
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        self.mark()
        yield
        self.mark()

    def total_s(self) -> float:
        marks, self._marks = self._marks, []
        if self._on_gpu and marks:
            marks[-1].synchronize()
        for start, stop in zip(marks[::2], marks[1::2], strict=True):
            self._total_s += start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start
        return self._total_s
