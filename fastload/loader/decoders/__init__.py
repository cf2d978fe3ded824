"""Decoders other than the workers' own libjpeg-turbo. Each module imports its library, and is imported on demand."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

MOST_IMAGES = 256  # A decoder takes at most this many images in one call.


class DecoderOptions(NamedTuple):
    threads: int
    hardware_load: float = 0.65  # This share of each batch goes to the GPU's fixed-function JPEG engines.


class Decoded(NamedTuple):
    # The shape is (images, 3). A row holds the address of dense RGB pixels, the height and the width, or zeros if the
    # decoder refused the image.
    pictures: NDArray[np.int64]
    memory: Any  # The pixels stay valid while this object lives.


class Decoder(Protocol):
    """One thread uses it at a time. EXIF orientation is ignored, as in the workers and in FFCV."""

    def __init__(self, device: torch.device, options: DecoderOptions) -> None: ...

    def decode(self, jpegs: Sequence[NDArray[np.uint8]], stream: int | None) -> Decoded:
        """Work that is queued on `stream` afterwards sees the pixels, for as long as the result is referenced.

        The library's errors pass through, whatever their cause. A decoder that has raised is not used again.
        """
