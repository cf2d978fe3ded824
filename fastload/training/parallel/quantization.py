"""Quantising rows of fp32 values to a few bits each, for a thin link.

Packing turns (rows, ROW) floats into (rows, row_bytes) bytes, of which the last hold the row's scale. Zeros stay zeros.
Unpacking is exact, so it gives the same bits on every kind of machine. A row with a value that is not finite gets a
scale that is not finite either, so that every node sees the fault.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.training.parallel.flat_layout import ROW

_MANTISSA_BITS = 23  # The exponent of an fp32 number lies above these.
_THRESHOLD = 0.7  # Of a row's mean magnitude. It is that of Li et al. (2016, arXiv 1605.04711).


class Quantizer(NamedTuple):
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor], Tensor]
    row_bytes: int


def _pack_bytes(rows: Tensor) -> Tensor:
    """The scale is a power of two, so its exponent alone is sent."""
    least_scale = rows.abs().amax(1, keepdim=True) / 127
    exponents = ((least_scale.view(torch.int32) >> _MANTISSA_BITS) & 255).add_(1).clamp_(max=255).to(torch.uint8)
    return torch.cat([(rows / _powers_of_two(exponents)).round_().to(torch.int8).view(torch.uint8), exponents], 1)


def _unpack_bytes(packed: Tensor) -> Tensor:
    return packed[:, :ROW].view(torch.int8) * _powers_of_two(packed[:, ROW:])


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << _MANTISSA_BITS).view(torch.float32)


def _pack_signs(rows: Tensor) -> Tensor:
    """Each value becomes −1, 0 or 1 times the scale in bf16 that leaves the least error. Four share a byte."""
    magnitudes = rows.abs()
    is_kept = magnitudes > _THRESHOLD * magnitudes.mean(1, keepdim=True)
    scales = (magnitudes * is_kept).sum(1, keepdim=True) / is_kept.sum(1, keepdim=True).clamp_(min=1)
    quarters = ((rows > 0).to(torch.uint8) * 2).where(is_kept, 1).chunk(4, 1)
    codes = quarters[0] | quarters[1] << 2 | quarters[2] << 4 | quarters[3] << 6
    return torch.cat([codes, scales.bfloat16().view(torch.uint8)], 1)


def _unpack_signs(packed: Tensor) -> Tensor:
    codes, scales = packed[:, :-2], packed[:, -2:].clone().view(torch.bfloat16)
    return (torch.cat([codes >> shift & 3 for shift in (0, 2, 4, 6)], 1).view(torch.int8) - 1) * scales.float()


QUANTIZERS = {
    "int8": Quantizer(_pack_bytes, _unpack_bytes, ROW + 1),
    "int2": Quantizer(_pack_signs, _unpack_signs, ROW // 4 + 2),
}
