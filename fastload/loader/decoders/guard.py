"""Telling an image that a decoder refuses from a failure of the decoder or of its device, and saying either.

The libraries report all three alike, with one type of error or with a missing image. So whenever images are lost, the
decoder is given JPEGs that are known to be good, and the device is asked whether it still works.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import simplejpeg
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from fastload.errors import FastloadError
from fastload.loader import log
from fastload.loader.decoders import Decoded, Decoder
from fastload.wording import counted, option

_NOTABLE_SHARE, _ENOUGH_IMAGES = 0.02, 1000  # A share of refused images means little before this many were offered.
# A call that raises costs a new decoder and all the call's images, so a decoder that mostly raises only slows the CPU.
_RECENT_CALLS, _MOST_RAISED = 16, 8
_LEAST_SIDE = 64
_IF_OUT_OF_MEMORY = "If the GPU is out of memory, lower the batch size (in training, compute.micro_batch)."

# Each evaluation makes new loaders, which meet the same images again. So these remarks are made once in a process.
_remarks_made: set[tuple[str, str]] = set()


class DecoderHealth:
    """What is known of one engine's decoders. Until `trust` they are on trial: a failure raises, and none warns."""

    def __init__(self, name: str, device: torch.device, make_decoder: Callable[[], Decoder]) -> None:
        self.name, self.device, self.make_decoder = name, device, make_decoder
        self.refused = 0  # The workers decoded this many JPEGs because the decoder refused them or their chunk.
        self.last_error = ""
        self.is_given_up = False
        self._is_on_trial, self._may_fall_back = True, False
        self._offered = 0
        self._raised: deque[bool] = deque(maxlen=_RECENT_CALLS)
        self._lock = threading.Lock()

    def trust(self, may_fall_back: bool) -> None:
        self._is_on_trial, self._may_fall_back = False, may_fall_back
        self.refused = self._offered = 0
        self._raised.clear()

    def note_call(self, offered: int, refused: int, error: str) -> None:
        """Counts a call of a decoder that is known to work. `error` is what it raised, if anything."""
        with self._lock:
            self._offered, self.refused = self._offered + offered, self.refused + refused
            self._raised.append(bool(error))
            self.last_error = error or self.last_error
            if self._is_on_trial:
                return
            if sum(self._raised) >= _MOST_RAISED:
                self._give_up(
                    f"failed on {_MOST_RAISED} of its last {counted(len(self._raised), 'group')} of images", error
                )
            elif error:
                self._remark(
                    "error",
                    f"failed on a group of {counted(offered, 'image')}, which the CPU decoded instead. It still "
                    f"decodes others, and stays in use. Its error: {error}",
                )
            elif self._offered >= _ENOUGH_IMAGES and self.refused >= _NOTABLE_SHARE * self._offered:
                self._remark(
                    "share",
                    f"has refused {self.refused / self._offered:.0%} of the JPEGs so far. The CPU decodes those, which "
                    f"is slower. Converting with {option('quality', 95)} encodes them anew, as the usual kind.",
                )

    def note_failure(self, error: str) -> None:
        """The decoder cannot decode good JPEGs either."""
        if self._is_on_trial:
            raise FastloadError(error)
        if not self._may_fall_back:
            raise FastloadError(
                f"The {self._subject()} has stopped working: {error}",
                f'{_IF_OUT_OF_MEMORY} With the decoder "auto", the CPU takes over instead.',
            )
        with self._lock:
            self._give_up("has stopped working", f"{error}\n{_IF_OUT_OF_MEMORY}")

    def device_failure(self, error: str) -> RuntimeError:
        """It is no FastloadError: nothing can be saved from a broken device, and only a restart may overcome this."""
        return RuntimeError(
            f"The GPU failed under the {self._subject()}: {error}\nLook for Xid errors in dmesg, and start again. "
            'The decoder "cpu" shows whether the decoder is the cause.'
        )

    def _give_up(self, what: str, error: str) -> None:
        if not self.is_given_up:
            self.is_given_up = True
            self._warn(f"{what}, so the CPU has taken over the decoding, which is slower. Its error: {error}")

    def _remark(self, kind: str, text: str) -> None:
        if (self.name, kind) not in _remarks_made:
            _remarks_made.add((self.name, kind))
            self._warn(text)

    def _warn(self, text: str) -> None:
        """Every rank speaks for itself, since the others know nothing of its decoder."""
        log.warn(f"Warning: the {self._subject()} {text}")

    def _subject(self) -> str:
        rank = f" of rank {dist.get_rank()}" if dist.is_initialized() and dist.get_world_size() > 1 else ""
        return f"{self.name} decoder{rank} on {self.device}"


class GuardedDecoder:
    """One thread's decoder. It is made on first use, and anew after an error, which leaves DALI's unusable."""

    def __init__(self, health: DecoderHealth, stream: torch.cuda.Stream | None) -> None:
        self._health, self._stream = health, stream
        self._decoder: Decoder | None = None

    def still_serves(self) -> bool:
        """A decoder that has been given up is let go here, so that its device memory is freed."""
        if self._health.is_given_up:
            self._decoder = None
        return not self._health.is_given_up

    def decode(self, jpegs: Sequence[NDArray[np.uint8]], sides: NDArray[np.int64]) -> tuple[NDArray[np.int64], object]:
        """Addresses of pixels, 0 for each lost image, and the memory's owner. `sides` are heights and widths."""
        addresses, memory, error = self._attempt(jpegs, sides)
        lost = sides[addresses == 0]
        if len(lost) and (failure := self._failure_on_good_jpegs(lost, error)):
            self._health.note_failure(failure)
        else:
            self._health.note_call(len(jpegs), len(lost), error)
        return addresses, memory

    def _attempt(
        self, jpegs: Sequence[NDArray[np.uint8]], sides: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], Decoded | None, str]:
        try:
            self._decoder = self._decoder or self._health.make_decoder()
            decoded = self._decoder.decode(jpegs, self._stream.cuda_stream if self._stream else None)
        except Exception as error:  # Each library raises errors of its own.
            # Only the text is kept, because the traceback would keep the broken decoder's memory alive.
            self._decoder = None
            return np.zeros(len(jpegs), np.int64), None, in_one_line(error)
        # The plan's boxes lie inside the size that the row states; kernels must not meet a smaller picture.
        return np.where((decoded.pictures[:, 1:] == sides).all(1), decoded.pictures[:, 0], 0), decoded, ""

    def _failure_on_good_jpegs(self, lost: NDArray[np.int64], first_error: str) -> str:
        """They are as many and as large as the lost images, since a decoder that lacks memory may manage small ones."""
        side = max(math.ceil(math.sqrt(lost.prod(1).mean())), _LEAST_SIDE)
        addresses, memory, error = self._attempt([_plain_jpeg(side)] * len(lost), np.full_like(lost, side))
        try:
            if self._stream:
                self._stream.synchronize()
        except RuntimeError as device_error:
            raise self._health.device_failure(first_error or error or in_one_line(device_error)) from device_error
        del memory  # The device may write to it until the wait above has ended.
        return "" if addresses.all() else first_error or error or "it refuses JPEGs that are known to be good."


def _plain_jpeg(side: int) -> NDArray[np.uint8]:
    orange = np.full((side, side, 3), (255, 165, 0), np.uint8)
    return np.frombuffer(bytearray(simplejpeg.encode_jpeg(orange, colorsubsampling="420")), np.uint8)


def in_one_line(error: Exception) -> str:
    """DALI puts a traceback before the cause, so it is the end that is kept."""
    return " ".join(str(error).split())[-400:] or type(error).__name__
