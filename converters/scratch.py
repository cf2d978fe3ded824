"""Disk space for sources that can only be read from start to end, while shuffling needs them in any order."""

import errno
import os
import shutil
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from fastload.errors import FastloadError
from fastload.files import make_output_folder
from fastload.wording import format_bytes, option


class Span(NamedTuple):
    path: str
    offset: int
    size: int

    def read(self, most: int | None = None) -> bytes:
        # The file is opened for each read, since there may be more shards than a process may hold open.
        with open(self.path, "rb") as file:  # noqa: PTH123
            file.seek(self.offset)
            wanted = self.size if most is None else min(most, self.size)
            if len(content := file.read(wanted)) < wanted:
                raise OSError(errno.EIO, "it has been cut short", self.path)
            return content


class Scratch:
    """One nameless file beside the output, which the system frees however the process ends."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._file: IO[bytes] | None = None
        self._keeping = threading.Lock()

    def reserve(self, size: int, what: str) -> str:
        """Checks that there is room, and returns a sentence for the user."""
        make_output_folder(self._folder)
        sentence = f"Shuffling {what} needs about {format_bytes(size)} of scratch space in {self._folder} until the end"
        if size > (free := shutil.disk_usage(self._folder).free):
            raise FastloadError(
                f"{sentence}, but {format_bytes(free)} are free. Name another disk with {option('out')}."
            )
        return f"{sentence}."

    def keep(self, content: bytes) -> Span:
        """Any thread may call it."""
        with self._keeping:
            if self._file is None:
                make_output_folder(self._folder)
                self._file = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            offset = self._file.tell()
            self._file.write(content)
            self._file.flush()
        return Span("", offset, len(content))

    def copy_of(self, content: IO[bytes]) -> Path:
        """Copies a stream to a nameless file of its own, and gives a path by which a library can open that."""
        file = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
        shutil.copyfileobj(content, file, 1 << 20)
        file.flush()
        return Path(f"/proc/self/fd/{file.fileno()}")

    def read(self, span: Span, most: int | None = None) -> bytes:
        if span.path:
            return span.read(most)
        assert self._file is not None
        return os.pread(self._file.fileno(), span.size if most is None else min(most, span.size), span.offset)
