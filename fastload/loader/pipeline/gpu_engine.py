"""The engine for GPUs and for outside decoders: the workers read, and two stream threads decode and render.

Each of those has its own decoder and CUDA stream, so one batch decodes while another renders and the training step
runs. Only they ever wait for the device; the consumer's stream waits for an event.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastload import capturing, interrupts
from fastload.beton.layout import JPEG
from fastload.loader.decoders import MOST_IMAGES
from fastload.loader.decoders.guard import DecoderHealth, GuardedDecoder
from fastload.loader.native import loading, worker
from fastload.loader.native.jpeg.completeness import mark_complete
from fastload.loader.outputs.base import Output
from fastload.loader.outputs.images import ImageOutput
from fastload.loader.pipeline.engine import NativeEngine, Pending, Work
from fastload.transfer import upload

STREAMS = 2
# A chunk holds this many bytes of decoded pixels, and a stream holds at most two chunks. A larger image is rendered
# by the workers.
CHUNK_BYTES = 256 << 20
# torch hands out the same 32 streams of each priority in turn. FSDP, NCCL and CUDA graphs take theirs at 0 and -1, so
# at this one a loader never shares a stream with the step, however many loaders a run has opened.
_PRIORITY = -2

Rows = NDArray[np.intp]


class GpuEngine:
    """It is started, used and stopped as a NativeEngine is."""

    def __init__(
        self, native: NativeEngine, device: torch.device, decoding: DecoderHealth | None, use_triton: bool
    ) -> None:
        """Without `decoding` the workers decode; without `use_triton` they render."""
        self.native, self.device, self.decoding, self.use_triton = native, device, decoding, use_triton
        # These are kept here, so that their decoders and streams outlive a loop.
        self._streams = [_StreamThread(self) for _ in range(STREAMS)]
        self._threads: list[ThreadPoolExecutor] = []
        self._submitted: Counter[Output] = Counter()
        # The lock guards kernel launches, because Triton compiles on first use, which is not thread-safe.
        self.lock = threading.Lock()

    def set_workers(self, count: int) -> None:
        self.native.set_workers(count)
        loading.load([mark_complete] if self.decoding else [])
        self._threads = self._threads or [ThreadPoolExecutor(1, "fastload-stream") for _ in self._streams]

    def submit(self, output: Output, samples: NDArray[np.void], plan: NDArray[np.void]) -> Pending:
        turn = self._submitted[output] % STREAMS
        self._submitted[output] += 1
        with interrupts.deferred():
            future = self._threads[turn].submit(self._streams[turn].make_batch, output, samples, plan)

        def result() -> tuple[list[torch.Tensor], Work]:
            with interrupts.deferred():  # This costs Ctrl-C no time, since `stop` would wait for the batch too.
                crops, ready, work = future.result()
            if ready is not None:
                consumer = torch.cuda.current_stream(self.device)
                consumer.wait_event(ready)
                # The loader's stream allocated these, and must not reuse their memory while the consumer reads it.
                for tensor in crops:
                    tensor.record_stream(consumer)
            return crops, work

        return result

    def stop(self) -> None:
        with interrupts.deferred():
            for thread in self._threads:
                thread.shutdown(wait=False, cancel_futures=True)
            for thread, stream in zip(self._threads, self._streams, strict=False):
                thread.shutdown()
                stream.release(keep=0)
            self._threads = []
            self.native.stop()


class _StreamThread:
    def __init__(self, engine: GpuEngine) -> None:
        self._engine, self._native, self._device = engine, engine.native, engine.device
        self._stream = torch.cuda.Stream(self._device, _PRIORITY) if self._device.type == "cuda" else None
        self._decoder = GuardedDecoder(engine.decoding, self._stream) if engine.decoding else None
        # Each pair is an event and the memory that must stay alive until it, because earlier kernels read that memory.
        self._in_use: deque[tuple[Any, object]] = deque()
        self._work = Work()

    def make_batch(
        self, output: Output, samples: NDArray[np.void], plan: NDArray[np.void]
    ) -> tuple[list[torch.Tensor], Any, Work]:
        self._work = Work()
        if self._stream:
            torch.cuda.set_device(self._device)
        with capturing.between_captures(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if not isinstance(output, ImageOutput):
                crops = self._render_in_workers(output, samples, plan)
            else:
                crops = (self._with_triton if self._engine.use_triton else self._with_numba)(output, samples, plan)
            return crops, self._event(), self._work

    def release(self, keep: int) -> None:
        while len(self._in_use) > keep:
            if event := self._in_use[0][0]:
                # The host must wait before the decoder gets this memory back. Ordering the streams would not do,
                # because nvJPEG's hardware engine is reported to ignore stream order, and could overwrite pixels
                # that a kernel has yet to read.
                event.synchronize()
            self._in_use.popleft()

    def _with_numba(self, output: ImageOutput, samples: NDArray[np.void], plan: NDArray[np.void]) -> list[torch.Tensor]:
        parts = []
        for rows in list(_chunks(np.arange(len(samples)), _pixel_bytes(output, samples))) or [np.arange(0)]:
            chunk = samples[rows]
            addresses, memory = self._decode_outside(output, chunk)
            decoded = addresses != 0
            chunk["length"][decoded] = _pixel_bytes(output, chunk[decoded])
            chunk["pointer"][decoded], chunk["mode"][decoded] = addresses[decoded], worker.IN_MEMORY
            parts.append(self._render_in_workers(output, chunk, plan[rows]))
            samples["status"][rows] = chunk["status"]
            del memory
        return [torch.cat(group, 1) if len(group) > 1 else group[0] for group in zip(*parts, strict=True)]

    def _with_triton(
        self, output: ImageOutput, samples: NDArray[np.void], plan: NDArray[np.void]
    ) -> list[torch.Tensor]:
        from fastload.loader.gpu.canvas import Canvas

        canvas = Canvas(output, plan, self._device)
        if not (self._decoder and self._decoder.still_serves()):
            output.choose_shrink(samples, plan)
        sizes = _pixel_bytes(output, samples)
        for rows in _chunks(np.flatnonzero(sizes <= CHUNK_BYTES), sizes):
            self.release(keep=1)
            chunk = samples[rows]
            addresses, memory = self._decode_outside(output, chunk)
            uploaded = None
            if (left := addresses == 0).any():
                rest = chunk[left]
                addresses[left], uploaded = self._decode_in_workers(output, rest, plan[rows[left]])
                samples["status"][rows[left]] = rest["status"]
            self._launch(canvas.add, addresses, _decoded_sides(chunk), chunk["shrink"], rows)
            self._in_use.append((self._event(), (memory, uploaded)))
            del memory, uploaded
        crops: list[torch.Tensor] = self._launch(canvas.finish)
        if len(rows := np.flatnonzero(sizes > CHUNK_BYTES)):
            huge, places = samples[rows], upload(torch.from_numpy(rows), self._device)
            for group, rendered in zip(crops, self._render_in_workers(output, huge, plan[rows]), strict=True):
                group.index_copy_(1, places, rendered.to(group.dtype))
            samples["status"][rows] = huge["status"]
        return crops

    def _decode_outside(self, output: ImageOutput, chunk: NDArray[np.void]) -> tuple[NDArray[np.int64], object]:
        """Addresses of pixels, 0 where the workers must decode after all, and the memory's owner."""
        addresses = np.zeros(len(chunk), np.int64)
        rows = np.flatnonzero((chunk["mode"] == JPEG) & (_pixel_bytes(output, chunk) <= CHUNK_BYTES))
        if not (self._decoder and self._decoder.still_serves() and len(rows)):
            return addresses, None
        jpegs, ends = chunk[rows], np.cumsum(chunk["length"][rows])
        stored = np.empty(ends[-1], np.uint8)
        jpegs["target"] = stored.ctypes.data + ends - jpegs["length"]
        self._count(self._native.run(worker.READ, output, jpegs, None))
        if jpegs["status"].any():
            return addresses, None
        started = time.perf_counter()
        is_complete = np.zeros(len(jpegs), np.bool_)
        mark_complete(stored.ctypes.data, ends.ctypes.data, len(jpegs), is_complete.ctypes.data)
        offered = np.flatnonzero(is_complete)
        if not len(offered):
            return addresses, None
        files, sides = np.split(stored, ends[:-1]), np.stack([jpegs["height"], jpegs["width"]], 1)
        addresses[rows[offered]], memory = self._decoder.decode([files[row] for row in offered], sides[offered])
        self._count(Work(decode_s=time.perf_counter() - started))
        return addresses, memory

    def _decode_in_workers(
        self, output: ImageOutput, samples: NDArray[np.void], plan: NDArray[np.void]
    ) -> tuple[NDArray[np.int64], object]:
        sizes = _pixel_bytes(output, samples)
        starts = np.cumsum(sizes) - sizes
        pinned = torch.empty(int(sizes.sum()), dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)
        samples["target"] = pinned.data_ptr() + starts
        self._count(self._native.run(worker.DECODE, output, samples, plan))
        pixels = pinned.to(self._device, non_blocking=True)
        return pixels.data_ptr() + starts, pixels

    def _render_in_workers(
        self, output: Output, samples: NDArray[np.void], plan: NDArray[np.void]
    ) -> list[torch.Tensor]:
        crops, work = self._native.submit(output, samples, plan)()
        self._count(work)
        return [upload(group, self._device) for group in crops]

    def _launch(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._engine.lock:
            started = time.perf_counter()
            result = function(*arguments)
        self._count(Work(render_s=time.perf_counter() - started))
        return result

    def _count(self, work: Work) -> None:
        self._work = self._work.plus(work)

    def _event(self) -> Any:
        return self._stream and self._stream.record_event(torch.cuda.Event(blocking=True))


def _pixel_bytes(output: ImageOutput, samples: NDArray[np.void]) -> NDArray[np.int64]:
    return output.decoded_pixel_bytes * _decoded_sides(samples).prod(0)


def _decoded_sides(samples: NDArray[np.void]) -> NDArray[np.int64]:
    """(2, samples): the widths and the heights. A JPEG decoder that shrinks rounds up."""
    return (np.stack([samples["width"], samples["height"]]) + samples["shrink"] - 1) // samples["shrink"]


def _chunks(rows: Rows, sizes: NDArray[np.int64]) -> Iterator[Rows]:
    while len(rows):
        fitting = np.searchsorted(np.cumsum(sizes[rows[:MOST_IMAGES]]), CHUNK_BYTES, "right")
        chunk, rows = np.split(rows, [max(int(fitting), 1)])
        yield chunk
