"""Reading every mask once before anything is written, since what a value means can depend on all the others."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fastload.converters.encode.images import reading_errors
from fastload.converters.encode.parallel import in_order
from fastload.converters.errors import BadImageError, UnreadableError, retrying
from fastload.converters.masks import values
from fastload.converters.masks.mask_images import MaskImage
from fastload.converters.source import Item
from fastload.terminal import progress

_STRIP_PIXELS = 1 << 24
WHITES = (255, 65_535)


class _Seen(NamedTuple):
    values: set[int]
    solid: set[int]
    colours: dict[int, int] | None  # With a palette, each index that occurs has its colour.
    no_data: int | None


@dataclass
class Tally:
    """The values that occur, if all masks are read in one way."""

    masks: Counter[int] = field(default_factory=Counter)  # This counts the masks that have each.
    first_in: dict[int, str] = field(default_factory=dict)
    # These fill two pixels by two somewhere, which the blends along a blurred edge do not.
    solid: set[int] = field(default_factory=set)
    # If true, some mask has white beside a value other than 0, so white is not just how objects were saved in some.
    has_white_beside_a_class: bool = False

    def add(self, name: str, own: set[int], solid: set[int]) -> None:
        self.masks.update(own)
        self.first_in |= dict.fromkeys(own - self.first_in.keys(), name)
        self.solid |= solid
        self.has_white_beside_a_class |= max(own) in WHITES and len(own - {0}) > 1


@dataclass
class Survey:
    by_index: Tally = field(default_factory=Tally)
    by_colour: Tally = field(default_factory=Tally)  # It differs only where a mask has a palette.
    palette: dict[int, int] = field(default_factory=dict)
    # If set, this is an index that has two colours, and the mask that has the second.
    palette_conflict: tuple[int, str] | None = None
    has_plain_masks: bool = False  # If true, some mask has no palette.
    no_data: set[int] = field(default_factory=set)
    problem: str = ""  # This says why the first unusable mask is so.

    def add(self, name: str, seen: _Seen) -> None:
        colours = seen.colours or {}
        self.by_index.add(name, seen.values, seen.solid)
        self.by_colour.add(name, *({colours.get(value, value) for value in own} for own in (seen.values, seen.solid)))
        for index, colour in sorted(colours.items()):
            if self.palette.setdefault(index, colour) != colour:
                self.palette_conflict = self.palette_conflict or (index, name)
        self.has_plain_masks |= seen.colours is None
        self.no_data |= seen.values & {seen.no_data}


def survey(
    items: Sequence[Item],
    open_mask: Callable[[Item, ExitStack], MaskImage],
    name_of: Callable[[Item], str],
    workers: int,
    skips_unreadable: bool,
    visible: bool,
) -> Survey:
    def attempt(item: Item) -> _Seen:
        with reading_errors(), ExitStack() as cleanup:
            return _look_at(open_mask(item, cleanup))

    def look(item: Item) -> _Seen | str:
        try:
            return attempt(item) if skips_unreadable else retrying(lambda: attempt(item), name_of(item))
        except UnreadableError:
            raise
        except (BadImageError, OSError) as error:  # Converting it will list it with the reason.
            return str(error)

    found, results = Survey(), in_order(look, items, workers)
    with closing(results), progress(len(items), visible=visible, passing=True) as show:
        for done, (item, seen) in enumerate(zip(items, results, strict=True)):
            if isinstance(seen, str):
                found.problem = found.problem or f"{name_of(item)}: {seen}"
            else:
                found.add(name_of(item), seen)
            if done % 64 == 0:
                show(done, f"Reading the masks: {done:,}/{len(items):,}")
    return found


def _look_at(mask: MaskImage) -> _Seen:
    (width, height), own, solid = mask.frame.size, set[int](), set[int]()
    step = max(_STRIP_PIXELS // width, 2)
    for top in range(0, height, step):
        strip = mask.rows(top, min(top + step, height))
        own.update(np.unique(values.runs_of(strip)[0]).tolist())
        if own != solid:
            corner = strip[:-1, :-1]
            filled = corner[(corner == strip[1:, :-1]) & (corner == strip[:-1, 1:]) & (corner == strip[1:, 1:])]
            solid.update(np.unique(values.runs_of(filled)[0]).tolist() if filled.size else ())
    colours = None if mask.palette is None else {index: int(mask.palette[index]) for index in own}
    return _Seen(own, solid, colours, mask.no_data)
