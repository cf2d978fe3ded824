"""A model as timm saves it. A DINOv2 becomes fastload's own ViT, and timm builds any other."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from fastload.beton.pixels import PixelFormat
from fastload.models import namings
from fastload.models.namings import Tensors
from fastload.models.timm_models import AnyWeights, TimmArchitecture, TimmWeights
from fastload.models.weights import ViTWeights, Weights
from fastload.weights import descriptions, folders
from fastload.weights.configs import Config
from fastload.weights.transformers_format import COMMON_KEYS

_Side = Annotated[int, Field(ge=1, le=4096)]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_DINOV2 = re.compile(r"vit_(small|base|large|giant)_patch14(_reg4)?_dinov2")
_HEADS = {"small": 6, "base": 12, "large": 16, "giant": 24}
_OUTER_LAYERS_OF_A_VIT = {"first_conv": "patch_embed.proj", "classifier": "head"}
# With only these arguments, and `global_pool="token"`, timm's DINOv2 computes what fastload's ViT does.
_SHAPE_OF_A_VIT = {"img_size", "in_chans", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "reg_tokens"}
_HARMLESS_FOR_A_VIT = {
    *("num_classes", "init_values", "weight_init", "dynamic_img_size", "drop_rate", "pos_drop_rate"),
    *("patch_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"),
}
# These would make timm read other files or build no classifier. They say nothing about an architecture.
_FACTORY_ARGUMENTS = re.compile(r"pretrained.*|checkpoint_path|cache_dir|features_only|device|dtype")
# timm builds a model from `model_args` alone. These keys only describe the model, its classes and its origin, or a
# second view that timm's own preprocessing does not use unless it is asked to.
_HARMLESS = {
    *("num_classes", "num_features", "global_pool", "labels", "label_names", "label_descriptions", "label_offset"),
    *("do_pooling", "architecture", "tag", "source", "url", "file", "hf_hub_id", "custom_load", "license", "notes"),
    *("description", "origin_url", "paper_name", "paper_ids", "first_conv", "classifier", "pool_size"),
    *("fixed_input_size", "min_input_size", "test_input_size", "test_crop_pct", "test_pool_size"),
}


def read(path: Path, config: Config) -> AnyWeights:
    """`path` is the model's file, and `config` is the configuration beside it."""
    name, given = config.take("architecture", str), config.section("model_args")
    if not re.fullmatch(r"[\w.-]+", name):  # timm would take anything else for another place to load from.
        raise config.refusal("architecture", "That is not the name of one of timm's architectures.")
    if refused := next(filter(_FACTORY_ARGUMENTS.fullmatch, given.values), None):
        raise given.refusal(refused, "That is no argument of an architecture. Remove it.")
    arguments = config.take("model_args", dict[str, Any], {})
    view = config.section("pretrained_cfg") if "pretrained_cfg" in config else config  # Old files have no section.
    bands, height, width = view.take("input_size", tuple[PositiveInt, _Side, _Side], (3, 224, 224))
    fields = descriptions.own_fields(config.values, config.origin)

    weights: AnyWeights
    tensors = folders.read_tensors(path)
    if (dinov2 := _DINOV2.fullmatch(name.partition(".")[0])) and _is_plain_vit(arguments):
        weights = _as_vit(tensors, given, _HEADS[dinov2[1]], path)
    else:
        classes = config.take("num_classes", NonNegativeInt, view.take("num_classes", NonNegativeInt, 0))
        architecture = TimmArchitecture(name, {"num_classes": classes} | arguments)
        architecture = architecture.for_bands(given.take("in_chans", PositiveInt, bands))
        weights = TimmWeights(architecture if "img_size" in given else architecture.at_size(width), tensors, width)
    if "img_size" in given and view.take("fixed_input_size", bool, False):
        side = given.take("img_size", _Side | tuple[_Side, _Side])
        height, width = side if isinstance(side, tuple) else (side, side)

    weights = replace(weights, **fields)
    weights.require_known_bands(path.parent)
    weights = replace(weights, **_normalisation(view, weights), **_geometry(view, height, width))
    view.require("hf_hub_filename", path.name, "pytorch_model.bin")
    for each in (view, config):
        each.refuse_others({*_HARMLESS, *COMMON_KEYS, *descriptions.OWN_KEYS})
    return weights


def _is_plain_vit(arguments: dict[str, Any]) -> bool:
    others = {key: value for key, value in arguments.items() if key not in _SHAPE_OF_A_VIT | _HARMLESS_FOR_A_VIT}
    return others in ({}, {"global_pool": "token"})


def _as_vit(tensors: Tensors, arguments: Config, usual_heads: int, path: Path) -> ViTWeights:
    heads = arguments.take("num_heads", PositiveInt, usual_heads)
    tensors = namings.find_backbone(tensors, path).tensors
    weights = ViTWeights.inferred(tensors, path, heads=heads, position_offset=0.0, position_antialias=True)
    model = weights.model
    for key, value in {"embed_dim": model.width, "depth": model.depth, "reg_tokens": model.registers}.items():
        arguments.require_as_in_weights(key, value)
    arguments.require_as_in_weights("in_chans", weights.band_count)
    arguments.require_as_in_weights("patch_size", model.patch_size, [model.patch_size] * 2)
    # timm shows the released models at their table's 518 px, where `inferred` has chosen their training's 224.
    is_released = weights.image_size != (model.position_grid or 0) * model.patch_size and "img_size" not in arguments
    return replace(weights, trained_size=weights.image_size) if is_released else weights


def _normalisation(view: Config, weights: Weights[Any]) -> dict[str, Any]:
    pixels: PixelFormat = weights.pixels
    fields = {}
    for key, kind in {"mean": FiniteFloat, "std": _Positive}.items():
        values = view.take(key, list[kind], getattr(weights, key))  # type: ignore[valid-type]
        if len(values) not in (1, len(pixels.bands)):
            raise view.refusal(key, f"The model takes {pixels}. Give one value, or one for each band.")
        fields[key] = tuple(values) * (len(pixels.bands) // len(values))
    return fields


def _geometry(view: Config, height: int, width: int) -> dict[str, Any]:
    share = view.take("crop_pct", Annotated[float, Field(ge=0.25, le=4)], 0.875)
    mode, interpolation = view.take("crop_mode", str, "center"), view.take("interpolation", str, "bicubic")
    is_matched = {
        "input_size": height == width,
        "crop_pct": share <= 1,  # A larger crop is padded.
        "crop_mode": mode in ("center", "squash"),
        "interpolation": interpolation in ("bicubic", "bilinear"),
    }
    if unmatched := [key for key, matches in is_matched.items() if not matches]:
        return {"unmatched_view": view.quote(unmatched[0])}
    resizing = {"squash": mode == "squash", "interpolation": interpolation}
    return {"image_size": width, "resize": math.floor(width / share), "crop_share": share, "resizing": resizing}


def converted(weights: AnyWeights) -> tuple[TimmArchitecture, Tensors]:
    """Gives what timm needs to build the model, and the tensors under timm's names."""
    if isinstance(weights, TimmWeights):
        return weights.model, weights.tensors
    model, tensors = weights.model, namings.to_timm(weights.at_training_size())
    # Of timm's DINOv2 models only the giant has SwiGLU. The arguments below override the rest of the shape.
    name = f"vit_{'giant' if model.ffn == 'swiglu' else 'small'}_patch14{'_reg4' if model.registers else ''}_dinov2"
    arguments = {
        "img_size": weights.image_size,
        "patch_size": model.patch_size,
        "embed_dim": model.width,
        "depth": model.depth,
        "num_heads": model.heads,
        # The ratio is rounded up, because timm rounds the hidden width down.
        "mlp_ratio": math.ceil(1e6 * len(tensors["blocks.0.mlp.fc1.bias"]) / model.width + 0.5) / 1e6,
        "reg_tokens": model.registers,
        "num_classes": 0,
    }
    return TimmArchitecture(name, arguments).for_bands(weights.band_count), tensors


def written_config(weights: AnyWeights, architecture: TimmArchitecture) -> dict[str, Any]:
    arguments, size = dict(architecture.arguments), weights.image_size
    classes, share = arguments.pop("num_classes"), size / weights.short_side
    if math.floor(size / share) < weights.short_side:  # timm rounds down, and the quotient may fall just short.
        share = math.nextafter(share, 0)
    view = {
        "input_size": [len(weights.mean), size, size],
        "fixed_input_size": "img_size" in arguments,
        "interpolation": weights.resizing.get("interpolation", "bicubic"),
        "crop_mode": "squash" if weights.resizing.get("squash") else "center",
        "crop_pct": share,
        "mean": weights.mean,
        "std": weights.std,
        "num_classes": classes,
    }
    # With these, timm can give the model another classifier, or another number of input channels.
    layers = architecture.outer_layers if isinstance(weights, TimmWeights) else _OUTER_LAYERS_OF_A_VIT
    if "in_chans" in arguments:  # timm would take these filters for RGB ones, and replace them.
        layers = layers | {"first_conv": None}
    config = {"architecture": architecture.name, "num_classes": classes, "model_args": arguments}
    return config | {"pretrained_cfg": view | layers} | descriptions.own_entries(weights)
