"""A source's samples once their splits and classes are settled. Everything after the plan works on these."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fastload.beton.extra_fields import Mask
from fastload.beton.layout import Field
from fastload.converters.source import Item, Labelled

if TYPE_CHECKING:
    from fastload.converters.encode.rasters.reading import Content


@dataclass(frozen=True)
class Plan:
    """How a source was understood, in words for the user."""

    layout: str = "a Python data set"
    meanings: Sequence[str] = ()  # Each says what a level of folders, a table or a list means.
    label_origins: Mapping[str, str] = field(default_factory=dict)  # These say where each split's labels came from.
    unused: Sequence[str] = ()  # These name the files and fields that are not stored.


@dataclass(frozen=True)
class Samples:
    """A step that changes a source makes a new one."""

    splits: dict[str, list[Item]]
    # Several threads call this at once. It may raise BadImageError.
    read: Callable[[Item], "Content | Labelled"]
    classes: list[str] = field(default_factory=list)  # A name's index is its class number.
    notes: list[str] = field(default_factory=list)
    stamp: str = ""  # It changes when the content does. A conversion resumes only if it is unchanged.
    plan: Plan = Plan()
    further: list[Field] = field(default_factory=list)  # These fields are stored beside the image and its class.
    masks: dict[str, Mask] = field(default_factory=dict)
    # If a partition of `convert --part` has taken whole shards, these are the names of all partitions' shards.
    all_shards: list[str] = field(default_factory=list)
    overlooked: int = 0  # The listing has passed over this many images of other partitions.
    # By key, these say what is lost or doubtful. Reading may add to them, and even a quiet conversion shows them.
    key_warnings: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None  # It is set if the items are files of their own, which lie under it by their names.

    def items(self) -> Iterator[Item]:
        return chain.from_iterable(self.splits.values())

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])


def name_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8).digest())
