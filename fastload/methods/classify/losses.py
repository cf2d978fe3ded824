"""The losses for one class an image and for several. Each is a mean over the images."""

import torch
import torch.nn.functional as F
from torch import Tensor


def one_class(logits: Tensor, labels: Tensor, log_priors: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Cross-entropy with adjusted logits (Menon et al., 2021, arXiv 2007.07314), and the accuracy.

    `labels` are the numbers of classes, or after mixing their shares. Smoothing moves a target towards the priors.
    Even shares would give every image far more of a rare class than its prior, and so make that the answer to all.
    """
    if labels.ndim == 1:
        labels = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    shares = labels.float()
    targets = (1 - smoothing) * shares + smoothing * log_priors.exp()
    accuracy = shares.gather(1, logits.argmax(1, keepdim=True)).mean()
    return F.cross_entropy(logits.float() + log_priors, targets), accuracy


def several_classes(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Binary cross-entropy, and the share of images whose labels are all right. A label of -1 is unknown."""
    is_known = labels >= 0
    losses = F.binary_cross_entropy_with_logits(logits.float(), labels.float().clamp(min=0), reduction="none")
    is_right = ((logits > 0) == (labels > 0)) | ~is_known
    return (losses * is_known).sum(1).mean(), is_right.all(1).float().mean()
