"""Matrix products in fp32 through oneDNN, on the CPUs where that is faster.

torch gives fp32 products to MKL, which is slow on AMD's processors. There oneDNN is about twice as fast with AVX-512,
and a sixth faster with AVX2. Elsewhere these functions are torch's plain ones.
"""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

# Below this many multiplications, the call costs more than oneDNN saves.
_FEWEST_MULTIPLICATIONS = 1 << 24
# A convolution rearranges its weights at every call. With AVX2 it gains so little that this needs many rows to pay.
_FEWEST_ROWS_WITH_AVX2 = 320
# Weights that do not fit in the cache are taken a tile at a time.
_MOST_CONVOLUTION_WEIGHTS, _TILE_WEIGHTS = 1 << 22, 1 << 20
# A dilation does not change a kernel of 1 × 1. Without one, torch hands that kernel back to MKL when it has one thread.
_DILATION = 2
# torch convolves an image of up to this many values with a slow kernel of its own.
_SMALL_IMAGE = 20_480


@functools.cache
def onednn_is_faster() -> bool:
    has_avx = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return has_avx and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@functools.cache
def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear of (rows, inputs), for use without autograd."""
    if not _gains(x, len(weight)):
        return F.linear(x, weight, bias)
    image, tiles = _as_image(x), _tiles(*weight.shape)

    def of_tile(tile: slice) -> Tensor:
        kernel = _as_kernel(weight[tile])
        return _as_rows(F.conv2d(image, kernel, None if bias is None else bias[tile], dilation=_DILATION))

    if len(tiles) == 1:
        return of_tile(tiles[0])
    result = x.new_empty(len(x), len(weight))
    for tile in tiles:
        result[:, tile] = of_tile(tile)
    return result


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """grad @ weight"""
    if not _gains(grad, weight.shape[1]):
        return grad @ weight
    terms = (
        F.conv_transpose2d(_as_image(grad[:, tile]), _as_kernel(weight[tile]), dilation=_DILATION)
        for tile in _tiles(*weight.shape)
    )
    return _as_rows(functools.reduce(Tensor.add_, terms))


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """grad.T @ x"""
    if not (_gains(x, grad.shape[1]) and _has_avx512()):  # With AVX2, oneDNN's kernel for this loses to MKL's.
        return grad.T @ x
    shape = [grad.shape[1], x.shape[1], 1, 1]
    return conv2d_weight(_as_image(x), shape, _as_image(grad), dilation=_DILATION).flatten(1)


class Linear(nn.Linear):
    """A linear layer for (rows, inputs) that takes these products, in its backward pass too."""

    def forward(self, input: Tensor) -> Tensor:
        if _gains(input, self.out_features):
            return _Linear.apply(input, self.weight, self.bias)
        return super().forward(input)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return input_gradient(grad, weight), weight_gradient(grad, x), grad.sum(0)


def _gains(x: Tensor, outputs: int) -> bool:
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32:
        return False
    is_large = x.numel() * outputs >= _FEWEST_MULTIPLICATIONS and x.numel() > _SMALL_IMAGE
    has_enough_rows = len(x) >= _FEWEST_ROWS_WITH_AVX2 or _has_avx512()
    return is_large and has_enough_rows and bool(torch.backends.mkldnn.enabled) and onednn_is_faster()


def _tiles(outputs: int, inputs: int) -> list[slice]:
    """Cuts a weight's rows into parts that a convolution takes at once. Each is a whole number of vectors wide."""
    if outputs * inputs <= _MOST_CONVOLUTION_WEIGHTS:
        return [slice(None)]
    size = 16 * max(_TILE_WEIGHTS // inputs // 16, 1)
    return [slice(start, start + size) for start in range(0, outputs, size)]


def _as_image(rows: Tensor) -> Tensor:
    """(rows, width) as one image that is one pixel high, with its channels last in memory."""
    return rows.contiguous()[None, None].permute(0, 3, 1, 2)


def _as_rows(image: Tensor) -> Tensor:
    return image[0, :, 0].T


def _as_kernel(weight: Tensor) -> Tensor:
    return weight.contiguous()[:, :, None, None]
