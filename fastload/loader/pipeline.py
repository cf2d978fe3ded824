"""Keeping an engine ahead of its consumer: prefetching, timing and tuning. The Loader and the trainer both use it."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.errors import UsageError, require_integer
from fastload.loader.advice import starvation_advice
from fastload.loader.autotune import MOST_WORKERS, Tuner, Window
from fastload.loader.batch import Batch
from fastload.loader.engine import Pending, Work
from fastload.loader.image_set import ImageSet
from fastload.loader.plan import draw_plan
from fastload.loader.ranks import cores_for_this_rank
from fastload.loader.recipes import MultiCrop, Recipe
from fastload.loader.requests import ReadAhead, Request, Requests, advise
from fastload.loader.selection import select_engine
from fastload.transfer import upload

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_STARVED_FOR_S = 2.0


class Pipeline:
    """One loop at a time. Threads exist only while a loop runs."""

    def __init__(
        self,
        images: ImageSet,
        recipe: Recipe,
        *,
        batch_size: int,
        seed: int = 0,
        order: str = "sequential",
        num_workers: int | Literal["auto"] = "auto",
        device: str | int | torch.device = "cpu",
        decoder: str = "auto",
        dtype: torch.dtype = torch.float32,
        on_advice: Callable[[str], None] | None = None,
    ) -> None:
        if dtype not in _DTYPES:
            raise UsageError(f"dtype cannot be {dtype!r}. Choose from: {', '.join(map(str, _DTYPES))}.")
        # DataLoader's num_workers=0 means the least parallelism, which here is one thread.
        fixed = None if num_workers == "auto" else require_integer("num_workers", num_workers, 0, MOST_WORKERS) or 1
        self._images, self._recipe, self._views, self._seed = images, recipe, recipe.views(), seed
        self._order, self._on_advice = order, on_advice
        cores = cores_for_this_rank()
        self._selection = select_engine(images, recipe, device, decoder, dtype, cores, fixed)
        self._engine, self.device = self._selection.engine, self._selection.device
        batch_bytes = batch_size * 3 * int((self._views["size"] ** 2).sum()) * dtype.itemsize
        self._tuner = Tuner(cores, fixed, batch_size, batch_bytes)
        self._work, self._batches, self._samples = Work(), 0, 0
        self.wait_s = 0.0
        self.advice: str | None = None
        weakref.finalize(self, self._engine.stop)  # This also runs at exit, before the workers' memory is freed.

    def batches(self, requests: Iterator[Request]) -> Generator[Batch, None, None]:
        advise(self._images.beton.file.descriptor, 0, 0, "NORMAL" if self._order == "sequential" else "RANDOM")
        source = ReadAhead(requests, self._images) if self._order == "paged" else Requests(requests)
        in_flight: deque[tuple[Request, NDArray[np.void], Pending]] = deque()
        asked = handed = time.perf_counter()
        process_cpu_s = time.process_time()
        self._tuner.restart()
        try:
            self._top_up(in_flight, source, block=True)
            while in_flight:
                batch, work = self._finish(*in_flight.popleft())
                source.done()
                self._top_up(in_flight, source, block=False)
                now, earlier_cpu_s, process_cpu_s = time.perf_counter(), process_cpu_s, time.process_time()
                self._account(len(batch.indices), work, asked - handed, now - asked, process_cpu_s - earlier_cpu_s)
                handed = now
                yield batch
                asked = time.perf_counter()
                del batch  # Dropping the batch lets its memory serve the next one.
                self._top_up(in_flight, source, block=not in_flight)
        finally:
            self._engine.stop()
            source.close()
            self._work = self._work.plus(Work(read_s=source.read_s))

    def stats(self) -> dict[str, Any]:
        return {
            "images": self._samples,
            "batches": self._batches,
            "read_s": self._work.read_s,
            "decode_s": self._work.decode_s,
            "render_s": self._work.render_s,
            "worker_cpu_s": self._work.cpu_s,
            "wait_s": self.wait_s,
            "num_workers": self._tuner.workers,
            "prefetch": self._tuner.prefetch,
            "cores": self._tuner.cores,
            "reason": self._tuner.reason,
            "advice": self.advice,
            "order": self._order,
            **self._selection.stats(),
        }

    def _top_up(self, in_flight: deque[Any], source: Requests, block: bool) -> None:
        while len(in_flight) < self._tuner.prefetch and (request := source.next(block and not in_flight)):
            self._engine.set_workers(self._tuner.workers)
            samples = self._images.samples(request.indices)
            sizes = samples["width"], samples["height"]
            plan = draw_plan(self._views, self._seed, request.epoch, request.indices, *sizes)
            in_flight.append((request, samples, self._engine.submit(samples, plan)))

    def _finish(self, request: Request, samples: NDArray[np.void], pending: Pending) -> tuple[Batch, Work]:
        try:
            crops, work = pending()
        except MemoryError:
            raise self._images.memory_error() from None
        self._images.raise_first_failure(request.indices, samples["status"])
        labels = upload(torch.from_numpy(self._images.labels(request.indices)), self.device)
        images = tuple(crops) if isinstance(self._recipe, MultiCrop) else crops[0][0]
        return Batch(images, labels, torch.from_numpy(request.indices)), work

    def _account(self, samples: int, work: Work, consumer_s: float, wait_s: float, process_cpu_s: float) -> None:
        self._work = self._work.plus(work)
        self._batches += 1
        self._samples += samples
        self.wait_s += wait_s
        tuner = self._tuner
        tuner.observe(Window(1, work.worker_s, work.cpu_s, work.read_s, consumer_s, wait_s, process_cpu_s - work.cpu_s))
        if self.advice is None and tuner.starved and tuner.starved.elapsed_s >= _STARVED_FOR_S:
            size = int(self._views["size"].max())
            self.advice = starvation_advice(tuner, self._work, self._images, size, self._selection.faster_decoding)
            if self._on_advice:
                self._on_advice(self.advice)
