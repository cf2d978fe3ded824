"""How sure an accuracy is, and whether two models differ by more than chance."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.wording import counted

_LEVEL = 0.05  # Intervals cover 95%, and a difference counts if chance would give it less often than this.

Answers = NDArray[np.bool_]  # For each query, this says whether a model named its class.


def interval(answers: Answers) -> tuple[float, float]:
    """Wilson's score interval, which also holds for few queries and near 0% or 100%."""
    count, accuracy, z = len(answers), float(answers.mean()), NormalDist().inv_cdf(1 - _LEVEL / 2)
    centre = accuracy + z**2 / (2 * count)
    reach = z * math.sqrt(accuracy * (1 - accuracy) / count + (z / (2 * count)) ** 2)
    return max((centre - reach) / (1 + z**2 / count), 0.0), min((centre + reach) / (1 + z**2 / count), 1.0)


def with_interval(answers: Answers) -> str:
    low, high = interval(answers)
    return f"{answers.mean():.1%} ({low:.1%} to {high:.1%})"


class Comparison(NamedTuple):
    difference: float  # This is the first model's accuracy minus the second's.
    p_value: float
    beyond_noise: bool


def compare(first: Answers, second: Answers) -> Comparison:
    """McNemar's exact test. If two models are equally good, a query that only one gets right is a coin's toss."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    tosses = wins + losses

    def chance_of(heads: int) -> float:
        log_ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
        return math.exp(log_ways - tosses * math.log(2))

    p_value = min(2 * sum(map(chance_of, range(min(wins, losses) + 1))), 1.0)
    return Comparison((wins - losses) / len(first), p_value, p_value < _LEVEL)


def sentence(measure: str, first: Answers, of_first: str, second: Answers, of_second: str) -> str:
    """`of_first` and `of_second` say whose answers they are, as "at the start" does."""
    difference, p_value, beyond_noise = compare(first, second)
    change = f"{abs(100 * difference):.1f} points {'higher' if difference > 0 else 'lower'}"
    finding = f"that is {change}" if difference else "the difference is zero"
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    return (
        f"{measure} is {with_interval(first)} {of_first}, against {with_interval(second)} {of_second}. On the same "
        f"{counted(len(first), 'image')} {finding}, which is {'beyond' if beyond_noise else 'within'} the noise "
        f"({chance})."
    )
