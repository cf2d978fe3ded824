"""Summing vectors over the nodes while the computation goes on, in fp32, in bf16 or in a few bits a value."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastload.training.config.settings import DTYPES
from fastload.training.parallel.flat_layout import ROW
from fastload.training.parallel.quantization import QUANTIZERS, Quantizer

BYTES_PER_VALUE = {"fp32": 4.0, "bf16": 2.0} | {name: each.row_bytes / ROW for name, each in QUANTIZERS.items()}
_MOST_ROWS = (1 << 25) // ROW  # A long vector is sent in pieces, which bounds the memory for intermediate results.

Wait = Callable[[], object]


class CompressedSum:
    def __init__(self, group: Any, precision: str, weights: Tensor) -> None:
        """It carries vectors that are laid out like `weights`. All ranks of `group` must send the same parts."""
        self.group, self._precision = group, precision
        # What quantising left out is added to the next vector, so that nothing is lost for good. This is error
        # feedback (Karimireddy et al., 2019, arXiv 1901.09847).
        self.residual = torch.zeros_like(weights) if precision in QUANTIZERS else None
        self._background = _Background(weights.device) if precision in QUANTIZERS else None

    def start_summing(self, values: Tensor, start: int = 0) -> Wait:
        """`values` are the part of a vector from `start` on. Once the result has been called, they hold the sums."""
        if self._background is not None and self.residual is not None:
            residual, quantizer = self.residual[start : start + len(values)], QUANTIZERS[self._precision]
            return self._background.start(partial(_sum_quantized, values, residual, self.group, quantizer))
        rounded = values.to(DTYPES[self._precision])
        summing = dist.all_reduce(rounded, group=self.group, async_op=True)

        def wait() -> None:
            assert summing is not None
            summing.wait()
            values.copy_(rounded)

        return wait


class _Background:
    """Runs functions in turn beside the computation: on a stream of their own on a GPU, and on a thread on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "fastload-sum")

    def start(self, function: Callable[[], None]) -> Wait:
        if self._stream is None:
            return self._thread.submit(function).result
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()
        return self._stream.record_event().wait


@torch.no_grad()
def _sum_quantized(values: Tensor, residuals: Tensor, group: Any, quantizer: Quantizer) -> None:
    """Bytes cannot be added on their way as an all-reduce adds floats, so the nodes exchange them and add in fp32."""
    if not len(values):
        return
    for sums, residual in zip(*(flat.view(-1, ROW).split(_MOST_ROWS) for flat in (values, residuals)), strict=True):
        packed = quantizer.pack(residual.add_(sums))
        residual -= quantizer.unpack(packed)
        if group.size() == 2:  # This sends as little as the general way, but rounds once and waits once.
            torch.add(*map(quantizer.unpack, _gathered(packed, group)), out=sums)
        else:
            sums.copy_(_sum_by_parts(packed, residual, group, quantizer))
        residual.nan_to_num_(0, 0, 0)


def _sum_by_parts(packed: Tensor, residual: Tensor, group: Any, quantizer: Quantizer) -> Tensor:
    """Each node adds up one part of the rows and sends it to all. What it rounds away joins its own `residual`."""
    nodes, rows, (pack, unpack, row_bytes) = group.size(), len(packed), quantizer
    padded = torch.cat([packed, packed.new_zeros(-rows % nodes, row_bytes)])
    received, rows_each = torch.empty_like(padded), len(padded) // nodes
    dist.all_to_all_single(received, padded, group=group)
    own_sums = unpack(received).view(nodes, rows_each, ROW).sum(0)
    own_packed = pack(own_sums)
    own_residual = residual[group.rank() * rows_each :][:rows_each]
    own_residual += (own_sums - unpack(own_packed))[: len(own_residual)]
    return unpack(_gathered(own_packed, group).flatten(0, 1)[:rows])


def _gathered(own: Tensor, group: Any) -> Tensor:
    """Every node's tensor, stacked. All go out at once, where an all-gather's ring would wait once for each node."""
    copies = own.repeat(group.size(), 1, 1)
    received = torch.empty_like(copies)
    dist.all_to_all_single(received, copies, group=group)
    return received
