"""Reading a JPEG's segments, up to the coded data of each scan. The names of markers are those of ITU-T T.81."""

from typing import Any

import numpy as np

from fastload.jit import inlined, kernel, routine
from fastload.loader.native.jpeg.huffman import HUFFMAN, read_table, unstuff
from fastload.loader.native.memory import byte_at, pointer, record, to_int

# The first three are addresses of the tables below. A unit has `across` × `down` of the component's blocks, and each
# becomes `side` × `side` pixels. Rows of groups of blocks start at `blocks`, and lie `row_bytes` apart.
COMPONENT = np.dtype(
    [(name, "i8") for name in ("dc", "ac", "quantiser", "predicted", "across", "down", "side", "blocks", "row_bytes")]
)
FRAME = np.dtype(
    # The picture has `columns` × `rows` units. Its header lies at `described_at`, and the file's unread part at `at`.
    [(name, "i8") for name in ("width", "height", "components", "is_progressive", "columns", "rows")]
    + [(name, "i8") for name in ("described_at", "at", "end")]
    # Bits 0 to 7 of `defined` stand for the Huffman tables, and bits 8 to 11 for the quantisers.
    + [("defined", "i8")]
    # `scanned` has a bit for each component of the scan. That has the coefficients from `first` to `last`, down to
    # `bit`. If `earlier_bit` is not 0, earlier scans had them down to that.
    + [(name, "i8") for name in ("scanned", "first", "last", "earlier_bit", "bit")]
    # A scan restarts after each `interval` of units. One interval's data is copied to `coded`.
    + [(name, "i8") for name in ("interval", "restarts", "coded", "coded_end")]
)

# These are offsets in the decoder's scratch memory, which starts with a FRAME.
COMPONENTS_AT = FRAME.itemsize
_QUANTISERS_AT = COMPONENTS_AT + 3 * COMPONENT.itemsize
_TABLES_AT = _QUANTISERS_AT + 4 * 128
_TABLE_BYTES = HUFFMAN.itemsize
END = _TABLES_AT + 8 * _TABLE_BYTES

_SOF0, _SOF2, _DHT, _RST0, _SOI, _EOI, _SOS, _DQT, _DRI = 0xC0, 0xC2, 0xC4, 0xD0, 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
_APP0, _ADOBE, _COMMENT = 0xE0, 0xEE, 0xFE


@inlined
def read_header(scratch: int, start: int, end: int) -> int:
    """Fills the FRAME and its tables, up to the first scan. Returns 0 unless this is 8-bit grey or usual YCbCr."""
    frame = record(scratch, 0, FRAME)
    frame["interval"] = frame["described_at"] = frame["defined"] = frame["scanned"] = 0
    frame["at"], frame["end"] = start + 2, end
    return end - start >= 4 and _short(start) == 0xFF00 | _SOI and find_scan(scratch)


@inlined
def is_at_end(frame: Any) -> bool:
    return _short(frame["at"]) == 0xFF00 | _EOI


@kernel
def start_interval(scratch: int, remaining: int) -> int:
    """Copies the next interval of a scan that has `remaining` units left. Returns its units, or 0 if it is damaged."""
    frame = record(scratch, 0, FRAME)
    frame["coded_end"], frame["at"] = unstuff(frame["coded"], frame["at"], frame["end"])
    for number in range(3):
        record(scratch + COMPONENTS_AT, number, COMPONENT)["predicted"] = 0
    if frame["at"] + 2 > frame["end"]:
        return 0
    if not 0 < frame["interval"] < remaining:
        return remaining
    is_in_turn = byte_at(frame["at"] + 1) == _RST0 + (frame["restarts"] & 7)
    frame["at"], frame["restarts"] = frame["at"] + 2, frame["restarts"] + 1
    return frame["interval"] * is_in_turn


@inlined
def is_out_of_step(frame: Any, position: int, units_left: int) -> bool:
    """Says whether the codes have overrun their interval, or have left more than the padding of its last byte."""
    unread_bits = 8 * frame["coded_end"] - position
    return (unread_bits < 0) | (units_left == 0) & (unread_bits >= 8)


@routine
def find_scan(scratch: int) -> int:
    """Reads segments up to the next scan's coded data. Returns 0 if there is none, or if anything is unusual."""
    frame = record(scratch, 0, FRAME)
    at, end = frame["at"], frame["end"]
    while at + 4 <= end and byte_at(at) == 255:
        marker, body, at = byte_at(at + 1), at + 4, at + 2 + _short(at + 2)
        if at > end or at < body:
            return 0
        if marker == _SOS:
            frame["at"], frame["restarts"] = at, 0
            return frame["described_at"] and at - body >= 6 and _read_scan(scratch, body, at)
        if marker == _DHT or marker == _DQT:  # noqa: SIM109 (numba compiles `in` slowly)
            while body < at:
                number = byte_at(body)
                if marker == _DHT and not number & ~0x13:
                    table = number >> 2 | number & 3
                    body = read_table(scratch + _TABLES_AT + table * _TABLE_BYTES, body + 1, at, number >> 4)
                    frame["defined"] |= 1 << table
                elif marker == _DQT and number < 4 and body + 65 <= at and not frame["scanned"]:
                    for k in range(64):
                        pointer(scratch + _QUANTISERS_AT + 128 * number, np.int16)[k] = byte_at(body + 1 + k)
                    body += 65
                    frame["defined"] |= 256 << number
                else:
                    return 0
            if body != at:
                return 0
        elif _SOF0 <= marker <= _SOF2:
            if frame["described_at"] or at - body < 9 or byte_at(body) != 8 or at - body != 6 + 3 * byte_at(body + 5):
                return 0
            frame["described_at"], frame["is_progressive"] = body, marker == _SOF2
        elif marker == _DRI and at - body == 2:
            frame["interval"] = _short(body)
        elif not _APP0 <= marker <= _COMMENT or (marker == _ADOBE and at - body >= 12 and byte_at(body + 11) != 1):
            return 0  # Adobe's segment says 1 for YCbCr.
    return 0


@inlined
def _short(address: int) -> int:
    return byte_at(address) << 8 | byte_at(address + 1)


@kernel
def _read_scan(scratch: int, start: int, end: int) -> int:
    """Joins the scan's header with the frame's."""
    frame = record(scratch, 0, FRAME)
    described_at, listed = frame["described_at"], start + 1
    count, luma = byte_at(described_at + 5), byte_at(described_at + 7)
    if count | 2 != 3 or end - start != 4 + 2 * byte_at(start):
        return 0
    frame["height"], frame["width"], frame["components"] = _short(described_at + 1), _short(described_at + 3), count
    frame["scanned"], frame["first"], frame["last"] = 0, byte_at(end - 3), byte_at(end - 2)
    frame["earlier_bit"], frame["bit"] = byte_at(end - 1) >> 4, byte_at(end - 1) & 15
    uses_dc, uses_ac = to_int(frame["first"] | frame["earlier_bit"] == 0), to_int(frame["last"] > 0)
    is_usual, needed = (luma == 0x11) | (luma == 0x21) | (luma == 0x22), 0
    for number in range(count):
        described, component = described_at + 6 + 3 * number, record(scratch + COMPONENTS_AT, number, COMPONENT)
        name, sampling, quantiser = byte_at(described), byte_at(described + 1), byte_at(described + 2)
        # Components that are named R, G and B are not YCbCr.
        is_usual &= (
            (name < 4) & (quantiser < 4) & ((number == 0) | (sampling == 0x11) & (name > byte_at(described - 3)))
        )
        # A lone component is coded block by block, whatever its sampling.
        component["across"], component["down"] = (sampling >> 4, sampling & 15) if count == 3 else (1, 1)
        component["quantiser"] = scratch + _QUANTISERS_AT + 128 * quantiser
        needed |= 256 << (quantiser & 3)
        if listed < end - 3 and byte_at(listed) == name:
            tables, listed = byte_at(listed + 1), listed + 2
            dc, ac = tables >> 4 & 3, 4 + (tables & 3)
            is_usual &= tables & ~0x33 == 0
            needed |= uses_dc << dc | uses_ac << ac
            component["dc"] = scratch + _TABLES_AT + dc * _TABLE_BYTES
            component["ac"] = scratch + _TABLES_AT + ac * _TABLE_BYTES
            frame["scanned"] |= 1 << number
    return is_usual & (listed == end - 3) & (frame["defined"] & needed == needed)
