"""What goes into a step's forward and backward passes, and what comes out."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastload.errors import FastloadError
from fastload.loader.batch import map_tensors
from fastload.training.method import MicroStep
from fastload.transfer import upload


class MicroBatch(NamedTuple):
    batch: Any  # This is what the method's `prepare` returned.
    micro_step: MicroStep


class ReplayedMicroStep(MicroStep):
    """A micro-batch's place in every step that a CUDA graph will replay. So it has no step of its own."""

    @classmethod
    def like(cls, micro_step: MicroStep) -> "ReplayedMicroStep":
        return cls._make((None, *micro_step[1:]))

    @property
    def step(self) -> NoReturn:
        raise FastloadError("the loss reads micro_step.step, which a CUDA graph would freeze. Read it in `prepare`")


class StepSums(NamedTuple):
    """They are summed over the ranks that take the step together."""

    gradient: Tensor  # It is flat, and still times the loss scale.
    statistics: Tensor
    squared_norms: Tensor  # There is one for each part of the gradient that is clipped on its own.


def on_device(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: upload(tensor, device), batch)
