"""Setting a GPU decoder's threads and hardware load by measurement. The best load differs from one GPU to the next."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.decoders import Decoder, DecoderOptions

_LOADS = (0.0, 0.25, 0.5, 0.65, 0.8, 0.9, 1.0)


def search(rate_of: Callable[[DecoderOptions], float], most_threads: int, tune_threads: bool) -> DecoderOptions:
    """The best load with all threads; then the fewest threads that, at some load, come within 5% of that."""
    rates = {DecoderOptions(most_threads, load): 0.0 for load in _LOADS}
    rates = {options: rate_of(options) for options in rates}
    best = max(rates, key=rates.__getitem__)
    if not rates[best]:  # One refused image can make the whole sample fail, which leaves nothing to compare.
        return DecoderOptions(most_threads)
    enough = 0.95 * rates[best]
    while tune_threads and best.threads > 1:
        # Fewer threads shift the balance towards the hardware.
        fewer = [DecoderOptions(best.threads // 2, load) for load in _LOADS if load >= best.hardware_load][:3]
        rate, options = max((rate_of(options), options) for options in fewer)
        if rate < enough:
            break
        best = options
    return best


def decoding_rate(
    kind: type[Decoder], device: torch.device, jpegs: Sequence[NDArray[np.uint8]], options: DecoderOptions
) -> float:
    """Images per second that were not refused, in the best of three runs after the first."""
    decoder, rates = kind(device, options), []
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    for _ in range(4):
        started = time.perf_counter()
        try:
            decoded = decoder.decode(jpegs, stream.cuda_stream if stream else None)
        except (RuntimeError, ValueError):  # Other options may work. If none does, the start-up check says why.
            return 0.0
        if stream:
            stream.synchronize()
        rates.append(np.count_nonzero(decoded.pictures[:, 0]) / (time.perf_counter() - started))
    return float(max(rates[1:]))
