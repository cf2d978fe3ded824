"""Reading a JPEG's segments, up to the start of its coded data. The names of markers are those of ITU-T T.81."""

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.native.jpeg.huffman import HUFFMAN, PLACES, read_table
from fastload.loader.native.memory import byte_at, pointer, record

# The first three are addresses of the tables below.
COMPONENT = np.dtype([(name, "i8") for name in ("dc", "ac", "quantiser", "predicted")])
# Luma has `across` × `down` blocks for each block of chroma. `scan` is the address of the coded data.
FRAME = np.dtype([(name, "i8") for name in ("width", "height", "components", "across", "down", "interval", "scan")])

# These are offsets in the decoder's scratch memory, which starts with a FRAME.
COMPONENTS_AT = 64
_QUANTISERS_AT = COMPONENTS_AT + 128
_TABLES_AT = _QUANTISERS_AT + 4 * 128
_TABLE_BYTES, COMPONENT_BYTES = HUFFMAN.itemsize, COMPONENT.itemsize
END = _TABLES_AT + 8 * _TABLE_BYTES

_SOF0, _SOF1, _DHT, _SOS, _DQT, _DRI, _APP0, _ADOBE, _COMMENT = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD, 0xE0, 0xEE, 0xFE


@routine
def read_header(scratch: int, start: int, end: int) -> int:
    """Fills the FRAME and its tables. Returns 0 unless this is one 8-bit Huffman scan of grey or of usual YCbCr."""
    frame = record(scratch, 0, FRAME)
    frame["interval"] = 0
    # Bits 0 to 7 of `defined` stand for the Huffman tables, and bits 8 to 11 for the quantisers.
    at, described_at, defined = start + 2, 0, 0
    if end - start < 4 or _short(start) != 0xFFD8:
        return 0
    while at + 4 <= end and byte_at(at) == 255:
        marker, body, at = byte_at(at + 1), at + 4, at + 2 + _short(at + 2)
        if at > end or at < body:
            return 0
        if marker == _SOS:
            frame["scan"] = at
            return described_at and _read_scan(scratch, described_at, body, at, defined)
        if marker == _DHT or marker == _DQT:  # noqa: SIM109 (numba compiles `in` slowly)
            while body < at:
                number = byte_at(body)
                if marker == _DHT and not number & ~0x13:
                    table = number >> 2 | number & 3
                    body = read_table(scratch + _TABLES_AT + table * _TABLE_BYTES, body + 1, at, number >> 4)
                    defined |= 1 << table
                elif marker == _DQT and number < 4 and body + 65 <= at:
                    for k in range(64):
                        pointer(scratch + _QUANTISERS_AT + 128 * number, np.int16)[PLACES[k]] = byte_at(body + 1 + k)
                    body += 65
                    defined |= 256 << number
                else:
                    return 0
            if body != at:
                return 0
        elif _SOF0 <= marker <= _SOF1:
            if described_at or at - body < 9 or byte_at(body) != 8 or at - body != 6 + 3 * byte_at(body + 5):
                return 0
            described_at = body
        elif marker == _DRI and at - body == 2:
            frame["interval"] = _short(body)
        elif not _APP0 <= marker <= _COMMENT or (marker == _ADOBE and at - body >= 12 and byte_at(body + 11) != 1):
            return 0  # Adobe's segment says 1 for YCbCr.
    return 0


@inlined
def _short(address: int) -> int:
    return byte_at(address) << 8 | byte_at(address + 1)


@kernel
def _read_scan(scratch: int, described_at: int, start: int, end: int, defined: int) -> int:
    """Joins the scan's header with the frame's, which lies at `described_at`."""
    frame = record(scratch, 0, FRAME)
    count = byte_at(described_at + 5)
    if (
        count | 2 != 3
        or end - start != 4 + 2 * count
        or byte_at(start) != count
        or _short(end - 3) != 63
        or byte_at(end - 1)
    ):
        return 0
    frame["height"], frame["width"], frame["components"] = _short(described_at + 1), _short(described_at + 3), count
    # A lone component is coded block by block, whatever its sampling.
    luma = byte_at(described_at + 7)
    frame["across"], frame["down"] = (luma >> 4, luma & 15) if count == 3 else (1, 1)
    is_usual = (luma == 0x11) | (luma == 0x21) | (luma == 0x22)
    for number in range(count):
        described, scanned = described_at + 6 + 3 * number, start + 1 + 2 * number
        name, quantiser, tables = byte_at(described), byte_at(described + 2), byte_at(scanned + 1)
        dc, ac = tables >> 4 & 3, 4 + (tables & 3)
        needed = 1 << dc | 1 << ac | 256 << (quantiser & 3)
        # Components that are named R, G and B are not YCbCr.
        is_usual &= (name == byte_at(scanned)) & (name < 4) & ((number == 0) | (byte_at(described + 1) == 0x11))
        is_usual &= (quantiser < 4) & (tables & ~0x33 == 0) & (defined & needed == needed)
        component = record(scratch + COMPONENTS_AT, number, COMPONENT)
        component["dc"] = scratch + _TABLES_AT + dc * _TABLE_BYTES
        component["ac"] = scratch + _TABLES_AT + ac * _TABLE_BYTES
        component["quantiser"] = scratch + _QUANTISERS_AT + 128 * quantiser
    return is_usual
