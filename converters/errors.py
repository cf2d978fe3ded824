"""The two ways in which reading a sample fails: a bad image is skipped, and failing storage is tried again."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastload.errors import missing_extra

Result = TypeVar("Result")

WAITS_S = (0.25, 0.5, 1.0, 2.0, 4.0)
UNREADABLE = "cannot be read"  # The reason starts with these words if a file was skipped for an error of its storage.


class BadImageError(Exception):
    """The message is the reason, for the list of skipped files."""


@contextmanager
def needing_extra(what: str, extra: str) -> Iterator[None]:
    """Wraps the import of an optional library. Without the library, only the images that need it are skipped."""
    try:
        yield
    except ImportError:
        raise BadImageError(str(missing_extra(what, extra))) from None


def import_codecs(what: str) -> Any:
    """Files that need it look like any others of their format, so nobody would expect a skip. This stops instead."""
    try:
        import imagecodecs
    except ImportError:
        raise missing_extra(f"Reading {what}", "codecs") from None
    return imagecodecs


class UnreadableError(OSError):
    """The storage kept failing, which says nothing about the image being read."""


def retrying(action: Callable[[], Result], name: object) -> Result:
    """Network disks fail for a moment. `name` is what the action reads."""
    waits = iter(WAITS_S)
    while True:
        try:
            return action()
        except OSError as error:
            if (wait_s := next(waits, None)) is None:
                raise UnreadableError(error.errno, error.strerror or str(error), error.filename or name) from None
            time.sleep(wait_s)
