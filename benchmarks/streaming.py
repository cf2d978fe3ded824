"""A first epoch from an S3 server on loopback, beside local files, LitData and Mosaic Streaming.

The loader under test has one core, for its downloads too. The server, and the proxy that delays its replies, have
another. Each turn is a fresh process with an empty cache, and its time includes opening the data set.
"""

import importlib.util
import logging
import math
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import typer

from benchmarks import datasets, reporting, streaming_peers
from fastload import convert
from tests import buckets

_PARTS = 8
_PEERS = {
    "LitData": ("litdata", streaming_peers.write_litdata, streaming_peers.litdata),
    "Mosaic Streaming": ("streaming", streaming_peers.write_mosaic, streaming_peers.mosaic),
}


class Contender(NamedTuple):
    set_up: Callable[[], streaming_peers.Open]
    url: str
    files: Path  # This is the file or folder behind the URL.
    most_s: float = math.inf


def _first_epoch(contender: Contender, cache: Path, cache_bytes: int, core: int, pipe: Connection) -> None:
    os.sched_setaffinity(0, {core})
    import torch

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    open_loader = contender.set_up()
    images, first_s, started, cpu_started = 0, None, time.perf_counter(), time.process_time()
    loader = open_loader(contender.url, cache, cache_bytes)
    for _, labels in loader:
        images, elapsed_s = images + len(labels), time.perf_counter() - started
        first_s = first_s or elapsed_s
        if elapsed_s > contender.most_s:
            break
    cpu_ms = 1000 * (time.process_time() - cpu_started) / images
    # A turn that was stopped is projected to its epoch's end, so that starting weighs no more than it would have.
    batches, done = len(loader), images / streaming_peers.BATCH
    assert first_s is not None
    epoch_s = first_s + (elapsed_s - first_s) * (batches - 1) / (done - 1)
    pipe.send(
        {
            "images_per_s": batches * streaming_peers.BATCH / epoch_s,
            "first_batch_s": first_s,
            "cpu_ms_per_image": cpu_ms,
        }
    )


def _bring_into_memory(files: Path) -> None:
    """The disk is not under test, so neither the local loader nor the server should wait for it."""
    for path in files.iterdir() if files.is_dir() else [files]:
        with path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
            shutil.copyfileobj(file, nowhere, 1 << 20)


def _turn(contender: Contender, cache_bytes: int, core: int) -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    _bring_into_memory(contender.files)
    with tempfile.TemporaryDirectory() as cache:
        process = context.Process(target=_first_epoch, args=(contender, Path(cache), cache_bytes, core, theirs))
        process.start()
        theirs.close()
        try:
            if not ours.poll(600):
                raise TimeoutError(f"The loader of {contender.url} hangs")
            return ours.recv()
        finally:
            process.join(10)
            process.kill()


def _race(contenders: dict[str, Contender], rounds: int, turn: Callable[[Contender], Any]) -> dict[str, Any]:
    turns = [{name: turn(contender) for name, contender in contenders.items()} for _ in range(rounds)]
    return {
        name: {key: reporting.summary([each[name][key] for each in turns]) for key in turns[0][name]}
        | {"ours_by_this": reporting.summary([t["fastload"]["images_per_s"] / t[name]["images_per_s"] for t in turns])}
        for name in contenders
    }


def main(images: Path, count: int = 16_000, rounds: int = 3, latency_ms: float = 30, peer_seconds: float = 20) -> None:
    """The peers are stopped after `peer_seconds`, since their epochs take minutes."""
    server_core, *_, loader_core = sorted(os.sched_getaffinity(0))
    photos = datasets.jpegs_in(images, 250)
    paths = [photos[number % len(photos)] for number in range(count)]
    data_bytes, results = sum(path.stat().st_size for path in paths), dict[str, Any]()
    peers = {name: peer for name, peer in _PEERS.items() if importlib.util.find_spec(peer[0])}
    for name in _PEERS.keys() - peers.keys():
        print(f"{name} is not installed, so it is left out.")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (bucket := scratch / "server/bucket").mkdir(parents=True)
        source = datasets.linked(paths, scratch / "all")
        for number in range(1, _PARTS + 1):
            convert(source, out=bucket / "fastload", part=(number, _PARTS), quiet=True)
        small = convert(datasets.linked(paths[:250], scratch / "few"), out=scratch, quiet=True)["train"]
        local = datasets.repeated(small, scratch / "local.beton", count)
        for module, write, _ in peers.values():
            write(paths, bucket / module)
        os.sync()

        def served(set_up: Callable[[], streaming_peers.Open], name: str, most_s: float = math.inf) -> Contender:
            return Contender(set_up, f"s3://bucket/{name}", bucket / name, most_s)

        os.sched_setaffinity(0, {server_core})
        with (
            buckets.rclone_server("s3", bucket.parent, *buckets.WITHOUT_ETAGS) as port,
            buckets.Proxy(port, delay_s=latency_ms / 1000) as proxy,
        ):
            os.environ.update(buckets.environment(proxy.port))
            turn = partial(_turn, cache_bytes=data_bytes // 4, core=loader_core)
            for title, is_multicrop in (("ten crops", True), ("one crop", False)):
                ours = partial(streaming_peers.fastload, is_multicrop, small)
                contenders = {"fastload": served(ours, "fastload"), "local": Contender(ours, str(local), local)}
                for name, (module, _, set_up) in peers.items():
                    contenders[name] = served(partial(set_up, is_multicrop), module, peer_seconds)
                results[title] = _race(contenders, rounds, turn)
                for name, row in results[title].items():
                    print(title, name, {key: reporting.spread(values) for key, values in row.items()}, flush=True)
            for nodes in (2, 4):
                proxy.sizes.clear()
                turn(served(partial(streaming_peers.fastload, False, small, nodes), "fastload"))
                fetched = {"times_its_share": sum(proxy.sizes) * nodes / data_bytes, "requests": len(proxy.sizes)}
                results[f"one of {nodes} nodes"] = fetched
                print(f"one of {nodes} nodes", fetched, flush=True)
    reporting.save("streaming", results)


if __name__ == "__main__":
    typer.run(main)
