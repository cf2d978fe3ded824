"""The first and the last Triton kernel for a whole ragged batch of one view. `steps.py` has the one between them.

Resizing is a product with banded weight matrices that are built in registers, so it runs on the tensor cores and needs
no intermediate image. Crops are numbered view-major. The plan is read as int32, and each kernel's last arguments say
where in it a crop lies.

Each kernel serves both pixel formats, and is compiled for one. The canvas between the kernels holds bytes for RGB,
rounded as in the numba renderer, and float32 for other bands.
"""

import triton
import triton.language as tl

from fastload.loader.augment import plan

TILE, STEP_BLOCK, FINISH_BLOCK = map(tl.constexpr, (32, 2048, 1024))
FIRST_STEP, STEP_COLUMNS = tl.constexpr(plan.GEOMETRY_BYTES // 4), tl.constexpr(plan.STEP_BYTES // 4)
VARYING = ["batch", "first_crop", "crops_per_sample"]  # Other values of these need no new compiling.


def _column(name: str) -> tl.constexpr:
    assert plan.GEOMETRY.fields is not None
    return tl.constexpr(plan.GEOMETRY.fields[name][1] // 4)


# In a crop's record, each of these columns is followed by its vertical counterpart.
_START, _END, _RESIZED, _OFFSET = map(_column, ("left", "right", "resized_width", "offset_x"))
_SIDE, _FLIP = map(_column, ("width", "flip_x"))

_TRANSPOSE, _BILINEAR = map(_column, ("transpose", "bilinear"))
_ERASE, _NOISE_LEVELS = tl.constexpr(plan.ERASE), tl.constexpr(plan.NOISE_LEVELS)
_FIRST_FACTOR, _SECOND_FACTOR, _THIRD_FACTOR = map(tl.constexpr, plan.NOISE_FACTORS)


@triton.jit
def clamp(x: tl.tensor, high: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0.0), high)


@triton.jit
def load_float(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def crop_at(crops: tl.tensor, place: tl.tensor, steps: tl.constexpr) -> tl.tensor:
    return crops + place * (FIRST_STEP + STEP_COLUMNS * steps)


@triton.jit
def _axis(crop: tl.tensor, outputs: tl.tensor, shrink: tl.tensor) -> tl.tuple:
    """The outputs' centres in the source, the filter's stretch, and the source range that they draw on."""
    side = tl.load(crop + _SIDE)
    outputs = tl.minimum(outputs, side - 1)
    outputs = tl.where(tl.load(crop + _FLIP) != 0, side - 1 - outputs, outputs)
    start, end = load_float(crop + _START), load_float(crop + _END)
    # These bounds keep every load inside the image, so they are computed exactly, in integers.
    low, high = start.to(tl.int32) // shrink, tl.cdiv(tl.ceil(end).to(tl.int32), shrink)
    scale = (end - start) / shrink / load_float(crop + _RESIZED)
    centres = start / shrink + (outputs + load_float(crop + _OFFSET) + 0.5) * scale
    stretch = tl.maximum(scale, 1.0)
    first = tl.maximum((tl.min(centres) - 2 * stretch).to(tl.int32), low)
    return centres, stretch, first, tl.minimum((tl.max(centres) + 2 * stretch).to(tl.int32) + 1, high)


@triton.jit
def _tap_weights(distance: tl.tensor, stretch: tl.tensor, inside: tl.tensor, bilinear: tl.tensor) -> tl.tensor:
    x = tl.abs(distance / stretch)
    cubic = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weight = tl.where(bilinear, tl.maximum(1 - x, 0.0), cubic)
    return tl.where(inside & (x < 2), weight, 0.0)


@triton.jit
def _tile_at(crop: tl.tensor, number: tl.tensor) -> tl.tuple:
    """Its rows and its columns. Tiles divide the crop as it is before any transposing."""
    tiles = tl.cdiv(tl.load(crop + _SIDE), TILE)
    return number // tiles * TILE + tl.arange(0, TILE), number % tiles * TILE + tl.arange(0, TILE)


@triton.jit
def _tile_places(crop: tl.tensor, ys: tl.tensor, xs: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Where a tile's pixels go in their plane, and which of them exist."""
    visible = (ys[:, None] < tl.load(crop + _SIDE + 1)) & (xs[None, :] < tl.load(crop + _SIDE))
    is_transposed = tl.load(crop + _TRANSPOSE) != 0
    return ys[:, None] * tl.where(is_transposed, 1, width) + xs[None, :] * tl.where(is_transposed, width, 1), visible


@triton.jit
def _mix_rows(total: tl.tensor, weights: tl.tensor, source: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.dot(weights, tl.load(source, inside, 0).to(weights.dtype), total, input_precision="ieee")


@triton.jit
def _mix_columns(total: tl.tensor, rows: tl.tensor, row_sums: tl.tensor, weights: tl.tensor) -> tl.tensor:
    rows /= row_sums[:, None]
    if weights.dtype == tl.float16:  # These rows stand for bytes.
        rows = clamp(rows, 255.0)
    return tl.dot(rows.to(weights.dtype), weights, total, input_precision="ieee")


@triton.jit
def _store_levels(target: tl.tensor, levels: tl.tensor, visible: tl.tensor) -> None:
    if target.dtype.element_ty == tl.uint8:
        levels = tl.floor(clamp(levels + 0.5, 255.0))
    tl.store(target, levels.to(target.dtype.element_ty), visible)


@triton.jit(do_not_specialize=VARYING)
def resize(
    canvas: tl.tensor,
    crops: tl.tensor,
    pictures: tl.tensor,
    bands: tl.constexpr,
    interleaved: tl.constexpr,
    batch: int,
    first_crop: int,
    crops_per_sample: int,
    steps: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Grid: (pictures × bands ÷ interleaved, the view's crops, tiles). A program takes one band, or three interleaved.

    A picture is its address, its width and height as decoded, its shrink and its row in the batch.
    """
    programs: tl.constexpr = bands // interleaved
    picture, band = pictures + 5 * (tl.program_id(0) // programs), tl.program_id(0) % programs
    pitch, shrink, row = interleaved * tl.load(picture + 1), tl.load(picture + 3).to(tl.int32), tl.load(picture + 4)
    pixels = tl.load(picture).to(tl.pointer_type(canvas.dtype.element_ty)) + band * pitch * tl.load(picture + 2)
    crop = crop_at(crops, row * crops_per_sample + first_crop + tl.program_id(1), steps)
    ys, xs = _tile_at(crop, tl.program_id(2))
    x_centres, x_stretch, left, right = _axis(crop, xs, shrink)
    y_centres, y_stretch, top, bottom = _axis(crop + 1, ys, shrink)
    bilinear = tl.load(crop + _BILINEAR) != 0

    # The tensor cores' formats keep ten bits, which is enough only for bytes.
    precision: tl.constexpr = tl.float16 if canvas.dtype.element_ty == tl.uint8 else tl.float32
    zeros, x_sums = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE,), tl.float32)
    first, second, third = zeros, zeros, zeros
    for x in range(left, right, TILE):
        columns = x + tl.arange(0, TILE)
        first_rows, second_rows, third_rows, y_sums = zeros, zeros, zeros, tl.zeros_like(x_sums)
        for y in range(top, bottom, TILE):
            rows = y + tl.arange(0, TILE)
            y_distances = rows[None, :] + 0.5 - y_centres[:, None]
            y_weights = _tap_weights(y_distances, y_stretch, rows[None, :] < bottom, bilinear).to(precision)
            y_sums += tl.sum(y_weights.to(tl.float32), 1)
            source = pixels + rows[:, None] * pitch + interleaved * columns[None, :]
            inside = (rows[:, None] < bottom) & (columns[None, :] < right)
            first_rows = _mix_rows(first_rows, y_weights, source, inside)
            if interleaved == 3:
                second_rows = _mix_rows(second_rows, y_weights, source + 1, inside)
                third_rows = _mix_rows(third_rows, y_weights, source + 2, inside)
        x_distances = columns[:, None] + 0.5 - x_centres[None, :]
        x_weights = _tap_weights(x_distances, x_stretch, columns[:, None] < right, bilinear).to(precision)
        x_sums += tl.sum(x_weights.to(tl.float32), 0)
        first = _mix_columns(first, first_rows, y_sums, x_weights)
        if interleaved == 3:
            second = _mix_columns(second, second_rows, y_sums, x_weights)
            third = _mix_columns(third, third_rows, y_sums, x_weights)

    places, visible = _tile_places(crop, ys, xs, width)
    target = canvas + ((tl.program_id(1) * batch + row) * bands + band) * (height * width) + places
    _store_levels(target, first / x_sums[None, :], visible)
    if interleaved == 3:
        _store_levels(target + height * width, second / x_sums[None, :], visible)
        _store_levels(target + 2 * height * width, third / x_sums[None, :], visible)


@triton.jit
def noise_level(seed: tl.tensor, places: tl.tensor) -> tl.tensor:
    """This is `plan.noise_level`."""
    bits = places.to(tl.uint32) * _FIRST_FACTOR ^ (seed + 0 * places).to(tl.uint32) * _SECOND_FACTOR
    bits = (bits ^ bits >> 15) * _SECOND_FACTOR
    return ((bits ^ bits >> 13) * _THIRD_FACTOR >> 24).to(tl.int32)


@triton.jit(do_not_specialize=VARYING)
def finish(
    output: tl.tensor,
    canvas: tl.tensor,
    normalisation: tl.tensor,
    noise: tl.tensor,
    crops: tl.tensor,
    erases: tl.constexpr,
    batch: int,
    first_crop: int,
    crops_per_sample: int,
    steps: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Level × scale + bias, and erasing. Grid: (crops, channels, blocks of pixels)."""
    number, channel, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    places = tl.program_id(2) * FINISH_BLOCK + tl.arange(0, FINISH_BLOCK)
    plane, visible = (channels * number + channel) * (height * width), places < height * width
    levels = tl.load(canvas + plane + places, visible, 0).to(tl.float32)
    values = levels * tl.load(normalisation + channel) + tl.load(normalisation + channels + channel)
    if erases:
        crop = crop_at(crops, number % batch * crops_per_sample + first_crop + number // batch, steps)
        for place in range(steps):
            step = crop + FIRST_STEP + STEP_COLUMNS * place
            if tl.load(step) == _ERASE:
                xs, ys, seed = places % width, places // width, load_float(step + 5).to(tl.int32)
                in_box = (xs >= load_float(step + 1)) & (ys >= load_float(step + 2))
                in_box &= (xs < load_float(step + 3)) & (ys < load_float(step + 4))
                level = tl.where(seed != 0, noise_level(seed, channel * (height * width) + places), _NOISE_LEVELS)
                values = tl.where(in_box, tl.load(noise + channel * (_NOISE_LEVELS + 1) + level).to(tl.float32), values)
    tl.store(output + plane + places, values.to(output.dtype.element_ty), visible)
