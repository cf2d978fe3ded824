"""A DICOM series as volumes: its frames are sorted into parallel stacks, and each stack by position."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.rasters import dicom
from fastload.converters.errors import BadImageError
from fastload.converters.raster import Raster
from fastload.converters.source import Item
from fastload.converters.volumes import geometry
from fastload.converters.volumes.dicom_headers import Frame
from fastload.converters.volumes.geometry import Slice, View

_SAME_DIRECTION, _SAME_PLACE_MM = 0.01, 0.005
_EVEN = 0.1  # In an even stack, no frame lies further from its place than this share of a step.


class Series:
    def __init__(self, frames: Sequence[Frame], read: Callable[[Item], bytes]) -> None:
        self._frames = frames
        self._parsed = lru_cache(1)(lambda file: dicom.parse(read(file)))  # A file may hold all the frames.

    def slices(self, wanted: int | None) -> Iterator[Slice]:
        if not self._frames[0].position:
            for index in geometry.evenly_spaced(len(self._frames), wanted):
                yield Slice(None, index, self._shown(self._frames[index], None))
            return
        stacks = [_volumes_in(stack) for stack in _stacks(self._frames)]
        first, is_one = 0, sum(map(len, stacks)) == 1
        for volumes in stacks:
            for volume in geometry.chosen_volumes(len(volumes), max(map(len, volumes)), wanted):
                for number, image in self._cut(volumes[volume], wanted):
                    yield Slice(None if is_one else first + volume, number, image)
            first += len(volumes)

    def _cut(self, frames: list[Frame], wanted: int | None) -> Iterator[tuple[int, Raster | str]]:
        """A volume that has gaps or a damaged file cannot be cut in another plane, so it gives its own frames."""
        shape = len(frames), *frames[0].shape
        view = View.of(shape, _steps(frames))
        if view.across and _is_even(frames):
            chosen = view.chosen(shape[view.across], wanted)
            lines, faults = self._lines(frames, view.across - 1, [index for _, index in chosen])
            if not faults:
                for place, (number, _) in enumerate(chosen):
                    yield number, view.upright(_joined(lines, place))
                return
            yield from faults.items()
        view = view._replace(across=0)
        for number, index in view.chosen(len(frames), wanted):
            yield number, self._shown(frames[index], view)

    def _lines(self, frames: list[Frame], axis: int, places: list[int]) -> tuple[list[Raster], dict[int, str]]:
        """Keeps only the rows or the columns of each frame that other planes need. Also gives the frames' faults."""
        lines, faults, held = [], {}, 0
        for index, frame in enumerate(frames):
            if isinstance(raster := self._read(frame), str):
                faults[index] = raster
                continue
            lines.append(replace(raster, values=np.moveaxis(raster.values, axis, 0)[places]))
            if (held := held + lines[-1].values.nbytes) > geometry.MOST_VOLUME_BYTES:
                limit = geometry.MOST_VOLUME_BYTES >> 30
                raise BadImageError(f"the slices of a volume are above the limit of {limit} GiB; take fewer")
        return lines, faults

    def _shown(self, frame: Frame, view: View | None) -> Raster | str:
        if isinstance(raster := self._read(frame), str):
            return raster
        return view.upright(raster) if view else geometry.with_square_pixels(raster, *frame.spacing)

    def _read(self, frame: Frame) -> Raster | str:
        try:
            with reading_errors():
                return dicom.read_frames(self._parsed(frame.file), [frame.number])
        except BadImageError as error:
            return f"its file {frame.file.name}: {error}"


def _joined(lines: list[Raster], place: int) -> Raster:
    """Makes a picture of one line from each frame. Each may have a type and a no-data value of its own."""
    own = [raster.rows(place, place + 1) for raster in lines]
    is_present = np.concatenate([line.is_present() for line in own])
    return replace(own[0], values=np.concatenate([line.values for line in own])).missing_at(~is_present)


def _stacks(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames of a stack are parallel, and alike in size and contrast."""
    stacks = defaultdict[Any, list[Frame]](list)
    planes: list[tuple[float, ...]] = []  # These are the orientations so far, which headers round in different ways.
    for frame in sorted(frames, key=lambda frame: frame.orientation):
        parallel = (p for p in planes if np.abs(np.subtract(p, frame.orientation)).max() < _SAME_DIRECTION)
        if (plane := next(parallel, None)) is None:
            planes.append(plane := frame.orientation)
        stacks[frame.contrast, plane, frame.shape, tuple(round(each, 3) for each in frame.spacing)].append(frame)
    return [stacks[key] for key in sorted(stacks)]


def _volumes_in(stack: list[Frame]) -> list[list[Frame]]:
    """Each volume is sorted along the normal, and has no position twice."""
    depths = np.array([frame.position for frame in stack]) @ _normal(stack[0])
    order = np.argsort(depths)
    places = np.cumsum(np.diff(depths[order], prepend=depths.min()) > _SAME_PLACE_MM).tolist()
    placed = [(place, stack[index]) for place, index in zip(places, order, strict=True)]
    repeats = [sorted((frame for _, frame in here), key=_time) for _, here in groupby(placed, lambda pair: pair[0])]
    count = max(map(len, repeats))
    # Where a counter numbers the volumes, a missing file does not move later times into its place.
    for counter in range(len(stack[0].counters)):
        values = sorted({frame.counters[counter] for frame in stack})
        if len(values) == count and all(len({f.counters[counter] for f in here}) == len(here) for here in repeats):
            return [[frame for _, frame in placed if frame.counters[counter] == value] for value in values]
    return [[here[volume] for here in repeats if volume < len(here)] for volume in range(count)]


def _time(frame: Frame) -> tuple[Any, ...]:
    return frame.counters, frame.clocks, frame.file.name, frame.number


def _normal(frame: Frame) -> NDArray[np.float64]:
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    return normal / np.linalg.norm(normal)


def _steps(frames: list[Frame]) -> NDArray[np.float64]:
    """Gives the steps to the next frame, row and column."""
    first, normal = frames[0], _normal(frames[0])
    gap = np.subtract(frames[-1].position, first.position) @ normal / (len(frames) - 1) if len(frames) > 1 else 1
    down, right = np.array(first.orientation[3:]), np.array(first.orientation[:3])
    return np.array([gap * normal, first.spacing[0] * down, first.spacing[1] * right])


def _is_even(frames: list[Frame]) -> bool:
    """Whether the frames form a box, with no gap and no tilt."""
    step = _steps(frames)[0]
    expected = frames[0].position + np.arange(len(frames))[:, None] * step
    return bool(np.abs([frame.position for frame in frames] - expected).max() < _EVEN * np.linalg.norm(step))
