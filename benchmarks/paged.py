"""The paged order against the random one, on a file larger than the memory allowed, from a cold cache.

Needs root and version 1 control groups: each run gets a group of its own under the current one.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from benchmarks import datasets, reporting
from fastload import Beton, convert
from fastload.loader.io.image_set import ImageSet
from fastload.loader.order import paged

_EPOCH = """
import json, sys, time, psutil, torch
from fastload import Loader, Supervised
path, order, nodes, limit_s = sys.argv[1], sys.argv[2], int(sys.argv[3]), 20
node = {"batch_size": 96 // nodes, "rank": 0, "world_size": nodes}
loader = Loader(path, recipe=Supervised(size=64), dtype=torch.uint8, order=order, **node)
before, started, images = psutil.Process().io_counters().read_bytes, time.perf_counter(), 0
for batch in loader:
    images += len(batch.labels)
    if order == "random" and time.perf_counter() - started > limit_s:
        break
elapsed_s, read = time.perf_counter() - started, psutil.Process().io_counters().read_bytes - before
epoch_share = images / (len(loader) * loader.batch_size)
file_share = read / epoch_share / loader.beton.file.size
print(json.dumps({"images_per_s": images / elapsed_s, "file_share_per_epoch": file_share}))
"""


@contextmanager
def _group(controller: str, setting: str, value: object) -> Iterator[Path]:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((group for _, names, group in lines if controller in names.split(",")), None)
    if own is None or os.geteuid():
        sys.exit("This benchmark needs root and version 1 control groups.")
    folder = Path(f"/sys/fs/cgroup/{controller}{own}/fastload-benchmark-{os.getpid()}")
    folder.mkdir()
    try:
        (folder / setting).write_text(str(value))
        yield folder / "cgroup.procs"
    finally:
        folder.rmdir()


def _run(path: Path, order: str, nodes: int, memory_mb: int, reads_per_s: int | None) -> dict[str, float]:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ExitStack() as stack:
        groups = [stack.enter_context(_group("memory", "memory.limit_in_bytes", memory_mb * 10**6))]
        if reads_per_s:
            limit = f"{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)} {reads_per_s}"
            groups.append(stack.enter_context(_group("blkio", "blkio.throttle.read_iops_device", limit)))
        command = [sys.executable, "-c", _EPOCH, str(path), order, str(nodes)]
        joining = lambda: [group.write_text(str(os.getpid())) for group in groups]  # noqa: E731
        return json.loads(
            subprocess.run(command, check=True, capture_output=True, preexec_fn=joining, timeout=900).stdout
        )


def main(images: Path, file_mb: int = 2400, memory_mb: int = 1000, reads_per_s: int = 200) -> None:
    """`reads_per_s` throttles the disk to a spinning disk's or a network volume's rate of requests."""
    results = {}
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        photos = datasets.linked(datasets.jpegs_in(images, 250), Path(scratch, "photos"))
        source = ImageSet(Beton(small := convert(photos, out=scratch, quiet=True)["train"]))
        count = file_mb * 10**6 * len(source) // source.stored_bytes
        path = datasets.repeated(small, Path(scratch, "big.beton"), count)
        for nodes, throttle in ((2, reads_per_s), (2, None), (3, None)):
            for order in ("random", "paged"):
                name = f"{order}, one of {nodes} nodes, {throttle or 'unlimited'} reads/s"
                results[name] = _run(path, order, nodes, memory_mb, throttle)
                print(name, results[name], flush=True)
        big = ImageSet(Beton(path))
        results["class mixing"] = paged.class_mixing(big, paged.paged_order(big, 0, 96, paged.default_window_mb(big)))
        print("class mixing", results["class mixing"])
    reporting.save("paged", results)


if __name__ == "__main__":
    typer.run(main)
