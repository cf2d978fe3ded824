"""Pictures of what a model sees in an image."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from fastload.evaluation.features import Chosen, batches_for
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.pipeline.requests import Request
from fastload.models.registry import architecture_of
from fastload.runs.preview import display_for

_SHEET_ROWS, _SHEET_NEIGHBOURS, _CELL, _GAP = 4, 3, 96, 4
_CLIPPED_FRACTION = (
    0.02  # At each end, this fraction of the patches is clipped, so that a few outliers do not dim the rest.
)


class FeatureMaps(NamedTuple):
    """Each picture has one pixel for each patch, and is None if the model does not have what it shows."""

    components: Image.Image | None
    attention: Image.Image | None


@torch.no_grad()
def look_at(model: nn.Module, image: Tensor) -> FeatureMaps:
    """`image` is normalised, and has the shape (bands, height, width)."""
    architecture = architecture_of(model)
    _, patches = architecture.features(model, image[None])
    if patches is None:
        return FeatureMaps(None, None)
    rows, columns = patches.shape[1:3]
    colours = _stretched(principal_components(patches.flatten(0, 2), 3)).view(rows, columns, 3)
    if (attention := architecture.attention(model, image[None])) is None:
        return FeatureMaps(Image.fromarray(colours.numpy()), None)
    levels = _stretched(attention.view(-1, 1)).view(rows, columns)
    heat = ImageOps.colorize(Image.fromarray(levels.numpy()), "#10002b", "#fff3b0", mid="#e8590c")
    return FeatureMaps(Image.fromarray(colours.numpy()), heat)


def principal_components(vectors: Tensor, count: int) -> Tensor:
    """Each row's coordinates along the `count` directions in which the rows vary most, on the CPU."""
    centred = vectors.cpu().double().nan_to_num(0, 0, 0)
    centred = centred - centred.mean(0)
    coordinates = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:count].T
    # A direction's sign is arbitrary. Pointing it towards its longer tail gives the same picture on every machine.
    coordinates *= torch.where((coordinates**3).sum(0) < 0, -1, 1)
    return F.pad(coordinates, (0, count - coordinates.shape[1]))


def nearest_others(vectors: Tensor, rows: int, count: int) -> tuple[Tensor, Tensor]:
    """The cosines and the places of the nearest other vectors, for each of the first `rows`. All have unit length."""
    cosines = (vectors[:rows].float() @ vectors.float().T).cpu().nan_to_num(-1)
    cosines.diagonal().fill_(-torch.inf)
    best = cosines.topk(min(count, len(vectors) - 1), dim=1)
    return best.values, best.indices


def enlarged(picture: Image.Image, side: int, is_photo: bool = True) -> Image.Image:
    """The patches of a picture that is no photo stay sharp squares."""
    return ImageOps.contain(picture, (side, side), Image.Resampling.BICUBIC if is_photo else Image.Resampling.NEAREST)


def sheet(
    model: nn.Module, chosen: Chosen, vectors: Tensor, view: CenterCrop, decoder: str, rgb_bands: Sequence[str]
) -> Image.Image:
    """Each row has an image, its patches' components, its attention and its neighbours.

    `vectors` are those of the first images of `chosen`.
    """
    _, neighbours = nearest_others(vectors, _SHEET_ROWS, _SHEET_NEIGHBOURS)
    places = np.column_stack([np.arange(len(neighbours)), neighbours.numpy()])
    request = Request(0, chosen.indices[places.ravel()])
    with closing(batches_for(model, chosen.images, view, places.size, [request], decoder)) as batches:
        crops = next(batches).images.unflatten(0, places.shape)
    rows = []
    display = display_for(chosen.images.pixels, view, rgb_bands)
    for row, pixels in zip(crops, display.of_crops(crops.float().cpu()), strict=True):
        first, *others = (enlarged(Image.fromarray(each), _CELL) for each in pixels)
        maps = [enlarged(picture, _CELL, is_photo=False) for picture in look_at(model, row[0]) if picture]
        rows.append([first, *maps, *others])
    step = _CELL + _GAP
    whole = Image.new("RGB", (len(rows[0]) * step - _GAP, len(rows) * step - _GAP), "white")
    for y, cells in enumerate(rows):
        for x, cell in enumerate(cells):
            whole.paste(cell, (x * step, y * step))
    return whole


def _stretched(columns: Tensor) -> Tensor:
    """Each column as bytes from 0 to 255."""
    values = columns.cpu().double().nan_to_num(0, 0, 0)
    low, high = (values.quantile(fraction, 0) for fraction in (_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION))
    return (255 * (values - low) / (high - low).clamp(min=1e-12)).clamp(0, 255).round().to(torch.uint8)
