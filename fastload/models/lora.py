"""Light adaptation of a ViT, applied from outside.

It follows ExPLoRA (Khanna et al., 2024, arXiv 2406.10973): the last block and all norms learn in full, and the other
blocks learn only low-rank terms on their queries and values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.models.architecture import Tensors
from fastload.models.initial import generator_for, uniform_for_inputs
from fastload.models.vit import ViT


class LowRankQKV(nn.Module):
    """A frozen projection W, with up @ down added to its queries and values (Hu et al., 2021, arXiv 2106.09685, eq. 3).

    The terms stay apart from W while they learn, since 16 bits would round a small change of W away.
    """

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        width = base.in_features
        self.base = base
        self.lora_down = nn.Parameter(base.weight.new_empty(2 * rank, width))  # The queries' rows come first.
        self.lora_query_up = nn.Parameter(base.weight.new_empty(width, rank))
        self.lora_value_up = nn.Parameter(base.weight.new_empty(width, rank))

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.base(x).chunk(3, -1)
        for_queries, for_values = F.linear(x, self.lora_down).chunk(2, -1)
        queries = queries + F.linear(for_queries, self.lora_query_up)
        values = values + F.linear(for_values, self.lora_value_up)
        return torch.cat([queries, keys, values], -1)


def apply(backbone: ViT, rank: int) -> None:
    backbone.requires_grad_(False)
    backbone.blocks[-1].requires_grad_(True)
    for module in backbone.modules():
        if isinstance(module, nn.LayerNorm):
            module.requires_grad_(True)
    block: Any
    for block in backbone.blocks[:-1]:
        block.attn.qkv = LowRankQKV(block.attn.qkv, rank)


def is_low_rank(name: str) -> bool:
    return ".lora_" in name


def plain_name(name: str) -> str:
    """The name that a parameter had before `apply`."""
    return name.replace(".qkv.base.", ".qkv.")


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """The terms start at zero, so the adapted model starts as the given one."""
    if name.endswith("_up"):
        return torch.zeros(shape)
    return uniform_for_inputs(shape, shape[1], generator_for(name, seed))


def merged(tensors: Tensors) -> Tensors:
    """The weights of a plain ViT that computes the same. Weights without low-rank terms pass unchanged."""
    result = {plain_name(name): tensor for name, tensor in tensors.items() if not is_low_rank(name)}
    for layer in [name.removesuffix("lora_down") for name in tensors if name.endswith("lora_down")]:
        query_down, value_down = tensors[f"{layer}lora_down"].chunk(2)
        queries, keys, values = result[f"{layer}weight"].chunk(3)
        queries = queries + tensors[f"{layer}lora_query_up"] @ query_down
        values = values + tensors[f"{layer}lora_value_up"] @ value_down
        result[f"{layer}weight"] = torch.cat([queries, keys, values])
    return result
