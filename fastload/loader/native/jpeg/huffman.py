"""From coded bits to a block's coefficients.

A symbol is a code that says how many zeros come next and how many bits the following value has, and then those bits.
Symbols average five or six bits, so one lookup usually decodes two of them.
"""

from typing import Any

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.native import simd
from fastload.loader.native.memory import byte_at, load_big_endian, pointer, record, shift_down, to_int

_LOOKUP_BITS, _MOST_VALUE_BITS = 10, 11
_LOOKUPS = 1 << _LOOKUP_BITS
# A symbol moves on in the block by its zeros and its value. These two moves end the block: the first as it should, and
# the second at a place that marks it as damaged. The first is raised by the symbol's zeros, which in a progressive scan
# say how many bits the number of ended blocks has.
END_OF_BLOCK, _INVALID = 128, 65
# `singles` and `pairs` are indexed by the next _LOOKUP_BITS bits.
#   An entry of `singles` has the symbol's length in bits (byte 0), its move (byte 1), and a mask of as many ones as its
#   value has bits (bytes 2 and 3). It is 0 where the code is longer than the lookup.
#   An entry of `pairs` has the length of both symbols, the second's move and mask, and above those the first's move
#   (byte 4) and its value (bytes 6 and 7). Where only one symbol fits, its first zero stands in for the first.
# A code of n bits, padded to 16, lies below `limits[n]`, and its entry is `entries[code + offsets[n]]`.
HUFFMAN = np.dtype(
    [("pairs", "i8", _LOOKUPS), ("singles", "i4", _LOOKUPS), ("entries", "i4", 256)]
    + [(name, "i4", 24) for name in ("limits", "offsets")]
)


def _values() -> Any:
    """The value of some bits, at the index of those bits plus their mask. It is negative if the first bit is 0."""
    masks = [(1 << count) - 1 for count in range(_MOST_VALUE_BITS + 1)]
    return np.array([bits - mask if 2 * bits < mask else bits for mask in masks for bits in range(mask + 1)], np.int16)


_VALUES = _values()


@kernel
def read_table(address: int, start: int, end: int, is_ac: int) -> int:
    """Fills a HUFFMAN but for its pairs. Returns where its description ends, which is beyond `end` if it is invalid."""
    table, symbols = record(address, 0, HUFFMAN), start + 16
    singles = pointer(address + 8 * _LOOKUPS, np.int32)
    code = count = filled = 0
    if symbols > end:
        return end + 1
    for length in range(1, 17):
        codes = byte_at(start + length - 1)
        if (code + codes >= 1 << length) | (count + codes > 256) | (symbols + count + codes > end):
            return end + 1
        table["offsets"][length] = count - code
        for number in range(count, count + codes):
            zeros, bits = byte_at(symbols + number) >> 4, byte_at(symbols + number) & 15
            if (bits > _MOST_VALUE_BITS) | (zeros > 15 * is_ac):
                return end + 1
            move = END_OF_BLOCK + zeros if is_ac & (bits == 0) & (zeros < 15) else zeros + 1
            table["entries"][number] = entry = length + bits | move << 8 | (1 << bits) - 1 << 16
            for _ in range(_LOOKUPS >> length):
                singles[filled] = entry
                filled += 1
        code, count = code + codes, count + codes
        table["limits"][length] = code << 16 - length
        code *= 2
    for index in range(filled, _LOOKUPS):
        singles[index] = 0
    return symbols + count


@routine
def add_pairs(address: int) -> int:
    for index in range(_LOOKUPS):
        pointer(address, np.int64)[index] = _pair(pointer(address + 8 * _LOOKUPS, np.int32), index)
    return 0


@inlined
def _alone(single: int) -> int:
    """Makes an entry of `pairs` from one of `singles`."""
    return single - 256 | 1 << 32


@inlined
def _pair(singles: Any, index: int) -> int:
    first = to_int(singles[index])
    length, move, mask = first & 255, first >> 8 & 255, first >> 16
    if first == 0:
        return 255 << 32  # No block has room for this move, so `read_block` takes its slow way.
    second = to_int(singles[index << length & _LOOKUPS - 1])
    # The second symbol may reach beyond the lookup, but only with its value.
    overhangs = 1 << length + (second & 255) > (second >> 16) + 1 << _LOOKUP_BITS
    if (move >= END_OF_BLOCK) | (second == 0) | overhangs:
        return _alone(first)
    value = to_int(_VALUES[np.uint64((index >> _LOOKUP_BITS - length & mask) + mask)])
    return second + length | move << 32 | value << 48


@kernel
def unstuff(target: int, source: int, end: int) -> tuple[int, int]:
    """Copies coded data up to the next marker, without the 0 that follows each 255.

    Returns where the copy ends and where the marker starts, which is at `end` or beyond if there is none.
    """
    while source < end:
        chunk = simd.load_eight(source)
        simd.store(target, chunk)
        plain = simd.bytes_before_255(chunk)
        source, target = source + plain, target + plain
        if plain < 32:
            if byte_at(source + 1):
                break
            source, target = source + 2, target + 1
    return target, source


@inlined
def read_block(block: int, dc: int, ac: int, position: int, bits: int) -> tuple[int, int]:
    """Decodes coefficients into a block of zeros. Returns the next block's position, or 0 on damage, and its bits.

    A position is an address in bits. The loop is as fast as its chain of lookup and shift, so the next lookup comes
    first. It uses `ahead`, the bits that are left over, and does not wait for fresh ones to be loaded.
    """
    entry, k = _alone(single(dc, bits)), 0
    while True:
        ahead, position = bits << (entry & 63), position + (entry & 255)
        following, fresh = pointer(ac, np.int64)[shift_down(ahead, 64 - _LOOKUP_BITS)], bits_at(position)
        value = value_of(entry, bits)
        coefficient(block, k)[0] = entry >> 48
        k += entry >> 8 & 255
        if k >= 63:
            coefficient(block, 63 + (k > 63))[0] = value
            return 0 if k >> 6 == 1 else position, fresh
        coefficient(block, k)[0] = value
        entry, bits = following, fresh
        if k + (entry >> 32 & 255) < 63:
            k += entry >> 32 & 255
        else:  # The code is long, or the first symbol fills the block, so that the second belongs to the next.
            entry, k = _alone(single(ac, bits)), k + 1


@inlined
def coefficient(block: int, k: int) -> Any:
    """Points to coefficient k of a block, which lies in a group as `cosines.py` wants it."""
    return pointer(block + k * simd.BYTES, np.int16)


@inlined
def value_of(entry: int, bits: int) -> int:
    """Gives the value of an entry's last symbol. `bits` start where the entry does."""
    mask = entry >> 16 & 0xFFFF
    return to_int(_VALUES[np.uint64((shift_down(bits, -entry & 63) & mask) + mask)])


@inlined
def bits_at(position: int) -> int:
    """At least 57 bits are valid."""
    return load_big_endian(position >> 3) << (position & 7)


@inlined
def single(address: int, bits: int) -> int:
    """Gives the next symbol as an entry of `singles`, however long its code is."""
    table, padded = record(address, 0, HUFFMAN), shift_down(bits, 48)
    entry, length = to_int(table["singles"][padded >> 16 - _LOOKUP_BITS]), _LOOKUP_BITS + 1
    if entry:
        return entry
    while length <= 16 and padded >= table["limits"][length]:
        length += 1
    if length > 16:
        return 1 | _INVALID << 8
    return to_int(table["entries"][(padded >> 16 - length) + table["offsets"][length] & 255])
