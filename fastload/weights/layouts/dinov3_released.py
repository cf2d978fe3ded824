"""DINOv3's ViTs in the .pth files that Meta released.

Such a file records neither its normalisation, which differs for the satellite models, nor its LayerNorm epsilon. Both
are known for the released models, and only a file's name says which of those it is.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors
from fastload.weights.layouts import dinov3, names
from fastload.weights.weights import Weights

PERIODS = "rope_embed.periods"
_FILE_NAME = re.compile(r"dinov3_vit\w+_pretrain_(lvd1689m|sat493m)")
_NORMALISATION: dict[str, dict[str, Any]] = {
    "lvd1689m": {},  # It has ImageNet's, which is the default of Weights.
    "sat493m": {"mean": (0.430, 0.411, 0.296), "std": (0.213, 0.156, 0.143)},
}


def read(tensors: Tensors, origin: object) -> Weights:
    release, periods = _FILE_NAME.match(Path(str(origin)).name), tensors[PERIODS].float().flatten()
    # The file's periods are rounded to bf16. Like timm and transformers, our ViT computes the exact ones.
    exact = dinov3.BASE ** (torch.arange(len(periods)) / len(periods))
    if not release or not len(periods) or not torch.allclose(periods, exact, rtol=0.01):
        problem = "its rotary periods are not the released ones" if release else "its name is not a released one"
        raise FastloadError(
            f"{origin} holds a DINOv3 under Meta's names, and {problem}. Such a file does not record all its settings, "
            "so fastload reads only the released ones, named like dinov3_vits16_pretrain_lvd1689m-08c60483.pth. Save "
            "any other with transformers or timm, and name that folder."
        )
    heads = tensors["cls_token"].shape[-1] // (4 * len(periods))  # Each period serves four channels of a head.
    weights = dinov3.from_our_names(_with_our_names(tensors), origin, {"heads": heads})
    return replace(weights, **_NORMALISATION[release[1]])


def _with_our_names(tensors: Tensors) -> Tensors:
    # Some models have a norm of their own for the CLS tokens of local crops, which only their training used.
    result = {name: each for name, each in tensors.items() if not name.startswith((PERIODS, "local_cls_norm."))}
    for name in [name for name in result if name.endswith(".qkv.bias") and f"{name}_mask" in result]:
        bias = result[name] * result.pop(f"{name}_mask")  # Meta's model applies this mask at every use.
        of_queries, of_keys, of_values = bias.tensor_split(3)
        result[name] = bias if of_keys.any() else torch.cat([of_queries, of_values])
    result = names.joined(result, (".mlp.w1.", ".mlp.w2."), ".mlp.w12.")
    return names.renamed(result, {"^storage_tokens": "^register_tokens"})
