"""Muon (Jordan et al., 2024) for the matrices of hidden layers, and AdamW for all other parameters."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fastload.errors import UsageError
from fastload.training.optim import newton_schulz
from fastload.training.optim.adamw import AdamW
from fastload.training.optim.update_rule import RuleContext, Update
from fastload.training.parallel import whole_matrices
from fastload.wording import option

if TYPE_CHECKING:
    from fastload.training.parallel.topology import Topology


@dataclass
class Muon(AdamW):
    """A hidden matrix keeps its momentum where AdamW keeps its mean, and leaves the mean square at 0."""

    momentum: float
    gathers = True

    def setup(self, context: RuleContext) -> None:
        if not context.hidden_matrices:
            raise UsageError(
                "Muon is for the matrices of hidden layers, and none of those learns here. Pass "
                f"{option('optimizer', 'adamw')}, or let the method's `group` give some as `Group(hidden=True)`."
            )
        self._is_hidden = context.is_hidden
        self._dtype = _precision(context.dtype, context.ranks.device)
        self._matrices = whole_matrices.WholeMatrices(
            context.params, context.hidden_matrices, context.ranks, newton_schulz.orthogonalise
        )
        self._matrices.compare_nodes(self._dtype, context.wire)

    def apply(self, update: Update) -> None:
        hidden, (mean, _) = update.only(self._is_hidden), update.state
        hidden.move_average(mean, update.gradient, self.momentum)
        # This is Nesterov's momentum. The other rows of the gradient stay as they are, for AdamW.
        direction = update.gradient.lerp_(mean, self._is_hidden * self.momentum).to(self._dtype)
        self._matrices.transform(direction.view(-1))
        update.weights.mul_(1 - hidden.lr * update.weight_decay).addcmul_(direction, -hidden.lr)
        super().apply(update.only(~self._is_hidden))

    def describe(self) -> str:
        text = f"Muon for {self._matrices.count:,} of the matrices, and AdamW for the other parameters"
        if self._matrices.sent_dtype:
            text += "; the nodes round differently, so one sends Muon's steps to the others"
        return text

    def working_bytes(self, own: float, largest: int, topology: "Topology", dtype: torch.dtype) -> float:
        itemsize = _precision(dtype, topology.device).itemsize
        direction = own if itemsize < 4 else 0  # In fp32, it is in the gradient's memory.
        return itemsize * (direction + whole_matrices.working_values(own, largest, topology))


def _precision(of_model: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs only emulate bf16, and fp16 cannot hold a small gradient."""
    return torch.bfloat16 if of_model == torch.bfloat16 and device.type != "cpu" else torch.float32
