"""A backbone with its heads, as both student and teacher are, and how its parameters start and learn."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastload.dinov2.head import Head, HeadSettings
from fastload.dinov2.vit import ViT, ViTSettings
from fastload.randomness import derive_key


class Network(nn.Module):
    def __init__(self, model: ViTSettings, head: HeadSettings, ibot_head: HeadSettings | None) -> None:
        super().__init__()
        self.backbone = ViT(model)
        self.dino_head = Head(model.width, head)
        self.ibot_head = Head(model.width, ibot_head) if ibot_head else None

    def forward(
        self, crops: Sequence[Tensor], patches: Tensor, **backbone_options: Any
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The backbone's CLS rows of the first batch of crops, and each head's projection.

        A shared head projects the CLS rows of all crops and then the patches; separate heads take one part each.
        """
        rows = self.backbone(crops, patches=patches, **backbone_options)
        cls = rows[: len(crops[0])].clone()  # FSDP2 warns of views among a module's results
        if self.ibot_head is None:
            return cls, [self.dino_head(rows)]
        cls_rows, patch_rows = rows.split([len(rows) - len(patches), len(patches)])
        return cls, [self.dino_head(cls_rows), self.ibot_head(patch_rows)]


def initial_value(name: str, shape: torch.Size, model: ViTSettings, seed: int) -> Tensor:
    """Seeded by name, so every rank draws the same whole tensor, one at a time, and keeps its shard."""
    generator = torch.Generator().manual_seed(derive_key(seed, f"initial {name}"))
    value = torch.empty(shape)
    if "patch_embed" in name or name.endswith("weight_v"):
        bound = 1 / math.sqrt(3 * model.patch_size**2 if "patch_embed" in name else shape[1])
        return value.uniform_(-bound, bound, generator=generator)
    if name.endswith((".bias", "mask_token")):
        return value.zero_()
    if name.endswith(("gamma", "weight_g")) or "norm" in name:
        return value.fill_(model.layerscale if name.endswith("gamma") else 1)
    return value.normal_(std=1e-6 if name.endswith(("cls_token", "register_tokens")) else 0.02, generator=generator)


class Treatment(NamedTuple):
    """Parameters that are treated alike form one optimiser group."""

    part: str  # "backbone", "dino_head" or "ibot_head"; each is clipped on its own
    lr_multiplier: float
    decays: bool
    is_last_layer: bool


def treatment(name: str, depth: int, layerwise_decay: float, patch_embed_lr_multiplier: float) -> Treatment:
    part, module, *rest = name.split(".")
    layers_above = (
        0 if part != "backbone" or module == "norm" else depth - int(rest[0]) if module == "blocks" else depth + 1
    )
    multiplier = layerwise_decay**layers_above * (patch_embed_lr_multiplier if module == "patch_embed" else 1)
    return Treatment(
        part, multiplier, not (name.endswith((".bias", "gamma")) or "norm" in name), module == "last_layer"
    )
