"""CPU time per image beside other loaders, and beside decoding alone.

Every contender lives in its own process, and they take turns, so that drift of the machine hits all alike.
A CPU with AVX-512 runs the race for ten crops twice, the second time with every contender held to AVX2.
"""

import importlib.util
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import typer

from benchmarks import avx2, datasets, peers, reporting
from fastload import Beton, MultiCrop, Supervised, convert
from fastload.loader.native import vectors

Contenders = dict[str, Callable[[], peers.Epoch]]
_TURN_S = 1.0
_HELD_TO_AVX2 = "ten crops, AVX2"


def _serve(set_up: Callable[[], peers.Epoch], pipe: Connection) -> None:
    import torch

    torch.set_num_threads(1)
    logging.getLogger("fastload").disabled = True
    epoch = set_up()
    while pipe.recv():
        images, started, cpu_started = 0, time.perf_counter(), time.process_time()
        while time.perf_counter() - started < _TURN_S:
            images += epoch()
        # What a peer prefetches after its last batch replaces what it had ready at its first, so it counts.
        cpu_s = time.process_time()
        time.sleep(0.05)
        while time.process_time() - cpu_s > 0.01:
            cpu_s = time.process_time()
            time.sleep(0.05)
        assert not psutil.Process().children(), "CPU time in child processes would go uncounted"
        pipe.send(1000 * (time.process_time() - cpu_started) / images)


def race(contenders: Contenders, rounds: int) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, set_up in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(set_up, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # the first compiles and warms up
        for name, pipe in pipes.items():
            pipe.send(True)
            if not pipe.poll(900):
                raise TimeoutError(f"{name} hangs")
            times[name].append(pipe.recv())
    for process in processes:
        process.kill()
    return {
        name: {
            "cpu_ms_per_image": reporting.summary(own[1:]),
            "times_fastload": reporting.summary([a / b for a, b in zip(own[1:], times["fastload"][1:], strict=True)]),
        }
        for name, own in times.items()
    }


@cache
def _installed(module: str) -> bool:
    try:
        found = importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        found = False
    if not found:
        print(f"{module} is not installed, so it is left out.")
    return found


def _if_installed(module: str, name: str, set_up: Callable[[], peers.Epoch]) -> Contenders:
    return {name: set_up} if _installed(module) else {}


def _races(images: Path, scratch: Path) -> dict[str, Contenders]:
    @cache
    def beton_of(folder: Path) -> Path:
        labelled = folder.with_suffix(".labelled")  # Mixup needs labels, and timm's makes 1,000 columns of them.
        beton = convert(folder, out=folder.with_suffix(".betons"), quiet=True)["train"]
        return datasets.repeated(beton, labelled, len(Beton(beton)))

    def multicrop(folder: Path, batch: int, sizes: tuple[int, int]) -> Contenders:
        recipe = MultiCrop(global_size=sizes[0], local_size=sizes[1])
        return {
            "fastload": partial(peers.fastload, beton_of(folder), batch, recipe),
            **_if_installed("albumentations", "Albumentations", partial(peers.albumentations, folder, batch, sizes)),
            "torchvision": partial(peers.official, folder, batch, sizes),
            "decoding alone": partial(peers.decoding_alone, folder),
        }

    paths = datasets.jpegs_in(images, 250)
    photos, batch = datasets.linked(paths, scratch / "photos"), min(50, len(paths))
    races = {"ten crops": multicrop(photos, batch, (224, 96))}
    races["ten crops"] |= _if_installed("nvidia.dali", "DALI, CPU", partial(peers.dali, photos, batch, (224, 96)))
    if vectors.LANES == 16:
        races[_HELD_TO_AVX2] = races["ten crops"]
    races["progressive"] = multicrop(datasets.progressive(paths, scratch / "progressive"), batch, (224, 96))
    races["one crop"] = {
        "fastload": partial(peers.fastload, beton_of(photos), batch, Supervised()),
        **_if_installed("turboloader", "TurboLoader", partial(peers.turboloader, photos, batch)),
        **_if_installed("spdl", "SPDL", partial(peers.spdl, photos, batch)),
    }
    if _installed("ffcv"):
        # FFCV allocates its buffers anew in each epoch, so a short epoch would be unfair to it.
        datasets.write_with_ffcv(datasets.linked(paths * 8, scratch / "repeated"), beton := scratch / "ffcv.beton")
        races["FFCV's file"] = {
            "fastload": partial(peers.fastload, beton, batch, Supervised(), "uint8"),
            "FFCV": partial(peers.ffcv, beton, batch),
        }
    usual = Supervised(randaugment=(2, 9), erase_probability=0.25, mixup=0.8, cutmix=1.0)
    races["RandAugment"] = {
        "fastload": partial(peers.fastload, beton_of(photos), batch, usual),
        "timm": partial(peers.timm, photos, batch),
    }
    races["12 megapixels"] = multicrop(datasets.mosaics(paths, scratch / "large", 4), 4, (224, 96))
    races["32 px"] = multicrop(datasets.thumbnails(paths, scratch / "small"), batch, (32, 16))
    return races


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 1.2 + 0.42 * sum(map(len, results.values()))), layout="constrained")
    panels = figure.subplots(len(results), height_ratios=[len(rows) for rows in results.values()], squeeze=False)
    for [axes], (title, rows) in zip(panels, results.items(), strict=True):
        times = [row["cpu_ms_per_image"] for row in rows.values()]
        errors = [[t["median"] - t["min"] for t in times], [t["max"] - t["median"] for t in times]]
        colours = ["#d9480f" if name == "fastload" else "#adb5bd" for name in rows]
        bars = axes.barh(list(rows), [t["median"] for t in times], xerr=errors, color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=4)
        axes.set_title(title, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("CPU milliseconds per image (median and range)", fontsize=10)
    figure.savefig(path, dpi=110)


def main(images: Path, rounds: int = 5, only: str | None = None) -> None:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for title, contenders in _races(images, Path(scratch)).items():
            if title.startswith(only or ""):
                with avx2.for_new_processes() if title == _HELD_TO_AVX2 else nullcontext():
                    results[title] = race(contenders, rounds)
                for name, row in results[title].items():
                    times, ratios = (reporting.spread(row[key]) for key in ("cpu_ms_per_image", "times_fastload"))
                    print(f"{title:15} {name:15} {times:24} ms  {ratios} × fastload's", flush=True)
    chart(results, reporting.save("loaders", results).with_suffix(".png"))


if __name__ == "__main__":
    typer.run(main)
