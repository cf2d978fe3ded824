"""The bytes of a native sample: a head, and its bands without loss. docs/formats.md describes them."""

import sys
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

Element = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]
ELEMENTS = get_args(Element)  # A head has the place of its type in this list.
HEAD = np.dtype(
    [
        ("height", "<u2"),
        ("width", "<u2"),
        ("bands", "u1"),
        ("element", "u1"),
        ("is_compressed", "<u2"),
        ("length", "<u4"),  # This is of the body, since FFCV pads the bytes that it hands out.
        ("no_data", "<f8"),  # It is NaN if there is no such value.
    ]
)
MOST_VALUES, MOST_BYTES = 250_000_000, 1 << 30
LARGEST_VALUE = 1e30  # Values beyond ± this count as missing, as NaN does. Some programs fill gaps with ±3.4e38.
# Unpacking takes time, so a sample is compressed only if that leaves at most this share of its bytes.
_WORTH_COMPRESSING = 0.9


class Unpacked(NamedTuple):
    values: NDArray[Any]  # (height, width, bands)
    no_data: float


def pack(values: NDArray[Any], no_data: float, may_compress: bool = True) -> bytes:
    """`values` is (height, width, bands)."""
    planes = np.ascontiguousarray(values.transpose(2, 0, 1), values.dtype.newbyteorder("<"))
    bands, height, width = planes.shape
    compressed = _compressed(planes) if may_compress else b""
    is_compressed = 0 < len(compressed) <= _WORTH_COMPRESSING * planes.nbytes
    body = compressed if is_compressed else planes.tobytes()
    head = height, width, bands, ELEMENTS.index(planes.dtype.name), is_compressed, len(body), no_data
    return np.array(head, HEAD).tobytes() + body


def _compressed(planes: NDArray[Any]) -> bytes:
    """Neighbours are alike, so the differences between rows are small numbers. Their upper bytes are mostly zero, and
    compress well once they are apart from the noisy lower ones.
    """
    words = planes.view(f"<i{planes.itemsize}")
    differences = words.copy()
    differences[:, 1:] -= words[:, :-1]
    folded = (differences << 1) ^ (differences >> 8 * planes.itemsize - 1)  # 0, −1, 1, −2 become 0, 1, 2, 3.
    by_byte = folded.view(np.uint8).reshape(len(planes), -1, planes.itemsize).transpose(0, 2, 1)
    return zstd.compress(by_byte.tobytes(), 1)


def unpack(stored: bytes) -> Unpacked:
    """Raises ValueError if it is damaged."""
    height, width, bands, number, is_compressed, _, no_data = np.frombuffer(stored, HEAD, 1)[0].tolist()
    if number >= len(ELEMENTS) or not 0 < height * width * bands <= MOST_VALUES:
        raise ValueError("its head is impossible")
    element, body = np.dtype(ELEMENTS[number]).newbyteorder("<"), stored[HEAD.itemsize :]
    if not is_compressed:
        planes = np.frombuffer(body, element).reshape(bands, height, width)
        return Unpacked(planes.transpose(1, 2, 0).copy(), no_data)
    size, decompressor = height * width * bands * element.itemsize, zstd.ZstdDecompressor()
    try:
        by_byte = np.frombuffer(decompressor.decompress(body, size + 1), np.uint8)
    except zstd.ZstdError as error:
        raise ValueError(f"it does not unpack ({error})") from None
    if len(by_byte) != size or not decompressor.eof:
        raise ValueError("it does not unpack to the size that its head says")
    folded = by_byte.reshape(bands, element.itemsize, height, width).transpose(2, 3, 0, 1).copy()
    words = folded.view(f"<u{element.itemsize}")[..., 0]
    return Unpacked(np.cumsum((words >> 1) ^ -(words & 1), 0, words.dtype).view(element), no_data)
