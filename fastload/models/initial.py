"""The random values that a ViT starts from, as in the official DINOv2."""

import math

import torch
from torch import Tensor

from fastload.models.vit import ViTSettings
from fastload.randomness import derive_key


def generator_for(name: str, seed: int) -> torch.Generator:
    """Each tensor has a seed of its own, so that every rank can draw any one of them and keep only its shard."""
    return torch.Generator().manual_seed(derive_key(seed, f"initial {name}"))


def uniform_for_inputs(shape: torch.Size, inputs: int, generator: torch.Generator) -> Tensor:
    """torch's own start for a layer with that many inputs."""
    bound = 1 / math.sqrt(inputs)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def initial_value(name: str, shape: torch.Size, model: ViTSettings, seed: int, bands: int = 3) -> Tensor:
    """The whole tensor for a parameter of a ViT, or of a linear layer on top of one."""
    generator = generator_for(name, seed)
    if "patch_embed" in name:
        return uniform_for_inputs(shape, bands * model.patch_size**2, generator)
    if name.endswith((".bias", "mask_token")):
        return torch.zeros(shape)
    if name.endswith("gamma"):
        return torch.full(shape, model.layerscale)
    if "norm" in name:
        return torch.ones(shape)
    deviation = 1e-6 if name.endswith(("cls_token", "register_tokens")) else 0.02
    return torch.empty(shape).normal_(std=deviation, generator=generator)
