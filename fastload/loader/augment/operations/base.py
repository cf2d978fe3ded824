"""What all built-in operations share."""

from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.randomness import uniform_from
from fastload.settings import Settings, Share

Bits = NDArray[np.int64]
Chance = Share | tuple[Share, ...]  # A tuple has one probability for each of a view's crops.


class Stage(IntEnum):
    """The renderers fuse a view's operations in this order."""

    CROP = 0
    TURN = 1  # These commute with COLOUR, so the two may come in any order.
    COLOUR = 2
    WARP = 3  # These too may be mixed with COLOUR.
    ERASE = 4
    OWN = 5


class Drawing(NamedTuple):
    """What an operation draws into. The arrays' first two axes are the samples and the view's crops."""

    crops: NDArray[np.void]
    steps: NDArray[np.void]  # These are the operation's own steps, along the third axis.
    keys: Bits  # The operation's bits branch from these.
    image_widths: NDArray[np.int64]
    image_heights: NDArray[np.int64]
    height: int
    width: int
    mean_colour: tuple[int, ...]


class Operation(Settings):
    stage: ClassVar[Stage] = Stage.COLOUR
    # An operation's random bits depend on its stream and on which of that stream's numbers it takes. So adding one to
    # a view changes no other's choices. These values are released: saved runs continue with them.
    stream: ClassVar[int]
    counters: ClassVar[range] = range(0)
    kinds: ClassVar[tuple[int, ...]] = ()  # It may draw steps of these kinds.

    @property
    def step_count(self) -> int:
        return 1 if self.kinds else 0

    @property
    def drawn_counters(self) -> range:
        return self.counters

    @property
    def chances(self) -> float | tuple[float, ...]:
        return getattr(self, "probability", 1.0)

    @property
    def can_happen(self) -> bool:
        return any(self.chances) if isinstance(self.chances, tuple) else self.chances > 0

    def draw(self, bits: Bits, drawing: Drawing) -> None:
        """`bits` is (counters, samples, crops)."""
        raise NotImplementedError

    def is_chosen(self, bits: Bits) -> NDArray[np.bool_]:
        return uniform_from(bits, 0.0, 1.0) < self.chances


def put_step(steps: NDArray[np.void], is_chosen: Any, kind: Any, *values: Any) -> None:
    """Sets the steps where `is_chosen` holds, and leaves the others as they are."""
    np.copyto(steps["kind"], kind, "unsafe", is_chosen)
    for place, value in enumerate(values):
        np.copyto(steps["values"][..., place], value, "unsafe", is_chosen)
