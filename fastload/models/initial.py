"""Drawing the random values that parameters start from."""

import math

import torch
from torch import Tensor

from fastload.randomness import derive_key


def generator_for(name: str, seed: int) -> torch.Generator:
    """Each tensor has a seed of its own, so that every rank can draw any one of them and keep only its shard."""
    return torch.Generator().manual_seed(derive_key(seed, f"initial {name}"))


def uniform_for_inputs(shape: torch.Size, inputs: int, generator: torch.Generator) -> Tensor:
    """torch's own start for a layer with that many inputs."""
    bound = 1 / math.sqrt(inputs)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
