"""A sheet of images beside their augmented crops."""

from contextlib import closing

import numpy as np
import torch
from PIL import Image

from fastload.loader.image_set import ImageSet
from fastload.loader.pipeline import Pipeline
from fastload.loader.recipes import MultiCrop
from fastload.loader.requests import Request

_CELL, _GAP = 144, 4


def contact_sheet(images: ImageSet, recipe: MultiCrop, rows: int = 6) -> Image.Image:
    """Each row: the stored image, the global crops, and at half the size up to eight local ones."""
    indices = np.unique(np.linspace(0, len(images) - 1, rows).astype(np.int64))
    pipeline = Pipeline(images, recipe, batch_size=rows, num_workers=1, dtype=torch.uint8)
    with closing(pipeline.batches(iter([Request(0, indices)]))) as batches:
        global_crops, local_crops = (group.permute(1, 0, 3, 4, 2).numpy()[:, :8] for group in next(batches).images)
    step, half = _CELL + _GAP, (_CELL + _GAP) // 2
    sheet = Image.new(
        "RGB", (3 * step + (local_crops.shape[1] + 1) // 2 * half - _GAP, len(indices) * step - _GAP), "white"
    )
    for row, index in enumerate(indices):
        stored = Image.fromarray(images.beton.value(images.image_field, int(index)))
        cells = [(stored, 0, 0, _CELL)]
        cells += [(Image.fromarray(crop), (1 + n) * step, 0, _CELL) for n, crop in enumerate(global_crops[row])]
        cells += [
            (Image.fromarray(c), 3 * step + n // 2 * half, n % 2 * half, half - _GAP)
            for n, c in enumerate(local_crops[row])
        ]
        for image, left, top, side in cells:
            scale = side / max(image.size)
            fitted = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
            sheet.paste(fitted, (left + (side - fitted.width) // 2, row * step + top + (side - fitted.height) // 2))
    return sheet
