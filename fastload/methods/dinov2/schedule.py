"""The optimiser's and the teacher's values at each step (Oquab et al., 2023, arXiv 2304.07193, appendix B.1)."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from fastload.settings import Settings, Share
from fastload.training.optim.schedule import cosine, learning_rate, length_of, ramp
from fastload.training.optim.settings import OptimSettings


class Dinov2OptimSettings(OptimSettings):
    weight_decay: tuple[NonNegativeFloat, NonNegativeFloat] = (0.04, 0.4)
    freeze_last_layer: Share = 0.01
    freeze_last_layer_steps: NonNegativeInt | None = None
    freeze_backbone: Share = 0.0
    backbone_lr_multiplier: NonNegativeFloat = 1.0
    layerwise_decay: Share = 0.9
    patch_embed_lr_multiplier: NonNegativeFloat = 0.2


class TeacherSettings(Settings):
    momentum: tuple[Share | Literal["auto"], Share] = (0.992, 1.0)  # "auto" follows the run's length.
    temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    temperature_warmup: Share = 0.3
    temperature_warmup_steps: NonNegativeInt | None = None


def momentum_for(length: int) -> float:
    """The teacher averages over a tenth of a short run. At the usual 0.994 it would hardly move in one."""
    return min(max(1 - 10 / length, 0.9), 0.994)


def values_at(
    step: int, lengths: tuple[int, ...], global_batch: int, optim: Dinov2OptimSettings, teacher: TeacherSettings
) -> dict[str, float]:
    """The opening stages are shares of the run's first length, so that an extension does not go through them again."""
    first_length, total = lengths[0], lengths[-1]
    lr = learning_rate(step, lengths, global_batch, optim)
    last_layer_thaws_at = length_of(optim.freeze_last_layer_steps, optim.freeze_last_layer, first_length)
    temperature_warmup = length_of(teacher.temperature_warmup_steps, teacher.temperature_warmup, first_length)
    first_momentum = momentum_for(first_length) if teacher.momentum[0] == "auto" else teacher.momentum[0]
    return {
        "lr": lr,
        "backbone_lr": lr * _backbone_share(step, first_length, optim) * optim.backbone_lr_multiplier,
        "last_layer_lr": lr if step >= last_layer_thaws_at else 0.0,
        "weight_decay": cosine(*optim.weight_decay, step, total),
        "momentum": cosine(first_momentum, teacher.momentum[1], step, total),
        "teacher_temperature": ramp(*teacher.temperature, step, temperature_warmup),
    }


def _backbone_share(step: int, length: int, optim: Dinov2OptimSettings) -> float:
    """A backbone that starts frozen has a warm-up of its own when it thaws."""
    thaws_at = round(optim.freeze_backbone * length)
    if not thaws_at:
        return 1.0
    if step < thaws_at:
        return 0.0
    return ramp(0, 1, step - thaws_at, length_of(optim.warmup_steps, optim.warmup, length))
