"""An operation of one's own: darkening the corners of half of the crops.

python vignette.py betons/imagenet crops.png
"""

import sys

import torch
from PIL import Image

from fastload import Loader, View, Views, ops


def vignette(images, random):
    """`images` is (crops, 3, height, width), and `random` draws one value for each crop."""
    rows, columns = (torch.linspace(-1, 1, side, device=images.device) for side in images.shape[-2:])
    nearness_to_corner = (rows[:, None] ** 2 + columns**2) / 2
    is_chosen = random.rand(1, 1, 1) < 0.5
    return (images * (1 - is_chosen * nearness_to_corner)).to(images.dtype)


if __name__ == "__main__":
    data, out = sys.argv[1:]
    recipe = Views(View(size=96, ops=[ops.RandomResizedCrop(), vignette]))
    # With uint8 the crops are plain pixels, so 0 is black. In normalised floats, 0 would be the mean colour.
    [crops], _ = next(iter(Loader(data, recipe=recipe, batch_size=16, dtype=torch.uint8)))
    side_by_side = torch.cat(list(crops[0]), dim=2)
    Image.fromarray(side_by_side.permute(1, 2, 0).numpy()).save(out)
