"""The Newton-Schulz iteration, which keeps a matrix's singular vectors and brings its singular values close to 1."""

import math

import torch
from torch import Tensor

from fastload.hardware import products

# A step turns each singular value s into a·s + b·s³ + c·s⁵. These are the numbers of torch.optim.Muon.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_STEPS = 5
_SMALLEST_NORM = 1e-7


def orthogonalise(matrices: Tensor) -> None:
    """Works in place on (count, rows, columns).

    The results' entries have a root mean square of about 0.2, as those of AdamW's steps do. So AdamW's learning rate
    and weight decay carry over (Liu et al., 2025, arXiv 2502.16982).
    """
    wide = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
    norms = torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp_(min=_SMALLEST_NORM)
    scale = 0.2 * math.sqrt(wide.shape[2])
    if wide.is_cpu and wide.dtype == torch.float32:  # A CPU is fastest with one matrix in its cache at a time.
        for matrix, norm in zip(wide, norms, strict=True):
            torch.mul(_iterate_on_gram_matrix(matrix / norm), scale, out=matrix)
    else:
        torch.mul(_iterate(wide.div_(norms)), scale, out=wide)


def _iterate(x: Tensor) -> Tensor:
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _iterate_on_gram_matrix(x: Tensor) -> Tensor:
    """The same iteration for one matrix, with a third of the arithmetic if that is nine times as wide as high.

    Each step multiplies x by a polynomial in x·xᵀ. So the steps can be taken on that small square, and their product
    applied to x once. This squares the condition number, which fp32 can bear and 16 bits cannot.
    """
    times_transpose = products.linear  # a, b ↦ a·bᵀ. All the squares are symmetric, and commute.
    gram, product = times_transpose(x, x), None
    for steps_left in reversed(range(_STEPS)):
        factor = times_transpose(gram, gram).mul_(_C).add_(gram, alpha=_B)
        factor.diagonal().add_(_A)
        product = factor if product is None else times_transpose(product, factor)
        if steps_left:
            gram = times_transpose(times_transpose(factor, gram), factor)
    assert product is not None
    return times_transpose(product.T, x.T)
