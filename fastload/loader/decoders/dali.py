"""DALI: an external source into the `mixed` decoder, or on a CPU into the CPU decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from fastload.loader.decoders import MOST_IMAGES, Decoded, DecoderOptions


def define_pipeline(device: torch.device, options: DecoderOptions) -> Any:
    """The default, dynamic executor gives each batch its own memory, which lives while its output is referenced."""
    on_gpu = device.type == "cuda"
    # DALI need not prefetch, because the engine keeps two of these pipelines busy.
    pipeline = Pipeline(MOST_IMAGES, options.threads, device.index if on_gpu else None, prefetch_queue_depth=1)
    with pipeline:
        jpegs = fn.external_source(name="jpegs", dtype=types.UINT8, ndim=1, no_copy=True)
        gpu: Any = (
            {"device": "mixed", "hw_decoder_load": options.hardware_load, "jpeg_fancy_upsampling": True}
            if on_gpu
            else {}
        )
        images = fn.decoders.image(jpegs, output_type=types.RGB, adjust_orientation=False, **gpu)
        pipeline.set_outputs(images)
    return pipeline


class Decoder:
    def __init__(self, device: torch.device, options: DecoderOptions) -> None:
        self._pipeline = define_pipeline(device, options)
        self._pipeline.build()

    def decode(self, jpegs: Sequence[NDArray[np.uint8]], stream: int | None) -> Decoded:
        """One bad image raises, and the other images of the call are lost with it."""
        [images] = self._pipeline.run(stream, jpegs=list(jpegs))
        pictures = [(image.data_ptr(), *shape[:2]) for image, shape in zip(images, images.shape(), strict=True)]
        return Decoded(np.array(pictures, np.int64), (images, jpegs, self._pipeline))
