"""Our ViT with rotary positions, as DINOv3 in timm and transformers."""

import re
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt

from fastload.errors import UsageError
from fastload.loader.augment.views import scaled
from fastload.models.architecture import Tensors, Translation
from fastload.models.blocks import swiglu_width
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.weights import sizes
from fastload.weights.configs import Config, Positive, Side
from fastload.weights.layouts import finding, names, shapes
from fastload.weights.layouts.names import Layout
from fastload.weights.layouts.shapes import band_count, vit_of
from fastload.weights.weights import Weights
from fastload.wording import option

NOT_IN_TENSORS = {"heads", "positions", "rotary_base", "rotary_norm_eps"}  # No tensor's shape shows these settings.
_Base = Annotated[Positive, Field(gt=1)]
BASE, _NORM_EPS, _SIZE = 100.0, 1e-5, 224  # These are the released models', and both libraries' defaults.

NAME_IN_TIMM = re.compile(r"vit_(tiny|small|base|large|huge|7b)(_plus)?_patch16_dinov3(_qkvb)?")
_HEADS_IN_TIMM = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 20, "7b": 32}
_TIMM = Layout(
    settings={**names.COMMON_SETTINGS, "registers": "num_reg_tokens", "rotary_base": "rope_temperature"},
    tensors={"^register_tokens": "^reg_token", ".ls1.gamma": ".gamma_1", ".ls2.gamma": ".gamma_2"},
)
_GATE_IN_TIMM, _BIASES_IN_TIMM = (".mlp.fc1_g.", ".mlp.fc1_x."), (".attn.q_bias", ".attn.v_bias")
# With only these arguments, timm's DINOv3 gives the tokens that our ViT does. The tensors show which biases it has.
_PLAIN_IN_TIMM = {
    *_TIMM.settings.values(),
    *names.PLAIN_IN_TIMM,
    *("global_pool", "qkv_bias", "attn_type", "rope_rescale_coords", "rope_shift_coords", "rope_jitter_coords"),
}

TYPE = "dinov3_vit"  # This is transformers' type of model.
_TRANSFORMERS = Layout(
    settings={**names.SETTINGS_IN_TRANSFORMERS, "rotary_base": "rope_theta", "rotary_norm_eps": "layer_norm_eps"},
    tensors={
        "^cls_token": "^embeddings.cls_token",
        "^mask_token": "^embeddings.mask_token",
        "^register_tokens": "^embeddings.register_tokens",
        "^patch_embed.proj.": "^embeddings.patch_embeddings.",
        "^blocks.": "^layer.",
        ".attn.proj.": ".attention.o_proj.",
        ".ls1.gamma": ".layer_scale1.lambda1",
        ".ls2.gamma": ".layer_scale2.lambda1",
    },
)
_PLAIN_MLP = {".mlp.fc1.": ".mlp.up_proj.", ".mlp.fc2.": ".mlp.down_proj."}
_GATE_IN_TRANSFORMERS = (".mlp.gate_proj.", ".mlp.up_proj.")
# Each key of the configuration says whether the layers with that part in their names have a bias.
_BIAS_KEYS = {
    "query_bias": ".q_proj.",
    "key_bias": ".k_proj.",
    "value_bias": ".v_proj.",
    "proj_bias": ".o_proj.",
    "mlp_bias": ".mlp.",
}
_HARMLESS_IN_TRANSFORMERS = {
    *("attention_dropout", "drop_path_rate", "layerscale_value", "return_class_token"),
    *("pos_embed_shift", "pos_embed_jitter", "pos_embed_rescale"),
    *names.FOR_DENSE_HEADS,
}


def from_our_names(tensors: Tensors, origin: object, known: dict[str, Any]) -> Weights:
    """`known` has the number of heads, and any other setting of NOT_IN_TENSORS that is not the released models'."""
    tensors, shown = shapes.with_mask_token(tensors), shapes.settings_shown_by(tensors, origin)
    if shown["ffn"] == "swiglu":  # Our SwiGLU's width is a multiple of 8, and transformers' need not be.
        units = swiglu_width(int(shown["width"] * shown["mlp_ratio"]))
        tensors = shapes.with_hidden_units(tensors, units) if units > shapes.hidden_units(tensors) else tensors
    bias = tensors.get("blocks.0.attn.qkv.bias")
    kind = "none" if bias is None else "qv" if bias.numel() == 2 * shown["width"] else "qkv"
    shown |= {"positions": "rotary", "rotary_qkv_bias": kind}
    vit = ViTSettings(**shown | known)
    shapes.require_fit(tensors, vit, origin)
    return Weights(vit, tensors, max(_SIZE // vit.patch_size, 1) * vit.patch_size)


# ---- timm


def from_timm(name: str, arguments: Config, tensors: Tensors, origin: object, is_from_a_run: bool) -> Weights | None:
    """None unless our ViT stands for timm's model of that name and those arguments.

    DINOv3's vector is its CLS token, but by default timm averages the patches, and writes that into every folder that
    it saves. Such a model still becomes our ViT, unless a classifier or one of our runs has learnt on that average.
    """
    match = NAME_IN_TIMM.fullmatch(name.partition(".")[0])
    if not match or not arguments.values.keys() <= _PLAIN_IN_TIMM or "blocks.0.gamma_1" not in tensors:
        return None
    pooling = arguments.take("global_pool", str, "avg")
    is_only_the_default = pooling == "avg" and not is_from_a_run and "head.weight" not in tensors
    if (pooling != "token" and not is_only_the_default) or arguments.take("attn_type", str, "eva") not in (
        "eva",
        "rope",
    ):
        return None
    known = {
        "heads": arguments.take("num_heads", PositiveInt, _HEADS_IN_TIMM[match[1]]),
        "rotary_base": arguments.take("rope_temperature", _Base, BASE),
    }
    weights = from_names_of_timm(finding.vit_in(tensors, origin).tensors, origin, known)
    _TIMM.require_agreement(arguments, vit_of(weights))
    arguments.require_as_in_weights("in_chans", band_count(weights.tensors))
    note = f"The vectors of {name} are its CLS tokens, as DINOv3 was trained, and not timm's mean of the patches."
    return replace(weights, note=note) if is_only_the_default else weights


def from_names_of_timm(tensors: Tensors, origin: object, known: dict[str, Any]) -> Weights:
    tensors = names.joined(_TIMM.to_ours(tensors), _BIASES_IN_TIMM, ".attn.qkv.bias")
    if any(_GATE_IN_TIMM[0] in name for name in tensors):
        tensors = names.renamed(names.joined(tensors, _GATE_IN_TIMM, ".mlp.w12."), {".mlp.fc2.": ".mlp.w3."})
    return from_our_names(tensors, origin, known)


def to_timm(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    if vit.norm_eps != _NORM_EPS:
        raise UsageError(
            f"timm's DINOv3 always has a LayerNorm epsilon of {_NORM_EPS:g}, and this model's is {vit.norm_eps:g}. "
            f"Pass {option('format', 'huggingface')} or {option('format', 'onnx')}."
        )
    ratio = shapes.mlp_ratio_in_timm(shapes.hidden_units(tensors), vit.width)
    arguments = {"img_size": max(sides), **_TIMM.config_of(vit), "mlp_ratio": ratio, "num_classes": 0}
    arguments |= {"global_pool": "token"}
    tensors = _TIMM.to_theirs({name: tensor for name, tensor in tensors.items() if name != "mask_token"})
    tensors = names.renamed(names.split(tensors, ".mlp.w12.", _GATE_IN_TIMM), {".mlp.w3.": ".mlp.fc2."})
    if vit.qkv_bias == "qv":
        tensors = names.split(tensors, ".attn.qkv.bias", _BIASES_IN_TIMM)
    elif vit.qkv_bias == "qkv":  # Of timm's two kinds of attention here, only this one has a bias for the keys.
        arguments |= {"attn_type": "rope"}
    # The name chooses the feed-forward branch and the biases. The arguments override the rest of the shape.
    name = (
        f"vit_small{'_plus' if vit.ffn == 'swiglu' else ''}_patch16_dinov3{'' if vit.qkv_bias == 'none' else '_qkvb'}"
    )
    architecture = TimmArchitecture(name=name, arguments=arguments).for_bands(band_count(tensors))
    return Translation(tensors, architecture.model_dump())


# ---- transformers


def from_transformers(config: Config, tensors: Tensors, origin: object) -> Weights:
    # In memory, newer versions keep the blocks one level deeper than in a saved folder.
    tensors = names.renamed(finding.vit_in(tensors, origin).tensors, {"^model.layer.": "^layer."})
    for key, part in _BIAS_KEYS.items():
        config.require_as_in_weights(key, any(part in name and name.endswith(".bias") for name in tensors))
    known = {
        "heads": config.take("num_attention_heads", PositiveInt, 6),
        "rotary_base": config.take("rope_theta", _Base, BASE),
        "rotary_norm_eps": config.take("layer_norm_eps", Positive, _NORM_EPS),
    }
    tensors = _tensors_from_transformers(tensors)
    vit = vit_of(weights := from_our_names(tensors, origin, known))
    _TRANSFORMERS.require_agreement(config, vit)
    config.require_as_in_weights("num_channels", band_count(tensors))
    config.require_as_in_weights("use_gated_mlp", vit.ffn == "swiglu")
    config.require_as_in_weights("intermediate_size", shapes.hidden_units(tensors))
    activations = ("silu", "swish") if vit.ffn == "swiglu" else ("gelu", "gelu_python")
    if config.take("hidden_act", str, "gelu") not in activations:
        raise config.refusal("hidden_act", 'fastload can honour only "gelu", and with use_gated_mlp only "silu".')
    config.pass_over(_HARMLESS_IN_TRANSFORMERS)
    size = sizes.parsed(config.take("image_size", Side | tuple[Side, Side], _SIZE))
    return replace(weights, size=scaled(size, 1, vit.patch_size))


def _tensors_from_transformers(tensors: Tensors) -> Tensors:
    """Where our ViT has no form without some bias that the model lacks, it gets one of zeros."""
    biased = [third for third in "qkv" if f"layer.0.attention.{third}_proj.bias" in tensors]
    thirds = "qkv" if "k" in biased else "qv" if biased else ""
    needs_bias = re.compile(rf"\.([{thirds}o]|gate|up|down)_proj\.weight$")
    weights = {name.removesuffix("weight"): tensor for name, tensor in tensors.items() if needs_bias.search(name)}
    zeros = {f"{layer}bias": weight.new_zeros(weight.shape[:1]) for layer, weight in weights.items()}
    tensors = _TRANSFORMERS.to_ours(zeros | tensors)
    tensors = names.joined(tensors, _projections("qkv", "weight"), ".attn.qkv.weight")
    if thirds:
        tensors = names.joined(tensors, _projections(thirds, "bias"), ".attn.qkv.bias")
    if any(_GATE_IN_TRANSFORMERS[0] in name for name in tensors):
        tensors = names.joined(tensors, _GATE_IN_TRANSFORMERS, ".mlp.w12.")
        tensors = names.renamed(tensors, {".mlp.down_proj.": ".mlp.w3."})
    else:
        tensors = names.renamed(tensors, {theirs: ours for ours, theirs in _PLAIN_MLP.items()})
    if "mask_token" in tensors:
        tensors["mask_token"] = tensors["mask_token"].reshape(1, -1)
    # Without registers, transformers keeps an empty tensor for them.
    return {name: tensor for name, tensor in tensors.items() if name != "register_tokens" or tensor.numel()}


def to_transformers(vit: ViTSettings, tensors: Tensors, sides: tuple[int, int]) -> Translation:
    thirds = "" if vit.qkv_bias == "none" else vit.qkv_bias
    config = {
        "architectures": ["DINOv3ViTModel"],
        "model_type": TYPE,
        **_TRANSFORMERS.config_of(vit),
        "intermediate_size": shapes.hidden_units(tensors),
        "use_gated_mlp": vit.ffn == "swiglu",
        "hidden_act": "silu" if vit.ffn == "swiglu" else "gelu",
        **{f"{third}_bias": third[0] in thirds for third in ("query", "key", "value")},
        "pos_embed_rescale": vit.rotary_rescale,
        "image_size": max(sides),
        "num_channels": band_count(tensors),
    }
    tensors = {"register_tokens": torch.zeros(1, 0, vit.width)} | tensors | {"mask_token": tensors["mask_token"][None]}
    tensors = names.split(tensors, ".attn.qkv.weight", _projections("qkv", "weight"))
    tensors = names.split(tensors, ".attn.qkv.bias", _projections(thirds, "bias"))
    tensors = names.split(tensors, ".mlp.w12.", _GATE_IN_TRANSFORMERS)
    tensors = names.renamed(tensors, _PLAIN_MLP | {".mlp.w3.": ".mlp.down_proj."})
    return Translation(_TRANSFORMERS.to_theirs(tensors), config)


def _projections(thirds: str, tensor: str) -> list[str]:
    """`thirds` has some of the letters q, k and v."""
    return [f".attention.{third}_proj.{tensor}" for third in thirds]
