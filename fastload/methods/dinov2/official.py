"""Translating the official trainer's YAML files. Their defaults are ours, except where noted here."""

from collections.abc import Iterator
from typing import Any

from fastload.errors import UsageError, suggestion
from fastload.methods.dinov2.settings import Dinov2Settings
from fastload.wording import counted, option

_SECTIONS = {"student", "dino", "ibot", "train", "evaluation", "compute_precision", "MODEL"}
_ARCHITECTURES = {
    "vit_small": (384, 12, 6),
    "vit_base": (768, 12, 12),
    "vit_large": (1024, 24, 16),
    "vit_giant2": (1536, 40, 24),
}
_HEAD = {
    "head_n_prototypes": ("prototypes", 65_536),
    "head_bottleneck_dim": ("bottleneck", 256),
    "head_hidden_dim": ("hidden", 2048),
    "head_nlayers": ("layers", 3),
}
_RENAMED = {
    "student.patch_size": "model.patch_size",
    "student.drop_path_rate": "model.drop_path",
    "student.layerscale": "model.layerscale",
    "student.num_register_tokens": "model.registers",
    "student.interpolate_offset": "model.position_offset",
    "student.interpolate_antialias": "model.position_antialias",
    "dino.loss_weight": "loss.dino_weight",
    "dino.koleo_loss_weight": "loss.koleo_weight",
    "ibot.loss_weight": "loss.ibot_weight",
    "ibot.mask_sample_probability": "masks.probability",
    "ibot.mask_ratio_min_max": "masks.ratio",
    "ibot.separate_head": "separate_ibot_head",
    "optim.base_lr": "optim.base_lr",
    "optim.min_lr": "optim.final_lr",
    "optim.clip_grad": "optim.clip_grad",
    "optim.layerwise_decay": "optim.layerwise_decay",
    "optim.patch_embed_lr_mult": "optim.patch_embed_lr_multiplier",
    "crops.global_crops_scale": "crops.global_scale",
    "crops.global_crops_size": "crops.global_size",
    "crops.local_crops_scale": "crops.local_scale",
    "crops.local_crops_size": "crops.local_size",
    "crops.local_crops_number": "crops.local_crops",
    "train.centering": "loss.centering",
    "train.seed": "seed",
}
_PAIRS = {
    "teacher.momentum": {"teacher.momentum_teacher": 0.992, "teacher.final_momentum_teacher": 1},
    "teacher.temperature": {"teacher.warmup_teacher_temp": 0.04, "teacher.teacher_temp": 0.07},
    "optim.weight_decay": {"optim.weight_decay": 0.04, "optim.weight_decay_end": 0.4},
    "optim.betas": {"optim.adamw_beta1": 0.9, "optim.adamw_beta2": 0.999},
}
_IN_EPOCHS = {
    "optim.epochs": ("steps", 100),
    "optim.warmup_epochs": ("optim.warmup_steps", 10),
    "optim.freeze_last_layer_epochs": ("optim.freeze_last_layer_steps", 1),
    "teacher.warmup_teacher_temp_epochs": ("teacher.temperature_warmup_steps", 30),
    "train.saveckp_freq": ("checkpoint_every", 20),
}
_ONLY = {
    **{f"student.{name}": True for name in ("qkv_bias", "proj_bias", "ffn_bias", "drop_path_uniform")},
    "optim.scaling_rule": "sqrt_wrt_1024",
}
_REPLACED = {
    "train.dataset_path": "the DATA argument names the data",
    "train.output_dir": f"{option('out')} names the folder",
    "train.num_workers": "workers tune themselves",
    "train.cache_dataset": "the page cache does that",
    "student.block_chunks": "every block is a sharding unit",
    "optim.lr": "the official trainer overwrites it too",
    "compute_precision": f"see compute.precision and {option('sharding')}",
}
_OTHERS = (
    "student.arch",
    "student.ffn_layer",
    "student.pretrained_weights",
    "MODEL.WEIGHTS",
    "train.batch_size_per_gpu",
    "train.OFFICIAL_EPOCH_LENGTH",
    "evaluation.eval_period_iterations",
)
_KNOWN = [*_RENAMED, *(k for pair in _PAIRS.values() for k in pair), *_IN_EPOCHS, *_ONLY, *_REPLACED, *_OTHERS]
_KNOWN += [f"{head}.{key}" for head in ("dino", "ibot") for key in _HEAD]


def _flattened(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, section in values.items():
        if isinstance(section, dict) and name != "compute_precision":
            yield from ((f"{name}.{key}", value) for key, value in section.items())
        elif section is not None:
            yield name, section


def is_official(values: dict[str, Any]) -> bool:
    shared = {key for key, ours in _RENAMED.items() if key == ours} | {"optim.weight_decay"}
    return bool(values.keys() & _SECTIONS) or any(key in _KNOWN and key not in shared for key, _ in _flattened(values))


def translate(
    values: dict[str, Any], world_size: int, origin: str, length_changed: bool
) -> tuple[dict[str, Any], list[str]]:
    """Our settings by dotted key, and notes for the user."""
    given = dict(_flattened(values))
    for key, value in given.items():
        if key not in _KNOWN:
            raise UsageError(f"{origin} is in the official format, which has no key '{key}'. {suggestion(key, _KNOWN)}")
        if value != _ONLY.get(key, value):
            raise UsageError(f"{origin}: {key} = {value!r} cannot be honoured; only {_ONLY[key]!r} is supported.")

    def number(key: str, default: int) -> float:
        if (
            isinstance(value := given.get(key, default), bool)
            or not isinstance(value, int | float)
            or not 0 <= value < 1e12
        ):
            raise UsageError(f"{origin}: {key} must be a number of at least 0, not {value!r}.")
        return value

    architecture, ffn = str(given.get("student.arch", "vit_large")), str(given.get("student.ffn_layer", "mlp"))
    if architecture not in _ARCHITECTURES:
        raise UsageError(
            f"{origin}: student.arch cannot be {architecture!r}. {suggestion(architecture, _ARCHITECTURES)}"
        )
    ours = {new: given[old] for old, new in _RENAMED.items() if old in given}
    ours |= zip(("model.width", "model.depth", "model.heads"), _ARCHITECTURES[architecture], strict=True)
    ours |= {key: [given.get(old, default) for old, default in pair.items()] for key, pair in _PAIRS.items()}
    epoch = number("train.OFFICIAL_EPOCH_LENGTH", 1250)
    ours |= {new: round(number(old, default) * epoch) for old, (new, default) in _IN_EPOCHS.items()}
    for head, section in (("dino", "head"), ("ibot", "ibot_head")):
        ours |= {f"{section}.{new}": given.get(f"{head}.{old}", default) for old, (new, default) in _HEAD.items()}
    ours |= {
        "model.ffn": ffn.removesuffix("fused"),
        "batch_size": number("train.batch_size_per_gpu", 64) * world_size,
        # These are the probabilities that the official code really applies.
        "crops.blur_probabilities": [0.0, 0.9, 0.5],
        "eval.every": number("evaluation.eval_period_iterations", 12_500) or None,
        "checkpoint_every": ours["checkpoint_every"] or None,
        "init": given.get("student.pretrained_weights") or given.get("MODEL.WEIGHTS") or None,
    }
    length = counted(ours["steps"], "step")
    if length_changed and ours["steps"]:  # The warm-ups keep their share of the run when its length changes.
        length = "the length that you gave"
        for key in Dinov2Settings.stage_keys:
            ours[key] = min(ours.pop(f"{key}_steps") / ours["steps"], 1)
    notes = [
        f"{origin} is in the official format: {length}, and a global batch of {ours['batch_size']:,} for "
        f"{counted(world_size, 'rank')}. With it, more ranks enlarge the batch; pass {option('batch_size')} to "
        "shorten the run instead."
    ]
    if replaced := [f"{key} ({reason})" for key, reason in _REPLACED.items() if key in given]:
        notes.append(f"Not used: {', '.join(replaced)}.")
    return ours, notes
