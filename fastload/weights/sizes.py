"""A model's input size as users give it: 224, "224x448" or (224, 448), with the height first."""

import re

from fastload.errors import UsageError, require_integer
from fastload.loader.augment.views import Shape, sides_of
from fastload.wording import option

GivenSize = int | str | tuple[int, int]
_LARGEST_SIDE = 4096


def parsed(size: GivenSize) -> Shape:
    if isinstance(size, str):
        match = re.fullmatch(r"(\d{1,9})(?:[x×](\d{1,9}))?", size.strip().lower())
        sides = [int(match[1]), int(match[2] or match[1])] if match else []
    elif isinstance(size, tuple | list):
        sides = list(size)
    else:
        sides = [size, size]
    if len(sides) != 2:
        raise UsageError(
            f"{option('size')} is the side of a square, or a height and a width as in {option('size', '224x448')}, "
            f"and not {size!r}."
        )
    return shape_of(*(require_integer(option("size"), side, 1, _LARGEST_SIDE) for side in sides))


def shape_of(height: int, width: int) -> Shape:
    """A square is always one number, so that equal sizes compare as equal."""
    return height if height == width else (height, width)


def frame_of(sides: tuple[int, int], short_side: int) -> tuple[int, int]:
    """The height and the width that a CenterCrop of `sides` covers with the image, or stretches it to."""
    return short_side * sides[0] // min(sides), short_side * sides[1] // min(sides)


def as_given(shape: Shape) -> int | str:
    height, width = sides_of(shape)
    return height if height == width else f"{height}x{width}"
