"""Writing a backbone for transformers, the official code, timm or ONNX."""

import json
import math
import os
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder, publish
from fastload.models import namings
from fastload.models.namings import Tensors
from fastload.models.timm_models import TimmArchitecture, TimmWeights
from fastload.models.weights import ViTWeights
from fastload.runs import backbones, models, onnx_export
from fastload.runs.backbones import AnyWeights
from fastload.runs.tensor_files import write_safetensors
from fastload.terminal import say, warn

FORMATS = ("huggingface", "dinov2", "timm", "onnx")
_OUTER_LAYERS_OF_A_VIT = {"first_conv": "patch_embed.proj", "classifier": "head"}


def export_run(
    name: str, format: str, out: Path, student: bool, size: int | None = None, heads: int | None = None
) -> None:
    if format == "onnx":
        onnx_export.require_installed()
    if not Path(name).exists() and (name.startswith("runs/") or Path(name).is_absolute()):
        raise UsageError(f"{name} does not exist. Name a run's folder, such as runs/imagenet.")
    weights = models.read_named(name, student=student, heads=heads, size=size)
    notes = export(weights, format, out)
    is_dinov2 = (weights.run_settings or {}).get("method", "dinov2") == "dinov2"
    step, total = weights.step, weights.total_steps
    when = "" if step is None else f", from step {step:,}{f' of {total:,}' if total else ''}"
    say(f"Wrote the {weights.role if is_dinov2 else 'backbone'} to {out}{when}.", *notes)
    if step is not None and total and step < total:
        warn(f"The run is unfinished at that step: {total - step:,} more were planned. `fastload train` resumes it.")


def export(weights: AnyWeights, format: str, out: Path) -> list[str]:
    """Returns what the user should know. `out` appears only when it is whole."""
    if isinstance(weights, TimmWeights) and format not in ("timm", "onnx"):
        raise UsageError(f"The model is timm's {weights.model.name}, not a DINOv2 ViT. Pass --format timm, or onnx.")
    if (format == "onnx") != (out.suffix.lower() == ".onnx"):
        raise UsageError(f"--format onnx goes with a name that ends in .onnx, and no other format does. Change {out}.")
    if out.exists() and (format == "onnx" or not (out.is_dir() and not any(out.iterdir()))):
        raise FastloadError(f"{out} already exists. Remove it, or name another --out.")
    make_output_folder(out.parent)
    partial = out.absolute().with_name(f".partial-{os.getpid()}{out.suffix if out.suffix.isascii() else ''}")
    try:
        if format == "onnx":
            return _onnx(weights, partial, out) + _notes_on_pixels(weights)
        if isinstance(weights, TimmWeights):
            notes = [_for_timm(weights, weights.model, weights.tensors, partial, out)]
        else:
            notes = {"huggingface": _hugging_face, "dinov2": _official, "timm": _timm}[format](weights, partial, out)
        publish(partial, out)
        return notes + _notes_on_pixels(weights)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def _onnx(weights: AnyWeights, folder: Path, out: Path) -> list[str]:
    """A large model names its file of weights, so both are written under their final names, in `folder`."""
    folder.mkdir()
    notes = [onnx_export.write(weights, folder / out.name)]
    for beside in set(folder.iterdir()) - {folder / out.name}:
        if (target := out.with_name(beside.name)).exists():
            raise FastloadError(f"{target} already exists. Remove it, or name another --out.")
        publish(beside, target)
        notes.append(f"Its weights are in {target}, which must stay beside it.")
    publish(folder / out.name, out)
    return notes


def _notes_on_pixels(weights: AnyWeights) -> list[str]:
    if weights.pixels.is_rgb8:
        scaled = weights.pixels.scaled.items()
        return [f"In training, {low:g} to {high:g} of {kind} images was 0 to 255." for kind, (low, high) in scaled]
    mean, std = ([float(f"{value:.6g}") for value in values] for values in (weights.mean, weights.std))
    return [f"It takes {weights.pixels}, as (value − mean) / std with mean={mean} and std={std}."]


def _save(tensors: Tensors, path: Path, description: str | None = None) -> None:
    """Other libraries ignore the `description`."""
    state = OrderedDict((name, tensor.clone(memory_format=torch.contiguous_format)) for name, tensor in tensors.items())
    notes = {models.DESCRIPTION_KEY: description} if description else {}
    if path.suffix == ".safetensors":
        write_safetensors(state, path, {"format": "pt", **notes})
        return
    vars(state).update(notes)
    with path.open("wb") as file:
        torch.save(state, file)


def _save_folder(folder: Path, tensors: Tensors, **documents: dict[str, Any]) -> None:
    folder.mkdir()
    _save(tensors, folder / "model.safetensors")
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n")


def _resize_note(weights: ViTWeights, library: str) -> str:
    return (
        f"{library} resizes positions in its own way, so the table is stored at the training size: features agree at "
        f"{weights.image_size} px, and differ slightly at other sizes."
    )


def _hugging_face(weights: ViTWeights, partial: Path, out: Path) -> list[str]:
    model = weights.model
    resizes_alike = (model.position_offset, model.position_antialias) == (0, bool(model.registers))
    tensors = weights.tensors if resizes_alike else weights.at_training_size()
    config = {
        "architectures": ["Dinov2WithRegistersModel" if model.registers else "Dinov2Model"],
        "model_type": "dinov2_with_registers" if model.registers else "dinov2",
        "hidden_size": model.width,
        "num_hidden_layers": model.depth,
        "num_attention_heads": model.heads,
        "mlp_ratio": int(model.mlp_ratio) if model.mlp_ratio == int(model.mlp_ratio) else model.mlp_ratio,
        "use_swiglu_ffn": model.ffn == "swiglu",
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "patch_size": model.patch_size,
        "image_size": math.isqrt(tensors["pos_embed"].shape[1] - 1) * model.patch_size,
        **({"num_register_tokens": model.registers} if model.registers else {}),
        "num_channels": weights.band_count,
        **backbones.noted(weights.pixels),
        **backbones.noted_steps(weights),
    }
    processor = {
        "image_processor_type": "BitImageProcessor",
        **{f"do_{step}": True for step in ("resize", "center_crop", "normalize")},
        **{f"do_{step}": weights.pixels.is_rgb8 for step in ("convert_rgb", "rescale")},
        "size": {"shortest_edge": weights.short_side},
        "resample": 3,  # This is Pillow's number for bicubic.
        "crop_size": {"height": weights.image_size, "width": weights.image_size},
        "rescale_factor": 1 / 255,
        "image_mean": weights.mean,
        "image_std": weights.std,
    }
    _save_folder(partial, namings.to_hugging_face(tensors), config=config, preprocessor_config=processor)
    loading = f"Load it with transformers.AutoModel.from_pretrained({str(out)!r})."
    return [loading] if resizes_alike else [loading, _resize_note(weights, "transformers")]


def _official(weights: ViTWeights, partial: Path, out: Path) -> list[str]:
    model = weights.model
    _save(weights.tensors, partial, models.describe(weights))
    return [
        f"Build the official model with img_size={(model.position_grid or 0) * model.patch_size}, "
        f"patch_size={model.patch_size}, embed_dim={model.width}, depth={model.depth}, num_heads={model.heads}, "
        f"ffn_layer={'swiglufused' if model.ffn == 'swiglu' else 'mlp'!r}, num_register_tokens={model.registers}, "
        f"interpolate_offset={model.position_offset}, interpolate_antialias={model.position_antialias}, "
        f"in_chans={weights.band_count}, init_values=1.0, block_chunks=0."
    ]


def _timm(weights: ViTWeights, partial: Path, out: Path) -> list[str]:
    model, tensors = weights.model, namings.to_timm(weights.at_training_size())
    # Of timm's DINOv2 models only the giant has SwiGLU. The arguments below override the rest of the shape.
    name = f"vit_{'giant' if model.ffn == 'swiglu' else 'small'}_patch14{'_reg4' if model.registers else ''}_dinov2"
    arguments = {
        "img_size": weights.image_size,
        "patch_size": model.patch_size,
        "embed_dim": model.width,
        "depth": model.depth,
        "num_heads": model.heads,
        # The ratio is rounded up, because timm rounds the hidden width down.
        "mlp_ratio": math.ceil(1e6 * len(tensors["blocks.0.mlp.fc1.bias"]) / model.width) / 1e6,
        "reg_tokens": model.registers,
        "num_classes": 0,
    }
    architecture = TimmArchitecture(name, arguments).for_bands(weights.band_count)
    return [_for_timm(weights, architecture, tensors, partial, out), _resize_note(weights, "timm")]


def _for_timm(weights: AnyWeights, architecture: TimmArchitecture, tensors: Tensors, partial: Path, out: Path) -> str:
    """Writes a file or a folder, and returns how to load it."""
    name, arguments = architecture.name, dict(architecture.arguments)
    if out.suffix in (".pth", ".pt", ".bin", ".safetensors"):
        _save(tensors, partial, models.describe(weights))
        keywords = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        return f"Load it with timm.create_model({name!r}, checkpoint_path={str(out)!r}, {keywords})."
    classes = arguments.pop("num_classes")
    view = {
        "input_size": [len(weights.mean), weights.image_size, weights.image_size],
        "fixed_input_size": "img_size" in arguments,
        "interpolation": "bicubic",
        "crop_pct": weights.image_size / weights.short_side,
        "mean": weights.mean,
        "std": weights.std,
        "num_classes": classes,
    }
    # With these, timm can give the model another classifier, or another number of input channels.
    layers = architecture.outer_layers if isinstance(weights, TimmWeights) else _OUTER_LAYERS_OF_A_VIT
    if "in_chans" in arguments:  # timm would take these filters for RGB ones, and replace them.
        layers = layers | {"first_conv": None}
    config = {"architecture": name, "num_classes": classes, "model_args": arguments, "pretrained_cfg": view | layers}
    _save_folder(partial, tensors, config=config | backbones.noted(weights.pixels) | backbones.noted_steps(weights))
    return f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)."
