"""DINOv2's vision transformer, with the official parameter names."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastload.dinov2.blocks import Block, Groups, Subset, linear_after
from fastload.settings import Settings
from fastload.transfer import upload


class ViTSettings(Settings):
    width: PositiveInt = 1024
    depth: PositiveInt = 24
    heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    registers: int = Field(default=0, ge=0)
    ffn: Literal["mlp", "swiglu"] = "mlp"
    mlp_ratio: PositiveFloat = 4.0
    drop_path: float = Field(default=0.3, ge=0, lt=1)
    layerscale: PositiveFloat = 1e-5
    position_grid: PositiveInt | None = None  # the position table's side; by default the global crop's
    position_offset: float = Field(default=0.1, ge=0, lt=1)
    position_antialias: bool = False

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


@functools.lru_cache(maxsize=64)
def _resize_matrix(cells: int, grid: int, offset: float, antialias: bool, device: torch.device) -> Tensor:
    """(cells, grid): bicubic resizing along one axis. As a product, its gradient is fast and deterministic."""
    with torch.inference_mode(False):
        identity = torch.eye(grid, device="cpu")[None, None]
        size, scale = (None, ((cells + offset) / grid, 1.0)) if offset else ((cells, grid), None)
        return F.interpolate(identity, size, scale, "bicubic", antialias=antialias)[0, 0].to(device)


def resize_positions(table: Tensor, rows: int, columns: int, settings: ViTSettings) -> Tensor:
    """(1, 1 + grid², width) → (1, 1 + rows × columns, width)."""
    grid = math.isqrt(table.shape[1] - 1)
    if rows == columns == grid:
        return table
    how = grid, settings.position_offset, settings.position_antialias, table.device
    cells = _resize_matrix(rows, *how) @ table[0, 1:].float().view(grid, -1)
    cells = _resize_matrix(columns, *how) @ cells.view(rows, grid, -1)
    return torch.cat([table[:, :1], cells.view(1, rows * columns, -1).to(table.dtype)], 1)


class PatchEmbedding(nn.Module):
    def __init__(self, patch_size: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, patch_size, patch_size)

    def forward(self, images: Tensor) -> Tensor:
        """(crops, rows, columns, width). One matrix product is faster than the convolution that it equals."""
        size = self.proj.kernel_size[0]
        patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        weight, bias = self.proj.weight.flatten(1), cast(Tensor, self.proj.bias)
        rows = linear_after(lambda view: view.reshape(-1, weight.shape[1]), [patches], weight, bias)
        return rows.view(*patches.shape[:3], -1)


class ViT(nn.Module):
    """Parameters start unset: fill them from `network.initial_value` or from saved weights."""

    def __init__(self, settings: ViTSettings) -> None:
        super().__init__()
        assert settings.position_grid is not None
        self.settings, width = settings, settings.width
        self.recompute = False  # activation checkpointing
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + settings.position_grid**2, width))
        self.register_tokens = nn.Parameter(torch.empty(1, settings.registers, width)) if settings.registers else None
        self.mask_token = nn.Parameter(torch.empty(1, width))
        self.patch_embed = PatchEmbedding(settings.patch_size, width)
        hidden = int(width * settings.mlp_ratio)
        self.blocks = nn.ModuleList(Block(width, settings.heads, hidden, settings.ffn) for _ in range(settings.depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(
        self,
        crops: Sequence[Tensor],
        *,
        masks: Tensor | None = None,
        patches: Tensor | None = None,
        drop_path_seed: int | None = None,
    ) -> Tensor:
        """The CLS feature of every crop, then the features of `patches`, as (rows, width).

        crops: batches of (crops, 3, size, size). `masks` (crops, patches) and `patches`, which indexes them flat,
        belong to the first.
        """
        tokens = [self._embed(images, masks if group == 0 else None) for group, images in enumerate(crops)]
        groups = tuple((len(group), group.shape[1]) for group in tokens)
        x = torch.cat([group.flatten(0, 1) for group in tokens])
        del tokens
        wanted = _first_rows(groups, x.device)
        if patches is not None:
            prefix = 1 + self.settings.registers
            wanted.append(patches + (patches // (groups[0][1] - prefix) + 1) * prefix)
        subsets = (
            None if drop_path_seed is None or not self.settings.drop_path else self._subsets(groups, drop_path_seed, x)
        )
        for depth, block in enumerate(self.blocks):
            pair = subsets and (subsets[2 * depth], subsets[2 * depth + 1])
            arguments = x, groups, pair, torch.cat(wanted) if depth == len(self.blocks) - 1 else None
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(*arguments)
        features: Tensor = self.norm(x)
        return features

    def last_layers(self, images: Tensor, count: int = 1) -> list[Tensor]:
        """All tokens (CLS, registers, patches) of the last `count` blocks, each through the final norm."""
        tokens = self._embed(images, None)
        x, outputs = tokens.flatten(0, 1), []
        for depth, block in enumerate(self.blocks):
            x = block(x, ((len(tokens), tokens.shape[1]),))
            if depth >= len(self.blocks) - count:
                outputs.append(self.norm(x).view_as(tokens))
        return outputs

    def _embed(self, images: Tensor, masks: Tensor | None) -> Tensor:
        patches = self.patch_embed(images.to(self.cls_token.dtype))
        positions = resize_positions(self.pos_embed, patches.shape[1], patches.shape[2], self.settings)
        patches = patches.flatten(1, 2)
        if masks is not None:
            patches = torch.where(masks[..., None], self.mask_token, patches)
        prefix = [self.cls_token + positions[:, :1], *([] if self.register_tokens is None else [self.register_tokens])]
        return torch.cat([*(token.expand(len(images), -1, -1) for token in prefix), patches + positions[:, 1:]], 1)

    def _subsets(self, groups: Groups, seed: int, x: Tensor) -> list[Subset]:
        """For each residual branch, the crops that it keeps, drawn separately within each group."""
        generator, branches = torch.Generator().manual_seed(seed), 2 * len(self.blocks)
        kept = tuple((max(int(crops * (1 - self.settings.drop_path)), 1), tokens) for crops, tokens in groups)
        rows, scales = [], []
        for first_rows, (count, tokens) in zip(_first_rows(groups, x.device), kept, strict=True):
            chosen = torch.rand(branches, len(first_rows), generator=generator).argsort()[:, :count].contiguous()
            starts = first_rows[upload(chosen, x.device)]
            rows.append((starts[..., None] + torch.arange(tokens, device=x.device)).flatten(1))
            scales.append(x.new_full((count * tokens, 1), len(first_rows) / count))
        scale = torch.cat(scales)
        return [Subset(branch, scale, kept) for branch in torch.cat(rows, 1)]


def _first_rows(groups: Groups, device: torch.device) -> list[Tensor]:
    rows, start = [], 0
    for crops, tokens in groups:
        rows.append(torch.arange(start, start + crops * tokens, tokens, device=device))
        start += crops * tokens
    return rows
