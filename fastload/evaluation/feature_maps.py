"""Pictures of what a model sees in an image."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from fastload.evaluation.features import Chosen, batches_for
from fastload.loader.augment.recipes import CenterCrop
from fastload.loader.pipeline.requests import Request
from fastload.models.registry import architecture_of
from fastload.runs.preview import Display, display_for

_SHEET_ROWS, _SHEET_NEIGHBOURS, _CELL, _GAP = 4, 3, 96, 4
# At each end, this fraction of the patches is clipped, so that a few outliers do not dim the rest.
_CLIPPED_FRACTION = 0.02


@torch.no_grad()
def look_at(model: nn.Module, image: Tensor, side: int) -> dict[str, Image.Image]:
    """The pictures that the model has, by name. Each fits a square of `side`, and shows a patch as a sharp square.

    `image` is normalised, and has the shape (bands, height, width).
    """
    architecture = architecture_of(model)
    _, patches = architecture.features(model, image[None])
    if patches is None:
        return {}
    rows, columns = patches.shape[1:3]
    colours = _stretched(principal_components(patches.flatten(0, 2), 3)).view(rows, columns, 3)
    pictures = {"Components": Image.fromarray(colours.numpy())}
    if (attention := architecture.attention(model, image[None])) is not None:
        levels = _stretched(attention.view(-1, 1)).view(rows, columns)
        pictures["Attention"] = ImageOps.colorize(Image.fromarray(levels.numpy()), "#10002b", "#fff3b0", mid="#e8590c")
    return {name: ImageOps.contain(each, (side, side), Image.Resampling.NEAREST) for name, each in pictures.items()}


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


def photos(crops: Tensor, display: Display, side: int) -> list[Image.Image]:
    """Turns normalised crops into pictures that fit a square of `side`."""
    [pixels] = display.of_crops(crops[None].float().cpu())
    return [ImageOps.contain(Image.fromarray(each), (side, side)) for each in pixels]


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
    for row in crops:
        first, *others = photos(row, display, _CELL)
        rows.append([first, *look_at(model, row[0], _CELL).values(), *others])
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
