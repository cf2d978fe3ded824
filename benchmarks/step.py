"""A training step's time and peak memory beside a plain version: ViT-S/16, 16 images, 65,536 prototypes, fp32."""

import multiprocessing
import resource
import time
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
import typer

from benchmarks import plain_dinov2, reporting
from fastload.dinov2 import masking
from fastload.dinov2.network import initial_value
from fastload.dinov2.objective import TERMS, MicroBatch
from fastload.dinov2.schedule import values_at
from fastload.training import config_files
from fastload.training.learner import Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

CPU, BATCH = torch.device("cpu"), 16


def _serve(name: str, drop_path: float, pipe: Connection) -> None:
    changes = {
        "batch_size": BATCH,
        "model": {"drop_path": drop_path},
        "compute": {"activation_checkpointing": "checkpointing" in name},
    }
    settings = TrainSettings(**config_files.merged(config_files.read_config("vits16"), changes))
    idle_mb = psutil.Process().memory_info().rss / 1e6
    if name == "plain":
        student = plain_dinov2.Network(settings)
        student.load_state_dict(
            {n: initial_value(n, p.shape, settings.model, 0) for n, p in student.named_parameters()}
        )
        plain = plain_dinov2.Trainer(settings, student)
    else:
        learner = Learner(settings, Topology(CPU))
        learner.initialise()
    while (step := pipe.recv()) is not None:
        torch.manual_seed(step)
        crops = torch.randn(2, BATCH, 3, 224, 224), torch.randn(8, BATCH, 3, 96, 96)
        cells = masking.draw_masks(settings.masks, 14, 0, step, BATCH, range(BATCH))
        values, started = values_at(step, 100, BATCH, settings.optim, settings.teacher), time.perf_counter()
        if name == "plain":
            loss = plain.step(*crops, cells.flatten(0, 1), values)
        else:
            masks = masking.Masks.pack(cells, masking.capacity(settings.masks, 14, BATCH, BATCH), CPU)
            loss = learner.step(iter([MicroBatch(*crops, masks, 1.0, step)]), 1, values)[: len(TERMS)].sum()
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        pipe.send(
            {"seconds": time.perf_counter() - started, "loss": float(loss), "peak_mb": peak_mb, "idle_mb": idle_mb}
        )


def main(steps: int = 5, drop_path: float = 0.1, checkpointing: bool = False) -> None:
    """With --drop-path 0 the losses are equal too; otherwise the two draw different subsets."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in ("plain", "fastload", *["fastload with checkpointing"] * checkpointing):
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(name, drop_path, theirs), daemon=True).start()
        theirs.close()
    turns: dict[str, list[Any]] = {name: [] for name in pipes}
    for step in range(1 + steps):  # the first warms up
        for name, pipe in pipes.items():
            pipe.send(step)
            turns[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(None)
    results, plain = {}, turns["plain"][-1]
    for name, own in turns.items():
        speeds = [theirs["seconds"] / ours["seconds"] for ours, theirs in zip(own[1:], turns["plain"][1:], strict=True)]
        results[name] = own[-1] | {
            "seconds": reporting.summary([turn["seconds"] for turn in own[1:]]),
            "speed ÷ plain": reporting.summary(speeds),
            "memory ÷ plain": own[-1]["peak_mb"] / plain["peak_mb"],
            "memory beyond the imports ÷ plain": (own[-1]["peak_mb"] - own[-1]["idle_mb"])
            / (plain["peak_mb"] - plain["idle_mb"]),
        }
        print(name, results[name])
    reporting.save("step", results)


if __name__ == "__main__":
    typer.run(main)
