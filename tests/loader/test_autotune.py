"""The controller against a simulated rank of a 64-core, 8-rank node."""

import random
from itertools import pairwise
from typing import NamedTuple

import pytest

from fastload.hardware.budget import share_of_cores
from fastload.loader.pipeline.autotune import Tuner, Window

CORES = share_of_cores(set(range(64)), set(range(64)), None, 8)


class Rank(NamedTuple):
    """Seconds per batch."""

    consumer_s: float
    cpu_s: float = 0.16
    latency_s: float = 0.0  # summed over the batch's reads
    storage_s: float = 0.0  # the least that the device needs, however many read
    busy_cores: float = 0.0  # of the consumer and torch's threads
    always_busy: int = 64  # Further workers idle half of the time, as they do around the ends of short epochs.

    def pool_s(self, workers, cores):
        return max((self.cpu_s + self.latency_s) / workers, self.cpu_s / (cores - self.busy_cores), self.storage_s)

    def period_s(self, workers, cores):
        return max(self.pool_s(workers, cores), self.consumer_s)


def simulate(tuner, rank, batches, seed=0):
    noise, history = random.Random(seed), []
    for _ in range(batches):
        pool_s = rank.pool_s(tuner.workers, tuner.cores) * noise.gauss(1, 0.04)
        consumer_s, work_s = (
            rank.consumer_s * noise.gauss(1, 0.04),
            pool_s * min(tuner.workers, (tuner.workers + rank.always_busy) / 2),
        )
        read_s = max(work_s - rank.cpu_s, 0) if rank.latency_s else 0.0
        other_cpu_s = rank.busy_cores * max(pool_s, consumer_s)
        tuner.observe(Window(1, work_s, rank.cpu_s, read_s, consumer_s, max(pool_s - consumer_s, 0), other_cpu_s))
        history.append(tuner.workers)
    return history


def assert_settled_well(history, rank, cores):
    periods = {workers: rank.period_s(workers, cores) for workers in range(1, 65)}
    best = min(periods.values())
    assert periods[history[-1]] <= best / 0.95
    assert history[-1] <= min(workers for workers, period in periods.items() if period <= best * 1.001) + 1
    assert sum(a != b for a, b in pairwise(history[len(history) // 4 :])) <= 2


RANKS = {
    "fast consumer": Rank(0.0001),
    "slow consumer": Rank(0.5),
    "consumer on the edge of four workers": Rank(0.04),
    "consumer that needs five": Rank(0.036, busy_cores=1),
    "torch takes half of the cores": Rank(0.001, busy_cores=4),
    "slow storage": Rank(0.05, latency_s=0.64),
    "storage at its bandwidth": Rank(0.001, latency_s=0.3, storage_s=0.1),
    "storage with a deep queue": Rank(0.001, latency_s=0.64, storage_s=0.04),
    "storage that leaves many workers idle": Rank(0.001, cpu_s=0.01, latency_s=0.16, storage_s=0.027, always_busy=8),
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", RANKS)
def test_finds_the_fewest_workers_that_suffice_and_stays(name, seed):
    assert_settled_well(simulate(Tuner(CORES, None, 64, 1 << 27), RANKS[name], 2000, seed), RANKS[name], CORES)


def test_one_rank_on_64_cores():
    for rank in (Rank(0.0001), Rank(0.02), Rank(1)):
        assert_settled_well(simulate(Tuner(64, None, 64, 1 << 27), rank, 4000), rank, 64)


def test_follows_changes_during_the_run():
    tuner = Tuner(CORES, None, 64, 1 << 27)
    for rank in (*RANKS.values(), *reversed(RANKS.values())):
        assert_settled_well(simulate(tuner, rank, 1000), rank, CORES)


def test_a_fixed_count_stays_and_starvation_is_noticed():
    tuner = Tuner(CORES, 2, 64, 1 << 27)
    assert set(simulate(tuner, Rank(0.01), 200)) == {2}
    assert tuner.starved.wait_s / tuner.starved.elapsed_s == pytest.approx(7 / 8, abs=0.02)
    simulate(tuner, Rank(0.5), 20)
    assert tuner.starved is None


def test_uneven_batches_deepen_the_prefetch_within_a_gigabyte():
    tuner = Tuner(CORES, 4, 64, 1 << 28)
    for batch in range(200):
        tuner.observe(Window(1, 0.2, 0.2, 0, 0.1, 0.05 * (batch % 4 == 0), 0))
    assert tuner.prefetch == 4
