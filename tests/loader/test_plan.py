import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from fastload import CenterCrop, FastloadError, MultiCrop, Supervised
from fastload.loader.augment import plan as plans
from fastload.loader.augment.planner import Planner
from tests.conftest import DATA

COUNT = 20_000


def plan(recipe, width=500, height=375, seed=0, epoch=0):
    planner = Planner(recipe.views(), recipe.mean, seed)
    return planner.draw(epoch, np.arange(COUNT), np.full(COUNT, width), np.full(COUNT, height))


def values_of(crops, kind):
    return crops["steps"]["values"][crops["steps"]["kind"] == kind]


@pytest.mark.parametrize("recipe", [MultiCrop(local_crops=2), Supervised(), CenterCrop(size=99)])
def test_the_released_recipes_draw_what_they_drew_when_released(recipe):
    released = json.loads((DATA / "stored/plans.json").read_text())[type(recipe).__name__]
    samples = np.array([[0, 5, 1281166, 2**33], [500, 33, 1000, 2], [375, 640, 12, 1]])
    for crop, expected in zip(Planner(recipe.views(), recipe.mean, 7).draw(3, *samples).ravel(), released, strict=True):
        left, top, right, bottom, *resizing = crop.tolist()[:8]
        assert [left, top, right - left, bottom - top, *resizing, crop["flip_x"]] == expected["box"]
        steps = [[step["kind"], step["values"][0]] for step in crop["steps"] if step["kind"]]
        assert steps == [[getattr(plans, name.upper()), value] for name, value in expected["changes"]]


@pytest.mark.parametrize(("view", "scale"), [(0, (0.32, 1)), (5, (0.05, 0.32))])
@pytest.mark.parametrize(("width", "height"), [(500, 375), (90, 400), (1000, 12)])
def test_boxes_are_distributed_as_torchvisions(view, scale, width, height):
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    theirs = np.array([RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(2000)])
    ours = plan(MultiCrop(), width, height)[:, view]
    for column, own in enumerate(
        (ours["top"], ours["left"], ours["bottom"] - ours["top"], ours["right"] - ours["left"])
    ):
        assert stats.ks_2samp(own, theirs[:, column]).pvalue > 1e-3


def test_effects_have_the_recipes_probabilities_and_are_independent():
    crops = plan(MultiCrop())
    chosen = [crops["flip_x"], *(crops["steps"]["kind"][..., step] != 0 for step in (0, 4, 5, 6))]
    expected = [[0.5] * 10, [0.8] * 10, [0.2] * 10, [1, 0.1] + [0.5] * 8, [0, 0.2] + [0] * 8]
    np.testing.assert_allclose(np.mean(chosen, axis=1), expected, atol=0.012)
    others = [plan(MultiCrop(), **change)["flip_x"][:, 1] for change in ({"seed": 1}, {"epoch": 1})]
    draws = [*(flags[:, 1] for flags in chosen), crops["flip_x"][:, 2], crops["left"][:, 1], *others]
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.03


def test_factors_are_uniform_and_all_orders_equally_likely():
    crops = plan(MultiCrop())[:, 0]
    crops = crops[(crops["steps"]["kind"][:, 0] != 0) & (crops["steps"]["kind"][:, 4] == 0)]
    ranges = {
        plans.BRIGHTNESS: (0.6, 0.8),
        plans.CONTRAST: (0.6, 0.8),
        plans.SATURATION: (0.8, 0.4),
        plans.BLUR: (0.1, 1.9),
    }
    for kind, (low, span) in ranges.items():
        assert stats.kstest(values_of(crops, kind)[:, 0], stats.uniform(low, span).cdf).pvalue > 1e-3
    shifts = np.trunc(255 * np.random.default_rng(0).uniform(-0.1, 0.1, COUNT))
    assert stats.ks_2samp(values_of(crops, plans.HUE)[:, 0], shifts).pvalue > 1e-3
    orders = Counter(map(tuple, crops["steps"]["kind"][:, :4].tolist()))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 1e-3


def test_a_further_operation_changes_no_other_ones_choices():
    plain, more = plan(MultiCrop()), plan(MultiCrop(vertical_flip_probability=0.5, stain_probability=0.5))
    assert all((plain[name] == more[name]).all() for name in ("left", "bottom", "flip_x"))
    assert (values_of(plain, plans.CONTRAST) == values_of(more, plans.CONTRAST)).all()
    assert abs(np.corrcoef(more["flip_x"].ravel(), more["flip_y"].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize(("height", "width"), [(64, 64), (20, 90)])
def test_erased_boxes_are_distributed_as_timms(height, width):
    from timm.data.random_erasing import RandomErasing

    random.seed(0)
    erased = RandomErasing(0.25, device="cpu")(torch.ones(6000, 1, height, width))[:, 0] == 0
    columns, rows = (erased[erased.any(2).any(1)].any(axis).int() for axis in (1, 2))
    theirs = columns.argmax(1), rows.argmax(1), columns.sum(1), rows.sum(1)
    left, top, right, bottom = values_of(plan(Supervised(size=(height, width), erase_probability=0.25)), plans.ERASE).T[
        :4
    ]
    assert len(left) / COUNT == pytest.approx(len(rows) / 6000, abs=0.02)
    for own, other in zip((left, top, right - left, bottom - top), theirs, strict=True):
        assert stats.ks_2samp(own, other).pvalue > 1e-3


def test_randaugment_draws_as_timm_does():
    from timm.data.auto_augment import rand_augment_transform

    random.seed(0), np.random.seed(0)
    transform, calls = rand_augment_transform("rand-m7-mstd0.5-inc1", {}), []
    for op in transform.ops:
        op.aug_fn = lambda image, *arguments, name=op.name, **_: calls.append((name, *arguments))
    for _ in range(COUNT):
        transform(None)
    crops = plan(Supervised(randaugment=(2, 7)))
    assert np.count_nonzero(crops["steps"]["kind"]) == pytest.approx(len(calls), rel=0.03)
    for name, kind in (("ContrastIncreasing", plans.CONTRAST), ("SolarizeAdd", plans.SOLARIZE_ADD)):
        ours, theirs = values_of(crops, kind)[:, 0], [call[1] for call in calls if call[0] == name]
        assert len(ours) == pytest.approx(len(theirs), rel=0.12)
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sise": 3}, "Did you mean 'size'"), ({"size": 0}, "'size': got 0"), ({"scale": (1, 0.5)}, "lower bound first")],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(FastloadError, match=message):
        Supervised(**options)
