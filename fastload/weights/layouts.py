"""Our ViT in each library's layout: the table of their names, and what a table cannot say.

Our own tensors have the official names. No other file of this package knows what a ViT is made of.
"""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors, Translation
from fastload.models.blocks import swiglu_width
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViT, ViTSettings
from fastload.weights import position_tables, sizes, state_dicts
from fastload.weights.configs import Config
from fastload.weights.weights import Weights
from fastload.wording import counted, option


class Layout(NamedTuple):
    """Each key is our name, and its value is the library's."""

    settings: dict[str, str]  # These fields of ViTSettings have the same value there.
    tensors: dict[str, str]  # These are parts of names, and ^ marks a name's start.

    def config_of(self, vit: ViTSettings) -> dict[str, Any]:
        return {theirs: getattr(vit, ours) for ours, theirs in self.settings.items()}

    def require_agreement(self, config: Config, vit: ViTSettings) -> None:
        for key, value in self.config_of(vit).items():
            config.require_as_in_weights(key, value, *([[value, value]] if key == "patch_size" else []))

    def to_theirs(self, tensors: Tensors) -> Tensors:
        return _renamed(tensors, self.tensors)

    def to_ours(self, tensors: Tensors) -> Tensors:
        return _renamed(tensors, {theirs: ours for ours, theirs in self.tensors.items()})


_COMMON_SETTINGS = {"patch_size": "patch_size", "width": "embed_dim", "depth": "depth", "heads": "num_heads"}
_OFFICIAL = Layout(
    settings={
        **_COMMON_SETTINGS,
        "mlp_ratio": "mlp_ratio",
        "registers": "num_register_tokens",
        "position_offset": "interpolate_offset",
        "position_antialias": "interpolate_antialias",
    },
    tensors={},
)
_TIMM = Layout(settings={**_COMMON_SETTINGS, "registers": "reg_tokens"}, tensors={".w12.": ".fc1.", ".w3.": ".fc2."})
_TRANSFORMERS = Layout(
    settings={
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "patch_size": "patch_size",
        "registers": "num_register_tokens",
    },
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
_NOT_IN_TENSORS = {"heads", "position_offset", "position_antialias"}  # No tensor's shape shows these settings.
RESIZING_IN_TIMM: dict[str, Any] = {"position_offset": 0.0, "position_antialias": True}

SUPPORTED = (
    "fastload reads DINOv2 backbones under the official names, timm's or transformers', with or without a prefix or a "
    "classifier. It reads any other model of timm by its name, or from a folder with its config.json."
)
_HEADS = ("dino_head.", "ibot_head.", "head.", "linear_head.", "classifier.", "fc.")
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
_PATCH_FILTERS = "patch_embed.proj.weight"
_OFFICIAL_WIDTHS = (384, 768, 1024, 1536)  # At all of these widths, each head is 64 wide.

_DINOV2_IN_TIMM = re.compile(r"vit_(small|base|large|giant)_patch14(_reg4)?_dinov2")
_HEADS_IN_TIMM = {"small": 6, "base": 12, "large": 16, "giant": 24}
# With only these arguments, and `global_pool="token"`, timm's DINOv2 computes what our ViT does.
_PLAIN_IN_TIMM = {
    *_TIMM.settings.values(),
    *("img_size", "in_chans", "mlp_ratio", "num_classes", "init_values", "weight_init", "dynamic_img_size"),
    *("drop_rate", "pos_drop_rate", "patch_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"),
}
_PLAIN, _WITH_REGISTERS = "dinov2", "dinov2_with_registers"  # These are transformers' types of model.
# These concern only training, or the maps of features that a dense head is given.
HARMLESS_IN_TRANSFORMERS = {
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "layerscale_value", "use_mask_token"),
    *("out_features", "out_indices", "stage_names", "apply_layernorm", "reshape_hidden_states"),
}


class NoBackboneError(FastloadError):
    pass


# ---- Reading


def from_state(state: Any, origin: object, student: bool = False, **known: Any) -> Weights:
    """Finds a ViT in what a weights file holds, in any layout. `known` are those of its settings that are recorded."""
    everything = state_dicts.flattened(state)
    starts = (re.fullmatch(r"(|.*?\.)(embeddings\.)?cls_token", name) for name in everything)
    is_of_transformers = {start[1]: bool(start[2]) for start in starts if start}  # It has each backbone's prefix.
    if not is_of_transformers:
        raise _not_a_backbone(everything, origin)
    prefix = state_dicts.preferred(list(is_of_transformers), origin, student)
    tensors = {name.removeprefix(prefix): tensor for name, tensor in everything.items() if name.startswith(prefix)}
    tensors = {name: tensor.detach() for name, tensor in tensors.items() if not name.startswith(_HEADS)}
    if is_of_transformers[prefix]:
        tensors, known = _tensors_from_transformers(tensors), {"position_offset": 0.0} | known
    else:
        tensors = _tensors_from_official_or_timm(tensors)
    if not {"pos_embed", "blocks.0.ls1.gamma", "norm.weight"} <= tensors.keys():
        raise _not_a_backbone(everything, origin)
    # Only training uses the mask token, and it starts as zeros there too.
    tensors.setdefault("mask_token", tensors["cls_token"].new_zeros(1, tensors["cls_token"].shape[-1]))
    vit = _inferred(tensors, origin, known)
    require_fit(tensors, vit, origin)
    is_student = student and (len(is_of_transformers) > 1 or "student" in prefix)
    # Released tables are for 518 px, but the models were trained, and are evaluated, at 224.
    size = 224 if vit.position_grid == 37 else vit.table_size
    return Weights(vit, tensors, size, role="student" if is_student else "model")


def from_timm(name: str, arguments: Config, tensors: Tensors, origin: object) -> Weights | None:
    """None unless timm's model of that name and those arguments computes what our ViT does."""
    others = {key: value for key, value in (arguments.values | arguments.nulls).items() if key not in _PLAIN_IN_TIMM}
    dinov2 = _DINOV2_IN_TIMM.fullmatch(name.partition(".")[0])
    if not dinov2 or others not in ({}, {"global_pool": "token"}):
        return None
    heads = arguments.take("num_heads", PositiveInt, _HEADS_IN_TIMM[dinov2[1]])
    weights = from_state(tensors, origin, heads=heads, **RESIZING_IN_TIMM)
    _TIMM.require_agreement(arguments, _vit_of(weights))
    arguments.require_as_in_weights("in_chans", band_count(weights.tensors))
    # timm shows the released models at their table's 518 px, where `from_state` has chosen their training's 224.
    is_released = weights.image_size != _vit_of(weights).table_size and "img_size" not in arguments
    return replace(weights, trained_size=weights.image_size) if is_released else weights


def type_in_transformers(config: Config, origin: object) -> str:
    """Refuses all types but those of our ViT."""
    if (kind := config.take("model_type", str, "").replace("-", "_")) not in (_PLAIN, _WITH_REGISTERS):
        raise FastloadError(f"{origin} holds a model of the type {kind!r}. {SUPPORTED}")
    return kind


def from_transformers(kind: str, config: Config, tensors: Tensors, origin: object) -> Weights:
    if not config.take("qkv_bias", bool, True):
        matrices = [name for name in tensors if re.search(r"\.(query|key|value|[qkv]_proj)\.weight$", name)]
        tensors = tensors | {f"{name[:-6]}bias": torch.zeros_like(tensors[name][:, 0]) for name in matrices}
    known = {
        "heads": config.take("num_attention_heads", PositiveInt, 12),
        "mlp_ratio": config.take("mlp_ratio", PositiveFloat, 4),
        "position_offset": 0.0,
        "position_antialias": kind == _WITH_REGISTERS,
    }
    vit = _vit_of(weights := from_state(tensors, origin, **known))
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
    if vit.registers and kind == _PLAIN:
        raise config.refusal("model_type", f"The weights beside it have registers, which need {_WITH_REGISTERS!r}.")
    return weights


def band_count(tensors: Tensors) -> int:
    return tensors[_PATCH_FILTERS].shape[1]


def require_fit(tensors: Tensors, vit: ViTSettings, origin: object) -> None:
    with torch.device("meta"):
        expected = {name: tuple(tensor.shape) for name, tensor in ViT(vit, band_count(tensors)).state_dict().items()}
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
    result = _TRANSFORMERS.to_ours(tensors)
    for parts, whole in _PARTS_IN_TRANSFORMERS:
        for name in [name for name in result if parts[0] in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(other in result for other in names):
                result[name.replace(parts[0], whole)] = torch.cat([result.pop(other) for other in names])
    return result


def _inferred(tensors: Tensors, origin: object, known: dict[str, Any]) -> ViTSettings:
    """Reads the architecture off the tensors' shapes."""
    try:
        width, _, patch, _ = tensors[_PATCH_FILTERS].shape
        registers = tensors["register_tokens"].shape[1] if "register_tokens" in tensors else 0
        swiglu = "blocks.0.mlp.w3.weight" in tensors
        hidden = tensors[f"blocks.0.mlp.{'w3' if swiglu else 'fc2'}.weight"].shape[1]
        grid = math.isqrt(tensors["pos_embed"].shape[1] - 1)
    except (KeyError, ValueError, IndexError) as error:
        raise FastloadError(
            f"The ViT in {origin} lacks a tensor, or has it in another shape: {error}. {SUPPORTED}"
        ) from None
    if "heads" not in known and width not in _OFFICIAL_WIDTHS:
        raise FastloadError(
            f"{origin} does not say how many heads its width of {width} has. Name its whole folder, if it has "
            f"one. Otherwise give their number with {option('heads')}, or in training as the setting model.heads."
        )
    shape: dict[str, Any] = {
        "width": width,
        "depth": 1 + max(int(name.split(".")[1]) for name in tensors if re.match(r"blocks\.\d+\.", name)),
        "heads": width // 64,
        "patch_size": patch,
        "registers": registers,
        "ffn": "swiglu" if swiglu else "mlp",
        "mlp_ratio": _mlp_ratio(width, hidden, swiglu),
        "position_grid": grid,
        "position_offset": 0.0 if registers else 0.1,
        "position_antialias": bool(registers),
    }
    return ViTSettings(**shape | known)


def _mlp_ratio(width: int, hidden: int, is_swiglu: bool) -> float:
    """Finds a ratio from which the model's rounding gives exactly `hidden` units."""
    if is_swiglu and swiglu_width(4 * width) == hidden:
        return 4
    units = 1.5 * hidden if is_swiglu else hidden
    ratio = units / width
    return ratio if width * ratio >= units else math.nextafter(ratio, math.inf)


def _not_a_backbone(tensors: Tensors, origin: object) -> NoBackboneError:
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


# ---- Writing


def has_names(weights: Weights, library: str) -> bool:
    if isinstance(weights.architecture, ViTSettings):
        return True
    return library != "dinov2" and weights.architecture.translate(library, weights.tensors) is not None


def translate(weights: Weights, library: str) -> Translation:
    """The model must have names in that library. Architectures other than our ViT give their own."""
    if translation := weights.architecture.translate(library, weights.tensors):
        return translation
    translator = {"dinov2": _to_official, "timm": _to_timm, "huggingface": _to_transformers}[library]
    return translator(_vit_of(weights), weights.tensors, weights.sides)


def settings_not_in_tensors(weights: Weights) -> dict[str, Any] | None:
    """What `from_state` must be told, if the model is our ViT."""
    architecture = weights.architecture
    return architecture.model_dump(include=_NOT_IN_TENSORS) if isinstance(architecture, ViTSettings) else None


def outer_layers_in_timm(architecture: TimmArchitecture) -> dict[str, Any]:
    """Our ViT's are known here, so that exporting it does not need timm."""
    is_vit = _DINOV2_IN_TIMM.fullmatch(architecture.name)
    return {"first_conv": "patch_embed.proj", "classifier": "head"} if is_vit else architecture.outer_layers()


def _to_official(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    further = {"ffn_layer": "swiglufused" if vit.ffn == "swiglu" else "mlp", "in_chans": band_count(tensors)}
    config = {"img_size": vit.table_size, **_OFFICIAL.config_of(vit), **further, "init_values": 1.0, "block_chunks": 0}
    return Translation(tensors, config)


def _to_timm(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    tensors, note = _with_table_for(sides, vit, tensors, "timm", antialias=True)
    tensors = _TIMM.to_theirs(tensors)
    del tensors["mask_token"]
    if vit.registers:  # Then timm's table has no position for CLS, so that position is added to the token.
        tensors["reg_token"] = tensors.pop("register_tokens")
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    # Of timm's DINOv2 models only the giant has SwiGLU. The arguments override the rest of the shape.
    name = f"vit_{'giant' if vit.ffn == 'swiglu' else 'small'}_patch14{'_reg4' if vit.registers else ''}_dinov2"
    # The ratio is rounded up, because timm rounds the hidden width down.
    ratio = math.ceil(1e6 * len(tensors["blocks.0.mlp.fc1.bias"]) / vit.width + 0.5) / 1e6
    arguments = {"img_size": max(sides), **_TIMM.config_of(vit), "mlp_ratio": ratio, "num_classes": 0}
    arguments |= {} if sides[0] == sides[1] else {"dynamic_img_size": True}
    architecture = TimmArchitecture(name=name, arguments=arguments).for_bands(band_count(tensors))
    return Translation(tensors, architecture.model_dump(), (note,))


def _to_transformers(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    notes: tuple[str, ...] = ()
    if (vit.position_offset, vit.position_antialias) != (0, bool(vit.registers)):
        tensors, note = _with_table_for(sides, vit, tensors, "transformers", antialias=bool(vit.registers))
        notes = (note,)
    ratio = math.ceil(vit.mlp_ratio)
    config = {
        "architectures": ["Dinov2WithRegistersModel" if vit.registers else "Dinov2Model"],
        "model_type": _WITH_REGISTERS if vit.registers else _PLAIN,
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
    result = _TRANSFORMERS.to_theirs(_with_hidden_units(tensors, hidden))
    for name in [name for name in result if ".attn.qkv." in name]:
        for third, rows in zip(_THIRDS, result.pop(name).chunk(3), strict=True):
            result[name.replace(".attn.qkv.", third)] = rows
    return Translation(result, config, notes)


def _with_table_for(
    sides: tuple[int, int], vit: ViTSettings, tensors: Tensors, library: str, antialias: bool
) -> tuple[Tensors, str]:
    """Gives the library our ViT's positions at that size. They come with a note."""
    return tensors | {"pos_embed": position_tables.table_for(sides, tensors["pos_embed"], vit, antialias)}, (
        f"{library} resizes positions in its own way, so the table is stored for one size: features agree at "
        f"{sizes.as_given(sides)} px, and differ slightly at other sizes."
    )


def _with_hidden_units(tensors: Tensors, count: int) -> Tensors:
    """transformers takes only a whole MLP ratio. The units that fill it up have weights of zero, and change nothing."""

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


def _vit_of(weights: Weights) -> ViTSettings:
    assert isinstance(weights.architecture, ViTSettings)
    return weights.architecture


def _renamed(tensors: Tensors, parts: dict[str, str]) -> Tensors:
    def renamed(name: str) -> str:
        for old, new in parts.items():
            name = name.replace(old, new)
        return name

    return {renamed(f"^{name}")[1:]: tensor for name, tensor in tensors.items()}
