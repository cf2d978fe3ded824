"""Preparing images on many threads, with results in the items' order.

Reading, decoding, resizing and encoding all release the GIL. Unlike processes, threads need no pickling and no
`__main__` guard, and cannot die unnoticed.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from fastload.beton.layout import MAX_PAGE_BYTES
from fastload.converters.encode.images import Encoding, Prepared, prepare, reading_errors
from fastload.converters.encode.rasters.lossless import MisfitError, UnforeseenImageError
from fastload.converters.retrying import UNREADABLE, UnreadableError, retrying
from fastload.converters.samples import Samples
from fastload.converters.source import BadImageError, Item, Labelled
from fastload.errors import FastloadError
from fastload.wording import option

_CHUNK_BYTES, _CHUNK_ITEMS, _UNKNOWN_BYTES = 1 << 20, 64, 1 << 16


def prepare_item(samples: Samples, item: Item, encoding: Encoding, skips_unreadable: bool) -> Prepared | str:
    """The image, or why it cannot be kept."""

    def attempt() -> Prepared:
        content = samples.read(item)
        if not isinstance(content, Labelled):
            return prepare(content, encoding)
        prepared = prepare(content.content, encoding)._replace(label=content.label)
        if content.encode_further:
            with reading_errors():
                prepared = prepared._replace(further=content.encode_further(encoding))
            if prepared.length > MAX_PAGE_BYTES // 2:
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
    def prepare_chunk(chunk: list[Item]) -> list[Prepared | str]:
        return [prepare_item(samples, item, encoding, skips_unreadable) for item in chunk]

    pool = ThreadPoolExecutor(workers, "fastload-convert")
    in_flight: deque[Future[list[Prepared | str]]] = deque()
    try:
        for chunk in _chunks(items):
            in_flight.append(pool.submit(prepare_chunk, chunk))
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
