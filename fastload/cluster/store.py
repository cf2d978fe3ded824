"""torch's TCPStore, without its complaint about addresses that have no host name."""

import os
import sys
import tempfile
from typing import Any

from torch.distributed import TCPStore

from fastload.cluster.links import Address

# Every rank prints this where there is no reverse DNS. The name is only for torch's own logs.
_HARMLESS = b"hostname of the client socket cannot be retrieved"


def open_store(address: Address, **options: Any) -> TCPStore:
    """torch's C++ writes straight to descriptor 2, so that is held back for the call. Other lines are passed on."""
    sys.stderr.flush()
    with os.fdopen(os.dup(2), "wb") as stderr, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            return TCPStore(*address, **options)
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if _HARMLESS not in line)
