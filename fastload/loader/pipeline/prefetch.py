"""Keeping an engine ahead of its consumer: prefetching, timing and tuning. The Loader and the trainer both use it."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastload import interrupts
from fastload.errors import UsageError, require_integer
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.resolving import resolve_recipe
from fastload.loader.batch import Batch
from fastload.loader.io import page_cache
from fastload.loader.io.image_set import ImageSet
from fastload.loader.io.readahead import ReadAhead, RequestQueue
from fastload.loader.order.ranks import cores_for_this_rank
from fastload.loader.outputs.base import Output
from fastload.loader.outputs.choice import outputs_of
from fastload.loader.pipeline.advice import network_advice, starvation_advice, warn_if_turbojpeg_is_missed
from fastload.loader.pipeline.autotune import MOST_WORKERS, Tuner, Window
from fastload.loader.pipeline.collate import Collator
from fastload.loader.pipeline.engine import Pending, Work
from fastload.loader.pipeline.engine_choice import choose_engine
from fastload.loader.pipeline.requests import Ready, Request
from fastload.wording import worded

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_STARVED_FOR_S = 2.0
# A loop that spends less than this on a batch only iterates, as a benchmark does. No loader could keep up with it.
_IDLE_LOOP_S, _IDLE_LOOP_SHARE = 0.001, 0.01


class _InFlight(NamedTuple):
    """A batch in the making."""

    ready: Ready
    parts: list[tuple[Output, NDArray[np.void], Pending]]


class Pipeline:
    """Loads batches ahead of their consumer.

    It serves one loop at a time, and its threads exist only while that loop runs.
    """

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
        interrupts.rescue_from_finalisers()
        if dtype not in _DTYPES:
            raise UsageError(f"dtype cannot be {dtype!r}. Choose from: {', '.join(map(str, _DTYPES))}.")
        # DataLoader's num_workers=0 means the least parallelism, which here is one thread.
        fixed = None if num_workers == "auto" else require_integer("num_workers", num_workers, 0, MOST_WORKERS) or 1
        recipe = resolve_recipe(recipe, images.pixels)
        self._images, self._recipe = images, recipe
        self._planner = Planner(recipe.views(), recipe.mean, seed)
        self._outputs = outputs_of(images, recipe, self._planner, dtype)
        self._collator = Collator(images, recipe, self._outputs, self._planner, seed)
        self._order, self._on_advice = order, on_advice
        cores = cores_for_this_rank()
        self._choice = choose_engine(images, self._outputs, self._planner, device, decoder, cores, fixed)
        self._engine, self.device = self._choice.engine, self._choice.device
        batch_bytes = batch_size * sum(output.sample_bytes for output in self._outputs)
        self._tuner = Tuner(cores, fixed, batch_size, batch_bytes)
        self._work, self._batches, self._samples = Work(), 0, 0
        self.wait_s = 0.0
        self.network_wait_s = 0.0  # This part of `wait_s` was spent on object storage.
        self.advice: str | None = None
        # These two belong to the running loop. Workers may read their memory until `_stop` has run to its end.
        self._queue: RequestQueue | None = None
        self._in_flight: deque[_InFlight] = deque()
        weakref.finalize(self, self._engine.stop)  # This also runs at exit, before the workers' memory is freed.

    def batches(self, requests: Iterator[Request]) -> Generator[Batch, None, None]:
        interrupts.rescue_from_finalisers()
        self._stop()  # Repeated Ctrl-Cs may have kept an earlier loop from stopping.
        try:
            try:
                yield from self._batches_of(requests)
            finally:
                self._stop()
        finally:
            self._stop()  # This does nothing, unless a Ctrl-C landed in the call above.

    def stats(self) -> dict[str, Any]:
        return {
            "images": self._samples,
            "batches": self._batches,
            "read_s": self._work.read_s,
            "decode_s": self._work.decode_s,
            "render_s": self._work.render_s,
            "worker_cpu_s": self._work.cpu_s,
            "wait_s": self.wait_s,
            "network_wait_s": self.network_wait_s,
            "num_workers": self._tuner.workers,
            "prefetch": self._tuner.prefetch,
            "cores": self._tuner.cores,
            "reason": self._tuner.reason,
            "advice": self.advice and worded(self.advice),
            "order": self._order,
            **self._choice.stats(),
        }

    def _batches_of(self, requests: Iterator[Request]) -> Generator[Batch, None, None]:
        self._engine.set_workers(self._tuner.workers)
        page_cache.expect_reads(self._images.data, "NORMAL" if self._order == "sequential" else "RANDOM")
        images, needed, is_paged = self._images, map(self._collator.needed_for, requests), self._order == "paged"
        reads_ahead = is_paged or images.data.is_remote
        self._queue = queue = ReadAhead(needed, images, is_paged) if reads_ahead else RequestQueue(needed, images)
        queue.start()
        asked = handed = time.perf_counter()
        process_cpu_s = time.process_time()
        self._tuner.restart()
        self._top_up(queue, block=True)
        while self._in_flight:
            batch, work, collate_s = self._finish(self._in_flight[0])
            self._in_flight.popleft()
            queue.done()
            self._top_up(queue, block=False)
            now, earlier_cpu_s, process_cpu_s = time.perf_counter(), process_cpu_s, time.process_time()
            self.network_wait_s, queue.network_wait_s = self.network_wait_s + queue.network_wait_s, 0.0
            times = asked - handed, now - asked, process_cpu_s - earlier_cpu_s
            self._account(len(batch.indices), work, *times, collate_s)
            handed = now
            yield batch
            asked = time.perf_counter()
            del batch  # Dropping the batch lets its memory serve the next one.
            self._top_up(queue, block=not self._in_flight)

    def _stop(self) -> None:
        self._engine.stop()
        self._in_flight.clear()
        if queue := self._queue:
            queue.close()
            self._queue, self._work = None, self._work.plus(Work(read_s=queue.read_s))

    def _top_up(self, queue: RequestQueue, block: bool) -> None:
        in_flight = self._in_flight
        while len(in_flight) < self._tuner.prefetch and (ready := queue.next(block and not in_flight)):
            self._engine.set_workers(self._tuner.workers)
            sizes, underway = self._images.sizes(ready.located), _InFlight(ready, [])
            plan = self._planner.draw(ready.needed.epoch, ready.needed.keys, *sizes)
            in_flight.append(underway)  # From here on, this keeps alive the memory that the workers read.
            for output in self._outputs:
                samples, its_plan = output.prepare(ready.located, plan, *sizes)
                underway.parts.append((output, samples, self._engine.submit(output, samples, its_plan)))

    def _finish(self, underway: _InFlight) -> tuple[Batch, Work, float]:
        """The batch, the engine's work on it, and the seconds that this thread took to collate it."""
        rendered, work = [], Work()
        for output, samples, pending in underway.parts:
            try:
                crops, its_work = pending()
            except MemoryError:
                raise self._images.image.memory_error() from None
            output.column.raise_first_failure(underway.ready.located, samples["status"])
            rendered.append(output.delivered(crops))
            work = work.plus(its_work)
        started = time.perf_counter()
        batch = self._collator.batch(underway.ready, rendered, self.device)
        return batch, work, time.perf_counter() - started

    def _account(
        self, samples: int, work: Work, consumer_s: float, wait_s: float, process_cpu_s: float, collate_s: float
    ) -> None:
        self._work = self._work.plus(work)
        self._batches += 1
        self._samples += samples
        self.wait_s += wait_s
        warn_if_turbojpeg_is_missed(self._work, self._samples)
        tuner = self._tuner
        # More workers would not make mixing or a user's operation faster, so to the tuner those are the consumer's.
        times = consumer_s + collate_s, wait_s - collate_s, process_cpu_s - work.cpu_s, collate_s
        tuner.observe(Window(1, work.worker_s, work.cpu_s, work.read_s, *times))
        starved = tuner.starved
        if self.advice is None and starved and starved.elapsed_s >= _STARVED_FOR_S and _does_work(starved):
            size = self._recipe.largest_size
            if self.network_wait_s > self.wait_s / 2:
                self.advice = network_advice(starved.wait_s / starved.elapsed_s, self._order)
            else:
                self.advice = starvation_advice(tuner, self._work, self._images, size, self._choice.faster_decoding)
            if self._on_advice:
                self._on_advice(self.advice)


def _does_work(loop: Window) -> bool:
    return loop.consumer_s - loop.collate_s > max(_IDLE_LOOP_S * loop.batches, _IDLE_LOOP_SHARE * loop.elapsed_s)
