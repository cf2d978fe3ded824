"""Unpacking a mask, and giving it a crop's geometry by nearest neighbour. docs/formats.md has its bytes."""

import math

import numpy as np

from fastload.jit import routine
from fastload.loader.augment.plan import GEOMETRY, GEOMETRY_BYTES, STEP, STEP_BYTES, WARP
from fastload.loader.native.canvas import OUTPUT
from fastload.loader.native.memory import call, pointer, record, to_int

HEAD_BYTES = 24  # An unpacked mask starts with its height, its width and its length in bytes, as int64.


@routine
def unpack(output_address: int, stored: int, length: int, pixels: int) -> int:
    """Returns 0 if the mask is damaged."""
    output, head = record(output_address, 0, OUTPUT), pointer(pixels, np.int64)
    if length < 4:
        return 0
    head[0], head[1], head[2] = pointer(stored, np.uint16)[0], pointer(stored, np.uint16)[1], output["most_bytes"]
    failed = np.int32(call(output["uncompress"], (pixels + HEAD_BYTES, pixels + 16, stored + 4, length - 4)))
    return (failed == 0) & (head[2] > 0) & (head[2] == head[0] * head[1] * output["pixel_bytes"])


@routine
def render(
    target: int, output_address: int, crop_address: int, pixels: int, width: int, height: int, shrink: int, scratch: int
) -> int:
    """`width` and `height` are the image's, in whose pixels the crop's box is given."""
    output, crop = record(output_address, 0, OUTPUT), record(crop_address, 0, GEOMETRY)
    pixel_bytes, head = output["pixel_bytes"], pointer(pixels, np.int64)
    # These two tables hold the offset in the mask of each column and each row of the crop, after its turns.
    offsets_x, offsets_y = pointer(scratch, np.int64), pointer(scratch + 8 * crop["width"], np.int64)
    for x in range(crop["width"]):
        place = crop["width"] - 1 - x if crop["flip_x"] else x
        in_box = (place + 0.5 + crop["offset_x"]) * (crop["right"] - crop["left"]) / crop["resized_width"]
        column = math.floor((crop["left"] + in_box) * head[1] / width)
        offsets_x[x] = (column if column < head[1] else head[1] - 1) * pixel_bytes
    for y in range(crop["height"]):
        place = crop["height"] - 1 - y if crop["flip_y"] else y
        in_box = (place + 0.5 + crop["offset_y"]) * (crop["bottom"] - crop["top"]) / crop["resized_height"]
        row = math.floor((crop["top"] + in_box) * head[0] / height)
        offsets_y[y] = (row if row < head[0] else head[0] - 1) * head[1] * pixel_bytes
    columns, rows = to_int(crop["width"]), to_int(crop["height"])
    if crop["transpose"]:
        columns, rows, offsets_x, offsets_y = rows, columns, offsets_y, offsets_x
    for y in range(rows):
        for x in range(columns):
            from_x, from_y, is_inside = x, y, True
            for number in range(output["steps"] - 1, -1, -1):  # The last warp says where in the one before to look.
                step = record(crop_address + GEOMETRY_BYTES + number * STEP_BYTES, 0, STEP)
                if is_inside & (step["kind"] == WARP):
                    matrix, centre_x, centre_y = step["values"], from_x + 0.5, from_y + 0.5
                    from_x = math.floor(matrix[0] * centre_x + matrix[1] * centre_y + matrix[2])
                    from_y = math.floor(matrix[3] * centre_x + matrix[4] * centre_y + matrix[5])
                    is_inside = (from_x >= 0) & (from_x < columns) & (from_y >= 0) & (from_y < rows)
            source = pixels + HEAD_BYTES + offsets_x[from_x] + offsets_y[from_y] if is_inside else output["outside"]
            for byte in range(pixel_bytes):
                pointer(target, np.uint8)[byte] = pointer(source, np.uint8)[byte]
            target += pixel_bytes
    return 0
