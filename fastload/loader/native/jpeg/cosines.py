"""The inverse cosine transform, as two products of small integer matrices."""

from typing import Any

import numpy as np

from fastload.jit import inlined
from fastload.loader.native import simd
from fastload.loader.native.memory import pointer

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
    """(side, pair of frequencies, pixel) of two int16. They are negated, because only -32768 fits in 16 bits."""
    transforms = np.zeros((9, 8, 8), np.int16)
    for side, half in _HALF_TRANSFORMS.items():
        mirrored = np.array(half[::-1]) * (-1) ** np.arange(8)
        transforms[side, :side] = -np.concatenate([half, mirrored])[:side]
    return transforms.view(np.int32).transpose(0, 2, 1).copy()


TRANSFORMS = _packed_transforms()


@inlined
def transform(target: int, pitch: int, side: int, block: int, quantiser: int, halfway: int) -> None:
    """Writes side × side pixels, each row padded with junk to 8 bytes. `halfway` takes the result of the first pass."""
    weights = TRANSFORMS.ctypes.data + 128 * side
    extra_bits = (side == 4) + 2 * (side == 2)
    first = simd.multiply_shorts(simd.load_eight(block), simd.load_eight(quantiser))
    second = simd.multiply_shorts(simd.load_eight(block + 32), simd.load_eight(quantiser + 32))
    third = simd.multiply_shorts(simd.load_eight(block + 64), simd.load_eight(quantiser + 64))
    fourth = simd.multiply_shorts(simd.load_eight(block + 96), simd.load_eight(quantiser + 96))
    for row in range(side):
        sums = _weighted_sum(first, second, third, fourth, weights + 4 * row, 8)
        simd.store_as_shorts(halfway + 16 * row, (1024 << extra_bits) - sums >> 11 + extra_bits)
    first, second = simd.load_eight(weights), simd.load_eight(weights + 32)
    third, fourth = simd.load_eight(weights + 64), simd.load_eight(weights + 96)
    for row in range(side):
        sums = _weighted_sum(first, second, third, fourth, halfway + 16 * row, 1)
        # The constant rounds, and adds the 128 that the encoder took away.
        simd.store_as_bytes(target + row * pitch, (257 << 17 + extra_bits) - sums >> 18 + extra_bits)


@inlined
def _weighted_sum(first: Any, second: Any, third: Any, fourth: Any, address: int, stride: int) -> Any:
    pairs = pointer(address, np.int32)
    front = simd.weighted_shorts(first, pairs[0]) + simd.weighted_shorts(second, pairs[stride])
    return front + simd.weighted_shorts(third, pairs[2 * stride]) + simd.weighted_shorts(fourth, pairs[3 * stride])
