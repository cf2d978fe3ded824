"""Telling which of a source's images a data set already holds.

An image is held if one of the same path and the same picture is. Paths alone would not do, because cameras and Python
data sets number every batch from the start again. A path also matches one that it ends, since the source may now be a
folder inside the earlier one, or the folder around it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastload.beton import layout
from fastload.beton.reader import Beton, decode_image
from fastload.converters.encode.images import Prepared
from fastload.converters.encode.parallel import prepare_all
from fastload.converters.source import Item, Source
from fastload.converters.write import splits
from fastload.converters.write.output import Options
from fastload.data.parts import Part

# Comparing pictures costs as much as converting them. So if this many of the doubtful ones are all held, the others are
# taken to be held too.
_PROBED = 256
# Two pictures are the same if their thumbnails of this side differ by no more than other settings of `convert` explain.
_THUMBNAIL_SIDE, _MOST_DIFFERENCE = 16, 12


class Namesake(NamedTuple):
    part: int
    place: int


def keep_only_new(source: Source, parts: Sequence[Part], options: Options) -> tuple[int, int]:
    """Returns how many images were held, and how many of the new ones have the path of another that is held."""
    items = {item.name: item for split in source.splits.values() for item in split}
    held, doubtful = _by_name_and_size(items, parts)
    probed = splits.shuffled([items[name] for name in doubtful])[:_PROBED]
    different = _different(source, probed, doubtful, parts, options)
    if different and len(doubtful) > len(probed):
        different = _different(source, [items[name] for name in doubtful], doubtful, parts, options)
    held |= doubtful.keys() - different
    if any(
        item.group for item in items.values()
    ):  # A further tile of a slide that is held might end up in another split.
        group_of = {name: item.group or name for name, item in items.items()}.__getitem__
        groups = set(map(group_of, held)) - set(map(group_of, different))
        held |= {name for name in items if group_of(name) in groups}
    source.splits = {name: [item for item in split if item.name not in held] for name, split in source.splits.items()}
    return len(held), len(different)


def _by_name_and_size(items: dict[str, Item], parts: Sequence[Part]) -> tuple[set[str], dict[str, list[Namesake]]]:
    """Sorts the images by whether the data set holds them, as far as names and sizes tell.

    A JPEG that was copied still has its file's size, which is proof enough. Any other image with a known name is
    doubtful.
    """
    held, doubtful = set[str](), defaultdict[str, list[Namesake]](list)
    from_inner_folder = defaultdict[str, list[str]](list)  # These are the items' names, without their first folder.
    for name in items:
        from_inner_folder[name.partition("/")[2]].append(name)
    for number, part in enumerate(parts):
        beton = part.whole()
        is_jpeg = beton.structure.rows["image"]["mode"] == layout.JPEG
        sizes = np.where(is_jpeg, beton.structure.lengths["image"].astype(np.int64), -1).tolist()
        for place, stored in enumerate(beton.sources()):
            if stored in items and items[stored].size == sizes[place]:
                held.add(stored)
            elif stored:
                for name in [*filter(items.__contains__, _endings(stored)), *from_inner_folder.get(stored, ())]:
                    doubtful[name].append(Namesake(number, place))
    return held, {name: namesakes for name, namesakes in doubtful.items() if name not in held}


def _endings(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _different(
    source: Source, items: list[Item], namesakes: dict[str, list[Namesake]], parts: Sequence[Part], options: Options
) -> set[str]:
    """Picks the doubtful images whose pictures differ from the stored ones.

    An image that can no longer be read counts as held.
    """
    items = sorted(items, key=lambda item: namesakes[item.name])  # Then few parts need to be open at a time.
    opened: dict[int, Beton] = {}
    different = set()
    with closing(prepare_all(source, items, options.encoding, options.workers, skips_unreadable=True)) as results:
        for item, result in zip(items, results, strict=True):
            opened = {n: opened[n] if n in opened else parts[n].whole() for n, _ in namesakes[item.name]}
            pairs = ((opened[number], place) for number, place in namesakes[item.name])
            if isinstance(result, Prepared) and not any(_is_same(result, *pair) for pair in pairs):
                different.add(item.name)
    return different


def _is_same(new: Prepared, beton: Beton, place: int) -> bool:
    length, slot = beton.structure.lengths["image"][place], beton.structure.rows["image"][place]
    if length == new.info.length and beton.stored_bytes("image", place).tobytes() == new.stored:
        return True
    if new.info.mode == slot["mode"] == layout.RAW and (new.info.width, new.info.height) == (
        slot["width"],
        slot["height"],
    ):
        return False  # Neither has lost anything, so their bytes would be equal.
    pixels = decode_image(np.frombuffer(new.stored, np.uint8), *new.info[:3])
    if new.info.mode == layout.PACKED:  # Another version of the compressor may have packed the same values.
        return np.array_equal(pixels, beton.value("image", place), equal_nan=True)
    return bool(np.abs(_thumbnail(pixels) - _thumbnail(beton.value("image", place))).max() <= _MOST_DIFFERENCE)


def _thumbnail(pixels: NDArray[np.uint8]) -> NDArray[Any]:
    """Makes a small grey copy to compare. It is grey because JPEG keeps colours only coarsely."""
    return np.asarray(
        Image.fromarray(pixels).convert("L").resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR), int
    )
