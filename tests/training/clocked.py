"""A method on a machine whose clock moves only when the method says so."""

import os
import time
from typing import ClassVar

import torch

import fastload
from fastload.training.budget import timer


class Clock:
    now = 0.0


def read_clock():
    return Clock.now


class Clocked(fastload.Method):
    """A step takes a second, and an evaluation about one and a half."""

    defaults: ClassVar = {"batch_size": 4, "log_every": 1, "crops.size": 8, "eval.queries": 4}

    def step_s(self, step, size):
        return 1.0

    def build(self):
        model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 4))
        model.register_forward_hook(_pass_of_an_evaluation)
        return model

    def prepare(self, batch, micro_step):
        size = batch.images.shape[-1]
        Clock.now += self.step_s(micro_step.step, size)
        return batch.images, {"share": micro_step.step / self.total_steps, "size": size}

    def loss(self, batch):
        images, measures = batch
        return self.model(images).square().mean(), {name: float(value) for name, value in measures.items()}

    def backbone(self):
        return self.model


def _pass_of_an_evaluation(*_):
    Clock.now += 0 if torch.is_grad_enabled() else 0.25


class OnNodes(Clocked):
    """Its ranks are other processes. The second node is the slower one, and halves its speed at step 25."""

    def build(self):
        if timer.monotonic is not read_clock:
            Clock.now, timer.monotonic = time.monotonic(), read_clock
        return super().build()

    def step_s(self, step, size):
        return 50.0 if os.environ["RANK"] == "0" else 100.0 if step < 25 else 200.0
