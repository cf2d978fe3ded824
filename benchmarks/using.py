"""`embed` beside a loop of transformers, and the time of `similar`'s search."""

import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image

import fastload
from benchmarks import datasets, reporting
from fastload.inference import neighbours
from fastload.inference.vectors import Rows

app = typer.Typer()
_MODEL, _WIDTH, _TOPICS = "facebook/dinov2-small", 384, 1000


def _with_transformers(paths: list[Path]) -> Any:
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(_MODEL), AutoModel.from_pretrained(_MODEL)

    def collate(batch: list[Path]) -> torch.Tensor:
        return processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt").pixel_values

    # On one core, worker processes would only add the cost of passing batches.
    with torch.inference_mode():
        loader = torch.utils.data.DataLoader(paths, 8, collate_fn=collate)
        return torch.cat([model(pixel_values=images).pooler_output for images in loader]).numpy()


@app.command()
def embed(images: Path, count: int = 32, rounds: int = 3) -> None:
    """On one core, on photographs of 12 megapixels. Both times include loading the model. A first round warms up."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = datasets.mosaics(datasets.jpegs_in(images), Path(scratch, "photos"), count)
        ways = {
            "fastload": lambda: fastload.embed(_MODEL, folder)["embeddings"],
            "transformers": lambda: _with_transformers(sorted(folder.iterdir())),
        }
        times, vectors = {name: list[float]() for name in ways}, {}
        for _ in range(1 + rounds):
            for name, way in ways.items():
                started, vectors[name] = time.process_time(), torch.from_numpy(way())
                times[name].append(1000 * (time.process_time() - started) / count)
    results: dict[str, Any] = {f"{name}_ms": reporting.summary(each[1:]) for name, each in times.items()}
    results["ratio"] = reporting.summary([theirs / ours for ours, theirs in zip(*times.values(), strict=True)][1:])
    results["least_cosine"] = float(torch.cosine_similarity(*vectors.values()).min())
    print(results)
    reporting.save("embed", results)


def _drawn_vectors(path: Path, count: int) -> tuple[Rows, set[tuple[int, int]]]:
    """Vectors around some topics. The last hundredth are copies of the first, each with a cosine of about 0.96."""
    generator, copies = torch.Generator().manual_seed(0), count // 100

    def unit(rows: int) -> torch.Tensor:
        return torch.nn.functional.normalize(torch.randn(rows, _WIDTH, generator=generator))

    topics = unit(_TOPICS)
    with path.open("wb") as file:
        for block in range(100):
            if block < 99:
                vectors = topics[torch.randint(_TOPICS, (copies,), generator=generator)] + unit(copies)
            else:
                vectors = torch.from_numpy(Rows(path, (_WIDTH,)).read(0, copies)) + 0.29 * unit(copies)
            file.write(torch.nn.functional.normalize(vectors).numpy().tobytes())
            file.flush()
    return Rows(path, (_WIDTH,)), {(number, 99 * copies + number) for number in range(copies)}


@app.command()
def search(counts: str = "30000,100000,1000000", most_exact: int = 100_000) -> None:
    results = []
    for count in map(int, counts.split(",")):
        with tempfile.TemporaryDirectory() as scratch:
            rows, planted = _drawn_vectors(Path(scratch, "vectors"), count)
            for name, limit in ({"by cells": 0} | ({"exact": count**2} if count <= most_exact else {})).items():
                neighbours.MOST_EXACT_COMPARISONS["cpu"], devices = limit, [torch.device("cpu")]
                started = time.perf_counter()
                found = neighbours.search(*neighbours.prepared(rows, None, devices), 0.95, devices)
                pairs = {tuple(pair) for _, some in found for pair in np.column_stack(some[:2]).tolist()}
                row = {"vectors": count, "search": name, "seconds": time.perf_counter() - started}
                peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
                results.append(row | {"found": len(pairs & planted) / len(planted), "peak_mb": peak_mb})
                print(results[-1], flush=True)
    reporting.save("search", results)


if __name__ == "__main__":
    app()
