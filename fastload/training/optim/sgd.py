"""SGD with momentum, as torch.optim.SGD has it. Unlike in AdamW, the weight decay is a part of the gradient."""

from dataclasses import dataclass

import torch

from fastload.training.optim.update_rule import Update, UpdateRule


@dataclass
class Sgd(UpdateRule):
    momentum: float
    state_names = ("sgd_velocity",)

    def apply(self, update: Update) -> None:
        (velocity,) = update.state
        gradient = update.gradient.addcmul_(update.weights, update.weight_decay)
        velocity.mul_(torch.where(update.taken > 0, self.momentum, 1.0)).add_(gradient)
        update.weights.addcmul_(velocity, -update.lr)
