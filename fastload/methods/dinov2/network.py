"""A backbone with its heads, as both student and teacher are, and how its parameters start and learn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastload.methods.dinov2.encoders.encoder import Encoder
from fastload.methods.dinov2.head import Head, HeadSettings
from fastload.methods.dinov2.schedule import Dinov2OptimSettings
from fastload.models import initial, lora
from fastload.training.method import Group


class Network(nn.Module):
    def __init__(
        self, encoder: Encoder, backbone: nn.Module, head: HeadSettings, ibot_head: HeadSettings | None
    ) -> None:
        """All that it adds to the backbone is on the meta device."""
        super().__init__()
        self.encoder, self.backbone = encoder, backbone
        with torch.device("meta"):
            # It lies outside the backbone, so that no export has it.
            self.mask_token = nn.Parameter(torch.empty(1, encoder.width)) if encoder.adds_mask_token else None
            self.dino_head = Head(encoder.width, head)
            self.ibot_head = Head(encoder.width, ibot_head) if ibot_head else None

    @property
    def heads(self) -> list[Head]:
        return [self.dino_head] if self.ibot_head is None else [self.dino_head, self.ibot_head]

    def forward(
        self, crops: Sequence[Tensor], patches: Tensor, **backbone_options: Any
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The backbone's CLS rows of the first batch of crops, and each head's projection.

        A shared head projects the CLS rows of all crops and then the patches; separate heads take one part each.
        """
        rows = self.encoder.rows(self, crops, patches, **backbone_options)
        cls = rows[: len(crops[0])].clone()  # A view among a module's results makes sharding warn.
        if self.ibot_head is None:
            return cls, [self.dino_head(rows)]
        cls_rows, patch_rows = rows.split([len(rows) - len(patches), len(patches)])
        return cls, [self.dino_head(cls_rows), self.ibot_head(patch_rows)]


def initial_value(name: str, shape: torch.Size, encoder: Encoder, seed: int) -> Tensor:
    if name.endswith("weight_v"):
        return initial.uniform_for_inputs(shape, shape[1], initial.generator_for(name, seed))
    if name.endswith("weight_g"):
        return torch.ones(shape)
    if lora.is_low_rank(name):
        return lora.initial_value(name, shape, seed)
    return encoder.initial_value(name, shape, seed)


def group_of(name: str, shape: torch.Size, encoder: Encoder, optim: Dinov2OptimSettings) -> Group:
    """Each layer of the backbone learns more slowly than the one above (Clark et al., 2020, arXiv 2003.10555)."""
    decays = len(shape) > 1  # Biases, norms and layer scales do not.
    if name.startswith(("dino_head.", "ibot_head.")):
        head, module, *_ = name.split(".")
        return Group(head, 1.0, decays, "last_layer_lr" if module == "last_layer" else "lr")
    name = name.removeprefix("backbone.")
    multiplier = optim.layerwise_decay ** encoder.layers_above(name)
    multiplier *= optim.patch_embed_lr_multiplier if encoder.is_in_first_layer(name) else 1
    return Group("backbone", multiplier, decays, "backbone_lr")
