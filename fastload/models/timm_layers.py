"""Layers of timm, made to run as fast as ours. Their parameters keep timm's names, and they compute what timm's do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.models.blocks import Block, LayerScale, Rotations
from fastload.models.drop_path import Groups


class PackedAttention(nn.Module):
    """timm's attention, on (rows, width). A token attends to the tokens of its own crop."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.heads = original.num_heads
        self.qkv, self.q_norm, self.k_norm = original.qkv, original.q_norm, original.k_norm
        self.norm, self.proj = original.norm, original.proj

    def forward(self, x: Tensor, groups: Groups, rotations: Rotations = None) -> Tensor:
        assert rotations is None
        qkv, rows = self.qkv(x), [crops * tokens for crops, tokens in groups]
        parts = qkv.split(rows) if len(rows) > 1 else [qkv]
        mixed = []
        for part, (crops, tokens) in zip(parts, groups, strict=True):
            q, k, v = (third.transpose(1, 2) for third in part.view(crops, tokens, 3, self.heads, -1).unbind(2))
            attended = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v)
            mixed.append(attended.transpose(1, 2).reshape(crops * tokens, -1))
        return self.proj(self.norm(torch.cat(mixed) if len(mixed) > 1 else mixed[0]))


class PackedBlock(Block):
    """Our block around the layers of timm's, so that whatever speeds up ours applies to it too."""

    def __init__(self, original: Any) -> None:
        nn.Module.__init__(self)
        self.norm1 = _as_ours(original.norm1)
        self.attn: Any = PackedAttention(original.attn)
        self.ls1 = _as_ours(original.ls1)
        self.norm2 = _as_ours(original.norm2)
        self.mlp = original.mlp
        self.ls2 = _as_ours(original.ls2)


class PackedBlocks(nn.Sequential):
    """It takes the place of a timm ViT's `blocks`, whose own forward pass then still works."""

    def forward(self, input: Tensor) -> Tensor:
        crops, tokens, _ = input.shape
        x = input.flatten(0, 1)
        for block in self:
            x = block(x, ((crops, tokens),))
        return x.view_as(input)


def _as_ours(layer: Any) -> Any:
    """models/recomputing.py knows norms and layer scales by their exact types."""
    ours: nn.Module
    if type(layer).__name__ == "LayerNorm":
        ours = nn.LayerNorm(layer.normalized_shape, layer.eps)
    elif type(layer).__name__ == "LayerScale":
        ours = LayerScale(len(layer.gamma))
    else:
        return layer
    ours.load_state_dict(layer.state_dict(), assign=True)
    return ours


def normalise_by_batch(layer: Any, x: Tensor) -> Tensor:
    """A BatchNorm2d's forward pass in training. Its weights may be in 16 bits, while its statistics are in fp32."""
    mean, variance = (layer.running_mean, layer.running_var) if layer.track_running_stats else (None, None)
    x = F.batch_norm(x, mean, variance, layer.weight.float(), layer.bias.float(), True, layer.momentum, layer.eps)
    return layer.act(x) if hasattr(layer, "act") else x  # timm's BatchNormAct2d holds the activation that follows it.
