"""Comparing batches view by view."""

import torch


def crops_of(batch):
    """One (batch, 3, size, size) tensor per view."""
    return [*batch.images[0], *batch.images[1]] if isinstance(batch.images, tuple) else [batch.images]


def worst_error(ours, theirs):
    """The largest mean absolute error of any one crop, over an epoch of two loaders."""
    views = [pair for a, b in zip(ours, theirs, strict=True) for pair in zip(crops_of(a), crops_of(b), strict=True)]
    return torch.cat([(a.cpu().float() - b.float()).abs().mean((1, 2, 3)) for a, b in views]).max()
