"""The scans of a progressive JPEG, as in annex G of ITU-T T.81.

Each scan brings some coefficients of every block, or one more bit of them. So all blocks down to the region's end are
kept, and beside each a mask, which has bit k set if coefficient k is not 0.
"""

from typing import Any

import numpy as np

from fastload.jit import inlined, routine
from fastload.loader.native.jpeg import header, huffman, units
from fastload.loader.native.jpeg.cosines import GROUP_BLOCKS, GROUP_BYTES
from fastload.loader.native.jpeg.header import FRAME
from fastload.loader.native.jpeg.huffman import END_OF_BLOCK, bits_at, coefficient
from fastload.loader.native.memory import byte_at, clear_bytes, count_ones, pointer, record, shift_down, trailing_zeros

# These continue the offsets in the scratch memory. The first has a byte for each coefficient of each component: the
# lowest bit that is known, plus one. The second has the places of one block's zeros.
_KNOWN_AT = units.END
_ZEROS_AT = _KNOWN_AT + 3 * 64
END = _ZEROS_AT + 192
MASK_BYTES = 8 * GROUP_BLOCKS  # The masks of a group take this much. A row's masks follow its groups.
_MOST_SCANS = 100
_HIGHEST_BIT = 4  # With more, a value of 11 bits could overflow.
# The bytes of an entry are the places of the ones in its index, from the lowest on.
_PLACES_OF_ONES = np.array(
    [int.from_bytes([place for place in range(8) if ones >> place & 1], "little") for ones in range(256)], np.int64
)


@routine
def decode_scans(scratch: int) -> int:
    """Returns 0 if anything is unusual. So is a file that leaves bits out, since libjpeg then smooths its blocks."""
    frame, (first_row, end_row) = record(scratch, 0, FRAME), units.needed_rows(scratch)
    clear_bytes(scratch + _KNOWN_AT, 3 * 64)
    for number in range(frame["components"]):
        component = units.component_of(scratch, number)
        clear_bytes(component["blocks"], end_row * component["down"] * component["row_bytes"])
    for _ in range(_MOST_SCANS):
        if not (_follows_earlier_scans(scratch) and _read_scan(scratch, end_row)):
            return 0
        if header.is_at_end(frame):
            break
        if not header.find_scan(scratch):
            return 0
    is_whole = header.is_at_end(frame)
    for place in range(64 * frame["components"]):
        is_whole &= byte_at(scratch + _KNOWN_AT + place) == 1
    for row in range(first_row, end_row * is_whole):
        units.finish_row(scratch, row, row)
    return is_whole


@inlined
def _follows_earlier_scans(scratch: int) -> bool:
    """Says whether the scan is allowed after those, and notes what it brings."""
    frame = record(scratch, 0, FRAME)
    first, last, earlier_bit, bit = frame["first"], frame["last"], frame["earlier_bit"], frame["bit"]
    is_allowed = (last == 0) if first == 0 else (first <= last) & (last < 64) & (count_ones(frame["scanned"]) == 1)
    is_allowed &= (bit <= _HIGHEST_BIT) & ((earlier_bit == 0) | (earlier_bit == bit + 1))
    for number in range(3 * is_allowed):
        if frame["scanned"] >> number & 1:
            known = pointer(scratch + _KNOWN_AT + 64 * number, np.uint8)
            for k in range(first, last + 1):
                is_allowed &= known[k] == earlier_bit + (earlier_bit > 0)
                known[k] = bit + 1
            is_allowed &= known[0] != 0
    return is_allowed


@routine
def _read_scan(scratch: int, end_row: int) -> int:
    """Reads down to that row of units, and passes over the rest. Returns 0 if anything is unusual."""
    frame = record(scratch, 0, FRAME)
    columns, rows, is_interleaved = frame["columns"], frame["rows"], count_ones(frame["scanned"]) > 1
    if frame["scanned"] == 1:  # Luma alone is coded block by block, without those that only fill up a unit.
        columns, rows = frame["width"] + 7 >> 3, frame["height"] + 7 >> 3
        end_row *= units.component_of(scratch, 0)["down"]
    remaining, position, units_left, ended_blocks = columns * rows, 0, 0, 0
    alone = units.component_of(scratch, trailing_zeros(frame["scanned"]))
    masks_at = alone["row_bytes"] // (GROUP_BYTES + MASK_BYTES) * GROUP_BYTES
    for row in range(end_row if end_row < rows else rows):
        masks = pointer(units.block_at(alone, 0, row) + masks_at, np.int64)
        for column in range(columns):
            if units_left == 0:
                units_left, position = header.start_interval(scratch, remaining), 8 * frame["coded"]
                remaining -= units_left
                if units_left == 0:
                    return 0
            if frame["first"] == 0:
                position = _read_dc(scratch, column, row, is_interleaved, position)
            elif frame["earlier_bit"]:
                block = units.block_at(alone, column, row)
                position, masks[column], ended_blocks = _refine_ac(
                    scratch, alone["ac"], block, position, masks[column], ended_blocks
                )
            elif ended_blocks:
                ended_blocks -= 1
            else:
                block = units.block_at(alone, column, row)
                position, masks[column], ended_blocks = _read_ac(frame, alone["ac"], block, position, masks[column])
            units_left -= 1
            if (position == 0) | (ended_blocks > units_left) | header.is_out_of_step(frame, position, units_left):
                return 0
    while remaining:
        units_left = header.start_interval(scratch, remaining)
        remaining -= units_left
        if units_left == 0:
            return 0
    return 1


@inlined
def _read_dc(scratch: int, column: int, row: int, is_interleaved: bool, position: int) -> int:
    """Reads a unit's first coefficients, or one more bit of them. Returns the position after them, or 0."""
    frame = record(scratch, 0, FRAME)
    for number in range(3):
        component = units.component_of(scratch, number)
        across, down = (component["across"], component["down"]) if is_interleaved else (1, 1)
        for part in range(across * down * (frame["scanned"] >> number & 1)):
            block = units.block_at(component, column * across + (part & 1), row * down + (part >> 1))
            bits = bits_at(position)
            if frame["earlier_bit"]:
                coefficient(block, 0)[0] |= shift_down(bits, 63) << frame["bit"]
                position += 1
                continue
            entry = huffman.single(component["dc"], bits)
            if entry >> 8 & 255 != 1:
                return 0
            component["predicted"] += huffman.value_of(entry, bits)
            coefficient(block, 0)[0] = component["predicted"] << frame["bit"]
            position += entry & 255
    return position


@inlined
def _read_ac(frame: Any, table: int, block: int, position: int, mask: int) -> tuple[int, int, int]:
    """Reads the first bits of a block's coefficients.

    Returns the position after them or 0, the block's mask, and the number of further blocks that have nothing new.
    """
    k, last, bit = frame["first"] - 1, frame["last"], frame["bit"]
    bits = bits_at(position)
    entry = huffman.single(table, bits)
    while True:
        position, move = position + (entry & 255), entry >> 8 & 255
        k += move
        if k > last:
            if move < END_OF_BLOCK:
                return 0, 0, 0
            return position + move - END_OF_BLOCK, mask, _ended_blocks(move, position) - 1
        value = huffman.value_of(entry, bits)
        entry, bits = huffman.single(table, bits << (entry & 63)), bits_at(position)
        coefficient(block, k)[0] = value << bit
        mask |= (value != 0) << k
        if k == last:
            return position, mask, 0


@inlined
def _refine_ac(
    scratch: int, table: int, block: int, position: int, mask: int, ended_blocks: int
) -> tuple[int, int, int]:
    """Reads one more bit of a block's coefficients, and returns what `_read_ac` does.

    A symbol passes some zeros and makes the next one ±1. It is followed by a bit for each known coefficient that it has
    passed. Those corrections are collected, and applied at the end, so that no branch depends on a single coefficient.
    """
    frame = record(scratch, 0, FRAME)
    k, last, unit = frame["first"], frame["last"], 1 << frame["bit"]
    band = shift_down(-1, 63 - last) & -1 << k
    # Bit 0 of `known` stands for coefficient 1. So it is never negative, and subtracting from it cannot overflow.
    known, corrections, passed = shift_down(mask & band, 1), 0, 0
    if ended_blocks == 0:
        zero = scratch + _ZEROS_AT - 1  # This points to the place of the last zero that was passed.
        zeros_end = _list_places(zero + 1, band & ~mask)
        while k <= last:
            bits = bits_at(position)
            entry = huffman.single(table, bits)
            position, move = position + (entry & 255), entry >> 8 & 255
            if move >= END_OF_BLOCK:
                ended_blocks, position = _ended_blocks(move, position), position + move - END_OF_BLOCK
                break
            zero += move
            if (zero >= zeros_end) | (entry >> 16 > 1):
                return 0, 0, 0
            place = byte_at(zero)
            count, value = place + 1 - k - move, huffman.value_of(entry, bits)
            corrections = corrections << count | _take_bits(position, count)
            position, passed, k = position + count, passed + count, place + 1
            coefficient(block, place)[0] = value * unit
            mask |= (value & 1) << place
    total = count_ones(known)
    corrections = (corrections << total - passed | _take_bits(position, total - passed)) << 1 << 63 - total
    while known:
        target = coefficient(block, 1 + trailing_zeros(known))
        target[0] += (unit if target[0] > 0 else -unit) & corrections >> 63
        known, corrections = known & known - 1, corrections << 1
    return position + total - passed, mask, ended_blocks - (ended_blocks > 0)


@inlined
def _list_places(address: int, ones: int) -> int:
    """Writes a byte with the place of each 1, and up to eight of junk. Returns where the list ends."""
    for start in range(0, 64, 8):
        byte = ones >> start & 255
        pointer(address, np.int64)[0] = (
            pointer(_PLACES_OF_ONES.ctypes.data, np.int64)[byte] + start * 0x0101010101010101
        )
        address += count_ones(byte)
    return address


@inlined
def _ended_blocks(move: int, position: int) -> int:
    """Gives the number of blocks that a symbol ends, from the bits that follow it."""
    return 1 << move - END_OF_BLOCK | _take_bits(position, move - END_OF_BLOCK)


@inlined
def _take_bits(position: int, count: int) -> int:
    """Gives up to 63 bits as a number."""
    bits = bits_at(position) | byte_at((position >> 3) + 8) << (position & 7) >> 8
    return shift_down(shift_down(bits, 1), 63 - count)
