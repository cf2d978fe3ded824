"""Carrying out one crop of the plan: resize, effects, and the write into the batch."""

from typing import Any

import numpy as np

from fastload.jit import kernel, stage
from fastload.loader.native import effects, resize, simd
from fastload.loader.native.memory import copy_bytes, pointer
from fastload.loader.native.resize import round_up

# A byte becomes a float32 as byte × scale + bias, and a 16-bit float through the table.
OUTPUT = np.dtype([("itemsize", "i8"), ("scale", "f4", 3), ("bias", "f4", 3), ("table", "u2", (3, 256))])
_MARGIN_ROWS = resize.BAND + 2 * effects.BLUR_RADIUS


def scratch_bytes(longest_side: int, sizes: list[int]) -> int:
    return max(
        4 * (size * (size + _MARGIN_ROWS) + 256)
        + max(resize.scratch_bytes(longest_side, size), effects.scratch_bytes(size))
        for size in sizes
    )


@stage
def render(target: int, output: Any, pixels: int, pitch: int, shrink: int, crop: Any, scratch: int) -> None:
    """Writes exactly 3 × size × size outputs at `target`."""
    size = crop["size"]
    count = size * size
    plane_pitch = round_up(size * (size + _MARGIN_ROWS) + 64, 64) | 64
    planes = scratch + round_up(effects.BLUR_RADIUS * size, 64)
    rest = planes + 3 * plane_pitch
    resize.resize(planes, plane_pitch, pixels, pitch, shrink, crop, rest)
    effects.apply_effects(planes, plane_pitch, crop, rest)
    for channel in range(3):
        plane = planes + (0 if crop["grey"] else channel * plane_pitch)  # Grey is computed in the first plane only.
        if crop["solarize"]:
            for x in range(plane, plane + count, 32):
                simd.store(x, simd.fold_bytes(simd.load(x)))
        start = target + channel * count * output["itemsize"]
        if output["itemsize"] == 4:
            _write_floats(start, plane, count, output["scale"][channel], output["bias"][channel])
        elif output["itemsize"] == 2:
            table, levels, halves = output["table"], pointer(plane, np.uint8), pointer(start, np.uint16)
            for x in range(count):
                halves[x] = table[channel, levels[x]]
        else:
            copy_bytes(start, plane, count)


@kernel
def _write_floats(target: int, plane: int, count: int, scale: float, bias: float) -> None:
    """A batch is larger than the caches, so streaming saves reading each line of it before it is overwritten."""
    first = (-target & 31) // 4
    x = 0
    while x < count:
        if x >= first and x + 8 <= count:
            while x + 8 <= count:
                simd.stream(target + 4 * x, simd.to_floats(simd.load_widened(plane + x)) * scale + bias)
                x += 8
        else:
            pointer(target, np.float32)[x] = np.float32(pointer(plane, np.uint8)[x]) * scale + bias
            x += 1
