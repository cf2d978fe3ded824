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

from fastload import Loader, MultiCrop, View, Views, convert, ops
from fastload.training import memory
from fastload.training.costs import Costs
from fastload.training.learner import Learner
from fastload.training.settings import Execution
from fastload.training.topology import Topology
from tests.pictures import picture
from tests.rehearsal.stand_in import count
from tests.training.learners import dinov2, from_set, random_batch

GPU = torch.device("cuda", 0)
app = typer.Typer()


def count_step(preset, assignments, images, shards, precision, compiled):
    settings = from_set(*assignments, f"batch_size={8 * images}", preset=preset)
    topology = Topology(GPU, 0, shards, shards, shards, dist.group.WORLD)
    execution = Execution(precision, compiled, holds_weights=True)
    learner = Learner(dinov2(settings, 100), topology, execution)
    batches = itertools.repeat(random_batch(learner, range(images)))
    learner.step(batches, 1, 0)
    torch.cuda.reset_peak_memory_stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        counts = {
            "step": count(partial(learner.step, batches, 1, 1)),
            "peak": torch.cuda.max_memory_allocated(),
        }
        counts["two_micro_batches"] = count(partial(learner.step, batches, 2, 2))
        counts["peak_of_two"] = torch.cuda.max_memory_allocated()
        counts["update"] = count(partial(learner.update, *learner.accumulate_gradients(batches, 1), 3))
    counts["reading_a_value"] = count(learner.optimizer.updates.item)
    needs = memory.needs(Costs(dinov2(settings), None, GPU), settings.crops, topology, execution)
    return counts | {"estimate": needs.fixed + images * needs.per_sample, "holding": needs.holding}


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


@app.command()
def everything(folder: str):
    def noisy(images, random):
        return images + random.randn(1, 1, 1)

    samples = [
        {
            "image": picture(n, 40, 30),
            "label": n,
            "target": picture(n, 80, 60),
            "mask": torch.ones(30, 40),
            "weight": 0.5,
        }
        for n in range(30)
    ]
    path = convert(samples, out=folder, quiet=True)["train"]
    changes = ops.QuarterTurns(), ops.RandAugment(), ops.StainJitter(), ops.GaussianBlur(), ops.RandomErasing(), noisy
    found, waits = [], 0
    for mixing, fields in (({"cutmix": 1}, ["target", "mask", "weight"]), ({"mixup": 1}, [])):
        recipe = Views(View(size=(16, 24), ops=changes), **mixing)
        with Loader(path, recipe=recipe, batch_size=3, device=GPU, decoder="cpu", fields=fields) as loader:
            batch = next(batches := iter(loader))
            found += [*batch.images, batch.labels, *(field[0] for field in batch.fields.values())]
            waits += count(partial(next, batches))["waits"]
    devices = sorted({tensor.device.type for tensor in found})
    print(json.dumps({"renderer": loader.stats()["renderer"], "devices": devices, "waits": waits}))


if __name__ == "__main__":
    app()
