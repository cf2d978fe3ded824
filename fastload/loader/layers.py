"""A layer is a field that is rendered: the image, a second picture or a mask. All follow the image's plan."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.beton.layout import JPEG
from fastload.errors import UsageError
from fastload.jit import Routine
from fastload.loader.augment.plan import ERASE, NOISE_LEVELS, NOTHING, WARP
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.views import Group
from fastload.loader.io.columns import Column
from fastload.loader.io.locations import Located
from fastload.loader.native import masks, render
from fastload.loader.native.c_functions import from_zlib
from fastload.loader.native.canvas import OUTPUT
from fastload.loader.native.jpeg import baseline
from fastload.loader.native.pool import ScratchSizes, address_of

Records = NDArray[np.void]

# Decoding at 1/2, 1/4 or 1/8 scale is a rougher filter than bicubic. That is invisible if bicubic then still reduces by
# 2.5, except at a crop's border, where pixels from outside mix in. Small crops are mostly border, so they are decoded
# at full scale.
_REDUCTION_AFTER_SHRINKING = 2.5
_SMALLEST_SHRUNK_CROP = 64
_LONGEST_SIDE = 16_384  # A field's crops may be four times as large as the largest view.
READ_BEYOND = 256  # Vector loads may reach this far beyond what they need.


class Layer:
    dtype: torch.dtype
    pixel_shape: tuple[int, ...]

    def __init__(
        self,
        column: Column,
        recipe: Recipe,
        planner: Planner,
        scale: tuple[float, float] | None,
        is_image: bool = False,
    ) -> None:
        """`scale` is the field's width and height ÷ the image's. With None, crops have the size of the image's."""
        self.column, self.steps, self.kinds = column, planner.steps, planner.kinds
        self.is_image = is_image
        if not self.is_image:
            self.kinds &= {WARP}
        across, down = scale or (1, 1)
        self._image_groups = [view.group for view in recipe.views()]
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

    def prepare(self, located: Located, plan: Records, widths: Any, heights: Any) -> tuple[Records, Records]:
        """Derives this layer's samples and plan from the image's plan and sizes."""
        raise NotImplementedError

    def shape(self, group: Group, samples: int) -> tuple[int, ...]:
        """Gives the shape of the tensor that the renderers fill for one view."""
        raise NotImplementedError

    def delivered(self, crops: list[torch.Tensor]) -> list[torch.Tensor]:
        """Views each of the rendered tensors as (crops, samples, ..., height, width)."""
        return crops

    def choose_shrink(self, samples: Records, plan: Records) -> None:
        pass

    def scratch_sizes(self) -> ScratchSizes:
        raise NotImplementedError

    def routines(self) -> list[Routine]:
        raise NotImplementedError

    def output_record(self) -> Records:
        """Makes the OUTPUT record that tells the workers how to write this layer. The routines must be loaded."""
        output = np.zeros((), OUTPUT)
        output["render"], output["pixel_bytes"] = self.routines()[0].address, self.pixel_bytes
        output["steps"] = self.steps if self.kinds else 0
        return output

    def _at_own_size(self, plan: Records) -> Records:
        """A copy of the image's plan with only its geometry, for crops of this layer's sizes."""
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


class PictureLayer(Layer):
    staged_dtype = torch.uint8  # Decoded pixels, and crops in the making, have this type.
    step_routines = render.STEP_ROUTINES

    def __init__(
        self,
        column: Column,
        recipe: Recipe,
        planner: Planner,
        scale: tuple[float, float] | None,
        dtype: torch.dtype,
        is_image: bool = False,
    ) -> None:
        super().__init__(column, recipe, planner, scale, is_image)
        self.dtype, mean, std = dtype, np.array(recipe.mean), np.array(recipe.std)
        self.delivered_dtype, self.bands, self.pixel_shape = dtype, len(mean), (len(mean),)
        # An output is byte × scale + bias.
        self.scale, self.bias = (1 / (255 * std)).astype(np.float32), (-mean / std).astype(np.float32)
        self.noise = self._noise(mean, std) if ERASE in self.kinds else torch.zeros(1, dtype=dtype, device="cpu")
        if dtype == torch.uint8:
            self.scale, self.bias = np.ones(3, np.float32), np.zeros(3, np.float32)
        self.grey_level = self.scale  # Renderers are compared in this unit.
        sides = [side for group in self.groups if group.crops for side in group[1:]]
        is_large = column.facts.longest_side >= 2 * _REDUCTION_AFTER_SHRINKING * max(sides)
        self._may_shrink = is_large and min(sides) >= _SMALLEST_SHRUNK_CROP

    @property
    def decoded_pixel_bytes(self) -> int:
        return self.bands * self.staged_dtype.itemsize

    def prepare(self, located: Located, plan: Records, widths: Any, heights: Any) -> tuple[Records, Records]:
        samples = located.samples[self.column.field].copy()
        if self.is_image:
            return samples, plan
        plan = self._at_own_size(plan)
        for edges, own, images in ((("left", "right"), "width", widths), (("top", "bottom"), "height", heights)):
            for edge in edges:  # In float64 the image's far edge becomes exactly the picture's.
                plan[edge] = plan[edge].astype(np.float64) * samples[own][:, None] / images[:, None]
        return samples, plan

    def shape(self, group: Group, samples: int) -> tuple[int, ...]:
        return group.crops, samples, self.bands, group.height, group.width

    def choose_shrink(self, samples: Records, plan: Records) -> None:
        if self._may_shrink:
            across = (plan["right"] - plan["left"]).astype(np.float64) / plan["resized_width"]
            down = (plan["bottom"] - plan["top"]).astype(np.float64) / plan["resized_height"]
            room = np.minimum(across, down).min(axis=1) / _REDUCTION_AFTER_SHRINKING
            samples["shrink"] = np.where(samples["mode"] == JPEG, 1 << np.digitize(room, (2, 4, 8)), 1)

    def scratch_sizes(self) -> ScratchSizes:
        longest_side, longest_file = self.column.facts.longest_side, self.column.facts.most_bytes
        for_crops = [render.scratch_bytes(longest_side, height, width) for _, height, width in self.groups]
        return ScratchSizes(
            stored=longest_file + READ_BEYOND,
            pixels=3 * (self.column.facts.most_pixels + 2 * longest_side) + READ_BEYOND,
            scratch=max(baseline.scratch_bytes(longest_side, longest_file), *for_crops),
        )

    def routines(self) -> list[Routine]:
        return [render.render, render.write, *self._steps()]

    def output_record(self) -> Records:
        output = super().output_record()
        for kind in self.kinds:
            output["routines"][kind] = self.step_routines[kind].address
        output["bands"], output["noise"] = self.bands, self.noise.data_ptr()
        self._describe_levels(output)
        return output

    def _steps(self) -> list[Routine]:
        return [self.step_routines[kind] for kind in sorted(self.kinds)]

    def _describe_levels(self, output: Records) -> None:
        output["write"], output["scale"], output["bias"] = render.write.address, self.scale, self.bias
        if self.dtype.itemsize == 2:
            levels = np.arange(256, dtype=np.float32) * self.scale[:, None] + self.bias[:, None]
            output["table"] = torch.from_numpy(levels).to(self.dtype).view(torch.uint16).numpy()

    def _noise(self, mean: NDArray[Any], std: NDArray[Any]) -> torch.Tensor:
        """(bands, NOISE_LEVELS + 1): the normal distribution's quantiles, and 0 for the mean colour."""
        normal = [NormalDist().inv_cdf((level + 0.5) / NOISE_LEVELS) for level in range(NOISE_LEVELS)]
        levels = np.tile([*normal, 0.0], (self.bands, 1))
        if self.dtype == torch.uint8:
            levels = np.rint(255 * (mean[:, None] + std[:, None] * levels)).clip(0, 255)
        return torch.from_numpy(levels).to(self.dtype)


class MaskLayer(Layer):
    def __init__(self, column: Column, recipe: Recipe, planner: Planner) -> None:
        assert column.facts.mask is not None
        self._mask = column.facts.mask
        super().__init__(column, recipe, planner, self._mask.scale)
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

    def output_record(self) -> Records:
        output = super().output_record()
        output["unpack"], output["uncompress"] = masks.unpack.address, from_zlib("uncompress")
        output["most_bytes"], output["outside"] = self._mask.most_bytes, address_of(self._outside)
        return output
