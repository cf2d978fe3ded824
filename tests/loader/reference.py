"""The plan, carried out plainly by torchvision on Pillow images."""

import numpy as np
import torch
import torchvision.transforms.functional as F
from PIL import Image

from fastload.loader import plan as plans
from tests.loader.views import crops_of


def render(image, crop):
    """(3, size, size) uint8."""
    c = {name: crop[name].tolist() for name in crop.dtype.names}
    box, resized = (c["top"], c["left"], c["height"], c["width"]), [c["resized_height"], c["resized_width"]]
    image = F.resized_crop(image, *box, resized, F.InterpolationMode.BICUBIC)
    image = F.crop(image, c["offset_y"], c["offset_x"], c["size"], c["size"])
    if c["flip"]:
        image = F.hflip(image)
    for operation in c["jitter"]:
        if operation == plans.BRIGHTNESS:
            image = F.adjust_brightness(image, c["brightness"])
        elif operation == plans.CONTRAST:
            image = F.adjust_contrast(image, c["contrast"])
        elif operation == plans.SATURATION:
            image = F.adjust_saturation(image, c["saturation"])
        elif operation == plans.HUE:
            image = F.adjust_hue(image, (c["hue_shift"] + 0.1 * np.sign(c["hue_shift"])) / 255)
    if c["grey"]:
        image = F.rgb_to_grayscale(image, 3)
    if c["sigma"]:
        image = F.gaussian_blur(image, 9, c["sigma"])
    if c["solarize"]:
        image = F.solarize(image, 128)
    return F.pil_to_tensor(image)


def plan_of(beton, recipe, indices, seed=0, epoch=0):
    slots = beton.structure.rows["image"][np.asarray(indices)]
    return plans.draw_plan(recipe.views(), seed, epoch, np.asarray(indices), slots["width"], slots["height"])


def errors(loader, seed=0):
    """The mean absolute error of every crop of a uint8 loader's first epoch."""
    found = []
    for batch in loader:
        views = crops_of(batch)
        for row, crops in enumerate(plan_of(loader.beton, loader.recipe, batch.indices, seed)):
            image = Image.fromarray(loader.beton[int(batch.indices[row])]["image"])
            found += [(v[row].cpu().float() - render(image, c)).abs().mean() for v, c in zip(views, crops, strict=True)]
    return torch.stack(found)
