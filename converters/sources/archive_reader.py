"""tar and zip archives, read in place. Compressed tars go through scratch space. Nothing is ever unpacked by name."""

import io
import lzma
import posixpath
import re
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from fastload.converters.errors import BadImageError, retrying
from fastload.converters.file_types import HEAD_BYTES, MAX_FILE_BYTES, is_junk, may_be_image
from fastload.converters.scratch import Scratch, Span
from fastload.converters.source import Item
from fastload.errors import FastloadError
from fastload.files import as_unicode
from fastload.wording import counted, option

_SUFFIX = re.compile(r"\.(tar|tgz|zip|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)


def is_archive_name(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def is_archive(path: Path) -> bool:
    return is_archive_name(path.name) or tarfile.is_tarfile(path) or zipfile.is_zipfile(path)


class Member(NamedTuple):
    item: Item
    may_be_image: bool


class ArchiveReader:
    def __init__(
        self,
        scratch: Scratch,
        cleanup: ExitStack,
        tell: Callable[[str], None],
        count_one: Callable[[], None],
        zip_encoding: str | None,
    ) -> None:
        self._scratch, self._cleanup, self._tell, self._count_one = scratch, cleanup, tell, count_one
        self._zip_encoding = zip_encoding
        self._opening = threading.Lock()

    def announce(self, paths: list[Path]) -> None:
        if compressed := [path for path in paths if Span(str(path), 0, 6).read().startswith(_COMPRESSED)]:
            # Images hardly compress, so they unpack to little more than the archives' size.
            size = int(1.1 * sum(path.stat().st_size for path in compressed))
            self._tell(self._scratch.reserve(size, counted(len(compressed), "compressed archive")))

    def members(self, path: Path) -> list[Member]:
        """Lists the members in their order. A tar inside a tar counts as a folder, as in ImageNet."""
        return retrying(lambda: self._members(path), path)

    def _members(self, path: Path) -> list[Member]:
        members = []
        try:
            with path.open("rb") as file:
                is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
                file.seek(0)
                for item in self._zip_members(path) if is_zip else self._tar_members(file, str(path), 0, ""):
                    self._count_one()
                    # Label files are numerous, so their bytes are not checked for being an image.
                    is_label = item.name.endswith((".cls", ".json"))
                    is_image = item.key and not is_label and may_be_image(item.name, partial(self.head, item))
                    members.append(Member(item, bool(is_image)))
        except (*_DAMAGE, OSError) as error:
            if getattr(error, "errno", None):
                raise
            reason = str(error).splitlines()[0].rstrip(":")
            raise FastloadError(f"{path} is truncated or damaged ({reason}). Download or copy it again.") from None
        return members

    def read(self, item: Item, most: int | None = None) -> bytes:
        if item.size > MAX_FILE_BYTES:
            raise BadImageError(f"the file is above the limit of {MAX_FILE_BYTES >> 30} GiB")
        if isinstance(item.key, Span):
            return self._scratch.read(item.key, most)
        if item.key is None:
            raise BadImageError("it is a link to nothing")
        archive, info = item.key
        try:
            with self._opening:  # ZipFile counts its open members without a lock of its own.
                member = archive.open(info)
            try:
                return member.read(most)
            finally:
                with self._opening:
                    member.close()
        except (*_DAMAGE, RuntimeError) as error:  # An encrypted member or an unknown compression raises RuntimeError.
            raise BadImageError(f"cannot be unpacked: {str(error).replace(repr(info), 'it')}") from None

    def head(self, item: Item) -> bytes:
        try:
            return self.read(item, HEAD_BYTES)
        except BadImageError:
            return b""

    def _zip_members(self, path: Path) -> Iterator[Item]:
        archive = self._cleanup.enter_context(zipfile.ZipFile(path))
        for info in archive.infolist():
            if not info.is_dir() and (name := _clean(_zip_name(info, self._zip_encoding))):
                yield Item(name, None, info.file_size, (archive, info))

    def _tar_members(self, file: IO[bytes], path: str, offset: int, prefix: str) -> Iterator[Item]:
        """`path` and `offset` say where `file` lies on disk; the path is empty if it does not."""
        in_place = bool(path) and not file.read(6).startswith(_COMPRESSED)
        file.seek(0)
        seen: dict[str, Item] = {}
        with tarfile.open(fileobj=file, mode="r:" if in_place else "r:*") as archive:
            while member := archive.next():
                # Otherwise tarfile would keep every member's header in memory.
                archive.members.clear()  # type: ignore[attr-defined]
                name = _clean(member.name)
                if name and (member.islnk() or member.issym()):
                    target = posixpath.join(posixpath.dirname(member.name) if member.issym() else "", member.linkname)
                    if linked := seen.get(posixpath.normpath(target)):
                        yield linked._replace(name=prefix + name)
                    else:
                        yield Item(prefix + name, None, 0)  # An item without a key is a link to nothing.
                if not (name and member.isfile()):
                    continue
                content: Any = archive.extractfile(member)
                if is_archive_name(name) and not name.lower().endswith(".zip") and prefix.count("/") < 8:
                    inner = content if in_place else io.BytesIO(content.read()) if member.size < 1 << 30 else content
                    yield from self._tar_members(
                        inner, path if in_place else "", offset + member.offset_data, f"{prefix}{stem(name)}/"
                    )
                    continue
                if (in_place and not member.issparse()) or member.size > MAX_FILE_BYTES:
                    span = Span(path, offset + member.offset_data, member.size)
                else:
                    span = self._scratch.keep(content.read())
                seen[posixpath.normpath(member.name)] = item = Item(prefix + name, None, member.size, span)
                yield item
            _require_end(archive)


def _require_end(archive: tarfile.TarFile) -> None:
    """tarfile takes a cut or damaged header for the archive's end. Reading on also makes gzip check its sum."""
    stream: Any = archive.fileobj
    stream.seek(archive.offset)
    if stream.read(512) != bytes(512):
        raise tarfile.ReadError("it has no end marker")
    while rest := stream.read(1 << 20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("it goes on after its end marker, as if several were joined")


def _zip_name(info: zipfile.ZipInfo, encoding: str | None) -> str:
    """Without the flag for UTF-8, a name is in UTF-8 all the same, or in a code page that the zip does not name.

    Such a name keeps its bytes, as a file's name on disk does.
    """
    if info.flag_bits & 0x800:
        return info.filename
    raw = info.orig_filename.encode("cp437")
    # Info-ZIP's extra field has a version, the checksum of the name that it stands for, and that name in UTF-8.
    if (start := info.extra.find(b"\x01" + zlib.crc32(raw).to_bytes(4, "little"))) >= 4:
        length = int.from_bytes(info.extra[start - 2 : start], "little")
        raw, encoding = info.extra[start + 5 : start + length], None
    try:
        return raw.decode(encoding or "utf-8", "strict" if encoding else "surrogateescape")
    except UnicodeDecodeError:
        raise FastloadError(
            f"The zip's name {raw!r} is not {encoding}. Name another {option('zip_encoding')}."
        ) from None


def has_undecoded_name(item: Item) -> bool:
    return not isinstance(item.key, Span) and as_unicode(item.name) != item.name


def _clean(name: str) -> str:
    """Normalises a member's path. It is empty for a hidden file, or for one that an operating system left behind."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return "" if any(map(is_junk, parts)) else "/".join(parts)
