"""CPU time to a fixed k-NN accuracy, with crops that grow and without: python -m benchmarks.sizes

All runs train `small-vit` on Fashion-MNIST with patches of 4 px, so that an image of 28 px is 49 tokens.
Each has one thread, and two run at a time.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

import fastload
from benchmarks import fashion_mnist, reporting
from fastload.methods.dinov2.method import Dinov2
from fastload.runs import metrics
from fastload.training.config import config_files

SCHEDULES = {"fixed": [], "from-20": [[0, 20], [0.6, 28]], "from-16": [[0, 16], [0.5, 20], [0.8, 28]]}


class Timed(Dinov2):
    """Logs the CPU time of all threads during the steps so far. Evaluating is left out."""

    cpu_s = 0.0

    def prepare(self, batch: Any, micro_step: Any) -> Any:
        self._started = time.process_time()
        return super().prepare(batch, micro_step)

    def after_step(self, statistics: Tensor) -> None:
        super().after_step(statistics)
        self.cpu_s += time.process_time() - self._started

    def summarise(self, measures: dict[str, float]) -> dict[str, float]:
        return super().summarise(measures) | {"cpu_s": self.cpu_s}


def _curve(name: str, work: Path, steps: int, seed: int) -> list[tuple[float, float]]:
    """The CPU seconds and the k-NN accuracy after each tenth of the run."""
    torch.set_num_threads(1)
    data, queries = fashion_mnist.converted(work)
    changes = config_files.read_config("small-vit") | {"model.patch_size": 4, "crops.local_size": 12}
    changes |= {"steps": steps, "seed": seed, "size_schedule": SCHEDULES[name]}
    changes |= {"eval.every": steps // 10, "eval.queries": 5000}
    run = fastload.train(data, method=Timed(), set=changes, eval_data=queries, out=work / f"{name}-{time.time():.0f}")
    return [(line.get("cpu_s", 0), line["knn_top1"]) for line in metrics.read(run) if "knn_top1" in line]


def main(work: Path = Path("results/sizes"), steps: int = 1000, seed: int = 0) -> None:
    fashion_mnist.converted(work)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        curves = dict(
            zip(SCHEDULES, pool.map(partial(_curve, work=work, steps=steps, seed=seed), SCHEDULES), strict=True)
        )
    seconds = {
        target: {name: next((s for s, reached in curve if reached >= target), None) for name, curve in curves.items()}
        for target in (0.60, 0.63, 0.65)
    }
    reporting.save("sizes", {"cpu_s_to_reach": seconds, "curves": curves})


if __name__ == "__main__":
    typer.run(main)
