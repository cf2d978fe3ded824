"""The share of the workers' time that checksums take: python -m benchmarks.checksums FOLDER

The machine's drift is larger than that share. So the checksum is timed by itself, on bytes that have just been read
as in a worker, and set against the workers' own clocks.
"""

import tempfile
import time
from pathlib import Path

import typer
from zlib_ng import zlib_ng

from benchmarks import datasets, reporting
from fastload import Beton, MultiCrop, Supervised, convert
from fastload.loader.augment.recipes import Recipe
from fastload.loader.io.image_set import ImageSet
from fastload.loader.pipeline import throughput


def share(path: Path, recipe: Recipe) -> float:
    beton, checksum_s = Beton(path), 0.0
    for index in range(len(beton)):
        stored = beton.stored_bytes("image", index).data
        started = time.perf_counter()
        zlib_ng.crc32(stored)
        checksum_s += time.perf_counter() - started
    stages_ms = throughput.measure(ImageSet(beton), recipe, 0.5, num_workers=1)["ms_per_image"]
    return 1000 * checksum_s / len(beton) / sum(stages_ms.values())


def main(images: Path, rounds: int = 5) -> None:
    results = {}
    with tempfile.TemporaryDirectory() as name:
        scratch, paths = Path(name), datasets.jpegs_in(images, 250)
        photos, small = datasets.linked(paths, scratch / "photos"), datasets.thumbnails(paths, scratch / "small")
        cases = {
            "ten crops": (photos, None, MultiCrop()),
            "one crop": (photos, None, Supervised()),
            "one crop of raw pixels": (photos, "raw", Supervised()),
            "one crop of 32 px, raw": (small, "raw", Supervised(size=32)),
        }
        for title, (folder, format, recipe) in cases.items():
            beton = convert(folder, out=scratch / title, format=format, quiet=True)["train"]
            results[title] = reporting.summary([100 * share(beton, recipe) for _ in range(rounds)])
            print(f"{title:24} {reporting.spread(results[title])} %", flush=True)
    reporting.save("checksums", results)


if __name__ == "__main__":
    typer.run(main)
