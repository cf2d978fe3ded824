"""DINOv2's vision transformer, with the official parameter names. With rotary positions it is DINOv3's."""

import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from fastload.models import rotary
from fastload.models.architecture import Architecture, Tensors
from fastload.models.blocks import Block, QkvBias, Rotations
from fastload.models.drop_path import Groups, KeptCrops, Subset, draw_kept_crops
from fastload.models.initial import generator_for, uniform_for_inputs
from fastload.transfer import upload


class ViTSettings(Architecture):
    """The one declaration of our ViT's shape. weights/layouts/ has its names in other libraries."""

    # All other fields go with a model's weights.
    only_for_training: ClassVar[set[str]] = {"drop_path", "layerscale", "rotary_rescale"}

    width: PositiveInt = 1024
    depth: PositiveInt = 24
    heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    registers: int = Field(default=0, ge=0)
    ffn: Literal["mlp", "swiglu"] = "mlp"
    mlp_ratio: PositiveFloat = 4.0
    drop_path: float = Field(default=0.3, ge=0, lt=1)
    layerscale: PositiveFloat = 1e-5
    # This is the position table's side, in patches. By default it is that of a global crop.
    position_grid: PositiveInt | None = None
    position_offset: float = Field(default=0.1, ge=0, lt=1)
    position_antialias: bool = False
    positions: Literal["table", "rotary"] = "table"
    # The remaining fields are for rotary positions alone, and their defaults are DINOv3's.
    rotary_base: float = Field(default=100.0, gt=1)
    rotary_rescale: float = Field(default=2.0, ge=1)
    rotary_norm_eps: PositiveFloat = 1e-5
    rotary_qkv_bias: QkvBias = "qv"

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    @model_validator(mode="after")
    def _fields_suit_the_positions(self) -> Self:
        if self.is_rotary and self.width % (4 * self.heads):
            raise ValueError(
                f"rotary positions turn pairs of channels along two axes, so width ({self.width}) must be a multiple "
                f"of 4 × heads ({4 * self.heads})"
            )
        unused, needed = ("position_", "table") if self.is_rotary else ("rotary_", "rotary")
        for name, field in type(self).model_fields.items():
            if name.startswith(unused) and getattr(self, name) != field.default:
                default = json.dumps(field.default)
                raise ValueError(f"{name} is only for positions={needed}. Leave it out, or set it to {default}")
        return self

    def __str__(self) -> str:
        kind = "rotary ViT" if self.is_rotary else "ViT"
        return f"a {kind} of width {self.width}, depth {self.depth} and patch {self.patch_size}"

    @property
    def is_rotary(self) -> bool:
        return self.positions == "rotary"

    @property
    def norm_eps(self) -> float:
        return self.rotary_norm_eps if self.is_rotary else 1e-6

    @property
    def qkv_bias(self) -> QkvBias:
        return self.rotary_qkv_bias if self.is_rotary else "qkv"

    @property
    def table_size(self) -> int:
        """The side of the images for which the position table needs no resizing."""
        return (self.position_grid or 0) * self.patch_size

    def initial_value(self, name: str, shape: torch.Size, seed: int, bands: int = 3) -> Tensor:
        """The whole tensor for a parameter of the ViT, or of a linear layer on top of it, as in the official DINOv2."""
        generator = generator_for(name, seed)
        if "patch_embed" in name:
            return uniform_for_inputs(shape, bands * self.patch_size**2, generator)
        if name.endswith((".bias", "mask_token")):
            return torch.zeros(shape)
        if name.endswith("gamma"):
            return torch.full(shape, self.layerscale)
        if "norm" in name:
            return torch.ones(shape)
        # Without a table, nothing else would tell CLS from the registers, so DINOv3 starts them larger.
        deviation = 1e-6 if name.endswith(("cls_token", "register_tokens")) and not self.is_rotary else 0.02
        return torch.empty(shape).normal_(std=deviation, generator=generator)

    def build(self, bands: int) -> "ViT":
        return self.build_seeded(bands, torch.initial_seed())

    def build_seeded(self, bands: int, seed: int) -> "ViT":
        vit = ViT(self, bands)
        vit.load_state_dict(
            {name: self.initial_value(name, p.shape, seed, bands) for name, p in vit.named_parameters()}
        )
        return vit

    def load(self, bands: int, tensors: Tensors) -> "ViT":
        with torch.device("meta"):
            vit = ViT(self, bands)
        vit.load_state_dict({name: tensor.detach().float() for name, tensor in tensors.items()}, assign=True)
        return vit

    def drop_unused(self, module: Any) -> None:
        module.mask_token.requires_grad_(False)

    def size_multiple(self) -> int:
        return self.patch_size

    def at_size(self, size: int) -> Self:
        """A table that has a size keeps it, since the model resizes it for other images."""
        if self.is_rotary:
            return self
        return self.model_copy(update={"position_grid": self.position_grid or max(size // self.patch_size, 1)})

    def first_convolutions(self) -> tuple[str, ...]:
        return ("patch_embed.proj",)

    def features(self, module: "ViT", images: Tensor) -> tuple[Tensor, Tensor]:
        return self.last_blocks(module, images, 1)[0]

    def vectors(self, module: "ViT", images: Tensor) -> Tensor:
        return module([images])

    def last_blocks(self, module: "ViT", images: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
        grid, first_patch = [side // self.patch_size for side in images.shape[2:]], 1 + self.registers
        return [
            (each[:, 0], each[:, first_patch:].unflatten(1, grid))
            for each in module.tokens_of_last_blocks(images, count)
        ]

    def attention(self, module: Any, images: Tensor) -> Tensor:
        """How much the CLS token attends to each patch in the last block, as the mean of the heads."""
        pieces: list[Tensor] = []  # On a CPU, a block works through a batch in pieces.
        with module.blocks[-1].attn.qkv.register_forward_hook(lambda _, __, output: pieces.append(output)):
            module([images])
        qkv = torch.cat(pieces).float().unflatten(0, (len(images), -1)).unflatten(2, (3, self.heads, -1))
        rotations = module.rotations([images])[-1]
        keys = rotations[0].apply(qkv[:, :, 1]) if rotations else qkv[:, :, 1]  # The query of CLS does not turn.
        scores = torch.einsum("ihd,ithd->iht", qkv[:, 0, 0], keys) / math.sqrt(qkv.shape[-1])
        return scores.softmax(-1).mean(1)[:, 1 + self.registers :]


def resize_matrix(cells: int, grid: int, offset: float, antialias: bool, device: torch.device) -> Tensor:
    """(cells, grid): bicubic resizing along one axis. As a product, its gradient is fast and deterministic."""
    identity = torch.eye(grid, device=device)[None, None]
    size, scale = (None, ((cells + offset) / grid, 1.0)) if offset else ((cells, grid), None)
    return F.interpolate(identity, size, scale, "bicubic", antialias=antialias)[0, 0]


def resize_positions(table: Tensor, rows: int, columns: int, settings: ViTSettings) -> Tensor:
    """(1, 1 + grid², width) → (1, 1 + rows × columns, width)."""
    grid = round(math.sqrt(table.shape[1] - 1))
    if rows == columns == grid:
        return table
    how = grid, settings.position_offset, settings.position_antialias, table.device
    cells = resize_matrix(rows, *how) @ table[0, 1:].float().view(grid, -1)
    cells = resize_matrix(columns, *how) @ cells.view(rows, grid, -1)
    return torch.cat([table[:, :1], cells.view(1, rows * columns, -1).to(table.dtype)], 1)


class PatchProjection(nn.Conv2d):
    """A convolution whose stride is its size. One matrix product gives the same, faster."""

    def forward(self, input: Tensor) -> Tensor:
        size = self.kernel_size[0]
        rows, columns = input.shape[2] // size, input.shape[3] // size
        cells = input[..., : rows * size, : columns * size].unflatten(3, (columns, size)).unflatten(2, (rows, size))
        patches = cells.permute(0, 2, 4, 1, 3, 5).flatten(3)
        return F.linear(patches, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class PatchEmbedding(nn.Module):
    def __init__(self, bands: int, patch_size: int, width: int) -> None:
        super().__init__()
        self.proj = PatchProjection(bands, width, patch_size, patch_size)

    def forward(self, images: Tensor) -> Tensor:
        """(crops, rows, columns, width)."""
        return self.proj(images).permute(0, 2, 3, 1)


class ViT(nn.Module):
    """Parameters start unset: `ViTSettings.build` and `load` give a ViT with values."""

    def __init__(self, settings: ViTSettings, bands: int = 3) -> None:
        super().__init__()
        self.settings, width, grid = settings, settings.width, settings.position_grid
        assert grid or settings.is_rotary
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + grid**2, width)) if grid else None
        self.register_tokens = nn.Parameter(torch.empty(1, settings.registers, width)) if settings.registers else None
        self.mask_token = nn.Parameter(torch.empty(1, width))
        self.patch_embed = PatchEmbedding(bands, settings.patch_size, width)
        hidden = int(width * settings.mlp_ratio)
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, hidden, settings.ffn, settings.qkv_bias, settings.norm_eps)
            for _ in range(settings.depth)
        )
        self.norm = nn.LayerNorm(width, eps=settings.norm_eps)

    def forward(
        self,
        crops: Sequence[Tensor],
        *,
        masks: Tensor | None = None,
        patches: Tensor | None = None,
        kept: KeptCrops | None = None,
        position_scales: Tensor | None = None,
    ) -> Tensor:
        """The CLS feature of every crop, then the features of `patches`, as (rows, width).

        crops: batches of (crops, bands, size, size). `masks` (crops, patches) and `patches`, which indexes them flat,
        belong to the first. `kept` is from `draw_drop_path`, and `position_scales` from `draw_position_scales`.
        """
        groups = self._groups(crops)
        x, wanted = self.embed(crops, masks, patches)
        pairs: Sequence[tuple[Subset, Subset] | None] = [None] * len(self.blocks)
        if kept is not None:
            subsets = kept.subsets(groups)
            pairs = list(zip(subsets[::2], subsets[1::2], strict=True))
        layers = zip(self.blocks, pairs, self.rotations(crops, position_scales), strict=True)
        for depth, (block, pair, rotations) in enumerate(layers, 1):
            x = block(x, groups, pair, wanted if depth == len(self.blocks) else None, rotations)
        return self.norm(x)

    def draw_drop_path(
        self, crops: Sequence[Tensor], seed: int, is_real: NDArray[np.bool_] | None = None
    ) -> KeptCrops | None:
        """Where each batch of `crops` is whole views of the same images, `is_real` tells those from padding."""
        if not self.settings.drop_path:
            return None
        flags = [np.resize(True if is_real is None else is_real, len(images)) for images in crops]
        rate, branches = self.settings.drop_path, 2 * len(self.blocks)
        return draw_kept_crops(self._groups(crops), flags, rate, branches, seed, crops[0].device)

    def draw_position_scales(self, crops: Sequence[Tensor], seed: int) -> Tensor | None:
        """For each batch of `crops` and each block, a factor for the rotary coordinates. All its images share it."""
        settings = self.settings
        if not settings.is_rotary or settings.rotary_rescale == 1:
            return None
        return upload(rotary.draw_scales(settings.depth, len(crops), settings.rotary_rescale, seed), crops[0].device)

    def rotations(self, crops: Sequence[Tensor], scales: Tensor | None = None) -> Sequence[Rotations]:
        """Those of each block. They are made anew for each call, since a buffer would be rounded with the weights."""
        settings, blocks = self.settings, len(self.blocks)
        if not settings.is_rotary:
            return [None] * blocks
        prefix, head_width, by_group = 1 + settings.registers, settings.width // settings.heads, []
        for group, images in enumerate(crops):
            rows, columns = (side // settings.patch_size for side in images.shape[2:])
            angles = rotary.angles(rows, columns, prefix, head_width, settings.rotary_base, images.device)
            by_group.append(rotary.rotations(angles, None if scales is None else scales[group], blocks))
        return list(zip(*by_group, strict=True))

    def tokens_of_last_blocks(self, images: Tensor, count: int = 1) -> list[Tensor]:
        """All tokens (CLS, registers, patches) of the last `count` blocks, each through the final norm."""
        tokens = self._tokens(images, None)
        x, outputs = tokens.flatten(0, 1), []
        for depth, (block, rotations) in enumerate(zip(self.blocks, self.rotations([images]), strict=True)):
            x = block(x, self._groups([images]), None, None, rotations)
            if depth >= len(self.blocks) - count:
                outputs.append(self.norm(x).view_as(tokens))
        return outputs

    def embed(self, crops: Sequence[Tensor], masks: Tensor | None, patches: Tensor | None) -> tuple[Tensor, Tensor]:
        """All tokens packed as (rows, width), and the rows of the CLS tokens and of `patches`."""
        tokens = [self._tokens(images, masks if group == 0 else None) for group, images in enumerate(crops)]
        wanted, start = [], 0
        for count, length in self._groups(crops):
            wanted.append(torch.arange(start, start + count * length, length, device=tokens[0].device))
            start += count * length
        if patches is not None:
            prefix = 1 + self.settings.registers
            wanted.append(patches + (patches // (tokens[0].shape[1] - prefix) + 1) * prefix)
        return torch.cat([group.flatten(0, 1) for group in tokens]), torch.cat(wanted)

    def _groups(self, crops: Sequence[Tensor]) -> Groups:
        size, prefix = self.settings.patch_size, 1 + self.settings.registers
        return tuple(
            (images.shape[0], prefix + (images.shape[2] // size) * (images.shape[3] // size)) for images in crops
        )

    def _tokens(self, images: Tensor, masks: Tensor | None) -> Tensor:
        """(crops, tokens, width)."""
        patches = self.patch_embed(images.to(self.cls_token.dtype))
        rows, columns = patches.shape[1:3]
        cls_token: Tensor = self.cls_token
        patches = patches.flatten(1, 2)
        if masks is not None:
            patches = torch.where(masks[..., None], self.mask_token, patches)
        if self.pos_embed is not None:
            positions = resize_positions(self.pos_embed, rows, columns, self.settings)
            cls_token, patches = cls_token + positions[:, :1], patches + positions[:, 1:]
        prefix = [cls_token, *([] if self.register_tokens is None else [self.register_tokens])]
        return torch.cat([*(token.expand(patches.shape[0], -1, -1) for token in prefix), patches], 1)
