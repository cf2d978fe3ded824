"""Decoding any JPEG from compiled code, through the TurboJPEG 3 C API. Without that, simplejpeg is called back."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fastload.jit import kernel, routine
from fastload.loader.native.c_functions import function_address
from fastload.loader.native.jpeg.decoding import REQUEST
from fastload.loader.native.memory import call, record

_FUNCTIONS = (
    *("tj3Init", "tj3Set", "tj3Get", "tj3Destroy"),
    *("tj3DecompressHeader", "tj3SetScalingFactor", "tj3SetCroppingRegion", "tj3Decompress8"),
)
DECODER = np.dtype([(name, "i8") for name in ("fallback", *_FUNCTIONS)])
# These constants come from turbojpeg.h.
_DECOMPRESS, _RGB = 1, 0
_STOP_ON_WARNING, _SUBSAMPLING, _WIDTH, _HEIGHT, _SCAN_LIMIT = 0, 4, 5, 6, 13
_444, _422, _420, _GREY = range(4)


def is_turned_off() -> bool:
    return os.environ.get("FASTLOAD_JPEG") == "simplejpeg"


@functools.cache
def turbojpeg() -> ctypes.CDLL | None:
    if is_turned_off():
        return None
    wheel = importlib.util.find_spec("turbojpeg")
    bundled = Path(wheel.origin).parent.glob("turbojpeg.libs/libturbojpeg*") if wheel and wheel.origin else ()
    for name in (*map(str, bundled), "libturbojpeg.so.0", "libturbojpeg.0.dylib"):
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        if hasattr(library, "tj3Init"):  # Versions before 3 lack it.
            return library
    return None


def _bytes_at(address: int, count: int) -> Any:
    return (ctypes.c_uint8 * count).from_address(address)


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)  # type: ignore[untyped-decorator]
def _decode_with_simplejpeg(stored: int, length: int, width: int, height: int, shrink: int, pixels: int) -> int:
    try:
        jpeg = _bytes_at(stored, length)
        if simplejpeg.decode_jpeg_header(jpeg)[:2] != (height, width):
            return 0
        height, width = (height + shrink - 1) // shrink, (width + shrink - 1) // shrink
        wanted = {"min_height": height, "min_width": width} if shrink > 1 else {}
        decoded = simplejpeg.decode_jpeg(jpeg, buffer=_bytes_at(pixels, 3 * width * height), **wanted)
        return int(decoded.shape == (height, width, 3))
    except Exception:  # No exception may propagate into compiled code.
        return 0


def decoder_record() -> NDArray[np.void]:
    """Makes a DECODER, which has the addresses of the library's functions and no state."""
    decoder, library = np.zeros((), DECODER), turbojpeg()
    if library is None:
        decoder["fallback"] = function_address(_decode_with_simplejpeg)
    else:
        for name in _FUNCTIONS:
            decoder[name] = function_address(getattr(library, name))
    return decoder


@routine
def decode(address: int, decoder_address: int) -> int:
    """Carries out a REQUEST with a DECODER. Returns 0 if the JPEG is damaged, or has another size."""
    request, decoder = record(address, 0, REQUEST), record(decoder_address, 0, DECODER)
    if decoder["fallback"]:
        sides = request["width"], request["height"], request["shrink"]
        return call(decoder["fallback"], (request["stored"], request["length"], *sides, request["pixels"]))
    # Each image gets a new handle. A used one has the tables of earlier images, and would apply them to a file that
    # leaves out the standard tables, as a webcam's frames do.
    handle = call(decoder["tj3Init"], (_DECOMPRESS,))
    if not handle:
        return 0
    call(decoder["tj3Set"], (handle, _STOP_ON_WARNING, 1))
    call(decoder["tj3Set"], (handle, _SCAN_LIMIT, 500))
    is_decoded = _decode_with_handle(request, decoder, handle)
    call(decoder["tj3Destroy"], (handle,))
    return is_decoded


@kernel
def _decode_with_handle(request: Any, decoder: Any, handle: int) -> bool:
    stored, length, pixels = request["stored"], request["length"], request["pixels"]
    width, height, shrink = request["width"], request["height"], request["shrink"]
    if (
        np.int32(call(decoder["tj3DecompressHeader"], (handle, stored, length)))
        or np.int32(call(decoder["tj3Get"], (handle, _WIDTH))) != width
        or np.int32(call(decoder["tj3Get"], (handle, _HEIGHT))) != height
    ):
        return False
    width = (width + shrink - 1) // shrink
    left, top, right, bottom = request["left"], request["top"], request["right"], request["bottom"]
    subsampling = np.int32(call(decoder["tj3Get"], (handle, _SUBSAMPLING)))
    if _444 <= subsampling <= _GREY and shrink == 1:
        # A region starts on a block boundary. The margin gives its edge pixels their true chroma neighbours.
        margin, block = (4, 16) if _422 <= subsampling <= _420 else (0, 8)
        left = (left - margin) // block * block if left > margin else 0
        right = right + margin if right + margin < width else width
        # Each of these packs a C struct of two ints.
        corner, extent = left | top << 32, (right - left) | (bottom - top) << 32
    else:
        left = top = corner = extent = 0
    return not (
        np.int32(call(decoder["tj3SetScalingFactor"], (handle, 1 | shrink << 32)))
        or np.int32(call(decoder["tj3SetCroppingRegion"], (handle, corner, extent)))
        or np.int32(
            call(
                decoder["tj3Decompress8"], (handle, stored, length, pixels + 3 * (top * width + left), 3 * width, _RGB)
            )
        )
    )
