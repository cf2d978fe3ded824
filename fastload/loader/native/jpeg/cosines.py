"""The inverse cosine transform, for a group of neighbouring blocks at once.

A group has a vector for each coefficient, in the file's zigzag order, and each block has one element of every vector.
So neither reading the codes nor the two passes have to put anything in another order.
"""

from typing import Any

import numpy as np

from fastload.jit import inlined, routine
from fastload.loader.native import simd
from fastload.loader.native.memory import pointer

GROUP_BLOCKS = simd.BYTES // 2
GROUP_BYTES = 65 * simd.BYTES  # The last vector takes what is written beyond a block's end.
WORK_BYTES = 64 * simd.BYTES

# Row x holds what each of the eight frequencies adds to pixel x. These are the integers that libjpeg's accurate
# transforms amount to, for results of 1, 2, 4 and 8 pixels. The second half of the pixels mirrors the first.
_HALF_TRANSFORMS = {
    1: [[8192, 0, 0, 0, 0, 0, 0, 0]],
    2: [[32768, 29692, 0, -10426, 0, 6967, 0, -5906]],
    4: [[16384, 20995, 15137, 7373, 0, -4926, -6270, -4176], [16384, 8697, -15137, -17799, 0, 11893, 6270, -1730]],
    8: [
        [8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260],
        [8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436],
        [8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633],
        [8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363],
    ],
}


def _packed_transforms() -> Any:
    """(side, pixel, pair of frequencies) of two int16. They are negated, because only -32768 fits in 16 bits."""
    transforms = np.zeros((9, 4, 8), np.int16)
    for side, half in _HALF_TRANSFORMS.items():
        transforms[side, : len(half)] = -np.array(half)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
    return transforms.view(np.int32)


def _places() -> Any:
    """Gives 8 × row + column for each coefficient, in zigzag order."""
    cells = [(row, column) for row in range(8) for column in range(8)]
    cells.sort(key=lambda cell: (sum(cell), cell[0] if sum(cell) % 2 else cell[1]))
    return np.array([8 * row + column for row, column in cells], np.uint8)


_TRANSFORMS, _PLACES = _packed_transforms(), _places()


@routine
def transform(target: int, pitch: int, side: int, group: int, quantiser: int, work: int) -> int:
    """Writes side × side pixels for each block of the group, and clears it. `quantiser` points to 64 int16."""
    for k in range(64):
        coefficients = simd.load_shorts(group + k * simd.BYTES) * pointer(quantiser, np.int16)[k]
        simd.store(work + pointer(_PLACES.ctypes.data, np.uint8)[k] * simd.BYTES, coefficients)
        simd.store(group + k * simd.BYTES, coefficients * 0)
    extra_bits = (side == 4) + 2 * (side == 2)
    for column in range(8):
        _to_pixels(work + column * simd.BYTES, 8 * simd.BYTES, side, 1024 << extra_bits, 11 + extra_bits)
    for row in range(side):
        # The constant rounds, and adds the 128 that the encoder took away.
        _to_pixels(work + 8 * row * simd.BYTES, simd.BYTES, side, 257 << 17 + extra_bits, 18 + extra_bits)
    for row in range(side):
        pixels, source = target + row * pitch, work + 8 * row * simd.BYTES
        if side == 8:
            simd.store_columns(pixels, source, 8)
        elif side == 4:
            simd.store_columns(pixels, source, 4)
        elif side == 2:
            simd.store_columns(pixels, source, 2)
        else:
            simd.store_as_bytes(pixels, simd.load_shorts(source))
    return 0


@inlined
def _to_pixels(start: int, stride: int, side: int, addend: int, shift: int) -> None:
    """Replaces eight vectors of frequencies with `side` of pixels. Odd frequencies change sign in the mirrored half."""
    f0, f1 = simd.load_shorts(start), simd.load_shorts(start + stride)
    f2, f3 = simd.load_shorts(start + 2 * stride), simd.load_shorts(start + 3 * stride)
    f4, f5 = simd.load_shorts(start + 4 * stride), simd.load_shorts(start + 5 * stride)
    f6, f7 = simd.load_shorts(start + 6 * stride), simd.load_shorts(start + 7 * stride)
    for x in range(side + 1 >> 1):
        weights = pointer(_TRANSFORMS.ctypes.data + 64 * side + 16 * x, np.int32)
        even = addend - simd.weighted_pair(f0, f2, weights[0]) - simd.weighted_pair(f4, f6, weights[1])
        odd = simd.weighted_pair(f1, f3, weights[2]) + simd.weighted_pair(f5, f7, weights[3])
        simd.store(start + x * stride, simd.to_shorts(even - odd >> shift))
        simd.store(start + (side - 1 - x) * stride, simd.to_shorts(even + odd >> shift))
