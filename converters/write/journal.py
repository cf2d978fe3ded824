"""What became of each item so far, so that an interrupted conversion continues where it stopped.

Nothing is flushed to disk on the way: on resuming, every image is checked against its checksum instead.
"""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fastload.beton.writer import ImageInfo
from fastload.converters.encode.images import Prepared

_BUFFERED_BYTES = 4096


class Journal:
    def __init__(self, path: Path, identity: str) -> None:
        self.path = path
        self._header = f"{identity}\n".encode()
        self._buffer = bytearray()

    def replay(self) -> Iterator[Prepared | str]:
        """Gives each stored image without its bytes, and for each skipped one the reason."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            if file.readline() != self._header:
                return
            for line in file:
                try:
                    entry = json.loads(line if line.endswith(b"\n") else b"")
                    outcome = entry if isinstance(entry, str) else _stored_image(*entry)
                except (ValueError, TypeError):
                    # The earlier run was interrupted in the middle of this line.
                    return
                yield outcome

    def start_appending(self, after: int) -> None:
        """Forgets all but the first `after` outcomes."""
        if not after:
            self.path.write_bytes(self._header)
            return
        with self.path.open("r+b") as file:
            file.truncate(sum(map(len, islice(file, 1 + after))))

    def append(self, outcome: Prepared | str) -> None:
        if isinstance(outcome, str):
            line = json.dumps(outcome)
        else:  # This is JSON too. For tiny images, `json.dumps` would take a noticeable share of the time.
            label = "null" if outcome.label is None else outcome.label
            remarks = json.dumps(outcome.remarks) if outcome.remarks else "[]"
            line = f'[{list(map(int, outcome.info))}, {outcome.copied:d}, {label}, {remarks}, "{outcome.digest.hex()}"]'
        self._buffer += f"{line}\n".encode()
        if len(self._buffer) > _BUFFERED_BYTES:
            self.flush()

    def flush(self) -> None:
        lines, self._buffer = self._buffer, bytearray()
        with self.path.open("ab") as file:
            file.write(lines)


def _stored_image(info: list[int], copied: bool, label: int | None, remarks: list[str], digest: str) -> Prepared:
    return Prepared(b"", ImageInfo(*info), copied, label, remarks=tuple(remarks), digest=bytes.fromhex(digest))
