"""What the renderer's routines share: the crop in the making, and the description of its output."""

from typing import Any

import numpy as np

from fastload.jit import inlined
from fastload.loader.plan import KINDS, NOISE_LEVELS

# A crop is three dense planes of bytes, `plane_pitch` apart. It ends up at `target`, as the OUTPUT at `output` says.
CANVAS = np.dtype(
    [(name, "i8") for name in ("planes", "plane_pitch", "width", "height", "scratch", "target", "output")]
)
OUTPUT = np.dtype(
    # `render` is the address of the routine that makes one crop. Each crop of the plan has `steps` steps.
    [(name, "i8") for name in ("render", "pixel_bytes", "steps")]
    # These are the addresses of the routines for the kinds of step that the recipe uses.
    + [("routines", "i8", KINDS)]
    # A byte becomes a float32 as byte × scale + bias, and a 16-bit float through the table.
    + [("scale", "f4", 3), ("bias", "f4", 3), ("table", "u2", (3, 256))]
    # This is the address of what erasing writes: (3, NOISE_LEVELS + 1) outputs, of which the last is the mean colour.
    + [("noise", "i8")]
    # A mask has a routine that unpacks it, zlib's function, room for its bytes, and the address of an outside pixel.
    + [(name, "i8") for name in ("unpack", "uncompress", "most_bytes", "outside")]
)
NOISE_COLUMNS = NOISE_LEVELS + 1


@inlined
def planes_of(canvas: Any) -> tuple[int, int, int]:
    """The first plane, the distance to the next, and the pixels in each."""
    return canvas["planes"], canvas["plane_pitch"], canvas["width"] * canvas["height"]
