"""timm's VisionTransformer, with the crops of all sizes packed into one matrix as in our own ViT."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.loader.augment.views import Shape, sides_of
from fastload.methods.dinov2.encoders.own_vit import OwnViT
from fastload.methods.dinov2.encoders.timm_encoder import TimmEncoder, refusal, skeleton_of
from fastload.models.drop_path import Groups, KeptCrops, Subset, draw_kept_crops
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.timm_layers import PackedBlock, PackedBlocks
from fastload.models.vit import ViTSettings, resize_matrix
from fastload.training.config.settings import Execution, RunSettings


class TimmViT(TimmEncoder):
    adds_mask_token = True

    def __init__(self, architecture: TimmArchitecture) -> None:
        vit = skeleton_of(architecture)
        if reason := _why_not_plain(vit):
            raise refusal(architecture, reason)
        super().__init__(architecture)
        self.width, self.patch_size = vit.num_features, vit.patch_embed.patch_size[0]
        self._prefix, self._pools_cls = vit.num_prefix_tokens, vit.global_pool == "token"
        self._drop_path = architecture.arguments.get("drop_path_rate", 0.0)
        block = vit.blocks[0]
        self._has_usual_layers = type(block.mlp.act) is nn.GELU and type(block.norm1).__name__ == "LayerNorm"
        matrices = [parameter for parameter in block.mlp.parameters() if parameter.ndim == 2]
        weights = sum(matrix.numel() for matrix in matrices)
        like_ours = ViTSettings(
            width=self.width,
            depth=self.depth,
            heads=1,
            patch_size=self.patch_size,
            registers=max(self._prefix - 1, 0),
            ffn="mlp" if weights == 2 * matrices[-1].numel() else "swiglu",
            mlp_ratio=weights / (2 * self.width**2),
            drop_path=self._drop_path,
        )
        self._like_ours = OwnViT(like_ours, vit.patch_embed.proj.in_channels)  # It costs the same.

    def build(self, init: str | None, pixels: PixelFormat, settings: RunSettings) -> nn.Module:
        vit: Any = super().build(init, pixels, settings)
        vit.blocks = PackedBlocks(*map(PackedBlock, vit.blocks))
        return vit

    def draw_drop_path(
        self, backbone: Any, crops: Sequence[Tensor], seed: int, is_real: NDArray[np.bool_]
    ) -> KeptCrops | None:
        """As in DINOv2, all blocks have the same rate, and a branch does not run on the crops that it drops."""
        if not self._drop_path:
            return None
        flags = [np.resize(is_real, len(images)) for images in crops]
        return draw_kept_crops(self._groups(crops), flags, self._drop_path, 2 * self.depth, seed, crops[0].device)

    def rows(self, network: Any, crops: Sequence[Tensor], patches: Tensor, **options: Any) -> Tensor:
        vit, groups = network.backbone, self._groups(crops)
        x, wanted = self.embed(vit, crops, network.mask_token, options.get("masks"), patches)
        pairs: Sequence[tuple[Subset, Subset] | None] = [None] * self.depth
        if (kept := options.get("kept")) is not None:
            subsets = kept.subsets(groups)
            pairs = list(zip(subsets[::2], subsets[1::2], strict=True))
        for depth, (block, pair) in enumerate(zip(vit.blocks, pairs, strict=True), 1):
            x = block(x, groups, pair, wanted if self._pools_cls and depth == self.depth else None)
        return self.pool(vit, x, groups, wanted)

    def embed(
        self, vit: Any, crops: Sequence[Tensor], mask_token: Tensor, masks: Tensor | None, patches: Tensor
    ) -> tuple[Tensor, Tensor]:
        """All tokens packed as (rows, width), and the rows that are read: any pooled CLS tokens, then `patches`."""
        tokens = [_tokens(vit, each, mask_token, None if group else masks) for group, each in enumerate(crops)]
        wanted, start = [], 0
        for count, length in self._groups(crops) if self._pools_cls else ():
            wanted.append(torch.arange(start, start + count * length, length, device=patches.device))
            start += count * length
        wanted.append(patches + (patches // (tokens[0].shape[1] - self._prefix) + 1) * self._prefix)
        return vit.norm_pre(torch.cat([group.flatten(0, 1) for group in tokens])), torch.cat(wanted)

    def pool(self, vit: Any, x: Tensor, groups: Groups, wanted: Tensor) -> Tensor:
        """The patches also pass through a norm that follows pooling, since they may share the vectors' head."""
        x = vit.norm(x)
        if not self._pools_cls:  # Otherwise the last block has left only the wanted rows.
            parts = zip(x.split([count * length for count, length in groups]), groups, strict=True)
            x = torch.cat([*(vit.pool(part.unflatten(0, group)) for part, group in parts), x.index_select(0, wanted)])
        return vit.fc_norm(x)

    def stand_in(self) -> dict[str, Any]:
        has_layer_scale = any(name.endswith(".gamma") for name in self._layers_above)
        return self._with_arguments(depth=min(self.depth, 2), **{"init_values": 0.5} if has_layer_scale else {})

    def flops(self, size: Shape, is_student: bool) -> float:
        return self._like_ours.flops(size, is_student)

    def activations(self, size: Shape, execution: Execution, is_checkpointed: bool) -> float:
        values = self._like_ours.activations(size, execution, is_checkpointed)
        if execution.compiled or is_checkpointed or self._has_usual_layers:
            return values
        # An eager block keeps the results of other activations and norms, where it would compute ours again.
        tokens = self._prefix + math.prod(side // self.patch_size for side in sides_of(size))
        return values + tokens * self.width * self.depth * (self._like_ours.shape.mlp_ratio + 2)

    def _groups(self, crops: Sequence[Tensor]) -> Groups:
        size = self.patch_size
        return tuple((len(each), self._prefix + (each.shape[2] // size) * (each.shape[3] // size)) for each in crops)


def _why_not_plain(vit: Any) -> str | None:
    for layer, plain in ((vit.patch_embed, "PatchEmbed"), (vit.blocks[0], "Block")):
        if type(layer).__name__ != plain:
            return f"it has a {type(layer).__name__}"
    if type(attention := vit.blocks[0].attn).__name__ != "Attention":
        return f"it has a {type(attention).__name__}"
    if len(set(vit.patch_embed.patch_size)) > 1:
        return "its patches are not square"
    if any(name.endswith("running_mean") for name, _ in vit.named_buffers()):
        return "it is a ViT with batch norm"
    return None if vit.global_pool else "it does not pool its tokens"


def _tokens(vit: Any, images: Tensor, mask_token: Tensor, masks: Tensor | None) -> Tensor:
    """(crops, tokens, width). Unlike timm's own embedding, it masks patches before they get their positions."""
    embedding, size = vit.patch_embed, vit.patch_embed.patch_size[0]
    rows, columns = images.shape[2] // size, images.shape[3] // size
    # The convolution's stride is its size, so one matrix product gives the same, faster.
    cells = images.unflatten(3, (columns, size)).unflatten(2, (rows, size)).permute(0, 2, 4, 1, 3, 5)
    cells = cells.reshape(len(images), rows * columns, -1).to(mask_token.dtype)
    x = embedding.norm(nn.functional.linear(cells, embedding.proj.weight.flatten(1), embedding.proj.bias))
    if masks is not None:
        x = torch.where(masks[..., None], mask_token, x)
    learnt = [token for token in (vit.cls_token, vit.reg_token) if token is not None]
    prefix = torch.cat(learnt, 1) if learnt else x.new_empty(1, 0, x.shape[2])
    if vit.pos_embed is not None:
        first_patch = 0 if vit.no_embed_class else vit.num_prefix_tokens
        x = x + _resized(vit.pos_embed[0, first_patch:], embedding.grid_size, rows, columns)
        prefix = prefix + vit.pos_embed[:, :first_patch] if first_patch else prefix
    return torch.cat([prefix.expand(len(x), -1, -1), x], 1)


def _resized(table: Tensor, grid: tuple[int, int], rows: int, columns: int) -> Tensor:
    """(cells of the grid, width) → (rows × columns, width), as timm resizes it with `dynamic_img_size`."""
    if (rows, columns) == tuple(grid):
        return table
    cells = resize_matrix(rows, grid[0], 0.0, True, table.device) @ table.float().view(grid[0], -1)
    cells = resize_matrix(columns, grid[1], 0.0, True, table.device) @ cells.view(rows, grid[1], -1)
    return cells.flatten(0, 1).to(table.dtype)
