"""Which images `convert --part K/N` takes. It depends only on their names, so the machines need not talk."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from fastload.converters.file_types import is_image_name
from fastload.data.manifest import MOST_PARTITIONS
from fastload.errors import UsageError
from fastload.wording import option

# A label or a caption beside its image. A table for a whole folder has no such number.
_SAMPLES_COMPANION = re.compile(r"\d{5}\.(txt|json|cls|xml)$")


class Partition(NamedTuple):
    number: int  # It counts from 1.
    total: int

    @classmethod
    def of(cls, part: object) -> Self:
        text = "/".join(map(str, part)) if isinstance(part, tuple | list) else str(part)
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_PARTITIONS:
            raise UsageError(
                f"{option('part')} takes K/N, as in 3/16, where K counts from 1 to N and N is at most "
                f"{MOST_PARTITIONS:,}, not {part!r}."
            )
        return cls(int(found[1]), int(found[2]))

    def takes(self, name: str) -> bool:
        """The extension does not count, so an image and its label file stay together."""
        stem = name[: name.rfind(".")] if "." in name[-6:] else name
        digest = hashlib.blake2b(stem.encode(errors="surrogateescape"), digest_size=8, person=b"share").digest()
        return int.from_bytes(digest) % self.total == self.number - 1

    def can_overlook(self, name: str) -> bool:
        """Whether the file is another partition's sample, or belongs to one."""
        return (is_image_name(name) or bool(_SAMPLES_COMPANION.search(name))) and not self.takes(name)

    def own_shards(self, names: Sequence[str]) -> list[str] | None:
        """Picks this partition's shards. It returns None if there are too few to give each partition one."""
        return sorted(names)[self.number - 1 :: self.total] if len(names) >= self.total else None
