import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastload import FastloadError, Loader, Mixture, Supervised
from fastload.loader.order.mixture import MixedOrder
from fastload.loader.order.shuffle import RandomOrder
from tests.pictures import picture, write_beton

COUNTS, WEIGHTS = (150, 23, 60), (5, 3, 2)
STARTS = np.cumsum([0, *COUNTS])


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    files = [
        write_beton(folder / f"{name}.beton", [picture(n, 8, 8) for n in range(count)], [1] * count, ["shared", name])
        for name, count in zip("abc", COUNTS, strict=True)
    ]
    return Mixture(dict(zip(files, WEIGHTS, strict=True)))


def loader_of(mixture, order, batch_size, **options):
    window = {"shuffle_window_mb": 0.012} if order == "paged" else {}
    return Loader(mixture, recipe=Supervised(size=4), batch_size=batch_size, order=order, **window, **options)


def most_straying(chosen, share):
    """Over every stretch of the stream, in samples."""
    return np.ptp(np.r_[0, np.cumsum(chosen - share)])


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=9), st.integers(0, 10**6))
def test_every_stretch_has_the_proportions(weights, epoch):
    count = len(weights)
    order = MixedOrder((1000,) * count, tuple(weights), (RandomOrder(1000, 0),) * count, 0, 1000 * count)
    sources = order.samples(epoch, 0, 3000) // 1000
    limit = {1: 0, 2: 1, 3: 2}.get(count, 3.4) + 1e-6
    assert all(most_straying(sources == n, weight / sum(weights)) <= limit for n, weight in enumerate(weights))


@pytest.mark.parametrize("order", ["random", "paged", "sequential"])
def test_proportions_passes_and_classes_over_several_epochs(mixture, order):
    loader = loader_of(mixture, order, 12)
    batches = [(batch.indices.numpy().copy(), batch.labels.tolist()) for _ in range(4) for batch in loader]
    indices = np.concatenate([indices for indices, _ in batches])
    sources = np.searchsorted(STARTS, indices, "right") - 1
    assert [loader.classes[label] for _, labels in batches for label in labels] == ["abc"[n] for n in sources]
    for number, (count, weight) in enumerate(zip(COUNTS, WEIGHTS, strict=True)):
        assert most_straying(sources == number, weight / 10) < 2
        own = indices[sources == number] - STARTS[number]
        passes = own[: len(own) // count * count].reshape(-1, count)
        assert len(passes) >= 3
        assert (np.sort(passes) == np.arange(count)).all()
        assert (passes[0] == passes[1]).all() == (order == "sequential")
    assert loader.stats()["passes_per_epoch"] == pytest.approx([233 * 0.5 / 150, 233 * 0.3 / 23, 233 * 0.2 / 60])


@pytest.mark.parametrize("order", ["random", "paged"])
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_resuming_on_any_number_of_ranks(mixture, order, ranks):
    def rest(loader):
        return [(batch.indices.tolist(), batch.images.numpy().copy()) for _ in range(2) for batch in loader]

    stopped = loader_of(mixture, order, 6, rank=1, world_size=2)
    stopped.set_epoch(1)
    list(islice(stopped, 7))
    unbroken = loader_of(mixture, order, 12)
    unbroken.set_epoch(1)
    resumed = [loader_of(mixture, order, 12 // ranks, rank=rank, world_size=ranks) for rank in range(ranks)]
    for loader in resumed:
        loader.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    for (indices, images), *shares in zip(rest(unbroken)[7:], *map(rest, resumed), strict=True):
        assert indices == [index for own, _ in shares for index in own]
        assert np.array_equal(images, np.concatenate([own for _, own in shares]))


def test_a_state_needs_the_same_weights(mixture):
    state = Loader(mixture).state_dict()
    for other in (Mixture(dict.fromkeys(mixture.sources, 1)), mixture.sources):
        with pytest.raises(FastloadError, match="saved with weights"):
            Loader(other).load_state_dict(state)


@pytest.mark.parametrize("weights", [{}, {"a": 0}, {"a": -1}, {"a": "3"}, {"a": float("nan")}, {3: "a"}, ["a"]])
def test_wrong_weights_are_refused(weights):
    with pytest.raises(FastloadError, match=r"weight|at least one"):
        Mixture(weights)
