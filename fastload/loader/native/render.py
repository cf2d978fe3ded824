"""Carrying out one crop of the plan: the resize, the steps, and the write into the batch."""

import numpy as np

from fastload.jit import Routine, inlined, routine
from fastload.loader.augment import plan
from fastload.loader.augment.plan import BLUR_RADIUS, ERASE, GEOMETRY_BYTES, NOISE_LEVELS, STEP
from fastload.loader.native import colours, filters, levels, resize, simd, stains, warp
from fastload.loader.native.canvas import CANVAS, NOISE_COLUMNS, OUTPUT, start_canvas
from fastload.loader.native.memory import call, copy_bytes, pointer, record, to_int

_MARGIN_ROWS = resize.BAND + 2 * BLUR_RADIUS


def scratch_bytes(longest_side: int, height: int, width: int) -> int:
    """The planes come first. The rest serves the resize, and then steps, of which a warp needs the most."""
    planes = 4 * (width * (height + _MARGIN_ROWS) + 256)
    return planes + max(resize.scratch_bytes(longest_side, height, width), 3 * (height + 4) * (width + 96) + 4096)


@routine
def render(
    target: int, output_address: int, crop_address: int, pixels: int, width: int, height: int, shrink: int, scratch: int
) -> int:
    """Writes exactly one crop at `target`, from the RGB `pixels` of a width × height image, reduced by `shrink`."""
    start_canvas(scratch, target, output_address, crop_address, 1, _MARGIN_ROWS)
    resize.resize(scratch, crop_address, pixels, 3 * ((width + shrink - 1) // shrink), shrink)
    return finish(scratch, crop_address)


@inlined
def finish(canvas_address: int, crop_address: int) -> int:
    """The crop's steps, and the write."""
    output, is_written = record(record(canvas_address, 0, CANVAS)["output"], 0, OUTPUT), False
    for number in range(output["steps"]):
        step_address = crop_address + GEOMETRY_BYTES + number * plan.STEP_BYTES
        kind = record(step_address, 0, STEP)["kind"]
        if kind == ERASE and not is_written:  # Erasing comes last, and works on the output, where noise is not clipped.
            call(output["write"], (canvas_address,))
            is_written = True
        if kind:
            call(output["routines"][kind], (canvas_address, step_address))
    return 0 if is_written else call(output["write"], (canvas_address,))


@routine
def write(canvas_address: int) -> int:
    canvas = record(canvas_address, 0, CANVAS)
    output, count = record(canvas["output"], 0, OUTPUT), canvas["width"] * canvas["height"]
    itemsize = output["pixel_bytes"] // 3
    for channel in range(3):
        plane, target = (
            canvas["planes"] + channel * canvas["plane_pitch"],
            canvas["target"] + channel * count * itemsize,
        )
        bytes_ = pointer(plane, np.uint8)
        if itemsize == 1:
            copy_bytes(target, plane, count)
        elif itemsize == 2:
            table, halves = output["table"], pointer(target, np.uint16)
            for x in range(count):
                halves[x] = table[channel, bytes_[x]]
        else:
            scale, bias, x = output["scale"][channel], output["bias"][channel], 0
            while x < count:
                # A batch is larger than the caches, so streaming saves reading each line before it is overwritten.
                if target + 4 * x & simd.BYTES - 1 == 0:
                    for _ in range((count - x) // simd.LANES):
                        simd.stream(target + 4 * x, simd.to_floats(simd.load_widened(plane + x)) * scale + bias)
                        x += simd.LANES
                if x < count:
                    pointer(target, np.float32)[x] = np.float32(bytes_[x]) * scale + bias
                    x += 1
    return 0


@routine
def erase(canvas_address: int, step_address: int) -> int:
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    output, values = record(canvas["output"], 0, OUTPUT), step["values"]
    itemsize, target, noise = output["pixel_bytes"] // output["bands"], canvas["target"], output["noise"]
    left, top, right, bottom = to_int(values[0]), to_int(values[1]), to_int(values[2]), to_int(values[3])
    seed = to_int(values[4])
    for channel in range(output["bands"]):
        for y in range(top, bottom):
            start = (channel * canvas["height"] + y) * canvas["width"]
            for place in range(start + left, start + right):
                level = channel * NOISE_COLUMNS + (plan.noise_level(seed, place) if seed else NOISE_LEVELS)
                if itemsize == 4:
                    pointer(target, np.uint32)[place] = pointer(noise, np.uint32)[level]
                elif itemsize == 2:
                    pointer(target, np.uint16)[place] = pointer(noise, np.uint16)[level]
                else:
                    pointer(target, np.uint8)[place] = pointer(noise, np.uint8)[level]
    return 0


# Each of these takes the addresses of a CANVAS and of a STEP.
STEP_ROUTINES: dict[int, Routine] = {
    plan.BRIGHTNESS: colours.blend_with_level,
    plan.CONTRAST: colours.blend_with_level,
    plan.SATURATION: colours.blend_with_grey,
    plan.HUE: colours.shift_hue,
    plan.BLUR: filters.blur,
    plan.SHARPNESS: filters.sharpen,
    plan.SOLARIZE: levels.change_levels,
    plan.SOLARIZE_ADD: levels.change_levels,
    plan.POSTERIZE: levels.change_levels,
    plan.AUTOCONTRAST: levels.spread_levels,
    plan.EQUALIZE: levels.spread_levels,
    plan.STAINS: stains.shift_stains,
    plan.WARP: warp.warp,
    plan.ERASE: erase,
}
