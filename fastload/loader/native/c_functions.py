"""The addresses of C functions, for the workers to call."""

import ctypes
import inspect
from types import ModuleType
from typing import Any

from zlib_ng import zlib_ng

from fastload.beton.packing import zstd


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def from_zlib(name: str) -> int:
    """zlib-ng's functions are several times as fast as zlib's."""
    return _exported(zlib_ng, f"zng_{name}") or function_address(getattr(ctypes.CDLL("libz.so.1"), name))


def from_zstd(name: str) -> int:
    """Takes it from the library that Python's Zstandard module uses. Raises OSError if there is none to be had."""
    extension = inspect.getmodule(zstd.get_frame_size)
    return _exported(extension, name) or function_address(getattr(ctypes.CDLL("libzstd.so.1"), name))


def _exported(extension: ModuleType | None, name: str) -> int:
    """Gives 0 if this build of a module hides the function. One that is built into Python has no file of its own."""
    return function_address(getattr(ctypes.CDLL(getattr(extension, "__file__", None)), name, None))
