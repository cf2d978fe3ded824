"""Cross-entropy over many prototypes, and KoLeo. Both are computed in fp32."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastload.dinov2.head import Projection


def chunk_rows(prototypes: Tensor) -> int:
    """Rows of logits at a time: enough for an efficient product, and on a CPU few enough for the allocator to reuse."""
    elements = 1 << 26 if prototypes.is_cuda else 6 << 20
    return min(max(elements // len(prototypes), 16), 512 if prototypes.dtype == torch.float16 else 4096)


def logits_of(features: Tensor, prototypes: Tensor) -> Tensor:
    features = features.to(prototypes.dtype)
    if features.is_cuda and features.dtype != torch.float32:  # in bf16, logits near 25 would come in steps of 1/8
        return torch.mm(features, prototypes.T, out_dtype=torch.float32)
    return (features @ prototypes.T).float()


class _CrossEntropy(torch.autograd.Function):
    """The gradient of each chunk's logits, softmax − target, is used up at once, so that none is kept."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, prototypes: Tensor, weights: Tensor, targets: Iterable[Tensor], temperature: float
    ) -> tuple[Tensor, Tensor]:
        losses, feature_grads, start = torch.empty_like(weights), torch.empty_like(features), 0
        prototype_grads = torch.zeros_like(prototypes, dtype=torch.float32)
        # Factors are kept near 1 so that fp16 neither underflows nor, over 512 rows, overflows.
        boost = 64.0 if prototypes.dtype == torch.float16 else 1.0
        largest = weights.max().clamp(min=1e-30)
        weighted = (features * (weights / largest)[:, None]).to(prototypes.dtype)
        for target in targets:
            rows = slice(start, start + len(target))
            log_probabilities = logits_of(features[rows] / temperature, prototypes).log_softmax(1)
            losses[rows] = -torch.linalg.vecdot(target, log_probabilities)
            grads = log_probabilities.exp_().sub_(target)
            if prototypes.dtype == torch.float32:
                prototype_grads.addmm_(grads.T, weighted[rows])
            else:
                grads = (grads if boost == 1 else grads.mul_(boost)).to(prototypes.dtype)
                prototype_grads += grads.T @ weighted[rows]
            feature_grads[rows] = grads @ prototypes
            start = rows.stop
            del target, log_probabilities, grads
        assert start == len(features)
        feature_grads *= (weights / (boost * temperature))[:, None]
        ctx.save_for_backward(feature_grads, prototype_grads, largest / (boost * temperature))
        ctx.dtype = prototypes.dtype
        losses *= weights
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        feature_grads, prototype_grads, factor = ctx.saved_tensors
        return feature_grads * grad, prototype_grads.mul_(factor * grad).to(ctx.dtype), None, None, None


def cross_entropy(
    student: Projection, weights: Tensor, targets: Iterable[Tensor], temperature: float
) -> tuple[Tensor, Tensor]:
    """Σ weight × H(target, softmax(logits / temperature)), and each row's part of it, without gradient.

    `targets` yields the rows' distributions in consecutive chunks.
    """
    total, parts = _CrossEntropy.apply(*student, weights, targets, temperature)
    return total, parts


def koleo(features: Tensor) -> Tensor:
    """Spreads each of the (views, batch, width) features from its nearest neighbour in the view; summed over views."""
    x = F.normalize(features.float(), dim=-1, eps=1e-8)
    if x.shape[1] < 2:
        return x.sum() * 0
    with torch.no_grad():
        similarities = x @ x.mT
        similarities.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
        nearest = similarities.argmax(-1, keepdim=True).expand_as(x)
    return -(F.pairwise_distance(x, x.gather(1, nearest), eps=1e-8) + 1e-8).log().mean(1).sum()
