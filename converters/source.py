"""What every source of images boils down to: named splits of items that can be read in any order."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fastload.beton.further import Mask
from fastload.beton.layout import Field
from fastload.errors import FastloadError, missing_extra

if TYPE_CHECKING:
    from fastload.converters.encode.rasters.reading import Content

# Tables and records keep their labels under these names.
LABEL_KEYS = ("label", "labels", "fine_label", "cls", "class", "target")
SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_JUNK = {"thumbs.db", "desktop.ini", "__macosx", "lost+found", "@eadir"}
# Files with these suffixes commonly lie beside images. Any other file is tried as an image, whatever its name.
_COMPANIONS = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".cls", ".html", ".pdf", ".xmp"),
    *(".py", ".sh", ".ipynb", ".log", ".mat", ".npy", ".beton", ".partial", ".journal", ".zip", ".tar", ".gz"),
    *(".mp4", ".mov", ".avi", ".mkv", ".aae", ".tgz", ".parquet", ".pt", ".pth", ".pkl", ".npz", ".h5", ".db"),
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


@dataclass
class Source:
    splits: dict[str, list[Item]]
    # Several threads call this at once. It may raise BadImageError.
    read: Callable[[Item], "Content | Labelled"]
    classes: list[str] = field(default_factory=list)  # A name's index is its class number.
    notes: list[str] = field(default_factory=list)  # These tell the user how the source was understood.
    stamp: str = ""  # It changes when the content does. A conversion resumes only if it is unchanged.
    layout: str = "a Python data set"  # This tells the user what the source was recognised as.
    label_origins: dict[str, str] = field(default_factory=dict)  # This says where each split's labels came from.
    others: list[Item] = field(default_factory=list)  # These files are not samples, and have not been used.
    read_other: Callable[[Item], bytes] = lambda _: b""
    unused_fields: Counter[str] = field(default_factory=Counter)  # This counts the samples that have each unused field.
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


def split_named(name: str) -> str | None:
    """Gives the split that a name stands for. The name may end with a year, as COCO's train2017 does."""
    return _SPLIT_NAMES.get(re.sub(r"[-_]?(19|20)\d\d$", "", name.lower()))


def split_in(name: str) -> str | None:
    """The split that a file's path mentions last, as in "imagenet-train-0001.tar"."""
    return next(filter(None, map(split_named, reversed(re.findall("[A-Za-z]+", name)))), None)


def split_among(name: str, all_names: list[str]) -> str:
    """A shard's split. One without a split's name beside others that have one may be held-out data."""
    if split_in(name) is None and any(map(split_in, all_names)):
        raise FastloadError(
            f"Other files name their split, but {name} does not. Put train, val or test in its name, or move it away."
        )
    return split_in(name) or "train"


def in_split_order(splits: dict[str, list[Item]]) -> dict[str, list[Item]]:
    return {name: splits[name] for name in SPLITS if splits.get(name)}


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
