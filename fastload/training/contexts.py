"""What a method is told: first about its run, and then about the rank that holds its modules."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastload.beton.pixels import PixelFormat
from fastload.training.config.settings import Execution, RunSettings


class RunContext(NamedTuple):
    """The defaults serve where a method is asked something before there is a run."""

    settings: RunSettings
    total_steps: int = 1
    classes: Sequence[str] = ()
    data_pixels: PixelFormat | None = None  # This has all of the data's bands. None stands for RGB.
    earlier_lengths: tuple[int, ...] = ()  # The run had finished at these steps, and was then made longer.


class RankContext(NamedTuple):
    model: nn.Module
    averaged: nn.Module | None
    frozen: nn.Module | None
    device: torch.device
    execution: Execution
    sum_over_ranks: Callable[[Tensor], object]
