"""A URL that can stand where a Path does. Printing one never shows its password or its signature."""

import os
import re
import threading
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self
from urllib.parse import unquote

from fastload.errors import UsageError, suggestion
from fastload.storage import client
from fastload.storage.client import EmptyRangeError, MissingObjectError

_SCHEMES = ("s3", "gs", "az", "http", "https")
_URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+]+)://(?P<user>[^/?#]*@|)(?P<host>[^/?#]*)(?P<rest>.*)", re.DOTALL)
_HOST = re.compile(r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:\d+)?")
_MOST_UPLOAD_PARTS, _UPLOAD_PART_BYTES = 9_000, 8 << 20  # S3 takes an object in at most 10,000 parts.


class Version(NamedTuple):
    """An object's version, which changes when the object does, as far as the server tells."""

    size: int
    tag: str


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str  # This is the bucket or container, or the web server.
    key: str
    user: str = field(default="", compare=False)  # This is "name:password@".
    query: str = field(default="", compare=False)  # This starts with "?", and may hold a signature.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}".rstrip("/")

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.scheme, self.host, self.key, self.user, self.query)

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=f"{self.key}/{name}".lstrip("/"))

    @property
    def with_secrets(self) -> str:
        return f"{self.scheme}://{self.user}{self.host}/{self.key}{self.query}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.host

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    def absolute(self) -> Self:
        return self

    def is_dir(self) -> bool:
        """Object storage has no folders, so the name decides."""
        return not self.key.endswith(".beton")

    def exists(self) -> bool:
        try:
            self.version()
        except MissingObjectError:
            return False
        return True

    def version(self) -> Version:
        """It asks for the first byte, since a URL that is signed for GET refuses HEAD."""
        try:
            return self.read_range(0, 1)[1]
        except EmptyRangeError:
            return Version(0, "")

    def read_range(self, start: int, stop: int, cancel: threading.Event | None = None) -> tuple[memoryview, Version]:
        def get(store: Any) -> tuple[memoryview, Version]:
            reply = store.get(self.key, options={"range": (start, stop)})
            about = reply.meta
            tag = (about["e_tag"] or "").strip('"') or str(about["last_modified"])
            return memoryview(reply.bytes()), Version(about["size"], tag)

        return self._client.request(self, get, cancel)

    def read_bytes(self) -> bytes:
        return self._client.request(self, lambda store: bytes(store.get(self.key).bytes()))

    def download(self, file: BinaryIO) -> None:
        def get(store: Any) -> None:
            file.seek(0)
            for piece in store.get(self.key).stream():
                file.write(piece)
            file.truncate()

        self._client.request(self, get)

    def iterdir(self) -> list[Self]:
        """The objects directly under this one. A web server has no such list."""
        if self.is_read_only:
            return []
        listing = self._client.request(self, lambda store: store.list_with_delimiter(self.key or None))
        return [replace(self, key=entry["path"]) for entry in listing["objects"]]

    @property
    def is_read_only(self) -> bool:
        return self.scheme.startswith("http")

    def upload(self, file: BinaryIO) -> None:
        """The object appears whole or not at all."""
        part_bytes = max(_UPLOAD_PART_BYTES, file.seek(0, os.SEEK_END) // _MOST_UPLOAD_PARTS)

        def put(store: Any) -> None:
            file.seek(0)
            store.put(self.key, file, chunk_size=part_bytes, max_concurrency=8)

        self._client.request(self, put)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._client.request(self, lambda store: store.delete(self.key))
        except MissingObjectError:
            if not missing_ok:
                raise

    @cached_property
    def _client(self) -> client.Client:
        root = f"{self.scheme}://{self.user}{self.host}/{self.query}" if self.is_read_only else self.host
        return client.client_for(self.scheme, root, f"{self.scheme}://{self.host}", client.relevant_environment())


Location = Path | Url


def location_of(name: str | os.PathLike[str] | Url) -> Location:
    if isinstance(name, Url):
        return name
    text = os.fspath(name)
    # Path() keeps only one of a URL's two slashes, and such a name must not become a local folder called "s3:".
    if cut := re.match(rf"({'|'.join(_SCHEMES)}):/(?!/)", text):
        text = f"{cut[0]}/{text[cut.end() :]}"
    if not (parts := _URL.fullmatch(text)):
        return Path(text)
    scheme, user, host, rest = parts["scheme"].lower(), parts["user"], parts["host"], parts["rest"]
    if scheme not in _SCHEMES:
        raise UsageError(f"fastload cannot use {scheme}:// URLs. {suggestion(scheme, _SCHEMES)}")
    if not _HOST.fullmatch(host):  # It is not quoted, since it may be half of a password.
        raise UsageError(
            f"The {scheme}:// URL names no bucket or server. Write it as {scheme}://NAME/FOLDER, and put credentials "
            "in the environment."
        )
    path, mark, query = rest.partition("?")
    if scheme.startswith("http"):
        path = unquote(path.partition("#")[0])
    elif user or query:
        raise UsageError(f"A {scheme}:// URL takes no credentials. Put them in the environment.")
    return Url(scheme, host, "/".join(filter(None, path.split("/"))), user, mark + query)


def writable(location: Location, flag: str) -> Location:
    if isinstance(location, Url) and location.is_read_only:
        raise UsageError(f"{flag} cannot write to a web server. Name a folder, or an s3://, gs:// or az:// URL.")
    return location
