"""Classifying Fashion-MNIST: against timm's training loop, and with ten labels a class."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image

import fastload
from benchmarks import fashion_mnist, reporting
from fastload.runs import metrics

app = typer.Typer()
_NEVER = 10**9


def _cpu_seconds(*arguments: object) -> tuple[float, str]:
    """Runs Python with one thread, and gives its CPU time and its output."""
    command, before = [sys.executable, *map(str, arguments)], os.times()
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system, done.stdout


def _last_top1(run: Path) -> float:
    return [line["top1"] for line in metrics.read(run) if "top1" in line][-1]


@app.command()
def preset(work: Path = Path("results/fashion")) -> None:
    """The whole of classify-small, on all cores."""
    data, _ = fashion_mnist.converted(work)
    with tempfile.TemporaryDirectory() as run:
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "fastload", "train", data, "--config", "classify-small", "--out", run], check=True
        )
        reporting.save("classify-small", {"seconds": time.monotonic() - started, "top1": _last_top1(Path(run))})


@app.command()
def race(
    work: Path = Path("results/fashion"), ours: list[float] | None = None, theirs: list[str] | None = None
) -> None:
    """Both cool down, so each length is a run of its own. --ours takes epochs, and --theirs OPTIMISER:RATE:EPOCHS."""
    data, _ = fashion_mnist.converted(work)
    results = {}
    for epochs in ours or (1, 1.5, 2, 3):
        with tempfile.TemporaryDirectory() as run:
            options = "--config", "classify-small", "--epochs", epochs, "--set", f"eval.every={_NEVER}", "--out", run
            seconds, _ = _cpu_seconds("-m", "fastload", "train", data, *options)
            results[f"fastload:{epochs}"] = {"cpu_s": seconds, "top1": _last_top1(Path(run))}
        print(results, flush=True)
    for choice in theirs or ("adamw:0.002:3", "adamw:0.002:5", "sgd:0.03:3"):
        seconds, output = _cpu_seconds("-m", "benchmarks.classifying", "with-timm", data, *choice.split(":"))
        results[f"timm:{choice}"] = {"cpu_s": seconds, "top1": float(output)}
        print(results, flush=True)
    reporting.save("classifying", results)


class _InMemory(torch.utils.data.Dataset):
    """The peer's images are decoded before it starts, as torchvision's FashionMNIST has them."""

    transform: Any = None

    def __init__(self, path: Path) -> None:
        self._samples = [(sample["image"], sample["label"]) for sample in fastload.Beton(path)]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        pixels, label = self._samples[index]
        return self.transform(Image.fromarray(pixels)), label


@app.command(hidden=True)
def with_timm(data: Path, optimiser: str, rate: float, epochs: int) -> None:
    """The parts of timm's train.py, with the model, the batch and the augmentation of classify-small."""
    from timm.data import create_transform
    from timm.loss import LabelSmoothingCrossEntropy
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    from fastload.models.convnet import ConvNetSettings

    torch.manual_seed(0)
    train, test = _InMemory(data / "train.beton"), _InMemory(data / "test.beton")
    crops = {"scale": (0.7, 1.0), "ratio": (0.9, 1.1), "color_jitter": 0, "re_prob": 0.25, "re_mode": "pixel"}
    train.transform, test.transform = create_transform(32, True, **crops), create_transform(32, crop_pct=1.0)
    batches = torch.utils.data.DataLoader(train, 128, shuffle=True, drop_last=True)
    model = torch.nn.Sequential(ConvNetSettings().build(3), torch.nn.Linear(512, 10)).to(
        memory_format=torch.channels_last
    )
    optimizer = create_optimizer_v2(model, optimiser, rate, weight_decay=0.05 if optimiser == "adamw" else 5e-4)
    steps, loss = epochs * len(batches), LabelSmoothingCrossEntropy(0.1)
    schedule = CosineLRScheduler(optimizer, steps, warmup_t=steps // 20, warmup_lr_init=1e-6, t_in_epochs=False)
    for step, (images, labels) in enumerate((batch for _ in range(epochs) for batch in batches), 1):
        optimizer.zero_grad()
        loss(model(images), labels).backward()
        optimizer.step()
        schedule.step_update(step)
    with torch.no_grad():
        right = [model(images).argmax(1) == labels for images, labels in torch.utils.data.DataLoader(test, 128)]
    print(float(torch.cat(right).float().mean()))


@app.command()
def few_labels(run: Path, data: Path, labels: int = 10, seeds: int = 3) -> None:
    """RUN was trained on DATA without its labels. Each seed draws other images to label, of the first 5,000."""
    beton, results = fastload.Beton(data / "train.beton"), []
    queries = next(path for path in (data / "val.beton", data / "test.beton") if path.exists())
    classes = np.array([beton[number]["label"] for number in range(5000)])
    for seed in range(seeds):
        generator = np.random.default_rng(seed)
        chosen = [
            generator.choice(np.flatnonzero(classes == label), labels, replace=False) for label in np.unique(classes)
        ]
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            fastload.convert(
                [beton[int(number)] for number in np.concatenate(chosen)], out=scratch / "data", quiet=True
            )
            (scratch / "data/val.beton").symlink_to(queries.absolute())
            options: dict[str, Any] = {"method": "classify", "set": {"seed": seed, "eval.every": _NEVER}}
            plain = fastload.train(scratch / "data", out=scratch / "scratch", **options)
            for adapt in ("head", "full"):
                adapted = fastload.train(scratch / "data", init=run, adapt=adapt, out=scratch / adapt, **options)
                measured = fastload.evaluate(adapted, scratch / "data", against=plain)
                against = {f"against_{key}": measured["against"][key] for key in ("top1", "p_value")}
                results.append({"seed": seed, "adapt": adapt, "top1": measured["top1"], **against})
                print(results[-1], flush=True)
    reporting.save("few-labels", results)


if __name__ == "__main__":
    app()
