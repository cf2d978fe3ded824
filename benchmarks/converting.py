"""Images per second beside FFCV's writer, with the same number of workers; and time and memory at ImageNet's size."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import typer
from PIL import Image

from benchmarks import datasets, reporting
from fastload import convert
from fastload.hardware.budget import usable_cores


def against_ffcv(images: Path, scratch: Path, rounds: int) -> dict[str, Any]:
    paths, workers = datasets.jpegs_in(images, 250) * 12, round(usable_cores())
    folder = datasets.linked(paths, scratch / "photos")

    def ours(**options: Any) -> float:
        started = time.perf_counter()
        convert(folder, out=scratch / "out", workers=workers, overwrite=True, quiet=True, **options)
        return len(paths) / (time.perf_counter() - started)

    rates: dict[str, list[float]] = {"FFCV at 500 px, quality 90": [], "copying": [], "500 px, quality 90": []}
    for _ in range(rounds):
        datasets.write_with_ffcv(folder, scratch / "ffcv.beton", workers)
        theirs = len(paths) / float((scratch / "ffcv.beton.seconds").read_text())
        for own, rate in zip(rates.values(), (theirs, ours(), ours(max_side=500, quality=90)), strict=True):
            own.append(rate)
    theirs_by_round = next(iter(rates.values()))
    return {
        name: {
            "images_per_s": reporting.summary(own),
            "times_ffcv": reporting.summary([a / b for a, b in zip(own, theirs_by_round, strict=True)]),
        }
        for name, own in rates.items()
    }


def at_scale(scratch: Path, count: int) -> dict[str, dict[str, float]]:
    """Tiny JPEGs under ImageNet's names, so that the cost per file is all that is left."""
    root = scratch / str(count)
    for number in range(count // 1300):
        (folder := root / f"n{number:08}").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(first := f"{folder}/{folder.name}_0.JPEG")
        for image in range(1, 1300):
            os.link(first, f"{folder}/{folder.name}_{image}.JPEG")
    return {
        "whole": _time_and_memory(root, "--out", scratch / "big", "--overwrite"),
        "part 1 of 16": _time_and_memory(root, "--out", scratch / "parts", "--overwrite", "--part", "1/16"),
    }


def _time_and_memory(*arguments: str | Path) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "fastload", "convert", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {"seconds": time.perf_counter() - started, "peak_mb": usage.ru_maxrss / 1000}


def main(images: Path, rounds: int = 3, files: int = 1_300_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = against_ffcv(images, Path(scratch), rounds) if rounds else {}
        results |= {f"{count:,} files": at_scale(Path(scratch), count) for count in (files // 10, files) if files}
    for name, row in results.items():
        print(name, row)
    reporting.save("converting", results)


if __name__ == "__main__":
    typer.run(main)
