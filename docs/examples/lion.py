"""A further optimiser: Lion (Chen et al., 2023, arXiv 2302.06675), which steps by the sign of a moving average.

python lion.py betons/pets
"""

import sys
from dataclasses import dataclass

import fastload
from fastload.training.optim.registry import OPTIMIZERS
from fastload.training.optim.update_rule import Update, UpdateRule


@dataclass
class Lion(UpdateRule):
    betas: tuple[float, float]  # This gets the setting optim.betas.
    state_names = ("lion_mean",)

    def apply(self, update: Update) -> None:
        (mean,) = update.state
        direction = update.gradient.lerp(mean, self.betas[0]).sign_()
        update.weights.mul_(1 - update.lr * update.weight_decay).addcmul_(direction, -update.lr)
        update.move_average(mean, update.gradient, self.betas[1])


OPTIMIZERS["lion"] = Lion  # For an optimiser inside fastload, this is a line of training/optim/registry.py.

if __name__ == "__main__":
    rates = {"optim.peak_lr": 3e-4, "optim.betas": (0.9, 0.99)}
    fastload.train(sys.argv[1], config="tiny", optimizer="lion", set=rates)
