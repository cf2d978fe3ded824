"""A method that writes down how much each sample counted in each step, as part of the state that it saves."""

import os
import time
from typing import ClassVar

import torch
from torch import nn

import fastload
from tests.commands import final_state

SAMPLES, BATCH, STEPS = 48, 24, 20_000
ARGUMENTS = ["train", "--method", "tests.cluster.ledger:Ledger"]


class Ledger(fastload.Method):
    defaults: ClassVar = {
        "steps": STEPS,
        "batch_size": BATCH,
        "log_every": 1,
        "compute.wire": "fp32",
        "optim": {"peak_lr": 1e-3, "warmup": 0},
    }

    def dataset(self, path):
        points = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
        return [(point, number) for number, point in enumerate(points)]

    def build(self):
        return nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 8))

    def setup(self):
        self.ledger = torch.zeros(STEPS, SAMPLES)

    def state(self):
        return {"ledger": self.ledger}

    def loss(self, batch):
        points, _ = batch
        time.sleep(len(points) * float(os.environ.get("SECONDS_PER_SAMPLE", 0.005)))
        return (self.model(points) - points.sin()).square().mean()

    def weighted_loss(self, batch, micro_step):
        loss, measures = super().weighted_loss(batch, micro_step)
        self.step, counts = micro_step.step, torch.bincount(batch[1], minlength=SAMPLES)
        return loss, torch.cat([measures, counts * (micro_step.share * BATCH / len(batch[1]))])

    def after_step(self, statistics):
        self.ledger[self.step] += statistics[-SAMPLES:]


def assert_each_sample_counted_once(run, steps):
    """In those steps in which a sampler for one rank gives it, and in no other."""
    sampler = fastload.RankAwareSampler(range(SAMPLES), batch_size=BATCH, seed=0)
    expected = torch.zeros(STEPS, SAMPLES)
    for step in range(steps):
        epoch, place = divmod(step, SAMPLES // BATCH)
        sampler.set_epoch(epoch)
        expected[step, list(sampler)[place * BATCH :][:BATCH]] = 1
    assert steps > 0
    assert (final_state(run)["ledger"] - expected).abs().max() < 1e-3
