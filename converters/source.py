"""What every source of images boils down to: named splits of items that can be read in any order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from fastload.errors import missing_extra

if TYPE_CHECKING:
    from fastload.converters.encode.rasters.reading import Content

# Tables and records keep their labels under these names.
LABEL_KEYS = ("label", "labels", "fine_label", "cls", "class", "target")
SPLITS = ("train", "val", "test")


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
