"""A source's samples once their splits and classes are settled. Everything after the plan works on these."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

from fastload.beton.extra_fields import Mask
from fastload.beton.layout import Field, Kind, MultiLabel
from fastload.beton.mask_format import MASK_FIELD, MaskFormat
from fastload.converters.raster import Content
from fastload.converters.source import Item, Record, Source


@dataclass(frozen=True)
class Plan:
    """How a source was understood, in words for the user."""

    layout: str
    meanings: Sequence[str] = ()  # Each says what a level of folders, a table or a list means.
    label_origins: Mapping[str, str] = field(default_factory=dict)  # These say where each split's labels came from.
    unused: Sequence[str] = ()  # These name the files and fields that are not stored.


@dataclass(frozen=True)
class Samples:
    """A step that changes them makes new ones, and leaves their source as it is."""

    source: Source
    stamp: str  # This is the source's stamp at the time of listing.
    splits: dict[str, list[Item]]
    read: Callable[[Item], Content | Record]  # It is the source's own, until files are joined or cut.
    classes: list[str]  # A name's index is its class number.
    plan: Plan
    notes: Sequence[str] = ()
    multi_label: MultiLabel | None = None
    # If the field "mask" holds classes, these say what its numbers mean and how they are stored.
    mask_format: MaskFormat | None = None
    class_mask: Mask | None = None
    unpaired: Sequence[tuple[str, str]] = ()  # These images and masks lack each other. Each comes with the reason.

    @property
    def fields(self) -> Sequence[Field]:
        is_added = self.class_mask and MASK_FIELD not in self.source.masks
        return [*self.source.fields, Field(MASK_FIELD, Kind.BYTES)] if is_added else self.source.fields

    @property
    def masks(self) -> Mapping[str, Mask]:
        return {**self.source.masks, MASK_FIELD: self.class_mask} if self.class_mask else self.source.masks

    def record(self, item: Item) -> Record:
        return found if isinstance(found := self.read(item), Record) else Record(found)

    def items(self) -> Iterator[Item]:
        return chain.from_iterable(self.splits.values())

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])


def name_hash(name: str) -> int:
    """The samples are stored, and surveyed, in the order of this hash."""
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest())
