"""`select`: how its time and memory grow, and whether training on a selection pays."""

import csv
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import typer
from numpy.typing import NDArray

import fastload
from benchmarks import fashion_mnist, reporting
from fastload.beton import layout
from fastload.beton.writer import BetonWriter, ImageInfo
from fastload.data.finding import open_data
from fastload.inference.embeddings import writing
from fastload.inference.embeddings.description import Description
from fastload.inference.embeddings.reading import EmbeddingFile
from fastload.inference.inputs import StoredInputs
from fastload.inference.neighbours import Points
from fastload.selection import hierarchy
from fastload.storage.cache import Cache

app = typer.Typer()
_WIDTH, _TOPICS, _BLOCK, _MOST_IN_CROWD = 384, 1000, 10_000, 100_000
_CLASSES, _COMMONEST, _IMBALANCE, _COPIED, _IN_BANK = 10, 5000, 100, 300, 1000


def _fastload(*arguments: object, threads: int | None = None) -> tuple[float, float]:
    """Runs a command, and gives its seconds and its peak memory in GB."""
    command, started = [sys.executable, "-m", "fastload", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {}))
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def _reasons(selection: Path) -> NDArray[np.str_]:
    """Gives the reason for which each image was dropped, by the number that is its name."""
    with (selection / "selection.csv").open() as file:
        reasons = {int(Path(row["source"]).stem): row["reason"] for row in csv.DictReader(file)}
    return np.array([reasons[number] for number in range(len(reasons))])


def _crowd_size(count: int) -> int:
    return min(count // 10, _MOST_IN_CROWD)


def _drawn_vectors(count: int) -> Iterator[NDArray[np.float32]]:
    """Vectors around topics of Zipf's frequencies. The first hundredth have a copy each in the second hundredth.

    Those have a cosine of about 0.96. The last tenth, or at most 100,000, are a crowd of near copies of one vector.
    """
    generator, pairs = torch.Generator().manual_seed(0), count // 100

    def unit(rows: int) -> torch.Tensor:
        return F.normalize(torch.randn(rows, _WIDTH, generator=generator))

    def around_topics(rows: int) -> torch.Tensor:
        drawn = torch.multinomial(1 / torch.arange(1, _TOPICS + 1), rows, replacement=True, generator=generator)
        return F.normalize(topics[drawn] + unit(rows))

    topics = unit(_TOPICS)
    originals, crowded = around_topics(pairs), around_topics(1)
    yield from (originals.numpy(), F.normalize(originals + 0.29 * unit(pairs)).numpy())
    for block in torch.arange(count - 2 * pairs - _crowd_size(count)).split(_BLOCK):
        yield around_topics(len(block)).numpy()
    for block in torch.arange(_crowd_size(count)).split(_BLOCK):
        yield F.normalize(crowded + 0.1 * unit(len(block))).numpy()


def _write_drawn(folder: Path, count: int) -> None:
    """The images are a few black pixels, in eight sizes so that the vectors have to be sorted."""
    images = [(bytes(3 * width), ImageInfo.of(bytes(3 * width), layout.RAW, width, 1)) for width in range(1, 9)]
    with BetonWriter(folder / "train.beton", count, []) as writer:
        for number, size in enumerate(np.random.default_rng(0).integers(len(images), size=count).tolist()):
            writer.add(*images[size], -1, f"{number}.png")
        writer.finish()
        writer.partial_path.replace(folder / "train.beton")
    digests = StoredInputs(open_data(folder, Cache(None, None)), "drawn").digests(np.arange(count))
    unused = {name: {} for name in ("architecture", "view", "pixels", "conversion")} | {"rgb_bands": [], "places": []}
    table = writing.Table(count, {"embeddings": _drawn_vectors(count), "digests": iter([digests])}, [])
    writing.write(folder / "vectors.npz", table, Description(model="", weights="", precision="", **unused), folder)


def _kmeans_beside_faiss(folder: Path) -> dict[str, float]:
    """Both fit √n centroids to 64 vectors each in ten iterations, and then stream all vectors past them."""
    import faiss

    rows = EmbeddingFile(folder / "vectors.npz", folder).array("embeddings")
    points, count = Points.all_of(rows), round(math.sqrt(rows.size))

    def ours() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        centroids, clusters = hierarchy.cluster(points, count, np.random.default_rng(0), torch.device("cpu"))
        return centroids.numpy(), clusters

    def theirs() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        kmeans = faiss.Kmeans(_WIDTH, count, niter=10)
        kmeans.train(points.sample(64 * count, np.random.default_rng(0)).load().numpy())
        return kmeans.centroids, np.concatenate([kmeans.assign(block)[1] for block in rows.in_blocks(32_768)])

    results, judged = {}, points.sample(_BLOCK, np.random.default_rng(1))
    for name, way in {"kmeans": ours, "faiss": theirs}.items():
        started = time.perf_counter()
        centroids, clusters = way()
        results[f"{name}_s"] = time.perf_counter() - started
        errors = judged.load().numpy() - centroids[clusters[judged.indices]]
        results[f"{name}_squared_error"] = float(np.square(errors).sum(1).mean())
    return results | {"faiss_ratio": results["faiss_s"] / results["kmeans_s"]}


@app.command()
def scale(counts: str = "100000,300000,1000000", peer: bool = True) -> None:
    """Times the whole command with --dedupe 0.95 and --balance of a tenth. The disk needs 3.2 kB a vector."""
    results: list[dict[str, float]] = []
    for count in map(int, counts.split(",")):
        # A child's peak memory counts from its parent's, so all else that is large happens in another process.
        apart = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as name, apart:
            folder, pairs = Path(name), count // 100
            apart.submit(_write_drawn, folder, count).result()
            options = "--vectors", folder / "vectors.npz", "--dedupe", 0.95, "--balance", count // 10
            seconds, peak_gb = _fastload("select", folder, "--out", folder / "selection", *options)
            is_copy = apart.submit(_reasons, folder / "selection").result() == "dedupe"
            row = {
                "vectors": count,
                "seconds": seconds,
                "peak_gb": peak_gb,
                "planted_found": float((is_copy[:pairs] ^ is_copy[pairs : 2 * pairs]).mean()),
                "left_of_crowd": int((~is_copy[-_crowd_size(count) :]).sum()),
                "others_dropped": int(is_copy[2 * pairs : -_crowd_size(count)].sum()),
            }
            if results:  # The time has grown as this power of the count.
                row["exponent"] = math.log(seconds / results[-1]["seconds"], count / results[-1]["vectors"])
            results.append(row | (apart.submit(_kmeans_beside_faiss, folder).result() if peer else {}))
            print(results[-1], flush=True)
    reporting.save("selecting-scale", results)


def _altered(image: NDArray[np.uint8], random: np.random.Generator) -> NDArray[np.uint8]:
    """A copy that is a little brighter or darker, and has some grain."""
    values = image * random.uniform(0.9, 1.1) + random.normal(0, 2, (*image.shape[:2], 1))
    return values.round().clip(0, 255).astype(np.uint8)


def _spoiled(
    images: NDArray[np.uint8], labels: NDArray[np.int64], commonest: int, random: np.random.Generator
) -> tuple[list[NDArray[np.uint8]], NDArray[np.int64]]:
    """Gives a long-tailed set of which half are copies, and the original of each. The seed decides what is rare."""
    sizes = random.permutation(np.geomspace(commonest, commonest / _IMBALANCE, _CLASSES).round().astype(int))
    originals = np.concatenate([random.permutation(np.flatnonzero(labels == n))[:size] for n, size in enumerate(sizes)])
    frequencies = 1 / np.arange(1, _COPIED + 1)
    copied = random.choice(random.permutation(originals)[:_COPIED], len(originals), p=frequencies / frequencies.sum())
    return [*images[originals], *(_altered(images[each], random) for each in copied)], np.append(originals, copied)


def _listed(data: Path, names: list[str], out: Path) -> Path:
    out.with_suffix(".txt").write_text("\n".join(names))
    _fastload("select", data, "--keep", out.with_suffix(".txt"), "--out", out, threads=1)
    return out


@app.command()
def pays(
    source: Path = fashion_mnist.DEBIAN,
    seeds: int = 3,
    steps: int = 300,
    commonest: int = _COMMONEST,
    dedupe: float = 0.99,
    share: float = 0.2,
) -> None:
    """Trains on the whole, on a selection of `share` of it, and on a random subset as large, for equally many steps.

    The vectors come from the run on the whole, which has seen no label. The bank and the test set are balanced.
    """

    def one_seed(seed: int) -> dict[str, Any]:
        folder, random = Path(scratch, str(seed)), np.random.default_rng(seed)
        whole, originals = spoiled[seed]

        def accuracy(data: Path) -> float:
            changes = [
                word for text in (f"steps={steps}", f"seed={seed}", "eval.every=1000000") for word in ("--set", text)
            ]
            options = "--config", "small-images", "--eval-data", bank, "--procs-per-node", 1, *changes
            _fastload("train", data, *options, "--out", folder / f"{data.name}-run", threads=1)
            return fashion_mnist.curve(folder / f"{data.name}-run")[steps]

        knn, size = {"whole": accuracy(whole)}, round(share * len(originals))
        options = "--model", folder / "whole-run", "--dedupe", dedupe, "--balance", size
        select_s, _ = _fastload("select", whole, *options, "--out", folder / "selection", threads=1)
        reasons = _reasons(folder / "selection")
        members = {"whole": np.arange(len(originals)), "selection": np.flatnonzero(reasons == "")}
        members["random"] = random.choice(len(originals), len(members["selection"]), replace=False)
        names = {int(Path(name).stem): name for name in fastload.Beton(whole / "train.beton").sources()}
        knn["selection"] = accuracy(folder / "selection")
        knn["random"] = accuracy(_listed(whole, [names[each] for each in members["random"]], folder / "random"))
        members["de-duplicated"] = np.flatnonzero(reasons != "dedupe")
        commonest_first = np.argsort(-np.bincount(labels[np.unique(originals)]))
        sets = {
            name: {
                "images": len(own),
                "distinct": len(np.unique(originals[own])),
                "class_shares": (np.bincount(labels[originals[own]], minlength=_CLASSES)[commonest_first] / len(own))
                .round(4)
                .tolist(),
            }
            for name, own in members.items()
        }
        return {"balanced_knn": knn, "select_s": select_s, "sets": sets}

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(seeds) as pool:
        train = fastload.Beton(fastload.convert(source, out=Path(scratch, "fashion"), quiet=True)["train"])
        images, labels = (np.array([train[n][field] for n in range(len(train))]) for field in ("image", "label"))
        in_bank = [n for label in range(_CLASSES) for n in np.flatnonzero(labels == label)[:_IN_BANK].tolist()]
        bank = _listed(Path(scratch, "fashion"), [str(train.source(n)) for n in in_bank], Path(scratch, "bank"))
        spoiled = []
        for seed in range(seeds):
            pictures, originals = _spoiled(images, labels, commonest, np.random.default_rng(seed))
            fastload.convert(pictures, out=(whole := Path(scratch, str(seed), "whole")), quiet=True)
            spoiled.append((whole, originals))
        results = list(pool.map(one_seed, range(seeds)))
    for seed, result in enumerate(results):
        print(
            f"seed {seed}: {result['balanced_knn']}",
            *(f"  {name}: {own}" for name, own in result["sets"].items()),
            sep="\n",
        )
    for other in ("whole", "random"):
        gains = [100 * (each["balanced_knn"]["selection"] - each["balanced_knn"][other]) for each in results]
        print(f"selection minus {other}: {reporting.spread(reporting.summary(gains))} points of balanced k-NN")
    reporting.save("selecting-pays", {"steps": steps, "dedupe": dedupe, "seeds": results})


if __name__ == "__main__":
    app()
