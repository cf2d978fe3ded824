"""Replacing each video of a source by its frames.

Samples are stored shuffled, but a video is decoded from start to end. So its frames wait in scratch space, already in
the form in which they will be stored.
"""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from fastload.converters.encode.cutting import Cut, Cutter
from fastload.converters.encode.images import Encoding
from fastload.converters.encode.videos.containers import Timeline
from fastload.converters.encode.videos.decoding import Chosen, Decoder, NeedsCareError
from fastload.converters.encode.videos.frames import Scalers, digest_of_frame
from fastload.converters.encode.videos.options import Sampling
from fastload.converters.file_types import is_video_name
from fastload.converters.raster import Content, FinishedJpeg
from fastload.converters.samples import Samples
from fastload.converters.scratch import Scratch, Span
from fastload.converters.source import Item
from fastload.wording import counted, examples, option

_MOST_THREADS = 16  # FFmpeg's decoders gain nothing from more.


class _WaitingFrame(NamedTuple):
    span: Span
    width: int
    height: int
    digest: bytes  # It is empty if the frame waits as plain RGB values, and not as a JPEG.


class _Kept(NamedTuple):
    time_ms: int
    depends_on: range
    waiting: _WaitingFrame


class VideoCutter(Cutter):
    activity = "Decoding videos"

    def __init__(
        self,
        samples: Samples,
        sampling: Sampling,
        encoding: Encoding,
        is_lossless: bool,
        scratch: Scratch,
        workers: int,
    ) -> None:
        super().__init__()
        self._folder, self._sampling, self._scratch = samples.source.details.folder, sampling, scratch
        self._encoding, self._is_lossless, self._scalers = encoding, is_lossless, Scalers()
        self._workers_per_byte = workers / max(sum(item.size for item in samples.items() if self.takes(item)), 1)
        self._with_other_streams: list[str] = []

    def takes(self, item: Item) -> bool:
        return bool(self._folder) and item.key is None and is_video_name(item.name)

    def cut(self, item: Item) -> Cut:
        assert self._folder
        path = self._folder / item.name
        timeline = Timeline.read(path)
        decoder = Decoder(path, timeline, self._sampling.every_ms, self.stopped)
        # A video gets its share of the workers, so a long one among short ones does not finish long after them.
        threads = min(max(math.ceil(item.size * self._workers_per_byte - 0.1), 1), _MOST_THREADS)
        try:
            kept, left_out = self._keep_changed(decoder.quickly(threads), decoder, threads)
        except NeedsCareError:
            kept, left_out = self._keep_changed(decoder.carefully(), decoder, threads)
        frames = {
            f"t={each.time_ms / 1000:.3f}": each.waiting for each in kept if not decoder.is_spoilt(each.depends_on)
        }
        if timeline.other_streams:
            self._with_other_streams.append(item.name)
        return Cut(frames, left_out, _problem(timeline, decoder.damaged, len(frames)))

    def read(self, key: _WaitingFrame) -> Content:
        content = self._scratch.read(key.span)
        if key.digest:
            return FinishedJpeg(content, key.width, key.height, key.digest)
        return np.frombuffer(content, np.uint8).reshape(key.height, key.width, 3)

    def summary(self, files: int, pieces: int, left_out: int) -> str:
        line = (
            f"Took {counted(pieces, 'frame')} from {counted(files, 'video')}, one every {self._sampling.every_s:g} s."
        )
        if left_out:
            line += (
                f" {counted(left_out, 'more is', 'more are')} left out for barely differing from the last one kept; "
                f"{option('min_change', 0)} keeps them."
            )
        if names := sorted(self._with_other_streams):
            line += f" Of several video streams, only the largest was read in {examples(names)}."
        return line

    def _keep_changed(
        self, frames: Generator[Chosen, None, None], decoder: Decoder, threads: int
    ) -> tuple[list[_Kept], int]:
        """Also counts the frames that were left out. At most one decoded frame waits for each thread."""
        kept, in_flight, left_out = list[_Kept](), deque[Future[_Kept]](), 0
        last_squares, last_depends_on = None, range(0)
        with closing(frames), ThreadPoolExecutor(threads, "fastload-frames") as pool:
            for chosen in frames:
                if self._sampling.least_change:
                    squares = self._scalers.squares(chosen.frame)
                    if self._are_alike(squares, last_squares) and not decoder.is_spoilt(last_depends_on):
                        left_out += 1
                        continue
                    last_squares, last_depends_on = squares, chosen.depends_on
                in_flight.append(pool.submit(self._keep, chosen))
                if len(in_flight) >= threads:
                    kept.append(in_flight.popleft().result())
            return kept + [future.result() for future in in_flight], left_out

    def _are_alike(self, squares: NDArray[np.int16], others: NDArray[np.int16] | None) -> bool:
        """The square that changes most decides. A mean over the frame would miss a small thing that moves."""
        if others is None or others.shape != squares.shape:
            return False
        return bool(np.abs(squares - others).max() < self._sampling.least_change)

    def _keep(self, chosen: Chosen) -> _Kept:
        frame, encoding = chosen.frame, self._encoding
        pixels = self._scalers.as_viewed(frame, chosen.pixel_aspect, encoding)
        height, width, _ = pixels.shape
        if self._is_lossless or encoding.stores_raw(width, height):
            content, digest = pixels[..., :3].tobytes(), b""
        else:
            # Most videos have colours at half their resolution, and storing those in full would add only bytes.
            colours = frame.format.chroma_width(frame.width) * frame.format.chroma_height(frame.height)
            chroma = "420" if colours < 0.5 * width * height else encoding.jpeg_chroma
            content = simplejpeg.encode_jpeg(pixels, encoding.jpeg_quality, "RGBX", chroma, False)
            digest = digest_of_frame(frame, chosen.pixel_aspect)
        return _Kept(
            chosen.time_ms, chosen.depends_on, _WaitingFrame(self._scratch.keep(content), width, height, digest)
        )


def _problem(timeline: Timeline, damaged: list[int], frames: int) -> str:
    faults = [f"it is truncated after {timeline.times_ms.max() / 1000:.1f} s"] if timeline.is_truncated else []
    # The last packet of a truncated file is incomplete, which is no further fault.
    if inner := [number for number in damaged if not faults or number < len(timeline.keys) - 1]:
        faults.append(f"it is damaged, first at {max(timeline.times_ms[inner[0]], 0) / 1000:.1f} s")
    if not faults:
        return "" if frames else "none of its frames can be decoded"
    return f"{', and '.join(faults)}; {counted(frames, 'intact frame was', 'intact frames were')} kept"
