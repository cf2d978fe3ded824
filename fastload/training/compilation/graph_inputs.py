"""A step's micro-batches at fixed addresses, where a CUDA graph reads them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastload.errors import FastloadError
from fastload.training.data.micro_batches import MicroBatch, ReplayedMicroStep
from fastload.wording import option

_USE_A_TENSOR = "Have `prepare` give it as a tensor with device=self.device"


class GraphFailure(FastloadError):
    """A step cannot be captured, or its batch differs from the captured one in something that a graph has frozen."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"A CUDA graph cannot take this step: {reason}.",
            f"To go on without one, pass {option('set', {'compute.cuda_graphs': False})}. The run resumes from its "
            "last checkpoint.",
        )
        self.reason = reason


class TensorOnTheHost:
    """It takes the place of such a tensor, like a batch's indices, which is harmless unless the loss uses it."""

    def __init__(self, place: str) -> None:
        self._place = place

    def _refuse(self) -> NoReturn:
        raise FastloadError(f"the loss uses {self._place}, which is on the host. {_USE_A_TENSOR}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and torch probe every argument for such attributes.
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, index: object) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = (argument for argument in (*args, *(kwargs or {}).values()) if isinstance(argument, cls))
        next(given, cls("a tensor of the batch"))._refuse()


class GraphInputs:
    """Tensors on the device are copied in at every step. All else in a batch is frozen, so it must never change."""

    def __init__(self, first: list[MicroBatch], device: torch.device) -> None:
        self._device = device
        self.micro_batches = [
            MicroBatch(_map_leaves(self._own_copy, batch, "batch"), ReplayedMicroStep.like(micro_step))
            for batch, micro_step in first
        ]
        self._leaves = [self._leaves_of(micro_batch) for micro_batch in self.micro_batches]
        self.bytes = sum(leaf.nbytes for each in self._leaves for leaf in each.values() if isinstance(leaf, Tensor))

    @torch.no_grad()
    def fill(self, micro_batches: list[MicroBatch]) -> None:
        for own, micro_batch in zip(self._leaves, micro_batches, strict=True):
            given, step = self._leaves_of(micro_batch), micro_batch.micro_step.step
            for place in own | given:
                old, new = own.get(place, "absent"), given.get(place, "absent")
                if _described(old) != _described(new):
                    fix = "Pad every batch to one shape" if isinstance(old, Tensor) else _USE_A_TENSOR
                    change = f"{place} was {_described(old)}, and is {_described(new)} at step {step + 1:,}"
                    raise GraphFailure(f"{change}. {fix}")
                if isinstance(old, Tensor):
                    old.copy_(new)

    def _own_copy(self, leaf: Any, place: str) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone() if leaf.device.type == self._device.type else TensorOnTheHost(place)
        if not isinstance(leaf, int | float | str | None):
            raise FastloadError(f"a graph cannot follow changes in {place}, a {type(leaf).__name__}. {_USE_A_TENSOR}")
        return leaf

    def _leaves_of(self, micro_batch: MicroBatch) -> dict[str, Any]:
        """By their places, the tensors on the device and all that a graph freezes."""
        leaves: dict[str, Any] = {"micro_step": tuple(micro_batch.micro_step[1:])}

        def note(leaf: Any, place: str) -> None:
            is_on_host = isinstance(leaf, Tensor) and leaf.device.type != self._device.type
            if not is_on_host and not isinstance(leaf, TensorOnTheHost):
                leaves[place] = leaf

        _map_leaves(note, micro_batch.batch, "batch")
        return leaves


def _described(leaf: Any) -> str:
    return f"{tuple(leaf.shape)} of {leaf.dtype}" if isinstance(leaf, Tensor) else repr(leaf)


def _map_leaves(function: Callable[[Any, str], Any], value: Any, place: str) -> Any:
    """Goes through mappings, lists, tuples and data classes. `function` also gets each leaf's place, as in batch[0]."""
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item, f"{place}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_leaves(function, item, f"{place}[{number}]") for number, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):  # This way sets those of a frozen one too.
            object.__setattr__(result, name, _map_leaves(function, getattr(value, name), f"{place}.{name}"))
        return result
    return function(value, place)
