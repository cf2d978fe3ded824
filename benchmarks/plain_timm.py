"""A model of timm for the plain loop of plain_dinov2.py. timm's own forward pass runs once for each size of crops."""

from contextlib import nullcontext
from typing import Any

import timm
import torch
from torch import Tensor, nn

from benchmarks import plain_dinov2
from fastload.methods.dinov2.settings import Dinov2Settings


class Network(plain_dinov2.Network):
    def __init__(self, settings: Dinov2Settings) -> None:
        nn.Module.__init__(self)
        encoder, arguments = settings.encoder, dict[str, Any](settings.timm)
        if encoder.has_tokens:
            arguments |= {"img_size": settings.crops.largest_size, "dynamic_img_size": True}
        self.grid = settings.crops.largest_size // encoder.patch_size if encoder.has_tokens else 0
        self.backbone = timm.create_model(str(settings.model), num_classes=0, **arguments)
        self.mask_token = nn.Parameter(torch.zeros(1, encoder.width)) if encoder.has_tokens else None
        self.dino_head = plain_dinov2.head(encoder.width, settings.head)

    def tokens(self, images: Tensor, masks: Tensor | None = None, drop_path: float = 0.0) -> Tensor:
        """The vector, and then any patches."""
        model: Any = self.backbone
        if (token := self.mask_token) is None:
            return model(images.contiguous(memory_format=torch.channels_last))[:, None]

        def mask(_module: nn.Module, _inputs: Any, grid: Tensor) -> Tensor:
            assert masks is not None
            return torch.where(masks.view(*grid.shape[:3], 1), token.to(grid.dtype), grid)

        with nullcontext() if masks is None else model.patch_embed.register_forward_hook(mask):
            features = model.forward_features(images)
        return torch.cat([model.forward_head(features)[:, None], features[:, model.num_prefix_tokens :]], 1)
