"""Opening a video's file, and listing its packets without decoding them."""

import errno
import io
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream
from numpy.typing import NDArray

from fastload.converters.encode.videos.damage import DamageFinder, declared_bytes
from fastload.converters.errors import BadImageError

Packet: TypeAlias = "av.Packet[VideoStream]"

# FFmpeg goes by a file's content, and a playlist would make it open other files or URLs. So it gets a file that is
# already open, no protocol by which to open more, and only these kinds of container.
_OPENING = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf",
    "protocol_whitelist": "none",
}
_WITHOUT_SHOWING_TIMES = ("avi", "asf")  # These say only when a packet is decoded.
_NO_FILM = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_LEAST_JUMP_S = 0.5  # A clock that goes back by more than this has been reset, as in recordings that were joined.
_READ_BYTES = 1 << 18


class _File(io.FileIO):
    """PyAV passes on the errors of a file's methods. So only failing storage raises one, and it names the file."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return -errno.EINVAL  # A damaged index has pointed to a place that no file has.

    def read(self, size: int | None = -1) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Gives the container with its largest video stream."""
    with _File(str(path)) as file:
        try:
            container = av.open(file, "r", options=_OPENING, metadata_errors="replace", buffer_size=_READ_BYTES)
        except av.FFmpegError:
            raise BadImageError(
                "not a video in a known container, or one whose index is missing, as in an unfinished recording"
            ) from None
        with container:
            if not (streams := _films_in(container)):
                raise BadImageError("it holds no video, only sound or a cover picture")
            if not (streams := [stream for stream in streams if stream.codec_context]):
                raise BadImageError("FFmpeg has no decoder for its codec")
            yield container, max(streams, key=lambda stream: stream.width * stream.height)


def _films_in(container: InputContainer) -> list[VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & _NO_FILM]


@dataclass(frozen=True)
class Timeline:
    """The arrays have an entry for each packet of the video stream, in the order of decoding. That is its number."""

    times_ms: NDArray[np.int64]  # These count from the first frame that is shown.
    keys: NDArray[np.int64]  # This is the number of the last key frame so far, or -1 before the first.
    # A frame is not shown if an edit list hides it, or if it refers to frames from before the file's start.
    is_shown: NDArray[np.bool_]
    # If false, the times are in the order of decoding, so only decoding tells which frame has which.
    has_showing_times: bool
    damaged: list[int]  # Even without decoding, these packets are seen to be damaged.
    is_truncated: bool
    other_streams: int  # The file has this many further video streams.

    @classmethod
    def read(cls, path: Path) -> "Timeline":
        with opened(path) as (container, stream):
            assert stream.time_base is not None
            tick_s = float(stream.time_base)
            clock, finder = _Clock(tick_s), DamageFinder(stream)
            is_key, is_hidden, ends_abruptly = array("b"), array("b"), False
            try:
                for packet in packets_of(container):
                    ends_abruptly = packet.is_corrupt
                    finder.add(packet)
                    if packet.stream_index == stream.index:
                        clock.add(packet)
                        is_key.append(packet.is_keyframe)
                        is_hidden.append(packet.is_discard)
            except av.FFmpegError:  # The container cannot be followed any further.
                ends_abruptly = True
            may_reorder = stream.codec_context.has_b_frames
            has_showing_times = not may_reorder or (
                clock.has_all_showing_times and container.format.name not in _WITHOUT_SHOWING_TIMES
            )
            is_truncated = ends_abruptly or path.stat().st_size < declared_bytes(path, stream)
            other_streams = len(_films_in(container)) - 1
        ticks = np.array(clock.showing if has_showing_times else clock.decoding, np.int64)
        keys = np.maximum.accumulate(np.where(is_key, np.arange(len(ticks)), -1))
        is_shown = (keys >= 0) & ~np.array(is_hidden, bool)
        if is_shown.any():
            first_key = keys[keys >= 0][0]
            is_shown &= (keys > first_key) | (ticks >= ticks[first_key])
        if not is_shown.any():
            raise BadImageError("its video stream has no frame that can be decoded")
        times_ms = np.rint((ticks - ticks[is_shown].min()) * tick_s * 1000).astype(np.int64)
        return cls(times_ms, keys, is_shown, has_showing_times, finder.damaged, is_truncated, other_streams)


def packets_of(container: InputContainer) -> Iterator[Packet]:
    """Gives the packets of all streams. An empty one would tell a decoder that the video has ended."""
    return (packet for packet in container.demux() if packet.size)  # type: ignore[misc]


class _Clock:
    """Collects the packets' times in ticks. It fills in those that are missing, and runs on where they start again."""

    def __init__(self, tick_s: float) -> None:
        self.showing, self.decoding = array("q"), array("q")
        self.has_all_showing_times = True
        self._least_jump, self._offset = _LEAST_JUMP_S / tick_s, 0
        self._next: int | None = None  # This is when the next packet is due.

    def add(self, packet: Packet) -> None:
        stated = packet.pts if packet.dts is None else packet.dts
        decoded_at = (self._next or 0) if stated is None else stated + self._offset
        if not packet.is_discard:
            if self._next is not None and packet.dts is not None and decoded_at < self._next - self._least_jump:
                self._offset, decoded_at = self._offset + self._next - decoded_at, self._next
            self._next = decoded_at + (packet.duration or 1)
        self.decoding.append(decoded_at)
        self.showing.append(decoded_at if packet.pts is None else packet.pts + self._offset)
        self.has_all_showing_times &= packet.pts is not None
