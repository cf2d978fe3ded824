"""A model in one file, with no configuration beside it: the official format, a trainer's checkpoint, or an export."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastload.errors import FastloadError
from fastload.models import namings
from fastload.models.timm_models import AnyWeights, TimmArchitecture, TimmWeights
from fastload.models.weights import ViTWeights
from fastload.weights import descriptions
from fastload.weights.files import Content


def read(content: Content, path: Path, student: bool, heads: int | None) -> AnyWeights:
    """`heads` is for a file that does not say. With `student`, the weights that learn are taken, not their average."""
    if content.description:
        return _as_described(content.state, json.loads(content.description), path)
    try:
        backbone = namings.find_backbone(content.state, path, student)
    except namings.NoBackboneError as error:
        if not content.skipped:
            raise
        raise FastloadError(
            *error.lines,
            f"It also holds objects, such as {content.skipped[0]}, that were left out because loading them would run "
            "code. If the model is among them, save only its state dict.",
        ) from None
    known: dict[str, Any] = {"heads": heads} if heads else {}
    if backbone.is_hugging_face:
        known["position_offset"] = 0.0
    weights = ViTWeights.inferred(backbone.tensors, path, **known)
    return replace(weights, role=backbone.role)


def _as_described(state: Any, description: dict[str, Any], path: Path) -> AnyWeights:
    fields = descriptions.view_fields(description, path) | descriptions.own_fields(description, path)
    if "timm" in description:
        return TimmWeights(TimmArchitecture(**description["timm"]), dict(state), **fields)
    tensors = namings.find_backbone(state, path).tensors
    return replace(ViTWeights.inferred(tensors, path, **description["model"]), **fields)


def describe(weights: AnyWeights) -> str:
    """What bare tensors would not tell `read`."""
    if isinstance(weights, TimmWeights):
        model = {"timm": weights.model._asdict()}
    else:
        model = {"model": weights.model.model_dump(include={"heads", "position_offset", "position_antialias"})}
    return json.dumps(descriptions.view_entries(weights) | model | descriptions.own_entries(weights))


def official_arguments(weights: ViTWeights) -> str:
    """Words the arguments with which the official code builds this model."""
    model = weights.model
    return (
        f"img_size={(model.position_grid or 0) * model.patch_size}, patch_size={model.patch_size}, "
        f"embed_dim={model.width}, depth={model.depth}, num_heads={model.heads}, mlp_ratio={model.mlp_ratio}, "
        f"ffn_layer={'swiglufused' if model.ffn == 'swiglu' else 'mlp'!r}, num_register_tokens={model.registers}, "
        f"interpolate_offset={model.position_offset}, interpolate_antialias={model.position_antialias}, "
        f"in_chans={weights.band_count}, init_values=1.0, block_chunks=0"
    )
