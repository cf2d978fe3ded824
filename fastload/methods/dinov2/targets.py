"""The teacher's distributions over prototypes: softmax((logits − centre) / temperature).

With centring, the centre is a running mean of the logits. Sinkhorn-Knopp (Caron et al., 2020, arXiv 2006.09882, eq. 5)
comes to the same form, since it only rescales rows and columns, and the softmax undoes any factor of a row. It finds a
new centre for each micro-batch.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastload.methods.dinov2.head import Projection
from fastload.methods.dinov2.losses import product


def distributions(prototypes: Tensor, centre: Tensor, temperature: Tensor, features: Tensor) -> Tensor:
    logits = product(features / temperature, prototypes.T)
    return logits.sub_(centre / temperature).softmax(1)


def sinkhorn_knopp_centres(
    teachers: Sequence[Projection],
    counted: Sequence[Tensor],
    temperature: Tensor,
    sum_over_ranks: Callable[[Tensor], object],
) -> list[Tensor]:
    """Balances each teacher's rows over its prototypes, across ranks. Rows whose `counted` is 0 are padding.

    Q = exp(logits / temperature) is stored once and never rewritten: the iterations only update a factor per row and
    a factor per prototype. All teachers share each of the three all-reduces.
    """
    kernels, shifts = zip(*(_shifted_exponentials(teacher, temperature) for teacher in teachers), strict=True)
    # Each rank subtracted its own maximum per prototype. The factors put it back, in float64, which has the range.
    columns, rows = [shift.double().exp() for shift in shifts], list(counted)
    for iterations_left in reversed(range(3)):
        sums = torch.cat([column * (row @ q) for q, row, column in zip(kernels, rows, columns, strict=True)])
        sum_over_ranks(sums)
        parts = sums.clamp(min=1e-300).split([len(column) for column in columns])
        columns = [column / part for column, part in zip(columns, parts, strict=True)]
        factors = [column.clamp(max=1e30).float() for column in columns]
        if iterations_left:  # The last scaling of the rows is left to the softmax.
            rows = [flags / (q @ f).clamp(min=1e-30) for q, f, flags in zip(kernels, factors, counted, strict=True)]
    return [(shift - factor.log()) * temperature for shift, factor in zip(shifts, factors, strict=True)]


def _shifted_exponentials(teacher: Projection, temperature: Tensor) -> tuple[Tensor, Tensor]:
    q = product(teacher.features / temperature, teacher.prototypes.T)
    shift = q.amax(0)
    return q.sub_(shift).exp_(), shift
