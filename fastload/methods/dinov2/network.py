"""A backbone with its heads, as both student and teacher are, and how its parameters start and learn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastload.methods.dinov2.head import Head, HeadSettings
from fastload.models import initial, lora
from fastload.models.vit import ViT, ViTSettings
from fastload.training.method import Group


class Network(nn.Module):
    def __init__(self, model: ViTSettings, head: HeadSettings, ibot_head: HeadSettings | None, bands: int = 3) -> None:
        super().__init__()
        self.backbone = ViT(model, bands)
        self.dino_head = Head(model.width, head)
        self.ibot_head = Head(model.width, ibot_head) if ibot_head else None

    @property
    def heads(self) -> list[Head]:
        return [self.dino_head] if self.ibot_head is None else [self.dino_head, self.ibot_head]

    def forward(
        self, crops: Sequence[Tensor], patches: Tensor, **backbone_options: Any
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The backbone's CLS rows of the first batch of crops, and each head's projection.

        A shared head projects the CLS rows of all crops and then the patches; separate heads take one part each.
        """
        rows = self.backbone(crops, patches=patches, **backbone_options)
        cls = rows[: len(crops[0])].clone()  # A view among a module's results makes sharding warn.
        if self.ibot_head is None:
            return cls, [self.dino_head(rows)]
        cls_rows, patch_rows = rows.split([len(rows) - len(patches), len(patches)])
        return cls, [self.dino_head(cls_rows), self.ibot_head(patch_rows)]


def initial_value(name: str, shape: torch.Size, model: ViTSettings, seed: int, bands: int = 3) -> Tensor:
    if name.endswith("weight_v"):
        return initial.uniform_for_inputs(shape, shape[1], initial.generator_for(name, seed))
    if name.endswith("weight_g"):
        return torch.ones(shape)
    if lora.is_low_rank(name):
        return lora.initial_value(name, shape, seed)
    return model.initial_value(name, shape, seed, bands)


def group_of(name: str, depth: int, layerwise_decay: float, patch_embed_lr_multiplier: float) -> Group:
    """Each layer of the backbone learns more slowly than the one above (Clark et al., 2020, arXiv 2003.10555)."""
    part, module, *rest = name.split(".")
    decays = not (name.endswith((".bias", "gamma")) or "norm" in name)
    if part != "backbone":
        return Group(part, 1.0, decays, "last_layer_lr" if module == "last_layer" else "lr")
    if module == "blocks":
        layers_above = depth - int(rest[0])
    elif module == "norm":
        layers_above = 0
    else:
        layers_above = depth + 1
    multiplier = layerwise_decay**layers_above * (patch_embed_lr_multiplier if module == "patch_embed" else 1)
    return Group(part, multiplier, decays, "backbone_lr")
