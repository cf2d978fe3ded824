"""Decoding the first frame of each interval: quickly if the video is sound, and otherwise carefully."""

from bisect import bisect_left, insort
from collections.abc import Generator, Iterator
from pathlib import Path
from threading import Event
from typing import NamedTuple

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.stream import VideoStream
from numpy.typing import NDArray

from fastload.converters.encode.videos.containers import Packet, Timeline, opened, packets_of

_MOST_PIXELS = 16384 * 8192

Numbered = tuple[int, Packet]


class Chosen(NamedTuple):
    frame: av.VideoFrame
    time_ms: int
    pixel_aspect: float  # This is a pixel's width over its height.
    depends_on: range = range(0)  # Damage to any of these packets may have spoilt the frame.


class NeedsCareError(Exception):
    """The video is damaged, or it is of a kind in which no packet may be skipped."""


class Decoder:
    """Each packet goes in with its number in place of its time, so that each frame tells which packet it came from."""

    def __init__(self, path: Path, timeline: Timeline, every_ms: int, stopped: Event) -> None:
        self._path, self._timeline, self._every_ms, self._stopped = path, timeline, every_ms, stopped
        self.damaged = list(timeline.damaged)  # These are the packets' numbers, sorted. `carefully` adds to them.

    def quickly(self, threads: int) -> Generator[Chosen, None, None]:
        """Decodes only the packets that the chosen frames need. Reading past the others costs far less than that."""
        timeline = self._timeline
        if self.damaged or not timeline.has_showing_times:
            raise NeedsCareError
        chosen = first_of_each_interval(timeline, self._every_ms)
        missing = set(chosen.tolist())
        with opened(self._path) as (container, stream):
            packets = self._numbered(container, stream)
            try:
                for frame in _needed_frames(_codec_of(stream, threads), packets, needed_for(chosen, timeline), missing):
                    # The two fields of an interlaced frame may lie in two packets.
                    if frame.is_corrupt or frame.interlaced_frame:
                        raise NeedsCareError
                    if frame.pts in missing:
                        missing.remove(frame.pts)
                        yield Chosen(frame, int(timeline.times_ms[frame.pts]), _pixel_aspect(stream))
            except av.FFmpegError:
                raise NeedsCareError from None
        if missing:
            raise NeedsCareError

    def carefully(self) -> Generator[Chosen, None, None]:
        """Decodes every packet on one thread, which tells exactly where the damage is.

        A frame may be shown before a damaged one that it refers to. So ask `is_spoilt` again at the end.
        """
        timeline, key, position, last_interval = self._timeline, 0, -1, -1
        with opened(self._path) as (container, stream):
            for frame in self._all_frames(_codec_of(stream, 1), self._numbered(container, stream)):
                if (number := frame.pts) is None:
                    continue
                if frame.is_corrupt:
                    insort(self.damaged, number)
                if frame.key_frame and frame.pict_type == PictureType.I:
                    key = number
                # Without showing times, the frames take the packets' times in turn, from each key frame on.
                position = number if timeline.has_showing_times else max(position + 1, key)
                position = min(position, len(timeline.times_ms) - 1)
                time_ms = int(timeline.times_ms[position])
                chosen = Chosen(frame, time_ms, _pixel_aspect(stream), range(key, number + 1))
                is_usable = timeline.is_shown[number] and not self.is_spoilt(chosen.depends_on)
                if is_usable and time_ms // self._every_ms > last_interval:
                    last_interval = time_ms // self._every_ms
                    yield chosen

    def is_spoilt(self, packets: range) -> bool:
        return bisect_left(self.damaged, packets.start) < bisect_left(self.damaged, packets.stop)

    def _numbered(self, container: av.container.InputContainer, stream: VideoStream) -> Iterator[Numbered]:
        """A file that is still being recorded is read only as far as it was listed."""
        own = (packet for packet in packets_of(container) if packet.stream_index == stream.index)
        for number, packet in zip(range(len(self._timeline.keys)), own, strict=False):
            if self._stopped.is_set():
                return
            packet.pts = number
            yield number, packet

    def _all_frames(self, codec: VideoCodecContext, packets: Iterator[Numbered]) -> Iterator[av.VideoFrame]:
        for number, packet in packets:
            if self._timeline.keys[number] >= 0:
                yield from self._decoded(codec, number, packet)
        yield from self._decoded(codec, len(self._timeline.keys) - 1, None)

    def _decoded(self, codec: VideoCodecContext, number: int, packet: "Packet | None") -> list[av.VideoFrame]:
        try:
            return codec.decode(packet)
        except av.FFmpegError:
            insort(self.damaged, number)
            return []


def first_of_each_interval(timeline: Timeline, every_ms: int) -> NDArray[np.intp]:
    """Gives the numbers of those packets."""
    shown = np.flatnonzero(timeline.is_shown)
    in_time = shown[np.argsort(timeline.times_ms[shown], kind="stable")]
    return in_time[np.unique(timeline.times_ms[in_time] // every_ms, return_index=True)[1]]


def needed_for(chosen: NDArray[np.intp], timeline: Timeline) -> NDArray[np.bool_]:
    """For each packet, whether it lies between a chosen one and the key frame from which that can be decoded."""
    starts = timeline.keys[chosen]
    # A frame that is shown before its key frame may also refer to frames before that.
    is_leading = timeline.times_ms[chosen] < timeline.times_ms[starts]
    starts = np.where(is_leading, timeline.keys[starts - 1], starts)
    size = len(timeline.keys) + 1
    return np.cumsum(np.bincount(starts, minlength=size) - np.bincount(chosen + 1, minlength=size))[:-1] > 0


def _needed_frames(
    codec: VideoCodecContext, packets: Iterator[Numbered], is_needed: NDArray[np.bool_], chosen: set[int]
) -> Iterator[av.VideoFrame]:
    last = np.flatnonzero(is_needed)[-1]
    for number, packet in packets:
        if not is_needed[number]:
            if packet.has_sidedata("new_extradata"):  # All later frames need these parameters.
                raise NeedsCareError
            continue
        if codec.name == "h264":  # In HEVC, a frame that is marked so may still serve a higher temporal layer.
            codec.skip_frame = "DEFAULT" if number in chosen else "NONREF"
        yield from codec.decode(packet)
        if number == last or not is_needed[number + 1]:
            yield from codec.decode(None)
            if number == last:
                return
            codec.flush_buffers()


def _codec_of(stream: VideoStream, threads: int) -> VideoCodecContext:
    codec = stream.codec_context
    codec.thread_count, codec.thread_type = threads, "AUTO"
    # "explode" makes a decoder report what it would paint over. That of H.264 marks such frames anyway, and with
    # "explode" it would also refuse the faulty notes that some cameras put beside intact frames.
    checks = "crccheck" if codec.name == "h264" else "crccheck+explode"
    codec.options = {"err_detect": checks, "max_pixels": str(_MOST_PIXELS)}
    return codec


def _pixel_aspect(stream: VideoStream) -> float:
    return float(stream.sample_aspect_ratio or 1)
