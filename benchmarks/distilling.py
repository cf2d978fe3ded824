"""Distilling the released ViT-S on Fashion-MNIST: python -m benchmarks.distilling preset, or losses."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import typer

import fastload
from benchmarks import fashion_mnist, other_losses, reporting
from fastload.evaluation.features import Features
from fastload.evaluation.knn import knn_answers
from fastload.methods.distill.method import Distill
from fastload.runs import metrics

app = typer.Typer()
WORK = Path("results/distilling")


def raw_pixels(evaluation: Path) -> dict[str, float]:
    """The same k-NN on the pixels themselves: as they are, less the mean image, and with each pixel standardised."""
    samples = [list(fastload.Beton(evaluation / f"{split}.beton")) for split in ("train", "val")]
    pixels = [torch.from_numpy(np.stack([s["image"] for s in split])).flatten(1).float() for split in samples]
    labels = [torch.tensor([s["label"] for s in split]) for split in samples]
    mean, deviation = pixels[0].mean(0), pixels[0].std(0)
    ways = {"as stored": (0, 1), "centred": (mean, 1), "standardised": (mean, deviation + 1)}
    results = {}
    for name, (shift, scale) in ways.items():
        bank, queries = (Features(F.normalize((x - shift) / scale), y) for x, y in zip(pixels, labels, strict=True))
        results[name] = float(knn_answers(bank, queries, [20])[20].top1.mean())
    return results


@app.command()
def preset(work: Path = WORK) -> None:
    """`distill-small` as a user runs it. The minutes include all its evaluations."""
    data, evaluation = fashion_mnist.converted(work)
    started, run = time.monotonic(), work / f"preset-{int(time.time())}"
    curve = fashion_mnist.train([str(data), "--eval-data", str(evaluation), "--config", "distill-small"], run)
    results = {"minutes": (time.monotonic() - started) / 60, "teacher": metrics.read(run)[-1]["knn_top1_teacher"]}
    reporting.save("distill-small", results | {"student": curve, "raw pixels": raw_pixels(evaluation)})


@app.command()
def losses(work: Path = WORK, steps: int = 300, precision: str = "auto") -> None:
    """The preset, cut short, with each loss."""
    data, evaluation = fashion_mnist.converted(work)
    results, changes = {}, {"steps": steps, "compute.precision": precision}
    for method in (Distill, other_losses.Global, other_losses.LastTwoBlocks, other_losses.SquaredErrors):
        run = fastload.train(data, method=method(), set=changes, eval_data=evaluation, out=work / method.__name__)
        results[method.__name__] = fashion_mnist.curve(run)[steps]
    reporting.save("distill-losses", {"steps": steps, "precision": precision, "knn_top1": results})


if __name__ == "__main__":
    app()
