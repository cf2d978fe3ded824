"""The loss of a segmenter. It is a mean over the images, so it does not depend on how a batch is split."""

import torch
from torch import Tensor


def for_pixels(logits: Tensor, masks: Tensor, dice_weight: float) -> tuple[Tensor, dict[str, Tensor]]:
    """Cross-entropy and the Dice loss (Milletari et al., 2016, arXiv 1606.04797), with measures to log.

    In the Dice loss, each class of an image counts equally, however few pixels it has. A pixel counts for nothing if
    its value in `masks` is no class's number, and an image that has only such pixels adds 0.
    """
    classes, sides = logits.shape[1], (2, 3)
    log_probabilities = logits.float().contiguous().log_softmax(1)
    truth = (masks[:, None] == torch.arange(classes, device=masks.device)[:, None, None]).float()
    probabilities = log_probabilities.exp() * truth.sum(1, keepdim=True)
    true_pixels = truth.sum(sides)  # This and the like are (images, classes).
    known_pixels, is_present = true_pixels.sum(1).clamp(min=1), true_pixels > 0
    cross_entropy = -(log_probabilities * truth).sum((1, *sides)) / known_pixels
    dice = 2 * (probabilities * truth).sum(sides) / (probabilities.sum(sides) + true_pixels).clamp(min=1)
    dice_loss = ((1 - dice) * is_present).sum(1) / is_present.sum(1).clamp(min=1)
    loss = cross_entropy + dice_weight * dice_loss
    return loss.mean(), {"cross_entropy": cross_entropy.mean(), "dice_loss": dice_loss.mean()}
