"""A user's method, with the habits that make sharding hard."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

import fastload


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], int(self.x[index].argmax())


class Network(nn.Module):
    """It has tied weights, a frozen layer, an unused one, a scalar, and buffers of other types."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.last.weight = self.first.weight
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout)) for _ in range(3)))
        self.blocks[1].requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("is_used", torch.arange(8) != 3)
        self.register_buffer("offset", torch.linspace(0, 1, 8, dtype=torch.float64))
        self.register_buffer("constant", torch.tensor(0.5), persistent=False)

    def forward(self, x):
        return self.scale * self.last(self.blocks(self.first(x * self.is_used + self.offset.float()))) + self.constant


class Own(fastload.Method):
    class Settings(fastload.Method.Settings):
        dropout: float = 0.0

    defaults: ClassVar = {
        "steps": 7,
        "batch_size": 12,
        "log_every": 1,
        "compute.wire": "fp32",
        "optim": {"peak_lr": 0.01, "final_lr": 0.01, "warmup": 0, "weight_decay": [0, 0], "clip_grad": 0.5},
    }

    def dataset(self, path):
        return Points()

    def build(self):
        torch.manual_seed(5)
        return Network(self.settings.dropout)

    def loss(self, batch):
        return loss_of(self.model, *batch)


class Clamped(Own):
    def after_step(self, statistics):
        for layer in (self.model.first, self.model.blocks[1][0]):
            layer.weight.clamp_(-0.125, 0.125)


def loss_of(model, x, labels):
    """The model runs twice, as it does for two views."""
    logits = model(x)
    return F.cross_entropy(logits, labels) + F.mse_loss(model(-x), -logits), {
        "<b>right</b>": logits.argmax(1) == labels
    }
