"""The entries that fastload adds to a model's description in every format: its pixels, its steps and its view."""

from typing import Any

from fastload.beton.pixels import RGB, PixelFormat
from fastload.errors import FastloadError
from fastload.loader.augment.recipes import CenterCrop
from fastload.weights.weights import Weights

OWN_KEYS = ("pixel_format", "training")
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
    """Says what the model's pixels are, and how far its run had come."""
    steps = {} if weights.step is None else {"training": {"step": weights.step, "total_steps": weights.total_steps}}
    return noted(weights.pixels) | steps


def own_fields(description: dict[str, Any], origin: object) -> dict[str, Any]:
    """Reads `own_entries` back, as fields of Weights."""
    training = description.get("training")
    steps = {key: training.get(key) for key in ("step", "total_steps")} if isinstance(training, dict) else {}
    return {"pixels": pixels_in(description, origin), **steps}


def unusual_resizing(view: CenterCrop) -> dict[str, Any]:
    """Gives `Weights.resizing` for a view."""
    return view.model_dump(include=set(RESIZING_KEYS), exclude_defaults=True)


def view_entries(weights: Weights) -> dict[str, Any]:
    """Describes the evaluation view, for formats that have no words of their own for it.

    Version 2 has `resizing`. A model without any is written as version 1, which older readers take too.
    """
    view = {"image_size": weights.image_size, "resize": weights.short_side, "mean": weights.mean, "std": weights.std}
    resizing = unusual_resizing(weights.view())
    return {"version": 2, **view, "resizing": resizing} if resizing else {"version": 1, **view}


def view_fields(description: dict[str, Any], origin: object) -> dict[str, Any]:
    """Reads `view_entries` back, as fields of Weights."""
    if description["version"] > 2:
        raise FastloadError(f"{origin} has version {description['version']}. Upgrade fastload to read it.")
    sizes = {"size": description["image_size"], "resize": description["resize"]}
    normalisation = {name: tuple(description[name]) for name in ("mean", "std")}
    return sizes | normalisation | {"resizing": description.get("resizing", {})}
