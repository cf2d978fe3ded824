"""Accuracy for CPU time, of several ways to train: python -m benchmarks.learning [DATA] --mode OPTIONS --mode ...

DATA is converted, and has labels and a val or test split. The default is Fashion-MNIST. Each run has one core, and as
many run side by side as there are cores. A run's time is the whole command's, with an evaluation at each end.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import fashion_mnist, reporting
from fastload.hardware.budget import usable_cores

_MODES = ("--config small-vit", "--config small-images --set steps=300", "--config small-images")
_NEVER = 10**9


def _run(arguments: list[str], out: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "fastload", "train", "--set", f"eval.every={_NEVER}", *arguments, "--out", out]
    with out.with_suffix(".log").open("w+") as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert status == 0, log.read()
    curve = fashion_mnist.curve(out)
    result = {
        "start": curve[0],
        "end": curve[max(curve)],
        "steps": max(curve),
        "cpu_s": usage.ru_utime + usage.ru_stime,
    }
    print(shlex.join(arguments), result, flush=True)
    return result


def main(data: Annotated[Path | None, typer.Argument()] = None, mode: list[str] | None = None, seeds: int = 3) -> None:
    """Each --mode is some options of `train`."""
    modes = mode or _MODES
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(usable_cores()) as pool:
        given = [str(data)] if data else fashion_mnist.prepare(fashion_mnist.DEBIAN, Path(scratch))
        runs = {
            (options, seed): pool.submit(
                _run, [*given, *shlex.split(options), "--set", f"seed={seed}"], Path(scratch, f"{number}-{seed}")
            )
            for seed in range(seeds)
            for number, options in enumerate(modes)
        }
        results = {options: [runs[options, seed].result() for seed in range(seeds)] for options in modes}
    for options, rows in results.items():
        accuracy, seconds = (reporting.summary([row[key] for row in rows]) for key in ("end", "cpu_s"))
        print(f"{options}: k-NN {reporting.spread(accuracy)}, in {reporting.spread(seconds)} s of CPU")
    reporting.save("learning", results)


if __name__ == "__main__":
    typer.run(main)
