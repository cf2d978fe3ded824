"""The transformer block, on packed tokens: crops of all sizes share each matrix product."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Groups = tuple[tuple[int, int], ...]  # (crops, tokens per crop) of each run of rows in a packed (rows, width) tensor


class Subset(NamedTuple):
    """The crops that one residual branch runs on, under drop path."""

    rows: Tensor
    scale: Tensor  # (rows, 1): all crops ÷ kept crops, of each row's group
    groups: Groups


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        mixed = []
        for qkv, (crops, tokens) in zip(self.qkv(x).split([n * t for n, t in groups]), groups, strict=True):
            q, k, v = (part.transpose(1, 2) for part in qkv.view(crops, tokens, 3, self.heads, -1).unbind(2))
            mixed.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(crops * tokens, -1))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    @property
    def last(self) -> nn.Linear:
        return self.fc2

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.fc1(x))


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        hidden = (int(hidden * 2 / 3) + 7) // 8 * 8
        self.w12 = nn.Linear(width, 2 * hidden)
        self.w3 = nn.Linear(hidden, width)

    @property
    def last(self) -> nn.Linear:
        return self.w3

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.w12(x).chunk(2, -1)
        return F.silu(gate) * value


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, hidden: Tensor, layer: nn.Linear) -> Tensor:
        """gamma × layer(hidden). Scaling the weights instead saves a pass over the tokens and a saved activation."""
        if hidden.dtype == torch.float16:  # gamma starts at 1e-5, and the product would underflow
            return F.linear(hidden, layer.weight, layer.bias) * self.gamma
        return F.linear(hidden, layer.weight * self.gamma[:, None], layer.bias * self.gamma)


class Block(nn.Module):
    """`attn` and `mlp` stop before their last linear layer, which the LayerScale applies."""

    def __init__(self, width: int, heads: int, hidden: int, ffn: str) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = Attention(width, heads)
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = SwiGlu(width, hidden) if ffn == "swiglu" else Mlp(width, hidden)
        self.ls2 = LayerScale(width)

    def forward(
        self, x: Tensor, groups: Groups, subsets: tuple[Subset, Subset] | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """With `wanted`, only those rows are returned, and the others skip the feed-forward branch."""
        if subsets is None:
            x = x + self._attend(x, groups)
            x = x if wanted is None else x.index_select(0, wanted)
            return x + self._feed(x)
        first, second = subsets
        x = x.index_add(0, first.rows, self._attend(x.index_select(0, first.rows), first.groups) * first.scale)
        if wanted is None:
            return x.index_add(0, second.rows, self._feed(x.index_select(0, second.rows)) * second.scale)
        scale = x.new_zeros(len(x), 1).index_copy(0, second.rows, second.scale).index_select(0, wanted)
        x = x.index_select(0, wanted)
        return x + self._feed(x) * scale

    def _attend(self, x: Tensor, groups: Groups) -> Tensor:
        branch: Tensor = self.ls1(self.attn(self.norm1(x), groups), self.attn.proj)
        return branch

    def _feed(self, x: Tensor) -> Tensor:
        branch: Tensor = self.ls2(self.mlp(self.norm2(x)), self.mlp.last)
        return branch
