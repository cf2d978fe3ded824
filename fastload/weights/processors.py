"""transformers' image processors: from their configuration to a model's evaluation view, and back."""

import re
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat

from fastload.beton.pixels import PixelFormat, Range
from fastload.weights import sizes
from fastload.weights.configs import Config, Positive, Side
from fastload.weights.weights import Weights
from fastload.wording import option

FILE_NAMES = ("processor_config.json", "preprocessor_config.json")
_Size = Side | tuple[Side, Side] | dict[str, Side | None]
_BILINEAR, _BICUBIC = 2, 3  # These are Pillow's numbers for the filters.
_FILTERS = {_BILINEAR: "bilinear", _BICUBIC: "bicubic"}

# A key that a file leaves out has the default of the file's class. These classes resize, crop, rescale and normalise.
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_LIKE_CLIP = {
    "size": 224,
    "default_to_square": False,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Bit": _LIKE_CLIP,
    "CLIP": _LIKE_CLIP,
    "ViT": _HALVES | {"size": 224, "resample": _BILINEAR},
    "DeiT": _HALVES | {"size": 256, "do_center_crop": True, "crop_size": 224},
    "DINOv3ViT": _IMAGENET | {"size": 224, "resample": _BILINEAR},
    "DPT": _HALVES | {"size": 384},
}
# These say how images are handed over and back, or concern labels. fastload gives every RGB model RGB images.
_HARMLESS = {
    *("do_convert_rgb", "data_format", "input_data_format", "return_tensors", "device", "disable_grouping"),
    *("processor_class", "feature_extractor_type", "image_seq_length", "do_reduce_labels", "reduce_labels"),
}
# Keys that do nothing at these values, and otherwise give a view that fastload does not have.
_NEUTRAL = {"do_resize": True, "keep_aspect_ratio": False, "ensure_multiple_of": 1, "use_square_size": False}
_NEEDED_BY = {
    "do_resize": ("size", "resample"),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
}
# fastload adds this key to a processor that takes deep values. It has the two values that are black and white.
_INPUT_RANGE = "fastload_input_range"


def read(folder: Path, pixels: PixelFormat) -> dict[str, Any]:
    """Gives the fields of Weights that the folder's processor decides. Without a processor there are none."""
    combined, single = (Config.read(folder / name) for name in FILE_NAMES)
    given = combined.section("image_processor") if "image_processor" in combined else single
    if not given.values:
        return {}
    key = "image_processor_type" if "image_processor_type" in given else "feature_extractor_type"
    kind = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", given.take(key, str, "Bit"))
    if kind not in _DEFAULTS:
        raise given.refusal(key, f"fastload knows only the steps of the processors {', '.join(_DEFAULTS)}.")
    config = Config(_DEFAULTS[kind] | given.values | given.nulls, given.origin)
    for switch, needed in _NEEDED_BY.items():
        if config.take(switch, bool, True) and (unset := next((key for key in needed if key in config.nulls), None)):
            raise config.refusal(unset, f"{switch} is on and needs it. Give it a value.")
    fields = _normalisation(config, pixels) | _geometry(config)
    config.refuse_others({key, *_HARMLESS})
    return fields


def _normalisation(config: Config, pixels: PixelFormat) -> dict[str, Any]:
    """The processor gives (value × factor − mean) ÷ std. That is restated for fastload's levels, or native values."""
    factor = config.take("rescale_factor", Positive, 1 / 255)
    factor = factor if config.take("do_rescale", bool, True) else 1.0
    means = config.take("image_mean", FiniteFloat | list[FiniteFloat])
    deviations = config.take("image_std", Positive | list[Positive])
    if not config.take("do_normalize", bool, True):
        means, deviations = 0.0, 1.0
    black, white = config.take(_INPUT_RANGE, tuple[FiniteFloat, FiniteFloat], (0, pixels.full_scale))
    if black >= white:
        raise config.refusal(_INPUT_RANGE, "A range must rise. Export the model again.")

    def restated(key: str, values: float | list[float], shift: float) -> tuple[float, ...]:
        each = config.for_each_band(key, values if isinstance(values, list) else [values], pixels)
        return tuple((value - shift) / ((white - black) * factor) for value in each)

    return {"mean": restated("image_mean", means, black * factor), "std": restated("image_std", deviations, 0)}


def _geometry(config: Config) -> dict[str, Any]:
    unmatched = [key for key, neutral in _NEUTRAL.items() if config.take(key, type(neutral), neutral) != neutral]
    paddings = [key for key in ("pad_size", "size_divisor") if config.take(key, _Size)]
    if config.take("do_pad", bool, False):  # Without a size, it pads to the batch's largest image, and all are alike.
        unmatched += paddings
    if (resample := config.take("resample", int, _BICUBIC)) not in _FILTERS:
        unmatched.append("resample")

    size = _named_sides(config.take("size", _Size), config.take("default_to_square", bool, True))
    squashed_to = _sides_in(size)
    resize = size["shortest_edge"] if size.keys() == {"shortest_edge"} else squashed_to and min(squashed_to)
    crop_size = config.take("crop_size", _Size)
    crops = config.take("do_center_crop", bool, False)
    sides = _sides_in(_named_sides(crop_size or {}, True)) if crops else squashed_to
    if not resize:
        unmatched.append("size")
    elif not sides or min(sides) > resize or sizes.frame_of(sides, resize) != (squashed_to or (resize, resize)):
        # Images would keep their own shapes, be padded, or lose more of one side than of the other.
        unmatched.append("crop_size" if crops else "do_center_crop")
    if unmatched or not sides:
        return {"unmatched_view": config.quote(unmatched[0])}
    resizing = {"squash": bool(squashed_to), "interpolation": _FILTERS[resample], "rounding": "down"}
    return {"size": sizes.shape_of(*sides), "resize": resize, "resizing": resizing}


def _named_sides(size: Any, is_square: bool) -> dict[str, int]:
    if isinstance(size, dict):
        return {name: side for name, side in size.items() if side}
    if isinstance(size, tuple):
        return {"height": size[0], "width": size[1]}
    return {"height": size, "width": size} if is_square else {"shortest_edge": size}


def _sides_in(size: dict[str, int]) -> tuple[int, int] | None:
    return (size["height"], size["width"]) if size.keys() == {"height", "width"} else None


def deep_range(pixels: PixelFormat) -> Range | None:
    """The range that became 0 to 255, if all of a model's images were deep ones with that one range."""
    ranges = set(pixels.scaled.values())
    return ranges.pop() if len(ranges) == 1 else None


def written(weights: Weights) -> dict[str, Any]:
    """Gives the configuration of a processor that takes the images as the files of the training data had them."""
    side, squashes = weights.short_side, weights.resizing.get("squash") or not weights.is_square
    config = {
        "image_processor_type": "BitImageProcessor",
        **{f"do_{step}": True for step in ("convert_rgb", "resize", "center_crop", "rescale", "normalize")},
        "size": _named_sides(sizes.frame_of(weights.sides, side), True) if squashes else {"shortest_edge": side},
        "resample": _BILINEAR if weights.resizing.get("interpolation") == "bilinear" else _BICUBIC,
        "crop_size": _named_sides(weights.sides, True),
        "rescale_factor": 1 / weights.pixels.full_scale,
        "image_mean": weights.mean,
        "image_std": weights.std,
    }
    # Bit's processor would cut deep pictures to 8 bits, and resize whole numbers in their own type, where a value just
    # below zero wraps around to white. DINOv3's has the same steps, but it turns the values into floats first.
    for_deep_values = {"image_processor_type": "DINOv3ViTImageProcessor", "do_convert_rgb": False}
    if found := deep_range(weights.pixels):
        black, white = found
        means = [mean + black / (white - black) for mean in weights.mean]
        config |= for_deep_values | {"rescale_factor": 1 / (white - black), "image_mean": means, _INPUT_RANGE: found}
    elif weights.pixels.recipe_bands:
        config |= for_deep_values
        if len(weights.mean) not in (1, 3, 4):  # Only for these counts does transformers find the axis of the bands.
            config["input_data_format"] = "channels_last"
    return config


def differences(weights: Weights) -> list[str]:
    """Says where the processor that `written` describes cannot do as the model's view does."""
    if weights.is_square or weights.resizing.get("squash"):
        return []
    return [
        "Its processor cannot crop to a shape that is not square, so it stretches an image of another shape, which "
        f"fastload would crop. With {option('whole', True)}, both stretch it."
    ]


def advice(pixels: PixelFormat) -> list[str]:
    """Says what the processor that `written` describes must be given, unless that is any ordinary picture."""
    arrays = "arrays of (height, width, bands); for one band, pass array[..., None]"
    if found := deep_range(pixels):
        clipping = f"Training clipped them to {found[0]:g} to {found[1]:g}, which array.clip does for the processor."
        return [f"Its processor takes the deep values, not 8-bit ones, as Pillow images or {arrays}.", clipping]
    if pixels.recipe_bands:
        return [f"Its processor takes the stored values, as {arrays}."]
    return ["Its processor takes 8-bit images, so scale deeper ones first."] if pixels.scaled else []
