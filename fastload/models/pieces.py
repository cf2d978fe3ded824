"""Speeding up eager blocks on a CPU, from outside. Their branches run a few crops at a time.

Tensors of a few MB stay in the cache, and leave smaller holes in the heap.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fastload.hardware import products
from fastload.models.blocks import Rotations, bias_of, blocks_in, is_plain_linear
from fastload.models.drop_path import Groups

_ELEMENTS, _FEWEST_ROWS = 1 << 19, 1024


def apply(model: nn.Module | None) -> None:
    """Changes those blocks of the model that are our ViT's."""
    for block in blocks_in(model):
        most_rows = max(_ELEMENTS // block.norm1.normalized_shape[0], _FEWEST_ROWS)
        block.attend = partial(_attend, block.attend, most_rows)
        block.feed = partial(_feed, block.feed, most_rows)


def apply_for_inference(model: nn.Module | None) -> None:
    """Also takes the fastest matrix products. A model that learns gets those from `recomputing.slim_blocks`."""
    apply(model)
    for module in nn.ModuleList(blocks_in(model)).modules():
        if is_plain_linear(module):
            module.forward = partial(_linear, module)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return products.linear(x, layer.weight, bias_of(layer))


def _attend(
    attend: Callable[[Tensor, Groups, Rotations], Tensor],
    most_rows: int,
    x: Tensor,
    groups: Groups,
    rotations: Rotations,
) -> Tensor:
    if len(x) <= most_rows:
        return attend(x, groups, rotations)
    pieces = []  # Each piece is some whole crops of one group, given as (crops, tokens, that group's rotation).
    for group, (crops, tokens) in enumerate(groups):
        count = min(math.ceil(crops * tokens / most_rows), crops)
        rotation = None if rotations is None else (rotations[group],)
        pieces += [((crops + number) // count, tokens, rotation) for number in range(count)]
    parts = zip(x.split([crops * tokens for crops, tokens, _ in pieces]), pieces, strict=True)
    return torch.cat([attend(part, ((crops, tokens),), rotation) for part, (crops, tokens, rotation) in parts])


def _feed(feed: Callable[[Tensor], Tensor], most_rows: int, x: Tensor) -> Tensor:
    if len(x) <= most_rows:
        return feed(x)
    return torch.cat([feed(part) for part in x.chunk(math.ceil(len(x) / most_rows))])
