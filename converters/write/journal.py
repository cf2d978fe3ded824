"""What became of each item so far, so that an interrupted conversion continues where it stopped.

Nothing is flushed to disk on the way: on resuming, every image is checked against its checksum instead.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from fastload.beton.writer import ImageInfo

# An outcome is either the stored image, whether it was copied and the remarks on it, or the reason why it was skipped.
Outcome = tuple[ImageInfo, bool, Sequence[str]] | str


class Journal:
    def __init__(self, path: Path, identity: str) -> None:
        self.path = path
        self._header = f"{identity}\n".encode()
        self._buffer = bytearray()

    def is_resumable(self) -> bool:
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            return file.read(len(self._header)) == self._header

    def replay(self) -> Iterator[Outcome]:
        if not self.is_resumable():
            return
        with self.path.open("rb") as file:
            file.readline()
            for line in file:
                try:
                    entry = json.loads(line if line.endswith(b"\n") else b"")
                    outcome = entry if isinstance(entry, str) else (ImageInfo(*entry[0]), entry[1], entry[2])
                except (ValueError, TypeError, LookupError):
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

    def append(self, outcome: Outcome) -> None:
        self._buffer += f"{json.dumps(outcome)}\n".encode()
        if len(self._buffer) > 2048:
            self.flush()

    def flush(self) -> None:
        lines, self._buffer = self._buffer, bytearray()
        with self.path.open("ab") as file:
            file.write(lines)
