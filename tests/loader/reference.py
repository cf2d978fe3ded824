"""The plan, carried out plainly on Pillow images by torchvision, timm and scikit-image."""

import numpy as np
import torch
import torchvision.transforms.functional as F
from PIL import Image

from fastload.loader.augment import plan as plans
from fastload.loader.augment.planner import Planner
from tests.loader.views import crops_of


def cut_out(image, crop, interpolation=F.InterpolationMode.BICUBIC, scale=1):
    c = {name: round(crop[name].item() * scale) for name in plans.GEOMETRY.names}
    box = c["top"], c["left"], c["bottom"] - c["top"], c["right"] - c["left"]
    image = F.resized_crop(image, *box, [c["resized_height"], c["resized_width"]], interpolation)
    image = F.crop(image, c["offset_y"], c["offset_x"], c["height"], c["width"])
    image = F.hflip(image) if crop["flip_x"] else image
    image = F.vflip(image) if crop["flip_y"] else image
    return image.transpose(Image.Transpose.TRANSPOSE) if crop["transpose"] else image


def change(image, kind, values):
    amount = values[0] if values else None
    if kind == plans.HUE:
        return F.adjust_hue(image, (amount + 0.1 * np.sign(amount)) / 255)
    if kind == plans.WARP:
        fill = tuple(int(values[6]).to_bytes(3, "little"))
        return image.transform(image.size, Image.AFFINE, values[:6], Image.BICUBIC, fillcolor=fill)
    if kind == plans.STAINS:
        from skimage.color import hed2rgb, rgb2hed

        changed = hed2rgb(rgb2hed(np.asarray(image)) * values[3:6] + values[:3])
        return Image.fromarray(np.rint(255 * changed).astype(np.uint8))
    if kind == plans.SOLARIZE_ADD:
        from timm.data.auto_augment import solarize_add

        return solarize_add(image, int(amount))
    return {
        plans.NOTHING: lambda: image,
        plans.BRIGHTNESS: lambda: F.adjust_brightness(image, amount),
        plans.CONTRAST: lambda: F.adjust_contrast(image, amount),
        plans.SATURATION: lambda: F.adjust_saturation(image, amount) if amount else F.rgb_to_grayscale(image, 3),
        plans.SHARPNESS: lambda: F.adjust_sharpness(image, amount),
        plans.BLUR: lambda: F.gaussian_blur(image, 9, amount),
        plans.SOLARIZE: lambda: F.solarize(image, amount),
        plans.POSTERIZE: lambda: F.posterize(image, int(amount)) if amount else Image.new("RGB", image.size),
        plans.AUTOCONTRAST: lambda: F.autocontrast(image),
        plans.EQUALIZE: lambda: F.equalize(image),
    }[kind]()


def render(image, crop):
    """(3, height, width) uint8."""
    image = cut_out(image, crop)
    for step in crop["steps"]:
        image = change(image, step["kind"], step["values"].tolist())
    return F.pil_to_tensor(image)


def plan_of(beton, recipe, indices, seed=0, epoch=0):
    slots = beton.structure.rows["image"][np.asarray(indices)]
    return Planner(recipe.views(), recipe.mean, seed).draw(epoch, np.asarray(indices), slots["width"], slots["height"])


def errors(loader, seed=0):
    """The mean absolute error of every crop of a uint8 loader's first epoch."""
    found = []
    for batch in loader:
        views = crops_of(batch)
        for row, crops in enumerate(plan_of(loader.beton, loader.recipe, batch.indices, seed)):
            image = Image.fromarray(loader.beton[int(batch.indices[row])]["image"])
            found += [(v[row].cpu().float() - render(image, c)).abs().mean() for v, c in zip(views, crops, strict=True)]
    return torch.stack(found)
