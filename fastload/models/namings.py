"""Finding a backbone among a file's tensors, and translating between the official names and other libraries'."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastload.errors import FastloadError

Tensors = dict[str, Tensor]

SUPPORTED = (
    "fastload reads DINOv2 backbones under the official names, timm's or transformers', with or without a prefix or a "
    "classifier. It reads any other model of timm by its name, or from a folder with its config.json."
)
_HUGGING_FACE = {
    "cls_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "register_tokens": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm.": "layernorm.",
    "blocks.": "encoder.layer.",
}
_HUGGING_FACE_IN_BLOCK = {
    ".attn.proj.": ".attention.output.dense.",
    ".ls1.gamma": ".layer_scale1.lambda1",
    ".ls2.gamma": ".layer_scale2.lambda1",
    ".mlp.w12.": ".mlp.weights_in.",
    ".mlp.w3.": ".mlp.weights_out.",
}
_THIRDS = [f".attention.attention.{third}." for third in ("query", "key", "value")]
# Newer versions of transformers rename and split layers on loading, and a state dict has those names.
_HUGGING_FACE_IN_MEMORY = {".attention.o_proj.": ".attn.proj.", ".mlp.down_proj.": ".mlp.w3."}
_JOINED = (
    (_THIRDS, ".attn.qkv."),
    ([f".attention.{third}_proj." for third in "qkv"], ".attn.qkv."),
    ([".mlp.gate_proj.", ".mlp.up_proj."], ".mlp.w12."),
)
_TIMM_SWIGLU = {".w12.": ".fc1.", ".w3.": ".fc2."}
_HEADS = ("dino_head.", "ibot_head.", "head.", "linear_head.", "classifier.", "fc.")
# Of a trainer's checkpoint, timm loads the first of these parts that it has. So the averaged weights win.
_PARTS_IN_TIMM = ("state_dict_ema", "model_ema", "state_dict", "model")
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Each key is part of a tensor's name, and its value says what a file with that tensor holds. The first match counts.
_OTHER_MODELS = {
    "flat_param": "one rank's shard of the official trainer's checkpoint; use its eval/*/teacher_checkpoint.pth",
    "lora_": "a LoRA adapter; merge it into its model first",
    "rope": "a ViT with rotary positions, such as DINOv3",
    "storage_tokens": "a ViT with rotary positions, such as DINOv3",
    "gamma_1": "a ViT of another family, such as DINOv3, EVA or BEiT",
    "fc_norm.": "a ViT that pools its patches, where DINOv2 uses its CLS token",
    "text_model.": "an image and text model, such as CLIP",
    "visual.": "an image and text model, such as CLIP",
    "running_mean": "a convolutional network, such as a ResNet",
}


class Backbone(NamedTuple):
    tensors: Tensors  # They have the official names.
    is_hugging_face: bool
    role: str


class NoBackboneError(FastloadError):
    pass


def model_in(state: Any) -> Tensors:
    """Gives the tensors that timm would load from a file that holds `state`, whatever the model is."""
    parts = (state.get(part) for part in _PARTS_IN_TIMM) if isinstance(state, Mapping) else ()
    tensors = next(filter(None, map(_flattened, parts)), None) or _flattened(state)
    return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}


def find_backbone(state: Any, origin: object, student: bool = False) -> Backbone:
    """`state` is what a weights file holds. A teacher or an average is taken, or with `student` what it follows."""
    everything = _flattened(state)
    starts = (re.fullmatch(r"(|.*?\.)(embeddings\.)?cls_token", name) for name in everything)
    prefixes = {start[1]: bool(start[2]) for start in starts if start}
    if not prefixes:
        raise not_a_backbone(everything, origin)
    prefix = _preferred(list(prefixes), origin, student)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in everything.items() if name.startswith(prefix)}
    tensors = {name: tensor.detach() for name, tensor in tensors.items() if not name.startswith(_HEADS)}
    tensors = _from_hugging_face(tensors) if prefixes[prefix] else _from_timm(_without_chunks(tensors))
    if not {"pos_embed", "blocks.0.ls1.gamma", "norm.weight"} <= tensors.keys():
        raise not_a_backbone(everything, origin)
    # Only training uses the mask token, and it starts as zeros there too.
    tensors.setdefault("mask_token", tensors["cls_token"].new_zeros(1, tensors["cls_token"].shape[-1]))
    is_student = student and (len(prefixes) > 1 or "student" in prefix)
    return Backbone(tensors, prefixes[prefix], "student" if is_student else "model")


def not_a_backbone(tensors: Tensors, origin: object) -> NoBackboneError:
    what = next((text for part, text in _OTHER_MODELS.items() if any(part in name for name in tensors)), None)
    if what is None and any(name.endswith("cls_token") for name in tensors):
        has_scales = any(re.search(r"ls1\.gamma|layer_scale1", name) for name in tensors)
        what = "only a part of a ViT" if has_scales else "a ViT without DINOv2's layer scales, such as DINO or MAE"
    if what is None:
        what = (
            f"{len(tensors):,} tensors such as {next(iter(tensors))!r}, and no CLS token" if tensors else "no tensors"
        )
    return NoBackboneError(f"{origin} holds {what}. {SUPPORTED}")


def to_hugging_face(tensors: Tensors) -> Tensors:
    result = {_renamed(name, _HUGGING_FACE, _HUGGING_FACE_IN_BLOCK): tensor for name, tensor in tensors.items()}
    for name in [name for name in result if ".attn.qkv." in name]:
        for third, rows in zip(_THIRDS, result.pop(name).chunk(3), strict=True):
            result[name.replace(".attn.qkv.", third)] = rows
    return result


def to_timm(tensors: Tensors) -> Tensors:
    result = {_renamed(name, {}, _TIMM_SWIGLU): tensor for name, tensor in tensors.items() if name != "mask_token"}
    # With registers, timm's table has no position for CLS, so that position is added to the token.
    if "register_tokens" in result:
        result["reg_token"] = result.pop("register_tokens")
        result["cls_token"] = result["cls_token"] + result["pos_embed"][:, :1]
        result["pos_embed"] = result["pos_embed"][:, 1:]
    return result


def _flattened(state: Any) -> Tensors:
    """Names each tensor by the keys that lead to it."""
    tensors, waiting, seen = {}, deque([("", state)]), set()
    while waiting:
        prefix, value = waiting.popleft()
        if isinstance(value, Tensor):
            tensors[_WRAPPERS.sub("", prefix).removesuffix(".")] = value
        elif isinstance(value, Mapping) and id(value) not in seen:  # A dict may hold itself.
            seen.add(id(value))
            waiting += ((f"{prefix}{key}.", each) for key, each in value.items() if isinstance(key, str | int))
    return tensors


def _preferred(prefixes: list[str], origin: object, student: bool) -> str:
    parts = [rf"{part}\." for part in _PARTS_IN_TIMM if not (student and "ema" in part)]
    for pattern in (".*student" if student else ".*teacher", *parts):
        prefixes = [prefix for prefix in prefixes if re.match(pattern, prefix)] or prefixes
        if len(prefixes) == 1:
            return prefixes[0]
    raise FastloadError(
        f"{origin} holds several backbones, under {', '.join(map(repr, prefixes))}. Save the one to use by itself."
    )


def _without_chunks(tensors: Tensors) -> Tensors:
    """The official trainer groups blocks for FSDP, as blocks.CHUNK.NUMBER."""
    return {re.sub(r"^blocks\.\d+\.(\d+\.)", r"blocks.\1", name): tensor for name, tensor in tensors.items()}


def _from_timm(tensors: Tensors) -> Tensors:
    """timm has the official names, except for registers and SwiGLU."""
    first, second = (tensors.get(f"blocks.0.mlp.fc{number}.weight") for number in (1, 2))
    if first is not None and second is not None and len(first) == 2 * second.shape[-1]:
        tensors = {_renamed(name, {}, _inverted(_TIMM_SWIGLU)): tensor for name, tensor in tensors.items()}
    if "reg_token" in tensors and "pos_embed" in tensors:
        table, tensors["register_tokens"] = tensors["pos_embed"], tensors.pop("reg_token")
        # In timm, CLS's position is already added to its token, so its entry here is zero.
        tensors["pos_embed"] = torch.cat([torch.zeros_like(table[:, :1]), table], 1)
    return tensors


def _from_hugging_face(tensors: Tensors) -> Tensors:
    in_block = _inverted(_HUGGING_FACE_IN_BLOCK) | _HUGGING_FACE_IN_MEMORY
    result = {_renamed(name, _inverted(_HUGGING_FACE), in_block): tensor for name, tensor in tensors.items()}
    for parts, whole in _JOINED:
        for name in [name for name in result if parts[0] in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(other in result for other in names):
                result[name.replace(parts[0], whole)] = torch.cat([result.pop(other) for other in names])
    return result


def _inverted(table: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in table.items()}


def _renamed(name: str, starts: dict[str, str], parts: dict[str, str]) -> str:
    name = next((new + name[len(old) :] for old, new in starts.items() if name.startswith(old)), name)
    return next((name.replace(old, new) for old, new in parts.items() if old in name), name)
