"""Start-up time, and time and memory with millions of samples. Each figure comes from a fresh process."""

import json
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
from fastload.converters.write.appending import existing_manifest
from fastload.data import manifest

_FIRST_BATCH = "import sys, fastload; next(iter(fastload.Loader(sys.argv[1], batch_size=50)))"
_OPEN = """
import json, sys, time, psutil
from fastload import Loader, Supervised
next(iter(Loader(sys.argv[2], batch_size=1)))
memory, started = psutil.Process().memory_info().rss, time.perf_counter()
loader = Loader(sys.argv[1], recipe=Supervised(size=8), batch_size=4096, order=sys.argv[3])
opened_s = time.perf_counter() - started
for _ in zip(range(200), loader):
    pass
grown = psutil.Process().memory_info().rss - memory
print(json.dumps({"open_s": opened_s, "bytes_per_sample": grown / len(loader.beton)}))
"""
_OPEN_PARTS = """
import json, resource, sys, time, psutil
from fastload import Loader, Supervised
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
recipe, process = Supervised(size=8), psutil.Process()
next(iter(Loader(sys.argv[2], recipe=recipe, batch_size=1)))
memory, started = process.memory_info().rss, time.perf_counter()
loader = Loader(sys.argv[1], recipe=recipe, batch_size=256, order=sys.argv[3], rank=0, world_size=8)
found = {"open_s": time.perf_counter() - started, "most_mb": 0, "most_files": 0}
for step, _ in zip(range(1000), loader):
    found.setdefault("first_batch_s", time.perf_counter() - started)
    found["most_mb"] = max(found["most_mb"], (process.memory_info().rss - memory) / 1e6)
    found["most_files"] = max(found["most_files"], process.num_fds())
found["images_per_s"] = 256_000 / (time.perf_counter() - started - found["first_batch_s"])
print(json.dumps(found))
"""
_EPOCHS = """
import json, sys, psutil
from fastload import Loader
loader, memory = Loader(sys.argv[1], batch_size=25), []
for _ in range(50):
    for batch in loader:
        pass
    memory.append(psutil.Process().memory_info().rss / 1e6)
print(json.dumps({"most_mb_in_epochs_1_to_10": max(memory[:10]), "most_mb_in_epochs_41_to_50": max(memory[40:])}))
"""
_PEAK = """
import json, sys, psutil
from fastload import Loader, Supervised
loader = Loader(sys.argv[1], recipe=Supervised(size=32), batch_size=int(sys.argv[2]), num_workers=2)
print(json.dumps(max(psutil.Process().memory_info().rss / 1e6 for _ in zip(range(2), loader))))
"""


def _measure(script: str, *arguments: object) -> Any:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True, timeout=900).stdout)


def _seconds(script: str, beton: Path, processes: int = 1, **environment: str) -> float:
    """Until the script's last line, since torch takes its time to exit."""
    command = [sys.executable, "-c", f"{script}; import os; os._exit(0)", str(beton)]
    started = time.perf_counter()
    running = [subprocess.Popen(command, env=os.environ | environment) for _ in range(processes)]
    assert not any(process.wait(300) for process in running)
    return time.perf_counter() - started


def main(images: Path, largest: int = 13_000_000) -> None:
    results: dict[str, Any] = {}

    def report(name: str, value: Any) -> None:
        results[name] = value
        print(name, value, flush=True)

    with tempfile.TemporaryDirectory() as name:
        scratch, paths = Path(name), datasets.jpegs_in(images, 250)
        beton = convert(datasets.linked(paths, scratch / "photos"), out=scratch, quiet=True)["train"]
        for ranks in (1, 4):
            cache = str(scratch / f"cache{ranks}")
            report(f"cold start of {ranks} rank(s), s", _seconds(_FIRST_BATCH, beton, ranks, NUMBA_CACHE_DIR=cache))
        subprocess.run(
            [sys.executable, "-c", _FIRST_BATCH, beton], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True
        )
        extra = [
            _seconds(_FIRST_BATCH, beton, NUMBA_CACHE_DIR=cache) - _seconds("import torch", beton) for _ in range(5)
        ]
        report("warm start beyond importing torch, s", reporting.summary(extra))
        report("50 epochs", _measure(_EPOCHS, beton))

        large = convert(datasets.mosaics(paths, scratch / "large", 2), out=scratch / "a", quiet=True)["train"]
        large = datasets.repeated(large, scratch / "large.beton", 64)
        report("MB with 12-megapixel images, by batch size", {size: _measure(_PEAK, large, size) for size in (2, 32)})

        dot = convert(_one_dot(scratch / "dot"), out=scratch / "b", quiet=True)["train"]
        for count in (largest // 10, largest):
            many = datasets.repeated(dot, scratch / "many.beton", count)
            for order in ("random", "paged"):
                report(f"{count:,} samples, {order}", _measure(_OPEN, many, dot, order))
        folder = _many_parts(dot, scratch / "parts", 2000, 71_000)
        for order in ("random", "paged"):
            report(f"142,000,000 samples in 2,000 parts, {order}", _measure(_OPEN_PARTS, folder, dot, order))
    reporting.save("scale", results)


def _many_parts(source: Path, folder: Path, count: int, samples: int) -> Path:
    """Each part is a hard link to the same file, which spares the disk and changes nothing for the loader."""
    folder.mkdir()
    first = datasets.repeated(source, folder / "train.beton", samples)
    listed = existing_manifest(folder)
    assert listed is not None
    parts = [listed.parts[0].model_copy(update={"file": f"train-{number:05}.beton"}) for number in range(count)]
    for part in parts:
        (folder / part.file).hardlink_to(first)
    (folder / manifest.FILE_NAME).write_bytes(listed.model_copy(update={"splits": {"train": tuple(parts)}}).encode())
    return folder


def _one_dot(folder: Path) -> Path:
    folder.mkdir()
    Image.new("RGB", (4, 4)).save(folder / "dot.png")
    return folder


if __name__ == "__main__":
    typer.run(main)
