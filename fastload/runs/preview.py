"""A sheet of images beside their augmented crops."""

from contextlib import closing

import numpy as np
import torch
from PIL import Image

from fastload.loader.image_set import ImageSet
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import Recipe
from fastload.loader.requests import Request

_CELL, _GAP = 144, 4


def contact_sheet(images: ImageSet, recipe: Recipe, rows: int = 6) -> Image.Image:
    """Each row: the stored image, the global crops, and at half the size up to eight local ones."""
    indices = np.unique(np.linspace(0, len(images) - 1, rows).astype(np.int64))
    pipeline = Pipeline(images, recipe, batch_size=rows, num_workers=1, dtype=torch.uint8)
    with closing(pipeline.batches(iter([Request(0, indices)]))) as batches:
        crops = next(batches).images
    groups = crops if isinstance(crops, tuple) else (crops[None], crops[None][:0])
    global_crops, local_crops = (group.permute(1, 0, 3, 4, 2).numpy()[:, :8] for group in groups)
    step, half = _CELL + _GAP, (_CELL + _GAP) // 2
    first_local = (1 + global_crops.shape[1]) * step
    width = first_local + (local_crops.shape[1] + 1) // 2 * half - _GAP
    sheet = Image.new("RGB", (width, len(indices) * step - _GAP), "white")
    for row, index in enumerate(indices):
        stored = Image.fromarray(images.beton.value(images.image_field, int(index)))
        cells = [(stored, 0, 0, _CELL)]
        cells += [(Image.fromarray(crop), (1 + n) * step, 0, _CELL) for n, crop in enumerate(global_crops[row])]
        cells += [
            (Image.fromarray(c), first_local + n // 2 * half, n % 2 * half, half - _GAP)
            for n, c in enumerate(local_crops[row])
        ]
        for image, left, top, side in cells:
            scale = side / max(image.size)
            fitted = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
            sheet.paste(fitted, (left + (side - fitted.width) // 2, row * step + top + (side - fitted.height) // 2))
    return sheet
