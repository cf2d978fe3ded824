"""Choosing the engine for a device and a decoder."""

from dataclasses import dataclass
from typing import Any

import torch

from fastload.errors import UsageError, require_choice
from fastload.loader.engine import Engine, NativeEngine
from fastload.loader.image_set import ImageSet
from fastload.loader.recipes import Recipe

DECODERS = ("auto", "cpu")


@dataclass(frozen=True)
class Selection:
    engine: Engine
    device: torch.device

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.device), "decoder": "cpu", "renderer": "numba"}


def select_engine(
    images: ImageSet, recipe: Recipe, device: str | int | torch.device, decoder: str, dtype: torch.dtype
) -> Selection:
    require_choice("decoder", decoder, DECODERS)
    if torch.device(device).type != "cpu":
        raise UsageError('The loader renders on the CPU only. Pass device="cpu" and move the batches.')
    return Selection(NativeEngine(images, recipe, dtype), torch.device(device))
