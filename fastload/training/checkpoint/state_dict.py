"""Which of a training step's tensors a checkpoint holds, and under which names. docs/formats.md lists them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.optim.registry import OPTIMIZERS
from fastload.training.parallel.flat_params import FlatParams
from fastload.training.train_step import TrainStep
from fastload.wording import counted, option

# Tensors whose names start so hold what a node has not yet told the others. A run can go on without them.
OWN = "own_"


class _Entry(NamedTuple):
    tensor: Tensor  # Of a sharded parameter, these are only this rank's rows.
    weights: FlatParams | None = None
    parameter: str = ""

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.weights.whole_shapes[self.parameter] if self.weights else self.tensor.shape)


@torch.no_grad()
def whole_tensors(train_step: TrainStep) -> Iterator[tuple[str, Tensor]]:
    """One gathered tensor at a time, on the device. All ranks must call it together."""
    for name, (tensor, weights, parameter) in _entries(train_step).items():
        yield name, weights.whole(parameter, tensor) if weights else tensor


@torch.no_grad()
def load(train_step: TrainStep, files: Mapping[str, Checkpoint]) -> None:
    """`files` gives the file that holds each tensor."""
    entries, optimizer = _entries(train_step), train_step.optimizer
    _require_same_shapes(entries, files)
    scale = optimizer.loss_scale.clone()
    for name, (tensor, weights, parameter) in entries.items():
        if tensor.numel() and name in files:
            tensor.copy_(files[name].read(name, weights.own_rows(parameter) if weights else None))
    if train_step.execution.precision != "fp16" or optimizer.loss_scale == 1:  # It was saved in another precision.
        optimizer.loss_scale.copy_(scale)
    train_step.use_new_weights()


def is_own(name: str) -> bool:
    return name.startswith((f"{OWN}unsent.", f"{OWN}ahead."))


def differs_by_node(name: str, settings: Mapping[str, Any]) -> bool:
    """Under local SGD, each node has an optimiser of its own. `settings` are those of a checkpoint's metadata."""
    of_optimizer = ("optimizer", *OPTIMIZERS[settings["optim"]["name"]].state_names)
    return is_own(name) or (settings["sync_every"] > 1 and name.partition(".")[0] in of_optimizer)


def vectors(train_step: TrainStep) -> list[tuple[str, FlatParams, Tensor]]:
    """Each flat vector, after the prefix of its tensors' names and the weights whose layout it has."""
    moving = train_step.trained.moving
    found = [(name, moving, flat) for name, flat in train_step.optimizer.state.items()]
    for role, sharded in train_step.sharded_modules.items():
        found += [(role, weights, weights.master) for weights in (sharded.moving, sharded.fixed)]
    return found + [(f"{OWN}{name}", moving, flat) for name, flat in train_step.own_vectors.items()]


def small_tensors(train_step: TrainStep) -> dict[str, Tensor]:
    """Gives the saved tensors that every rank holds whole."""
    tensors = dict(train_step.method.state())
    for role, sharded in train_step.sharded_modules.items():
        tensors |= {f"{role}.{name}": buffer for name, buffer in sharded.saved_buffers().items()}
    return tensors | {f"optimizer.{name}": counter for name, counter in train_step.optimizer.counters.items()}


def _entries(train_step: TrainStep) -> dict[str, _Entry]:
    entries = {name: _Entry(tensor) for name, tensor in small_tensors(train_step).items()}
    for role, weights, flat in vectors(train_step):
        entries |= {f"{role}.{name}": _Entry(rows, weights, name) for name, rows in weights.layout.views(flat).items()}
    return entries


def _require_same_shapes(entries: Mapping[str, _Entry], files: Mapping[str, Checkpoint]) -> None:
    """A user's method can change between two starts without any setting showing it."""
    saved = {name: file.shape(name) for name, file in files.items()}
    built = {name: entry.whole_shape for name, entry in entries.items()}
    problems = [
        f"  {name}: was {saved.get(name, 'absent')}, is now {built.get(name, 'absent')}"
        for name in sorted(saved | built, reverse=True)
        if saved.get(name) != built.get(name) and not is_own(name)
    ]
    if problems:
        raise UsageError(
            f"The model differs in {counted(len(problems), 'tensor')} from {next(iter(files.values())).path}:",
            *problems[:8],
            f"Restore the model to resume, or start a new run with {option('out')}.",
        )
