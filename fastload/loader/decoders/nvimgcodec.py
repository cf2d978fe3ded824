"""nvImageCodec, the decoder inside DALI, by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia import nvimgcodec

from fastload.loader.decoders import Decoded, DecoderOptions

_CPU_ONLY_DEVICE = -99_999  # This is the library's NVIMGCODEC_DEVICE_CPU_ONLY.


class Decoder:
    def __init__(self, device: torch.device, options: DecoderOptions) -> None:
        self._on_gpu, kinds = device.type == "cuda", nvimgcodec.BackendKind
        backends = [nvimgcodec.Backend(kinds.HYBRID_CPU_GPU if self._on_gpu else kinds.CPU_ONLY)]
        if self._on_gpu and options.hardware_load:
            backends.insert(0, nvimgcodec.Backend(kinds.HW_GPU_ONLY, load_hint=options.hardware_load))
        self._decoder = nvimgcodec.Decoder(
            device_id=device.index if self._on_gpu else _CPU_ONLY_DEVICE,
            max_num_cpu_threads=options.threads,
            backends=backends,
            options=":fancy_upsampling=1",
        )
        self._parameters = nvimgcodec.DecodeParams(apply_exif_orientation=False, color_spec=nvimgcodec.ColorSpec.SRGB)

    def decode(self, jpegs: Sequence[NDArray[np.uint8]], stream: int | None) -> Decoded:
        images = self._decoder.decode(list(jpegs), params=self._parameters, cuda_stream=stream or 0)
        # If refused images are left out instead of being None, there is no telling which they are.
        if len(images) != len(jpegs):
            images = [None] * len(jpegs)
        return Decoded(np.array([self._picture(image) for image in images], np.int64), (images, jpegs, self._decoder))

    def _picture(self, image: Any) -> tuple[int, int, int]:
        if image is None:
            return 0, 0, 0
        array = image.__cuda_array_interface__ if self._on_gpu else image.__array_interface__
        height, width, *channels = array["shape"]
        dense = channels == [3] and array["typestr"] == "|u1" and array.get("strides") in (None, (3 * width, 3, 1))
        return (array["data"][0], height, width) if dense else (0, 0, 0)
