"""Models in each library's layout. This file finds the family whose module knows the names.

Our ViT's own tensors have DINOv2's official names. No other file of `weights` knows what a ViT is made of.
"""

from collections.abc import Callable
from typing import Any

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors, Translation
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.weights.configs import Config
from fastload.weights.layouts import dinov2, dinov3, dinov3_convnext, dinov3_released, finding
from fastload.weights.layouts.finding import NoBackboneError
from fastload.weights.layouts.shapes import band_count, require_fit, vit_of
from fastload.weights.weights import Weights

__all__ = ["NoBackboneError", "band_count", "require_fit"]

_TYPES_IN_TRANSFORMERS = (dinov2.PLAIN, dinov2.WITH_REGISTERS, dinov3.TYPE, dinov3_convnext.TYPE)
# These are by the ViT's positions, and then by the format. Each is also given the sides of the images.
_WRITERS: dict[str, dict[str, Callable[[ViTSettings, Tensors, tuple[int, int]], Translation]]] = {
    "table": {"dinov2": dinov2.to_official, "timm": dinov2.to_timm, "huggingface": dinov2.to_transformers},
    "rotary": {"timm": dinov3.to_timm, "huggingface": dinov3.to_transformers},
}


# ---- Reading


def from_state(state: Any, origin: object, student: bool = False, **known: Any) -> Weights:
    """Finds a ViT in what a lone weights file holds. `known` are those of its settings that are recorded."""
    found = finding.vit_in(state, origin, student)
    if known.get("positions") == "rotary":  # Only our own exports record that, and they have timm's names.
        return dinov3.from_names_of_timm(found.tensors, origin, known)
    if dinov3_released.PERIODS in found.tensors:
        return dinov3_released.read(found.tensors, origin)
    return dinov2.from_found(found, origin, **known)


def from_timm(name: str, arguments: Config, tensors: Tensors, origin: object, is_from_a_run: bool) -> Weights | None:
    """None unless our ViT stands for timm's model of that name and those arguments."""
    return dinov2.from_timm(name, arguments, tensors, origin) or dinov3.from_timm(
        name, arguments, tensors, origin, is_from_a_run
    )


def type_in_transformers(config: Config, origin: object) -> str:
    """Refuses the types that `from_transformers` does not read."""
    if (kind := config.take("model_type", str, "").replace("-", "_")) not in _TYPES_IN_TRANSFORMERS:
        raise FastloadError(f"{origin} holds a model of the type {kind!r}. {finding.SUPPORTED}")
    return kind


def from_transformers(kind: str, config: Config, tensors: Tensors, origin: object) -> tuple[Weights, int]:
    """Also gives the number of channels that the model takes. It takes or passes over each key of that type."""
    if kind == dinov3_convnext.TYPE:
        return dinov3_convnext.from_transformers(config, tensors, origin)
    if kind == dinov3.TYPE:
        weights = dinov3.from_transformers(config, tensors, origin)
    else:
        weights = dinov2.from_transformers(kind, config, tensors, origin)
    return weights, band_count(weights.tensors)


# ---- Writing


def has_names(weights: Weights, library: str) -> bool:
    if isinstance(weights.architecture, ViTSettings):
        return library in _WRITERS[weights.architecture.positions]
    return library != "dinov2" and weights.architecture.translate(library, weights.tensors) is not None


def translate(weights: Weights, library: str) -> Translation:
    """The model must have names in that library. Architectures other than our ViT give their own."""
    if translation := weights.architecture.translate(library, weights.tensors):
        return translation
    vit = vit_of(weights)
    return _WRITERS[vit.positions][library](vit, weights.tensors, weights.sides)


def settings_not_in_tensors(weights: Weights, has_names_of_timm: bool) -> dict[str, Any] | None:
    """What `from_state` must be told of an exported file, if the model is our ViT."""
    if not isinstance(vit := weights.architecture, ViTSettings):
        return None
    if vit.is_rotary:
        return vit.model_dump(include=dinov3.NOT_IN_TENSORS)
    # Unless the images are square, the exported position table is made for timm's resizing.
    resizing = dinov2.RESIZING_IN_TIMM if has_names_of_timm and not weights.is_square else {}
    return vit.model_dump(include=dinov2.NOT_IN_TENSORS) | resizing


def outer_layers_in_timm(architecture: TimmArchitecture) -> dict[str, Any]:
    """Our ViT's are known here, so that exporting it does not need timm."""
    is_vit = any(family.NAME_IN_TIMM.fullmatch(architecture.name) for family in (dinov2, dinov3))
    return {"first_conv": "patch_embed.proj", "classifier": "head"} if is_vit else architecture.outer_layers()
