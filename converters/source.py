"""The interface of a source: it lists its samples, and reads any one of them. Everything else is derived from that."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastload.beton.extra_fields import Mask
from fastload.beton.layout import Field
from fastload.converters.raster import Content
from fastload.data.classes import Label

# Tables and records keep their labels under these names.
LABEL_KEYS = ("label", "labels", "fine_label", "cls", "class", "target")
SPLITS = ("train", "val", "test")


class Item(NamedTuple):
    """A sample, or another file of a source. Millions are held at once, so none holds its image."""

    name: str  # This is a unique path within the source, with forward slashes. The order and --val-fraction go by it.
    label: Label = None  # This is the class's name, its place among the source's `classes`, or a LabelSet.
    size: int = 0  # The size is in bytes, and 0 if it is unknown.
    key: Any = None  # This holds whatever `Source.read` needs to find the item.
    # Items of one group, such as a slide's tiles or a photograph's copies, never lie on both sides of a held-out split.
    group: str | None = None
    split: str | None = None  # This is the split that the source itself declares. Without one, it is train.


class Record(NamedTuple):
    """An image with what is learnt only by reading it."""

    image: Content
    label: int | None = None  # If it is None, the item's label counts.
    # From the images' Encoding, this gives a number or a Blob for each of the source's `fields`.
    encode_fields: Callable[[Any], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Details:
    """What the built-in sources say beyond their samples. A new source needs none of it."""

    # These go into the printed plan.
    label_origin: str = "the files"
    meanings: Sequence[str] = ()
    notes: Sequence[str] = ()
    unused_fields: Mapping[str, int] = field(default_factory=dict)  # This counts the samples that have each.
    used_options: Sequence[str] = ()  # The format has its own columns, to which these options were applied.
    # These say where the images lie.
    folder: Path | None = None  # It is set if the items are files of their own, which lie under it by their names.
    is_archive: bool = False
    undecoded: Sequence[str] = ()  # These images lie in a zip that does not say how their names are encoded.
    # With --part, a source need not list what other partitions convert.
    all_shards: Sequence[str] = ()  # If this partition has taken whole shards, these are those of all partitions.
    overlooked: int = 0  # The listing has passed over this many images of other partitions.
    # By field, these say what is lost or doubtful. Reading may add to them, and even a quiet conversion shows them.
    field_warnings: Mapping[str, str] = field(default_factory=dict)


class Source(ABC):
    """`samples` is called once, and may set the attributes as it learns them. Nothing changes them afterwards."""

    name: str  # This continues "Read PATH as ...".
    classes: Sequence[str] = ()  # Without this list, the classes are the labels that occur, sorted.
    fields: Sequence[Field] = ()  # These are stored beside the image and its class.
    masks: Mapping[str, Mask] = {}  # This describes those of the fields that are masks.
    details = Details()

    @abstractmethod
    def samples(self) -> Iterable[Item]:
        """Lists the samples, in any order."""

    @abstractmethod
    def read(self, item: Item) -> Content | Record:
        """Gives an image file's bytes, a Pillow image, or an array with any bands last.

        Several threads call it at once. BadImageError skips the sample. After an OSError it is called again.
        """

    def stamp(self) -> str:
        """It changes when the content does, and a conversion resumes only if it has not. This one always changes."""
        return secrets.token_hex()
