"""CPU time to a fixed k-NN accuracy, with crops that grow and without: python -m benchmarks.sizes

Both runs train `small-images` on Fashion-MNIST with patches of 4 px, so that an image of 28 px is 49 tokens.
"""

import time
from pathlib import Path
from typing import Any

import typer
from torch import Tensor

import fastload
from benchmarks import fashion_mnist, reporting
from fastload.methods.dinov2.method import Dinov2
from fastload.runs import metrics
from fastload.training import config_files

SCHEDULES = {"fixed": [], "growing": [[0, 16], [0.5, 20], [0.8, 28]]}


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


def main(work: Path = Path("results/sizes"), steps: int = 1000, seed: int = 0) -> None:
    data, queries = fashion_mnist.converted(work)
    shared = config_files.read_config("small-images") | {"model.patch_size": 4, "crops.local_size": 12}
    shared |= {"steps": steps, "seed": seed, "eval.every": steps // 10, "eval.queries": 5000}
    curves = {}
    for name, schedule in SCHEDULES.items():
        changes = shared | {"size_schedule": schedule}
        run = fastload.train(data, method=Timed(), set=changes, eval_data=queries, out=work / f"{name}-{steps}-{seed}")
        curves[name] = [(line.get("cpu_s", 0), line["knn_top1"]) for line in metrics.read(run) if "knn_top1" in line]
    target = min(max(accuracy for _, accuracy in curve) for curve in curves.values())
    seconds = {name: next(s for s, accuracy in curve if accuracy >= target) for name, curve in curves.items()}
    reporting.save(
        "sizes", {"target": target, "cpu_s": seconds, "sooner": seconds["fixed"] / seconds["growing"]} | curves
    )


if __name__ == "__main__":
    typer.run(main)
