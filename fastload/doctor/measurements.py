"""Timing the links, the storage and the training step. Every rank runs each of these together."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fastload.cluster import proof
from fastload.cluster.hangs import HangWatch
from fastload.dinov2.schedule import values_at
from fastload.doctor.scaling import Link, Step
from fastload.loader.image_set import ImageSet
from fastload.loader.requests import advise
from fastload.terminal import format_bytes, say
from fastload.training import execution, memory
from fastload.training.feed import Feed
from fastload.training.learner import Learner
from fastload.training.settings import TrainSettings
from fastload.training.topology import Topology

_LONG_ENOUGH_S, _MOST_ELEMENTS = 0.4, 1 << 25


def _timed(topology: Topology, action: Callable[[], object]) -> tuple[float, float]:
    """The slowest rank's seconds, and this one's CPU seconds."""
    topology.gather(None)
    started, cpu_started = time.perf_counter(), time.process_time()
    action()
    if topology.device.type == "cuda":
        torch.cuda.synchronize()
    elapsed_s, cpu_s = time.perf_counter() - started, time.process_time() - cpu_started
    return max(topology.gather(elapsed_s)), cpu_s


def measure_link(topology: Topology, group: Any, parallel: int, watch: HangWatch) -> Link:
    """All-reduces, in `parallel` groups that share the link. Sums are checked, since peer-to-peer can be broken."""
    size, device = group.size(), topology.device

    def all_reduce(elements: int, repeats: int = 1) -> tuple[float, float]:
        with watch.doing(
            f"an all-reduce of {format_bytes(4 * elements)}", proof.deadline_s(), proof.advice_for(device)
        ):
            tensors = [proof.own_values(elements, group, device) for _ in range(repeats)]
            times = _timed(topology, lambda: [dist.all_reduce(tensor, group=group) for tensor in tensors])
            proof.require_right_sums(tensors[-1], group)
        return times

    all_reduce(8)
    latency_s = min(all_reduce(8, 10)[0] for _ in range(3)) / 10
    elements = 1 << 15
    # Twice, since NCCL connects an algorithm when a size first needs it.
    while elements < _MOST_ELEMENTS and min(all_reduce(elements)[0] for _ in range(2)) < _LONG_ENOUGH_S / 2:
        elements *= 2
    seconds, cpu_s = sorted(all_reduce(elements) for _ in range(3))[1]
    sent = parallel * 4 * elements * 2 * (size - 1) / size
    return Link(
        latency_s,
        sent / max(seconds - latency_s, seconds / 2),
        cpu_s / sent * parallel * (topology.device.type == "cpu"),
    )


def measure_storage(images: ImageSet) -> dict[str, float]:
    """One reader. Only what is about to be read is evicted from the page cache first."""
    file, random = images.beton.file.descriptor, np.random.default_rng()

    def read_for(seconds: float, spans: Any) -> tuple[int, int, float]:
        count = size = 0
        spent_s = 0.0
        for offset, length in spans:
            advise(file, offset >> 21 << 21, length + (4 << 20), "DONTNEED")
            started = time.perf_counter()
            size += len(os.pread(file, length, offset))
            count, spent_s = count + 1, spent_s + time.perf_counter() - started
            if spent_s > seconds:
                break
        return count, size, spent_s

    advise(file, 0, 0, "RANDOM")
    samples = images.samples(random.integers(len(images), size=300))
    count, _, random_s = read_for(0.5, zip(samples["pointer"].tolist(), samples["length"].tolist(), strict=True))
    starts = range(int(images.slots["pointer"].min()), images.beton.file.size, 4 << 20)
    _, size, sequential_s = read_for(0.5, ((start, 4 << 20) for start in starts[:64]))
    return {"random_images_per_s": count / random_s, "sequential_mb_per_s": size / sequential_s / 1e6}


def measure_step(settings: TrainSettings, images: ImageSet, topology: Topology) -> Step:
    """The real step with the real loader, but inside each node, so that no link between nodes is in it."""
    node = replace(
        topology,
        rank=topology.position % topology.ranks_per_node,
        world_size=topology.ranks_per_node,
        replica_group=None,
        step_group=topology.shard_group,
        by_node=(),
    )
    chosen, slots = execution.choose(settings, topology, say if topology.leads_node else lambda _: None)
    largest = execution.largest_micro_batch(settings, memory.needs(settings, topology, chosen), memory.budget(topology))
    learner = Learner(settings, node, chosen)
    learner.initialise()
    own = min(max(topology.gather(max(map(len, slots)))), len(images))
    sizes = own, max(own // 4, 1)
    values, times = values_at(1, 100, settings.batch_size, settings.optim, settings.teacher), []
    for size in sizes:
        one_part = settings.model_copy(update={"batch_size": size})
        feed = Feed(images, one_part, [range(size)], topology.device, chosen, None)
        with closing(feed.micro_batches(range(topology.rank * 1000, (topology.rank + 1) * 1000))) as batches:
            turns: list[float] = []
            while len(turns) < 4 or (sum(turns[1:]) < 2 and len(turns) < 50):
                turns.append(_timed(topology, partial(learner.step, batches, 1, values))[0])
            times.append(statistics.median(turns[1:]))
    per_image_s = max((times[0] - times[1]) / max(sizes[0] - sizes[1], 1), 0.1 * times[0] / sizes[0])
    per_image_s = min(per_image_s, times[0] / sizes[0])
    return Step(times[0] - per_image_s * sizes[0], per_image_s, largest, learner.parameter_count, chosen.dtype.itemsize)
