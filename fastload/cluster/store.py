"""torch's TCPStore, without its complaint about addresses that have no host name."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import TCPStore

from fastload.cluster.sockets import Address

# Every rank prints this where there is no reverse DNS. The name is only for torch's own logs.
_HARMLESS = b"hostname of the client socket cannot be retrieved"


def open_store(address: Address, **options: Any) -> TCPStore:
    with without_name_lookup_warning():
        return TCPStore(*address, **options)


@contextmanager
def without_name_lookup_warning() -> Iterator[None]:
    """torch's C++ writes straight to descriptor 2, so that is held back meanwhile. Other lines are passed on."""
    sys.stderr.flush()
    with os.fdopen(os.dup(2), "wb") as stderr, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if _HARMLESS not in line)
