"""Drawing masks from COCO's polygons and run lengths, to the same pixels as its own library, pycocotools.

An outline becomes *edges*: the sorted places, counted down the columns, at which the object begins and ends.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.converters.errors import BadImageError
from fastload.converters.labels import parsing
from fastload.converters.labels.coco import category_names
from fastload.converters.labels.tables import Table
from fastload.converters.masks.mask_images import MaskImage
from fastload.converters.raster import require_within_limits
from fastload.errors import UsageError
from fastload.wording import option

BACKGROUND = "background"
_FINER = 5  # Polygons are traced at this many times the resolution.
_FARTHEST_PX = 1_000_000

Edges = NDArray[np.int64]


class Drawing(NamedTuple):
    """One image's objects, each as its category's name and its outline."""

    width: int
    height: int
    objects: list[tuple[str, Any]]


class Document(NamedTuple):
    categories: list[str]  # They are in the order of their ids.
    drawings: list[tuple[str, Drawing]]  # Each comes with its image's path.


def read(table: Table) -> Document:
    try:
        document = json.loads(parsing.read_text(table), object_hook=_compact)
        names, objects = category_names(document["categories"]), defaultdict(list)
        for annotation in document["annotations"]:
            if "segments_info" in annotation:
                raise ValueError(
                    "it is panoptic, and has no outlines. Name the file of instances, or a folder of masks."
                )
            if annotation["category_id"] not in names:
                raise ValueError(f"an object has the category {annotation['category_id']!r}, which it does not list.")
            objects[annotation["image_id"]].append((names[annotation["category_id"]], annotation.get("segmentation")))
        images = {image["id"]: image for image in document["images"]}
        if len(images) < len(document["images"]):
            raise ValueError("several images have one id. Export it again.")
        if unlisted := objects.keys() - images.keys():
            raise ValueError(f"an object is on the image {unlisted.pop()!r}, which it does not list.")
        if objects and not any(outline for own in objects.values() for _, outline in own):
            raise ValueError("its objects have only boxes. Export it again, for segmentation.")
        drawings = [
            (
                str(image["file_name"]).replace("\\", "/"),
                Drawing(int(image["width"]), int(image["height"]), objects[key]),
            )
            for key, image in images.items()
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{table} is not COCO's JSON, which {option('masks')} takes: {error} is missing or of another type. It "
            "needs images with their sizes, annotations and categories."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read masks from {table}: {error}") from None
    return Document(list(names.values()), drawings)


def draw(drawing: Drawing, classes: Sequence[str]) -> MaskImage:
    """The values are places in `classes`. A smaller object lies over a larger one, which would otherwise hide it."""
    width, height, objects = drawing
    require_within_limits(width, height)
    found = [(_pixels_of(outline, width, height), classes.index(name)) for name, outline in objects]
    canvas = np.zeros(width * height, np.uint16)
    for pixels, value in sorted(found, key=lambda pair: (-len(pair[0]), pair[1])):
        canvas[pixels] = value
    return MaskImage.of_array(canvas.reshape(width, height).T)


def _compact(record: dict[str, Any]) -> dict[str, Any]:
    """As Python's own numbers, the outlines of a large file would take gigabytes."""
    if "image_id" not in record:
        return record
    outline = record.get("segmentation")
    if isinstance(outline, list) and outline:
        polygons = outline if isinstance(outline[0], list) else [outline]
        record["segmentation"] = [np.array(polygon, np.float64).ravel() for polygon in polygons if polygon]
    return {key: record[key] for key in record.keys() & {"image_id", "category_id", "segmentation", "segments_info"}}


def _pixels_of(outline: Any, width: int, height: int) -> NDArray[np.int64]:
    if not outline:
        raise BadImageError("an object has only a box, and would count as background")
    if isinstance(outline, dict):
        return _between(_edges_of_runs(outline, width, height))
    pieces = [_between(_edges_of_polygon(polygon, width, height)) for polygon in outline]
    return pieces[0] if len(pieces) == 1 else np.unique(np.concatenate(pieces))


def _between(edges: Edges) -> NDArray[np.int64]:
    starts, stops = edges[: len(edges) // 2 * 2].reshape(-1, 2).T
    lengths = stops - starts
    pixels: NDArray[np.int64] = np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
    return pixels


def _edges_of_runs(outline: dict[str, Any], width: int, height: int) -> Edges:
    counts = outline["counts"]
    lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    if list(outline["size"]) != [height, width] or lengths.sum() != width * height or lengths.min() < 0:
        raise BadImageError(f"an object's run lengths do not cover {width}×{height}")
    return np.cumsum(lengths)


def _unpacked(text: str) -> list[int]:
    """Each character has five bits, lowest first. From the fourth on, a run is stored less the one two before it."""
    lengths: list[int] = []
    number = bits = 0
    for character in text:
        code = ord(character) - 48
        number, bits = number | (code & 0x1F) << bits, bits + 5
        if not code & 0x20:  # The number ends here, and its highest bit is its sign.
            number -= (1 << bits) if code & 0x10 else 0
            lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
            number = bits = 0
    return lengths


def _edges_of_polygon(polygon: NDArray[np.float64], width: int, height: int) -> Edges:
    """Traces the sides on the finer grid, and notes where they cross the middle of a column."""
    if len(polygon) % 2 or not (np.abs(polygon) < _FARTHEST_PX).all():
        raise BadImageError("a polygon is no list of x and y")
    corners = (_FINER * polygon + 0.5).astype(np.int64).reshape(-1, 2).tolist()
    x, y = np.concatenate([_traced(*side) for side in pairwise([*corners, corners[0]])], axis=1)
    column, remainder = np.divmod(np.minimum(x[:-1], x[1:]) - _FINER // 2, _FINER)
    crosses = (x[:-1] != x[1:]) & (remainder == 0) & (column >= 0) & (column < width)
    row = np.ceil(((np.minimum(y[:-1], y[1:]) + 0.5) / _FINER - 0.5).clip(0, height)).astype(np.int64)
    return np.sort((column * height + row)[crosses])


def _traced(start: list[int], stop: list[int]) -> NDArray[np.int64]:
    """(2, points): x and y. It steps up the longer axis, so that a side has the same points in either direction."""
    along = int(abs(stop[0] - start[0]) < abs(stop[1] - start[1]))
    is_reversed = start[along] > stop[along]
    low, high = (stop, start) if is_reversed else (start, stop)
    steps = np.arange(high[along] - low[along] + 1)
    slope = (high[1 - along] - low[1 - along]) / max(len(steps) - 1, 1)
    points = np.empty((2, len(steps)), np.int64)
    points[along], points[1 - along] = low[along] + steps, low[1 - along] + slope * steps + 0.5
    return points[:, ::-1] if is_reversed else points
