"""Rotary positions (Su et al., 2021, arXiv 2104.09864) on two axes, as in DINOv3 (Siméoni et al., 2025, 2508.10104).

Channels m and m + half of a head form a pair, which turns by an angle that grows with the patch's row or column. The
score of a query and a key then depends only on how far apart their patches are.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rotation(NamedTuple):
    """How the tokens of one size of crop turn. Both tables are in fp32, whatever the model's precision."""

    cos: Tensor  # The shape is (tokens, 1, half a head's width).
    sin: Tensor  # The shape is (tokens, 2, half a head's width). It is negated for the first channel of each pair.

    def apply(self, x: Tensor) -> Tensor:
        """`x` is (crops, tokens, heads, a head's width)."""
        pairs = x.unflatten(-1, (2, -1))
        turned = torch.addcmul(pairs * self.cos[:, None], pairs.flip(-2), self.sin[:, None])
        return turned.flatten(-2).to(x.dtype)


def angles(rows: int, columns: int, prefix: int, head_width: int, base: float, device: torch.device) -> Tensor:
    """(tokens, half a head's width), in radians. The first `prefix` tokens are no patches, and do not turn.

    Each axis runs from -1 to 1 whatever its length, and has a quarter of the channels' periods, from 1 up to `base`.
    Everything is made on the device, so that a CUDA graph can hold it.
    """
    count = head_width // 4
    exponents = torch.arange(count, device=device, dtype=torch.float32) / count
    frequencies = 2 * math.pi * torch.exp(-math.log(base) * exponents)

    def along(length: int) -> Tensor:
        centres = torch.arange(1 - length, length, 2, device=device, dtype=torch.float32) / length
        return centres[:, None] * frequencies

    down, across = along(rows)[:, None].expand(-1, columns, -1), along(columns).expand(rows, -1, -1)
    return F.pad(torch.cat([down, across], -1).flatten(0, 1), (0, 0, prefix, 0))


def rotations(angles: Tensor, scales: Tensor | None, blocks: int) -> list[Rotation]:
    """One for each block. `scales`, of the shape (blocks,), multiply the coordinates."""
    scaled = angles[None] if scales is None else angles * scales[:, None, None]
    cos, sin = scaled.cos()[:, :, None], scaled.sin()
    found = [Rotation(*tables) for tables in zip(cos.unbind(), torch.stack([-sin, sin], 2).unbind(), strict=True)]
    return found * blocks if scales is None else found


def draw_scales(blocks: int, groups: int, largest: float, seed: int) -> Tensor:
    """(groups, blocks), on the host: log-uniform between 1 / largest and largest."""
    uniform = torch.rand(groups, blocks, generator=torch.Generator().manual_seed(seed), device="cpu")
    return largest ** (2 * uniform - 1)
