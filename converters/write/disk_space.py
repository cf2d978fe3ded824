"""Before writing: whether the output will fit, and what --max-side would save."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import simplejpeg

from fastload.beton import layout
from fastload.converters.encode.images import Encoding, Prepared, prepare
from fastload.converters.source import Item
from fastload.converters.write.split_writer import SplitWriter
from fastload.errors import FastloadError
from fastload.wording import counted, format_bytes, option

_SAMPLED = 16
_LARGEST_LIKELY = 4  # No file counts as more than this many times the sample's largest image.
_LARGE_PIXELS, _ADVISED_SIDE = 2_000_000, 512


def check_space(folder: Path, writers: list[SplitWriter], workers: int, tell: Callable[[str], None]) -> None:
    """Estimates the output's size from the first few items, and refuses it if it will not fit.

    Those items are a random sample. They are handed on, so that none is decoded twice.
    """
    first = writers[0]
    first.prepared = list(first.prepare(first.items[:_SAMPLED], workers))
    sample = [(item, r) for item, r in zip(first.items, first.prepared, strict=False) if isinstance(r, Prepared)]
    if not sample:
        return
    count = sum(len(writer.items) for writer in writers)
    size = _output_bytes([item for writer in writers for item in writer.items], first.prepared, first.encoding)
    # Each file needs one page more, because its samples start on the second page.
    needed = 1.03 * size + 100 * count + len(writers) * layout.DEFAULT_PAGE_BYTES
    written = sum(writer.partial_path.stat().st_blocks * 512 for writer in writers if writer.partial_path.exists())
    if needed > (free := shutil.disk_usage(folder).free + written):
        raise FastloadError(
            f"The output needs about {format_bytes(needed)}, but {folder} has {format_bytes(free)} free. Free some "
            f"space, name another disk with {option('out')}, or shrink the images with {option('max_side')}."
        )
    tell(f"{counted(count, 'file')} to convert; the output will be about {format_bytes(needed)}.")
    large = [r for _, r in sample if r.info.mode == layout.JPEG and r.info.width * r.info.height > _LARGE_PIXELS]
    if len(large) > len(sample) / 2 and first.encoding.max_side is None and not first.encoding.pixels.is_native:
        small = prepare(large[0].stored, replace(first.encoding, max_side=_ADVISED_SIDE))
        tell(
            f"These are large photographs. With {option('max_side', _ADVISED_SIDE)}, which is enough for 224 px crops, "
            f"the output would be about {format_bytes(small.info.length * count)}, and the loader would decode an "
            f"image in {_decoding_ms(small.stored):.1f} ms instead of {_decoding_ms(large[0].stored):.0f} ms."
        )


def _output_bytes(items: list[Item], outcomes: list[Prepared | str], encoding: Encoding) -> float:
    """`outcomes` are those of the first items. Files that will be refused take no space.

    Those in the sample stand for their like. A file far larger than the sample's images may be no image at all, so it
    counts only as a large one. Too low a figure does no harm, since a full disk leaves a conversion resumable.
    """
    stored = sum(outcome.length for outcome in outcomes if isinstance(outcome, Prepared))
    kept = [item.size for item, outcome in zip(items, outcomes, strict=False) if isinstance(outcome, Prepared)]
    # With unknown sizes or with resizing, a file's size does not predict its output.
    if not any(kept) or encoding.max_side:
        return stored / len(outcomes) * len(items)
    sizes = [min(item.size, _LARGEST_LIKELY * max(kept)) for item in items]
    return stored / sum(sizes[: len(outcomes)]) * sum(sizes)


def _decoding_ms(jpeg: bytes) -> float:
    started = time.thread_time()
    simplejpeg.decode_jpeg(jpeg)
    return 1000 * (time.thread_time() - started)
