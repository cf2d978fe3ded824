"""A selection: a data set that holds no image, and names the kept samples of its base. docs/formats.md describes it.

Its sources have the base's own parts, each with a bit for every sample. `DataSet.locate` turns an index into a place
in a beton, so nothing that reads samples needs to know of selections.
"""

import base64
import os
import posixpath
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, NonNegativeInt

from fastload.beton.layout import Kind
from fastload.beton.mask_format import MaskFormat
from fastload.data.classes import join_classes
from fastload.data.data_set import Source
from fastload.data.facts import Stored
from fastload.data.parts import Part
from fastload.storage.urls import Location, Url, location_of


class KeptField(Stored):
    """These replace the part's own `FieldFacts`. Its extremes stay, since every page of the index is held to them."""

    total_bytes: NonNegativeInt = 0
    highest: int = -1


class KeptSamples(Stored):
    """What a selection keeps of one part."""

    bits: str  # Each sample has one, the lowest of a byte first. They are in zlib and then in base64.
    fields: dict[str, KeptField]
    mask_pixels: tuple[NonNegativeInt, ...] = ()

    @classmethod
    def of(cls, part: Part, places: NDArray[np.int64], mask_pixels: Sequence[int]) -> Self:
        is_kept = np.zeros(part.facts.samples, bool)
        is_kept[places] = True
        structure, fields = part.whole().structure, {}
        for name, field in structure.fields.items():
            fields[name] = KeptField(
                total_bytes=int(structure.lengths[name][places].sum(dtype=np.int64)) if field.has_blob else 0,
                highest=int(structure.rows[name][places].max(initial=-1)) if field.kind == Kind.INT else -1,
            )
        bits = base64.b64encode(zlib.compress(np.packbits(is_kept, bitorder="little").tobytes())).decode()
        return cls(bits=bits, fields=fields, mask_pixels=tuple(mask_pixels))

    def applied_to(self, part: Part) -> Part:
        fields = {name: own.model_copy(update=dict(self.fields[name])) for name, own in part.facts.fields.items()}
        facts = part.facts.model_copy(update={"fields": fields, "mask_pixels": self.mask_pixels})
        return replace(part, facts=facts, kept=zlib.decompress(base64.b64decode(self.bits)))


class SelectedSplit(Stored):
    fingerprint: str  # The base's split had this when the selection was made.
    parts: tuple[KeptSamples | None, ...]  # None keeps a whole part.
    # Appending may give the base further classes, so these are stored.
    classes: tuple[str, ...] = ()
    mask_format: MaskFormat | None = None
    drops_classes: bool = False

    def applied_to(self, base: Source, folder: Location) -> Source:
        """`base` must be as it was when the selection was made. `folder` is the selection's."""
        parts = [kept.applied_to(part) if kept else part for kept, part in zip(self.parts, base.parts, strict=True)]
        if self.drops_classes:
            numbers = join_classes(self.classes, base.class_names)[1] or range(len(base.class_names))
            kept_numbers = tuple(number if number < len(self.classes) else -1 for number in numbers)
            parts = [_renumbered(part, kept_numbers, len(self.classes)) for part in parts]
        return Source(folder, tuple(parts), self.classes, base.pixels, self.mask_format, base, self.drops_classes)


class Selection(Stored):
    # These are the places where the base may lie. Users may edit them, since the fingerprints vouch for the data.
    base: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
        Field(min_length=1),
    ]
    splits: dict[str, SelectedSplit]

    def places_of_base(self, folder: Location) -> list[Location]:
        """Lists them in the order in which they are tried. A relative one counts from the selection's `folder`."""
        return list(dict.fromkeys(place for name in self.base if (place := _seen_from(folder, name))))


def names_of_base(base: Location, folder: Location) -> tuple[str, ...]:
    """The relative name holds if both move together, and the absolute one if only the selection does."""
    if isinstance(base, Path):
        absolute = str(base.resolve())
        return (os.path.relpath(absolute, folder.resolve()), absolute) if isinstance(folder, Path) else (absolute,)
    if isinstance(folder, Url) and (folder.scheme, folder.host) == (base.scheme, base.host):
        return posixpath.relpath(f"/{base.key}", f"/{folder.key}"), str(base)
    return (str(base),)


def _seen_from(folder: Location, name: str) -> Location | None:
    """It is None for a relative name that leads out of a bucket, a web server or a repository."""
    place = location_of(name)
    if isinstance(place, Url):
        return place
    place = place.expanduser() if name.startswith("~/") else place
    if isinstance(folder, Path):
        return Path(os.path.realpath(folder / place))
    if place.is_absolute():
        return place
    for step in place.parts:
        if step == ".." and not (folder.path_in_repository if folder.repository else folder.key):
            return None
        folder = folder.parent if step == ".." else folder / step
    return folder


def _renumbered(part: Part, numbers: tuple[int, ...], classes: int) -> Part:
    """`numbers` map the base's classes to the selection's, or to -1."""
    in_base, fields = part.facts.class_numbers, dict(part.facts.fields)
    if (label := part.label_field) in fields and fields[label].highest >= 0:
        fields[label] = fields[label].model_copy(update={"highest": classes - 1})
    own = numbers if in_base is None else tuple(numbers[number] for number in in_base)
    return replace(part, facts=part.facts.model_copy(update={"class_numbers": own, "fields": fields}))
