"""The optimiser's and the teacher's values at each step."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fastload.settings import Settings, Share

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimSettings(Settings):
    """Each phase lasts a share of the run, unless its `_steps` setting is given."""

    base_lr: NonNegativeFloat = 4e-3  # the peak for a global batch of 1,024; it scales with the square root
    peak_lr: NonNegativeFloat | None = None  # the peak itself, unscaled
    final_lr: NonNegativeFloat = 1e-6
    warmup: Share = 0.1
    warmup_steps: NonNegativeInt | None = None
    freeze_last_layer: Share = 0.01
    freeze_last_layer_steps: NonNegativeInt | None = None
    freeze_backbone: Share = 0.0
    backbone_lr_multiplier: NonNegativeFloat = 1.0
    weight_decay: tuple[NonNegativeFloat, NonNegativeFloat] = (0.04, 0.4)
    layerwise_decay: Share = 0.9
    patch_embed_lr_multiplier: NonNegativeFloat = 0.2
    clip_grad: NonNegativeFloat = 3.0  # 0: no clipping
    betas: tuple[Beta, Beta] = (0.9, 0.999)


class TeacherSettings(Settings):
    momentum: tuple[Share, Share] = (0.992, 1.0)
    temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    temperature_warmup: Share = 0.3
    temperature_warmup_steps: NonNegativeInt | None = None


class StepValues(NamedTuple):
    lr: float
    backbone_lr: float
    last_layer_lr: float
    weight_decay: float
    teacher_momentum: float
    teacher_temperature: float


def values_at(step: int, total: int, global_batch: int, optim: OptimSettings, teacher: TeacherSettings) -> StepValues:
    def length(steps: int | None, share: float) -> int:
        return round(share * total) if steps is None else steps

    peak = optim.base_lr * math.sqrt(global_batch / 1024) if optim.peak_lr is None else optim.peak_lr
    warmup = length(optim.warmup_steps, optim.warmup)
    lr = _ramp(0, peak, step, warmup) if step < warmup else _cosine(peak, optim.final_lr, step - warmup, total - warmup)
    frozen = length(None, optim.freeze_backbone)
    thawed = _ramp(0, 1, step - frozen, warmup) * (step >= frozen) if frozen else 1.0  # with a warm-up of its own
    return StepValues(
        lr=lr,
        backbone_lr=lr * thawed * optim.backbone_lr_multiplier,
        last_layer_lr=lr * (step >= length(optim.freeze_last_layer_steps, optim.freeze_last_layer)),
        weight_decay=_cosine(*optim.weight_decay, step, total),
        teacher_momentum=_cosine(*teacher.momentum, step, total),
        teacher_temperature=_ramp(
            *teacher.temperature, step, length(teacher.temperature_warmup_steps, teacher.temperature_warmup)
        ),
    )


def _ramp(start: float, end: float, step: int, steps: int) -> float:
    """Reaches `end` on the last of `steps`."""
    return end if step >= steps else start + (end - start) * step / max(steps - 1, 1)


def _cosine(start: float, end: float, step: int, steps: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * step / steps)) / 2
