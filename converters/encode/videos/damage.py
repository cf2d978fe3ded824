"""Damage that shows in a video's bytes, and that FFmpeg would pass over in silence."""

from pathlib import Path

from av import Packet
from av.video.stream import VideoStream

_BLANK = bytes(16)
_MOST_BETWEEN_BLOCKS = 256  # The headers of a cluster and a block take fewer bytes than this.
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def declared_bytes(path: Path, stream: VideoStream) -> int:
    """Gives the least size that the file's header or index promises."""
    if not _is_matroska(stream):
        last = stream.index_entries[-1] if len(stream.index_entries) else None
        return last.pos + last.size if last else 0
    with path.open("rb") as file:
        before, found, rest = file.read(256).partition(_MATROSKA_SEGMENT)
    # The first set bit tells how many bytes the size takes. A live recording has only ones, for an unknown size.
    length = 9 - rest[0].bit_length() if rest else 0
    ones = (1 << 7 * length) - 1
    size = int.from_bytes(rest[:length]) & ones
    return 0 if size == ones else len(before + found) + length + size


class DamageFinder:
    """It is given the packets of all streams in turn, and lists the numbers of the video's damaged ones."""

    def __init__(self, stream: VideoStream) -> None:
        self.damaged: list[int] = []
        self._stream, self._count = stream, 0
        self._codec, setup = stream.codec_context.name, stream.codec_context.extradata or b""
        place = {"h264": 4, "hevc": 21}.get(self._codec, len(setup))
        # Each unit of a packet follows its length. Where start codes part them, as in MPEG-TS, zeros may be padding.
        self._length_bytes = 1 + (setup[place] & 3) if setup[:1] == b"\x01" and place < len(setup) else 0
        self._is_matroska = _is_matroska(stream)
        self._block_start = self._block_end = 0

    def add(self, packet: "Packet[VideoStream]") -> None:
        is_own = packet.stream_index == self._stream.index
        content = bytes(packet) if is_own and self._length_bytes else b""
        # Either kind of damage has most likely begun within the packet before.
        if (self._follows_a_hole(packet) or content.startswith(_BLANK)) and self._count:
            self.damaged.append(self._count - 1)
        if is_own:
            if packet.is_corrupt or (_BLANK in content and self._has_blank_slice(content)):
                self.damaged.append(self._count)
            self._count += 1

    def _follows_a_hole(self, packet: "Packet[VideoStream]") -> bool:
        """Where Matroska's structure is damaged, FFmpeg goes on at the next cluster."""
        if not self._is_matroska or packet.pos is None:
            return False
        is_hole = bool(self._block_end) and packet.pos > self._block_end + _MOST_BETWEEN_BLOCKS
        if packet.pos != self._block_start:  # One block may hold several packets of sound.
            self._block_start = self._block_end = packet.pos
        self._block_end += packet.size + sum(each.data_size for each in packet.iter_sidedata())
        return is_hole

    def _has_blank_slice(self, content: bytes) -> bool:
        """An unfinished download or a bad sector leaves zeros, which a decoder may take for a picture.

        A sound slice of H.264 or HEVC never has three zeros in a row. Other units may hold a camera's own data.
        """
        end = 0
        while (start := end + self._length_bytes) < len(content):
            end = start + int.from_bytes(content[end:start])
            is_slice = content[start] & 0x1F in (1, 5) if self._codec == "h264" else content[start] >> 1 < 32
            if is_slice and _BLANK in content[start:end].rstrip(b"\0"):
                return True
        return False


def _is_matroska(stream: VideoStream) -> bool:
    return stream.container.format.name.startswith("matroska")
