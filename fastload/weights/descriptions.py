"""The entries that fastload adds to a model's description in every format: its pixels, head, steps and view."""

from typing import Any

from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError
from fastload.loader.augment.recipes import CenterCrop
from fastload.models import heads
from fastload.settings import SettingsError
from fastload.weights import sizes
from fastload.weights.weights import Weights

HEAD_KEY = "fastload_head"
OWN_KEYS = ("pixel_format", "training", HEAD_KEY)
# These are versions of the description. A reader takes all up to the last.
WITH_RESIZING, WITH_HEAD_OR_SHAPE, WITH_ROTARY_POSITIONS = 2, 3, 4
RESIZING_KEYS = ("squash", "interpolation", "rounding")


def noted(pixels: PixelFormat) -> dict[str, Any]:
    """Gives the entry for the pixel format. Plain RGB needs none."""
    return {} if pixels == RGB else {"pixel_format": pixels.model_dump(mode="json")}


def pixels_in(description: dict[str, Any], origin: object) -> PixelFormat:
    try:
        return PixelFormat.of(**description.get("pixel_format", {}))
    except (ValueError, TypeError):
        raise FastloadError(f"The pixel_format in {origin} is damaged. Export the model again.") from None


def own_entries(weights: Weights) -> dict[str, Any]:
    """Says what the model's pixels and its head are, and how far its run had come."""
    steps = {} if weights.step is None else {"training": {"step": weights.step, "total_steps": weights.total_steps}}
    return noted(weights.pixels) | steps | ({HEAD_KEY: heads.entry_for(weights.head)} if weights.head else {})


def head_in(description: dict[str, Any], origin: object) -> heads.Head | None:
    try:
        return heads.from_entry(description[HEAD_KEY], origin) if HEAD_KEY in description else None
    except (SettingsError, AttributeError, ValueError, TypeError):
        raise FastloadError(f"The {HEAD_KEY} in {origin} is damaged. Export the model again.") from None


def own_fields(description: dict[str, Any], origin: object) -> dict[str, Any]:
    """Reads `own_entries` back, as fields of Weights. A head also needs its tensors, so it is not among them."""
    training = description.get("training")
    steps = {key: training.get(key) for key in ("step", "total_steps")} if isinstance(training, dict) else {}
    return {"pixels": pixels_in(description, origin), **steps}


def unusual_resizing(view: CenterCrop) -> dict[str, Any]:
    """Gives `Weights.resizing` for a view."""
    return view.model_dump(include=set(RESIZING_KEYS), exclude_defaults=True)


def view_entries(weights: Weights) -> dict[str, Any]:
    """Describes the evaluation view, for formats that have no words of their own for it.

    Version 2 adds `resizing`, and version 3 a head and an `image_size` of two sides. The lowest that holds the model is
    written, so that older readers take it too.
    """
    view = {"image_size": weights.size, "resize": weights.short_side, "mean": weights.mean, "std": weights.std}
    resizing = unusual_resizing(weights.view())
    version = WITH_HEAD_OR_SHAPE if weights.head or not weights.is_square else WITH_RESIZING if resizing else 1
    return {"version": version, **view} | ({"resizing": resizing} if resizing else {})


def view_fields(description: dict[str, Any], origin: object) -> dict[str, Any]:
    """Reads `view_entries` back, as fields of Weights."""
    if description["version"] > WITH_ROTARY_POSITIONS:
        raise FastloadError(f"{origin} has version {description['version']}. Upgrade fastload to read it.")
    geometry = {"size": sizes.parsed(description["image_size"]), "resize": description["resize"]}
    normalisation = {name: tuple(description[name]) for name in ("mean", "std")}
    return geometry | normalisation | {"resizing": description.get("resizing", {})}
