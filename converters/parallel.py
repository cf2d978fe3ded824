"""Preparing images on many threads, with results in the items' order.

Reading, decoding, resizing and encoding all release the GIL. Unlike processes, threads need no pickling and no
`__main__` guard, and cannot die unnoticed.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from fastload.converters.images import BadImageError, Encoding, Prepared, prepare
from fastload.converters.source import Item, Labelled, Source

_CHUNK_BYTES, _CHUNK_ITEMS, _UNKNOWN_BYTES = 1 << 20, 64, 1 << 16


def prepare_item(source: Source, item: Item, encoding: Encoding) -> Prepared | str:
    """The image, or why it cannot be kept."""
    try:
        content = source.read(item)
        if isinstance(content, Labelled):
            return prepare(content.content, encoding)._replace(label=content.label)
        return prepare(content, encoding)
    except BadImageError as error:
        return str(error)
    except OSError as error:
        return f"cannot be read: {error.strerror or error}"


def prepare_all(
    source: Source, items: Iterable[Item], encoding: Encoding, workers: int
) -> Generator[Prepared | str, None, None]:
    def prepare_chunk(chunk: list[Item]) -> list[Prepared | str]:
        return [prepare_item(source, item, encoding) for item in chunk]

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
