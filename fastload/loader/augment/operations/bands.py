"""Operations for native images whose bands are stained or exposed one by one, as in fluorescence microscopy."""

from typing import ClassVar

from fastload.loader.augment import plan
from fastload.loader.augment.operations.base import Bits, Chance, Drawing, Operation, put_step
from fastload.randomness import below_from
from fastload.settings import Share

_EXACT_NUMBERS = 2**24  # A step's float32 holds whole numbers up to this.


class BandJitter(Operation):
    """Each band gets a contrast and a brightness of its own. A factor lies within 1 ± its strength."""

    brightness: Share = 0.4
    contrast: Share = 0.4
    probability: Chance = 0.8
    stream: ClassVar = 8
    counters: ClassVar = range(2)
    kinds: ClassVar = (plan.BAND_JITTER,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        values = below_from(bits[1], _EXACT_NUMBERS), self.brightness, self.contrast
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.BAND_JITTER, *values)


class BandDrop(Operation):
    """One band, if there are several, is set to the low end of its range."""

    probability: Chance = 0.2
    stream: ClassVar = 9
    counters: ClassVar = range(2)
    kinds: ClassVar = (plan.BAND_DROP,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.BAND_DROP, below_from(bits[1], _EXACT_NUMBERS))
