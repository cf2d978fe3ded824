"""Whether a JPEG brings all that decoding it takes. The names of markers are those of ITU-T T.81.

The standard lets a file rely on tables that the decoder has kept from earlier files, and a file that is cut short
leaves pixels unwritten. Outside decoders keep their state and their memory between images, so they get neither kind.
"""

import numpy as np

from fastload.jit import kernel, routine
from fastload.loader.native.memory import byte_at, pointer

_SOF0, _SOF2, _DHT, _RST0, _RST7, _EOI, _SOS, _DQT = 0xC0, 0xC2, 0xC4, 0xD0, 0xD7, 0xD9, 0xDA, 0xDB
# A set of tables has a bit for each. These are the bits of the first DC table, AC table and quantiser.
_DC, _AC, _QUANTISER = 1, 16, 256


@routine
def mark_complete(stored: int, ends: int, count: int, flags: int) -> int:
    """Sets a byte of `flags` for each of the files that lie end to end from `stored` on. `ends` are their offsets."""
    start = stored
    for row in range(count):
        end = stored + pointer(ends, np.int64)[row]
        pointer(flags, np.uint8)[row] = _is_complete(start, end)
        start = end
    return 0


@kernel
def _is_complete(start: int, end: int) -> int:
    """Returns 1 if the file is Huffman-coded, defines each table before a scan uses it, and has its end marker."""
    at, defined, quantisers, components, is_progressive = start + 2, 0, 0, 0, False
    while at + 2 <= end and byte_at(at) == 255:
        marker = byte_at(at + 1)
        if marker == _EOI:
            return 1
        if marker == 255:  # Any marker may have such bytes of filling before it.
            at += 1
            continue
        if at + 4 > end:
            return 0
        body, at = at + 4, at + 2 + (byte_at(at + 2) << 8 | byte_at(at + 3))
        if at > end or at < body:
            return 0
        if marker == _DHT:
            while body + 17 <= at:
                defined |= (_AC if byte_at(body) >> 4 else _DC) << (byte_at(body) & 3)
                symbols = 0
                for length in range(1, 17):
                    symbols += byte_at(body + length)
                body += 17 + symbols
        elif marker == _DQT:
            while body < at:
                defined |= _QUANTISER << (byte_at(body) & 3)
                body += 129 if byte_at(body) >> 4 else 65
        elif _SOF0 <= marker <= _SOF2:
            components, is_progressive = (at - body - 6) // 3, marker == _SOF2
            for number in range(components):
                quantisers |= _QUANTISER << (byte_at(body + 8 + 3 * number) & 3)
        elif marker == _SOS:
            if components <= 0 or at - body < 6 or (quantisers | _tables_of_scan(body, at, is_progressive)) & ~defined:
                return 0
            # The usual file has one scan and ends with its marker, so its coded data need not be searched.
            is_only_scan = not is_progressive and byte_at(body) == components
            if is_only_scan and byte_at(end - 2) == 255 and byte_at(end - 1) == _EOI:
                return 1
            at = _next_marker(at, end)
    return 0


@kernel
def _tables_of_scan(start: int, end: int, is_progressive: bool) -> int:
    """A progressive scan has either DC or AC coefficients, and one that refines DC coefficients uses no table."""
    first_coefficient, is_refining = byte_at(end - 3), byte_at(end - 1) >> 4 != 0
    tables = 0
    for at in range(start + 2, end - 3, 2):
        if first_coefficient == 0 and not is_refining:
            tables |= _DC << (byte_at(at) >> 4 & 3)
        if first_coefficient != 0 or not is_progressive:
            tables |= _AC << (byte_at(at) & 3)
    return tables


@kernel
def _next_marker(at: int, end: int) -> int:
    """Where the coded data that starts at `at` ends. Restart markers are a part of it."""
    while at + 2 <= end:
        if byte_at(at) == 255 and 0 < byte_at(at + 1) < 255 and not _RST0 <= byte_at(at + 1) <= _RST7:
            return at
        at += 1
    return end
