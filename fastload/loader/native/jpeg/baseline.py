"""The one scan of a baseline JPEG.

All units down to the region's end are read, since codes have no fixed length. Only one row of them is kept.
"""

from fastload.jit import routine
from fastload.loader.native.jpeg import header, huffman, units
from fastload.loader.native.jpeg.header import FRAME
from fastload.loader.native.memory import clear_bytes, record


@routine
def decode_scan(scratch: int) -> int:
    """Returns 0 if anything is unusual."""
    frame, paired = record(scratch, 0, FRAME), 0
    if (frame["scanned"] + 1 != 1 << frame["components"]) | (frame["last"] != 63):
        return 0
    if frame["first"] | frame["earlier_bit"] | frame["bit"]:
        return 0
    for number in range(frame["components"]):
        if units.component_of(scratch, number)["ac"] != paired:
            paired = units.component_of(scratch, number)["ac"]
            huffman.add_pairs(paired)
    (first_row, end_row), blocks = units.needed_rows(scratch), units.component_of(scratch, 0)["blocks"]
    remaining, position, bits, units_left = frame["rows"] * frame["columns"], 0, 0, 0
    for row in range(end_row):
        if row == first_row:
            clear_bytes(blocks, frame["coded"] - blocks)
        for column in range(frame["columns"]):
            if units_left == 0:
                units_left, position = header.start_interval(scratch, remaining), 8 * frame["coded"]
                remaining, bits = remaining - units_left, huffman.bits_at(position)
                if units_left == 0 or (remaining == 0 and not header.is_at_end(frame)):
                    return 0
            for number in range(frame["components"]):
                component = units.component_of(scratch, number)
                across = component["across"]
                for part in range(across * component["down"]):
                    block = units.block_at(component, column * across + (part & 1), part >> 1)
                    position, bits = huffman.read_block(block, component["dc"], component["ac"], position, bits)
                    if position == 0:
                        return 0
                    component["predicted"] += huffman.coefficient(block, 0)[0]
                    huffman.coefficient(block, 0)[0] = component["predicted"]
            units_left -= 1
            if header.is_out_of_step(frame, position, units_left):
                return 0
        if row >= first_row:
            units.finish_row(scratch, row, 0)
    return 1
