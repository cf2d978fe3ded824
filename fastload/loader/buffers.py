"""Reused output memory. Fresh memory costs a page fault for every page of every batch."""

import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.native.pool import aligned_bytes


class BufferPool:
    """A block comes back only when the last tensor that views it is gone, so no batch is ever overwritten."""

    def __init__(self, spare: int) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=spare)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = dtype.itemsize * torch.Size(shape).numel()
        if count == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._free.pop() if self._free else None
        if block is None or len(block) < count:
            block = aligned_bytes(count)
        lease = block[:count]  # This view lives exactly as long as the tensor's storage, because torch holds it.
        weakref.finalize(lease, self._free.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)
