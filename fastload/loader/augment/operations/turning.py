"""Flips, quarter turns and rotation."""

from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fastload.loader.augment import plan
from fastload.loader.augment.operations.base import Bits, Chance, Drawing, Operation, Stage, put_step
from fastload.randomness import below_from, uniform_from

Degrees = Annotated[float, Field(ge=0, le=180)]
Level = Annotated[int, Field(ge=0, le=255)]


def _flip(crops: NDArray[np.void], is_chosen: NDArray[np.bool_], vertically: bool) -> None:
    """The plan flips before it transposes, so in a transposed crop the two axes trade places."""
    along_y = (crops["transpose"] != 0) != vertically
    crops["flip_x"] ^= is_chosen & ~along_y
    crops["flip_y"] ^= is_chosen & along_y


class HorizontalFlip(Operation):
    """Left becomes right."""

    probability: Chance = 0.5
    stage: ClassVar = Stage.TURN
    stream: ClassVar = 1
    counters: ClassVar = range(1)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        _flip(drawing.crops, self.is_chosen(bits[0]), vertically=False)


class VerticalFlip(Operation):
    """Top becomes bottom."""

    probability: Chance = 0.5
    stage: ClassVar = Stage.TURN
    stream: ClassVar = 2
    counters: ClassVar = range(1)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        _flip(drawing.crops, self.is_chosen(bits[0]), vertically=True)


class QuarterTurns(Operation):
    """One, two or three quarter turns. The default probability makes all four directions equally likely."""

    probability: Chance = 0.75
    stage: ClassVar = Stage.TURN
    stream: ClassVar = 3
    counters: ClassVar = range(2)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        turns = np.where(self.is_chosen(bits[0]), 1 + below_from(bits[1], 3), 0)
        # Anticlockwise, one turn transposes and flips vertically, two flip both ways, and three transpose and flip
        # horizontally.
        drawing.crops["transpose"] ^= turns % 2 == 1
        _flip(drawing.crops, (turns == 1) | (turns == 2), vertically=True)
        _flip(drawing.crops, turns >= 2, vertically=False)


class Rotate(Operation):
    """Rotates about the crop's centre, by up to `degrees` either way.

    The corners get `fill`, by default the mean colour.
    """

    degrees: Degrees = 180.0
    probability: Chance = 1.0
    fill: tuple[Level, Level, Level] | None = None
    stage: ClassVar = Stage.WARP
    stream: ClassVar = 4
    counters: ClassVar = range(2)
    kinds: ClassVar = (plan.WARP,)

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        matrix = rotation(uniform_from(bits[1], -self.degrees, self.degrees), drawing.height, drawing.width)
        fill = packed_colour(self.fill or drawing.mean_colour)
        put_step(drawing.steps[..., 0], self.is_chosen(bits[0]), plan.WARP, *matrix, fill)


def rotation(degrees: NDArray[Any], height: int, width: int) -> tuple[Any, ...]:
    """A warp's matrix, for a turn anticlockwise."""
    cos, sin, x, y = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def packed_colour(colour: tuple[int, ...]) -> int:
    red, green, blue = colour
    return red | green << 8 | blue << 16
