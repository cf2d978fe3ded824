"""The transformer block, on packed tokens: crops of all sizes share each matrix product.

These are plain modules that call their children, so hooks fire and layers can be swapped. Sharding, compiling and
recomputing are applied from outside.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.models.drop_path import Groups, Subset

NORM_EPS = 1e-6


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        """`x` is (rows, width). A token attends to the tokens of its own crop."""
        qkv, rows = self.qkv(x), [crops * tokens for crops, tokens in groups]
        parts = qkv.split(rows) if len(rows) > 1 else [qkv]  # Even a split into one part would copy its gradient.
        mixed = []
        for part, (crops, tokens) in zip(parts, groups, strict=True):
            q, k, v = (third.transpose(1, 2) for third in part.view(crops, tokens, 3, self.heads, -1).unbind(2))
            mixed.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(crops * tokens, -1))
        return self.proj(torch.cat(mixed) if len(mixed) > 1 else mixed[0])


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value


def swiglu_width(hidden: int) -> int:
    """Three matrices of two thirds the size hold as many weights as an Mlp. DINOv2 rounds up to a multiple of 8."""
    return (int(hidden * 2 / 3) + 7) // 8 * 8


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        hidden = swiglu_width(hidden)
        self.w12 = nn.Linear(width, 2 * hidden)
        self.act = Gate()
        self.w3 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.w3(self.act(self.w12(x)))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, ffn: str) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.attn = Attention(width, heads)
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, eps=NORM_EPS)
        self.mlp = SwiGLU(width, hidden) if ffn == "swiglu" else Mlp(width, hidden)
        self.ls2 = LayerScale(width)

    def forward(
        self, x: Tensor, groups: Groups, subsets: tuple[Subset, Subset] | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """Under drop path, `subsets` are the crops that attention and the feed-forward branch run on.

        With `wanted`, only those rows are returned, and the others skip the feed-forward branch.
        """
        if subsets is None:
            x = x + self.attend(x, groups)
            x = x if wanted is None else x.index_select(0, wanted)
            return x + self.feed(x)
        first, second = subsets
        x = x + first.spread(self.attend(first.take(x), first.groups))
        if wanted is None:
            return x + second.spread(self.feed(second.take(x)))
        x = x.index_select(0, wanted)
        return x + (self.feed(x) * second.scale_of(wanted)).to(x.dtype)

    def attend(self, x: Tensor, groups: Groups) -> Tensor:
        return self.ls1(self.attn(self.norm1(x), groups))

    def feed(self, x: Tensor) -> Tensor:
        return self.ls2(self.mlp(self.norm2(x)))


def blocks_in(module: nn.Module | None) -> list[Any]:
    return [] if module is None else [part for part in module.modules() if isinstance(part, Block)]
