"""A classifier's head as the last layer of a model of timm or transformers, and back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastload.errors import FastloadError, UsageError
from fastload.models.architecture import Tensors
from fastload.models.heads import ClassHead
from fastload.models.timm_architecture import TimmArchitecture
from fastload.models.vit import ViTSettings
from fastload.terminal import warn
from fastload.weights import descriptions, layouts
from fastload.weights.weights import Weights
from fastload.wording import option

TOLERANCE = 1e-3  # Another library's logits may differ from ours by this fraction of the largest.
_IN_TRANSFORMERS = "classifier"


def has_place_in(weights: Weights, format: str) -> bool:
    """Whether that format can hold the model's head."""
    # transformers has a classifier for DINOv2, and none for DINOv3.
    is_dinov2 = isinstance(weights.architecture, ViTSettings) and not weights.architecture.is_rotary
    has_layer = format == "timm" or (format == "huggingface" and is_dinov2)
    return format == "onnx" or (has_layer and isinstance(weights.head, ClassHead))


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12))


# ---- timm


@torch.no_grad()
def to_timm(weights: Weights, tensors: Tensors, architecture: TimmArchitecture) -> tuple[Tensors, TimmArchitecture]:
    """`tensors` and `architecture` are the backbone's, in timm's terms. A distilled DeiT has two last layers."""
    weight, bias = _as_linear(weights)
    architecture, bands = architecture.for_classes(len(bias)), len(weights.mean)
    last: Tensors = {}
    for layer in _layers_in_timm(architecture):
        last |= {f"{layer}.weight": weight, f"{layer}.bias": bias}
    if isinstance(weights.architecture, ViTSettings):  # Its layer is known, so exporting it does not need timm.
        return tensors | last, architecture
    module = architecture.build(bands).eval()
    images = torch.randn(2, bands, *weights.sides, generator=torch.Generator().manual_seed(0))
    expected, state = weights.build_predictor(torch.device("cpu"))(images), module.state_dict()
    if all(name in state and state[name].numel() == values.numel() for name, values in last.items()):
        # In some models the layer is a convolution of 1 × 1.
        tensors = tensors | {name: values.view_as(state[name]) for name, values in last.items()}
        is_complete = tensors.keys() >= state.keys()
        if is_complete and relative_error(architecture.load(bands, tensors).eval()(images), expected) <= TOLERANCE:
            return tensors, architecture
    raise UsageError(
        f"The last layer of {architecture} cannot compute this head's logits, so nothing was written. Pass "
        f"{option('format', 'onnx')}."
    )


def from_timm(weights: Weights, saved: Tensors, description: dict[str, Any], origin: object) -> Weights:
    """Gives `weights` the head that `description` speaks of, if any. `saved` are all tensors of their file."""
    if (head := _described(description, description.get("label_names"), origin)) is None:
        return weights
    layers = ["head"]  # This is the name in timm's DINOv2 and DINOv3, whose backbone has already been read without it.
    if isinstance(weights.architecture, TimmArchitecture):
        layers = _layers_in_timm(weights.architecture)
        kept = {name: tensor for name, tensor in weights.tensors.items() if name.rpartition(".")[0] not in layers}
        weights = replace(weights, architecture=weights.architecture.for_classes(0), tensors=kept)
    return _with_head(weights, head, saved, layers[0], origin)


def _layers_in_timm(architecture: TimmArchitecture) -> list[str]:
    layers = layouts.outer_layers_in_timm(architecture)["classifier"] or ()
    return [layers] if isinstance(layers, str) else list(layers)


# ---- transformers


def to_transformers(weights: Weights, tensors: Tensors, config: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Its classifier takes the CLS token and then the mean patch, for which ours has weights of zero."""
    head, (weight, bias) = weights.head, _as_linear(weights)
    assert isinstance(head, ClassHead)
    tensors = {f"{config['model_type']}.{name}": tensor for name, tensor in tensors.items()}
    tensors |= {f"{_IN_TRANSFORMERS}.weight": F.pad(weight, (0, head.width)), f"{_IN_TRANSFORMERS}.bias": bias}
    return tensors, config | {
        "architectures": [config["architectures"][0].removesuffix("Model") + "ForImageClassification"],
        "id2label": {str(number): name for number, name in enumerate(head.classes)},
        "label2id": {name: number for number, name in enumerate(head.classes)},
        "problem_type": f"{'multi' if head.is_multi_label else 'single'}_label_classification",
    }


def from_transformers(weights: Weights, saved: Tensors, description: dict[str, Any], origin: object) -> Weights:
    """As `from_timm`."""
    by_number = description.get("id2label")
    names = [by_number.get(str(number)) for number in range(len(by_number))] if isinstance(by_number, dict) else None
    head = _described(description, names, origin)
    return _with_head(weights, head, saved, _IN_TRANSFORMERS, origin) if head else weights


# ---- Both


def _as_linear(weights: Weights) -> tuple[Tensor, Tensor]:
    assert isinstance(weights.head, ClassHead)
    layers = weights.head.build()
    layers.load_state_dict(weights.tensors_of_head)
    return layers.as_linear()


def _described(description: dict[str, Any], names: Sequence[Any] | None, origin: object) -> ClassHead | None:
    """`names` are the library's own record of the classes. They count, since users rename classes there."""
    if (head := descriptions.head_in(description, origin)) is None:
        return None
    if not isinstance(head, ClassHead):
        raise FastloadError(f"The {descriptions.HEAD_KEY} in {origin} is no classifier's. Export the model again.")
    are_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return head.model_copy(update={"classes": tuple(names)}) if names and are_names else head


def _with_head(weights: Weights, head: ClassHead, saved: Tensors, layer: str, origin: object) -> Weights:
    """The library keeps our description when it trains the model further, which may leave it untrue."""
    weight, bias = (saved.get(f"{layer}.{name}") for name in ("weight", "bias"))
    if weight is None or bias is None or len(weight) != len(head.classes) or weight.flatten(1)[:, head.width :].any():
        warn(f"The head of {origin} has changed since fastload exported it, so only its backbone is read.")
        return weights
    layers = head.build()
    layers.linear.load_state_dict({"weight": weight.flatten(1)[:, : head.width], "bias": bias})
    return replace(weights, head=head, head_tensors=layers.state_dict(prefix="head."))
