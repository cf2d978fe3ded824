"""The CRC-32 function that the workers call."""

import ctypes
from typing import Any

from zlib_ng import zlib_ng


def crc32_function() -> Any:
    """In C, crc32(value, bytes, count). zlib-ng's is ten times as fast as zlib's, but a build need not export it."""
    return getattr(ctypes.CDLL(zlib_ng.__file__), "zng_crc32", None) or ctypes.CDLL("libz.so.1").crc32
