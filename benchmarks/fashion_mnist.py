"""Fashion-MNIST from scratch: what thin links and bf16 cost in accuracy.

The data set is Zalando Research's (MIT licence), as Debian's dataset-fashion-mnist installs it.
"""

import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import typer

from benchmarks import reporting
from fastload import Beton, convert
from fastload.runs import metrics
from fastload.training.planning.scaling import THINNEST_OPTIONS
from fastload.wording import as_flags

app = typer.Typer()
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
_MODES = ("", "--wire int8", "--sync-every 8", as_flags(THINNEST_OPTIONS))


def converted(folder: Path, source: Path = DEBIAN) -> tuple[Path, Path]:
    """All 60,000 images to train on, and for k-NN the first 10,000 as the bank and the test set as queries."""
    data, evaluation = folder / "data", folder / "eval"
    if not (evaluation / "val.beton").exists():
        paths = convert(source, out=data, quiet=True)
        train = Beton(paths["train"])
        first = [train[n] for n in range(len(train)) if int(str(train.source(n)).rpartition("/")[2]) < 10_000]
        convert(first, out=evaluation, quiet=True)
        (evaluation / "val.beton").symlink_to(paths["test"].absolute())
    return data, evaluation


def prepare(source: Path, scratch: Path) -> list[str]:
    """The arguments that name the data."""
    data, evaluation = converted(scratch, source)
    return [str(data), "--eval-data", str(evaluation)]


def curve(run: Path) -> dict[int, float]:
    """k-NN accuracy by step."""
    return {line["step"]: line["knn_top1"] for line in metrics.read(run) if "knn_top1" in line}


def train(arguments: list[str], out: Path, nodes: int = 1, module: str = "fastload") -> dict[int, float]:
    """k-NN accuracy by step."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        cluster = ["--nodes", str(nodes), "--addr", f"127.0.0.1:{probe.getsockname()[1]}"]
    command = [sys.executable, "-m", module, "train", *arguments, *cluster, "--out", str(out)]
    for process in [subprocess.Popen(command, stderr=subprocess.DEVNULL if node else None) for node in range(nodes)]:
        assert process.wait() == 0
    return curve(out)


@app.command()
def sync(source: Path = DEBIAN, steps: int = 800, seeds: int = 3, mode: list[str] | None = None) -> None:
    """Each --mode is some options of `train`."""
    modes = {options or "exact": options.split() for options in mode or _MODES}
    results: dict[str, Any] = {name: [] for name in modes}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [*prepare(source, Path(scratch)), "--config", "small-vit"]
        arguments += ["--set", f"steps={steps}", "--set", f"eval.every={steps}"]
        for seed in range(seeds):
            for name, options in modes.items():
                accuracies = train(
                    [*arguments, *options, "--set", f"seed={seed}"], Path(scratch, f"{name}{seed}"), nodes=2
                )
                results[name].append(accuracies[steps])
                print(results, flush=True)
    reporting.save("sync-every", {"steps": steps, "knn_top1": results})


@app.command()
def precision(source: Path = DEBIAN, steps: int = 1500, seeds: int = 1) -> None:
    """fp32 and bf16 side by side, one rank each, at the large presets' layer scale."""
    results: dict[str, list[dict[int, float]]] = {"fp32": [], "bf16": []}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(results)) as pool:
        arguments = [*prepare(source, Path(scratch)), "--config", "small-vit", "--procs-per-node", "1"]

        def run(name: str, seed: int) -> dict[int, float]:
            changes = [f"steps={steps}", f"eval.every={steps // 2}", f"seed={seed}", f"compute.precision={name}"]
            options = [word for text in [*changes, "model.layerscale=1e-5"] for word in ("--set", text)]
            module = "benchmarks.bf16_products" if name == "bf16" and not torch.cuda.is_available() else "fastload"
            return train([*arguments, *options], Path(scratch, f"{name}{seed}"), module=module)

        os.environ["OMP_NUM_THREADS"] = "1"
        runs = [(name, pool.submit(run, name, seed)) for seed in range(seeds) for name in results]
        for name, accuracies in runs:
            results[name].append(accuracies.result())
            print(results, flush=True)
    reporting.save("precision", {"steps": steps, "knn_top1": results})


if __name__ == "__main__":
    app()
