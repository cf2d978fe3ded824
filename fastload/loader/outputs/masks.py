"""A mask, which follows the image's geometry by nearest neighbour."""

from typing import Any

import numpy as np
import torch

from fastload.errors import UsageError
from fastload.jit import Routine
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.views import Group
from fastload.loader.io.columns import Column
from fastload.loader.io.locations import Located
from fastload.loader.native import masks
from fastload.loader.native.c_functions import from_zlib
from fastload.loader.native.pool import ScratchSizes, address_of
from fastload.loader.outputs.base import Output, Records


class MaskOutput(Output):
    def __init__(self, column: Column, recipe: Recipe, planner: Planner) -> None:
        assert column.facts.mask is not None
        self._mask = column.facts.mask
        super().__init__(column, planner, self._mask.scale)
        element, fill = np.dtype(self._mask.element), getattr(recipe, "mask_fill", 0)
        self.dtype = torch.from_numpy(np.zeros(1, element)).dtype
        self.pixel_shape = (self._mask.channels,) if self._mask.channels > 1 else ()
        self._outside = np.full(self._mask.channels, fill).astype(element)
        if element.kind != "f" and self._outside[0].item() != fill:
            raise UsageError(
                f"The mask {column.field!r} holds {element}, which has no {fill}. Choose another mask_fill."
            )

    def prepare(self, located: Located, plan: Records, widths: Any, heights: Any) -> tuple[Records, Records]:
        samples = located.samples[self.column.field].copy()
        samples["width"], samples["height"] = widths, heights
        return samples, self._at_own_size(plan)

    def shape(self, group: Group, samples: int) -> tuple[int, ...]:
        return group.crops, samples, group.height, group.width, *self.pixel_shape

    def delivered(self, crops: list[torch.Tensor]) -> list[torch.Tensor]:
        """Whole numbers become int64, which is what torch's losses take."""
        if self._outside.dtype.kind in "iu":
            crops = [group.long() for group in crops]
        return [group.movedim(-1, 2) for group in crops] if self.pixel_shape else crops

    def scratch_sizes(self) -> ScratchSizes:
        offsets = 8 * max(group.height + group.width for group in self.groups)
        return ScratchSizes(self.column.facts.most_bytes, masks.HEAD_BYTES + self._mask.most_bytes, offsets)

    def routines(self) -> list[Routine]:
        return [masks.render, masks.unpack]

    def native_record(self) -> Records:
        output = super().native_record()
        output["unpack"], output["uncompress"] = masks.unpack.address, from_zlib("uncompress")
        output["most_bytes"], output["outside"] = self._mask.most_bytes, address_of(self._outside)
        return output
