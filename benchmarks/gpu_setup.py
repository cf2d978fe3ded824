"""What the parts of benchmarks/gpu_check.py share. Each part works in a temporary folder, which is its current one."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import datasets
from benchmarks.gpu_schedule import record
from fastload import convert
from tests.pictures import picture

_CLASSES = 8


class Setup(NamedTuple):
    device: str
    is_small: bool  # If true, all sizes are tiny, for a rehearsal.
    images: str | None
    assignments: Sequence[str]  # Every training command gets these with --set.

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def originals(self) -> list[Path]:
        """The user's photographs, or else drawn ones."""
        if self.images:
            return datasets.jpegs_in(Path(self.images), 8 if self.is_small else 4096)
        (folder := Path("drawn")).mkdir(exist_ok=True)
        for seed in range(8 if self.is_small else 128):
            picture(seed, *((32, 24) if self.is_small else (500, 375))).save(folder / f"{seed}.jpg", quality=92)
        return sorted(folder.iterdir())

    def photographs(self, count: int) -> Path:
        """A folder in which they repeat up to that number. The classes mean nothing, but all copies of one share it."""
        originals, folder = self.originals(), Path("photos")
        for number in range(count):
            original = number % len(originals)
            link = folder / f"class{original % _CLASSES}" / f"{number:06}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(originals[original].resolve())
        return folder

    def beton(self, count: int) -> Path:
        return convert(self.photographs(count), out="betons", quiet=True)["train"]


class Attempts:
    """For a part with several checks. One that fails is recorded, and the others still run."""

    def __init__(self) -> None:
        self._failed: list[str] = []

    def __enter__(self) -> Callable[[str, Callable[[], Any]], None]:
        return self._attempt

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._failed and not kind:
            raise SystemExit(f"Failed: {'; '.join(self._failed)}")

    def _attempt(self, name: str, run: Callable[[], Any]) -> None:
        try:
            record(name, run() or "passed")
        except Exception as error:
            traceback.print_exc()
            record(name, f"failed: {type(error).__name__}: {error}")
            self._failed.append(name)
