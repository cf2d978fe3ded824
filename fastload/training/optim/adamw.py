"""AdamW (Loshchilov and Hutter, 2019, arXiv 1711.05101, algorithm 2)."""

from dataclasses import dataclass

from fastload.training.optim.update_rule import Update, UpdateRule

_EPSILON = 1e-8


@dataclass
class AdamW(UpdateRule):
    betas: tuple[float, float]
    state_names = ("adam_mean", "adam_square")

    def apply(self, update: Update) -> None:
        (mean, square), (first_beta, second_beta) = update.state, self.betas
        work = update.gradient  # Its memory holds the intermediate results.
        update.move_average(mean, work, first_beta)
        update.move_average(square, work.square_(), second_beta)
        work.copy_(square).div_((1 - second_beta**update.number).float()).sqrt_().add_(_EPSILON)
        work.reciprocal_().mul_(mean)
        update.weights.mul_(1 - update.lr * update.weight_decay)
        update.weights.addcmul_(work, update.lr / (first_beta**update.number - 1).float())
