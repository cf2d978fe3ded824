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
from fastload.training import config_files, continuing, official
from fastload.training.config_files import merged
from fastload.training.settings import TrainSettings


def resolve(
    config: str | None, changes: dict[str, Any], beton: Beton, out: Path, launch: Launch, tell: Callable[..., None]
) -> tuple[TrainSettings, Weights | None]:
    steps = checkpoints.saved_steps(out)
    if config is None and steps:
        tell(f"No --config was given, so continuing with the settings of {out}.")
        return TrainSettings(**merged(_saved_values(out, steps), changes)), None

    preset, own = config_files.read_layers(config) if config else ({}, {})
    if config and not preset and official.is_official(own):
        translated, notes = official.translate(own, launch.world_size, config, "steps" in changes)
        own = config_files.nested(translated.items())
        tell(*notes)
    own, is_named = _changed(own, changes), bool(preset)
    weights = None
    if own.get("init"):
        heads = own["model"].get("heads") if isinstance(own.get("model"), dict) else None
        weights = models.read_weights(models.locate(str(own["init"])), heads=heads)
    if config is None and launch.gpu_problem:  # the default for a CPU would quietly be another model
        raise FastloadError(
            launch.gpu_problem, 'To train on the CPU instead, pass --config, or set CUDA_VISIBLE_DEVICES="".'
        )
    if config is None:
        name, preset = _default_preset(beton, launch, weights)
        tell(f"No --config was given, so using {name}.")
    if weights:
        preset = continuing.defaults(preset, weights, own, is_named)
        if steps and not is_named:  # The run keeps what it began with, even where these defaults have changed since.
            began_with = _saved_values(out, steps)
            preset = merged(preset, {key: began_with[key] for key in continuing.KEPT_FROM_A_RUN if key in began_with})
        # The teacher averages over a tenth of a short run. At the usual 0.994 it would hardly move in one.
        length = TrainSettings(**merged(preset, own)).total_steps(len(beton))
        preset = merged(preset, {"teacher": {"momentum": [min(max(1 - 10 / length, 0.9), 0.994), 1.0]}})
    settings = TrainSettings(**_changed(preset, own))
    if weights:
        weights.require_fit(settings.backbone, own["init"])
    return settings, weights


def _saved_values(run: Path, steps: list[int]) -> dict[str, Any]:
    if (run / "config.yaml").exists():
        return config_files.read_config(str(run / "config.yaml"))
    return checkpoints.Checkpoint(checkpoints.path_of(run, steps[-1])).facts["settings"]


def _changed(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`eval.resize` belongs to the crop size that it was given with, so it follows a later change of that size."""
    before, after = continuing.given_global_size(values), continuing.given_global_size(changes)
    resize = values["eval"].get("resize") if isinstance(values.get("eval"), dict) else None
    if before and after and isinstance(resize, int):
        values = merged(values, {"eval": {"resize": round(resize * after / before)}})
    return merged(values, changes)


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
