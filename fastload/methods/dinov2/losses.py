"""Cross-entropy over many prototypes, and KoLeo. Both are computed in fp32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastload.hardware import products
from fastload.methods.dinov2.head import Projection

# The gradient of a logit lies between -1 and 1, and is often near 1e-6. Times this, it fits the range of fp16.
_BOOST = 2.0**14


def chunks(rows: int, prototypes: Tensor) -> list[slice]:
    """The rows of logits that exist at a time: enough for an efficient product, but only a little memory."""
    if torch.compiler.is_compiling():  # The compiler would fuse the chunks into one kernel, and keep them all anyway.
        return [slice(0, rows)]
    size = max((1 << 26 if prototypes.is_cuda else 6 << 20) // len(prototypes), 16)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def product(left: Tensor, right: Tensor) -> Tensor:
    """In the precision of `right`, but with a result in fp32: in bf16, logits near 25 would come in steps of 1/8."""
    left = left.to(right.dtype)
    if right.is_cuda and right.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    if right.T.is_contiguous():
        return products.linear(left.float(), right.T.float())
    return left.float() @ right.float()


def cross_entropy(
    student: Projection,
    weights: Tensor,
    targets_of: Callable[[slice], Tensor],
    temperature: float,
    prototype_grads: Tensor,
) -> tuple[Tensor, Tensor]:
    """weight × H(target, softmax(logits / temperature)) of each row, and their sum's gradient for the features.

    The gradient for the prototypes is added to `prototype_grads`. Both follow from softmax − target, a chunk of rows
    at a time, so no logits are kept for a backward pass. `targets_of` gives the distributions of those rows.
    """
    features, prototypes = student
    largest = weights.max().clamp(min=1e-30)
    # These are made first, since small tensors made between the large ones would break up a CPU's heap.
    losses, feature_grads = torch.empty_like(weights), torch.empty_like(features)
    for rows in chunks(len(features), prototypes):
        target = targets_of(rows)
        log_probabilities = product(features[rows] / temperature, prototypes.T).log_softmax(1)
        losses[rows] = -torch.linalg.vecdot(target, log_probabilities)
        grads = log_probabilities.exp_().sub_(target)
        if prototypes.dtype == torch.float32:
            prototype_grads.addmm_(grads.T, features[rows] * (weights[rows, None] / temperature))
            feature_grads[rows] = grads @ prototypes
        else:
            grads = grads.mul_(_BOOST).to(prototypes.dtype)
            weighted = (features[rows] * (weights[rows, None] / largest)).to(prototypes.dtype)
            prototype_grads.addcmul_(product(grads.T, weighted), largest / (_BOOST * temperature))
            feature_grads[rows] = product(grads, prototypes) / _BOOST
        # These are freed before the next chunk's are made, to lower the peak of memory.
        del target, log_probabilities, grads
    return losses * weights, feature_grads * (weights[:, None] / temperature)


def with_gradients(value: Tensor, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
    """Makes `value` a function of `inputs` for autograd, given gradients that are already known. It uses those up."""
    return _KnownGradients.apply(value, grads, *inputs)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(known.mul_(grad) for known in ctx.saved_tensors)


def koleo(features: Tensor, weights: Tensor) -> Tensor:
    """Spreads each of the (views × images, width) features from its nearest neighbour in the same view.

    This is the mean of −log(distance) of Sablayrolles et al. (2019, arXiv 1806.03198, eq. 3).
    The result is summed with each image's weight. Images of weight 0 are padding, and nobody's neighbour.
    """
    x = F.normalize(features.float().unflatten(0, (-1, len(weights))), dim=-1, eps=1e-8)
    with torch.no_grad():
        is_candidate = (weights > 0) & ~torch.eye(len(weights), dtype=torch.bool, device=x.device)
        nearest = (x @ x.mT).masked_fill(~is_candidate, -torch.inf).argmax(-1, keepdim=True).expand_as(x)
    distances = F.pairwise_distance(x, x.gather(1, nearest), eps=1e-8)
    return -((distances + 1e-8).log() * (weights * is_candidate.any(1))).sum()
