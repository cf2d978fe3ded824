"""A script that compares Muon's steps on several layouts of ranks with those of a single rank."""

import os
from contextlib import closing

import torch
from torch import nn

import fastload
from fastload import Method
from fastload.cluster.supervision.hangs import HangWatch
from fastload.training.advanced_method import RunContext, bind
from fastload.training.config.settings import OwnMethodSettings
from fastload.training.optim import newton_schulz
from fastload.training.optim.newton_schulz import orthogonalise
from fastload.training.parallel.topology import Topology
from fastload.training.train_step import TrainStep
from tests.training.learners import ALONE, EAGER


class Convolutions(Method):
    """Two of its hidden matrices have one shape, and one has fewer rows than a test has shards."""

    def build(self):
        sizes = [(1, 7, 3), (7, 7, 3), (7, 7, 3), (7, 20, 1), (20, 3, 3), (3, 5, 1)]
        return nn.Sequential(*(nn.Conv2d(*size) for size in sizes))


def started_step(method, topology=ALONE, **settings):
    settings = OwnMethodSettings(optim={"name": "muon"}, **settings)
    train_step = TrainStep(bind(method, RunContext(settings)), topology, EAGER)
    train_step.initialise()
    return train_step


def after_two_steps(topology, **settings):
    """The whole weights, and the rule's line in the overview. The gradients are the same for any topology."""
    train_step = started_step(Convolutions(), topology, **settings)
    params, optimizer = train_step.trained.moving, train_step.optimizer
    for step in range(2):
        gradient = torch.zeros_like(params.master)
        for name, rows in params.layout.views(gradient).items():
            torch.manual_seed(100 * step + int(name[0]))
            rows.copy_(torch.randn(params.whole_shapes[name])[params.own_rows(name) or ...])
        optimizer.step(gradient, torch.ones(1), {"lr": 0.1, "weight_decay": 0.5})
    own = params.layout.views(params.master)
    return torch.cat([params.whole(name, own[name]).flatten() for name in sorted(own)]), optimizer.rule.describe()


def compare_layouts():
    """It runs on six ranks, which pose as nodes of two and of four."""
    on_second_node = torch.distributed.get_rank() >= 2
    os.environ["LOCAL_WORLD_SIZE"] = "4" if on_second_node else "2"
    with closing(HangWatch()) as watch:
        hybrid, full = (Topology.join(sharding, watch) for sharding in ("hybrid", "full"))
    assert (hybrid.node_sizes, hybrid.shards, full.shards) == ((2, 4), 2, 6)
    expected, _ = after_two_steps(ALONE)
    for topology in (hybrid, full):
        weights, line = after_two_steps(topology)
        assert torch.equal(weights, expected) and "round differently" not in line

    if on_second_node:  # This stands for another kind of processor.
        newton_schulz.orthogonalise = lambda matrices: (orthogonalise(matrices), matrices.mul_(1 + 1e-6))
    for wire, tolerance in (("fp32", 0), ("bf16", 1e-3)):
        weights, line = after_two_steps(hybrid, compute={"wire": wire})
        assert "round differently" in line and len(set(map(tuple, hybrid.gather(weights.tolist())))) == 1
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
    # Between merges a node steps by itself, so nothing may cross the link.
    weights, line = after_two_steps(hybrid, sync_every=2)
    assert "round differently" not in line and torch.equal(weights, expected) != on_second_node


if __name__ == "__main__":
    fastload.launch(compare_layouts, procs_per_node=6)
