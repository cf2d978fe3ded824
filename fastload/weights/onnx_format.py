"""Writing a backbone as ONNX, and checking the file in onnxruntime."""

import importlib.util
import json
import logging
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fastload.errors import FastloadError, missing_extra, summary_of
from fastload.files import publish
from fastload.models import outputs
from fastload.weights import descriptions, files
from fastload.weights.weights import Weights
from fastload.wording import option

_MOST_EMBEDDED_BYTES = 1_900_000_000  # An ONNX file holds up to 2 GiB. Larger weights go into a file beside it.
_TOLERANCE = 1e-4  # This is a fraction of the largest value of the vectors.


class _Vectors(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return outputs.features(self.backbone, images)[0]  # Our ViT's `vectors` would fix the batch size in the graph.


def require_installed() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "onnx")


def write(weights: Weights, path: Path, out: Path) -> list[str]:
    """A large model names its file of weights, so both are first written under their final names, in a folder."""
    with tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as folder:
        model = Path(folder, out.name)
        notes = [_write_checked(weights, model)]
        for beside in set(model.parent.iterdir()) - {model}:
            if (target := out.with_name(beside.name)).exists():
                raise FastloadError(f"{target} already exists. Remove it, or name another {option('out')}.")
            publish(beside, target)
            notes.append(f"Its weights are in {target}, which must stay beside it.")
        model.rename(path)
    return notes


@torch.no_grad()
def _write_checked(weights: Weights, path: Path) -> str:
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
        reason = summary_of(error.__cause__ or error)
        raise FastloadError(
            f"torch cannot write this model as ONNX ({reason}). Use {option('format', 'timm')}."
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
    view = weights.view()
    sides = "both sides" if view.squash else "the short side"
    scaling = f", divide by 255, and normalise with mean={list(weights.mean)} and std={list(weights.std)}"
    return (
        f"It maps float32 'images' of (batch, {bands}, {size}, {size}) to 'embeddings'. onnxruntime gives our features "
        f"within {worst:.0e}. Resize {sides} to {weights.short_side} ({view.interpolation}), crop the centre"
        f"{', and normalise' if weights.pixels.recipe_bands else scaling}."
    )


def _error_in_onnxruntime(path: Path, images: Tensor, expected: Tensor) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [found] = session.run(None, {"images": images.numpy()})
    return float((torch.from_numpy(found) - expected).abs().max() / expected.abs().max().clamp(min=1e-12))
