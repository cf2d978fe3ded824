"""Carrying out one crop of the plan on planes of levels."""

import numpy as np

from fastload.jit import Routine, routine
from fastload.loader.augment import plan
from fastload.loader.native import simd
from fastload.loader.native.bands import resize, steps
from fastload.loader.native.canvas import BAND, CANVAS, OUTPUT, start_canvas
from fastload.loader.native.memory import pointer, record
from fastload.loader.native.render import erase, finish

_MARGIN_ROWS = simd.LANES + 2 * plan.BLUR_RADIUS


def scratch_bytes(bands: int, longest_side: int, height: int, width: int) -> int:
    """The planes come first. The rest serves the resize, and then the steps."""
    planes = 4 * (bands + 1) * (width * (height + _MARGIN_ROWS) + 64)
    return planes + max(resize.scratch_bytes(longest_side, height, width), steps.scratch_bytes(bands, height, width))


@routine
def render(
    target: int, output_address: int, crop_address: int, pixels: int, width: int, height: int, shrink: int, scratch: int
) -> int:
    """Writes exactly one crop of float32 at `target`, from the planes of a width × height image."""
    start_canvas(scratch, target, output_address, crop_address, 4, _MARGIN_ROWS)
    resize.resize(scratch, crop_address, pixels, width, height)
    return finish(scratch, crop_address)


@routine
def write(canvas_address: int) -> int:
    canvas = record(canvas_address, 0, CANVAS)
    output, count = record(canvas["output"], 0, OUTPUT), canvas["width"] * canvas["height"]
    for number in range(output["bands"]):
        band = record(output["band_table"], number, BAND)
        plane, target = canvas["planes"] + number * canvas["plane_pitch"], canvas["target"] + 4 * number * count
        scale, bias, x = band["scale"], band["bias"], 0
        while x < count:
            while ((target + 4 * x) % simd.BYTES == 0) & (x + simd.LANES <= count):
                simd.stream(target + 4 * x, simd.load_floats(plane + 4 * x) * scale + bias)
                x += simd.LANES
            if x < count:
                pointer(target, np.float32)[x] = pointer(plane, np.float32)[x] * scale + bias
                x += 1
    return 0


# Each of these takes the addresses of a CANVAS and of a STEP.
STEP_ROUTINES: dict[int, Routine] = {
    plan.BRIGHTNESS: steps.scale_levels,
    plan.CONTRAST: steps.scale_levels,
    plan.BAND_JITTER: steps.scale_levels,
    plan.SATURATION: steps.blend_with_grey,
    plan.SOLARIZE: steps.solarize,
    plan.BAND_DROP: steps.drop_band,
    plan.BLUR: steps.blur,
    plan.WARP: steps.warp,
    plan.ERASE: erase,
}
