"""Decoders other than the workers' own libjpeg-turbo. Each module imports its library, and is imported on demand."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

MOST_IMAGES = 256  # in one call


class DecoderOptions(NamedTuple):
    threads: int
    hardware_load: float = 0.65  # the share of each batch for the GPU's fixed-function JPEG engines


class Decoded(NamedTuple):
    pictures: NDArray[np.int64]  # (images, 3): the address of dense RGB pixels, height and width; zeros if refused
    memory: Any  # what owns the pixels


class Decoder(Protocol):
    """One thread uses it at a time. EXIF orientation is ignored, as in the workers and in FFCV."""

    def __init__(self, device: torch.device, options: DecoderOptions) -> None: ...

    def decode(self, jpegs: Sequence[NDArray[np.uint8]], stream: int | None) -> Decoded:
        """Work that is queued on `stream` afterwards sees the pixels, for as long as the result is referenced."""
