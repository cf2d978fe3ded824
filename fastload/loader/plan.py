"""The plan: every random choice of the augmentation, as a small table that any renderer can carry out.

A sample's crops depend only on the seed, the epoch, its index and its size.
"""

import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from fastload.jit import entry_point, kernel
from fastload.loader.recipes import VIEW
from fastload.randomness import below, branch, derive_key, uniform

NOTHING, BRIGHTNESS, CONTRAST, SATURATION, HUE = range(5)

# The box is cut out and resized; the size × size square at the offset is kept, then flipped.
CROP = np.dtype(
    [(name, "i4") for name in ("size", "left", "top", "width", "height")]
    + [(name, "i4") for name in ("resized_width", "resized_height", "offset_x", "offset_y", "flip")]
    + [("jitter", "i4", 4)]  # These are the operations above, in the order in which they apply.
    + [(name, "i4") for name in ("hue_shift", "grey", "solarize")]
    + [(name, "f4") for name in ("brightness", "contrast", "saturation", "sigma")]  # A sigma of 0 means no blur.
)


def draw_plan(
    views: NDArray[np.void], seed: int, epoch: int, indices: NDArray[Any], widths: NDArray[Any], heights: NDArray[Any]
) -> NDArray[np.void]:
    """(samples, views) of CROP."""
    plan = np.zeros((len(indices), len(views)), CROP)
    samples = np.array([indices, widths, heights], np.int64)
    _draw_plan(plan, views, derive_key(seed, "plan", epoch), samples)
    return plan


@entry_point((numba.from_dtype(CROP)[:, ::1], numba.from_dtype(VIEW)[::1], numba.int64, numba.int64[:, ::1]))
def _draw_plan(plan: Any, views: Any, epoch_key: int, samples: Any) -> None:
    for row in range(plan.shape[0]):
        index, width, height = samples[0, row], samples[1, row], samples[2, row]
        for column in range(plan.shape[1]):
            crop, view, key = plan[row, column], views[column], branch(branch(epoch_key, index), column)
            crop["size"] = view["size"]
            if view["short_side"]:
                _centre_box(crop, view["short_side"], width, height)
            else:
                _random_box(crop, view, branch(key, 0), width, height)
                _random_effects(crop, view, branch(key, 1))


@kernel
def _centre_box(crop: Any, short_side: int, width: int, height: int) -> None:
    shorter = width if width < height else height
    crop["width"], crop["height"] = width, height
    crop["resized_width"] = short_side * width // shorter
    crop["resized_height"] = short_side * height // shorter
    crop["offset_x"] = round((crop["resized_width"] - crop["size"]) / 2)
    crop["offset_y"] = round((crop["resized_height"] - crop["size"]) / 2)


@kernel
def _random_box(crop: Any, view: Any, key: int, width: int, height: int) -> None:
    crop["resized_width"] = crop["resized_height"] = crop["size"]
    narrowest, widest = view["ratio"][0], view["ratio"][1]
    for attempt in range(10):
        area = width * height * uniform(key, 4 * attempt, view["scale"][0], view["scale"][1])
        ratio = math.exp(uniform(key, 4 * attempt + 1, math.log(narrowest), math.log(widest)))
        box_width, box_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            crop["width"], crop["height"] = box_width, box_height
            crop["left"] = below(key, 4 * attempt + 2, width - box_width + 1)
            crop["top"] = below(key, 4 * attempt + 3, height - box_height + 1)
            return
    box_width = round(height * widest) if width > height * widest else width
    box_height = round(width / narrowest) if width < height * narrowest else height
    crop["width"], crop["height"] = box_width or 1, box_height or 1
    crop["left"], crop["top"] = (width - crop["width"]) // 2, (height - crop["height"]) // 2


@kernel
def _random_effects(crop: Any, view: Any, key: int) -> None:
    crop["flip"] = uniform(key, 0, 0.0, 1.0) < view["flip_probability"]
    crop["grey"] = uniform(key, 1, 0.0, 1.0) < view["grey_probability"]
    crop["solarize"] = uniform(key, 2, 0.0, 1.0) < view["solarize_probability"]
    if uniform(key, 3, 0.0, 1.0) < view["blur_probability"]:
        crop["sigma"] = uniform(key, 4, view["sigma"][0], view["sigma"][1])
    if uniform(key, 5, 0.0, 1.0) < view["jitter_probability"]:
        crop["brightness"] = _factor(key, 6, view["brightness"])
        crop["contrast"] = _factor(key, 7, view["contrast"])
        crop["saturation"] = _factor(key, 8, view["saturation"])
        crop["hue_shift"] = int(255 * uniform(key, 9, -view["hue"], view["hue"]))
        order = crop["jitter"]
        for place in range(4):  # This is the inside-out Fisher-Yates shuffle.
            other = below(key, 10 + place, place + 1)
            order[place] = order[other]
            # Even a shift of 0 rounds colours to 8-bit HSV, so hue=0 must skip the operation.
            order[other] = NOTHING if place + 1 == HUE and view["hue"] == 0 else place + 1


@kernel
def _factor(key: int, counter: int, strength: float) -> Any:
    return uniform(key, counter, 1 - strength if strength < 1 else 0.0, 1 + strength)
