from dataclasses import replace

import torch

from fastload.models.heads import ClassHead
from fastload.models.outputs import vectors

CLASSES = ("cat", "=1+1", "007", "猫")


def with_random_head(weights, is_multi_label=False):
    """The head is standardised on noise, so that its answers differ from image to image."""
    torch.manual_seed(1)
    found = vectors(weights.build(torch.device("cpu")), torch.randn(8, len(weights.mean), *weights.sides))
    head = ClassHead(classes=CLASSES, width=found.shape[1], is_multi_label=is_multi_label)
    layers = head.build()
    layers.standardise_for(found)
    return replace(weights, head=head, head_tensors=layers.state_dict(prefix="head."))
