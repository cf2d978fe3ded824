"""Four and eight nodes, against what doctor predicts from two. Needs root, iproute2, vde2 and vde-wirefilter.

Two cores cannot compute for eight nodes, so a fixed wait for each sample stands in for the computation. The launcher,
the optimiser, the collectives and the link are real.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, ClassVar

import torch
import typer
from torch import Tensor, nn

import fastload
from benchmarks import reporting
from fastload.diagnosis.scaling import THINNEST_OPTIONS
from fastload.wording import as_flags
from tests.commands import FASTLOAD, finished, metric_lines, settings, started, wait_until
from tests.hosts import ADDRESS, Hosts, joined_hosts

_LAYERS, _WIDTH, _BATCH, _SECONDS_PER_SAMPLE = 8, 256, 128, 0.016
# Each of doctor's choices has its options, and the steps that are timed together.
CHOICES = {"hybrid": ("", 2), "int8": ("--wire int8", 2), "thinnest": (as_flags(THINNEST_OPTIONS), 4)}


class _Layer(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Half of the wait is in the backward pass, where it can hide what is sent."""
        seconds = len(x) * _SECONDS_PER_SAMPLE / _LAYERS / 2
        time.sleep(seconds)
        (y := super().forward(x).tanh()).register_hook(lambda _: time.sleep(seconds))
        return y


class Waiting(fastload.Method):
    defaults: ClassVar = {"steps": 100_000, "batch_size": _BATCH}

    def dataset(self, path: Path | None) -> Any:
        return torch.randn(1024, _WIDTH, generator=torch.Generator().manual_seed(0))

    def build(self) -> nn.Module:
        return nn.Sequential(*(_Layer(_WIDTH, _WIDTH) for _ in range(_LAYERS)))

    def loss(self, batch: Tensor) -> Tensor:
        return (self.model(batch) - batch).square().mean()


def _commands(hosts: Hosts, nodes: int, *arguments: Any) -> list[list[Any]]:
    common = ["--method", "benchmarks.many_nodes:Waiting", "--nodes", nodes, "--addr", ADDRESS]
    return [hosts.on(host, [*FASTLOAD, *arguments, *common]) for host in range(nodes)]


def _measure(hosts: Hosts, nodes: int, choice: str) -> tuple[float, float]:
    """Samples per second, and the bytes that a node sends in a step. The first turn only warms up."""
    options, steps = CHOICES[choice]
    turns = 8 // steps
    with tempfile.TemporaryDirectory() as name:

        def has_reached(step: int) -> bool:
            assert processes[0].poll() is None, processes[0].communicate()
            return any(line["step"] == step for line in metric_lines(Path(name)))

        def mark(step: int) -> tuple[float, float]:
            wait_until(lambda: has_reached(step), 600)
            return time.perf_counter(), statistics.fmean(hosts.sent_bytes()[:nodes])

        with started(
            *_commands(hosts, nodes, "train", *options.split(), *settings(log_every=turns * steps), "--out", name)
        ) as processes:
            (began, before), (ended, after) = mark(turns * steps), mark(2 * turns * steps)
    return _BATCH * turns * steps / (ended - began), (after - before) / (turns * steps)


def main(mbit: int = 25, delays: str = "0,20", counts: str = "4,8") -> None:
    rows = []
    for delay_ms in map(int, delays.split(",")):
        with joined_hosts(max(map(int, counts.split(","))), delay_ms) as hosts:
            hosts.limit(mbit)
            with started(*_commands(hosts, 2, "doctor", "--json")) as nodes:
                report = json.loads(finished(nodes, timeout=900)[0][0])
            predictions, size = {(p["nodes"], p["choice"]): p for p in report["predictions"]}, 4 * report["parameters"]
            for count in map(int, counts.split(",")):
                for choice in CHOICES:
                    (rate, sent), predicted = _measure(hosts, count, choice), predictions[count, choice]
                    row = {"delay_ms": delay_ms, "nodes": count, "choice": choice}
                    row |= {"sent_in_P": sent / size, "predicted_in_P": predicted["sent_bytes"] / size}
                    rows.append(row | {"samples_per_s": rate, "predicted_per_s": predicted["images_per_s"]})
                    print(rows[-1], flush=True)
    reporting.save("many_nodes", rows)


if __name__ == "__main__":
    typer.run(main)
