"""One way to get features from any backbone: our ViT, a timm model, or a module that maps images to vectors."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastload.models.timm_models import is_timm_model
from fastload.models.vit import ViT


def vectors(backbone: nn.Module, images: Tensor) -> Tensor:
    """(images, width). Of a classifier, these are the features that its last layer sees."""
    model: Any = backbone
    if isinstance(backbone, ViT):
        return backbone([images])
    if is_timm_model(backbone):
        return model.forward_head(model.forward_features(images), pre_logits=True)
    return backbone(images)


def vectors_and_map(backbone: nn.Module, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """Also the features at each place, as (images, rows, columns, width), if the model has them."""
    model: Any = backbone
    if isinstance(backbone, ViT):
        [tokens] = backbone.last_layers(images)
        return tokens[:, 0], _as_grid(tokens[:, 1 + backbone.settings.registers :], images)
    if not is_timm_model(backbone):
        return backbone(images), None
    features = model.forward_features(images)
    pooled = model.forward_head(features, pre_logits=True)
    if not isinstance(features, Tensor):
        return pooled, None
    if features.ndim == 3:
        return pooled, _as_grid(features[:, getattr(model, "num_prefix_tokens", 0) :], images)
    has_channels_last = features.shape[1] != model.num_features or getattr(model, "output_fmt", "") == "NHWC"
    return pooled, features if has_channels_last else features.permute(0, 2, 3, 1)


def cls_attention(backbone: ViT, images: Tensor) -> Tensor:
    """(images, patches): how much the CLS token attends to each patch in the last block, as the mean of the heads."""
    attention: Any = backbone.blocks[-1].attn
    pieces: list[Tensor] = []  # On a CPU, a block works through a batch in pieces.
    with attention.qkv.register_forward_hook(lambda _, __, output: pieces.append(output)):
        backbone([images])
    qkv = torch.cat(pieces).float().unflatten(0, (len(images), -1)).unflatten(2, (3, attention.heads, -1))
    scores = torch.einsum("ihd,ithd->iht", qkv[:, 0, 0], qkv[:, :, 1]) / math.sqrt(qkv.shape[-1])
    return scores.softmax(-1).mean(1)[:, 1 + backbone.settings.registers :]


def _as_grid(patches: Tensor, images: Tensor) -> Tensor | None:
    """The grid has the images' proportion."""
    rows = max(round(math.sqrt(patches.shape[1] * images.shape[-2] / images.shape[-1])), 1)
    columns = round(rows * images.shape[-1] / images.shape[-2])
    return patches.unflatten(1, (rows, columns)) if rows * columns == patches.shape[1] else None
