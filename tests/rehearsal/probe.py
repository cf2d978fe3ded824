"""Counts of the real step and loader. The tests run this on the stand-in GPU, and it prints one line of JSON."""

import gc
import itertools
import json
import os
from contextlib import closing
from functools import partial

import torch
import torch.distributed as dist
import typer

from fastload import Loader, MultiCrop
from fastload.dinov2.schedule import values_at
from fastload.training import config_files, memory
from fastload.training.feed import random_batch
from fastload.training.learner import Execution, Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology
from tests.rehearsal.stand_in import count

GPU = torch.device("cuda", 0)
app = typer.Typer()


def count_step(preset, assignments, images, shards, precision, compiled):
    changes = config_files.parse_assignments([*assignments, f"batch_size={8 * images}"])
    settings = TrainSettings(**config_files.merged(config_files.read_config(preset), changes))
    topology = Topology(GPU, 0, shards, shards, shards, dist.group.WORLD)
    execution = Execution(precision, compiled, holds_weights=True)
    learner = Learner(settings, topology, execution)
    batches = itertools.repeat(random_batch(settings, images, GPU, execution.dtype))
    values = partial(values_at, total=100, global_batch=8 * images, optim=settings.optim, teacher=settings.teacher)
    learner.step(batches, 1, values(0))
    torch.cuda.reset_peak_memory_stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        counts = {
            "step": count(partial(learner.step, batches, 1, values(1))),
            "peak": torch.cuda.max_memory_allocated(),
        }
        counts["two_micro_batches"] = count(partial(learner.step, batches, 2, values(2)))
        counts["peak_of_two"] = torch.cuda.max_memory_allocated()
        counts["update"] = count(partial(learner.update, *learner.accumulate_gradients(batches, 1, 0.05), values(3)))
    counts["reading_a_value"] = count(learner.optimizer.updates.item)
    needs = memory.needs(settings, topology, execution)
    return counts | {"estimate": needs.fixed + images * needs.per_image, "holding": needs.holding}


@app.command()
def steps(cases: str):
    """Each case is the arguments of `count_step`. This process is the first of eight ranks; it needs no others."""
    dist.init_process_group("nccl", rank=0, world_size=8, store=dist.HashStore())
    results = []
    for case in json.loads(cases):
        results.append(count_step(*case))
        gc.collect()
    print(json.dumps(results), flush=True)
    os._exit(0)


@app.command()
def loader(beton: str):
    results = []
    for batch_size in (4, 20):
        loader = Loader(beton, recipe=MultiCrop(), batch_size=batch_size, device=GPU, decoder="cpu", dtype=torch.half)
        with closing(loader):
            epoch = count(partial(list, loader))
            batches = iter(loader)
            waits = count(partial(next, batches))["waits"]  # the end of a loop does wait, before it frees its pixels
            results.append(epoch | {"waits": waits, "batches": len(loader), "renderer": loader.stats()["renderer"]})
    print(json.dumps(results))


if __name__ == "__main__":
    app()
