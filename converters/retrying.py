"""Storage that fails for a moment, as network disks do. Such an error says nothing about the image being read."""

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

WAITS_S = (0.25, 0.5, 1.0, 2.0, 4.0)
UNREADABLE = "cannot be read"  # The reason starts with these words if a file was skipped for an error of its storage.


class UnreadableError(OSError):
    """Reading the source kept failing."""


def retrying(action: Callable[[], Result], name: object) -> Result:
    """`name` is what the action reads."""
    waits = iter(WAITS_S)
    while True:
        try:
            return action()
        except OSError as error:
            if (wait_s := next(waits, None)) is None:
                raise UnreadableError(error.errno, error.strerror or str(error), error.filename or name) from None
            time.sleep(wait_s)
