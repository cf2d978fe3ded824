"""Threads against processes, interference with the consumer, and the auto-tuner against fixed worker counts."""

import ctypes
import logging
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import typer

from benchmarks import datasets, reporting
from fastload import Loader, Supervised, convert
from fastload.loader.native import pool
from fastload.loader.native.c_functions import function_address

_TURN_S = 1.5
logging.getLogger("fastload").disabled = True
torch.set_num_threads(1)


def _endless(loader: Loader) -> Iterator[Any]:
    while True:
        yield from loader


def _small_operations(count: int) -> None:
    x = torch.ones(16, 16)
    for _ in range(count):
        x = (x * 0.5).add(1).relu()


def _run(beton: Path, workers: int, operations: bool, start: Any = None) -> dict[str, float]:
    """Rates over one turn. With both, the consumer computes between batches and takes each as soon as it is due."""
    loader = Loader(beton, batch_size=50, num_workers=max(workers, 1))
    batches = _endless(loader)
    for _ in range(6 if workers else 0):
        next(batches)
    if start:
        start.wait(120)
    before, started, cpu_started, done = loader.stats(), time.perf_counter(), time.thread_time(), 0
    batch_s = (before["decode_s"] + before["render_s"]) / 6
    while time.perf_counter() - started < _TURN_S:
        busy_until = time.perf_counter() + (0.8 * batch_s if workers else 0.05)
        while operations and time.perf_counter() < busy_until:
            _small_operations(100)
            done += 100
        if workers:
            next(batches)
    elapsed_s, cpu_s, after = time.perf_counter() - started, time.thread_time() - cpu_started, loader.stats()
    worker_cpu_s, wait_s, images = (after[key] - before[key] for key in ("worker_cpu_s", "wait_s", "images"))
    return {
        "images_per_s": images / elapsed_s,
        "operations_per_s": done / (elapsed_s - wait_s) if operations else 0,
        # Workers never take the GIL, so all of the loader's Python runs in the consumer's thread.
        "python_share": cpu_s / worker_cpu_s if workers else 0,
    }


def threads_against_processes(beton: Path, rounds: int) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    ratios: dict[str, list[float]] = {}
    with context.Pool(2) as processes, context.Manager() as manager:

        def apart(*jobs: tuple[int, bool]) -> list[dict[str, float]]:
            start = manager.Barrier(2)
            return processes.starmap_async(_run, [(beton, *job, start) for job in jobs], chunksize=1).get(300)

        for _ in range(rounds):
            two_threads, two_processes = _run(beton, 2, False), apart((1, False), (1, False))
            together, (worker, consumer) = _run(beton, 1, True), apart((1, False), (0, True))
            measured = {
                "two workers ÷ two processes": two_threads["images_per_s"]
                / sum(p["images_per_s"] for p in two_processes),
                "worker beside a consumer ÷ apart": together["images_per_s"] / worker["images_per_s"],
                "consumer beside a worker ÷ apart": together["operations_per_s"] / consumer["operations_per_s"],
                "loader's work in the consumer's thread, %": 100 * worker["python_share"],
            }
            for name, value in measured.items():
                ratios.setdefault(name, []).append(value)
    return {name: reporting.summary(values) for name, values in ratios.items()}


def _slow_storage(latency_s: float, queue_depth: int) -> Any:
    """pread with a delay, on a device that serves `queue_depth` reads at a time."""
    prototype, slots = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5), threading.Semaphore(queue_depth)
    real = prototype(pool.FUNCTIONS["pread"])

    def pread(*arguments: int) -> int:
        with slots:
            time.sleep(latency_s)
        return real(*arguments)

    return prototype(pread)


def tuner_against_fixed(make: Callable[..., Loader], consumer_s: float, counts: list[int]) -> dict[str, Any]:
    loops = {count: _endless(loader := make(num_workers=count)) for count in [*counts, "auto"]}
    totals = {count: [0, 0.0] for count in loops}

    def turn(count: Any, seconds: float, counted: bool = True) -> None:
        for _ in range(4):  # what was prefetched during the others' turns is not counted
            next(loops[count])
            time.sleep(consumer_s)
        started, images = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            images += len(next(loops[count]).labels)
            time.sleep(consumer_s)
        if counted:
            totals[count][0] += images
            totals[count][1] += time.perf_counter() - started

    for count in counts:
        turn(count, _TURN_S)
    turn("auto", 5, counted=False)
    turn("auto", 2 * _TURN_S)
    chosen = loader.stats()["num_workers"]
    for count in reversed(counts):
        turn(count, _TURN_S)
    rates = {count: images / seconds for count, (images, seconds) in totals.items()}
    best = max(rates[count] for count in counts)
    enough = min(count for count in counts if rates[count] >= 0.95 * best)
    return {"auto ÷ best fixed": rates["auto"] / best, "chosen": chosen, "suffices": enough, "images_per_s": rates}


def main(images: Path, rounds: int = 9) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        photos = datasets.linked(datasets.jpegs_in(images, 250), Path(scratch, "photos"))
        beton = datasets.repeated(convert(photos, out=scratch, quiet=True)["train"], Path(scratch, "long.beton"), 5000)
        results: dict[str, Any] = threads_against_processes(beton, rounds)
        for name, values in results.items():
            print(f"{name:40} {reporting.spread(values)}", flush=True)
        multicrop = partial(Loader, beton, batch_size=16)
        tuned = {
            "fast consumer": tuner_against_fixed(multicrop, 0, [1, 2, 4]),
            "slow consumer": tuner_against_fixed(multicrop, 0.08, [1, 2]),
        }
        storage = _slow_storage(0.01, 6)
        with mock.patch.dict(pool.FUNCTIONS, pread=function_address(storage)):
            one_crop = partial(Loader, beton, batch_size=16, recipe=Supervised())
            tuned["slow storage"] = tuner_against_fixed(one_crop, 0, [2, 6, 7, 8, 16])
        for name, values in tuned.items():
            print(name, values)
    reporting.save("workers", results | tuned)


if __name__ == "__main__":
    typer.run(main)
