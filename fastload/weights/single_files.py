"""A model in one file, with no configuration beside it: the official format, a trainer's checkpoint, or an export."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastload.errors import FastloadError
from fastload.models.architecture import Tensors
from fastload.models.timm_architecture import TimmArchitecture
from fastload.weights import classifiers, descriptions, files, layouts
from fastload.weights.weights import Weights


def read(content: files.Content, path: Path, student: bool, heads: int | None) -> Weights:
    """`heads` is for a file that does not say. With `student`, the weights that learn are taken, not their average."""
    fields: dict[str, Any] = {}
    description = json.loads(content.description or "{}")
    known: dict[str, Any] = {"heads": heads} if heads else {}
    if description:
        fields = descriptions.view_fields(description, path) | descriptions.own_fields(description, path)
        if "timm" in description:
            weights = Weights(TimmArchitecture(**description["timm"]), dict(content.state), **fields)
            return classifiers.from_timm(weights, content.state, description, path)
        known = description["model"]
    try:
        weights = replace(layouts.from_state(content.state, path, student, **known), **fields)
    except layouts.NoBackboneError as error:
        if not content.skipped:
            raise
        raise FastloadError(
            *error.lines,
            f"It also holds objects, such as {content.skipped[0]}, that were left out because loading them would run "
            "code. If the model is among them, save only its state dict.",
        ) from None
    weights.require_band_count(layouts.band_count(weights.tensors), path)
    return classifiers.from_timm(weights, content.state, description, path)


def write(weights: Weights, tensors: Tensors, path: Path, timm_config: dict[str, Any] | None = None) -> None:
    """Adds what bare tensors would not tell `read`. Those of a ViT are read back as one, and all others by timm."""
    unseen = layouts.settings_not_in_tensors(weights, has_names_of_timm=bool(timm_config))
    model = {"model": unseen} if unseen else {"timm": timm_config}
    description = descriptions.view_entries(weights) | model | descriptions.own_entries(weights)
    if unseen and "positions" in unseen:
        description["version"] = descriptions.WITH_ROTARY_POSITIONS
    files.write(tensors, path, json.dumps(description))


def write_official(weights: Weights, path: Path, out: Path) -> list[str]:
    tensors, arguments, _ = layouts.translate(weights, "dinov2")
    write(weights, tensors, path)
    return [f"Build the official model with {as_keywords(arguments)}."]


def as_keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())
