"""fastload's own block, just before the allocation table, where FFCV never looks.

    checksums u32[N] for each field with blobs | source ends u64[N] | source bytes | origins | labels | head | footer

Opening reads the footer, the head and the checksums. The rest is read and checked when it is first used.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.beton.extra_fields import Mask
from fastload.beton.file import File
from fastload.beton.layout import FOOTER_BYTES, FOOTER_SIZES, MAGIC, MultiLabel
from fastload.beton.mask_format import MaskFormat
from fastload.beton.pixels import PixelFormat
from fastload.beton.provenance import Provenance
from fastload.errors import FastloadError
from fastload.storage.remote_file import RemoteFile

VERSION = 5  # A file is written as the first version that has all that it needs.
_PIECE_BYTES = 16 << 20
_NOT_FURTHER = ("classes", "fingerprint", "preamble", "sections", "origins")
DIGEST_BYTES = 16


class Origins(NamedTuple):
    """Where the samples came from, which version 4 adds. Each member becomes a section."""

    digests: bytes | bytearray  # Each sample has the hash of its source.
    groups: Sequence[str | None]
    provenance: Provenance

    def sections(self) -> list[bytes | bytearray]:
        numbers = {group: number for number, group in enumerate(dict.fromkeys([None, *self.groups]))}
        groups = b""
        if len(numbers) > 1:
            groups = np.array([numbers[g] for g in self.groups], "<u4").tobytes() + json.dumps(list(numbers)).encode()
        return [self.digests, groups, json.dumps(self.provenance.model_dump(), sort_keys=True).encode()]


def encode(
    classes: Sequence[str],
    fingerprint: str,
    preamble_crc: int,
    checksums: NDArray[np.uint32],
    source_ends: NDArray[np.uint64],
    sources: bytes | bytearray,
    further: Mapping[str, Any],
    origins: Origins | None,
    labels: bytes | bytearray,
) -> list[bytes | bytearray]:
    """`further` is what version 2 adds to the head, `fields`, `checked` and `masks`, and version 3's `pixels`.

    Version 5 adds `multi_label` there, and then `labels` repeats all samples' labels, so that one read gives them.
    """
    of_origins = origins.sections() if origins else []
    sections: list[bytes | bytearray] = [
        checksums.astype("<u4").tobytes(),
        source_ends.astype("<u8").tobytes(),
        sources,
        *of_origins,
        labels,
    ]
    sections_crc = 0
    for section in sections:
        sections_crc = zlib.crc32(section, sections_crc)
    summary = {"classes": list(classes), "fingerprint": fingerprint, "preamble": preamble_crc, "sections": sections_crc}
    head = json.dumps({**summary, **further, **({"origins": list(map(len, of_origins))} if origins else {})}).encode()
    needs_fifth = labels or "mask_format" in further
    version = 5 if needs_fifth else 4 if origins else 3 if "pixels" in further else 2 if further else 1
    head += FOOTER_SIZES.pack(sum(map(len, sections)), len(head), version)
    return [*sections, head + zlib.crc32(head).to_bytes(4, "little") + MAGIC]


def fingerprint_of(classes: Sequence[str], further: Mapping[str, Any], checksums: NDArray[np.uint32]) -> str:
    """The origins do not count, so a checkpoint knows its samples again, whichever release has converted them."""
    names = json.dumps([classes, further] if further else classes).encode()
    return hashlib.sha256(names + checksums.tobytes()).hexdigest()[:32]


def preamble_crc(preamble: bytes) -> int:
    """Checksums the header and the descriptors.

    The pointer to the table is left out, since it depends on the catalog's own length.
    """
    return zlib.crc32(preamble[:16] + preamble[24:])


class Catalog:
    """Parses the end of `region`, the offsets between the rows and the table. Raises ValueError if it is damaged."""

    def __init__(self, file: File, region: range, samples: int) -> None:
        head_end = max(region.stop - FOOTER_BYTES, region.start)
        footer = file.read(head_end, region.stop).tobytes()
        if len(footer) < FOOTER_BYTES or not footer.endswith(MAGIC):
            raise ValueError("its catalog of classes and checksums is missing")
        sections_bytes, head_bytes, version = FOOTER_SIZES.unpack_from(footer)
        self.size = sections_bytes + head_bytes + FOOTER_BYTES
        if self.size > len(region) or sections_bytes < 12 * samples:
            raise ValueError("its catalog has an impossible length")
        head = file.read(head_end - head_bytes, head_end).tobytes()
        if zlib.crc32(head + footer[: FOOTER_SIZES.size]) != int.from_bytes(footer[FOOTER_SIZES.size :][:4], "little"):
            raise ValueError("its catalog fails its checksum")
        if version > VERSION:
            problem = f"its catalog has version {version}, and this fastload reads up to {VERSION}"
            raise FastloadError(f"Cannot read {file.path}: {problem}. Upgrade fastload.")
        summary = json.loads(head)
        self.classes: list[str] = summary["classes"]
        self.fingerprint: str = summary["fingerprint"]
        self.preamble_crc: int = summary["preamble"]
        self._sections_crc: int = summary["sections"]
        self._file, self._samples = file, samples
        self._sections = region[-self.size :][:sections_bytes]
        self.field_names: list[str] = summary.get("fields", ["image", "label"])
        self.masks = {name: Mask(*values) for name, values in summary.get("masks", {}).items()}
        self.mask_format = MaskFormat(**summary["mask_format"]) if "mask_format" in summary else None
        self.mask_pixels: tuple[int, ...] = tuple(summary.get("mask_pixels", ()))
        self.pixels = PixelFormat.of(**summary.get("pixels", {}))
        # A blob's checksum is the CRC-32 of its bytes followed by its sample's row.
        checked = summary.get("checked", ["image"])
        self.checksums_start = self._sections.start
        self._ends_at = self._sections.start + 4 * samples * len(checked)
        checksums = file.read(self._sections.start, self._ends_at).view("<u4").reshape(len(checked), samples)
        self.checksums = dict(zip(checked, checksums, strict=True))
        further = {name: value for name, value in summary.items() if name not in _NOT_FURTHER}
        # A URL may have been answered from two files, if one took the other's place meanwhile or on some replicas.
        if (
            isinstance(file, RemoteFile)
            and samples
            and fingerprint_of(self.classes, further, checksums) != self.fingerprint
        ):
            raise ValueError("its checksums do not fit its fingerprint, so it is damaged or is just being replaced")
        self.has_origins = "origins" in summary
        lengths = summary.get("origins", [0, 0, 0])
        self.multi_label: MultiLabel | None = summary.get("multi_label")
        lengths = [*lengths, samples * len(self.classes) if self.multi_label else 0]
        self._paths_end = self._sections.stop - sum(lengths)
        spans = pairwise(accumulate(lengths, initial=self._paths_end))
        self._digests, self._groups, self._provenance, self._labels = spans

    @cached_property
    def sections_intact(self) -> bool:
        crc = 0
        for start in self._sections[::_PIECE_BYTES]:
            crc = zlib.crc32(self._file.read(start, min(start + _PIECE_BYTES, self._sections.stop)).data, crc)
        return crc == self._sections_crc

    def sources(self) -> Iterator[bytes]:
        """Reads the source paths of all samples, in order."""
        ends = self._file.read(self._ends_at, self._ends_at + 8 * self._samples).view("<u8").tolist()
        paths = self._file.read(self._ends_at + 8 * self._samples, self._paths_end).tobytes()
        return (paths[start:stop] for start, stop in pairwise([0, *ends]))

    def source(self, index: int) -> bytes:
        ends, paths = self._ends_at, self._ends_at + 8 * self._samples
        bounds = [0, *self._file.read(ends + 8 * max(index - 1, 0), ends + 8 * (index + 1)).view("<u8").tolist()]
        return self._file.read(paths + bounds[-2], min(paths + bounds[-1], self._paths_end)).tobytes()

    def digests(self) -> list[bytes]:
        """Reads the hash of each sample's source. The list is empty in a file without origins."""
        return self._file.read(*self._digests).view(f"V{DIGEST_BYTES}").tolist()

    def digest_array(self) -> NDArray[np.uint8]:
        """The same as (samples, DIGEST_BYTES), which takes a quarter of the memory."""
        return self._file.read(*self._digests).reshape(-1, DIGEST_BYTES)

    @cached_property
    def groups(self) -> list[str | None]:
        """Each sample's group. The list is empty if no sample has one."""
        if not (content := self._file.read(*self._groups)).size:
            return []
        names = json.loads(content[4 * self._samples :].tobytes())
        return [names[number] for number in content[: 4 * self._samples].view("<u4").tolist()]

    def labels(self) -> NDArray[np.int8]:
        """Reads the labels of a file that has several for each image, as (samples, classes)."""
        return self._file.read(*self._labels).view(np.int8).reshape(self._samples, len(self.classes))

    def provenance(self) -> Provenance | None:
        text = self._file.read(*self._provenance).tobytes()
        return Provenance(**json.loads(text)) if text else None
