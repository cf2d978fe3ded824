"""The list of a converted folder's parts. docs/formats.md describes it.

A folder without one is a data set of one part for each split: `train.beton`, `val.beton` and `test.beton`. A selection
lies in a file of the same name, so that a release which knows no selections refuses it by its version.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt, ValidationError, model_validator

from fastload.beton.layout import Field, Kind
from fastload.beton.mask_format import MaskFormat
from fastload.beton.pixels import RGB, PixelFormat
from fastload.beton.provenance import Provenance
from fastload.data.classes import join_classes
from fastload.data.facts import PartFacts, Stored
from fastload.data.selection import Selection
from fastload.errors import FastloadError
from fastload.storage import folders
from fastload.storage.remote_file import PARALLEL_REQUESTS
from fastload.storage.urls import Location
from fastload.wording import examples, option

VERSION = 4  # A list is written as version 2 unless it needs 3. A selection has version 4.
FILE_NAME = "fastload.json"
MOST_PARTITIONS = 99_999
_PARTITION_NAME = re.compile(r"part-(\d{5})-of-(\d{5})\.json")
_RESTORE = "Copy it again from where the data set was converted."


class FieldType(Stored):
    name: str
    kind: Kind
    shape: tuple[NonNegativeInt, ...] | None = None
    element: str | None = None
    is_packed: bool = False

    @classmethod
    def of(cls, field: Field) -> Self:
        shape, element = (field.array[0], field.array[1].str) if field.array else (None, None)
        return cls(name=field.name, kind=field.kind, shape=shape, element=element, is_packed=field.is_packed)

    @model_validator(mode="after")
    def _arrays_are_plain(self) -> Self:
        if self.kind in (Kind.ARRAY, Kind.TENSOR) and not re.fullmatch(r"[<>|=][biufcSU]\d+", self.element or ""):
            raise ValueError("an array needs a plain element type")
        return self

    @property
    def field(self) -> Field:
        array = (self.shape or (), np.dtype(self.element)) if self.element else None
        return Field(self.name, self.kind, array, self.is_packed)


class Manifest(Stored):
    classes: tuple[str, ...]
    fields: tuple[FieldType, ...]  # All parts have these, but see `PartFacts.own_fields`.
    splits: dict[str, tuple[PartFacts, ...]]
    # These are the first part's. Its statistics stand for all.
    pixels: Annotated[PixelFormat, BeforeValidator(lambda given: PixelFormat.of(**dict(given)))] = RGB
    # The machines of one `convert --part` all write the same digest of the options that they were given.
    conversion: str = ""
    seen: NonNegativeInt = 0  # A partition's machine saw this many images in the whole source.
    provenance: Provenance | None = None  # Version 2 adds this.
    mask_format: MaskFormat | None = None  # Version 3 adds this.

    @model_validator(mode="after")
    def _parts_are_described(self) -> Self:
        names = {field.name for field in self.fields}
        for part in self.parts:
            if (part.samples and part.fields.keys() != names) or len(part.page_checksums) != 8 * part.pages:
                raise ValueError(f"{part.file} is not described in full")
        return self

    @property
    def parts(self) -> list[PartFacts]:
        return [part for parts in self.splits.values() for part in parts]

    def encode(self) -> bytes:
        content = json.loads(json.dumps(self.model_dump(exclude_defaults=True)))
        version = 3 if self.mask_format or any(part.multi_label for part in self.parts) else 2
        return json.dumps({"version": version, "checksum": _checksum(content), **content}).encode()


def partition_name(number: int, count: int) -> str:
    return f"part-{number:05}-of-{count:05}"


def partitions_in(folder: Location) -> dict[int, set[int]]:
    """For each N, the K for which `convert --part K/N` has finished there."""
    found: dict[int, set[int]] = {}
    for match in filter(None, map(_PARTITION_NAME.fullmatch, folders.names_in(folder))):
        found.setdefault(int(match[2]), set()).add(int(match[1]))
    return found


def missing_partitions(present: set[int], count: int) -> list[int]:
    return [number for number in range(1, count + 1) if number not in present]


def encode_selection(selection: Selection) -> bytes:
    """The base comes first and on lines of its own, since users may edit it. The checksum leaves it out."""
    content = json.loads(json.dumps(selection.model_dump(exclude_defaults=True, exclude={"base"})))
    head = {"version": 4, "base": selection.base, "checksum": _checksum(content)}
    return json.dumps(head | content, indent=1).encode()


def is_selection(folder: Location) -> bool:
    """A list beside betons is not read, so a conversion can replace one that is damaged."""
    names = folders.visible_names_in(folder)
    is_alone = FILE_NAME in names and not any(name.endswith(".beton") for name in names)
    return is_alone and isinstance(read_any(folder / FILE_NAME), Selection)


def read(file: Location) -> Manifest | None:
    if isinstance(listed := read_any(file), Selection):
        raise FastloadError(f"{file.parent} is a selection, which has no parts of its own. Name its base.")
    return listed


def read_any(file: Location) -> Manifest | Selection | None:
    if (text := folders.read_if_present(file)) is None:
        return None
    try:
        content = json.loads(text)
        version, checksum = content.pop("version"), content.pop("checksum")
        if version > VERSION:
            raise FastloadError(f"{file} has version {version}. Upgrade fastload to read it.")
        base = {"base": content.pop("base", None)} if version == 4 else {}
        if checksum != _checksum(content):
            raise FastloadError(f"{file} was edited or is damaged: it fails its checksum. {_RESTORE}")
        return _selection_in(file, content | base) if base else Manifest.model_validate(content)
    except json.JSONDecodeError as error:
        raise FastloadError(
            f"{file} is damaged, or is not a list of parts that fastload wrote: line {error.lineno} is not JSON. Mend "
            f"that line if you have edited it. Otherwise, {_RESTORE.lower()}"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise FastloadError(f"{file} is damaged, or is not a list of parts that fastload wrote. {_RESTORE}") from None


def from_partitions(folder: Location) -> Manifest | None:
    """Joins what the machines of `convert --part` have written. None if there is no such partition."""
    partitions = read_partitions(folder)
    return join(partitions, folder) if partitions else None


def read_partitions(folder: Location) -> list[Manifest]:
    """It raises if some are missing."""
    partitions = partitions_in(folder)
    if not partitions:
        return []
    if len(partitions) > 1:
        counts = " and into ".join(map(str, sorted(partitions)))
        raise FastloadError(f"{folder} holds conversions into {counts} parts. Delete the files of all but one.")
    [(count, present)] = partitions.items()
    if missing := missing_partitions(present, count):
        noun, verb = ("part", "is") if len(missing) == 1 else ("parts", "are")
        raise FastloadError(
            f"{folder} is not complete: {noun} {examples(missing, 10)} of {count:,} {verb} missing. Wait for its "
            f"conversion, or run `fastload convert` with {option('part', f'{missing[0]}/{count}')} again."
        )
    class_lists: dict[tuple[str, ...], tuple[str, ...]] = {}

    def read_partition(number: int) -> Manifest:
        if (partition := read(file := folder / f"{partition_name(number, count)}.json")) is None:
            raise FastloadError(f"{file} has just been deleted. Convert that part again.")
        # Thousands of partitions each repeat the classes, so equal lists are held once.
        return partition.model_copy(update={"classes": class_lists.setdefault(partition.classes, partition.classes)})

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
        return list(threads.map(read_partition, range(1, count + 1)))


def join(partitions: Sequence[Manifest], folder: Location) -> Manifest:
    # A partition without images has seen no pixels.
    first_number, first = next((pair for pair in enumerate(partitions, 1) if pair[1].parts), (1, partitions[0]))
    for number, partition in enumerate(partitions, 1):
        both = f"Parts {first_number} and {number} of {folder}"
        if partition.parts and not partition.pixels.is_like(first.pixels):
            raise FastloadError(
                f"{both} hold {first.pixels}, and {partition.pixels}. Convert them again with "
                f"{option('overwrite', True)}, and say which you want with {option('pixels')} and "
                f"{option('band_names')}."
            )
        is_alike = (partition.fields, partition.mask_format) == (first.fields, first.mask_format)
        if partition.conversion != first.conversion or (partition.parts and not is_alike):
            raise FastloadError(
                f"{both} were converted with different options, or from different sources. Convert the wrong one "
                f"again, with {option('overwrite', True)}."
            )
    # Shards that hold their own labels may each lack some classes. Sorting gives the numbers of a plain conversion.
    lists = {id(partition.classes): partition.classes for partition in partitions}
    classes: Sequence[str] = max(lists.values(), key=len)
    if any(own != classes[: len(own)] for own in lists.values()):
        names = set[str]().union(*lists.values())
        are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
        classes = sorted(sorted(names), key=int) if are_numbers else sorted(names)
    numbers = {key: join_classes(classes, own)[1] for key, own in lists.items()}
    splits: dict[str, list[PartFacts]] = {}
    for partition in partitions:
        for split, parts in partition.splits.items():
            renumbered = {"class_numbers": numbers[id(partition.classes)], "known_classes": len(classes)}
            splits.setdefault(split, []).extend(part.model_copy(update=renumbered) for part in parts)
    return first.model_copy(update={"classes": tuple(classes), "splits": {k: tuple(v) for k, v in splits.items()}})


def _selection_in(file: Location, content: dict[str, Any]) -> Selection:
    try:
        return Selection.model_validate(content)
    except ValidationError as error:
        if error.errors()[0]["loc"][0] == "base":
            raise FastloadError(f'In {file}, "base" must be a path or a URL, or a list of these. Mend it.') from None
        raise


def _checksum(content: dict[str, Any]) -> str:
    """Checksums the list's values, not its text, so that another layout or encoding of the same JSON passes."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
