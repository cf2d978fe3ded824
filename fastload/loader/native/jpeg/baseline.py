"""Decoding a region of a baseline JPEG, one row of units at a time.

A unit is the blocks of luma that share a block of each chroma, with those two. All units down to the region's end are
read, since codes have no fixed length. Only those that touch the region are transformed.
"""

import numpy as np

from fastload.jit import routine
from fastload.loader.native import simd
from fastload.loader.native.jpeg import cosines, header, huffman
from fastload.loader.native.jpeg.colours import PLANES, RING_ROWS, convert_rows
from fastload.loader.native.jpeg.header import COMPONENT, COMPONENTS_AT, FRAME, read_header
from fastload.loader.native.memory import byte_at, pointer, record, to_int

# `width` and `height` are what the JPEG should have. It is decoded at 1/shrink scale, but only as much as covers the
# box, which is in pixels after shrinking. `pixels` is where (0, 0) of the whole RGB picture is, or would be.
REQUEST = np.dtype(
    [(name, "i8") for name in ("stored", "length", "width", "height", "shrink", "pixels")]
    + [(name, "i8") for name in ("left", "top", "right", "bottom")]
)
# These continue the header's offsets in the scratch memory. The planes follow them, and then the coded data.
_PLANES_AT = (header.END + 63) // 64 * 64
_BLOCK_AT = _PLANES_AT + 128
_HALFWAY_AT = _BLOCK_AT + 192
_ROWS_AT = _HALFWAY_AT + 192
_ROWS = 3 * RING_ROWS + 3
_LONGEST_UNIT_BYTES = 6 * 64 * 4  # The reader is checked after each unit, so it may overrun the data by this much.
_RST0, _EOI = 0xD0, 0xD9


def scratch_bytes(longest_side: int, longest_file: int) -> int:
    return _ROWS_AT + _ROWS * (longest_side + 384) + longest_file + _LONGEST_UNIT_BYTES + 128


@routine
def decode(address: int, scratch: int) -> int:
    """Carries out a REQUEST. Returns 0 if it is left to the library. Up to 32 bytes after the file are read."""
    request = record(address, 0, REQUEST)
    end, shrink = request["stored"] + request["length"], request["shrink"]
    frame, planes = record(scratch, 0, FRAME), record(scratch + _PLANES_AT, 0, PLANES)
    if not read_header(scratch, request["stored"], end):
        return 0
    # At a reduced scale, 4:2:0 chroma is transformed to twice luma's size, and needs no widening.
    doubles_chroma = to_int(shrink > 1) & frame["down"] - 1
    planes["wide"], planes["tall"] = frame["across"] - 1 - doubles_chroma, frame["down"] - 1 - doubles_chroma
    planes["width"], planes["height"] = (frame["width"] - 1) // shrink + 1, (frame["height"] - 1) // shrink + 1
    # libjpeg widens chroma in another way where it has too little of it.
    is_tiny = (shrink == 8) | (planes["width"] <= 4)
    if (frame["width"] != request["width"]) | (frame["height"] != request["height"]) | (planes["wide"] & is_tiny):
        return 0
    planes["start"], planes["pitch"] = scratch + _ROWS_AT, planes["width"] + 256 & ~63 | 64
    planes["is_grey"], planes["pixels"] = frame["components"] == 1, request["pixels"]
    planes["left"], planes["right"] = request["left"] & ~1, request["right"]
    return _decode_units(address, scratch, 8 // shrink, 8 // shrink << doubles_chroma)


@routine
def _decode_units(address: int, scratch: int, luma_side: int, chroma_side: int) -> int:
    request = record(address, 0, REQUEST)
    frame, planes = record(scratch, 0, FRAME), record(scratch + _PLANES_AT, 0, PLANES)
    source, end = frame["scan"], request["stored"] + request["length"]
    across, down, pitch = frame["across"], frame["down"], planes["pitch"]
    unit_width, unit_height, lumas = across * luma_side, down * luma_side, across * down
    columns, rows = (planes["width"] - 1) // unit_width + 1, (planes["height"] - 1) // unit_height + 1
    # Widened chroma draws on one more sample to each side, which is two pixels.
    left, right = request["left"] - 2 * planes["wide"], request["right"] + 2 * planes["wide"]
    top, bottom, lag = request["top"], request["bottom"], planes["tall"]
    block, coded = scratch + _BLOCK_AT, planes["start"] + _ROWS * pitch
    zeros = simd.element_numbers() * 0
    position = coded_end = units_left = restarts = 0
    for row in range(rows):
        y = row * unit_height
        for column in range(columns):
            if units_left == 0:
                coded_end, source = huffman.unstuff(coded, source, end)
                units_left = frame["interval"] or rows * columns
                remaining = rows * columns - row * columns - column
                units_left = units_left if units_left < remaining else remaining
                expected = _RST0 + restarts % 8 if units_left < remaining else _EOI
                if source + 2 > end or byte_at(source + 1) != expected:
                    return 0
                position, source, restarts = 8 * coded, source + 2, restarts + 1
                for number in range(3):
                    record(scratch + COMPONENTS_AT, number, COMPONENT)["predicted"] = 0
            x = column * unit_width
            is_needed = (x + unit_width > left) & (x < right) & (y + unit_height + 2 * lag > top)
            for number in range(lumas + frame["components"] - 1):
                plane = 0 if number < lumas else number - lumas + 1
                component = record(scratch + COMPONENTS_AT, plane, COMPONENT)
                for part in range(0, 128, simd.BYTES):
                    simd.store(block + part, zeros)
                position = huffman.read_block(block, component["dc"], component["ac"], position)
                if position == 0:
                    return 0
                component["predicted"] += pointer(block, np.int16)[0]
                if is_needed:
                    pointer(block, np.int16)[0] = component["predicted"]
                    if plane:
                        side, block_x, block_y = chroma_side, column * chroma_side, row * chroma_side
                    else:
                        side = luma_side
                        block_x, block_y = x + (number & across - 1) * side, y + (number >> 1) * side
                    target = planes["start"] + (plane * RING_ROWS + block_y % RING_ROWS) * pitch + block_x
                    cosines.transform(target, pitch, side, block, component["quantiser"], scratch + _HALFWAY_AT)
            units_left -= 1
            unread_bits = 8 * coded_end - position
            if unread_bits < 0 or (units_left == 0 and unread_bits >= 8):
                return 0
        # With half the rows of chroma, a unit's last row of pixels has to wait for the next unit.
        first, ready = y - lag, y + unit_height - (lag if row + 1 < rows else 0)
        first, ready = first if first > top else top, ready if ready < bottom else bottom
        convert_rows(scratch + _PLANES_AT, first, ready)
        if ready == bottom:
            break
    return 1
