"""RandAugment (Cubuk et al., 2020, arXiv 1909.13719), in the form that timm calls "rand-m9-mstd0.5-inc1"."""

from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fastload.loader.augment import plan
from fastload.loader.augment.operations.base import Bits, Chance, Drawing, Operation, Stage, put_step
from fastload.loader.augment.operations.turning import packed_colour, rotation
from fastload.randomness import below_from, normal_from

Layers = Annotated[int, Field(ge=1, le=16)]
Magnitude = Annotated[float, Field(ge=0, le=10)]
_DRAWS_PER_LAYER = 5


def changes(strength: NDArray[Any], sign: NDArray[Any], height: int, width: int, fill: int) -> dict[str, Any]:
    """The kind and the values of the step for each change that may be chosen. `strength` runs from 0 to 1."""
    signed, factor = sign * strength, np.maximum(1 + 0.9 * sign * strength, 0.1)
    return {
        "AutoContrast": (plan.AUTOCONTRAST,),
        "Equalize": (plan.EQUALIZE,),
        "Invert": (plan.SOLARIZE, 0),
        "Rotate": (plan.WARP, *rotation(30 * signed, height, width), fill),
        "Posterize": (plan.POSTERIZE, 4 - np.floor(4 * strength)),
        "Solarize": (plan.SOLARIZE, 256 - np.floor(256 * strength)),
        "SolarizeAdd": (plan.SOLARIZE_ADD, np.floor(110 * strength)),
        "Color": (plan.SATURATION, factor),
        "Contrast": (plan.CONTRAST, factor),
        "Brightness": (plan.BRIGHTNESS, factor),
        "Sharpness": (plan.SHARPNESS, factor),
        "ShearX": (plan.WARP, 1, 0.3 * signed, 0, 0, 1, 0, fill),
        "ShearY": (plan.WARP, 1, 0, 0, 0.3 * signed, 1, 0, fill),
        "TranslateX": (plan.WARP, 1, 0, 0.45 * signed * width, 0, 1, 0, fill),
        "TranslateY": (plan.WARP, 1, 0, 0, 0, 1, 0.45 * signed * height, fill),
    }


class RandAugment(Operation):
    """Each of the `layers` picks one of 15 changes, and makes it with `probability`.

    `magnitude` runs from 0 to 10, and gets normal noise of the deviation `noise`.
    """

    layers: Layers = 2
    magnitude: Magnitude = 9.0
    noise: Magnitude = 0.5
    probability: Chance = 0.5
    stage: ClassVar = Stage.WARP
    stream: ClassVar = 6
    kinds: ClassVar = tuple({kind for kind, *_ in changes(np.ones(1), np.ones(1), 1, 1, 0).values()})

    @property
    def step_count(self) -> int:
        return self.layers

    @property
    def drawn_counters(self) -> range:
        return range(_DRAWS_PER_LAYER * self.layers)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        # Each of these is (layers, samples, crops).
        for_chance, for_change, for_sign, *for_noise = (bits[n::_DRAWS_PER_LAYER] for n in range(_DRAWS_PER_LAYER))
        strength = np.clip(self.magnitude + self.noise * normal_from(*for_noise), 0, 10) / 10
        sign, fill = 1 - 2 * below_from(for_sign, 2), packed_colour(drawing.mean_colour)
        steps = changes(strength, sign, drawing.height, drawing.width, fill).values()
        chosen = np.where(self.is_chosen(for_chance), below_from(for_change, len(steps)), -1)
        for number, step in enumerate(steps):
            put_step(np.moveaxis(drawing.steps, -1, 0), chosen == number, *step)
