"""What a value in a sample of a Python data set is, and so how it can be stored.

Each value has a form. Forms are joined over the samples into one that holds them all, or into the reason why none does.
"""

import json
import numbers
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.converters.encode.pictures import open_image
from fastload.converters.encode.rasters import lossless, reading
from fastload.converters.file_types import HEAD_BYTES, has_image_signature, is_image_name
from fastload.wording import counted

PICTURE, MASK, INT, FLOAT, ARRAY, JSON, BYTES, UNSTORABLE = (
    "picture", "mask", "whole number", "number", "array", "JSON", "bytes", "unstorable"
)  # fmt: skip
_MASK_WORDS = re.compile(r"mask|seg|annotation|label|depth|trimap|instance|panoptic|matte|^gt$", re.IGNORECASE)
_SMALLEST_SIDE, _MOST_MASK_LEVELS, _MOST_CHANNELS, _MOST_JSON_ELEMENTS = 8, 32, 256, 100_000
_FLAT_SHARE = 0.9  # In a mask, at least this share of the pixels equal their left neighbour.
_STORABLE_ELEMENTS = ("b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")


class Form(NamedTuple):
    kind: str
    element: str = ""  # Masks and arrays have a NumPy type.
    shape: tuple[int, ...] | None = None  # It is set as long as all values are arrays of one shape.
    channels: int = 0  # Pictures have it too, as long as they could be stored as masks instead.
    reason: str = ""  # This says why an unstorable value is so.

    def stores_like(self, other: "Form") -> bool:
        if self.kind != other.kind:
            return False
        return self.kind not in (MASK, ARRAY) or self.element == other.element

    def __str__(self) -> str:
        if self.kind == ARRAY:
            return f"an array of {self.shape}, {np.dtype(self.element)}"
        if self.kind == MASK and self.channels > 1:
            return f"a mask of {counted(self.channels, 'channel')}"
        return self.kind if self.kind in (JSON, BYTES) else f"a {self.kind}"


def form_of(name: str, value: Any, image_size: tuple[int, int], given: str | None) -> Form:
    """`given` is the kind that the user has chosen, if any."""
    if isinstance(value, Image.Image):
        return _form_of_image(name, value, given)
    if (array := as_array(value)) is not None and array.ndim:
        return _form_of_array(name, array, _is_tensor(value), image_size, given)
    if given in (PICTURE, MASK, ARRAY):
        return unstorable(f"it is {_describe(value)}, which is no {given}")
    if is_whole_number(value):
        return Form(INT)
    if isinstance(value, numbers.Real) or (array is not None and array.dtype.kind in "bf"):
        return Form(FLOAT if not isinstance(value, int) else JSON)
    if isinstance(value, bytes):
        return Form(BYTES)
    try:
        as_json(value)
    except (TypeError, ValueError, RecursionError):
        return unstorable(f"it is {_describe(value)}")
    return Form(JSON)


def join(first: Form, second: Form) -> Form:
    if first == second or first.kind == UNSTORABLE:
        return first
    if second.kind == UNSTORABLE:
        return second
    kinds, shape = {first.kind, second.kind}, first.shape if first.shape == second.shape else None
    element = np.result_type(first.element, second.element).str if first.element and second.element else ""
    if ARRAY in kinds and shape:
        return Form(ARRAY, element, shape)
    # A mask holds a picture's values exactly, whereas a picture would blend a mask's.
    if kinds in ({MASK}, {PICTURE, MASK}) and first.channels == second.channels:
        return Form(MASK, element, shape, first.channels)
    if kinds == {PICTURE} or (kinds == {PICTURE, MASK} and _could_be_picture(first) and _could_be_picture(second)):
        return Form(PICTURE, element, shape, first.channels if first.channels == second.channels else 0)
    if kinds == {INT, FLOAT}:
        return Form(FLOAT)
    is_small = all(
        np.prod(form.shape or ()) <= _MOST_JSON_ELEMENTS and "c" not in form.element for form in (first, second)
    )
    if kinds <= {INT, FLOAT, ARRAY, JSON} and is_small:
        return Form(JSON)
    one, other = ("missing, empty or plain data" if form.kind == JSON else str(form) for form in (first, second))
    return unstorable(f"it is {one} in one sample, and {other} in another")


def unstorable(reason: str) -> Form:
    return Form(UNSTORABLE, reason=reason)


def is_whole_number(value: Any) -> bool:
    try:
        return -(2**63) <= operator.index(value) < 2**63
    except TypeError:
        return False


def as_array(value: Any) -> NDArray[Any] | None:
    """Converts an array, a tensor or nested lists of numbers to an array of a type that torch has too."""
    if _is_tensor(value):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    elif not isinstance(value, np.ndarray | np.generic | list | tuple):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # The lists are ragged, or the tensor is sparse.
        return None
    if array.dtype.str[1:] not in _STORABLE_ELEMENTS or not array.size:
        return None
    # Python's floats are doubles, but a model wants what torch.tensor would make of them.
    is_listed = isinstance(value, list | tuple) and array.dtype == np.float64
    return array.astype(np.float32 if is_listed else array.dtype.newbyteorder("<"), copy=False)


def as_json(value: Any) -> bytes:
    """FFCV's JSON field ends with a zero byte."""

    def plain(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        return dict(item) if isinstance(item, Mapping) else os.fspath(item)

    return json.dumps(value, default=plain).encode() + b"\0"


def without_wrapping(value: Any) -> Any:
    """Hugging Face gives an image that it has not decoded as a dict of its bytes and its path."""
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"} and (value["bytes"] or value["path"]):
        return value["bytes"] or Path(value["path"])
    return value


def opened(value: Any, image: Any) -> tuple[Any, bytes | None]:
    """An image file as a Pillow image, with its bytes; anything else as it is.

    A string counts as a file's path only if the sample's `image` is a path too, and is another one.
    """
    value = without_wrapping(value)
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and isinstance(image, str | os.PathLike))
    if is_path and is_image_name(str(value)) and str(value) != str(image) and Path(value).is_file():
        value = Path(value).read_bytes()
    if isinstance(value, bytes) and has_image_signature(value[:HEAD_BYTES]):
        picture = open_image(value)
        # Pillow would cut 16-bit colour down to 8 bits, and optical flow is stored so.
        if picture.mode in ("RGB", "RGBA") and (raster := reading.read(value)) and not raster.is_shallow:
            return raster.values, None
        return picture, value
    return value, None


def as_map(array: NDArray[Any], is_tensor: bool, image_size: tuple[int, int]) -> tuple[NDArray[Any], bool]:
    """A 2-D or 3-D array as (height, width, channels), and whether its sides are in the image's proportion."""
    layouts = [array[..., None]] if array.ndim == 2 else [array, array.transpose(1, 2, 0)][:: -1 if is_tensor else 1]
    # The channels are the shortest axis, unless that leaves sides of another proportion.
    layouts.sort(key=lambda layout: layout.shape[2])
    fitting = [layout for layout in layouts if in_proportion(layout.shape[1::-1], image_size)]
    return (fitting or layouts)[0], bool(fitting)


def in_proportion(size: tuple[int, ...], image_size: tuple[int, int]) -> bool:
    (width, height), (image_width, image_height) = size, image_size
    return abs(width * image_height - height * image_width) <= max(width + height, image_width + image_height)


def _form_of_image(name: str, image: Image.Image, given: str | None) -> Form:
    if given == PICTURE or (given is None and image.mode in ("RGB", "RGBA", "CMYK") and not _MASK_WORDS.search(name)):
        return Form(PICTURE)
    values = np.asarray(image)
    if given == ARRAY:
        return Form(ARRAY, values.dtype.str, values.shape)
    is_mask = (
        given == MASK
        or _MASK_WORDS.search(name)
        or image.mode not in ("L", "LA", "YCbCr")
        or _looks_like_a_mask(values)
    )
    channels = values.size // (image.width * image.height)
    return Form(MASK if is_mask else PICTURE, values.dtype.newbyteorder("<").str, None, channels)


def _form_of_array(
    name: str, array: NDArray[Any], is_tensor: bool, image_size: tuple[int, int], given: str | None
) -> Form:
    plain = Form(ARRAY, array.dtype.str, array.shape)
    if given == ARRAY or array.ndim not in (2, 3) or array.dtype.kind == "c":
        return plain if given in (None, ARRAY) else unstorable(f"{plain} is no {given}")
    values, fits = as_map(array, is_tensor, image_size)
    height, width, channels = values.shape
    mask, picture = (plain._replace(kind=kind, channels=channels) for kind in (MASK, PICTURE))
    if given:
        return mask if given == MASK else picture
    if (min(height, width) < _SMALLEST_SIDE and (width, height) != image_size) or channels > _MOST_CHANNELS:
        return plain
    # A mask may have been stretched to one size for all images, but a table of labels is usually far narrower.
    if _MASK_WORDS.search(name) and 1 / 3 < (width / height) / (image_size[0] / image_size[1]) < 3:
        return mask
    # Floats count as pixels in the form that torchvision's ToTensor gives them.
    is_from_tensor = array.dtype.kind == "f" and array.ndim == 3
    # A map such as depth or flow has values between a byte's levels, which a picture would lose.
    holds_bytes = array.dtype == np.uint8 or (is_from_tensor and lossless.holds_bytes(array))
    if channels == 3 and holds_bytes:
        return picture
    if channels == 1 and holds_bytes and fits and not _looks_like_a_mask(values):
        return picture
    return mask if fits else plain


def _looks_like_a_mask(values: NDArray[Any]) -> bool:
    """A mask has few levels, or flat regions, where a picture has grain."""
    is_flat = values.shape[1] > 1 and np.mean(values[:, 1:] == values[:, :-1]) > _FLAT_SHARE
    return bool(is_flat) or len(np.unique(values)) <= min(_MOST_MASK_LEVELS, values.size // 4)


def _could_be_picture(form: Form) -> bool:
    """Among colour pictures, a grey one that happens to have few levels looks like a mask."""
    return form.kind == PICTURE or (form.channels == 1 and form.element[1:] in ("u1", "f4"))


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def _describe(value: Any) -> str:
    return "None" if value is None else f"of the type {type(value).__name__}"
