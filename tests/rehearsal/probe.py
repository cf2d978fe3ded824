"""Counts of the real step and loader. The tests run this on the stand-in GPU, and it prints one line of JSON."""

import gc
import json
import os
from contextlib import closing
from functools import partial

import torch
import typer

from fastload import Loader, MultiCrop, View, Views, convert, ops
from fastload.training.config.settings import Execution
from fastload.training.data.betons import random_images
from fastload.training.data.micro_batches import MicroBatch
from fastload.training.method import MicroStep
from fastload.training.planning import memory
from fastload.training.planning.costs import Costs
from fastload.training.train_step import TrainStep
from tests.pictures import picture
from tests.rehearsal import lone_rank
from tests.rehearsal.lone_rank import GPU
from tests.rehearsal.stand_in import count
from tests.training.learners import dinov2, from_set

app = typer.Typer()


def count_step(preset, assignments, images, shards, precision, compiled, captured=False):
    settings = from_set(*assignments, f"batch_size={8 * images}", preset=preset)
    topology = lone_rank.topology(shards)
    execution = Execution(precision, compiled, holds_weights=True, captured=captured)
    train_step = TrainStep(dinov2(settings, 100), topology, execution)
    pixels = random_images(settings.crops, images, GPU, execution.dtype)

    def step(number, micro_batches=1):
        """It includes all that the method prepares for a step."""
        places = [MicroStep(number, range(n * images, (n + 1) * images), images, 1.0) for n in range(micro_batches)]
        batches = (MicroBatch(train_step.method.prepare(pixels, place), place) for place in places)
        return train_step.accumulate_gradients(batches, micro_batches)

    def count_settled_step(micro_batches):
        """The two steps before it compile, warm up and capture."""
        train_step.release_graph()
        train_step.update(*step(0, micro_batches), 0)
        torch.cuda.reset_peak_memory_stats()
        with torch.compiler.set_stance("fail_on_recompile"):
            train_step.update(*step(1, micro_batches), 1)
            return count(lambda: train_step.update(*step(2, micro_batches), 2)), torch.cuda.max_memory_allocated()

    counts = dict(zip(("step", "peak"), count_settled_step(1), strict=True))
    counts["reserved"] = torch.cuda.memory_reserved()
    counts["two_micro_batches"], counts["peak_of_two"] = count_settled_step(2)
    counts["update"] = count(partial(train_step.update, *step(3, 2), 3))
    train_step.release_graph()
    counts["reading_a_value"] = count(train_step.optimizer.updates.item)
    needs = memory.needs(Costs(dinov2(settings), None, GPU), settings.crops, topology, execution)
    return counts | {"estimate": needs.fixed + images * needs.per_sample, "holding": needs.holding}


@app.command()
def steps(cases: str):
    """Each case is the arguments of `count_step`."""
    results = []
    for case in json.loads(cases):
        results.append(count_step(*case))
        gc.collect()
        torch.cuda.empty_cache()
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
