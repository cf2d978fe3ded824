"""Trading arithmetic for memory, from outside: a block's backward pass redoes some of its forward pass."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from fastload.dinov2.vit import ViT
from fastload.training.settings import TrainSettings

_PRODUCTS = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default]
_WORTHWHILE_WIDTH = 256


def redoes_cheap_operations(settings: TrainSettings, device: torch.device, compiled: bool) -> bool:
    return device.type == "cpu" and not compiled and settings.model.width >= _WORTHWHILE_WIDTH


def apply(backbone: ViT, settings: TrainSettings, device: torch.device, compiled: bool) -> None:
    if settings.compute.activation_checkpointing:
        for block in backbone.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
