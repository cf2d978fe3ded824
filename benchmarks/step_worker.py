"""One contender of benchmarks/step.py, in a process of its own.

Its argument is a Contender as JSON. It answers each line on standard input with the figures of one turn.
"""

import itertools
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

CONTENDER = json.loads(sys.argv[1])
# The first release is imported from a tree of its own, so nothing of fastload may be imported before this.
sys.path[:1] = filter(None, [CONTENDER["tree"], str(Path(__file__).resolve().parent.parent)])

import psutil
import torch
import torch.distributed as dist

from fastload.dinov2 import masking
from fastload.dinov2.network import initial_value
from fastload.dinov2.objective import MicroBatch
from fastload.dinov2.schedule import values_at
from fastload.training import config_files
from fastload.training.learner import Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

ON_CPU, REHEARSED = CONTENDER["machine"] == "cpu", CONTENDER["machine"] == "stand-in"
DEVICE, DTYPE = (torch.device("cpu"), torch.float32) if ON_CPU else (torch.device("cuda", 0), torch.bfloat16)


def _batch(settings: TrainSettings) -> MicroBatch:
    torch.manual_seed(0)
    images, shape = CONTENDER["images"], (settings.masks, settings.grid)
    crops = [torch.randn(n, images, 3, size, size, device=DEVICE).to(DTYPE) for n, size in settings.crops.view_groups()]
    cells = masking.draw_masks(*shape, 0, 0, settings.batch_size, range(images))
    masks = masking.Masks.pack(cells, masking.capacity(*shape, settings.batch_size, images), DEVICE)
    return MicroBatch(*crops, masks, images / settings.batch_size, 0)


def _plain_step(settings: TrainSettings, batch: MicroBatch, values: Any) -> Callable[[], object]:
    from benchmarks import plain_dinov2

    student = plain_dinov2.Network(settings)
    student.load_state_dict({n: initial_value(n, p.shape, settings.model, 0) for n, p in student.named_parameters()})
    trainer = plain_dinov2.Trainer(settings, student.to(DEVICE))
    return lambda: trainer.step(batch.global_crops, batch.local_crops, batch.masks.cells, values)


def _learner(settings: TrainSettings) -> Learner:
    shards, topology = CONTENDER["shards"], Topology(DEVICE)
    if not ON_CPU:  # the stand-in's NCCL needs no peers, so one process can play the first of several shards
        dist.init_process_group("nccl", rank=0, world_size=shards, store=dist.HashStore())
        topology = Topology(DEVICE, 0, shards, shards, shards, dist.group.WORLD)
    if CONTENDER["tree"]:
        learner = Learner(settings, topology)  # type: ignore[call-arg]
    else:
        from fastload.training.learner import Execution

        compiled = settings.compute.compile is True or (settings.compute.compile == "auto" and not ON_CPU)
        learner = Learner(settings, topology, Execution("fp32" if ON_CPU else "bf16", compiled, holds_weights=True))
    learner.initialise()
    return learner


def _rehearsed_counts(learner: Learner, batch: MicroBatch, values: Any) -> dict[str, int]:
    from tests.rehearsal.stand_in import count

    batches = itertools.repeat(batch)
    one, two = (count(partial(learner.step, batches, micro_batches, values)) for micro_batches in (1, 2))
    sums = learner.accumulate_gradients(batches, 1, values.teacher_temperature)
    update = count(partial(learner.update, *([sums] if CONTENDER["tree"] else sums), values))
    return one | {"update_launches": update["launches"], "collectives_of_two_micro_batches": two["collectives"]}


def _turn(step: Callable[[], object], steps: int) -> dict[str, float]:
    wait = (lambda: None) if ON_CPU else torch.cuda.synchronize
    for _ in range(0 if ON_CPU else 2):  # these refill the allocator's cache, which each turn leaves empty
        step()
    wait()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    seconds = (time.perf_counter() - started) / steps
    if ON_CPU:
        return {"seconds": seconds, "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()  # the contenders share the GPU
    torch.cuda.reset_peak_memory_stats()
    return {"seconds": seconds, "peak_gb": peak / 1e9}


def _write_profile(step: Callable[[], object], path: str) -> None:
    with torch.profiler.profile(acc_events=True) as profiler:
        step()
    key = "self_cpu_time_total" if ON_CPU else "self_device_time_total"
    Path(path).write_text(profiler.key_averages().table(sort_by=key, row_limit=120, max_name_column_width=110))
    torch.cuda.empty_cache()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    changes = CONTENDER["changes"] | {"batch_size": CONTENDER["images"] * CONTENDER["shards"]}
    settings = TrainSettings(**config_files.merged(config_files.read_config(CONTENDER["preset"]), changes))
    values = values_at(20, 1000, settings.batch_size, settings.optim, settings.teacher)
    constant = {"imports_gb": psutil.Process().memory_info().rss / 1e9, "flops_per_image": settings.flops_per_image}
    batch = _batch(settings)
    if CONTENDER["is_plain"]:
        step = _plain_step(settings, batch, values)
    else:
        learner = _learner(settings)
        step = lambda: learner.step(iter([batch]), 1, values)  # noqa: E731
    for line in sys.stdin:
        request = json.loads(line)
        figures = constant | _turn(step, request["steps"])
        if REHEARSED:
            figures |= _rehearsed_counts(learner, batch, values)
        if request["profile"]:
            _write_profile(step, request["profile"])
        print(json.dumps(figures), file=answers)
    os._exit(0)  # a process group of absent peers cannot be closed


if __name__ == "__main__":
    main()
