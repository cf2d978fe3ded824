"""Suiting a recipe to its field and to the data's pixels: which bands, their normalisation, and which operations."""

from collections.abc import Collection
from typing import Any, TypeVar

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError
from fastload.loader.augment.operations.bands import BandDrop, BandJitter
from fastload.loader.augment.operations.base import Operation
from fastload.loader.augment.operations.colours import ColorJitter, StainJitter
from fastload.loader.augment.operations.randaugment import RandAugment
from fastload.loader.augment.operations.turning import Rotate
from fastload.loader.augment.recipes import IMAGENET, Augmentation, Recipe
from fastload.wording import option

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)

# MultiCrop and Supervised name these two operations differently. Each takes the settings that it has.
_NO_BLUR = {"blur_probabilities": (0.0, 0.0, 0.0), "blur_probability": 0.0}
_NO_SOLARIZING = {"solarize_probabilities": (0.0, 0.0, 0.0), "solarize_probability": 0.0}
_NO_COLOUR = {"hue": 0.0, "saturation": 0.0, "grey_probability": 0.0, **_NO_SOLARIZING}
_ANY_DIRECTION = {"vertical_flip_probability": 0.5, "rotate_probability": 0.75}
# docs/scientific.md says where these come from.
_BY_FIELD: dict[str, dict[str, Any]] = {
    "satellite": _ANY_DIRECTION | {"hue": 0.0, "saturation": 0.0, "jitter_probability": 0.8, "grey_probability": 0.2},
    "microscopy": _ANY_DIRECTION | _NO_COLOUR | _NO_BLUR | {"jitter_probability": 0.8},
    "xray": _NO_COLOUR | {"flip_probability": 0.0, "rotate_degrees": 10.0, "jitter_probability": 0.8},
    "pathology": _ANY_DIRECTION | _NO_SOLARIZING | {"stain_probability": 0.5},
}
_FOR_MICROSCOPY_BANDS = {"jitter_probability": 0.0, "band_jitter_probability": 0.8, "band_drop_probability": 0.2}
_ONLY_FOR_RGB = {"hue": 0.0, "stain_probability": 0.0, "randaugment": None}


def suited(recipe: AnyRecipe, pixels: PixelFormat, given: Collection[str] | None = None) -> AnyRecipe:
    """It never changes the settings that the user has `given`, by default all that were passed to the recipe.

    Suiting the result again changes nothing.
    """
    given = recipe.model_fields_set if given is None else given
    changes = _normalisation(recipe, pixels.only(recipe.bands), pixels.is_rgb8, given)
    if isinstance(recipe, Augmentation):
        usual = _usual_settings(recipe.augment, pixels.is_rgb8)
        changes |= {name: usual[name] for name in usual.keys() & type(recipe).model_fields.keys() - set(given)}
    recipe = recipe.model_copy(update=changes) if changes else recipe
    for operation in (op for view in recipe.views() for op, _ in view.built_in):
        if problem := _why_unsuitable(operation, pixels.is_rgb8):
            raise UsageError(f"The data is {pixels}. {problem}")
    return recipe


def describe(recipe: Recipe, pixels: PixelFormat) -> str | None:
    """Words what a suited recipe does to the bands, or returns None if there is nothing to say."""
    field = getattr(recipe, "augment", None)
    if not (field or pixels.is_native):
        return None
    chosen = pixels.only(recipe.bands)
    parts = [str(chosen)]
    if chosen.is_native and not chosen.is_rgb8:
        parts.append("normalised by the " + ("stored" if recipe.mean == chosen.mean else "given") + " statistics")
    if field:
        parts.append(f"the operations for {field}")
    if isinstance(recipe, Augmentation):
        solarizes = any(getattr(recipe, "solarize_probabilities", ())) or bool(
            getattr(recipe, "solarize_probability", 0)
        )
        amounts = {"hue": recipe.hue, "saturation": recipe.saturation, "grey": recipe.grey_probability}
        if left_out := [name for name, amount in (amounts | {"solarising": solarizes}).items() if not amount]:
            parts.append(f"left out: {', '.join(left_out)}")
    return "; ".join(parts)


def _usual_settings(field: str | None, is_rgb8: bool) -> dict[str, Any]:
    if is_rgb8:
        return _BY_FIELD[field] if field else {}
    if field is None:
        return _NO_COLOUR | _ONLY_FOR_RGB
    colour = _NO_COLOUR if field == "pathology" else {}
    return _BY_FIELD[field] | colour | _ONLY_FOR_RGB | (_FOR_MICROSCOPY_BANDS if field == "microscopy" else {})


def _normalisation(recipe: Recipe, chosen: PixelFormat, is_rgb8: bool, given: Collection[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {} if is_rgb8 else {"bands": chosen.bands}
    for name in ("mean", "std"):
        own, stored = getattr(recipe, name), getattr(chosen, name)
        if is_rgb8 and stored and name not in recipe.model_fields_set:
            own = changes[name] = tuple(value / 255 for value in stored)
        # Numbers that come with RGB weights or settings mean nothing for other bands.
        elif not is_rgb8 and (own == IMAGENET[name] or not (name in given or recipe.bands)):
            own = changes[name] = stored
        if len(own) != len(chosen.bands):
            raise UsageError(
                f"The recipe's {name} has {len(own)} value(s), and the data is {chosen}. Give one for each band, or "
                "leave it out."
            )
    return changes


def _why_unsuitable(operation: Operation, is_rgb8: bool) -> str | None:
    name = type(operation).__name__
    if is_rgb8:
        is_for_bands = isinstance(operation, BandJitter | BandDrop)
        return f"{name} is only for native images of other bands or more bits. Leave it out." if is_for_bands else None
    if isinstance(operation, StainJitter | RandAugment):
        return f"{name} is only for 8-bit RGB. Leave it out, or convert with {option('pixels', 'rgb8')}."
    if isinstance(operation, ColorJitter) and operation.hue:
        return "Only 8-bit RGB has a hue to jitter. Set hue to 0."
    if isinstance(operation, Rotate) and operation.fill:
        return "Rotate's fill is an RGB colour. Leave it out, and the corners get each band's mean."
    return None
