"""The transformer block, on packed tokens: crops of all sizes share each matrix product.

These are plain modules that call their children, so hooks fire and layers can be swapped. Sharding, compiling and
recomputing are applied from outside.
"""

from typing import Any, Literal, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.models.drop_path import Groups, Subset
from fastload.models.rotary import Rotation

QkvBias = Literal["qkv", "qv", "none"]  # It says which of the queries, the keys and the values have a bias.
Rotations = tuple[Rotation, ...] | None  # With rotary positions, there is one for each group of crops.


class QkvWithoutKeyBias(nn.Linear):
    """Its `bias` holds only the queries' and then the values', so no optimiser or merge can give the keys one."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 3 * width, bias=False)
        self.bias = nn.Parameter(torch.zeros(2 * width))

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, bias_of(self))


def bias_of(layer: nn.Linear) -> Tensor | None:
    """The bias of all the layer's outputs."""
    if not isinstance(layer, QkvWithoutKeyBias):
        return layer.bias
    of_queries, of_values = layer.bias.chunk(2)
    return torch.cat([of_queries, torch.zeros_like(of_queries), of_values])


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it computes F.linear(x, module.weight, bias_of(module)). Another subclass may compute anything."""
    return type(module) in (nn.Linear, QkvWithoutKeyBias)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, bias: QkvBias) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = QkvWithoutKeyBias(width) if bias == "qv" else nn.Linear(width, 3 * width, bias=bias == "qkv")
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, groups: Groups, rotations: Rotations = None) -> Tensor:
        """`x` is (rows, width). A token attends to the tokens of its own crop."""
        qkv, rows = self.qkv(x), [crops * tokens for crops, tokens in groups]
        parts = qkv.split(rows) if len(rows) > 1 else [qkv]  # Even a split into one part would copy its gradient.
        mixed = []
        for number, (part, (crops, tokens)) in enumerate(zip(parts, groups, strict=True)):
            q, k, v = part.view(crops, tokens, 3, self.heads, -1).unbind(2)
            if rotations is not None:
                q, k = rotations[number].apply(q), rotations[number].apply(k)
            q, k, v = (third.transpose(1, 2) for third in (q, k, v))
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
    def __init__(self, width: int, heads: int, hidden: int, ffn: str, qkv_bias: QkvBias, norm_eps: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=norm_eps)
        self.attn = Attention(width, heads, qkv_bias)
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, eps=norm_eps)
        self.mlp = SwiGLU(width, hidden) if ffn == "swiglu" else Mlp(width, hidden)
        self.ls2 = LayerScale(width)

    def forward(
        self,
        x: Tensor,
        groups: Groups,
        subsets: tuple[Subset, Subset] | None = None,
        wanted: Tensor | None = None,
        rotations: Rotations = None,
    ) -> Tensor:
        """Under drop path, `subsets` are the crops that attention and the feed-forward branch run on.

        With `wanted`, only those rows are returned, and the others skip the feed-forward branch.
        """
        if subsets is None:
            x = x + self.attend(x, groups, rotations)
            x = x if wanted is None else x.index_select(0, wanted)
            return x + self.feed(x)
        first, second = subsets
        x = x + first.spread(self.attend(first.take(x), first.groups, rotations))
        if wanted is None:
            return x + second.spread(self.feed(second.take(x)))
        x = x.index_select(0, wanted)
        return x + (self.feed(x) * second.scale_of(wanted)).to(x.dtype)

    def attend(self, x: Tensor, groups: Groups, rotations: Rotations = None) -> Tensor:
        return self.ls1(self.attn(self.norm1(x), groups, rotations))

    def feed(self, x: Tensor) -> Tensor:
        return self.ls2(self.mlp(self.norm2(x)))


def blocks_in(module: nn.Module | None) -> list[Any]:
    return [] if module is None else [part for part in module.modules() if isinstance(part, Block)]
