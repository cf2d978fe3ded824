"""The weighted k-NN of Wu et al. (2018, arXiv 1805.01978), with the bank spread over the ranks; and effective rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from fastload.evaluation.features import Features, Watcher, joined, rank_and_world_size

_TEMPERATURE = 0.07
_QUERY_ROWS, _BANK_ROWS = 1024, 16_384  # Only 64 MB of similarities exist at a time, whatever the data's size.


class KnnAnswers(NamedTuple):
    """For each query, whether its class came first, and whether it was among the first five."""

    top1: NDArray[np.bool_]
    top5: NDArray[np.bool_]


def _nearest(similarities: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best, places = similarities.topk(min(k, similarities.shape[1]), dim=1)
    return best, labels.expand_as(similarities).gather(1, places)


@torch.no_grad()
def knn_answers(
    bank: Features, queries: Features, ks: Sequence[int], watch: Watcher = lambda *_: None
) -> dict[int, KnnAnswers]:
    """For each k, which of the labelled queries it gets right. Empty if either side has no label.

    All ranks must call this.
    """
    if (bank.labels < 0).any():
        bank = Features(*(column[bank.labels >= 0] for column in bank))
    vectors, truths = (joined(column[queries.labels >= 0]) for column in queries)
    classes = joined(bank.labels.unique()).unique()
    if not len(truths) or not len(classes):
        return {}
    truths, classes, bank_labels = (labels.to(vectors.device) for labels in (truths, classes, bank.labels))
    correct = torch.zeros(len(ks), len(truths), 2, dtype=torch.bool, device=truths.device)
    for start in range(0, len(truths), _QUERY_ROWS):
        watch(start / len(truths), f"neighbours of {start:,}/{len(truths):,} queries")
        chunk, truth = vectors[start : start + _QUERY_ROWS], truths[start : start + _QUERY_ROWS]
        best, votes = chunk.new_zeros(len(chunk), 0, dtype=torch.float32), truth.new_zeros(len(chunk), 0)
        for part, labels in zip(*(column.split(_BANK_ROWS) for column in (bank.vectors, bank_labels)), strict=True):
            more, more_votes = _nearest(chunk.float() @ part.float().T, labels, max(ks))
            best, votes = _nearest(torch.cat([best, more], 1), torch.cat([votes, more_votes], 1), max(ks))
        best, votes = _nearest(joined(best, 1), joined(votes, 1), max(ks))
        weights, columns = (best / _TEMPERATURE).exp(), torch.searchsorted(classes, votes)
        for row, k in enumerate(ks):
            scores = best.new_zeros(len(chunk), len(classes)).scatter_add_(1, columns[:, :k], weights[:, :k])
            top_scores, top = scores.topk(min(5, len(classes)), dim=1)
            hits = (classes[top] == truth[:, None]) & (top_scores > 0)
            correct[row, start : start + _QUERY_ROWS] = torch.stack([hits[:, 0], hits.any(1)], 1)
    return {k: KnnAnswers(*answers.T) for k, answers in zip(ks, correct.cpu().numpy(), strict=True)}


@torch.no_grad()
def effective_rank(vectors: Tensor) -> float:
    """exp of the entropy of the normalised singular values (Garrido et al., 2023, arXiv 2210.02885, eq. 1).

    It is 1 for collapsed features, and at most their width.
    """
    gram = vectors.new_zeros(vectors.shape[1], vectors.shape[1], dtype=torch.float64)
    for part in vectors.split(_BANK_ROWS):
        gram.addmm_(part.double().T, part.double())
    if rank_and_world_size()[1] > 1:
        dist.all_reduce(gram)
    gram = gram.cpu()
    if not gram.isfinite().all():
        return float("nan")
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-300)).sum().exp())
