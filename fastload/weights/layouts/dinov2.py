"""Our ViT with a position table, as DINOv2 in the official code, timm and transformers."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors, Translation
from fastload.models.blocks import swiglu_width
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.weights import sizes
from fastload.weights.configs import Config
from fastload.weights.layouts import finding, names, position_tables, shapes
from fastload.weights.layouts.names import Layout
from fastload.weights.layouts.shapes import band_count, vit_of
from fastload.weights.weights import Weights
from fastload.wording import option

_OFFICIAL = Layout(
    settings={
        **names.COMMON_SETTINGS,
        "mlp_ratio": "mlp_ratio",
        "registers": "num_register_tokens",
        "position_offset": "interpolate_offset",
        "position_antialias": "interpolate_antialias",
    },
    tensors={},
)
_TIMM = Layout(
    settings={**names.COMMON_SETTINGS, "registers": "reg_tokens"}, tensors={".w12.": ".fc1.", ".w3.": ".fc2."}
)
_TRANSFORMERS = Layout(
    settings=names.SETTINGS_IN_TRANSFORMERS,
    tensors={
        "^cls_token": "^embeddings.cls_token",
        "^mask_token": "^embeddings.mask_token",
        "^register_tokens": "^embeddings.register_tokens",
        "^pos_embed": "^embeddings.position_embeddings",
        "^patch_embed.proj": "^embeddings.patch_embeddings.projection",
        "^norm.": "^layernorm.",
        "^blocks.": "^encoder.layer.",
        ".attn.proj.": ".attention.output.dense.",
        ".ls1.gamma": ".layer_scale1.lambda1",
        ".ls2.gamma": ".layer_scale2.lambda1",
        ".mlp.w12.": ".mlp.weights_in.",
        ".mlp.w3.": ".mlp.weights_out.",
    },
)
_THIRDS = [f".attention.attention.{third}." for third in ("query", "key", "value")]
# Newer versions of transformers rename and split layers on loading, and a state dict has those names too.
_PARTS_IN_TRANSFORMERS = (
    (_THIRDS, ".attn.qkv."),
    ([f".attention.{third}_proj." for third in "qkv"], ".attn.qkv."),
    ([".attention.o_proj."], ".attn.proj."),
    ([".mlp.gate_proj.", ".mlp.up_proj."], ".mlp.w12."),
    ([".mlp.down_proj."], ".mlp.w3."),
)
NOT_IN_TENSORS = {"heads", "position_offset", "position_antialias"}  # No tensor's shape shows these settings.
RESIZING_IN_TIMM: dict[str, Any] = {"position_offset": 0.0, "position_antialias": True}
_OFFICIAL_WIDTHS = (384, 768, 1024, 1536)  # At all of these widths, each head is 64 wide.

NAME_IN_TIMM = re.compile(r"vit_(small|base|large|giant)_patch14(_reg4)?_dinov2")
_HEADS_IN_TIMM = {"small": 6, "base": 12, "large": 16, "giant": 24}
# With only these arguments, and `global_pool="token"`, timm's DINOv2 computes what our ViT does.
_PLAIN_IN_TIMM = {*_TIMM.settings.values(), *names.PLAIN_IN_TIMM, "weight_init"}
PLAIN, WITH_REGISTERS = "dinov2", "dinov2_with_registers"  # These are transformers' types of model.
_HARMLESS_IN_TRANSFORMERS = {
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "layerscale_value", "use_mask_token"),
    *names.FOR_DENSE_HEADS,
}


# ---- Reading


def from_found(found: finding.Found, origin: object, **known: Any) -> Weights:
    """Takes any of the layouts. `known` are those of its settings that are recorded."""
    if found.is_of_transformers:
        tensors, known = _tensors_from_transformers(found.tensors), {"position_offset": 0.0} | known
    else:
        tensors = _tensors_from_official_or_timm(found.tensors)
    if not {"pos_embed", "blocks.0.ls1.gamma", "norm.weight"} <= tensors.keys():
        raise finding.not_a_backbone(found.tensors, origin)
    tensors = shapes.with_mask_token(tensors)
    vit = _inferred(tensors, origin, known)
    shapes.require_fit(tensors, vit, origin)
    # Released tables are for 518 px, but the models were trained, and are evaluated, at 224.
    size = 224 if vit.position_grid == 37 else vit.table_size
    return Weights(vit, tensors, size, role="student" if found.is_student else "model")


def from_timm(name: str, arguments: Config, tensors: Tensors, origin: object) -> Weights | None:
    """None unless timm's model of that name and those arguments computes what our ViT does."""
    others = {key: value for key, value in (arguments.values | arguments.nulls).items() if key not in _PLAIN_IN_TIMM}
    dinov2 = NAME_IN_TIMM.fullmatch(name.partition(".")[0])
    if not dinov2 or others not in ({}, {"global_pool": "token"}):
        return None
    heads = arguments.take("num_heads", PositiveInt, _HEADS_IN_TIMM[dinov2[1]])
    weights = from_found(finding.vit_in(tensors, origin), origin, heads=heads, **RESIZING_IN_TIMM)
    _TIMM.require_agreement(arguments, vit_of(weights))
    arguments.require_as_in_weights("in_chans", band_count(weights.tensors))
    # timm shows the released models at their table's 518 px, where `from_found` has chosen their training's 224.
    is_released = weights.image_size != vit_of(weights).table_size and "img_size" not in arguments
    return replace(weights, trained_size=weights.image_size) if is_released else weights


def from_transformers(kind: str, config: Config, tensors: Tensors, origin: object) -> Weights:
    if not config.take("qkv_bias", bool, True):
        matrices = [name for name in tensors if re.search(r"\.(query|key|value|[qkv]_proj)\.weight$", name)]
        tensors = tensors | {f"{name[:-6]}bias": torch.zeros_like(tensors[name][:, 0]) for name in matrices}
    known = {
        "heads": config.take("num_attention_heads", PositiveInt, 12),
        "mlp_ratio": config.take("mlp_ratio", PositiveFloat, 4),
        "position_offset": 0.0,
        "position_antialias": kind == WITH_REGISTERS,
    }
    vit = vit_of(weights := from_found(finding.vit_in(tensors, origin), origin, **known))
    config.require("hidden_act", "gelu", "gelu_python")
    config.require("layer_norm_eps", vit.norm_eps)
    config.require("pruned_heads", {})
    config.require("head_dim", vit.width // vit.heads)
    config.require("interpolate_offset", vit.position_offset)
    config.require("interpolate_antialias", vit.position_antialias)
    _TRANSFORMERS.require_agreement(config, vit)
    config.require_as_in_weights("num_channels", band_count(weights.tensors))
    config.require_as_in_weights("use_swiglu_ffn", vit.ffn == "swiglu")
    sides = range(vit.table_size, vit.table_size + vit.patch_size)  # What is left beside the last patch is not used.
    config.require_as_in_weights("image_size", *sides, *([side, side] for side in sides))
    if vit.registers and kind == PLAIN:
        raise config.refusal("model_type", f"The weights beside it have registers, which need {WITH_REGISTERS!r}.")
    config.pass_over(_HARMLESS_IN_TRANSFORMERS)
    return weights


def _tensors_from_official_or_timm(tensors: Tensors) -> Tensors:
    """timm has the official names, except for registers and SwiGLU."""
    # The official trainer groups blocks for FSDP, as blocks.CHUNK.NUMBER.
    tensors = {re.sub(r"^blocks\.\d+\.(\d+\.)", r"blocks.\1", name): tensor for name, tensor in tensors.items()}
    first, second = (tensors.get(f"blocks.0.mlp.fc{number}.weight") for number in (1, 2))
    if first is not None and second is not None and len(first) == 2 * second.shape[-1]:
        tensors = _TIMM.to_ours(tensors)
    if "reg_token" in tensors and "pos_embed" in tensors:
        table, tensors["register_tokens"] = tensors["pos_embed"], tensors.pop("reg_token")
        # In timm, CLS's position is already added to its token, so its entry here is zero.
        tensors["pos_embed"] = torch.cat([torch.zeros_like(table[:, :1]), table], 1)
    return tensors


def _tensors_from_transformers(tensors: Tensors) -> Tensors:
    tensors = _TRANSFORMERS.to_ours(tensors)
    for parts, whole in _PARTS_IN_TRANSFORMERS:
        tensors = names.joined(tensors, parts, whole)
    return tensors


def _inferred(tensors: Tensors, origin: object, known: dict[str, Any]) -> ViTSettings:
    """What is not `known` and not shown by the tensors is as in the released models."""
    shown = shapes.settings_shown_by(tensors, origin)
    width, registers = shown["width"], shown["registers"]
    if "heads" not in known and width not in _OFFICIAL_WIDTHS:
        raise FastloadError(
            f"{origin} does not say how many heads its width of {width} has. Name its whole folder, if it has "
            f"one. Otherwise give their number with {option('heads')}, or in training as the setting model.heads."
        )
    as_released: dict[str, Any] = {
        "heads": width // 64,
        "position_offset": 0.0 if registers else 0.1,
        "position_antialias": bool(registers),
    }
    shown["position_grid"] = math.isqrt(max(tensors["pos_embed"].numel() // width - 1, 1))
    return ViTSettings(**shown | as_released | known)


# ---- Writing


def to_official(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    further = {"ffn_layer": "swiglufused" if vit.ffn == "swiglu" else "mlp", "in_chans": band_count(tensors)}
    config = {"img_size": vit.table_size, **_OFFICIAL.config_of(vit), **further, "init_values": 1.0, "block_chunks": 0}
    return Translation(tensors, config)


def to_timm(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    tensors, note = _with_table_for(sides, vit, tensors, "timm", antialias=True)
    tensors = _TIMM.to_theirs(tensors)
    del tensors["mask_token"]
    if vit.registers:  # Then timm's table has no position for CLS, so that position is added to the token.
        tensors["reg_token"] = tensors.pop("register_tokens")
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    # Of timm's DINOv2 models only the giant has SwiGLU. The arguments override the rest of the shape.
    name = f"vit_{'giant' if vit.ffn == 'swiglu' else 'small'}_patch14{'_reg4' if vit.registers else ''}_dinov2"
    ratio = shapes.mlp_ratio_in_timm(len(tensors["blocks.0.mlp.fc1.bias"]), vit.width)
    arguments = {"img_size": max(sides), **_TIMM.config_of(vit), "mlp_ratio": ratio, "num_classes": 0}
    arguments |= {} if sides[0] == sides[1] else {"dynamic_img_size": True}
    architecture = TimmArchitecture(name=name, arguments=arguments).for_bands(band_count(tensors))
    return Translation(tensors, architecture.model_dump(), (note,))


def to_transformers(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    notes: tuple[str, ...] = ()
    if (vit.position_offset, vit.position_antialias) != (0, bool(vit.registers)):
        tensors, note = _with_table_for(sides, vit, tensors, "transformers", antialias=bool(vit.registers))
        notes = (note,)
    ratio = math.ceil(vit.mlp_ratio)  # transformers takes only a whole ratio.
    config = {
        "architectures": ["Dinov2WithRegistersModel" if vit.registers else "Dinov2Model"],
        "model_type": WITH_REGISTERS if vit.registers else PLAIN,
        # The plain type has no key for registers.
        **{key: value for key, value in _TRANSFORMERS.config_of(vit).items() if value},
        "mlp_ratio": ratio,
        "use_swiglu_ffn": vit.ffn == "swiglu",
        "hidden_act": "gelu",
        "layer_norm_eps": vit.norm_eps,
        "image_size": math.isqrt(tensors["pos_embed"].shape[1] - 1) * vit.patch_size,
        "num_channels": band_count(tensors),
    }
    hidden = swiglu_width(ratio * vit.width) if vit.ffn == "swiglu" else ratio * vit.width
    tensors = _TRANSFORMERS.to_theirs(shapes.with_hidden_units(tensors, hidden))
    return Translation(names.split(tensors, ".attn.qkv.", _THIRDS), config, notes)


def _with_table_for(
    sides: tuple[int, int], vit: ViTSettings, tensors: Tensors, library: str, antialias: bool
) -> tuple[Tensors, str]:
    """Gives the library our ViT's positions at that size. They come with a note."""
    return tensors | {"pos_embed": position_tables.table_for(sides, tensors["pos_embed"], vit, antialias)}, (
        f"{library} resizes positions in its own way, so the table is stored for one size: features agree at "
        f"{sizes.as_given(sides)} px, and differ slightly at other sizes."
    )
