"""A model as timm saves it. A DINOv2 or a DINOv3 becomes fastload's own ViT, and timm builds any other."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from fastload.models.timm_architecture import TimmArchitecture
from fastload.weights import classifiers, descriptions, files, folders, layouts, single_files, sizes
from fastload.weights.configs import Config, Positive, Side
from fastload.weights.transformers_format import COMMON_KEYS
from fastload.weights.weights import Weights

# These would make timm read other files or build no classifier. They say nothing about an architecture.
FACTORY_ARGUMENTS = re.compile(r"pretrained.*|checkpoint_path|cache_dir|features_only|device|dtype")
# timm builds a model from `model_args` alone. These keys only describe the model, its classes and its origin, or a
# second view that timm's own preprocessing does not use unless it is asked to.
_HARMLESS = {
    *("num_classes", "num_features", "global_pool", "labels", "label_names", "label_descriptions", "label_offset"),
    *("do_pooling", "architecture", "tag", "source", "url", "file", "hf_hub_id", "custom_load", "license", "notes"),
    *("description", "origin_url", "paper_name", "paper_ids", "first_conv", "classifier", "pool_size"),
    *("fixed_input_size", "min_input_size", "test_input_size", "test_crop_pct", "test_pool_size"),
}


def read(path: Path, config: Config) -> Weights:
    """`path` is the model's file, and `config` is the configuration beside it."""
    name, given = config.take("architecture", str), config.section("model_args")
    if not re.fullmatch(r"[\w.-]+", name):  # timm would take anything else for another place to load from.
        raise config.refusal("architecture", "That is not the name of one of timm's architectures.")
    if refused := next(filter(FACTORY_ARGUMENTS.fullmatch, given.values), None):
        raise given.refusal(refused, "That is no argument of an architecture. Remove it.")
    arguments = config.take("model_args", dict[str, Any], {})
    view = config.section("pretrained_cfg") if "pretrained_cfg" in config else config  # Old files have no section.
    bands, height, width = view.take("input_size", tuple[PositiveInt, Side, Side], (3, 224, 224))
    fields = descriptions.own_fields(config.values, config.origin)

    tensors = folders.read_tensors(path)
    if weights := layouts.from_timm(name, given, tensors, path, is_from_a_run="training" in config):
        bands = layouts.band_count(weights.tensors)
    else:
        classes = config.take("num_classes", NonNegativeInt, view.take("num_classes", NonNegativeInt, 0))
        bands = given.take("in_chans", PositiveInt, bands)
        architecture = TimmArchitecture(name=name, arguments={"num_classes": classes} | arguments).for_bands(bands)
        weights = Weights(architecture if "img_size" in given else architecture.at_size(width), tensors, width)
    if "img_size" in given and view.take("fixed_input_size", bool, False):
        side = given.take("img_size", Side | tuple[Side, Side])
        height, width = side if isinstance(side, tuple) else (side, side)

    weights = replace(weights, **fields)
    weights.require_band_count(bands, path.parent)
    mean = view.for_each_band("mean", view.take("mean", list[FiniteFloat], weights.mean), weights.pixels)
    std = view.for_each_band("std", view.take("std", list[Positive], weights.std), weights.pixels)
    weights = replace(
        weights, mean=mean, std=std, **_geometry(view, (height, width), weights.architecture.has_fixed_size())
    )
    view.require("hf_hub_filename", path.name, "pytorch_model.bin")
    for each in (view, config):
        each.refuse_others({*_HARMLESS, *COMMON_KEYS, *descriptions.OWN_KEYS})
    return classifiers.from_timm(weights, tensors, config.values, config.origin)


def _geometry(view: Config, sides: tuple[int, int], is_for_squares: bool) -> dict[str, Any]:
    fraction = view.take("crop_pct", Annotated[float, Field(ge=0.25, le=4)], 0.875)
    mode, interpolation = view.take("crop_mode", str, "center"), view.take("interpolation", str, "bicubic")
    frame = _frame_in_timm(sides, fraction)
    is_matched = {
        "crop_pct": fraction <= 1,  # A larger crop is padded.
        "input_size": sides[0] == sides[1] or (not is_for_squares and frame == sizes.frame_of(sides, min(frame))),
        "crop_mode": mode in ("center", "squash"),
        "interpolation": interpolation in ("bicubic", "bilinear"),
    }
    if unmatched := [key for key, matches in is_matched.items() if not matches]:
        return {"unmatched_view": view.quote(unmatched[0])}
    resizing = {"squash": mode == "squash", "interpolation": interpolation}
    return {
        "size": sizes.shape_of(*sides),
        "resize": min(frame),
        "crop_fraction": fraction,
        "resizing": resizing,
    }


def _frame_in_timm(sides: tuple[int, int], fraction: float) -> tuple[int, int]:
    return math.floor(sides[0] / fraction), math.floor(sides[1] / fraction)


def write(weights: Weights, path: Path, out: Path) -> list[str]:
    """Writes a file or a folder."""
    tensors, config, notes = layouts.translate(weights, "timm")
    architecture = TimmArchitecture(**config)
    if weights.head:
        tensors, architecture = classifiers.to_timm(weights, tensors, architecture)
    if out.suffix in files.SUFFIXES:
        single_files.write(weights, tensors, path, architecture.model_dump())
        call = (
            f"{architecture.name!r}, checkpoint_path={str(out)!r}, {single_files.as_keywords(architecture.arguments)}"
        )
    else:
        folders.write(path, tensors, {folders.CONFIG: _config_of(weights, architecture)})
        call = f"{f'local-dir:{out}'!r}, pretrained=True"
    return [f"Load it with timm.create_model({call}).", *notes]


def _config_of(weights: Weights, architecture: TimmArchitecture) -> dict[str, Any]:
    arguments, sides = dict(architecture.arguments), weights.sides
    classes, fraction = arguments.pop("num_classes"), min(sides) / weights.short_side
    # timm rounds down, and a quotient may fall just short.
    if _frame_in_timm(sides, fraction) != sizes.frame_of(sides, weights.short_side):
        fraction = math.nextafter(fraction, 0)
    view = {
        "input_size": [len(weights.mean), *sides],
        "fixed_input_size": "img_size" in arguments and weights.is_square,
        "interpolation": weights.resizing.get("interpolation", "bicubic"),
        "crop_mode": "squash" if weights.resizing.get("squash") else "center",
        "crop_pct": fraction,
        "mean": weights.mean,
        "std": weights.std,
        "num_classes": classes,
    }
    # With these, timm can give the model another classifier, or another number of input channels.
    layers = layouts.outer_layers_in_timm(architecture)
    if "in_chans" in arguments:  # timm would take these filters for RGB ones, and replace them.
        layers = layers | {"first_conv": None}
    config = {"architecture": architecture.name, "num_classes": classes, "model_args": arguments}
    config |= {"label_names": weights.head.classes} if weights.head else {}
    return config | {"pretrained_cfg": view | layers} | descriptions.own_entries(weights)
