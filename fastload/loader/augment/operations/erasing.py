"""Random erasing (Zhong et al., 2020, arXiv 1708.04896)."""

import math
from typing import ClassVar

import numpy as np

from fastload.loader.augment import plan
from fastload.loader.augment.operations.base import Bits, Chance, Drawing, Operation, Stage, put_step
from fastload.randomness import below_from, uniform_from
from fastload.settings import PositiveRange, ShareRange


class RandomErasing(Operation):
    """A box gets normal noise after normalising, as timm's "pixel" mode gives it, or else the mean colour.

    `scale` is the box's share of the area, and `ratio` its height ÷ width.
    """

    probability: Chance = 0.25
    scale: ShareRange = (0.02, 1 / 3)
    ratio: PositiveRange = (0.3, 1 / 0.3)
    noise: bool = True
    stage: ClassVar = Stage.ERASE
    stream: ClassVar = 7
    counters: ClassVar = range(24)  # Each of ten attempts takes two, after the first four.
    kinds: ClassVar = (plan.ERASE,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        area = drawing.height * drawing.width * uniform_from(bits[4::2], *self.scale)
        ratio = np.exp(uniform_from(bits[5::2], *map(math.log, self.ratio)))
        height, width = np.rint(np.sqrt(area * ratio)), np.rint(np.sqrt(area / ratio))
        fits = (height < drawing.height) & (width < drawing.width)
        first_fitting = fits.argmax(0)[None]
        fit, height, width = (np.take_along_axis(values, first_fitting, 0)[0] for values in (fits, height, width))
        height, width = (np.where(fit, side, 0).astype(np.int64) for side in (height, width))
        left, top = below_from(bits[1], drawing.width - width + 1), below_from(bits[2], drawing.height - height + 1)
        seed = 1 + below_from(bits[3], 2**24 - 1) if self.noise else 0  # A float32 holds 24 bits exactly.
        box = left, top, left + width, top + height
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]) & fit, plan.ERASE, *box, seed)
