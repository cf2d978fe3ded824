"""What the shapes of a ViT's tensors say. The tensors here have our names."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors
from fastload.models.blocks import swiglu_width
from fastload.models.vit import ViT, ViTSettings
from fastload.weights.layouts.finding import SUPPORTED
from fastload.weights.weights import Weights
from fastload.wording import counted

_PATCH_FILTERS = "patch_embed.proj.weight"


def vit_of(weights: Weights) -> ViTSettings:
    assert isinstance(weights.architecture, ViTSettings)
    return weights.architecture


def band_count(tensors: Tensors) -> int:
    return tensors[_PATCH_FILTERS].shape[1]


def hidden_units(tensors: Tensors) -> int:
    last = "blocks.0.mlp.w3.weight" if "blocks.0.mlp.w3.weight" in tensors else "blocks.0.mlp.fc2.weight"
    return tensors[last].shape[1]


def settings_shown_by(tensors: Tensors, origin: object) -> dict[str, Any]:
    """The fields of ViTSettings that can be read off the shapes, whatever the positions are."""
    try:
        width, _, patch, _ = tensors[_PATCH_FILTERS].shape
        registers = tensors["register_tokens"].shape[1] if "register_tokens" in tensors else 0
        hidden = hidden_units(tensors)
    except (KeyError, ValueError, IndexError) as error:
        raise FastloadError(
            f"The ViT in {origin} lacks a tensor, or has it in another shape: {error}. {SUPPORTED}"
        ) from None
    is_swiglu = "blocks.0.mlp.w3.weight" in tensors
    return {
        "width": width,
        "depth": 1 + max(int(name.split(".")[1]) for name in tensors if re.match(r"blocks\.\d+\.", name)),
        "patch_size": patch,
        "registers": registers,
        "ffn": "swiglu" if is_swiglu else "mlp",
        "mlp_ratio": _mlp_ratio(width, hidden, is_swiglu),
    }


def _mlp_ratio(width: int, hidden: int, is_swiglu: bool) -> float:
    """Finds a ratio from which the model's rounding gives exactly `hidden` units."""
    if is_swiglu and swiglu_width(4 * width) == hidden:
        return 4
    units = 1.5 * hidden if is_swiglu else hidden
    ratio = units / width
    return ratio if width * ratio >= units else math.nextafter(ratio, math.inf)


def mlp_ratio_in_timm(outputs: int, width: int) -> float:
    """The ratio for a layer with that many outputs. It is rounded up, because timm rounds the outputs down."""
    return math.ceil(1e6 * outputs / width + 0.5) / 1e6


def with_mask_token(tensors: Tensors) -> Tensors:
    """Some files lack it. Only training uses it, and it starts as zeros there too."""
    return {"mask_token": tensors["cls_token"].new_zeros(1, tensors["cls_token"].shape[-1])} | tensors


def with_hidden_units(tensors: Tensors, count: int) -> Tensors:
    """Fills each feed-forward branch up to `count` units. The new ones have weights of zero, and change no feature."""

    def filled(tensor: Tensor, axis: int) -> Tensor:
        return F.pad(tensor.movedim(axis, -1), (0, count - tensor.shape[axis])).movedim(-1, axis)

    result = dict(tensors)
    for name, tensor in tensors.items():
        if ".mlp.fc1." in name:
            result[name] = filled(tensor, 0)
        elif ".mlp.w12." in name:  # The gates come first, and then the values.
            result[name] = torch.cat([filled(half, 0) for half in tensor.chunk(2)])
        elif name.endswith((".mlp.fc2.weight", ".mlp.w3.weight")):
            result[name] = filled(tensor, 1)
    return result


def require_fit(tensors: Tensors, vit: ViTSettings, origin: object) -> None:
    with torch.device("meta"):
        require_same_shapes(tensors, ViT(vit, band_count(tensors)), origin)


def require_same_shapes(tensors: Tensors, module: nn.Module, origin: object) -> None:
    expected = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    problems = [
        f"  {name}: {found.get(name, 'missing')}, where the model has {expected.get(name, 'no such tensor')}"
        for name in sorted(expected | found)
        if expected.get(name) != found.get(name)
    ]
    if problems:
        raise FastloadError(
            f"{origin} does not match the model in {counted(len(problems), 'tensor')}:", *problems[:8], SUPPORTED
        )
