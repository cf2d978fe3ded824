"""Writing a backbone for transformers, the official code, timm or ONNX."""

import json
import os
import re
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder, publish
from fastload.models.namings import Tensors
from fastload.models.timm_models import AnyWeights, TimmWeights
from fastload.models.weights import ViTWeights
from fastload.runs.tensor_files import write_safetensors
from fastload.terminal import say, warn
from fastload.weights import (
    files,
    folders,
    onnx_format,
    processors,
    reader,
    single_files,
    timm_format,
    transformers_format,
)
from fastload.weights.descriptions import view_of
from fastload.wording import option

FORMATS = ("huggingface", "dinov2", "timm", "onnx")


def export_run(
    name: str, format: str, out: Path, student: bool, size: int | None = None, heads: int | None = None
) -> None:
    if format == "onnx":
        onnx_format.require_installed()
    weights = reader.read_named(name, student=student, heads=heads, size=size)
    notes = export(weights, format, out)
    is_dinov2 = (weights.run_settings or {}).get("method", "dinov2") == "dinov2"
    step, total = weights.step, weights.total_steps
    when = "" if step is None else f", from step {step:,}{f' of {total:,}' if total else ''}"
    say(f"Wrote the {weights.role if is_dinov2 else 'backbone'} to {out}{when}.", *notes)
    is_chosen_step = re.search(r"@(best|\d+)$", name) and not Path(name).exists()
    if step is not None and total and step < total and not is_chosen_step:
        warn(f"The run is unfinished at that step: {total - step:,} more were planned. `fastload train` resumes it.")


def export(weights: AnyWeights, format: str, out: Path) -> list[str]:
    """Returns what the user should know. `out` appears only when it is whole."""
    if isinstance(weights, TimmWeights) and format not in ("timm", "onnx"):
        raise UsageError(
            f"The model is timm's {weights.model.name}, not a DINOv2 ViT. Pass {option('format', 'timm')}, or onnx."
        )
    if (format == "onnx") != (out.suffix.lower() == ".onnx"):
        raise UsageError(
            f"{option('format', 'onnx')} goes with a name that ends in .onnx, and no other format does. Change {out}."
        )
    if out.exists() and (format == "onnx" or not (out.is_dir() and not any(out.iterdir()))):
        raise FastloadError(f"{out} already exists. Remove it, or name another {option('out')}.")
    view_of(weights)  # Every format describes the view, so a model without one is refused.
    make_output_folder(out.parent)
    partial = out.absolute().with_name(f".partial-{os.getpid()}{out.suffix if out.suffix.isascii() else ''}")
    try:
        if format == "onnx":
            return _onnx(weights, partial, out) + _notes_on_pixels(weights)
        if isinstance(weights, TimmWeights) or format == "timm":
            notes = _timm(weights, partial, out)
        else:
            notes = {"huggingface": _hugging_face, "dinov2": _official}[format](weights, partial, out)
        publish(partial, out)
        return notes + _notes_on_pixels(weights)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def _onnx(weights: AnyWeights, folder: Path, out: Path) -> list[str]:
    """A large model names its file of weights, so both are written under their final names, in `folder`."""
    folder.mkdir()
    notes = [onnx_format.write(weights, folder / out.name)]
    for beside in set(folder.iterdir()) - {folder / out.name}:
        if (target := out.with_name(beside.name)).exists():
            raise FastloadError(f"{target} already exists. Remove it, or name another {option('out')}.")
        publish(beside, target)
        notes.append(f"Its weights are in {target}, which must stay beside it.")
    publish(folder / out.name, out)
    return notes


def _notes_on_pixels(weights: AnyWeights) -> list[str]:
    if weights.pixels.is_rgb8:
        scaled = [(kind, ends) for kind, ends in weights.pixels.scaled.items() if ends != (0, 255)]
        return [f"In training, {low:g} to {high:g} of {kind} images was 0 to 255." for kind, (low, high) in scaled]
    mean, std = ([float(f"{value:.6g}") for value in values] for values in (weights.mean, weights.std))
    return [f"It takes {weights.pixels}, as (value − mean) / std with mean={mean} and std={std}."]


def _save(tensors: Tensors, path: Path, description: str | None = None) -> None:
    """Other libraries ignore the `description`."""
    state = OrderedDict((name, tensor.clone(memory_format=torch.contiguous_format)) for name, tensor in tensors.items())
    notes = {files.DESCRIPTION_KEY: description} if description else {}
    if path.suffix == ".safetensors":
        write_safetensors(state, path, {"format": "pt", **notes})
        return
    vars(state).update(notes)
    with path.open("wb") as file:
        torch.save(state, file)


def _save_folder(folder: Path, tensors: Tensors, documents: dict[str, dict[str, Any]]) -> None:
    folder.mkdir()
    _save(tensors, folder / "model.safetensors")
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")


def _resize_note(weights: ViTWeights, library: str) -> str:
    return (
        f"{library} resizes positions in its own way, so the table is stored at the training size: features agree at "
        f"{weights.image_size} px, and differ slightly at other sizes."
    )


def _hugging_face(weights: ViTWeights, partial: Path, out: Path) -> list[str]:
    _save_folder(partial, *transformers_format.written(weights))
    notes = [f"Load it with transformers.AutoModel.from_pretrained({str(out)!r}).", *processors.advice(weights.pixels)]
    if not transformers_format.resizes_positions_alike(weights):
        notes.append(_resize_note(weights, "transformers"))
    return notes


def _official(weights: ViTWeights, partial: Path, out: Path) -> list[str]:
    _save(weights.tensors, partial, single_files.describe(weights))
    return [f"Build the official model with {single_files.official_arguments(weights)}."]


def _timm(weights: AnyWeights, partial: Path, out: Path) -> list[str]:
    """Writes a file or a folder."""
    architecture, tensors = timm_format.converted(weights)
    if out.suffix in files.SUFFIXES:
        _save(tensors, partial, single_files.describe(weights))
        keywords = ", ".join(f"{key}={value!r}" for key, value in architecture.arguments.items())
        call = f"{architecture.name!r}, checkpoint_path={str(out)!r}, {keywords}"
    else:
        _save_folder(partial, tensors, {folders.CONFIG: timm_format.written_config(weights, architecture)})
        call = f"{f'local-dir:{out}'!r}, pretrained=True"
    notes = [f"Load it with timm.create_model({call})."]
    return [*notes, _resize_note(weights, "timm")] if isinstance(weights, ViTWeights) else notes
