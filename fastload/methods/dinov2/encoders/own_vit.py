"""fastload's own ViT, which was written for this method."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.loader.augment.views import Shape, sides_of
from fastload.methods.dinov2.encoders.encoder import Encoder
from fastload.models.drop_path import KeptCrops
from fastload.models.vit import ViT, ViTSettings
from fastload.training.config.settings import Execution, RunSettings


class OwnViT(Encoder):
    def __init__(self, shape: ViTSettings, bands: int) -> None:
        self.shape, self._bands = shape, bands
        self.width, self.depth, self.patch_size = shape.width, shape.depth, shape.patch_size

    def __str__(self) -> str:
        return f"ViT of width {self.width}, depth {self.depth} and patch {self.patch_size}"

    def build(self, init: str | None, pixels: PixelFormat, settings: RunSettings) -> nn.Module:
        with torch.device("meta"):
            return ViT(self.shape, self._bands)

    def initial_value(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        return self.shape.initial_value(name, shape, seed, self._bands)

    def layers_above(self, name: str) -> int:
        module, *rest = name.split(".")
        if module == "blocks":
            return self.depth - int(rest[0])
        return 0 if module == "norm" else self.depth + 1

    def draw_drop_path(
        self, backbone: ViT, crops: Sequence[Tensor], seed: int, is_real: NDArray[np.bool_]
    ) -> KeptCrops | None:
        return backbone.draw_drop_path(crops, seed, is_real)

    def draw_position_scales(self, backbone: ViT, crops: Sequence[Tensor], seed: int) -> Tensor | None:
        return backbone.draw_position_scales(crops, seed)

    def rows(self, network: Any, crops: Sequence[Tensor], patches: Tensor, **options: Any) -> Tensor:
        return network.backbone(crops, patches=patches, **options)

    def regions(self, backbone: ViT) -> list[tuple[object, str]]:
        return [(backbone, "embed")]

    def stand_in(self) -> dict[str, Any]:
        """At first, a layer scale of 1e-5 would hide what the blocks compute."""
        return {"model.depth": min(self.depth, 2), "model.layerscale": 0.5}

    def flops(self, size: Shape, is_student: bool) -> float:
        model, patches = self.shape, self._patches_in(size)
        tokens, kept = patches + 1 + model.registers, 1 - model.drop_path if is_student else 1
        block = 2 * tokens * model.width * ((4 + 2 * model.mlp_ratio) * model.width + 2 * tokens)
        return kept * model.depth * block + 2 * patches * self._bands * model.patch_size**2 * model.width

    def activations(self, size: Shape, execution: Execution, is_checkpointed: bool) -> float:
        model = self.shape
        # These count a token's values in multiples of the width. A block makes `made`, and keeps `saved`.
        made = 11 + model.mlp_ratio * (2 if model.ffn == "mlp" else 8 / 3)
        if is_checkpointed:
            saved = 1.0
        else:  # See models/recomputing.py.
            hidden = model.mlp_ratio * (1 if model.ffn == "mlp" else 2)
            turned = 2 if model.is_rotary and not execution.compiled else 0  # A compiled block turns q and k again.
            saved = (hidden + turned + (9 if execution.precision == "fp16" else 7)) * (1 - model.drop_path)
        return (self._patches_in(size) + 1 + model.registers) * model.width * (model.depth * saved + made)

    def _patches_in(self, size: Shape) -> int:
        return math.prod(side // self.patch_size for side in sides_of(size))
