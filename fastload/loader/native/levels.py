"""Steps that map each level of a channel to another, in place. They give what Pillow and timm give."""

import numpy as np

from fastload.jit import kernel, routine
from fastload.loader.augment.plan import EQUALIZE, POSTERIZE, SOLARIZE, STEP
from fastload.loader.native import simd
from fastload.loader.native.canvas import CANVAS, planes_of
from fastload.loader.native.memory import pointer, record, to_int


@routine
def change_levels(canvas_address: int, step_address: int) -> int:
    """Solarising and posterising."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    (planes, plane_pitch, count), amount = planes_of(canvas), to_int(step["values"][0])
    # Levels below the threshold are raised and masked, and the others inverted or kept.
    threshold, raised, kept_bits, is_inverting = 128, amount, 255, False
    if step["kind"] == SOLARIZE:
        threshold, raised, is_inverting = amount, 0, True
    elif step["kind"] == POSTERIZE:
        threshold, raised, kept_bits = 256, 0, 255 << 8 - amount & 255
    for channel in range(3):
        plane = planes + channel * plane_pitch
        for x in range(plane, plane + count, simd.BYTES):
            levels = simd.widen(simd.load(x))
            others = 255 - levels if is_inverting else levels
            simd.store(x, simd.narrow(simd.where(levels < threshold, levels + raised & kept_bits, others)))
    return 0


@routine
def spread_levels(canvas_address: int, step_address: int) -> int:
    """Autocontrast stretches each channel's range, and equalising flattens its histogram."""
    canvas, step = record(canvas_address, 0, CANVAS), record(step_address, 0, STEP)
    planes, plane_pitch, count = planes_of(canvas)
    table, histogram = pointer(canvas["scratch"], np.uint8), pointer(canvas["scratch"] + 256, np.int32)
    for channel in range(3):
        levels = pointer(planes + channel * plane_pitch, np.uint8)
        for level in range(256):
            histogram[level] = 0
        for x in range(count):
            histogram[levels[x]] += 1
        low, high = 0, 255
        while histogram[low] == 0:
            low += 1
        while histogram[high] == 0:
            high -= 1
        per_level = (count - histogram[high]) // 255
        if low == high or (step["kind"] == EQUALIZE and per_level == 0):
            continue
        below, scale = per_level // 2, 255 / (high - low)
        for level in range(low, high + 1):
            new = below // per_level if step["kind"] == EQUALIZE else to_int(level * scale - low * scale)
            table[level] = new if new < 255 else 255
            below += histogram[level]
        _look_up(planes + channel * plane_pitch, count, canvas["scratch"])
    return 0


@kernel
def _look_up(plane: int, count: int, table_address: int) -> None:
    levels, table = pointer(plane, np.uint8), pointer(table_address, np.uint8)
    for x in range(count):
        levels[x] = table[levels[x]]
