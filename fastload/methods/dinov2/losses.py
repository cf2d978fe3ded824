"""Cross-entropy over many prototypes, and KoLeo. Both are computed in fp32."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastload.hardware import products
from fastload.methods.dinov2.head import Projection

# The gradient of a logit lies between -1 and 1, and is often near 1e-6. Times this, it fits the range of fp16.
_BOOST = 2.0**14


def chunks(rows: int, prototypes: Tensor) -> list[slice]:
    """The rows of logits that exist at a time: enough for an efficient product, but only a little memory."""
    # A multiple of 16 rows keeps each chunk aligned, as compiled code wants its inputs.
    size = 16 * max((1 << 26 if prototypes.is_cuda else 24 << 20) // len(prototypes) // 16, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def product(left: Tensor, right: Tensor) -> Tensor:
    """In the precision of `right`, but with a result in fp32: in bf16, logits near 25 would come in steps of 1/8."""
    left = left.to(right.dtype)
    if right.is_cuda and right.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    if right.T.is_contiguous():
        return products.linear(left.float(), right.T.float())
    return left.float() @ right.float()


class Targets(NamedTuple):
    """The distributions of a student's rows. They are made a chunk at a time, as `of(sources[chunk])`."""

    of: Callable[[Tensor], Tensor]
    sources: Tensor


def cross_entropy(
    student: Projection,
    weights: Tensor,
    targets: Targets,
    temperature: float,
    prototype_grads: Tensor,
    of_chunk: Callable[..., None],
) -> tuple[Tensor, Tensor]:
    """weight × H(target, softmax(logits / temperature)) of each row, and their sum's gradient for the features.

    The gradient for the prototypes is added to `prototype_grads`. Both follow from softmax − target, a chunk of rows
    at a time, so no logits are kept for a backward pass. `of_chunk` is `cross_entropy_of_chunk`, compiled or not. The
    loop stays outside it, since the compiler would fuse the chunks and hold all their logits at once.
    """
    features, prototypes = student
    # These are made first, since small tensors made between the large ones would break up a CPU's heap.
    losses, feature_grads = torch.empty_like(weights), torch.empty_like(features)
    for rows in chunks(len(features), prototypes):
        chunk, its_targets = Projection(features[rows], prototypes), Targets(targets.of, targets.sources[rows])
        of_chunk(chunk, weights[rows], its_targets, temperature, losses[rows], feature_grads[rows], prototype_grads)
    return losses, feature_grads


def cross_entropy_of_chunk(
    student: Projection,
    weights: Tensor,
    targets: Targets,
    temperature: float,
    losses: Tensor,
    feature_grads: Tensor,
    prototype_grads: Tensor,
) -> None:
    """Fills `losses` and `feature_grads`, and adds to `prototype_grads`."""
    (features, prototypes), target = student, targets.of(targets.sources)
    log_probabilities = product(features / temperature, prototypes.T).log_softmax(1)
    losses.copy_(-torch.linalg.vecdot(target, log_probabilities) * weights)
    grads, row_factors = log_probabilities.exp_().sub_(target), weights[:, None] / temperature
    if prototypes.dtype == torch.float32:
        prototype_grads.addmm_(grads.T, features * row_factors)
        feature_grads.copy_(products.input_gradient(grads, prototypes) * row_factors)
    else:
        grads, largest = grads.mul_(_BOOST).to(prototypes.dtype), weights.max().clamp(min=1e-30)
        weighted = (features * (weights[:, None] / largest)).to(prototypes.dtype)
        prototype_grads.addcmul_(product(grads.T, weighted), largest / (_BOOST * temperature))
        feature_grads.copy_(product(grads, prototypes) / _BOOST * row_factors)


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
