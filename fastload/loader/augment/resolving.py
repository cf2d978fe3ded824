"""Resolving a recipe for its field and its data: which bands, their normalisation, and which operations."""

from collections.abc import Collection
from typing import Any, TypeVar

from fastload.beton.pixels import Bands, PixelFormat, Rgb8
from fastload.errors import UsageError
from fastload.loader.augment.operations.bands import BandDrop, BandJitter
from fastload.loader.augment.operations.base import Operation
from fastload.loader.augment.operations.colours import ColorJitter, Solarize, StainJitter
from fastload.loader.augment.operations.randaugment import RandAugment
from fastload.loader.augment.operations.turning import Rotate
from fastload.loader.augment.recipes import IMAGENET, Augmentation, Recipe
from fastload.wording import counted, option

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
# For bands, these go on top. A field that is not listed changes no colours.
_FOR_BANDS_BY_FIELD: dict[str | None, dict[str, Any]] = {
    "satellite": {},
    "microscopy": {"jitter_probability": 0.0, "band_jitter_probability": 0.8, "band_drop_probability": 0.2},
}
_ONLY_FOR_RGB = {"hue": 0.0, "stain_probability": 0.0, "randaugment": None}


def resolve_recipe(recipe: AnyRecipe, pixels: PixelFormat, given: Collection[str] | None = None) -> AnyRecipe:
    """It never changes the settings that the user has `given`, by default all that were passed to the recipe.

    Resolving the result again changes nothing.
    """
    given = recipe.model_fields_set if given is None else given
    normalisation_for, settings_for, why_unsuitable = _RULES[type(pixels)]
    chosen = pixels.only(recipe.bands)
    changes = normalisation_for(recipe, chosen, given)
    for name in IMAGENET:
        if (count := len(changes.get(name, getattr(recipe, name)))) != len(chosen.bands):
            raise UsageError(
                f"The recipe's {name} has {counted(count, 'value')}, and the data is {chosen}. Give one for each "
                "band, or leave it out."
            )
    if isinstance(recipe, Augmentation):
        usual = settings_for(recipe.augment)
        changes |= {name: usual[name] for name in usual.keys() & type(recipe).model_fields.keys() - set(given)}
    recipe = recipe.model_copy(update=changes) if changes else recipe
    if problem := next(filter(None, map(why_unsuitable, _operations_of(recipe))), None):
        raise UsageError(f"The data is {pixels}. {problem}")
    return recipe


def for_further_pictures(recipe: AnyRecipe) -> AnyRecipe:
    """They are always RGB, so a resolved recipe's statistics do not apply to them if it has native bands."""
    return recipe.model_copy(update={**IMAGENET, "bands": ()}) if recipe.bands else recipe


def describe(recipe: Recipe, pixels: PixelFormat) -> str | None:
    """Words what a resolved recipe does to the bands, or returns None if there is nothing to say."""
    field = getattr(recipe, "augment", None)
    if not (field or pixels.is_native):
        return None
    chosen = pixels.only(recipe.bands)
    parts = [str(chosen)]
    if recipe.bands:
        parts.append("normalised by the " + ("stored" if recipe.mean == chosen.mean else "given") + " statistics")
    if field:
        parts.append(f"the operations for {field}")
    if isinstance(recipe, Augmentation):
        solarizes = any(isinstance(operation, Solarize) for operation in _operations_of(recipe))
        amounts = {"hue": recipe.hue, "saturation": recipe.saturation, "grey": recipe.grey_probability}
        if left_out := [name for name, amount in (amounts | {"solarising": solarizes}).items() if not amount]:
            parts.append(f"left out: {', '.join(left_out)}")
    return "; ".join(parts)


def _operations_of(recipe: Recipe) -> list[Operation]:
    return [operation for view in recipe.views() for operation, _ in view.built_in]


def _rgb_normalisation(recipe: Recipe, chosen: PixelFormat, given: Collection[str]) -> dict[str, Any]:
    measured = IMAGENET.keys() - recipe.model_fields_set if chosen.is_native else ()
    return {name: tuple(value / chosen.full_scale for value in getattr(chosen, name)) for name in measured}


def _band_normalisation(recipe: Recipe, chosen: PixelFormat, given: Collection[str]) -> dict[str, Any]:
    changes = {"bands": chosen.bands}
    for name, for_rgb in IMAGENET.items():
        # Numbers that come with RGB weights or settings mean nothing for other bands.
        if getattr(recipe, name) == for_rgb or not (name in given or recipe.bands):
            changes[name] = getattr(chosen, name)
    return changes


def _rgb_settings(field: str | None) -> dict[str, Any]:
    return _BY_FIELD[field] if field else {}


def _band_settings(field: str | None) -> dict[str, Any]:
    return _rgb_settings(field) | _FOR_BANDS_BY_FIELD.get(field, _NO_COLOUR) | _ONLY_FOR_RGB


def _why_not_for_rgb(operation: Operation) -> str | None:
    if isinstance(operation, BandJitter | BandDrop):
        return f"{type(operation).__name__} is only for native images of other bands or more bits. Leave it out."
    return None


def _why_not_for_bands(operation: Operation) -> str | None:
    name = type(operation).__name__
    if isinstance(operation, StainJitter | RandAugment):
        return f"{name} is only for 8-bit RGB. Leave it out, or convert with {option('pixels', 'rgb8')}."
    if isinstance(operation, ColorJitter) and operation.hue:
        return "Only 8-bit RGB has a hue to jitter. Set hue to 0."
    if isinstance(operation, Rotate) and operation.fill:
        return "Rotate's fill is an RGB colour. Leave it out, and the corners get each band's mean."
    return None


_RULES = {
    Rgb8: (_rgb_normalisation, _rgb_settings, _why_not_for_rgb),
    Bands: (_band_normalisation, _band_settings, _why_not_for_bands),
}
