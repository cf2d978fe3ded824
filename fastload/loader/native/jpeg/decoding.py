"""Our own decoder's way in: it reads the header, lays out the scratch memory, and has the scans decoded."""

import numpy as np

from fastload.jit import routine
from fastload.loader.native.jpeg import baseline, header, progressive, units
from fastload.loader.native.jpeg.colours import PLANES, RING_ROWS
from fastload.loader.native.jpeg.cosines import GROUP_BLOCKS, GROUP_BYTES
from fastload.loader.native.jpeg.header import FRAME
from fastload.loader.native.memory import record, to_int

# `width` and `height` are what the JPEG should have. It is decoded at 1/shrink scale, but only as much as covers the
# box, which is in pixels after shrinking. `pixels` is where (0, 0) of the whole RGB picture is, or would be.
REQUEST = np.dtype(
    [(name, "i8") for name in ("stored", "length", "width", "height", "shrink", "pixels")]
    + [(name, "i8") for name in ("left", "top", "right", "bottom")]
)
# The planes start at this offset in the scratch memory. The blocks follow them, and then the coded data.
_ROWS_AT = progressive.END + 64
_ROWS = 3 * RING_ROWS + 3
_ROW_MARGIN = 8 * GROUP_BLOCKS + 256  # A row has room for the rest of its last group, and for widened chroma.
_LONGEST_UNIT_BYTES = 6 * 64 * 4  # The reader is checked after each unit, so it may overrun the data by this much.


def scratch_bytes(longest_side: int, most_pixels: int, longest_file: int) -> int:
    """Most of it is for the blocks of a progressive JPEG. A baseline one touches only one row of them."""
    # Units add fewer than 16 pixels to each side, and groups fewer than their own width to each row.
    padding = 16 + 8 * GROUP_BLOCKS
    groups = 3 * (most_pixels + (padding + 16) * longest_side + 16 * padding) // (64 * GROUP_BLOCKS) + 1
    planes = _ROWS * (longest_side + _ROW_MARGIN + 64)
    return (
        _ROWS_AT + planes + groups * (GROUP_BYTES + progressive.MASK_BYTES) + longest_file + _LONGEST_UNIT_BYTES + 128
    )


@routine
def decode(address: int, scratch: int) -> int:
    """Carries out a REQUEST. Returns 0 if it is left to the library. Up to 32 bytes after the file are read."""
    request = record(address, 0, REQUEST)
    frame, planes = record(scratch, 0, FRAME), record(scratch + units.PLANES_AT, 0, PLANES)
    luma, shrink = units.component_of(scratch, 0), request["shrink"]
    if not header.read_header(scratch, request["stored"], request["stored"] + request["length"]):
        return 0
    # At a reduced scale, 4:2:0 chroma is transformed to twice luma's size, and needs no widening.
    doubles_chroma = to_int(shrink > 1) & luma["down"] - 1
    planes["wide"], planes["tall"] = luma["across"] - 1 - doubles_chroma, luma["down"] - 1 - doubles_chroma
    planes["width"], planes["height"] = (frame["width"] - 1) // shrink + 1, (frame["height"] - 1) // shrink + 1
    # libjpeg widens chroma in another way where it has too little of it.
    is_tiny = (shrink == 8) | (planes["width"] <= 4)
    if (frame["width"] != request["width"]) | (frame["height"] != request["height"]) | (planes["wide"] & is_tiny):
        return 0
    planes["start"], planes["pitch"] = scratch + _ROWS_AT, planes["width"] + _ROW_MARGIN & ~63 | 64
    planes["is_grey"], planes["pixels"] = frame["components"] == 1, request["pixels"]
    planes["left"], planes["right"] = request["left"] & ~1, request["right"]
    planes["top"], planes["bottom"] = request["top"], request["bottom"]
    frame["columns"] = (frame["width"] - 1) // (8 * luma["across"]) + 1
    frame["rows"] = (frame["height"] - 1) // (8 * luma["down"]) + 1

    kept_rows, mask_bytes = (frame["rows"], progressive.MASK_BYTES) if frame["is_progressive"] else (1, 0)
    free = planes["start"] + _ROWS * planes["pitch"]
    for number in range(frame["components"]):
        component = units.component_of(scratch, number)
        groups = (frame["columns"] * component["across"] - 1) // GROUP_BLOCKS + 1
        component["side"] = 8 // shrink << (doubles_chroma if number else 0)
        component["blocks"], component["row_bytes"] = free, groups * (GROUP_BYTES + mask_bytes)
        free += kept_rows * component["down"] * component["row_bytes"]
    frame["coded"] = free
    return progressive.decode_scans(scratch) if frame["is_progressive"] else baseline.decode_scan(scratch)
