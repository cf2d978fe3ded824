"""What every source of images boils down to: named splits of items that can be read in any order."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fastload.beton.extra_fields import Mask
from fastload.beton.layout import Field
from fastload.errors import missing_extra

if TYPE_CHECKING:
    from fastload.converters.encode.rasters.reading import Content

# Tables and records keep their labels under these names.
LABEL_KEYS = ("label", "labels", "fine_label", "cls", "class", "target")
SPLITS = ("train", "val", "test")
_JUNK = {"thumbs.db", "desktop.ini", "__macosx", "lost+found", "@eadir"}
# Files with these suffixes commonly lie beside images. Any other file is tried as an image, whatever its name.
_COMPANIONS = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".cls", ".html", ".pdf", ".xmp"),
    *(".py", ".sh", ".ipynb", ".log", ".mat", ".npy", ".beton", ".partial", ".journal", ".zip", ".tar", ".gz"),
    *(".mp4", ".mov", ".avi", ".mkv", ".aae", ".tgz", ".parquet", ".pt", ".pth", ".pkl", ".npz", ".h5", ".db"),
    *(".xlsx", ".xls", ".ods", ".docx", ".lst", ".list"),
}
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|p[pgb]m|jp2|jxl|hei[cf]|dcm|svs|ndpi)$", re.IGNORECASE
)
HEAD_BYTES = 32
MAX_FILE_BYTES = 4 << 30


class BadImageError(Exception):
    """The message is the reason, for the list of skipped files."""


@contextmanager
def needing_extra(what: str, extra: str) -> Iterator[None]:
    """Wraps the import of an optional library. Without the library, only the images that need it are skipped."""
    try:
        yield
    except ImportError:
        raise BadImageError(str(missing_extra(what, extra))) from None


class Item(NamedTuple):
    name: str  # This is the path within the source, with forward slashes.
    label: str | int | None  # This is the class's name, or its number if the source numbers its classes.
    size: int  # The size is in bytes, and 0 if it is unknown.
    key: Any = None  # This holds whatever the source needs to find the item.
    # Items of one group, such as a slide's tiles or a photograph's copies, never lie on both sides of a held-out split.
    group: str | None = None


class Labelled(NamedTuple):
    """An image with its label, from a source that learns an item's label only by reading it."""

    content: "Content"
    label: int
    # From the images' Encoding, this gives the sample's further fields as the writer takes them.
    encode_further: Callable[[Any], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Plan:
    """How a source was understood, in words for the user."""

    layout: str = "a Python data set"
    meanings: Sequence[str] = ()  # Each says what a level of folders, a table or a list means.
    label_origins: Mapping[str, str] = field(default_factory=dict)  # These say where each split's labels came from.
    unused: Sequence[str] = ()  # These name the files and fields that are not stored.


@dataclass(frozen=True)
class Source:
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
    # If a share of `convert --part` has taken whole shards, these are the names of all shares' shards.
    all_shards: list[str] = field(default_factory=list)
    overlooked: int = 0  # The listing has passed over this many images of other shares.
    # By key, these say what is lost or doubtful. Reading may add to them, and even a quiet conversion shows them.
    key_warnings: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None  # It is set if the items are files of their own, which lie under it by their names.

    def items(self) -> Iterator[Item]:
        return chain.from_iterable(self.splits.values())

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])


def is_junk(name: str) -> bool:
    """Hidden files and folders, and what operating systems leave behind."""
    return name.startswith(".") or name.lower() in _JUNK


def may_be_image(name: str, head: Callable[[], bytes]) -> bool:
    """Whether to try a file as an image.

    A name such as notes.txt excludes it only if its first bytes are no image's either.
    """
    if os.path.splitext(name)[1].lower() not in _COMPANIONS and name.upper() not in ("LICENSE", "README"):  # noqa: PTH122
        return True
    return has_image_signature(head())


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def has_image_signature(start: bytes) -> bool:
    signatures = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
    bitmap = start.startswith(b"BM") and start[6:10] == bytes(4)
    return start.startswith(signatures) or bitmap or start[8:12] in (b"WEBP", b"avif")


def examples(names: Iterable[object], shown: int = 3) -> str:
    names = list(names)
    return ", ".join(map(str, names[:shown])) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
