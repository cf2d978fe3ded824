"""Where a JPEG's blocks lie, and their way from coefficients to pixels, one row of units at a time.

A unit is the blocks of luma that share a block of each chroma, with those two.
"""

from typing import Any

from fastload.jit import inlined, routine
from fastload.loader.native.jpeg import cosines, header
from fastload.loader.native.jpeg.colours import PLANES, RING_ROWS, convert_rows
from fastload.loader.native.jpeg.cosines import GROUP_BLOCKS, GROUP_BYTES
from fastload.loader.native.jpeg.header import COMPONENT, COMPONENTS_AT, FRAME
from fastload.loader.native.memory import record

# These continue the header's offsets in the scratch memory.
PLANES_AT = (header.END + 63) // 64 * 64
_WORK_AT = PLANES_AT + 128
END = _WORK_AT + cosines.WORK_BYTES


@inlined
def component_of(scratch: int, number: int) -> Any:
    return record(scratch + COMPONENTS_AT, number, COMPONENT)


@inlined
def block_at(component: Any, column: int, row: int) -> int:
    """Gives the address of a block's first coefficient."""
    group = component["blocks"] + row * component["row_bytes"] + column // GROUP_BLOCKS * GROUP_BYTES
    return group + 2 * (column & GROUP_BLOCKS - 1)


@inlined
def needed_rows(scratch: int) -> tuple[int, int]:
    """Gives the first row of units that the region needs, and the end of them."""
    planes, luma = record(scratch + PLANES_AT, 0, PLANES), component_of(scratch, 0)
    unit_height, rows = luma["down"] * luma["side"], record(scratch, 0, FRAME)["rows"]
    # Widened chroma draws on one more row to each side.
    first = (planes["top"] - planes["tall"]) // unit_height
    last = (planes["bottom"] - 1 + planes["tall"]) // unit_height
    return _within(first, 0, rows - 1), _within(last, 0, rows - 1) + 1


@routine
def finish_row(scratch: int, row: int, stored_row: int) -> int:
    """Makes the region's pixels from a row of units, whose coefficients lie where those of `stored_row` belong."""
    frame, planes = record(scratch, 0, FRAME), record(scratch + PLANES_AT, 0, PLANES)
    luma, pitch = component_of(scratch, 0), planes["pitch"]
    unit_width, unit_height = luma["across"] * luma["side"], luma["down"] * luma["side"]
    # Widened chroma draws on one more sample to each side, which is two pixels.
    first_unit = _within(planes["left"] - 2 * planes["wide"], 0, planes["width"] - 1) // unit_width
    last_unit = _within(planes["right"] - 1 + 2 * planes["wide"], 0, planes["width"] - 1) // unit_width
    for number in range(frame["components"]):
        component = component_of(scratch, number)
        across, down, side = component["across"], component["down"], component["side"]
        for y in range(down):
            target = planes["start"] + (number * RING_ROWS + (row * down + y) * side % RING_ROWS) * pitch
            for x in range(first_unit * across & -GROUP_BLOCKS, (last_unit + 1) * across, GROUP_BLOCKS):
                group = block_at(component, x, stored_row * down + y)
                cosines.transform(target + x * side, pitch, side, group, component["quantiser"], scratch + _WORK_AT)
    # With half the rows of chroma, a unit's last row of pixels has to wait for the next unit.
    first = row * unit_height - planes["tall"]
    ready = first + unit_height if row + 1 < frame["rows"] else planes["height"]
    top, bottom = planes["top"], planes["bottom"]
    return convert_rows(scratch + PLANES_AT, _within(first, top, bottom), _within(ready, top, bottom))


@inlined
def _within(value: int, lowest: int, highest: int) -> int:
    return lowest if value < lowest else highest if value > highest else value
