"""Medians, spreads and the result files."""

import json
import platform
import statistics
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from fastload.hardware.budget import usable_cores, usable_memory

RESULTS = Path("results")
_PACKAGES = ("torch", "torchvision", "numba", "pillow", "simplejpeg", "ffcv", "nvidia-dali-cuda130", "triton")
_PACKAGES += ("timm", "albumentations", "turboloader", "spdl", "obstore", "litdata", "mosaicml-streaming")


def summary(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def spread(values: dict[str, float]) -> str:
    return f"{values['median']:.3g} ({values['min']:.3g}–{values['max']:.3g})"


def machine() -> dict[str, Any]:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    cpu = names[0].partition(": ")[2] if names else platform.machine()
    return {"cpu": cpu, "cores": usable_cores(), "memory_gb": round(usable_memory() / 1e9), "versions": versions}


def save(name: str, results: Any) -> Path:
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.json"
    path.write_text(json.dumps({"machine": machine(), "results": results}, indent=1) + "\n")
    print(f"Wrote {path}")
    return path
