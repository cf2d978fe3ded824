"""The transformer block, on packed tokens: crops of all sizes share each matrix product."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# On a CPU, tensors of a few MB stay in cache and in the allocator; large ones cost a page fault for every page.
_CPU_ELEMENTS = 1 << 19
_NORM_EPS = 1e-6

Groups = tuple[tuple[int, int], ...]  # (crops, tokens per crop) of each run of rows in a packed (rows, width) tensor


class Subset(NamedTuple):
    """The crops that one residual branch runs on, under drop path."""

    rows: Tensor
    scale: Tensor  # (rows, 1): all crops ÷ kept crops, of each row's group
    groups: Groups


def _most_rows(x: Tensor) -> int:
    """How many rows go through a branch at a time."""
    return max(_CPU_ELEMENTS // x.shape[1], 1024) if x.is_cpu and not torch.compiler.is_compiling() else len(x)


def _pieces(groups: Groups, most_rows: int) -> list[Groups]:
    """Consecutive runs of whole crops."""
    if sum(crops * tokens for crops, tokens in groups) <= most_rows:
        return [groups]
    pieces: list[Groups] = []
    for crops, tokens in groups:
        count = min(-(-crops * tokens // most_rows), crops)
        pieces += [(((crops + number) // count, tokens),) for number in range(count)]
    return pieces


class _LinearAfter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, cheap: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.cheap = cheap
        ctx.save_for_backward(weight, *inputs)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        weight_grad = grad.T @ ctx.cheap(*inputs)
        return grad @ weight if ctx.needs_input_grad[0] else None, weight_grad, grad.sum(0), None, *[None] * len(inputs)


def linear_after(cheap: Callable[..., Tensor], inputs: list[Tensor], weight: Tensor, bias: Tensor) -> Tensor:
    """linear(cheap(*inputs)) without keeping cheap's result, as a fused kernel would do it.

    A norm, an activation or a concatenation has its inputs saved anyway. Redoing it for the weight's gradient costs
    one pass over memory and no matrix product, and leaves a block with 10 saved widths per token instead of 17.
    """
    x = cheap(*inputs)
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():  # the compiler makes this choice itself
        return F.linear(x, weight, bias)
    return _LinearAfter.apply(x, weight, bias, cheap, *(tensor.detach() for tensor in inputs))


def _normed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps=_NORM_EPS)


def _joined(*groups: Tensor) -> Tensor:
    return torch.cat(groups) if len(groups) > 1 else groups[0]


def _split(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return x.split(sizes) if len(sizes) > 1 else [x]  # even a split into one part copies its gradient


def _gated(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, -1)
    return F.silu(gate) * value


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def after(self, layer: Any) -> Callable[[Callable[..., Tensor], list[Tensor]], Tensor]:
        """gamma × layer(cheap(*inputs)). Scaling the weights saves a pass over the tokens and a saved activation."""
        if self.gamma.dtype == torch.float16:  # gamma starts at 1e-5, and the product would underflow
            return lambda cheap, inputs: linear_after(cheap, inputs, layer.weight, layer.bias) * self.gamma
        weight, bias = layer.weight * self.gamma[:, None], layer.bias * self.gamma
        return lambda cheap, inputs: linear_after(cheap, inputs, weight, bias)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, ffn: str) -> None:
        super().__init__()
        self.heads, self.activation = heads, _gated if ffn == "swiglu" else F.gelu
        self.norm1 = nn.LayerNorm(width, eps=_NORM_EPS)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.ls1 = LayerScale(width)
        self.norm2 = nn.LayerNorm(width, eps=_NORM_EPS)
        if ffn == "swiglu":
            hidden = (int(hidden * 2 / 3) + 7) // 8 * 8
            self.mlp = nn.ModuleDict({"w12": nn.Linear(width, 2 * hidden), "w3": nn.Linear(hidden, width)})
        else:
            self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})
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
        x = _AddRows.apply(x, self._attend(x.index_select(0, first.rows), first.groups), first.rows, first.scale)
        if wanted is None:
            return _AddRows.apply(x, self._feed(x.index_select(0, second.rows)), second.rows, second.scale)
        scale = x.new_zeros(len(x), 1).index_copy(0, second.rows, second.scale).index_select(0, wanted)
        x = x.index_select(0, wanted)
        return x + self._feed(x) * scale

    def _attend(self, x: Tensor, groups: Groups) -> Tensor:
        first: Any = self.attn["qkv"]
        second, pieces = self.ls1.after(self.attn["proj"]), _pieces(groups, _most_rows(x))
        outputs = []
        for part, piece in zip(_split(x, [sum(n * t for n, t in piece) for piece in pieces]), pieces, strict=True):
            packed = linear_after(_normed, [part, self.norm1.weight, self.norm1.bias], first.weight, first.bias)
            mixed = []
            for qkv, (crops, tokens) in zip(_split(packed, [n * t for n, t in piece]), piece, strict=True):
                q, k, v = (part.transpose(1, 2) for part in qkv.view(crops, tokens, 3, self.heads, -1).unbind(2))
                mixed.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(crops * tokens, -1))
            outputs.append(second(_joined, mixed))
        return _joined(*outputs)

    def _feed(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self.mlp.values())
        norm, second = [self.norm2.weight, self.norm2.bias], self.ls2.after(layers[1])
        parts = _split(x, [rows for ((rows, _),) in _pieces(((len(x), 1),), _most_rows(x))])
        # All that is saved first: a temporary freed between two saved tensors leaves a hole in the heap.
        hidden = [linear_after(_normed, [part, *norm], layers[0].weight, layers[0].bias) for part in parts]
        return _joined(*(second(self.activation, [part]) for part in hidden))


class _AddRows(torch.autograd.Function):
    """x.index_add(0, rows, branch × scale). torch's own keeps `branch` for the backward pass, for its shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(rows, scale)
        return x.index_add(0, rows, branch * scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, scale = ctx.saved_tensors
        return grad, grad.index_select(0, rows).mul_(scale), None, None
