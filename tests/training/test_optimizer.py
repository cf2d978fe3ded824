"""Each optimiser against its twin in torch or timm, and what follows from the state that it declares."""

import runpy
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pytest
import timm.optim
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import fastload
from fastload import FastloadError, RankAwareSampler
from fastload.training.checkpoint.checkpointer import save_snapshot
from fastload.training.checkpoint.snapshot import Snapshot
from fastload.training.checkpoint.snapshot_writer import SnapshotWriter
from fastload.training.config.settings import Execution
from fastload.training.optim.registry import OPTIMIZERS
from fastload.training.planning import memory
from fastload.training.planning.costs import Costs
from tests import commands
from tests.commands import final_state
from tests.methods.own import Network, Own, Points, loss_of
from tests.training.learners import ALONE, CPU, EAGER, dinov2, from_set, random_batch, started_learner

TWINS = {
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "lion": partial(timm.optim.Lion, betas=(0.9, 0.999)),
}
VALUES = {"lr": 0.1, "backbone_lr": 0.05, "last_layer_lr": 0.02, "weight_decay": 0.5}
# These are the rates of the official DINOv2 for two blocks, with a decay of 0.7 a layer and 0.2 for the patches.
RATES = {
    "backbone.patch_embed.": 0.05 * 0.343 * 0.2,
    "backbone.cls_token": 0.05 * 0.343,
    "backbone.mask_token": 0.05 * 0.343,
    "backbone.pos_embed": 0.05 * 0.343,
    "backbone.blocks.0.": 0.05 * 0.49,
    "backbone.blocks.1.": 0.05 * 0.7,
    "backbone.norm.": 0.05,
    "dino_head.mlp.": 0.1,
    "dino_head.last_layer.": 0.02,
}
WITHOUT_DECAY = (".bias", ".gamma", ".norm.weight", ".norm1.weight", ".norm2.weight")


@pytest.fixture(autouse=True)
def lion():
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/lion.py"))
    yield
    del OPTIMIZERS["lion"]


def group_for(name, parameter):
    [rate] = (rate for prefix, rate in RATES.items() if name.startswith(prefix))
    return {"params": [parameter], "lr": rate, "weight_decay": 0 if name.endswith(WITHOUT_DECAY) else 0.5}


@pytest.mark.parametrize("name", TWINS)
def test_a_step_skips_an_overflow_and_otherwise_is_its_twins(name):
    settings = from_set(f"optim.name={name}", "optim.layerwise_decay=0.7", "optim.patch_embed_lr_multiplier=0.2")
    train_step = started_learner(settings, Execution("fp16"))
    layout, optimizer = train_step.trained.moving.layout, train_step.optimizer
    ours = layout.views(train_step.trained.moving.master)
    theirs = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in ours.items()}
    twin = TWINS[name]([group_for(*named) for named in theirs.items()])
    torch.manual_seed(0)
    # These are clipped; not finite; not clipped; finite, but not their squares; and clipped again.
    for size in (1.0, torch.inf, 1e-3, 1e25, 0.1):
        flat = torch.zeros(layout.size)
        for key, part in layout.views(flat).items():
            theirs[key].grad = part.normal_().mul_(size).clone()
        scaled = flat * optimizer.loss_scale
        *_, skipped = optimizer.step(scaled, optimizer.squared_norms(scaled), VALUES)
        assert skipped == (size > 1)
        if not skipped:
            for part in ("backbone", "dino_head"):
                torch.nn.utils.clip_grad_norm_([p for key, p in theirs.items() if key.startswith(part)], 3.0)
            twin.step()
        torch.testing.assert_close(ours, {key: parameter.detach() for key, parameter in theirs.items()})
    assert optimizer.loss_scale == 16_384


def plain_loop(twin):
    """The run of `Own` in plain PyTorch."""
    torch.manual_seed(5)
    model, data = Network(), Points()
    optimizer = twin(model.parameters(), lr=0.01, weight_decay=0)
    loader = DataLoader(data, 12, sampler=RankAwareSampler(data, batch_size=12))
    for batch in islice(chain(loader, loader), 7):
        optimizer.zero_grad()
        loss_of(model, *batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "state"), [("sgd", "sgd_velocity"), ("lion", "lion_mean")])
def test_a_resumed_run_keeps_its_optimizer_and_is_the_plain_loop(tmp_path, name, state):
    fastload.train(method=Own(), optimizer=name, stop_after=3, out=tmp_path)
    with pytest.raises(FastloadError, match=f"optim.name: was {name}, is now adamw"):
        fastload.train(method=Own(), optimizer="adamw", out=tmp_path)
    fastload.train(method=Own(), out=tmp_path)
    torch.testing.assert_close(fastload.load_model(tmp_path, method=Own()).state_dict(), plain_loop(TWINS[name]))
    assert {key.partition(".")[0] for key in final_state(tmp_path)} == {"student", "optimizer", state}


class NormalisedSgd(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= parameter.grad.norm() + 1e-3
        super().step()


def test_a_rule_can_gather_whole_matrices_from_the_shards(tmp_path):
    method = f"{Path(__file__).with_name('whole_matrices.py')}:Own"
    commands.fastload(
        "train", "--method", method, "--optimizer", "normalised", "--procs-per-node", 2, "--out", tmp_path
    )
    found, expected = final_state(tmp_path), plain_loop(NormalisedSgd)
    for name in ("first.weight", "first.bias", "blocks.2.0.weight"):
        torch.testing.assert_close(found[f"student.{name}"], expected[name])


def test_under_local_sgd_a_node_saves_its_own_state_from_its_snapshot(tmp_path):
    settings = from_set("optim.name=sgd", "sync_every=2")
    train_step = started_learner(settings)
    train_step.step(iter([random_batch(train_step, range(2))]), 1, 0)
    metadata = {"settings": settings.model_dump(mode="json")}
    with Snapshot.held(1) as snapshot, ExitStack() as cleanup:
        SnapshotWriter(snapshot, train_step, metadata, cleanup).copy(1)
        assert save_snapshot(tmp_path, snapshot, others_go_on=False) == 1
    [own] = map(load_file, tmp_path.rglob("*.node0"))
    assert {key.partition(".")[0] for key in own} == {"optimizer", "sgd_velocity"}
    assert own["sgd_velocity.backbone.norm.bias"].any()


def test_the_estimate_of_memory_counts_the_declared_state():
    def needed(name):
        settings = from_set(f"optim.name={name}")
        return memory.needs(Costs(dinov2(settings), None, CPU), settings.crops, ALONE, EAGER).fixed

    weights = sum(parameter.numel() for parameter in dinov2(from_set()).build().parameters() if parameter.requires_grad)
    assert needed("adamw") - needed("sgd") == 4 * weights
    assert needed("muon") - needed("adamw") > 4 * weights  # It copies the matrices to work on them.


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["optim.name=adam"], "'optim.name': there is no optimiser 'adam'. Did you mean 'adamw'"),
        (["optim.momentum=0.8"], "adamw does not use optim.momentum"),
        (["optim.name=sgd", "optim.betas=[0.8, 0.9]"], "sgd does not use optim.betas"),
    ],
)
def test_settings_that_no_optimizer_would_use_are_refused(assignments, message):
    with pytest.raises(FastloadError, match=message):
        from_set(*assignments)
