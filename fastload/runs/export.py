"""Writing a backbone for transformers, the official code or timm."""

import json
import math
import os
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from fastload.dinov2 import namings
from fastload.dinov2.namings import Tensors
from fastload.dinov2.weights import Weights
from fastload.errors import FastloadError
from fastload.files import make_output_folder, publish
from fastload.runs import models
from fastload.runs.tensor_files import write_safetensors


def export(weights: Weights, format: str, out: Path) -> list[str]:
    """Returns what the user should know. `out` appears only when it is whole."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FastloadError(f"{out} already exists. Remove it, or name another --out.")
    make_output_folder(out.parent)
    partial = out.absolute().with_name(f".partial-{os.getpid()}{out.suffix if out.suffix.isascii() else ''}")
    try:
        notes = {"huggingface": _hugging_face, "dinov2": _official, "timm": _timm}[format](weights, partial, out)
        publish(partial, out)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
    return notes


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


def _resize_note(weights: Weights, library: str) -> str:
    return (
        f"{library} resizes positions in its own way, so the table is stored at the training size: features agree at "
        f"{weights.image_size} px, and differ slightly at other sizes."
    )


def _hugging_face(weights: Weights, partial: Path, out: Path) -> list[str]:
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
    }
    processor = {
        "image_processor_type": "BitImageProcessor",
        **{f"do_{step}": True for step in ("convert_rgb", "resize", "center_crop", "rescale", "normalize")},
        "size": {"shortest_edge": weights.short_side},
        "resample": 3,  # bicubic
        "crop_size": {"height": weights.image_size, "width": weights.image_size},
        "rescale_factor": 1 / 255,
        "image_mean": weights.mean,
        "image_std": weights.std,
    }
    _save_folder(partial, namings.to_hugging_face(tensors), config=config, preprocessor_config=processor)
    loading = f"Load it with transformers.AutoModel.from_pretrained({str(out)!r})."
    return [loading] if resizes_alike else [loading, _resize_note(weights, "transformers")]


def _official(weights: Weights, partial: Path, out: Path) -> list[str]:
    model = weights.model
    _save(weights.tensors, partial, models.describe(weights))
    return [
        f"Build the official model with img_size={(model.position_grid or 0) * model.patch_size}, "
        f"patch_size={model.patch_size}, embed_dim={model.width}, depth={model.depth}, num_heads={model.heads}, "
        f"ffn_layer={'swiglufused' if model.ffn == 'swiglu' else 'mlp'!r}, num_register_tokens={model.registers}, "
        f"interpolate_offset={model.position_offset}, interpolate_antialias={model.position_antialias}, "
        "init_values=1.0, block_chunks=0."
    ]


def _timm(weights: Weights, partial: Path, out: Path) -> list[str]:
    model, tensors = weights.model, namings.to_timm(weights.at_training_size())
    # Of timm's DINOv2 models only the giant has SwiGLU; the arguments give either any other shape.
    name = f"vit_{'giant' if model.ffn == 'swiglu' else 'small'}_patch14{'_reg4' * bool(model.registers)}_dinov2"
    arguments = {
        "img_size": weights.image_size,
        "patch_size": model.patch_size,
        "embed_dim": model.width,
        "depth": model.depth,
        "num_heads": model.heads,
        "mlp_ratio": math.ceil(1e6 * len(tensors["blocks.0.mlp.fc1.bias"]) / model.width) / 1e6,  # timm rounds down
        "reg_tokens": model.registers,
    }
    if out.suffix in (".pth", ".pt", ".bin", ".safetensors"):
        _save(tensors, partial, models.describe(weights))
        keywords = ", ".join(f"{key}={value}" for key, value in arguments.items())
        loading = f"timm.create_model({name!r}, checkpoint_path={str(out)!r}, {keywords})"
    else:
        view = {
            "input_size": [3, weights.image_size, weights.image_size],
            "fixed_input_size": True,
            "interpolation": "bicubic",
            "crop_pct": weights.image_size / weights.short_side,
            "mean": weights.mean,
            "std": weights.std,
            "num_classes": 0,
        }
        _save_folder(
            partial,
            tensors,
            config={"architecture": name, "num_classes": 0, "model_args": arguments, "pretrained_cfg": view},
        )
        loading = f"timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
    return [f"Load it with {loading}.", _resize_note(weights, "timm")]
