"""Decoding a whole JPEG with the loader's own decoder, which gives libjpeg-turbo's pixels in about half the time."""

import math
import threading

import numpy as np
from numpy.typing import NDArray

from fastload.loader.native import loading
from fastload.loader.native.jpeg import decoding

_BYTES_READ_BEYOND = 32
_ALIGNMENT = 64
_loading = threading.Lock()


def decode(content: bytes, size: tuple[int, int], shrink: int) -> NDArray[np.uint8] | None:
    """Decodes at 1/shrink of `size`, which is the width and the height. None if the file is left to the library."""
    with _loading:
        loading.load([decoding.decode])
    columns, rows = (math.ceil(side / shrink) for side in size)
    pixels = np.empty((rows, columns, 3), np.uint8)
    stored = np.frombuffer(content + bytes(_BYTES_READ_BEYOND), np.uint8)
    scratch = np.empty(decoding.scratch_bytes(max(size), math.prod(size), len(content)) + _ALIGNMENT, np.uint8)
    aligned = scratch.ctypes.data + -scratch.ctypes.data % _ALIGNMENT
    fields = stored.ctypes.data, len(content), *size, shrink, pixels.ctypes.data, 0, 0, columns, rows
    request = np.array(fields, decoding.REQUEST)
    return pixels if decoding.decode(request.ctypes.data, aligned) else None
