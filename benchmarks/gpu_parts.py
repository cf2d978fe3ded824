"""The parts of benchmarks/gpu_check.py, which runs each as: python -m benchmarks.gpu_parts NAME SETUP_AS_JSON"""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import psutil
import torch

from benchmarks import datasets, gpu_runs, peers, step
from benchmarks.gpu_schedule import EXIT_IF_LEFT_OUT, record
from benchmarks.gpu_setup import Attempts, Setup
from fastload import Beton, MultiCrop
from fastload.hardware.budget import usable_cores
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline import throughput
from fastload.loader.pipeline.engine_choice import DECODERS, is_installed
from tests.gpu import checks
from tests.pictures import encoded, picture, write_beton

_SMALL_RECIPE = MultiCrop(global_size=16, local_size=8, local_crops=1)


def _leave_out(reason: str) -> NoReturn:
    print(reason)
    sys.exit(EXIT_IF_LEFT_OUT)


def _decoders(setup: Setup) -> list[str]:
    """Those that are installed. Without a GPU, this also has Triton's interpreter run the kernels."""
    if not setup.on_gpu:
        if metadata.version("triton").startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
            _leave_out("The interpreter of Triton 3.6 needs NumPy below 2.4.")
        os.environ.update(TRITON_INTERPRET="1", FASTLOAD_RENDERER="triton")
    return list(filter(is_installed, DECODERS[1:]))


def _check_each_decoder(setup: Setup, attempt: Callable[..., None], *chosen: Callable[..., Any]) -> None:
    kinds = [
        encoded,
        partial(encoded, progressive=True),
        lambda image: encoded(image.convert("L")),
        lambda image: image,
    ]
    count, side, recipe = (4, 24, _SMALL_RECIPE) if setup.is_small else (50, None, checks.RECIPE)
    mixed = write_beton(Path("mixed.beton"), [kinds[n % 4](picture(n, side, side)) for n in range(count)])
    for decoder in _decoders(setup):
        for check in chosen:
            shorter = {"epochs": 1} if setup.is_small and check is not checks.parity else {}
            attempt(f"{check.__name__}, {decoder}", partial(check, mixed, recipe, setup.device, decoder, **shorter))


def crops(setup: Setup) -> None:
    with Attempts() as attempt:
        _check_each_decoder(setup, attempt, checks.parity, checks.parity_of_every_operation, checks.no_stream_races)
        size = 24 if setup.is_small else 224
        attempt("native bands", partial(checks.parity_of_native_bands, Path("bands"), setup.device, size))


def loader_memory(setup: Setup) -> None:
    with Attempts() as attempt:
        _check_each_decoder(setup, attempt, checks.flat_memory)


def loader_speed(setup: Setup) -> None:
    """A decoder is tuned once in a process. This one is new and runs alone, so it tunes on a quiet machine."""
    decoders, cores = _decoders(setup), round(usable_cores())
    count, batch, seconds, recipe = (8, 2, 0.1, _SMALL_RECIPE) if setup.is_small else (4096, 256, 4.0, MultiCrop())
    images, sizes = ImageSet(Beton(setup.beton(count))), (recipe.global_size, recipe.local_size)
    # The peers are timed in whole epochs, which must be short enough for the official pipeline on few cores.
    folder = datasets.linked(sorted(Path("photos").rglob("*.jpg"))[: 256 * cores], Path("flat"))
    record("cores that other programs kept busy", round(sum(psutil.cpu_percent(1, percpu=True)) / 100, 1))

    def peer_rate(set_up: Callable[..., peers.Epoch], *arguments: Any) -> float:
        epoch = set_up(folder, *arguments)
        epoch()
        made, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            made += epoch()
        return made / (time.perf_counter() - started)

    with Attempts() as attempt:
        # This peer forks its workers, which can hang once the other loaders have started their threads.
        if importlib.util.find_spec("torchvision"):
            attempt("official, images/s", partial(peer_rate, peers.official, min(batch, 32), sizes, cores))
        for decoder in decoders:
            options = {"device": setup.device, "decoder": decoder, "dtype": torch.bfloat16}
            attempt(f"fastload, {decoder}", partial(throughput.measure, images, recipe, seconds, batch, **options))
        if "dali" in decoders:
            attempt("all-DALI, images/s", partial(peer_rate, peers.dali, batch, sizes, setup.on_gpu, cores))


def step_speed(preset: str, setup: Setup) -> None:
    if not setup.on_gpu:
        _leave_out("The step is compared only on a GPU.")
    # The plain step of ViT-B needs about 0.45 GB for each image.
    fitting = 8 * min(torch.cuda.get_device_properties().total_memory // (9 << 29), 16)
    preset, images = ("tiny", 4) if setup.is_small else (preset, fitting)
    record("images", images)
    with ExitStack() as cleanup:
        for contender, figures in step.compare_on_gpu(step.gpu_workers(preset, images, cleanup)).items():
            record(contender, figures)


class Part(NamedTuple):
    run: Callable[[Setup], None]
    limit_s: float
    needs_quiet: bool = False  # Parts that measure time or memory need the machine to themselves.


# The most telling come first.
PARTS = {
    "train": Part(gpu_runs.convert_and_train, 420, needs_quiet=True),
    "traces": Part(gpu_runs.traces, 360),
    "crops": Part(crops, 240),
    "replicas": Part(partial(gpu_runs.replicas, resumes=True), 360),
    "step-vits": Part(partial(step_speed, "vits16"), 360, needs_quiet=True),
    "loader-speed": Part(loader_speed, 180, needs_quiet=True),
    "shards-and-replicas": Part(partial(gpu_runs.replicas, options=["--optimizer", "muon"], shards=2), 300),
    "int8": Part(partial(gpu_runs.replicas, options=["--wire", "int8"]), 300),
    # Between merges each node steps by itself, so each has moments of its own.
    "sync-every": Part(
        partial(gpu_runs.replicas, options=["--sync-every", 4, "--sync-overlap", 1], may_differ=("adam", "optimizer")),
        300,
    ),
    "min-nodes": Part(gpu_runs.min_nodes, 300),
    "loader-memory": Part(loader_memory, 180, needs_quiet=True),
    "four-cores": Part(gpu_runs.train_on_four_cores, 420, needs_quiet=True),
    "step-vitb": Part(partial(step_speed, "vitb16"), 420, needs_quiet=True),
}

if __name__ == "__main__":
    PARTS[sys.argv[1]].run(Setup(*json.loads(sys.argv[2])))
