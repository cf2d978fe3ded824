"""The layer of native images."""

import numpy as np
import torch

from fastload.beton.pixels import PixelFormat
from fastload.errors import UsageError
from fastload.jit import Routine
from fastload.loader.augment.planner import Planner
from fastload.loader.augment.recipes import Recipe
from fastload.loader.io.columns import Column
from fastload.loader.layers import READ_BEYOND, PictureLayer, Records
from fastload.loader.native.bands import render, unpacking
from fastload.loader.native.c_functions import zstd_decompress
from fastload.loader.native.canvas import BAND
from fastload.loader.native.pool import ScratchSizes, address_of


class BandLayer(PictureLayer):
    """The workers render float32, which is cast on delivery."""

    staged_dtype = torch.float32
    step_routines = render.STEP_ROUTINES

    def __init__(self, column: Column, recipe: Recipe, planner: Planner, dtype: torch.dtype) -> None:
        """`recipe` is suited to the data."""
        stored: PixelFormat = column.data.pixels
        if dtype == torch.uint8:
            raise UsageError(f"{column.data} holds {stored}, which torch.uint8 cannot carry. Choose a float dtype.")
        super().__init__(column, recipe, planner, None, torch.float32, is_image=True)
        self.delivered_dtype, self._stored_bands = dtype, len(stored.bands)
        self.kinds &= self.step_routines.keys()
        low, high = np.array(stored.only(recipe.bands).ranges).T
        mean, std = np.array(recipe.mean), np.array(recipe.std)
        self.table = np.zeros(len(mean), BAND)
        self.table["source"], self.table["low"] = stored.places_of(recipe.bands), low
        self.table["per_unit"], self.table["mean"] = 1 / (high - low), (mean - low) / (high - low)
        self.table["scale"], self.table["bias"] = (high - low) / std, (low - mean) / std
        self.scale, self.bias = self.table["scale"], self.table["bias"]
        self.grey_level = self.scale / 1024

    def delivered(self, crops: list[torch.Tensor]) -> list[torch.Tensor]:
        return [group.to(self.delivered_dtype) for group in crops]

    def choose_shrink(self, samples: Records, plan: Records) -> None:
        pass

    def scratch_sizes(self) -> ScratchSizes:
        facts = self.column.facts
        for_crops = [render.scratch_bytes(self.bands, facts.longest_side, *group[1:]) for group in self.groups]
        return ScratchSizes(
            stored=facts.most_bytes + READ_BEYOND,
            pixels=self.decoded_pixel_bytes * facts.most_pixels + READ_BEYOND,
            scratch=max(unpacking.scratch_bytes(facts.most_pixels, self._stored_bands), *for_crops),
        )

    def routines(self) -> list[Routine]:
        return [render.render, render.write, unpacking.unpack, *self._steps()]

    def _describe_levels(self, output: Records) -> None:
        output["write"], output["unpack"] = render.write.address, unpacking.unpack.address
        output["uncompress"], output["stored_bands"] = zstd_decompress(), self._stored_bands
        output["band_table"] = address_of(self.table)
