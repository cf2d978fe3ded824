from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from fastload import FastloadError, MultiCrop, Supervised
from fastload.loader.plan import draw_plan

COUNT = 20_000


def plan(recipe, width=500, height=375, seed=0, epoch=0):
    return draw_plan(recipe.views(), seed, epoch, np.arange(COUNT), np.full(COUNT, width), np.full(COUNT, height))


@pytest.mark.parametrize(("view", "scale"), [(0, (0.32, 1)), (5, (0.05, 0.32))])
@pytest.mark.parametrize(("width", "height"), [(500, 375), (90, 400), (1000, 12)])
def test_boxes_are_distributed_as_torchvisions(view, scale, width, height):
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    theirs = np.array([RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(2000)])
    ours = plan(MultiCrop(), width, height)[:, view]
    for column, name in enumerate(("top", "left", "height", "width")):
        assert stats.ks_2samp(ours[name], theirs[:, column]).pvalue > 1e-3


def test_effects_have_the_recipes_probabilities_and_are_independent():
    crops = plan(MultiCrop())
    chosen = [crops["flip"], crops["jitter"].any(-1), crops["grey"], crops["sigma"] > 0, crops["solarize"]]
    expected = [[0.5] * 10, [0.8] * 10, [0.2] * 10, [1, 0.1] + [0.5] * 8, [0, 0.2] + [0] * 8]
    np.testing.assert_allclose(np.mean(chosen, axis=1), expected, atol=0.012)
    others = [plan(MultiCrop(), **change)["flip"][:, 1] for change in ({"seed": 1}, {"epoch": 1})]
    draws = [*(flags[:, 1] for flags in chosen), crops["flip"][:, 2], crops["left"][:, 1], *others]
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03


def test_factors_are_uniform_and_all_orders_equally_likely():
    crops = plan(MultiCrop())[:, 0]
    crops = crops[crops["jitter"].any(-1)]
    ranges = {"brightness": (0.6, 0.8), "contrast": (0.6, 0.8), "saturation": (0.8, 0.4), "sigma": (0.1, 1.9)}
    for name, (low, span) in ranges.items():
        assert stats.kstest(crops[name], stats.uniform(low, span).cdf).pvalue > 1e-3
    shifts = np.trunc(255 * np.random.default_rng(0).uniform(-0.1, 0.1, COUNT))
    assert stats.ks_2samp(crops["hue_shift"], shifts).pvalue > 1e-3
    orders = Counter(map(tuple, crops["jitter"].tolist()))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sise": 3}, "Did you mean 'size'"), ({"size": 0}, "'size': got 0"), ({"scale": (1, 0.5)}, "lower bound first")],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(FastloadError, match=message):
        Supervised(**options)
