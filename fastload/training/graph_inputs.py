"""A step's micro-batches at fixed addresses, where a CUDA graph reads them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastload.errors import FastloadError
from fastload.training.micro_batches import MicroBatch, ReplayedMicroStep


class GraphInputs:
    """Tensors on the device are copied in at every step. All else in a batch is frozen, so it must never change.

    Tensors on the host, such as a batch's indices, are left out, since a graph could not read them.
    """

    def __init__(self, first: list[MicroBatch], device: torch.device) -> None:
        self._device = device
        self.micro_batches: list[MicroBatch] = _map_leaves(self._own_copy, _as_replayed(first))
        self._tensors, self._frozen = self._split(self.micro_batches)
        self.bytes = sum(tensor.nbytes for tensor in self._tensors)

    @torch.no_grad()
    def fill(self, micro_batches: list[MicroBatch]) -> None:
        tensors, frozen = self._split(_as_replayed(micro_batches))
        if frozen != self._frozen:
            changes = (f"{old} became {new}" for old, new in zip(self._frozen, frozen, strict=False) if old != new)
            raise FastloadError(
                f"A CUDA graph needs the same shapes and plain values in every batch, but "
                f"{next(changes, 'their number changed')}. Pad the batches, or pass --set compute.cuda_graphs=false."
            )
        for own, given in zip(self._tensors, tensors, strict=True):
            own.copy_(given)

    def _own_copy(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.clone() if leaf.device.type == self._device.type else None

    def _split(self, micro_batches: list[MicroBatch]) -> tuple[list[Tensor], list[Any]]:
        """The tensors on the device, and a description of all that a graph freezes."""
        tensors, frozen = [], list[Any]()

        def note(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.device.type == self._device.type:
                tensors.append(leaf)
                frozen.append((leaf.dtype, tuple(leaf.shape)))
            elif isinstance(leaf, Tensor | None):
                frozen.append(None)
            elif isinstance(leaf, int | float | str | range):
                frozen.append(leaf)
            else:
                raise FastloadError(f"A CUDA graph cannot follow changes in the batch's {type(leaf).__name__}.")
            return leaf

        _map_leaves(note, micro_batches)
        return tensors, frozen


def _as_replayed(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    return [MicroBatch(batch, ReplayedMicroStep.like(micro_step)) for batch, micro_step in micro_batches]


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Goes through mappings, lists, tuples and data classes."""
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_leaves(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        vars(result).update(_map_leaves(function, vars(value)))
        return result
    return function(value)
