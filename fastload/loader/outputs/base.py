"""What the engines need to know of any field that they render."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.errors import UsageError
from fastload.jit import Routine
from fastload.loader.augment.plan import NOTHING, WARP
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.views import Group
from fastload.loader.io.columns import Column
from fastload.loader.io.locations import Located
from fastload.loader.native.canvas import OUTPUT
from fastload.loader.native.pool import ScratchSizes

Records = NDArray[np.void]

_LONGEST_SIDE = 16_384  # A field's crops may be four times as large as the largest view.


class Output(ABC):
    dtype: torch.dtype  # The workers write this type.
    pixel_shape: tuple[int, ...]

    def __init__(self, column: Column, planner: Planner, scale: tuple[float, float] | None) -> None:
        """`scale` is the field's width and height ÷ the image's. With None, crops have the size of the image's."""
        self.column, self.steps, self._image_groups = column, planner.steps, planner.groups
        self.kinds = planner.kinds & {WARP}  # Only the image itself takes the steps that change its values.
        across, down = scale or (1, 1)
        self.groups = [
            Group(count, max(round(height * down), 1), max(round(width * across), 1))
            for count, height, width in self._image_groups
        ]
        if (longest := max(max(group[1:]) for group in self.groups)) > _LONGEST_SIDE:
            raise UsageError(
                f"The field {column.field!r} is {max(across, down):.3g} times as large as the image, so its crops "
                f"would have {longest:,} px. The limit is {_LONGEST_SIDE:,}; choose a smaller size."
            )

    @property
    def sample_bytes(self) -> int:
        return sum(math.prod(group) for group in self.groups) * self.pixel_bytes

    @property
    def pixel_bytes(self) -> int:
        return math.prod(self.pixel_shape) * self.dtype.itemsize

    @abstractmethod
    def prepare(self, located: Located, plan: Records, widths: Any, heights: Any) -> tuple[Records, Records]:
        """Derives this output's samples and plan from the image's plan and sizes."""

    @abstractmethod
    def shape(self, group: Group, samples: int) -> tuple[int, ...]:
        """Gives the shape of the tensor that the renderers fill for one view."""

    @abstractmethod
    def delivered(self, crops: list[torch.Tensor]) -> list[torch.Tensor]:
        """Views each of the rendered tensors as (crops, samples, ..., height, width)."""

    def choose_shrink(self, samples: Records, plan: Records) -> None:  # noqa: B027
        """Marks the samples that may be decoded at a reduced scale."""

    @abstractmethod
    def scratch_sizes(self) -> ScratchSizes: ...

    @abstractmethod
    def routines(self) -> list[Routine]:
        """The first is the one that makes a crop."""

    def native_record(self) -> Records:
        """Makes the OUTPUT record that tells the workers how to write this field. The routines must be loaded."""
        output = np.zeros((), OUTPUT)
        output["render"], output["pixel_bytes"] = self.routines()[0].address, self.pixel_bytes
        output["steps"] = self.steps if self.kinds else 0
        return output

    def _at_own_size(self, plan: Records) -> Records:
        """A copy of the image's plan with only its geometry, for crops of this field's sizes."""
        plan, first = plan.copy(), 0
        plan["steps"]["kind"][plan["steps"]["kind"] != WARP] = NOTHING
        for (count, height, width), own in zip(self._image_groups, self.groups, strict=True):
            crops, across, down = plan[:, first : first + count], own.width / width, own.height / height
            first += count
            crops["steps"]["values"][..., :6] *= np.array(
                [1, across / down, across, down / across, 1, down], np.float32
            )
            is_transposed = crops["transpose"] != 0
            for side, offset, (plain, turned) in (
                ("width", "offset_x", (own.width, own.height)),
                ("height", "offset_y", (own.height, own.width)),
            ):
                new = np.where(is_transposed, turned, plain)
                for name in (f"resized_{side}", offset):
                    crops[name] = crops[name] * new / crops[side]
                crops[side] = new
        return plan
