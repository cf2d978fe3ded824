"""An optimiser that needs each gradient whole, as Muon does. Loading the method from this file registers it."""

from dataclasses import dataclass

from fastload.training.optim.registry import OPTIMIZERS
from fastload.training.optim.update_rule import UpdateRule
from tests.methods import own


@dataclass
class Normalised(UpdateRule):
    gathers = True

    def apply(self, update):
        params = update.params
        for name, rows in params.layout.views(update.gradient.view(-1)).items():
            rows /= params.whole(name, rows).norm() + 1e-3
        update.weights.addcmul_(update.gradient, -update.lr)


OPTIMIZERS["normalised"] = Normalised


class Own(own.Own):
    pass
