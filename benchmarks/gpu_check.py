"""Everything that needs a GPU, in under eight minutes: python benchmarks/gpu_check.py [--images FOLDER]

It runs from a checkout with only the dependencies installed, and writes results/gpu.json. First come the checks of
what is computed, side by side and while the step compiles; then the measurements, one at a time.
`--device cpu` rehearses it at a tiny size, with the kernels in Triton's interpreter; its speeds mean nothing.
"""

import importlib.util
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch
import typer

from benchmarks import datasets, gpu_runs, peers, reporting, step
from fastload import Beton, MultiCrop, convert
from fastload.hardware.budget import usable_cores
from fastload.hardware.torch_build import usable_gpus
from fastload.loader import throughput
from fastload.loader.image_set import ImageSet
from fastload.loader.selection import DECODERS, is_installed
from tests.gpu import checks
from tests.pictures import encoded, picture, write_beton
from tests.traces import TRACES


class Results:
    """A part that fails is recorded, and the others still run."""

    def __init__(self, name: str, **facts: Any) -> None:
        self._name, self._parts, self._started = name, facts, time.monotonic()
        self.failed: list[str] = []

    def take(self, name: str, run: Callable[[], Any]) -> None:
        try:
            self._parts[name] = run() or "passed"
        except Exception:
            self._parts[name] = traceback.format_exc()
            self.failed.append(name)
        text = self._parts[name] if name in self.failed else json.dumps(self._parts[name], ensure_ascii=False)
        print(f"{time.monotonic() - self._started:3.0f} s  {name}: {text}", flush=True)

    def save(self) -> None:
        reporting.save(self._name, self._parts | {"failed": self.failed, "seconds": time.monotonic() - self._started})


def _photographs(images: Path | None, scratch: Path, real: bool) -> tuple[Path, Path]:
    """A folder and a beton with the same images, repeated to a number that fills many batches."""
    count = 4096 if real else 4
    if images is None:
        (images := scratch / "drawn").mkdir()
        for seed in range(min(count, 256)):
            picture(seed, *((500, 375) if real else (32, 24))).save(images / f"{seed}.jpg", quality=92)
    folder = datasets.linked((datasets.jpegs_in(images, count) * count)[:count], scratch / "photos")
    return folder, convert(folder, out=scratch, quiet=True)["train"]


def _check_loader(results: Results, scratch: Path, device: str, recipe: MultiCrop) -> None:
    kinds = [
        encoded,
        partial(encoded, progressive=True),
        lambda image: encoded(image.convert("L")),
        lambda image: image,
    ]
    count, side = (50, None) if device == "cuda" else (4, 24)
    mixed = write_beton(scratch / "mixed.beton", [kinds[n % 4](picture(n, side, side)) for n in range(count)])
    results.take("native bands", partial(checks.parity_of_native_bands, scratch / "bands", device, side or 224))
    for decoder in filter(is_installed, DECODERS[1:]):
        for check in checks.CHECKS:
            shorter = {} if device == "cuda" or check is checks.parity else {"epochs": 1}
            results.take(f"{check.__name__}, {decoder}", partial(check, mixed, recipe, device, decoder, **shorter))


def _measure_loader(results: Results, folder: Path, beton: Path, device: str, recipe: MultiCrop) -> None:
    batch, seconds = (256, 4.0) if device == "cuda" else (2, 0.1)
    sizes, cores = (recipe.global_size, recipe.local_size), round(usable_cores())

    def peer_rate(set_up: Callable[..., peers.Epoch], *arguments: Any) -> float:
        epoch = set_up(folder, *arguments)
        epoch()
        images, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            images += epoch()
        return images / (time.perf_counter() - started)

    for decoder in filter(is_installed, DECODERS[1:]):
        options = {"device": device, "decoder": decoder, "dtype": torch.bfloat16}
        measure = partial(throughput.measure, ImageSet(Beton(beton)), recipe, seconds, batch, **options)
        results.take(f"fastload, {decoder}", measure)
    if is_installed("dali"):
        results.take("all-DALI, images/s", partial(peer_rate, peers.dali, batch, sizes, device == "cuda", cores))
    if importlib.util.find_spec("torchvision"):
        results.take("official, images/s", partial(peer_rate, peers.official, min(batch, 32), sizes, cores))


def _start_checks_of_training(beton: Path, scratch: Path, real: bool, pool: ThreadPoolExecutor) -> dict[str, Any]:
    half = "bf16" if not real or torch.cuda.is_bf16_supported(False) else "fp16"
    compiled = ["--compiled"] if real else []
    runs = {
        "trace, fp32": partial(gpu_runs.trace, TRACES[0], *compiled),
        f"trace, {half}": partial(gpu_runs.trace, TRACES[-1], "--precision", half, *compiled),
        "trace, sharded over two nodes": partial(gpu_runs.trace, TRACES[-1], "--layout", "full", *compiled, nodes=2),
        "two nodes train and resume": partial(gpu_runs.two_nodes, beton, scratch / "two-nodes", 128 if real else 2),
    }
    return {name: pool.submit(run) for name, run in runs.items()}


def main(images: Path | None = None, device: str = "cuda") -> None:
    real, (gpus, problem) = device == "cuda", usable_gpus()
    if real and not gpus:
        sys.exit(problem or "torch sees no GPU. To rehearse on the CPU, pass --device cpu (make gpu-check DEVICE=cpu).")
    if not real:
        os.environ.update(TRITON_INTERPRET="1", FASTLOAD_RENDERER="triton", CUDA_VISIBLE_DEVICES="")
    gpu = torch.cuda.get_device_name() if real else None
    results = Results("gpu" if real else "gpu-rehearsal", gpu=gpu, images=str(images or "synthetic"))
    small = MultiCrop(global_size=16, local_size=8, local_crops=1)
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        # The plain step of ViT-B needs about 0.45 GB for each image.
        batch = 8 * min(torch.cuda.get_device_properties().total_memory // (9 << 29), 16) if real else 2
        tree = cleanup.enter_context(step.first_release())
        presets = ("vitb16", "vits16") if real else ()
        models = {preset: step.gpu_workers(preset, batch, tree, cleanup) for preset in presets}
        for workers in models.values():
            workers["fastload"].start_turn(1)
        folder, beton = _photographs(images, scratch, real)
        running = _start_checks_of_training(beton, scratch, real, cleanup.enter_context(ThreadPoolExecutor(4)))
        _check_loader(results, scratch, device, checks.RECIPE if real else small)
        for name, run in running.items():
            results.take(name, run.result)
        for preset, workers in models.items():
            results.take(f"compiling {preset}", workers["fastload"].finish_turn)

        for preset, workers in models.items():
            results.take(f"step of {preset}, {batch} images", partial(step.compare_on_gpu, workers))
        _measure_loader(results, folder, beton, device, MultiCrop() if real else small)
        torch.cuda.empty_cache()
        results.take("training on four cores", partial(gpu_runs.one_rank, beton, scratch / "run", batch, real))
    results.save()
    sys.exit(f"Failed: {'; '.join(results.failed)}" if results.failed else 0)


if __name__ == "__main__":
    typer.run(main)
