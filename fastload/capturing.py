"""Capturing a CUDA graph in a process whose other threads use the GPU too."""

import ctypes
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

Result = TypeVar("Result")

_RELAXED_MODE = 2  # This is the driver's CU_STREAM_CAPTURE_MODE_RELAXED.


class _Gate:
    """Any number of background threads may use the GPU at once, but none during a capture.

    A decoder that frees memory or waits for the whole device would spoil a capture, from any thread. And torch hands
    out each of its streams again and again, so a thread's stream may be one that the capture reaches.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._users, self._is_closed = 0, False

    @contextmanager
    def passing(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed)
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    @contextmanager
    def closed(self) -> Iterator[None]:
        try:
            with self._changed:
                self._is_closed = True
                self._changed.wait_for(lambda: not self._users)
            yield
        finally:
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()


_gate = _Gate()
between_captures = _gate.passing  # A background thread does all its work on the GPU inside this context.


def capture(function: Callable[[], Result], stream: torch.cuda.Stream) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Records what `function` queues, without running any of it. After a failure, the GPU is as usable as before."""
    graph = torch.cuda.CUDAGraph()
    with _gate.closed(), _without_collecting(), torch.cuda.stream(stream):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph gets memory of its own, and cannot use what the allocator has cached.
        # NCCL's watchdog polls its events from another thread, which the default mode would forbid.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = function()
        except BaseException:
            with suppress(RuntimeError):
                _end(graph, stream)
            graph.reset()
            raise
        _end(graph, stream)
    return graph, result


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Garbage is collected before, and not inside: an old loader's decoder frees device memory as it goes."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """Ends the capture.

    If CUDA rejects it, torch 2.11 goes on as if it were still under way: it refuses to draw random numbers, and never
    reuses a batch's memory. Letting it end an empty capture in its place puts that right.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.cuda_stream)
        driver.cuStreamBeginCapture_v2(handle, _RELAXED_MODE)
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            graph.capture_end()
        if torch.cuda.is_current_stream_capturing():
            driver.cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
        graph.reset()
        raise
