"""Muon (Jordan et al., 2024) for the matrices of hidden layers, and AdamW for all other parameters."""

from dataclasses import dataclass

import torch

from fastload.errors import UsageError
from fastload.training.optim import newton_schulz
from fastload.training.optim.adamw import AdamW
from fastload.training.optim.update_rule import RuleContext, Update
from fastload.training.parallel import whole_matrices
from fastload.wording import option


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
        # A CPU that computes in 16 bits may only emulate them, and fp16 cannot hold a small gradient.
        has_bf16 = context.dtype == torch.bfloat16 and not context.is_hidden.is_cpu
        self._dtype = torch.bfloat16 if has_bf16 else torch.float32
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
        sent = ". The nodes round differently, so one sends its results to the others" * self._matrices.is_sent
        return f"Muon for {self._matrices.count:,} of the matrices, and AdamW for the other parameters{sent}"

    def working_values(self, own: float, largest: int) -> float:
        return whole_matrices.working_values(own, largest)
