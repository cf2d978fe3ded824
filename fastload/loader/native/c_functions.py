"""The addresses of C functions, for the workers to call."""

import ctypes
import importlib
from typing import Any

from zlib_ng import zlib_ng


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def from_zlib(name: str) -> int:
    """zlib-ng's functions are several times as fast as zlib's, but a build need not export them."""
    function = getattr(ctypes.CDLL(zlib_ng.__file__), f"zng_{name}", None)
    return function_address(function or getattr(ctypes.CDLL("libz.so.1"), name))


def zstd_decompress() -> int:
    """From the copy of the library that comes with imagecodecs."""
    return function_address(ctypes.CDLL(importlib.import_module("imagecodecs._zstd").__file__).ZSTD_decompress)
