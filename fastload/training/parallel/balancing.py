"""--balance: splitting a batch among ranks of different speed and memory."""

import heapq
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fastload.hardware import budget
from fastload.training.parallel.topology import Topology

_CLOSE_ENOUGH = 1.05  # Each further micro-batch has a cost, so it must make a step this much faster.
_FEWEST_TURNS, MOST_TURNS, _LONG_ENOUGH_S = 3, 50, 2.0


class BatchSplit(NamedTuple):
    rank_batches: tuple[int, ...]  # Each rank takes this many samples of a batch.
    micro_batches: int  # Every rank has equally many, since they hold collectives.


def split_batch(batch: int, speeds: Sequence[float], largest: Sequence[int]) -> BatchSplit:
    """The split with which the slowest rank ends soonest. `largest` gives each rank's largest micro-batch."""
    most = batch // len(speeds)
    best_s = _slowest_s(_rank_batches(batch, speeds, [batch] * len(speeds), 1), speeds)
    splits = []
    for count in range(min(math.ceil(batch / sum(largest)), most), most + 1):
        splits.append(BatchSplit(_rank_batches(batch, speeds, largest, count), count))
        if _slowest_s(splits[-1].rank_batches, speeds) <= _CLOSE_ENOUGH * best_s:
            break
    return min(splits, key=lambda each: _slowest_s(each.rank_batches, speeds))


def _rank_batches(batch: int, speeds: Sequence[float], largest: Sequence[int], count: int) -> tuple[int, ...]:
    """Each sample goes to the rank that would be done with it first, among those that have room for it."""
    # BatchNorm, and losses that compare samples, want two in a micro-batch.
    rank_batches = [count * min(2, batch // (count * len(speeds)), most) for most in largest]

    def offer(rank: int) -> tuple[bool, float, int]:
        return rank_batches[rank] >= count * largest[rank], (rank_batches[rank] + 1) / speeds[rank], rank

    offers = sorted(map(offer, range(len(speeds))))
    for _ in range(batch - sum(rank_batches)):
        rank = offers[0][2]
        rank_batches[rank] += 1
        heapq.heapreplace(offers, offer(rank))
    return tuple(rank_batches)


def _slowest_s(rank_batches: Sequence[int], speeds: Sequence[float]) -> float:
    return max(samples / speed for samples, speed in zip(rank_batches, speeds, strict=True))


def hardware(topology: Topology) -> list[str]:
    """What each rank computes on. Speeds that were measured on other hardware say nothing. All ranks call this."""
    on_gpu = topology.device.type == "cuda"
    return topology.gather(torch.cuda.get_device_name() if on_gpu else f"{len(budget.allowed_cpus())} core(s)")


def seconds_by_rank(action: Callable[[], Any], topology: Topology) -> list[float]:
    """Each rank's median time for `action`, which they all begin together. The first turn only warms up."""
    turns: list[list[float]] = []
    topology.barrier()
    while len(turns) <= _FEWEST_TURNS or (sum(map(max, turns[1:])) < _LONG_ENOUGH_S and len(turns) < MOST_TURNS):
        started = time.perf_counter()
        action()
        if topology.device.type == "cuda":
            torch.cuda.synchronize()
        turns.append(topology.gather(time.perf_counter() - started))
    return [statistics.median(of_rank) for of_rank in zip(*turns[1:], strict=True)]
