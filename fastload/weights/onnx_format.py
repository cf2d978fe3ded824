"""Writing a backbone as ONNX, and checking the file in onnxruntime."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fastload.errors import FastloadError, missing_extra
from fastload.models import outputs
from fastload.models.timm_models import AnyWeights
from fastload.models.vit import ViT
from fastload.weights import descriptions, files
from fastload.wording import option

_MOST_EMBEDDED_BYTES = 1_900_000_000  # An ONNX file holds up to 2 GiB. Larger weights go into a file beside it.
_TOLERANCE = 1e-4  # This is a share of the largest value of the vectors.


class _Vectors(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.backbone, ViT):  # Its own `forward` would fix the batch size in the graph.
            return self.backbone.last_layers(images)[0][:, 0]
        return outputs.vectors(self.backbone, images)


def require_installed() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "onnx")


@torch.no_grad()
def write(weights: AnyWeights, path: Path) -> str:
    """Returns how to use the file."""
    backbone, size, bands = weights.build(torch.device("cpu")), weights.image_size, len(weights.mean)
    images = torch.randn(3, bands, size, size, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Vectors(backbone).eval(),
                (images[:2],),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        raise FastloadError(
            f"torch cannot write this model as ONNX: {reason} Use {option('format', 'timm')}."
        ) from None
    assert program is not None
    description = descriptions.view_entries(weights) | descriptions.own_entries(weights)
    program.model.metadata_props[files.DESCRIPTION_KEY] = json.dumps(description)
    for node in program.model.graph.all_nodes():  # Their stack traces would give away the paths of this machine.
        node.metadata_props.clear()
    program.save(path, external_data=sum(t.nbytes for t in backbone.state_dict().values()) > _MOST_EMBEDDED_BYTES)
    worst = max(_error_in_onnxruntime(path, batch, outputs.vectors(backbone, batch)) for batch in (images[:1], images))
    if not worst <= _TOLERANCE:
        raise FastloadError(
            f"onnxruntime's features differ from the model's by {worst:.1e} of their size, so nothing was written. "
            f"Upgrade onnxscript and onnxruntime, or use another {option('format')}."
        )
    view = descriptions.view_of(weights)
    sides = "both sides" if view.squash else "the short side"
    scaling = f", divide by 255, and normalise with mean={list(weights.mean)} and std={list(weights.std)}"
    return (
        f"It maps float32 'images' of (batch, {bands}, {size}, {size}) to 'embeddings'. onnxruntime gives our features "
        f"within {worst:.0e}. Resize {sides} to {weights.short_side} ({view.interpolation}), crop the centre"
        f"{scaling if weights.pixels.is_rgb8 else ', and normalise'}."
    )


def _error_in_onnxruntime(path: Path, images: Tensor, expected: Tensor) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [found] = session.run(None, {"images": images.numpy()})
    return float((torch.from_numpy(found) - expected).abs().max() / expected.abs().max().clamp(min=1e-12))
