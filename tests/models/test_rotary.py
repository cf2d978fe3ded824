"""Rotary positions in the fast step. weights/test_dinov3.py compares them with transformers and timm."""

import copy

import pytest
import torch

from fastload import FastloadError
from fastload.models import pieces, recomputing
from fastload.models.vit import ViT, ViTSettings
from tests.runs.backbones import random_weights

ROTARY = {"positions": "rotary", "position_grid": None, "registers": 2}
CPU = torch.device("cpu")


def crops():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(4, 3, 28, 21, generator=generator), torch.randn(6, 3, 14, 14, generator=generator)]


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ({"width": 384, "depth": 12, "heads": 6}, 21_596_544),
        (
            {"width": 4096, "depth": 40, "heads": 32, "ffn": "swiglu", "mlp_ratio": 3, "rotary_qkv_bias": "none"},
            6_716_035_072,
        ),
    ],
)
def test_has_as_many_parameters_as_the_released_models(shape, parameters):
    with torch.device("meta"):
        model = ViT(ViTSettings(positions="rotary", registers=4, **shape))
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize("bias", ["qv", "none"])
def test_slim_blocks_in_pieces_give_the_plain_features_and_gradients(monkeypatch, bias):
    monkeypatch.setattr(pieces, "_ELEMENTS", 0)
    monkeypatch.setattr(pieces, "_FEWEST_ROWS", 16)
    plain = random_weights(**ROTARY, rotary_qkv_bias=bias).build(CPU).requires_grad_(True)
    plain.settings.drop_unused(plain)
    slim, inferring, images = copy.deepcopy(plain), copy.deepcopy(plain), crops()
    recomputing.slim_blocks(slim)
    pieces.apply(slim)
    pieces.apply_for_inference(inferring)
    draws = {"kept": plain.draw_drop_path(images, 1), "position_scales": plain.draw_position_scales(images, 2)}
    direction, results = torch.randn(10, 48), []
    for model in (plain, slim):
        features = model(images, **draws)
        learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
        results.append([features, *torch.autograd.grad(features, learning, direction)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(inferring(images), plain(images))


def test_the_scales_are_log_uniform_and_follow_from_the_seed():
    with torch.device("meta"):
        model = ViT(ViTSettings(width=4, depth=200, heads=1, positions="rotary", rotary_rescale=4))
    scales = model.draw_position_scales(crops(), 7)
    assert scales.shape == (2, 200) and len(scales.unique()) == 400
    quantiles = scales.log2().quantile(torch.linspace(0, 1, 5))
    torch.testing.assert_close(quantiles, torch.linspace(-2, 2, 5), atol=0.25, rtol=0)
    assert torch.equal(scales, model.draw_position_scales([images[:1] for images in crops()], 7))
    assert not torch.equal(scales, model.draw_position_scales(crops(), 8))


def test_a_model_in_bf16_turns_by_the_exact_angles():
    model, images = random_weights(**ROTARY).build(CPU), crops()
    exact = model.rotations(images)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model.bfloat16().rotations([each.bfloat16() for each in images]), exact)


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"positions": "rotary", "width": 36, "heads": 6}, r"multiple of 4 × heads \(24\)"),
        ({"positions": "rotary", "position_grid": 16}, "position_grid is only for positions=table.* to null"),
        ({"rotary_base": 10}, "rotary_base is only for positions=rotary"),
    ],
)
def test_settings_that_do_not_suit_the_positions_are_refused(values, problem):
    with pytest.raises(FastloadError, match=problem):
        ViTSettings(**values)
