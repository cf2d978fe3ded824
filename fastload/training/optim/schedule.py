"""The learning rate at each step."""

import math
from collections.abc import Callable

from fastload.training.optim.settings import OptimSettings


def length_of(steps: int | None, share: float, total_steps: int) -> int:
    """A stage of a schedule lasts a share of the run, unless its steps are given."""
    return round(share * total_steps) if steps is None else steps


def cosine(start: float, end: float, step: int, steps: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * step / steps)) / 2


def linear(start: float, end: float, step: int, steps: int) -> float:
    return start + (end - start) * step / steps


def learning_rate(
    step: int,
    lengths: tuple[int, ...],
    global_batch: int,
    optim: OptimSettings,
    cooldown: Callable[[float, float, int, int], float] = cosine,
) -> float:
    """A linear warm-up (Goyal et al., 2017, arXiv 1706.02677), then a cosine (Loshchilov and Hutter, 2017, 1608.03983).

    `lengths` are the lengths that the run has had, the present one last. An extension warms up again, from the rate
    of nearly 0 at which the run had ended to the rate of the longer run.
    """
    scale = global_batch / 1024 if optim.lr_scaling == "linear" else math.sqrt(global_batch / 1024)
    peak = optim.base_lr * scale if optim.peak_lr is None else optim.peak_lr
    warmup, total = length_of(optim.warmup_steps, optim.warmup, lengths[0]), lengths[-1]
    if step < warmup:
        return ramp(0, peak, step, warmup)
    rate = cooldown(peak, optim.final_lr, step - warmup, total - warmup)
    if len(lengths) == 1:
        return rate
    ended_at = lengths[-2]
    return rate * ramp(0, 1, step - ended_at, round(optim.warmup * (total - ended_at)))


def ramp(start: float, end: float, step: int, steps: int) -> float:
    """Reaches `end` on the last of `steps`."""
    return end if step >= steps else start + (end - start) * step / max(steps - 1, 1)
