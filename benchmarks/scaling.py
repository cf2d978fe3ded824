"""Two nodes against one over links of several speeds, and doctor's predictions. Needs root, iproute2 and two cores.

Each node is a network namespace with one core. The global batch is the same throughout, in one micro-batch.
"""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import typer

from benchmarks import datasets, reporting
from fastload import convert
from tests.commands import FASTLOAD, finished, host_commands, metric_lines, settings, started
from tests.hosts import two_hosts

MODEL = {"model__width": 192, "model__depth": 4, "model__heads": 3, "crops__global_size": 64, "crops__local_size": 32}
SETTINGS = ["--config", "tiny", "--batch-size", "32", *settings(**MODEL, loss__centering="centering")]
CHOICES = {"hybrid": [], "full": ["--sharding", "full"], "sync-every 8": ["--sync-every", "8"]}


def _run(commands: list[list[Any]]) -> str:
    cores = sorted(os.sched_getaffinity(0))
    with started(*(["taskset", "-c", core, *command] for core, command in zip(cores, commands, strict=False))) as nodes:
        return finished(nodes, timeout=900)[0][0]


def _rate(run: Path, warm_up: int) -> float:
    return statistics.harmonic_mean(line["images_per_s"] for line in metric_lines(run) if line["step"] > warm_up)


def chart(results: dict[int, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    for choice in CHOICES:
        [line] = axes.plot(list(results), [row[choice]["speed_up"] for row in results.values()], "o-", label=choice)
        predicted = [row[choice]["predicted"] / row["one node"] for row in results.values()]
        axes.plot(list(results), predicted, "x", color=line.get_color())
    axes.axhline(1, color="grey", linestyle=":")
    axes.set(
        xscale="log",
        xlabel="link, Mbit/s",
        ylabel="two nodes ÷ one node",
        ylim=(0, 2.2),
        title="Measured (●) and predicted by doctor (×)",
    )
    axes.set_xticks(list(results), list(map(str, results)))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=110)


def main(images: Path, speeds: str = "100,250,1000", steps: int = 8) -> None:
    results: dict[int, Any] = {}
    with tempfile.TemporaryDirectory() as name, two_hosts() as hosts:
        scratch = Path(name)
        beton = convert(datasets.linked(datasets.jpegs_in(images, 250), scratch / "photos"), out=scratch, quiet=True)[
            "train"
        ]
        train = ["train", beton, *SETTINGS, *settings(log_every=1, eval__queries=2)]
        for speed in map(int, speeds.split(",")):
            hosts.limit(speed)
            _run([[*FASTLOAD, *train, *settings(steps=2 + steps), "--out", scratch / f"alone{speed}"]])
            row: dict[str, Any] = {"one node": _rate(scratch / f"alone{speed}", 2)}
            doctor = json.loads(_run(host_commands(hosts, ["doctor", beton, *SETTINGS, "--json"], [None] * 2)))
            predicted = {
                entry["choice"]: entry["images_per_s"] for entry in doctor["predictions"] if entry["nodes"] == 2
            }
            for choice, options in CHOICES.items():
                # With local steps, the timed steps hold as many merges as any other run of that length.
                out, before = scratch / f"{choice}{speed}", hosts.sent_bytes()[0]
                warm_up = 8 if "sync" in choice else 2
                _run(host_commands(hosts, [*train, *options, *settings(steps=warm_up + steps)], [out] * 2))
                rate, sent = _rate(out, warm_up), (hosts.sent_bytes()[0] - before) / (warm_up + steps)
                row[choice] = {
                    "images_per_s": rate,
                    "speed_up": rate / row["one node"],
                    "predicted": predicted[choice],
                    "sent_per_step_in_P": sent / (4 * doctor["parameters"]),
                }
            results[speed] = row
            print(speed, row, flush=True)
    chart(results, reporting.save("scaling", results).with_suffix(".png"))


if __name__ == "__main__":
    typer.run(main)
