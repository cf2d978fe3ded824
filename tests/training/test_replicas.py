import sys

import pytest

from tests.commands import finished, started

# Rank 1 rounds the norm otherwise, as a kernel with another block size does. Every step is clipped.
SCRIPT = """
from contextlib import closing

import torch

import fastload
from fastload.cluster.supervision.hangs import HangWatch
from fastload.training.train_step import TrainStep
from fastload.training.parallel.topology import Topology
from tests.training.learners import EAGER, dinov2, from_set, random_batch

def take_steps():
    with closing(HangWatch()) as watch:
        topology = Topology.join("none", watch)
    train_step = TrainStep(dinov2(from_set("optim.clip_grad=0.001", "optim.warmup=0")), topology, EAGER)
    train_step.initialise()
    exact = train_step.optimizer.squared_norms
    train_step.optimizer.squared_norms = lambda gradient: exact(gradient) * (1 + 1e-6 * topology.rank)
    for step in range(3):
        sums = train_step.accumulate_gradients(iter([random_batch(train_step, range(4), step)]), 1)
        torch.testing.assert_close(sums.squared_norms, exact(sums.gradient), rtol=1e-5, atol=0)
        train_step.update(*sums, step)
    vectors = train_step.trained.moving.master, *train_step.optimizer.state.values()
    first, second = topology.gather(torch.cat(vectors).tolist())
    assert first == second

if __name__ == "__main__":
    fastload.launch(take_steps, procs_per_node=2)
"""


@pytest.mark.slow
def test_replicas_whose_norms_round_differently_keep_the_same_bits(tmp_path, pytestconfig):
    (tmp_path / "replicas.py").write_text(SCRIPT)
    with started([sys.executable, tmp_path / "replicas.py"], env={"PYTHONPATH": str(pytestconfig.rootpath)}) as ranks:
        finished(ranks, status=0)
