"""Preparing and hashing samples on many threads, with results in the items' order.

Reading, decoding, resizing and encoding all release the GIL. Unlike processes, threads need no pickling and no
`__main__` guard, and cannot die unnoticed.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from fastload.beton.layout import MAX_PAGE_BYTES
from fastload.converters.encode.digests import digest_of, digest_of_files, with_fields
from fastload.converters.encode.images import Encoding, Prepared, prepare, reading_errors
from fastload.converters.encode.rasters.band_files import BandFiles
from fastload.converters.encode.rasters.lossless import MisfitError, UnforeseenImageError
from fastload.converters.errors import UNREADABLE, BadImageError, Result, UnreadableError, retrying
from fastload.converters.samples import Samples
from fastload.converters.source import Item, Record
from fastload.data.classes import Label
from fastload.errors import FastloadError
from fastload.terminal import progress
from fastload.wording import option

_CHUNK_BYTES, _CHUNK_ITEMS, _UNKNOWN_BYTES = 1 << 20, 64, 1 << 16


class Hashed(NamedTuple):
    digest: bytes  # It is empty if the sample cannot be read.
    label: Label


def prepare_item(samples: Samples, item: Item, encoding: Encoding, skips_unreadable: bool) -> Prepared | str:
    """The image, or why it cannot be kept."""

    def attempt() -> Prepared:
        record = samples.record(item)
        is_joined = isinstance(item.key, BandFiles)
        digest = digest_of_files(samples.source, item.key) if is_joined else digest_of(record.image)
        prepared, fields = prepare(record.image, encoding), _encoded_fields(record, encoding)
        prepared = prepared._replace(label=record.label, fields=fields, digest=with_fields(digest, fields))
        if fields and prepared.length > MAX_PAGE_BYTES // 2:
            raise BadImageError("with its further fields it is above the limit of 1 GiB")
        return prepared

    try:
        return attempt() if skips_unreadable else retrying(attempt, item.name)
    except BadImageError as error:
        if encoding.keeps_all and isinstance(error, MisfitError):
            raise UnforeseenImageError(item.name, str(error), encoding.pixels.is_native) from None
        return str(error)
    except UnreadableError:
        raise
    except OSError as error:
        return f"{UNREADABLE}: {error.strerror or error}"
    except MemoryError:
        raise FastloadError(
            f"There is not enough memory to convert {item.name}. Pass {option('workers', 1)} or free some memory, and "
            "the same command resumes; or move that image away."
        ) from None


def prepare_all(
    samples: Samples, items: Iterable[Item], encoding: Encoding, workers: int, skips_unreadable: bool
) -> Generator[Prepared | str, None, None]:
    return in_order(lambda item: prepare_item(samples, item, encoding, skips_unreadable), items, workers)


def hash_item(samples: Samples, item: Item, encoding: Encoding, skips_unreadable: bool) -> Hashed:
    """Gives the digest that converting would give, without converting the image."""

    def attempt() -> Hashed:
        if isinstance(item.key, BandFiles) and item.key.files:
            return Hashed(digest_of_files(samples.source, item.key), item.label)
        record = samples.record(item)
        digest = with_fields(digest_of(record.image), _encoded_fields(record, encoding))
        return Hashed(digest, item.label if record.label is None else record.label)

    try:
        return attempt() if skips_unreadable else retrying(attempt, item.name)
    except UnreadableError:
        raise
    except (BadImageError, OSError, MemoryError):  # Converting it will report the reason.
        return Hashed(b"", item.label)


def hash_all(
    samples: Samples, items: Sequence[Item], encoding: Encoding, workers: int, skips_unreadable: bool, visible: bool
) -> list[Hashed]:
    found = []
    results = in_order(lambda item: hash_item(samples, item, encoding, skips_unreadable), items, workers)
    with closing(results), progress(len(items), visible=visible, passing=True) as show:
        for done, hashed in enumerate(results, 1):
            found.append(hashed)
            if done % _CHUNK_ITEMS == 1:
                show(done, f"Hashing the source: {done:,}/{len(items):,} images")
    return found


def _encoded_fields(record: Record, encoding: Encoding) -> dict[str, Any]:
    if record.encode_fields is None:
        return {}
    with reading_errors():
        return record.encode_fields(encoding)


def in_order(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result, None, None]:
    pool = ThreadPoolExecutor(workers, "fastload-convert")
    in_flight: deque[Future[list[Result]]] = deque()
    try:
        for chunk in _chunks(items):
            in_flight.append(pool.submit(lambda own: list(map(work, own)), chunk))
            if len(in_flight) > 3 * workers:
                yield from in_flight.popleft().result()
        while in_flight:
            yield from in_flight.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += item.size or _UNKNOWN_BYTES
        if size >= _CHUNK_BYTES or len(chunk) == _CHUNK_ITEMS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
