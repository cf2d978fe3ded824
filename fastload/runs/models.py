"""Reading a backbone back: from a run, a Hugging Face name, a folder of transformers or timm, or a weights file."""

import argparse
import json
import logging
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fastload.errors import FastloadError, require_integer, suggestion
from fastload.files import plain_path
from fastload.models import namings, timm_models
from fastload.models.namings import Tensors
from fastload.models.timm_models import TimmArchitecture, TimmWeights
from fastload.models.weights import ViTWeights
from fastload.runs import backbones, checkpoints
from fastload.runs.backbones import AnyWeights

DESCRIPTION_KEY = "fastload_export"
_FOLDER_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_RESIZED_BY_TRANSFORMERS: dict[str, Any] = {"position_offset": 0.0}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")
_LARGEST_SIZE = 4096


def read_named(name: str, *, student: bool = False, heads: int | None = None, size: int | None = None) -> AnyWeights:
    """`name` is what a command takes as MODEL. With `size`, the weights are made ready for images of that size."""
    size = None if size is None else require_integer("--size", size, 1, _LARGEST_SIZE)
    heads = None if heads is None else require_integer("--heads", heads, 1)
    weights = read_weights(locate(name), student=student, heads=heads)
    return weights if size is None else weights.at_size(size)


def locate(name: str) -> Path:
    """A local path. A Hugging Face name is downloaded first."""
    path = Path(name)
    if path.suffix == ".onnx":
        raise FastloadError(
            f"{name} is for ONNX runtimes, and fastload does not read it. Name the run that it is from."
        )
    if path.exists():
        return path
    if in_timm := _hub_name_in_timm(name):
        name = in_timm
    elif (
        not _HUB_NAME.fullmatch(name)
        or path.parent.exists()
        or name.startswith("runs/")
        or name.endswith(_FILE_SUFFIXES)
    ):
        raise FastloadError(
            f"{name} does not exist. Name a run, a weights file or folder, or a model of Hugging Face or timm."
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        return Path(
            snapshot_download(name, allow_patterns=["config.json", "preprocessor_config.json", "model*.safetensors"])
        )
    except Exception as error:  # The hub's errors share no base class with those of its HTTP library.
        raise FastloadError(
            f"{name} is not a path here, and Hugging Face did not give it ({str(error).splitlines()[0]}). Check the "
            "name, or download the model elsewhere and name its folder."
        ) from None


def _hub_name_in_timm(name: str) -> str | None:
    """timm's own names, such as resnet50 or resnet18.a1_in1k, stand for models on Hugging Face."""
    if "/" in name or name.endswith(_FILE_SUFFIXES) or not timm_models.is_installed():
        return None
    timm = timm_models.library(name)
    if not timm.is_model(name):
        return None
    try:
        pretrained = timm.get_pretrained_cfg(name)
    except RuntimeError:  # The architecture has no such tag.
        pretrained = None
    if not (pretrained and pretrained.hf_hub_id):
        architecture = name.partition(".")[0]
        known = timm.list_pretrained(f"{architecture}.*")
        raise FastloadError(f"timm has no weights for {name}. {suggestion(name, known) if known else 'Name another.'}")
    return pretrained.hf_hub_id


def find_checkpoint(path: Path) -> checkpoints.Checkpoint:
    """`path` is a run's folder, or one of its checkpoints."""
    if not path.is_dir():
        checkpoint = checkpoints.Checkpoint(path)
        checkpoint.verify()
        return checkpoint
    if newest := checkpoints.newest_intact(path):
        return newest
    raise FastloadError(
        f"{path} holds neither an intact checkpoint nor the config.json of a transformers or timm model. "
        "Name a run's folder, or a weights file."
    )


def read_weights(path: Path, *, student: bool = False, heads: int | None = None) -> AnyWeights:
    """`heads` is for files that do not record it."""
    weights = _read_weights(path, student, heads)
    count = weights.model.arguments.get("in_chans", 3) if isinstance(weights, TimmWeights) else weights.band_count
    if count != len(weights.pixels.bands):
        raise FastloadError(
            f"{path} takes images of {count} channel(s), and does not say which bands those are. Name a model for RGB "
            "images, or one that fastload has trained."
        )
    return weights


def _read_weights(path: Path, student: bool, heads: int | None) -> AnyWeights:
    if (path / "config.json").exists():
        files = next(filter(None, (sorted(path.glob(pattern)) for pattern in _FOLDER_WEIGHTS)), [])
        return _from_library(path, files)
    if path.is_dir():
        return backbones.read(find_checkpoint(path), student)
    if any(map(path.match, _FOLDER_WEIGHTS)) and _is_for_a_library(_read_json(path.with_name("config.json"))):
        is_shard = "-of-" in path.name
        return read_weights(path.parent) if is_shard else _from_library(path.parent, [path])
    state, description = _read_file(path)
    if isinstance(state, dict) and "optimizer.updates" in state:
        return backbones.read(find_checkpoint(path), student)
    if description and "timm" in (view := json.loads(description)):
        weights = TimmWeights(TimmArchitecture(**view["timm"]), dict(state), view["image_size"], view["resize"])
        return replace(weights, **_as_described(view, path))
    backbone = namings.find_backbone(state, path)
    if description:
        view = json.loads(description)
        found = ViTWeights.inferred(backbone.tensors, path, view["image_size"], **view["model"])
        return replace(found, resize=view["resize"], **_as_described(view, path))
    known: dict[str, Any] = {"heads": heads} if heads else {}
    return ViTWeights.inferred(
        backbone.tensors, path, **known, **_RESIZED_BY_TRANSFORMERS if backbone.is_hugging_face else {}
    )


def _as_described(view: dict[str, Any], path: Path) -> dict[str, Any]:
    normalisation = {"mean": tuple(view["mean"]), "std": tuple(view["std"])}
    return {**normalisation, "pixels": backbones.pixels_in(view, path), **backbones.steps_in(view)}


def describe(weights: AnyWeights) -> str:
    """What a file of bare tensors would not tell `read_weights`."""
    view = {name: getattr(weights, name) for name in ("image_size", "resize", "mean", "std")}
    view |= backbones.noted(weights.pixels) | backbones.noted_steps(weights)
    if isinstance(weights, TimmWeights):
        return json.dumps({"version": 1, "timm": weights.model._asdict(), **view})
    model = weights.model.model_dump(include={"heads", "position_offset", "position_antialias"})
    return json.dumps({"version": 1, "model": model, **view})


def _is_for_a_library(config: dict[str, Any]) -> bool:
    return "model_type" in config or "architecture" in config


def _from_library(folder: Path, files: list[Path]) -> AnyWeights:
    """A folder as transformers or timm save it."""
    config = _read_json(folder / "config.json")
    # A model for depth or segmentation nests its backbone's configuration.
    if isinstance(config.get("backbone_config"), dict):
        config = config["backbone_config"]
    kind = str(config.get("architecture") or config.get("model_type"))
    if "dinov2" not in kind and "architecture" not in config:
        raise FastloadError(f"{folder} holds a model of the type {kind!r}. {namings.SUPPORTED}")
    if not files:
        raise FastloadError(f"{folder} has a config.json, but no {' or '.join(_FOLDER_WEIGHTS)}. Download it again.")
    state = {name: tensor for file in files for name, tensor in _read_file(file)[0].items()}
    pixels = backbones.pixels_in(config, folder)
    if "dinov2" not in kind:
        return replace(_any_timm_model(config, state), pixels=pixels, **backbones.steps_in(config))
    tensors = namings.find_backbone(state, folder).tensors
    weights = (_from_timm if "architecture" in config else _from_hugging_face)(folder, config, tensors)
    if not pixels.is_rgb8 and len(weights.mean) != len(pixels.bands):  # Its preprocessor's file was left behind.
        weights = replace(weights, mean=pixels.mean, std=pixels.std)
    return replace(weights, pixels=pixels, **backbones.steps_in(config))


def _any_timm_model(config: dict[str, Any], tensors: Tensors) -> TimmWeights:
    view = config.get("pretrained_cfg", {})
    classes = config.get("num_classes", view.get("num_classes", 0))
    architecture = TimmArchitecture(config["architecture"], {"num_classes": classes} | config.get("model_args", {}))
    channels, _, size = view.get("input_size", (3, 224, 224))
    architecture = architecture.for_bands(channels)
    found = TimmWeights(architecture.at_size(size), tensors, size, max(round(size / view.get("crop_pct", 0.875)), size))
    return replace(found, mean=tuple(view.get("mean", found.mean)), std=tuple(view.get("std", found.std)))


def _from_timm(folder: Path, config: dict[str, Any], tensors: Tensors) -> ViTWeights:
    heads, view = config.get("model_args", {}).get("num_heads"), config.get("pretrained_cfg", {})
    found = ViTWeights.inferred(
        tensors, folder, position_offset=0.0, position_antialias=True, **{"heads": heads} if heads else {}
    )
    # timm describes the released models at 518 px, where `inferred` has chosen the official protocol's 224.
    is_that_view = view.get("crop_pct") and view.get("input_size", [0])[-1] == found.image_size
    resize = round(found.image_size / view["crop_pct"]) if is_that_view else None
    return replace(
        found, resize=resize, mean=tuple(view.get("mean", found.mean)), std=tuple(view.get("std", found.std))
    )


def _from_hugging_face(folder: Path, config: dict[str, Any], tensors: Tensors) -> ViTWeights:
    for key, usual in {"hidden_act": "gelu", "layer_norm_eps": 1e-6}.items():
        if config.get(key, usual) != usual:
            raise FastloadError(f"{folder} has the {key} {config[key]!r}. fastload computes only DINOv2's, {usual!r}.")
    processor = _read_json(folder / "preprocessor_config.json")
    crop, size = processor.get("crop_size"), processor.get("size")
    known = {"heads": config.get("num_attention_heads", 12), "mlp_ratio": config.get("mlp_ratio", 4)}
    image_size = crop.get("height") if isinstance(crop, dict) else crop
    found = ViTWeights.inferred(tensors, folder, image_size, **known, **_RESIZED_BY_TRANSFORMERS)
    resize = size.get("shortest_edge") if isinstance(size, dict) and image_size else None
    mean, std = tuple(processor.get("image_mean", found.mean)), tuple(processor.get("image_std", found.std))
    return replace(found, resize=resize and max(resize, found.image_size), mean=mean, std=std)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise FastloadError(f"{path} is not a JSON object ({error}). Download or export the model again.") from None


def _read_file(path: Path) -> tuple[Any, str | None]:
    """What it holds, and the description that `export` gave it."""
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                with plain_path(path) as name, safe_open(name, "pt") as opened:
                    return load_file(name), (opened.metadata() or {}).get(DESCRIPTION_KEY)
            file.seek(0)
            with torch.serialization.safe_globals([argparse.Namespace]):  # Trainers often save their arguments too.
                state = torch.load(file, "cpu", weights_only=True)
        return state, getattr(state, DESCRIPTION_KEY, None)
    except pickle.UnpicklingError:
        raise FastloadError(
            f"{path} is not a plain weights file: it is damaged, or loading it would run code. Save only the state "
            "dict, or use the official trainer's eval/*/teacher_checkpoint.pth."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise FastloadError(f"{path} is not a whole weights file ({str(error)[:100]}). Download it again.") from None
