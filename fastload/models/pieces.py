"""Speeding up eager blocks on a CPU, from outside. Their branches run a few crops at a time.

Tensors of a few MB stay in the cache and in the allocator, while each large one costs a page fault for every page.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastload.hardware import products
from fastload.models.drop_path import Groups
from fastload.models.vit import ViT

_ELEMENTS, _FEWEST_ROWS = 1 << 19, 1024


def apply(backbone: ViT) -> None:
    most_rows = max(_ELEMENTS // backbone.settings.width, _FEWEST_ROWS)
    block: Any
    for block in backbone.blocks:
        block.attend = partial(_attend, block.attend, most_rows)
        block.feed = partial(_feed, block.feed, most_rows)


def apply_for_inference(backbone: ViT) -> None:
    """Also takes the fastest matrix products. A backbone that learns gets those from `recomputing.slim_blocks`."""
    apply(backbone)
    for module in backbone.blocks.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_linear, module)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return products.linear(x, layer.weight, layer.bias)


def _attend(attend: Callable[[Tensor, Groups], Tensor], most_rows: int, x: Tensor, groups: Groups) -> Tensor:
    if len(x) <= most_rows:
        return attend(x, groups)
    pieces = []  # Each piece is some whole crops of one group, given as (crops, tokens).
    for crops, tokens in groups:
        count = min(math.ceil(crops * tokens / most_rows), crops)
        pieces += [((crops + number) // count, tokens) for number in range(count)]
    parts = x.split([crops * tokens for crops, tokens in pieces])
    return torch.cat([attend(part, (piece,)) for part, piece in zip(parts, pieces, strict=True)])


def _feed(feed: Callable[[Tensor], Tensor], most_rows: int, x: Tensor) -> Tensor:
    if len(x) <= most_rows:
        return feed(x)
    return torch.cat([feed(part) for part in x.chunk(math.ceil(len(x) / most_rows))])
