"""Reused output memory. Fresh memory costs a page fault for every page of every batch."""

import functools
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from fastload.loader.native.pool import aligned_bytes


class _Loan(weakref.ref[NDArray[np.uint8]]):
    """A weak reference to a view of a block, which keeps the block itself."""

    block: NDArray[np.uint8] | None = None


class BufferPool:
    """A block comes back only when the last tensor that views it is gone, so no batch is ever overwritten."""

    def __init__(self, spare: int) -> None:
        self._free: deque[_Loan] = deque(maxlen=spare)
        self._lent: dict[int, object] = {}  # A weak reference calls back only if it is still alive itself.

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = dtype.itemsize * torch.Size(shape).numel()
        if count == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._free.pop().block if self._free else None
        if block is None or len(block) < count:
            block = aligned_bytes(count)
        lease = block[:count]  # This view lives exactly as long as the tensor's storage, because torch holds it.
        # Both callbacks are built-in functions. So dropping a batch runs no Python code, in which a Ctrl-C could land.
        loan = _Loan(lease, self._free.append)
        loan.block = block
        self._lent[id(loan)] = loan, weakref.ref(lease, functools.partial(self._lent.pop, id(loan)))
        return torch.from_numpy(lease).view(dtype).view(shape)
