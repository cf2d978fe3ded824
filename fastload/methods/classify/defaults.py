"""What classifying does where the user has not said. docs/classifying.md lists these values."""

from collections.abc import Mapping
from typing import Any

from fastload.methods.supervised import fine_tuning
from fastload.methods.supervised.fine_tuning import RELEASED
from fastload.training.config import config_files
from fastload.training.config.config_files import ConfigOptions, merged
from fastload.weights.weights import Weights
from fastload.wording import option

_MANY_IMAGES = 100_000  # With fewer, mixing slows a pretrained model's learning more than it steadies it.
_MIXING = {"crops": {"mixup": 0.2, "cutmix": 1.0}}
_FROM_SCRATCH = {
    "epochs": 100,
    "min_steps": 500,
    "crops": {"randaugment": [2, 7], "scale": [0.16, 1.0]},
    "optim": {"name": "muon", "base_lr": 4e-3},
}
_FINE_TUNING = {"epochs": 10, "min_steps": 100, "crops": {"scale": [0.5, 1.0]}}
_LR_OF_A_HEAD_ALONE, _LR_OF_A_HEAD = 2e-3, 4e-4


def preset_for(options: ConfigOptions, own: Mapping[str, Any], is_multi_label: bool) -> dict[str, Any]:
    """Mixed labels cannot say that a class is unknown, so images with several classes are never mixed."""
    mixing, is_head_alone = {} if is_multi_label else _MIXING, own.get("adapt") == "head"
    is_from_scratch = not own.get("init") and (own.get("model") or (options.has_small_images and "adapt" not in own))
    if is_from_scratch and options.has_small_images:
        name, values = "the preset classify-small", config_files.read_config("classify-small")
    elif is_from_scratch:
        name = "the defaults for training from scratch"
        values = merged(_FROM_SCRATCH, mixing) | {"batch_size": 1024 if options.use_gpus else 64}
    else:
        name = "the defaults for fine-tuning" + ("" if own.get("init") else f", with {option('init', RELEASED)}")
        values = _head_alone(options.samples, is_multi_label) if is_head_alone else _fine_tuning(options, mixing)
        values["init"] = RELEASED
    options.tell(f"No preset was named, so using {name}.")
    if is_head_alone:  # Its steps cost so little that few images may all be in each.
        return values | {"batch_size": min(values["batch_size"], options.samples)}
    return values | {"batch_size": options.fitting_batch(values["batch_size"])}


def _head_alone(samples: int, is_multi_label: bool) -> dict[str, Any]:
    """A linear layer can fit few images exactly, and is then worse on others. So it stops early, with no smoothing."""
    values = {"epochs": 20, "min_steps": min(max(samples // 2, 50), 500), "batch_size": 256}
    return values | ({} if is_multi_label else {"loss": {"smoothing": 0}})


def _fine_tuning(options: ConfigOptions, mixing: dict[str, Any]) -> dict[str, Any]:
    if options.has_small_images:  # Crops as bold as those of photographs would leave too little of them.
        small = config_files.read_config("classify-small")
        crops = {key: value for key, value in small["crops"].items() if key != "size"}
        return _FINE_TUNING | {"crops": crops, "min_steps": small["min_steps"], "batch_size": small["batch_size"]}
    if options.samples >= _MANY_IMAGES:
        return merged(_FINE_TUNING, mixing) | {"batch_size": 512 if options.use_gpus else 32}
    return _FINE_TUNING | {"batch_size": 64 if options.use_gpus else 16}


def for_weights(weights: Weights, adapt: str) -> dict[str, Any]:
    if adapt == "head":  # A step is one small product, for which nothing is worth gathering, compiling or averaging.
        compute = {"sharding": "none", "compile": False, "cuda_graphs": False}
        return {"average": False, "compute": compute, "optim": fine_tuning.rates("adamw", _LR_OF_A_HEAD_ALONE)}
    return {"optim": fine_tuning.optim_for(weights, adapt, _LR_OF_A_HEAD)}
