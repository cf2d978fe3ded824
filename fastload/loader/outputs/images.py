"""Images, with a class for each pixel format. It says how such samples are read, and which kernels render them."""

from abc import abstractmethod
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.beton.layout import JPEG
from fastload.errors import FastloadError, UsageError
from fastload.jit import Routine
from fastload.loader.augment.plan import ERASE, NOISE_LEVELS
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.augment.views import Group
from fastload.loader.io.columns import Column
from fastload.loader.io.locations import Located
from fastload.loader.native import render
from fastload.loader.native.bands import render as band_render
from fastload.loader.native.bands import unpacking
from fastload.loader.native.c_functions import from_zstd
from fastload.loader.native.canvas import BAND
from fastload.loader.native.jpeg import decoding
from fastload.loader.native.pool import ScratchSizes, address_of
from fastload.loader.outputs.base import Output, Records

# Decoding at 1/2, 1/4 or 1/8 scale is a rougher filter than bicubic. That is invisible if bicubic then still reduces by
# 2.5, except at a crop's border, where pixels from outside mix in. Small crops are mostly border, so they are decoded
# at full scale.
_REDUCTION_AFTER_SHRINKING = 2.5
_SMALLEST_SHRUNK_CROP = 64
_READ_BEYOND = 256  # Vector loads may reach this far beyond what they need.


class ImageOutput(Output):
    canvas_dtype: ClassVar[torch.dtype]  # Decoded pixels, and crops in the making, have this type.
    interleaved_bands: ClassVar[int]  # In a decoded image, this many bands lie side by side.
    step_routines: ClassVar[dict[int, Routine]]
    # Each has a value for each band. A level of the canvas is written as level × scale + bias.
    scale: NDArray[np.float32]
    bias: NDArray[np.float32]
    mean_level: NDArray[np.float32]
    grey_level: NDArray[np.float32]  # Renderers are compared in this unit.

    def __init__(self, column: Column, image: Column, recipe: Recipe, planner: Planner, dtype: torch.dtype) -> None:
        """`column` is the `image` itself, or a further picture. `recipe` is resolved for its pixels."""
        self._is_image = column is image
        super().__init__(column, planner, None if self._is_image else column.scale_to(image))
        if self._is_image:
            self.kinds = planner.kinds.intersection(self.step_routines)
        mean, std = np.array(recipe.mean), np.array(recipe.std)
        self.dtype = self.delivered_dtype = dtype
        self.bands, self.pixel_shape = len(mean), (len(mean),)
        self._set_up_levels(mean, std, recipe.bands)
        self.noise = self._noise(mean, std) if ERASE in self.kinds else torch.zeros(1, dtype=dtype, device="cpu")

    @property
    def decoded_pixel_bytes(self) -> int:
        return self.bands * self.canvas_dtype.itemsize

    def prepare(self, located: Located, plan: Records, widths: Any, heights: Any) -> tuple[Records, Records]:
        samples = located.samples[self.column.field].copy()
        if self._is_image:
            return samples, plan
        plan = self._at_own_size(plan)
        for edges, own, images in ((("left", "right"), "width", widths), (("top", "bottom"), "height", heights)):
            for edge in edges:  # In float64 the image's far edge becomes exactly the picture's.
                plan[edge] = plan[edge].astype(np.float64) * samples[own][:, None] / images[:, None]
        return samples, plan

    def shape(self, group: Group, samples: int) -> tuple[int, ...]:
        return group.crops, samples, self.bands, group.height, group.width

    def delivered(self, crops: list[torch.Tensor]) -> list[torch.Tensor]:
        return [group.to(self.delivered_dtype) for group in crops]

    def routines(self) -> list[Routine]:
        return [self.step_routines[kind] for kind in sorted(self.kinds)]

    def native_record(self) -> Records:
        output = super().native_record()
        for kind in self.kinds:
            output["routines"][kind] = self.step_routines[kind].address
        output["bands"], output["noise"] = self.bands, self.noise.data_ptr()
        return output

    @abstractmethod
    def _set_up_levels(self, mean: NDArray[Any], std: NDArray[Any], bands: tuple[str, ...]) -> None:
        """Sets the arrays that relate the canvas's levels to the output, and may change the workers' `dtype`."""

    def _noise(self, mean: NDArray[Any], std: NDArray[Any]) -> torch.Tensor:
        """(bands, NOISE_LEVELS + 1): the normal distribution's quantiles, and 0 for the mean colour."""
        normal = [NormalDist().inv_cdf((level + 0.5) / NOISE_LEVELS) for level in range(NOISE_LEVELS)]
        levels = np.tile([*normal, 0.0], (self.bands, 1))
        if self.dtype == torch.uint8:
            levels = np.rint(255 * (mean[:, None] + std[:, None] * levels)).clip(0, 255)
        return torch.from_numpy(levels).to(self.dtype)


class RgbOutput(ImageOutput):
    """A level is a byte."""

    canvas_dtype, interleaved_bands, step_routines = torch.uint8, 3, render.STEP_ROUTINES

    def choose_shrink(self, samples: Records, plan: Records) -> None:
        sides = [side for group in self.groups if group.crops for side in group[1:]]
        is_large = self.column.facts.longest_side >= 2 * _REDUCTION_AFTER_SHRINKING * max(sides)
        if is_large and min(sides) >= _SMALLEST_SHRUNK_CROP:
            across = (plan["right"] - plan["left"]).astype(np.float64) / plan["resized_width"]
            down = (plan["bottom"] - plan["top"]).astype(np.float64) / plan["resized_height"]
            room = np.minimum(across, down).min(axis=1) / _REDUCTION_AFTER_SHRINKING
            samples["shrink"] = np.where(samples["mode"] == JPEG, 1 << np.digitize(room, (2, 4, 8)), 1)

    def scratch_sizes(self) -> ScratchSizes:
        longest_side, longest_file = self.column.facts.longest_side, self.column.facts.most_bytes
        for_crops = [render.scratch_bytes(longest_side, height, width) for _, height, width in self.groups]
        return ScratchSizes(
            stored=longest_file + _READ_BEYOND,
            pixels=3 * (self.column.facts.most_pixels + 2 * longest_side) + _READ_BEYOND,
            scratch=max(decoding.scratch_bytes(longest_side, self.column.facts.most_pixels, longest_file), *for_crops),
        )

    def routines(self) -> list[Routine]:
        return [render.render, render.write, *super().routines()]

    def native_record(self) -> Records:
        output = super().native_record()
        output["write"], output["scale"], output["bias"] = render.write.address, self.scale, self.bias
        if self.dtype.itemsize == 2:
            levels = np.arange(256, dtype=np.float32) * self.scale[:, None] + self.bias[:, None]
            output["table"] = torch.from_numpy(levels).to(self.dtype).view(torch.uint16).numpy()
        return output

    def _set_up_levels(self, mean: NDArray[Any], std: NDArray[Any], bands: tuple[str, ...]) -> None:
        scale, bias = (np.ones(3), np.zeros(3)) if self.dtype == torch.uint8 else (1 / (255 * std), -mean / std)
        self.scale, self.bias, self.mean_level = np.array([scale, bias, 255 * mean], np.float32)
        self.grey_level = self.scale


class BandsOutput(ImageOutput):
    """A level is a float, which runs from 0 to 1 over its band's range."""

    canvas_dtype, interleaved_bands, step_routines = torch.float32, 1, band_render.STEP_ROUTINES

    def scratch_sizes(self) -> ScratchSizes:
        facts = self.column.facts
        for_crops = [band_render.scratch_bytes(self.bands, facts.longest_side, *group[1:]) for group in self.groups]
        return ScratchSizes(
            stored=facts.most_bytes + _READ_BEYOND,
            pixels=self.decoded_pixel_bytes * facts.most_pixels + _READ_BEYOND,
            scratch=max(unpacking.scratch_bytes(facts.most_pixels, len(self.column.data.pixels.bands)), *for_crops),
        )

    def routines(self) -> list[Routine]:
        return [band_render.render, band_render.write, unpacking.unpack, *super().routines()]

    def native_record(self) -> Records:
        output = super().native_record()
        output["write"], output["unpack"] = band_render.write.address, unpacking.unpack.address
        output["band_table"], output["stored_bands"] = address_of(self._table), len(self.column.data.pixels.bands)
        try:
            output["uncompress"] = from_zstd("ZSTD_decompress")
        except OSError as error:
            raise FastloadError(f"Native images need Zstandard's library: {error}. Install libzstd.") from None
        return output

    def _set_up_levels(self, mean: NDArray[Any], std: NDArray[Any], bands: tuple[str, ...]) -> None:
        data = self.column.data
        if self.dtype == torch.uint8:
            raise UsageError(f"{data} holds {data.pixels}, which torch.uint8 cannot carry. Choose a float dtype.")
        self.dtype = torch.float32  # The workers write nothing else, so their crops are cast on delivery.
        low, high = np.array(data.pixels.only(bands).ranges).T
        self._table = table = np.zeros(len(mean), BAND)
        table["source"], table["low"] = data.pixels.places_of(bands), low
        table["per_unit"], table["mean"] = 1 / (high - low), (mean - low) / (high - low)
        table["scale"], table["bias"] = (high - low) / std, (low - mean) / std
        self.scale, self.bias, self.mean_level = table["scale"], table["bias"], table["mean"]
        self.grey_level = table["scale"] / 1024
