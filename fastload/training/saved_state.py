"""Which of a learner's tensors a checkpoint holds, and under which names. docs/formats.md lists them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastload.errors import UsageError
from fastload.runs.checkpoints import Checkpoint
from fastload.training.flat_weights import FlatWeights
from fastload.training.learner import Learner


class _Entry(NamedTuple):
    tensor: Tensor  # Of a sharded parameter, these are only this rank's rows.
    weights: FlatWeights | None = None
    parameter: str = ""

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.weights.whole_shapes[self.parameter] if self.weights else self.tensor.shape)


@torch.no_grad()
def whole_tensors(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """One gathered tensor at a time, on the device. All ranks must call it together."""
    for name, (tensor, weights, parameter) in _entries(learner).items():
        yield name, weights.whole(parameter, tensor) if weights else tensor


@torch.no_grad()
def load(learner: Learner, files: Mapping[str, Checkpoint]) -> None:
    """`files` gives the file that holds each tensor."""
    entries, optimizer = _entries(learner), learner.optimizer
    _require_same_shapes(entries, files)
    scale = optimizer.loss_scale.clone()
    for name, (tensor, weights, parameter) in entries.items():
        if tensor.numel():
            tensor.copy_(files[name].read(name, weights.own_rows(parameter) if weights else None))
    if learner.execution.precision != "fp16" or optimizer.loss_scale == 1:  # It was saved in another precision.
        optimizer.loss_scale.copy_(scale)
    learner.use_new_weights()


def _entries(learner: Learner) -> dict[str, _Entry]:
    moving, optimizer = learner.trained.moving, learner.optimizer
    vectors = [("adam_mean", moving, optimizer.mean), ("adam_square", moving, optimizer.square)]
    entries = {name: _Entry(tensor) for name, tensor in learner.method.state().items()}
    for role, sharded in zip(("student", "teacher"), learner.sharded_modules, strict=False):
        vectors += [(role, weights, weights.master) for weights in (sharded.moving, sharded.fixed)]
        entries |= {f"{role}.{name}": _Entry(buffer) for name, buffer in sharded.saved_buffers().items()}
    for role, weights, flat in vectors:
        entries |= {f"{role}.{name}": _Entry(rows, weights, name) for name, rows in weights.layout.views(flat).items()}
    for name in ("updates", "loss_scale", "good_streak"):
        entries[f"optimizer.{name}"] = _Entry(getattr(optimizer, name))
    return entries


def _require_same_shapes(entries: Mapping[str, _Entry], files: Mapping[str, Checkpoint]) -> None:
    """A user's method can change between two starts without any setting showing it."""
    saved = {name: file.shape(name) for name, file in files.items()}
    built = {name: entry.whole_shape for name, entry in entries.items()}
    problems = [
        f"  {name}: was {saved.get(name, 'absent')}, is now {built.get(name, 'absent')}"
        for name in sorted(saved | built, reverse=True)
        if saved.get(name) != built.get(name)
    ]
    if problems:
        raise UsageError(
            f"{len(problems)} tensors of the model differ from those in {next(iter(files.values())).path}:",
            *problems[:8],
            "Restore the model to resume, or start a new run with --out.",
        )
