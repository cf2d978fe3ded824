"""The projection head. It stops short of the logits, which the losses compute a few rows at a time."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from fastload.hardware import products
from fastload.settings import Settings


class HeadSettings(Settings):
    layers: PositiveInt = 3
    hidden: PositiveInt = 2048
    bottleneck: PositiveInt = 256
    prototypes: PositiveInt = 65_536


class Projection(NamedTuple):
    """logits = features @ prototypes.T"""

    features: Tensor  # The shape is (rows, bottleneck), and each row has unit length.
    prototypes: Tensor  # (prototypes, bottleneck)


class _WeightNorm(torch.autograd.Function):
    """Rows of `v` scaled to the lengths `g`. Autograd's own backward pass would make four temporaries of v's size."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, v: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(v, dim=1, keepdim=True, dtype=torch.float32)
        ctx.save_for_backward(g, v, lengths)
        return v * (g / lengths).to(v.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        g, v, lengths = ctx.saved_tensors
        g_grad = (grad * v).sum(1, keepdim=True, dtype=torch.float32) / lengths
        v_grad = torch.addcmul(grad, v, g_grad / lengths, value=-1).mul_(g / lengths)
        return g_grad.to(g.dtype), v_grad.to(v.dtype)


class Prototypes(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight_g = nn.Parameter(torch.empty(count, 1))
        self.weight_v = nn.Parameter(torch.empty(count, width))

    def forward(self) -> Tensor:
        return _WeightNorm.apply(self.weight_g, self.weight_v)


class Head(nn.Module):
    def __init__(self, width: int, settings: HeadSettings) -> None:
        super().__init__()
        widths = [width, *[settings.hidden] * (settings.layers - 1), settings.bottleneck]
        layers = [layer for pair in pairwise(widths) for layer in (products.Linear(*pair), nn.GELU())]
        self.mlp = nn.Sequential(*layers[:-1])
        self.last_layer = Prototypes(settings.prototypes, settings.bottleneck)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The fields of a Projection."""
        return F.normalize(self.mlp(x).float(), eps=1e-6 if x.dtype == torch.float16 else 1e-12), self.last_layer()
