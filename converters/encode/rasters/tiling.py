"""`--tile`: replacing each slide or scene of a source by its tiles.

Samples are stored shuffled, but most formats can only be read from top to bottom. So a scene is cut one row of tiles at
a time, and its tiles wait in scratch space.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.beton import packing
from fastload.beton.pixels import COLOURS
from fastload.converters.encode.cutting import Cut, Cutter
from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.rasters import slides
from fastload.converters.encode.rasters.resampling import Resampled
from fastload.converters.encode.rasters.scenes import Scenes
from fastload.converters.errors import BadImageError
from fastload.converters.raster import ALPHA, EIGHT_BITS, Raster, Scene
from fastload.converters.scratch import Scratch, Span
from fastload.converters.source import Item
from fastload.data.groups import file_of
from fastload.errors import UsageError, require_integer
from fastload.wording import counted, option

MOST_SIDE, MOST_TILES = 1_000_000, 5_000_000  # These are the limits of one slide or scene.
MOST_AT_ONCE = 4  # Each file that is being cut holds a row of tiles in memory.
_LOOKS_PER_SIDE = 16  # A slide's background is judged from this many pixels along a tile's side.
_TILES_PER_LOOK = 64
# Of 8-bit RGB, the background is bright with little colour, as glass is, or it is black.
_LEAST_BRIGHT, _MOST_COLOUR, _MOST_BLACK = 200, 15, 8


@dataclass(frozen=True)
class Tiling:
    """The options `--tile`, `--mpp`, `--downsample` and `--min-foreground`."""

    side: int
    microns_per_pixel: float | None
    downsample: float
    least_foreground: float

    @classmethod
    def of(cls, side: Any, mpp: Any, downsample: Any, least_foreground: Any) -> "Tiling | None":
        limits = {option("mpp"): (mpp, 0.01, 1000), option("downsample"): (downsample, 1, 1000)}
        for flag, (value, lowest, highest) in (limits | {option("min_foreground"): (least_foreground, 0, 1)}).items():
            if value is not None and side is None:
                raise UsageError(
                    f"{flag} goes with {option('tile')}. Give the tiles' side, as in {option('tile', 256)}."
                )
            if value is not None and not lowest <= value <= highest:
                raise UsageError(f"{flag} must be a number from {lowest} to {highest}, not {value!r}.")
        if mpp and downsample:
            raise UsageError(
                f"{option('mpp')} and {option('downsample')} both choose the tiles' resolution. Leave one out."
            )
        if side is None:
            return None
        least = 0.25 if least_foreground is None else float(least_foreground)
        return cls(require_integer(option("tile"), side, 8, 8192), mpp and float(mpp), float(downsample or 1), least)


class _SlideTile(NamedTuple):
    path: Path
    left: int
    top: int
    reduction: float


class _WaitingTile(NamedTuple):
    span: Span
    like: Raster  # This is the scene, without its values.


class Cover(NamedTuple):
    """How tiles were laid over one upright slide or scene."""

    width: int
    height: int
    reduction: float
    is_slide: bool


class Tiler(Cutter):
    activity = "Cutting tiles"

    def __init__(self, tiling: Tiling, scenes: Scenes, scratch: Scratch) -> None:
        super().__init__()
        self._tiling, self._scenes, self._scratch = tiling, scenes, scratch
        self._slides = slides.Slides()
        self.side = tiling.side
        self.covers: dict[str, Cover] = {}

    def summary(self, files: int, pieces: int, left_out: int) -> str:
        return (
            f"Cut {counted(files, 'file')} into {counted(pieces, 'tile')} of {self.side} px. "
            f"{counted(left_out, 'more is', 'more are')} background and left out; {option('min_foreground', 0)} "
            "keeps them."
        )

    def pixels_under(self, tile: Item) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Gives the rows and the columns of the whole image that lie under the middles of a tile's pixels."""
        cover, (x, y) = self.covers[file_of(tile.name)], tile.name.rpartition("#x=")[2].split(",y=")
        middles = np.arange(self.side) + 0.5

        def along(start: int, side: int) -> NDArray[np.intp]:
            if cover.is_slide:
                return np.minimum(start + middles * cover.reduction, side - 1).astype(np.intp)
            # A scene is first reduced to a whole number of pixels, and then cut.
            step = side / math.floor(side / cover.reduction)
            return ((round(start / cover.reduction) + middles) * step).astype(np.intp)

        return along(int(y), cover.height), along(int(x), cover.width)

    def read(self, key: _WaitingTile | _SlideTile) -> Raster:
        if isinstance(key, _WaitingTile):
            return replace(key.like, values=packing.unpack(self._scratch.read(key.span)).values)
        path, left, top, reduction = key
        span = self._tiling.side * reduction

        def read(slide: slides.Slide) -> Raster:
            return Raster.of(slide.read(left, top, span, span, reduction), COLOURS, profile=slide.profile)

        with reading_errors():
            try:
                return read(self._slides.opened(path))
            except Exception:  # After one damaged tile, an open slide refuses all others, so this one gets a new one.
                self._slides.opened.cache_clear()
                return read(self._slides.opened.__wrapped__(path))

    def cut(self, item: Item) -> Cut:
        with ExitStack() as cleanup:
            path = self._scenes.path_of(item)
            if path and slides.is_slide(path):
                found: list[tuple[int, int, object]] = list(self._tiles_of_slide(item.name, path))
            elif item.name.lower().endswith(slides.SUFFIXES):
                raise BadImageError("a slide must be a file of its own; unpack the archive")
            else:
                found = list(self._tiles_of_scene(item.name, self._scenes.open(item, cleanup)))
        tiles = {f"x={x},y={y}": key for x, y, key in found if key}
        problem = "" if tiles else f"all its tiles are background; lower {option('min_foreground')}"
        return Cut(tiles, len(found) - len(tiles), problem)

    def _grid(self, width: int, height: int, microns_per_pixel: float) -> tuple[float, int, int]:
        """The reduction, and the tiles across and down. What is left at the right and the bottom is not used."""
        wanted, reduction = self._tiling.microns_per_pixel, self._tiling.downsample
        if wanted and not microns_per_pixel:
            raise BadImageError(
                f"it is no slide that records its microns per pixel; use {option('downsample')} in place of "
                f"{option('mpp')}"
            )
        if wanted and (reduction := wanted / microns_per_pixel) < 0.9:
            raise BadImageError(
                f"it was scanned at {microns_per_pixel:.3g} µm a pixel, which is coarser than {option('mpp')}"
            )
        across, down = (math.floor(side / reduction) // self._tiling.side for side in (width, height))
        if max(width, height) > MOST_SIDE or across * down > MOST_TILES:
            raise BadImageError(
                f"{width}×{height} is above the limit of {MOST_SIDE:,} px a side or {MOST_TILES:,} tiles"
            )
        if not across * down:
            raise BadImageError(f"{width}×{height} is smaller than a tile")
        return reduction, across, down

    def _tiles_of_slide(self, name: str, path: Path) -> Iterator[tuple[int, int, _SlideTile | None]]:
        slide = self._slides.opened(path)
        reduction, across, down = self._grid(slide.width, slide.height, slide.microns_per_pixel)
        self.covers[name] = Cover(slide.width, slide.height, reduction, is_slide=True)
        span, looks = self._tiling.side * reduction, min(_LOOKS_PER_SIDE, self._tiling.side)
        for first_row in range(0, down, _TILES_PER_LOOK):
            for first_column in range(0, across, _TILES_PER_LOOK):
                rows, columns = min(_TILES_PER_LOOK, down - first_row), min(_TILES_PER_LOOK, across - first_column)
                shares = np.ones((rows, columns))
                if self._tiling.least_foreground:
                    corner = round(first_column * span), round(first_row * span)
                    overview = slide.read(*corner, columns * span, rows * span, span / looks)
                    shares = _is_foreground(Raster.of(overview, COLOURS)).reshape(rows, looks, columns, -1).mean((1, 3))
                for (row, column), share in np.ndenumerate(shares):
                    x, y = round((first_column + column) * span), round((first_row + row) * span)
                    yield x, y, _SlideTile(path, x, y, reduction) if share >= self._tiling.least_foreground else None

    def _tiles_of_scene(self, name: str, scene: Scene) -> Iterator[tuple[int, int, _WaitingTile | None]]:
        side, (reduction, across, down) = self._tiling.side, self._grid(scene.width, scene.height, 0)
        self.covers[name] = Cover(scene.width, scene.height, reduction, is_slide=False)
        reduced = Resampled(scene, math.floor(scene.width / reduction), math.floor(scene.height / reduction))
        for top in range(0, down * side, side):
            row = reduced.rows(top, top + side)
            like = replace(row, values=np.empty((0, 0, 0)))
            for left in range(0, across * side, side):
                tile, key = replace(row, values=row.values[:, left : left + side]), None
                if _is_foreground(tile).mean() >= self._tiling.least_foreground:
                    key = _WaitingTile(self._scratch.keep(packing.pack(tile.values, tile.no_data)), like)
                yield round(left * reduction), round(top * reduction), key


def _is_foreground(raster: Raster) -> NDArray[np.bool_]:
    """(height, width). Beyond 8-bit RGB, the background is what has no data, or is zero in every band."""
    is_data = (raster.is_present() & (raster.values != 0)).any(2)
    if raster.kind != EIGHT_BITS or raster.bands not in (COLOURS, (*COLOURS, ALPHA)):
        return is_data
    darkest, brightest = raster.values[..., :3].min(2), raster.values[..., :3].max(2)
    is_glass = (darkest >= _LEAST_BRIGHT) & (brightest - darkest <= _MOST_COLOUR)
    return is_data & ~is_glass & (brightest > _MOST_BLACK)
