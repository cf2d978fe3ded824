"""Matrix products in fp32 through oneDNN, on the CPUs where that is faster.

torch gives fp32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it, and is about twice
as fast there. Elsewhere the two are level, and these functions are torch's plain ones.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

# Below this many multiplications, the call costs more than oneDNN saves.
_FEWEST_MULTIPLICATIONS = 1 << 24
# A convolution rearranges its weights at every call, which only pays while they fit in the cache.
_MOST_CONVOLUTION_WEIGHTS = 1 << 22
# A dilation does not change a kernel of 1 × 1. Without one, torch hands that kernel back to MKL when it has one thread.
_DILATION = 2


@functools.cache
def onednn_is_faster() -> bool:
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear of (rows, inputs), for use without autograd."""
    if not _gains(x, len(weight)):
        return F.linear(x, weight, bias)
    if weight.numel() > _MOST_CONVOLUTION_WEIGHTS:
        return F.linear(x.contiguous().to_mkldnn(), weight, bias).to_dense()
    kernel = weight.contiguous()[:, :, None, None]
    return F.conv2d(_as_image(x), kernel, bias, dilation=_DILATION)[0, :, 0].T


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """grad @ weight"""
    return linear(grad, weight.T) if _gains(grad, weight.shape[1]) else grad @ weight


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x"""
    if not _gains(x, grad.shape[1]):
        return grad.T @ x
    shape = [grad.shape[1], x.shape[1], 1, 1]
    return conv2d_weight(_as_image(x), shape, _as_image(grad), dilation=_DILATION).flatten(1)


def _gains(x: Tensor, outputs: int) -> bool:
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32:
        return False
    return x.numel() * outputs >= _FEWEST_MULTIPLICATIONS and onednn_is_faster()


def _as_image(rows: Tensor) -> Tensor:
    """(rows, width) as one image that is one pixel high, with its channels last in memory."""
    return rows.contiguous()[None, None].permute(0, 3, 1, 2)
