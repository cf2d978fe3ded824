"""Comparing batches view by view."""

import numpy as np
import torch

from fastload import Loader
from fastload.loader.pipeline.requests import Request


def pixels(path, recipe, **options):
    return Loader(path, recipe=recipe, **{"batch_size": 16, "drop_last": False, "dtype": torch.uint8, **options})


def empty_batch(loader):
    """A Loader never asks its pipeline for one, but evaluation does."""
    [batch] = loader._runner._pipelines[0].batches(iter([Request(0, np.arange(0))]))
    return batch


def crops_of(batch):
    """One (batch, 3, height, width) tensor for each crop."""
    return [crop for view in batch.images for crop in view] if isinstance(batch.images, tuple) else [batch.images]


def worst_error(ours, theirs):
    return errors(ours, theirs).max()


def errors(ours, theirs):
    """The mean absolute error of each crop, over an epoch of two loaders."""
    views = [pair for a, b in zip(ours, theirs, strict=True) for pair in zip(crops_of(a), crops_of(b), strict=True)]
    return torch.cat([(a.cpu().float() - b.float()).abs().mean((1, 2, 3)) for a, b in views])
