"""What the renderer's routines share: the crop in the making, and the description of its output."""

from typing import Any

import numpy as np

from fastload.jit import inlined
from fastload.loader.augment.plan import BLUR_RADIUS, GEOMETRY, KINDS, NOISE_LEVELS
from fastload.loader.native.memory import record

# A crop is a dense plane for each band, `plane_pitch` bytes apart. It ends up at `target`, as its OUTPUT says.
CANVAS = np.dtype(
    [(name, "i8") for name in ("planes", "plane_pitch", "width", "height", "scratch", "target", "output")]
)
OUTPUT = np.dtype(
    # `render` is the address of the routine that makes one crop, and `write` of the one that takes it from the canvas
    # to its target. Each crop of the plan has `steps` steps.
    [(name, "i8") for name in ("render", "write", "bands", "pixel_bytes", "steps")]
    # These are the addresses of the routines for the kinds of step that the recipe uses.
    + [("routines", "i8", KINDS)]
    # A byte becomes a float32 as byte × scale + bias, and a 16-bit float through the table.
    + [("scale", "f4", 3), ("bias", "f4", 3), ("table", "u2", (3, 256))]
    # This is the address of what erasing writes: (bands, NOISE_LEVELS + 1) outputs, of which the last is the mean.
    + [("noise", "i8")]
    # A mask has a routine that unpacks it, zlib's function, room for its bytes, and the address of an outside pixel.
    + [(name, "i8") for name in ("unpack", "uncompress", "most_bytes", "outside")]
    # A native image uses `unpack` too, with zstd's function. `band_table` is the address of a BAND for each of `bands`.
    + [(name, "i8") for name in ("stored_bands", "band_table")]
)
# `source` is the band's place among the stored ones. A value's level is (value − low) × per_unit, and its output is
# level × scale + bias. `mean` is a level.
BAND = np.dtype(
    [("source", "i8"), ("low", "f8"), ("per_unit", "f8"), ("mean", "f4"), ("scale", "f4"), ("bias", "f4")], align=True
)
NOISE_COLUMNS = NOISE_LEVELS + 1


@inlined
def start_canvas(address: int, target: int, output: int, crop_address: int, item_bytes: int, margin_rows: int) -> None:
    """The canvas lies at the start of its scratch memory, and its planes follow it."""
    canvas, crop = record(address, 0, CANVAS), record(crop_address, 0, GEOMETRY)
    canvas["width"] = crop["height"] if crop["transpose"] else crop["width"]
    canvas["height"] = crop["width"] if crop["transpose"] else crop["height"]
    row_bytes = item_bytes * canvas["width"]
    # The pitch is an odd multiple of 64, so that the planes fall in different cache sets.
    canvas["plane_pitch"] = (row_bytes * (canvas["height"] + margin_rows) + 127) // 64 * 64 | 64
    canvas["planes"] = address + (BLUR_RADIUS * row_bytes + 127) // 64 * 64
    canvas["scratch"] = canvas["planes"] + record(output, 0, OUTPUT)["bands"] * canvas["plane_pitch"]
    canvas["target"], canvas["output"] = target, output


@inlined
def planes_of(canvas: Any) -> tuple[int, int, int]:
    """The first plane, the distance to the next, and the pixels in each."""
    return canvas["planes"], canvas["plane_pitch"], canvas["width"] * canvas["height"]
