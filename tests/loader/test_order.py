import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader

from fastload import Loader, RankAwareSampler, Supervised
from fastload.loader.order.shuffle import PagedOrder, RandomOrder


@given(st.integers(1, 3000), st.integers(0, 2**63), st.integers(1, 70), st.integers(1, 20), st.integers(1, 20))
def test_an_epoch_is_a_permutation(count, seed, lanes, window_steps, run_samples):
    for order in (RandomOrder(count, seed), PagedOrder(count, seed, lanes, window_steps, run_samples)):
        assert sorted(order.samples(3, 0, count)) == list(range(count))


@pytest.mark.parametrize("count", [4, 11])
def test_every_pair_of_neighbours_is_equally_likely(count):
    pairs = np.array([RandomOrder(count, 0).samples(epoch, 0, 2) for epoch in range(8000)])
    _, counts = np.unique(pairs, axis=0, return_counts=True)
    assert len(counts) == count * (count - 1)
    assert stats.chisquare(counts).pvalue > 1e-3


def test_neighbouring_seeds_and_epochs_are_unrelated():
    orders = [RandomOrder(10_000, seed).samples(epoch, 0, 10_000) for seed in (0, 1) for epoch in (0, 1)]
    assert np.abs(np.corrcoef([*orders, np.arange(10_000)]) - np.eye(5)).max() < 0.04


@pytest.mark.parametrize("workers", [0, 1])
def test_sampler_gives_a_dataloader_the_loaders_order(photos, workers):
    options = {"batch_size": 5, "seed": 3, "rank": 1, "world_size": 2}
    loader, sampler = Loader(photos, recipe=Supervised(size=8), **options), RankAwareSampler(range(53), **options)
    plain = DataLoader(range(53), batch_size=5, sampler=sampler, num_workers=workers)
    for _ in range(3):
        assert [batch.tolist() for batch in plain] == [batch.indices.tolist() for batch in loader]


@given(st.integers(1, 90), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_sampler_pads_to_equal_lengths_and_marks_the_padding(count, batch_size, world_size, shuffle):
    options = {"batch_size": batch_size, "shuffle": shuffle, "drop_last": False, "world_size": world_size}
    samplers = [RankAwareSampler(range(count), rank=rank, **options) for rank in range(world_size)]
    indices = np.array([list(sampler) for sampler in samplers])
    assert indices.shape == (world_size, len(samplers[-1]))
    assert indices.max() < count
    assert sorted(indices[~np.array([sampler.padding for sampler in samplers])]) == list(range(count))
