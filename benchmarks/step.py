"""A training step beside plainer versions of it: python -m benchmarks.step [cpu|gpu|host|timm]

`cpu` and `gpu` measure time and peak memory. `host` rehearses the GPU step on the tests' stand-in, which computes
nothing, and so counts launches and measures the host's part alone. Contenders take turns, each in its own process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import typer

from benchmarks import reporting

ROOT = Path(__file__).resolve().parent.parent
_ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
app = typer.Typer(add_completion=False, rich_markup_mode=None)


class Contender(NamedTuple):
    machine: str  # "cpu", "gpu" or "stand-in"
    preset: str
    images: int  # of one rank
    is_plain: bool = False
    shards: int = 1
    changes: Mapping[str, Any] = {}
    uses_onednn: bool = True


class Worker:
    def __init__(self, contender: Contender, cleanup: ExitStack, environment: Mapping[str, str] = {}) -> None:
        self.contender = contender
        command = [sys.executable, "-m", "benchmarks.step_worker", json.dumps(contender._asdict())]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process: Any = cleanup.enter_context(
            subprocess.Popen(command, cwd=ROOT, env={**os.environ, **environment}, **pipes)
        )
        cleanup.callback(self._process.kill)

    def start_turn(self, steps: int, profile: Path | None = None) -> None:
        print(
            json.dumps({"steps": steps, "profile": profile and str(profile.resolve())}),
            file=self._process.stdin,
            flush=True,
        )

    def finish_turn(self) -> dict[str, float]:
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"{self.contender} failed; its error is above.")
        return json.loads(answer)

    def turn(self, steps: int, profile: Path | None = None) -> dict[str, float]:
        self.start_turn(steps, profile)
        return self.finish_turn()


def compare(workers: Mapping[str, Worker], rounds: int, steps: int) -> dict[str, Any]:
    """Each contender's figures, with its speed and memory as multiples of the first one's."""
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in workers}
    for warming_up in [True] + [False] * rounds:
        for name, worker in workers.items():
            figures = worker.turn(1 if warming_up else steps)
            turns[name] += [] if warming_up else [figures]
    (peer_name, peer), results = next(iter(turns.items())), {}
    for name, own in turns.items():
        speeds = [theirs["seconds"] / ours["seconds"] for ours, theirs in zip(own, peer, strict=True)]
        results[name] = own[-1] | {
            "seconds": reporting.summary([turn["seconds"] for turn in own]),
            f"speed ÷ {peer_name}": reporting.summary(speeds),
            f"memory ÷ {peer_name}": own[-1]["peak_gb"] / peer[-1]["peak_gb"],
        }
    return results


def gpu_workers(preset: str, images: int, cleanup: ExitStack) -> dict[str, Worker]:
    ours = Contender("gpu", preset, images)
    contenders = {
        "plain": ours._replace(is_plain=True),
        **_with_fewer_speedups(ours),
        "fastload": ours,
    }
    return {name: Worker(contender, cleanup) for name, contender in contenders.items()}


def _with_fewer_speedups(ours: Contender) -> dict[str, Contender]:
    return {
        "compiled, no graph": ours._replace(changes={**ours.changes, "compute": {"cuda_graphs": False}}),
        "eager, no graph": ours._replace(changes={**ours.changes, "compute": {"compile": False, "cuda_graphs": False}}),
    }


def compare_on_gpu(workers: Mapping[str, Worker], rounds: int = 3) -> dict[str, Any]:
    import torch

    from fastload.hardware.gpus import peak_tflops

    results, peak = compare(workers, rounds, steps=5), peak_tflops(torch.cuda.get_device_name())
    for name, figures in results.items():
        figures["images_per_s"] = workers[name].contender.images / figures["seconds"]["median"]
        figures["mfu"] = peak and figures["images_per_s"] * figures["flops_per_image"] / 1e12 / peak
    return results


def _publish(name: str, results: Mapping[str, Any]) -> None:
    print(json.dumps(results, indent=1, ensure_ascii=False))
    reporting.save(name, results)


@app.command()
def cpu(rounds: int = 5, checkpointing: bool = False, avx2: bool = False, mkl: bool = False) -> None:
    """ViT-S/16 with 16 images, in fp32.

    --avx2 keeps all contenders from using AVX-512. --mkl adds fastload with the products that it takes on Intel's CPUs.
    """
    ours = Contender("cpu", "vits16", 16)
    with ExitStack() as cleanup:
        contenders = {"plain": ours._replace(is_plain=True), "fastload": ours}
        if mkl:
            contenders["with MKL's products"] = ours._replace(uses_onednn=False)
        if checkpointing:
            contenders["with checkpointing"] = ours._replace(changes={"compute": {"activation_checkpointing": True}})
        workers = {name: Worker(one, cleanup, _ONLY_AVX2 if avx2 else {}) for name, one in contenders.items()}
        _publish("step-cpu-avx2" if avx2 else "step-cpu", compare(workers, rounds, steps=1))


@app.command()
def gpu(preset: str = "vitb16", images: int = 128, rounds: int = 3) -> None:
    """In bf16 on one GPU. A table of its kernels goes to results/ too."""
    with ExitStack() as cleanup:
        workers = gpu_workers(preset, images, cleanup)
        _publish("step-gpu", compare_on_gpu(workers, rounds))
        workers["fastload"].turn(1, reporting.RESULTS / "step-gpu-kernels.txt")


@app.command()
def timm(rounds: int = 5, images: int = 8, on_gpu: bool = False) -> None:
    """timm's ViT-S/16 and ResNet-50 under DINOv2's method, beside a plain loop around timm's own forward pass."""
    results = {}
    for model in ("vit_small_patch16_224", "resnet50"):
        ours = Contender("gpu" if on_gpu else "cpu", "vits16", images, changes={"model": model})
        with ExitStack() as cleanup:
            workers = {"plain": Worker(ours._replace(is_plain=True), cleanup), "fastload": Worker(ours, cleanup)}
            results[model] = compare_on_gpu(workers, rounds) if on_gpu else compare(workers, rounds, steps=1)
    _publish("step-timm-gpu" if on_gpu else "step-timm", results)


@app.command()
def host(rounds: int = 9, model: str = "") -> None:
    """ViT-S/14, or that model of timm, with 64 images a rank, on one shard and on eight."""
    from tests.rehearsal import stand_in

    results = {}
    for shards in (1, 8):
        ours = Contender("stand-in", "vits14", 64, shards=shards)
        ours = ours._replace(preset="vits16", changes={"model": model}) if model else ours
        with ExitStack() as cleanup:
            contenders = {**_with_fewer_speedups(ours), "fastload": ours}
            workers = {name: Worker(one, cleanup, stand_in.environment()) for name, one in contenders.items()}
            results[f"{shards} shard(s)"] = compare(workers, rounds, steps=5)
    _publish(f"step-host-{model}" if model else "step-host", results)


if __name__ == "__main__":
    app(sys.argv[1:] or ["cpu"])
