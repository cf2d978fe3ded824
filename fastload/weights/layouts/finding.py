"""Finding a ViT among the tensors of a file, or saying what the file holds in its place."""

import re
from typing import Any, NamedTuple

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors
from fastload.weights import state_dicts
from fastload.wording import counted

SUPPORTED = (
    "fastload reads DINOv2 backbones under the official names, timm's or transformers', with or without a prefix or a "
    "classifier. It reads DINOv3, and any other model of timm, by its name or from a folder with its config.json."
)
_HEADS = ("dino_head.", "ibot_head.", "head.", "linear_head.", "classifier.", "fc.")
# Each key is part of a tensor's name, and its value says what a file with that tensor holds. The first match counts.
_OTHER_MODELS = {
    "flat_param": "one rank's shard of the official trainer's checkpoint; use its eval/*/teacher_checkpoint.pth",
    "lora_": "a LoRA adapter; merge it into its model first",
    "rope": "a ViT with rotary positions, such as DINOv3",
    "storage_tokens": "a ViT with rotary positions, such as DINOv3",
    "embeddings.patch_embeddings.weight": "a ViT with rotary positions, such as DINOv3",
    "gamma_1": "a ViT of another family, such as DINOv3, EVA or BEiT",
    "fc_norm.": "a ViT that pools its patches, where DINOv2 uses its CLS token",
    "text_model.": "an image and text model, such as CLIP",
    "visual.": "an image and text model, such as CLIP",
    "running_mean": "a convolutional network, such as a ResNet",
}


class NoBackboneError(FastloadError):
    pass


class Found(NamedTuple):
    tensors: Tensors  # These have the file's own names, without the backbone's prefix. No head is among them.
    is_of_transformers: bool
    is_student: bool


def vit_in(state: Any, origin: object, student: bool = False) -> Found:
    """With `student`, the weights that learn are taken where the file also has their average."""
    everything = state_dicts.flattened(state)
    starts = (re.fullmatch(r"(|.*?\.)(embeddings\.)?cls_token", name) for name in everything)
    is_of_transformers = {start[1]: bool(start[2]) for start in starts if start}  # It has each backbone's prefix.
    if not is_of_transformers:
        raise not_a_backbone(everything, origin)
    prefix = state_dicts.preferred(list(is_of_transformers), origin, student)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in everything.items() if name.startswith(prefix)}
    tensors = {name: tensor.detach() for name, tensor in tensors.items() if not name.startswith(_HEADS)}
    is_student = student and (len(is_of_transformers) > 1 or "student" in prefix)
    return Found(tensors, is_of_transformers[prefix], is_student)


def not_a_backbone(tensors: Tensors, origin: object) -> NoBackboneError:
    what = next((text for part, text in _OTHER_MODELS.items() if any(part in name for name in tensors)), None)
    if what is None and any(name.endswith("cls_token") for name in tensors):
        has_scales = any(re.search(r"ls1\.gamma|layer_scale1", name) for name in tensors)
        what = "only a part of a ViT" if has_scales else "a ViT without DINOv2's layer scales, such as DINO or MAE"
    if what is None:
        what = (
            f"{counted(len(tensors), 'tensor')} such as {next(iter(tensors))!r}, and no CLS token"
            if tensors
            else "no tensors"
        )
    return NoBackboneError(f"{origin} holds {what}. {SUPPORTED}")
