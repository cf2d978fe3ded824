"""Muon against torch's and timm's, and which parameters it takes."""

import sys
from functools import partial

import pytest
import timm.optim
import torch
from torch import nn

from fastload import FastloadError, Method
from fastload.training.config import config_files
from fastload.training.config.settings import Execution, OwnMethodSettings
from fastload.training.optim.hidden_matrices import hidden_matrices
from fastload.training.optim.newton_schulz import orthogonalise
from tests.commands import finished, started
from tests.training import muon_layouts
from tests.training.learners import from_set, started_learner
from tests.training.muon_layouts import Convolutions, started_step

VALUES = {"lr": 0.1, "backbone_lr": 0.1, "last_layer_lr": 0.1, "weight_decay": 0.5}
# These are the layers of DINOv2 that Muon takes.
HIDDEN = tuple(f"{layer}.weight" for layer in ("qkv", "attn.proj", "fc1", "fc2", "mlp.0", "mlp.2", "mlp.4"))


def by_singular_values(matrix):
    """What the iteration would give without any rounding."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right * 0.2 * max(matrix.shape) ** 0.5).float()


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("shape", [(2, 3), (24, 24), (96, 32), (128, 1152)])
def test_the_iteration_changes_only_singular_values(shape):
    torch.manual_seed(0)
    nearly_rank_one = torch.randn(shape[0], 1) * torch.randn(shape[1]) + 1e-3 * torch.randn(shape)
    given = torch.stack([torch.randn(shape), 1e-6 * torch.randn(shape), nearly_rank_one, torch.zeros(shape)])
    expected, in_fp32, in_bf16 = list(map(by_singular_values, given)), given.clone(), given[:2, :32].bfloat16()
    orthogonalise(in_fp32)
    assert max(map(error, in_fp32[:2], expected)) < 1e-4
    assert error(in_fp32[2], expected[2]) < 3e-3
    assert not in_fp32[3].any()
    orthogonalise(in_bf16)  # This is how a GPU does it.
    assert max(map(error, in_bf16, map(by_singular_values, given[:2, :32]))) < 0.06


@pytest.mark.parametrize("library", ["torch", "timm"])
def test_a_step_skips_an_overflow_and_otherwise_is_that_of_muon_and_adamw(library):
    settings = from_set("optim={name: muon, clip_grad: 0}", "model.depth=1")
    train_step = started_learner(settings, Execution("fp16"))
    layout, optimizer = train_step.trained.moving.layout, train_step.optimizer
    ours = layout.views(train_step.trained.moving.master)
    theirs = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in ours.items()}
    hidden = [name for name in theirs if name.endswith(HIDDEN)]
    muon = torch.optim.Muon if library == "torch" else partial(timm.optim.Muon, ns_coefficients="original")
    others = [
        {"params": [theirs[name]], "weight_decay": 0.5 * train_step.method.group(name, ours[name].shape).decays}
        for name in theirs.keys() - hidden
    ]
    twins = [
        muon([theirs[name] for name in hidden], 0.1, 0.5, nesterov=True, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.1),
    ]
    torch.manual_seed(0)
    for size in (1.0, torch.inf, 0.3, 0.1):
        flat, before = torch.zeros(layout.size), {name: tensor.clone() for name, tensor in ours.items()}
        for name, part in layout.views(flat).items():
            theirs[name].grad = part.normal_().mul_(size).clone()
        scaled = flat * optimizer.loss_scale
        optimizer.step(scaled, optimizer.squared_norms(scaled), VALUES)
        if size == torch.inf:
            torch.testing.assert_close(ours, before, rtol=0, atol=0)
            continue
        for twin in twins:
            twin.step()
        for name, parameter in theirs.items():  # The twins iterate in bf16.
            limit = 0.03 if name in hidden else 1e-4
            assert error(ours[name] - before[name], parameter.detach() - before[name]) < limit, name
            parameter.data.copy_(ours[name])


def taken_from(model, **said):
    return hidden_matrices(model, {name: Method.Group(hidden=said.get(name)) for name, _ in model.named_parameters()})


def test_by_default_a_layers_type_and_place_tell_whether_it_is_hidden():
    convolutions = Convolutions().build().insert(1, nn.Conv2d(7, 7, 3, groups=7))
    assert taken_from(convolutions) == ["2.weight", "3.weight", "4.weight", "5.weight"]
    said = {"2.weight": False, "6.weight": True}
    assert taken_from(convolutions, **said) == ["3.weight", "4.weight", "5.weight", "6.weight"]
    with pytest.raises(FastloadError, match=r"2.bias has hidden=True, but its shape \(7,\)"):
        taken_from(convolutions, **{"2.bias": True})

    layers = nn.Embedding(8, 8), nn.MultiheadAttention(8, 2), nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    text = nn.Sequential(*layers, nn.LayerNorm(8))
    text[3].weight, text.token = text[2].weight, nn.Parameter(torch.zeros(2, 8))
    assert taken_from(text) == ["1.in_proj_weight", "1.out_proj.weight"]


def test_muon_is_refused_where_it_would_have_nothing_to_do():
    method = Method()
    method.build = lambda: nn.Linear(4, 4)
    with pytest.raises(FastloadError, match="none of those learns here"):
        started_step(method)


def test_the_momentum_is_the_optimizers_own_unless_it_was_chosen():
    def momentum(*parts):
        return config_files.settings_from(OwnMethodSettings, *({"optim": part} for part in parts)).optim.momentum

    saved = {name: OwnMethodSettings(optim={"name": name}).optim.model_dump() for name in ("adamw", "muon")}
    assert momentum({"name": "muon"}) == momentum(saved["adamw"], {"name": "muon"}) == 0.95
    assert momentum(saved["muon"], {"name": "adamw"}) == momentum(saved["muon"], {"name": "sgd"}) == 0.9
    assert momentum({"momentum": 0.9}, {"name": "muon"}) == momentum({"name": "muon", "momentum": 0.9}) == 0.9


@pytest.mark.slow
def test_all_ranks_get_the_bits_of_a_single_one_even_where_nodes_round_differently():
    with started([sys.executable, "-m", muon_layouts.__name__]) as ranks:
        finished(ranks, status=0)
