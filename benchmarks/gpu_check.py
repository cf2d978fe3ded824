"""Everything that needs a GPU, in under ten minutes: python benchmarks/gpu_check.py [--images FOLDER]

It runs from a checkout with only the dependencies installed, and writes results/gpu.json.
`--device cpu` rehearses every step at a tiny size, with the kernels in Triton's interpreter; its speeds mean nothing.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[0] = str(ROOT)

import torch  # noqa: E402
import typer  # noqa: E402

from benchmarks import datasets, peers, reporting  # noqa: E402
from fastload import Beton, MultiCrop, convert  # noqa: E402
from fastload.hardware.budget import allowed_cpus, usable_cores  # noqa: E402
from fastload.loader import throughput  # noqa: E402
from fastload.loader.image_set import ImageSet  # noqa: E402
from fastload.loader.selection import DECODERS, is_installed  # noqa: E402
from fastload.runs import metrics  # noqa: E402
from tests.gpu import checks  # noqa: E402
from tests.pictures import encoded, picture, write_beton  # noqa: E402


def _peer_rate(set_up: Callable[[], peers.Epoch], seconds: float) -> float:
    epoch = set_up()
    epoch()
    images, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        images += epoch()
    return images / (time.perf_counter() - started)


def _train(beton: Path, out: Path, options: list[str]) -> dict[str, Any]:
    """One rank on four cores."""
    command = [
        sys.executable,
        "-m",
        "fastload",
        "train",
        str(beton),
        "--procs-per-node",
        "1",
        "--out",
        str(out),
        *options,
    ]
    cpus = allowed_cpus()
    os.sched_setaffinity(0, sorted(cpus)[:4])
    try:
        subprocess.run(command, cwd=ROOT, check=True, timeout=240)
    finally:
        os.sched_setaffinity(0, cpus)
    lines = [line for line in metrics.read(out) if "loss" in line]
    late = lines[len(lines) // 2 :]
    medians = {
        key: statistics.median(line[key] for line in late)
        for key in ("images_per_s", "data_wait", "tflops", "share_of_peak")
        if key in late[0]
    }
    return {**medians, "first_loss": lines[0]["loss"], "last_loss": lines[-1]["loss"]}


def main(images: Path | None = None, device: str = "cuda") -> None:
    real = device == "cuda"
    if real and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To rehearse on the CPU, pass --device cpu (make gpu-check DEVICE=cpu).")
    if not real:
        os.environ.update(TRITON_INTERPRET="1", FASTLOAD_RENDERER="triton")
    results: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name() if real else None,
        "images": str(images or "synthetic"),
    }
    failed, started = [], time.monotonic()

    def step(name: str, run: Callable[[], Any]) -> None:
        try:
            results[name] = run() or "passed"
        except Exception:
            results[name] = traceback.format_exc()
            failed.append(name)
        print(f"{name}: {results[name]}", flush=True)

    recipe = checks.RECIPE if real else MultiCrop(global_size=16, local_size=8, local_crops=1)
    batch, count, seconds, sizes = (256, 4096, 5.0, (224, 96)) if real else (2, 4, 0.1, (16, 8))
    decoders = list(filter(is_installed, DECODERS[1:]))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if images is None:
            (images := scratch / "drawn").mkdir()
            for seed in range(min(count, 256)):
                picture(seed, *((500, 375) if real else (32, 24))).save(images / f"{seed}.jpg", quality=92)
        paths = datasets.jpegs_in(images, count)
        folder = datasets.linked((paths * count)[:count], scratch / "photos")
        beton = convert(folder, out=scratch, quiet=True)["train"]
        side = None if real else 24
        kinds = [
            encoded,
            partial(encoded, progressive=True),
            lambda image: encoded(image.convert("L")),
            lambda image: image,
        ]
        mixed = write_beton(
            scratch / "mixed.beton", [kinds[n % 4](picture(n, side, side)) for n in range(50 if real else 4)]
        )

        for decoder in decoders:
            for check in checks.CHECKS:
                shorter = {} if real or check is checks.parity else {"epochs": 1}
                step(f"{check.__name__}, {decoder}", partial(check, mixed, recipe, device, decoder, **shorter))
            crops = MultiCrop() if real else recipe
            options = {"device": device, "decoder": decoder, "dtype": torch.bfloat16}
            step(
                f"fastload, {decoder}",
                partial(throughput.measure, ImageSet(Beton(beton)), crops, seconds, batch, **options),
            )
        cores = round(usable_cores())
        if "dali" in decoders:
            step(
                "all-DALI, images/s",
                partial(_peer_rate, partial(peers.dali, folder, batch, sizes, real, cores), seconds),
            )
        if importlib.util.find_spec("torchvision"):
            step(
                "official, images/s",
                partial(_peer_rate, partial(peers.official, folder, min(batch, 32), sizes, cores), seconds),
            )
        model = ["--config", "vits16", "--batch-size", "256", "--set", "steps=150"]
        rehearsal = ["--config", "tiny", "--batch-size", "2", "--set", "steps=2", "--set", "crops.local_crops=0"]
        step("ViT-S training", partial(_train, beton, scratch / "run", model if real else rehearsal))
    reporting.save(
        "gpu" if real else "gpu-rehearsal", results | {"failed": failed, "seconds": time.monotonic() - started}
    )
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    typer.run(main)
