"""Writing a model as ONNX, and checking the file in onnxruntime."""

import importlib.util
import json
import logging
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

from fastload.errors import FastloadError, missing_extra, summary_of
from fastload.files import publish
from fastload.models.heads import ClassHead, PixelHead
from fastload.weights import classifiers, descriptions, files, sizes
from fastload.weights.onnx_graph import Graph, Interface
from fastload.weights.weights import Weights
from fastload.wording import option

_MOST_EMBEDDED_BYTES = 1_900_000_000  # An ONNX file holds up to 2 GiB. Larger weights go into a file beside it.
# Each is a fraction of that output's largest value.
_TOLERANCES = {"embeddings": 1e-4, "patches": 1e-4, "logits": classifiers.TOLERANCE}


def require_installed() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting to ONNX", "onnx")


def write(weights: Weights, path: Path, out: Path, interface: Interface | None = None) -> list[str]:
    """A large model names its file of weights, so both are first written under their final names, in a folder."""
    with tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as folder:
        model = Path(folder, out.name)
        notes = _write_checked(weights, interface or Interface(), model)
        for beside in set(model.parent.iterdir()) - {model}:
            if (target := out.with_name(beside.name)).exists():
                raise FastloadError(f"{target} already exists. Remove it, or name another {option('out')}.")
            publish(beside, target)
            notes.append(f"Its weights are in {target}, which must stay beside it.")
        model.rename(path)
    return notes


@torch.no_grad()
def _write_checked(weights: Weights, interface: Interface, path: Path) -> list[str]:
    """Returns how to use the file."""
    graph = Graph(weights, interface)
    given = graph.example(3)
    expected = graph.results(given)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (given[:2],),
                input_names=[graph.input_name],
                output_names=list(expected),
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
    program.model.metadata_props.update(_metadata(weights, interface))
    for node in program.model.graph.all_nodes():  # Their stack traces would give away the paths of this machine.
        node.metadata_props.clear()
    program.save(path, external_data=sum(t.nbytes for t in graph.state_dict().values()) > _MOST_EMBEDDED_BYTES)
    worst = _checked_in_onnxruntime(path, graph.input_name, given, expected)
    kind, shape = str(given.dtype).removeprefix("torch."), ", ".join(map(str, given.shape[1:]))
    return [
        f"It maps {kind} {graph.input_name!r} of (batch, {shape}) to {', '.join(map(repr, expected))}. onnxruntime "
        f"gives our values within {worst:.0e}.",
        *_preparation(weights, interface),
    ]


def _metadata(weights: Weights, interface: Interface) -> dict[str, str]:
    description = descriptions.view_entries(weights) | descriptions.own_entries(weights)
    if not interface.normalised:  # Whoever reads an earlier version would normalise the pixels a second time.
        description |= {"version": descriptions.WITH_HEAD_OR_SHAPE, "input": "pixels"}
    entries: dict[str, object] = {files.DESCRIPTION_KEY: description}
    if weights.head:
        is_multi_label = isinstance(weights.head, ClassHead) and weights.head.is_multi_label
        entries |= {"classes": weights.head.classes, "is_multi_label": is_multi_label}
    return {key: json.dumps(value) for key, value in entries.items()}


def _checked_in_onnxruntime(path: Path, name: str, given: Tensor, expected: dict[str, Tensor]) -> float:
    """Returns the largest error, at two batch sizes other than that of the export."""
    import onnxruntime

    session, worst = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), 0.0
    checked = [output for output in expected if output in _TOLERANCES]
    for count in (1, len(given)):
        for output, found in zip(checked, session.run(checked, {name: given[:count].numpy()}), strict=True):
            error = classifiers.relative_error(torch.from_numpy(found), expected[output][:count])
            if not error <= _TOLERANCES[output]:
                raise FastloadError(
                    f"onnxruntime's {output} differ from the model's by {error:.1e} of their size, so nothing was "
                    f"written. Upgrade onnxscript and onnxruntime, or use another {option('format')}."
                )
            worst = max(worst, error)
    return worst


def _preparation(weights: Weights, interface: Interface) -> list[str]:
    """Says how an image becomes the model's input."""
    view, frame = weights.view(), sizes.frame_of(weights.sides, weights.short_side)
    if isinstance(weights.head, PixelHead):
        geometry = f"Give it windows of the images {weights.head.scale}, and average the logits where they overlap."
    else:
        how = "Stretch each image to" if view.squash else "Resize each image until it just covers"
        cropping = "" if view.squash and frame == weights.sides else ", and crop the centre"
        geometry = f"{how} a height of {frame[0]} and a width of {frame[1]} ({view.interpolation}){cropping}."
    if not interface.normalised:
        return [geometry, f"It normalises the pixels itself. {option('normalised', True)} writes one that does not."]
    scaling = f"Divide by 255, and normalise with mean={list(weights.mean)} and std={list(weights.std)}."
    return [geometry] if weights.pixels.recipe_bands else [geometry, scaling]
