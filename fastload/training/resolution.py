"""Putting a run's settings together. Later layers win: preset, defaults for --init, file, --set, flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastload.beton.reader import Beton
from fastload.cluster.launcher import Launch
from fastload.dinov2.weights import Weights
from fastload.errors import FastloadError
from fastload.runs import checkpoints, models
from fastload.training import config_files, official
from fastload.training.config_files import merged
from fastload.training.settings import TrainSettings

# New heads learn on a frozen backbone first. The backbone then warms up to a rate far below that of training anew.
_CONTINUING = {
    "model": {"drop_path": 0.0},  # even 0.1 scatters the released ViT-S's features, and the heads turn uniform
    "loss": {"centering": "sinkhorn_knopp"},
    "optim": {
        "peak_lr": None,
        "base_lr": 4e-3,
        "backbone_lr_multiplier": 0.025,
        "freeze_backbone": 0.2,
        "layerwise_decay": 0.8,
        "patch_embed_lr_multiplier": 0.2,
        "weight_decay": [0.04, 0.04],
    },
    "teacher": {"temperature": [0.04, 0.04]},  # kept sharp, since new heads start close to uniform
}
_ARCHITECTURE = {
    "width",
    "depth",
    "heads",
    "patch_size",
    "registers",
    "ffn",
    "mlp_ratio",
    "position_grid",
    "position_offset",
    "position_antialias",
}


def resolve(
    config: str | None, changes: dict[str, Any], beton: Beton, out: Path, launch: Launch, tell: Callable[[str], None]
) -> tuple[TrainSettings, Weights | None]:
    if config is None and (steps := checkpoints.saved_steps(out)):
        saved = out / "config.yaml"
        tell(f"No --config was given, so continuing with the settings of {out}.")
        values = (
            config_files.read_config(str(saved))
            if saved.exists()
            else checkpoints.Checkpoint(checkpoints.path_of(out, steps[-1])).facts["settings"]
        )
        return TrainSettings(**merged(values, changes)), None

    preset, own = config_files.read_layers(config) if config else ({}, {})
    if config and not preset and official.is_official(own):
        translated, notes = official.translate(own, launch.world_size, config, "steps" in changes)
        own = config_files.nested(translated.items())
        tell("\n".join(notes))
    own = merged(own, changes)
    weights = None
    if own.get("init"):
        heads = own["model"].get("heads") if isinstance(own.get("model"), dict) else None
        weights = models.read_weights(models.locate(str(own["init"])), heads=heads)
    if config is None and launch.gpu_problem:  # the default for a CPU would quietly be another model
        raise FastloadError(
            f'{launch.gpu_problem}\nTo train on the CPU instead, pass --config, or set CUDA_VISIBLE_DEVICES="".'
        )
    if config is None:
        name, preset = _default_preset(beton, launch, weights)
        tell(f"No --config was given, so using {name}.")
    if weights:
        preset = _continuing(preset, weights, takes_crop_sizes=config is None)
        # The teacher averages over a tenth of a short run. At the usual 0.994 it would hardly move in one.
        length = TrainSettings(**merged(preset, own)).total_steps(len(beton))
        preset = merged(preset, {"teacher": {"momentum": [min(max(1 - 10 / length, 0.9), 0.994), 1.0]}})
    settings = TrainSettings(**merged(preset, own))
    if weights:
        weights.require_fit(settings.backbone, own["init"])
    return settings, weights


def _default_preset(beton: Beton, launch: Launch, weights: Weights | None) -> tuple[str, dict[str, Any]]:
    image_field = next(iter(beton.structure.image_lengths), None)
    widths = beton.structure.rows[image_field]["width"][:1000] if image_field and len(beton) else [0]
    values: dict[str, Any]
    if weights:
        name, values = (
            "the defaults for continuing from weights",
            {"epochs": 20, "batch_size": 256 if launch.use_gpus else 16},
        )
    elif not launch.use_gpus:
        return "the preset tiny, since there is no GPU", config_files.read_config("tiny")
    else:
        large = launch.world_size >= 16 and len(beton) >= 10**6
        preset = "small-images" if np.median(widths) <= 64 else "vitl16" if large else "vits16"
        name, values = (
            f"the preset {preset}, for these images and {launch.world_size} GPU(s)",
            config_files.read_config(preset),
        )
    fitting = max(1 << max((len(beton) // 4).bit_length() - 1, 1), launch.world_size)  # at least four steps an epoch
    return name, values | {"batch_size": min(TrainSettings(**values).batch_size, fitting)}


def _continuing(preset: dict[str, Any], weights: Weights, takes_crop_sizes: bool) -> dict[str, Any]:
    crops, patch = TrainSettings(**preset).crops, weights.model.patch_size
    sizes = (
        (weights.image_size, weights.image_size * 96 / 224)
        if takes_crop_sizes
        else (crops.global_size, crops.local_size)
    )
    global_size, local_size = (max(round(size / patch), 1) * patch for size in sizes)
    from_weights = {
        "model": weights.model.model_dump(include=_ARCHITECTURE),
        "crops": {"global_size": global_size, "local_size": local_size, "mean": weights.mean, "std": weights.std},
        "eval": {"resize": weights.resize if global_size == weights.image_size else None},
    }
    return merged(merged(preset, _CONTINUING), from_weights)
