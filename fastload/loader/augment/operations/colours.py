"""Operations that change colours and leave the geometry alone."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fastload.loader.augment import plan
from fastload.loader.augment.operations.base import Bits, Chance, Drawing, Operation, put_step
from fastload.randomness import below_from, uniform_from
from fastload.settings import PositiveRange, Share

Strength = Annotated[float, Field(ge=0, le=4)]
HueStrength = Annotated[float, Field(ge=0, le=0.5)]


def _jitter_orders() -> np.ndarray:
    """The order of four things that an inside-out Fisher-Yates shuffle gives, for each way its draws can fall."""
    orders = np.zeros((2, 3, 4, 4), np.intp)
    for draws in np.ndindex(2, 3, 4):
        order = orders[draws]
        for place, other in enumerate(draws, 1):
            order[place], order[other] = order[other], place
    return orders


_JITTER_ORDERS = _jitter_orders()


class ColorJitter(Operation):
    """Changes brightness, contrast, saturation and hue, in a random order. A factor lies within 1 ± its strength."""

    brightness: Strength = 0.4
    contrast: Strength = 0.4
    saturation: Strength = 0.2
    hue: HueStrength = 0.1
    probability: Chance = 0.8
    stream: ClassVar = 1
    counters: ClassVar = range(5, 14)
    kinds: ClassVar = (plan.BRIGHTNESS, plan.CONTRAST, plan.SATURATION, plan.HUE)

    @property
    def step_count(self) -> int:
        return 4

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        strengths = self.brightness, self.contrast, self.saturation
        values = [uniform_from(own, max(1 - s, 0.0), 1 + s) for own, s in zip(bits[1:4], strengths, strict=True)]
        values.append(np.trunc(255 * uniform_from(bits[4], -self.hue, self.hue)))
        # Even a shift of 0 rounds colours to 8-bit HSV, so hue=0 must skip that step.
        kinds = np.where([*strengths, self.hue], self.kinds, plan.NOTHING)
        order = _JITTER_ORDERS[below_from(bits[6], 2), below_from(bits[7], 3), below_from(bits[8], 4)]
        ordered = np.take_along_axis(np.stack(values, -1), order, -1)
        put_step(drawing.steps, self.is_chosen(bits[0])[..., None], kinds[order], ordered)


class Grayscale(Operation):
    """All three channels become the luma."""

    probability: Chance = 0.2
    stream: ClassVar = 1
    counters: ClassVar = range(1, 2)
    kinds: ClassVar = (plan.SATURATION,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.SATURATION, 0.0)


class GaussianBlur(Operation):
    """Blurs with a Gaussian of 9 × 9 pixels, whose deviation lies in the range `sigma`."""

    sigma: PositiveRange = (0.1, 2.0)
    probability: Chance = 0.5
    stream: ClassVar = 1
    counters: ClassVar = range(3, 5)
    kinds: ClassVar = (plan.BLUR,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.BLUR, uniform_from(bits[1], *self.sigma))


class Solarize(Operation):
    """Levels from `threshold` on are inverted."""

    threshold: int = Field(default=128, ge=0, le=256)
    probability: Chance = 0.2
    stream: ClassVar = 1
    counters: ClassVar = range(2, 3)
    kinds: ClassVar = (plan.SOLARIZE,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.SOLARIZE, self.threshold)


class StainJitter(Operation):
    """For pathology: haematoxylin, eosin and DAB are each multiplied by 1 ± `scale`, and get ± `shift` added.

    The units are those of scikit-image's `rgb2hed`.
    """

    shift: Share = 0.05
    scale: Share = 0.0
    probability: Chance = 0.5
    stream: ClassVar = 5
    counters: ClassVar = range(7)
    kinds: ClassVar = (plan.STAINS,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        shifts = uniform_from(bits[1:4], -self.shift, self.shift)
        factors = uniform_from(bits[4:7], 1 - self.scale, 1 + self.scale)
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.STAINS, *shifts, *factors)
