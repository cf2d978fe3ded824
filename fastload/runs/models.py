"""Reading a backbone back: from a run, a Hugging Face name or folder, or an official weights file."""

import json
import logging
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fastload.dinov2 import weights as formats
from fastload.dinov2.vit import ViTSettings
from fastload.dinov2.weights import Tensors, Weights
from fastload.errors import FastloadError
from fastload.runs import checkpoints

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")


def locate(name: str) -> Path:
    """A local path. A Hugging Face name is downloaded first."""
    path = Path(name)
    if path.exists():
        return path
    if (
        not _HUB_NAME.fullmatch(name)
        or path.parent.exists()
        or name.startswith("runs/")
        or name.endswith(_FILE_SUFFIXES)
    ):
        raise FastloadError(f"{name} does not exist. Name a run, a weights file or folder, or a Hugging Face model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        return Path(
            snapshot_download(name, allow_patterns=["config.json", "preprocessor_config.json", "model*.safetensors"])
        )
    except Exception as error:  # the hub's errors share no base class with its HTTP library's
        raise FastloadError(
            f"{name} is not a path here, and Hugging Face did not give it ({str(error).splitlines()[0]}). Check the "
            "name, or download the model elsewhere and name its folder."
        ) from None


def read_weights(path: Path, *, student: bool = False, heads: int | None = None) -> Weights:
    """`heads` is for files that do not record it."""
    if (path / "config.json").exists():
        return _from_hugging_face(path)
    if path.is_dir():
        checkpoint = checkpoints.newest_intact(path)
        if checkpoint is None:
            raise FastloadError(
                f"{path} holds neither an intact checkpoint nor a Hugging Face model. Name a run's folder."
            )
        return _from_checkpoint(checkpoint, student)
    tensors = _read_file(path)
    if "optimizer.updates" in tensors:
        checkpoint = checkpoints.Checkpoint(path)
        checkpoint.verify()
        return _from_checkpoint(checkpoint, student)
    if any("embeddings." in name for name in tensors) and path.with_name("config.json").exists():
        return _from_hugging_face(path.parent)
    return Weights.inferred(tensors, path, **({"heads": heads} if heads else {}))


def _from_checkpoint(checkpoint: checkpoints.Checkpoint, student: bool) -> Weights:
    prefix, settings = f"{'student' if student else 'teacher'}.backbone.", checkpoint.facts["settings"]
    tensors = {
        name.removeprefix(prefix): checkpoint.read(name) for name in checkpoint.names() if name.startswith(prefix)
    }
    model, crops = settings["model"], settings["crops"]
    grid = model["position_grid"] or crops["global_size"] // model["patch_size"]
    view = crops["global_size"], settings["eval"]["resize"], tuple(crops["mean"]), tuple(crops["std"])
    return Weights(ViTSettings(**model | {"position_grid": grid}), tensors, *view)


def _from_hugging_face(folder: Path) -> Weights:
    config, processor = (_read_json(folder / name) for name in ("config.json", "preprocessor_config.json"))
    usual = config.get("hidden_act", "gelu") == "gelu" and config.get("layer_norm_eps", 1e-6) == 1e-6
    if config.get("model_type") not in ("dinov2", "dinov2_with_registers") or not usual:
        raise FastloadError(f"{folder} is not a standard DINOv2 model (its type is {config.get('model_type')!r}).")
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    tensors = formats.from_hugging_face({name: t for file in files for name, t in _read_file(file).items()})
    crop = processor.get("crop_size")
    known = {
        "heads": config.get("num_attention_heads", 12),
        "position_offset": 0.0,
        "mlp_ratio": config.get("mlp_ratio", 4),
    }
    found = Weights.inferred(tensors, folder, crop.get("height") if isinstance(crop, dict) else crop, **known)
    size = processor.get("size")
    resize = size.get("shortest_edge") if isinstance(size, dict) else None
    mean, std = tuple(processor.get("image_mean", found.mean)), tuple(processor.get("image_std", found.std))
    return Weights(found.model, tensors, found.image_size, resize, mean, std)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise FastloadError(f"{path} is not a JSON object ({error}). Download or export the model again.") from None


def _read_file(path: Path) -> Tensors:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        return formats.from_official(load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True))
    except pickle.UnpicklingError:
        raise FastloadError(
            f"{path} is not a plain weights file: it is damaged, or loading it would run code. Save only the state "
            "dict."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise FastloadError(f"{path} is not a whole weights file ({str(error)[:100]}). Download it again.") from None
