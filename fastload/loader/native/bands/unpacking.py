"""From the bytes of `beton/packing.py` to planes of levels."""

from typing import Any

import numpy as np

from fastload.beton.packing import ELEMENTS, HEAD, LARGEST_VALUE
from fastload.jit import inlined, kernel, routine
from fastload.loader.native.canvas import BAND, OUTPUT
from fastload.loader.native.memory import byte_at, call, pointer, record, shift_down, to_int

_HEAD_BYTES = HEAD.itemsize
_ITEM_BYTES = tuple(np.dtype(element).itemsize for element in ELEMENTS)
_UINT8, _INT8, _UINT16, _INT16, _UINT32, _INT32, _FLOAT32, _FLOAT64 = range(len(ELEMENTS))


def scratch_bytes(most_pixels: int, stored_bands: int) -> int:
    """All bands as they leave the decompressor, and one more in which to rebuild a band."""
    return max(_ITEM_BYTES) * most_pixels * (stored_bands + 1) + 64


@routine
def unpack(output_address: int, stored: int, length: int, pixels: int, width: int, height: int, scratch: int) -> int:
    """Writes dense planes of the chosen bands at `pixels`. Returns 0 if the sample is damaged."""
    output, head = record(output_address, 0, OUTPUT), record(stored, 0, HEAD)
    if length < _HEAD_BYTES or head["element"] > _FLOAT64 or head["bands"] != output["stored_bands"]:
        return 0
    element, count = to_int(head["element"]), width * height
    plane_bytes = count * _ITEM_BYTES[element]
    planes, size, all_bytes = stored + _HEAD_BYTES, length - _HEAD_BYTES, plane_bytes * output["stored_bands"]
    if head["is_compressed"]:
        planes, size = scratch, call(output["uncompress"], (scratch, all_bytes, planes, size))
    if (size != all_bytes) | (head["width"] != width) | (head["height"] != height):
        return 0
    for number in range(output["bands"]):
        band = record(output["band_table"], number, BAND)
        plane = planes + band["source"] * plane_bytes
        if head["is_compressed"]:
            rebuilt = scratch + (all_bytes + 63) // 64 * 64
            _rebuild(rebuilt, plane, _ITEM_BYTES[element], width, height)
            plane = rebuilt
        _to_levels(pixels + 4 * number * count, plane, element, count, band, head["no_data"])
    return 1


@kernel
def _rebuild(target: int, by_byte: int, item_bytes: int, width: int, height: int) -> None:
    if item_bytes == 1:
        _add_rows(target, by_byte, np.uint8, 1, width, height)
    elif item_bytes == 2:
        _add_rows(target, by_byte, np.uint16, 2, width, height)
    elif item_bytes == 4:
        _add_rows(target, by_byte, np.uint32, 4, width, height)
    else:
        _add_rows(target, by_byte, np.int64, 8, width, height)


@inlined
def _add_rows(target: int, by_byte: int, word: Any, item_bytes: int, width: int, height: int) -> None:
    """Joins each difference's bytes, unfolds its sign, and adds it to the row above."""
    words, count = pointer(target, word), width * height
    for place in range(count):
        folded = 0
        for byte in range(item_bytes):
            folded |= byte_at(by_byte + byte * count + place) << 8 * byte
        words[place] = shift_down(folded, 1) ^ -(folded & 1)
    for y in range(1, height):
        row, above = (
            pointer(target + y * width * item_bytes, word),
            pointer(target + (y - 1) * width * item_bytes, word),
        )
        for x in range(width):
            row[x] += above[x]


@kernel
def _to_levels(target: int, plane: int, element: int, count: int, band: Any, no_data: float) -> None:
    if element == _UINT8:
        _scale(target, pointer(plane, np.uint8), count, band, no_data)
    elif element == _INT8:
        _scale(target, pointer(plane, np.int8), count, band, no_data)
    elif element == _UINT16:
        _scale(target, pointer(plane, np.uint16), count, band, no_data)
    elif element == _INT16:
        _scale(target, pointer(plane, np.int16), count, band, no_data)
    elif element == _UINT32:
        _scale(target, pointer(plane, np.uint32), count, band, no_data)
    elif element == _INT32:
        _scale(target, pointer(plane, np.int32), count, band, no_data)
    elif element == _FLOAT32:
        _scale(target, pointer(plane, np.float32), count, band, no_data)
    else:
        _scale(target, pointer(plane, np.float64), count, band, no_data)


@inlined
def _scale(target: int, values: Any, count: int, band: Any, no_data: float) -> None:
    """A missing value becomes the band's mean."""
    levels, low, per_unit, mean = pointer(target, np.float32), band["low"], band["per_unit"], band["mean"]
    for place in range(count):
        value = np.float64(values[place])
        is_present = (value != no_data) & (abs(value) < LARGEST_VALUE)
        levels[place] = np.float32((value - low) * per_unit) if is_present else mean
