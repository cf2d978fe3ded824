"""The teacher's distributions over prototypes, by centring or by Sinkhorn-Knopp, a chunk of rows at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fastload.dinov2.head import Projection
from fastload.dinov2.losses import chunk_rows, logits_of


def centred(teacher: Projection, centre: Tensor, temperature: float) -> Iterator[Tensor]:
    shift = centre / temperature
    for features in teacher.features.split(chunk_rows(teacher.prototypes)):
        yield logits_of(features / temperature, teacher.prototypes).sub_(shift).softmax(1)


def sinkhorn_knopp(
    teachers: Sequence[Projection],
    counted: Sequence[Tensor],
    temperature: float,
    sum_over_ranks: Callable[[Tensor], object],
) -> list[Iterator[Tensor]]:
    """Balances each teacher's rows over its prototypes, across ranks. Rows whose `counted` is 0 are padding.

    Q = exp(logits / temperature) is stored once and never rewritten: the iterations only update a factor per row and
    a factor per prototype. All teachers share each of the three all-reduces.
    """
    kernels, shifts = zip(*(_shifted_exponentials(teacher, temperature) for teacher in teachers), strict=True)
    # Each rank subtracted its own maximum per prototype. The factors put it back, in float64, which has the range.
    columns, rows = [shift.double().exp() for shift in shifts], list(counted)
    for _ in range(3):
        sums = torch.cat([column * (row @ q) for q, row, column in zip(kernels, rows, columns, strict=True)])
        sum_over_ranks(sums)
        parts = sums.clamp(min=1e-300).split([len(column) for column in columns])
        columns = [column / part for column, part in zip(columns, parts, strict=True)]
        factors = [column.clamp(max=1e30).float() for column in columns]
        rows = [flags / (q @ f).clamp(min=1e-30) for q, f, flags in zip(kernels, factors, counted, strict=True)]

    def chunks(q: Tensor, row: Tensor, factor: Tensor, size: int) -> Iterator[Tensor]:
        for part, scale in zip(q.split(size), row.split(size), strict=True):
            yield part.mul_(factor).mul_(scale[:, None])

    return list(map(chunks, kernels, rows, factors, (chunk_rows(teacher.prototypes) for teacher in teachers)))


def _shifted_exponentials(teacher: Projection, temperature: float) -> tuple[Tensor, Tensor]:
    features, prototypes = teacher
    q = features.new_empty(len(features), len(prototypes))
    for part, rows in zip(q.split(chunk_rows(prototypes)), features.split(chunk_rows(prototypes)), strict=True):
        part.copy_(logits_of(rows / temperature, prototypes))
    shift = q.amax(0)
    return q.sub_(shift).exp_(), shift
