"""Whether two models' answers to the same queries differ by more than chance."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.runs.answers import LEVEL, Answers

_MOST_FLIPPED_GROUPS, _FLIPS = 200, 20_000
_ROUNDING = 1e-6  # Stored credits have the precision of fp32.


class Comparison(NamedTuple):
    difference: float  # This is the first model's measure minus the second's.
    p_value: float
    beyond_noise: bool


def compare(first: Answers, second: Answers) -> Comparison:
    """A paired permutation test. If two models are equally good, which of them wins a group is a coin's toss.

    For right-or-wrong answers without groups, that is McNemar's exact test.
    """
    assert first.queries == second.queries and np.array_equal(first.sizes, second.sizes)
    leads = first.credits - second.credits
    leads = leads[np.abs(leads) > _ROUNDING * first.sizes]
    p_value = _chance_of_such_a_lead(leads) if len(leads) else 1.0
    return Comparison(float(leads.sum()) / first.count, p_value, p_value < LEVEL)


def _chance_of_such_a_lead(leads: NDArray[np.float64]) -> float:
    total, tosses = abs(float(leads.sum())), len(leads)
    if np.ptp(np.abs(leads)) == 0:

        def chance_of(heads: int) -> float:
            log_ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
            return math.exp(log_ways - tosses * math.log(2))

        wins = int((leads > 0).sum())
        return min(2 * sum(map(chance_of, range(min(wins, tosses - wins) + 1))), 1.0)
    if tosses > _MOST_FLIPPED_GROUPS:
        return 2 * NormalDist().cdf(-total / float(np.linalg.norm(leads)))
    signs = 2 * np.random.default_rng(0).integers(2, size=(_FLIPS, tosses), dtype=np.int8) - 1
    return (1 + int((np.abs(signs @ leads) >= total * (1 - _ROUNDING)).sum())) / (1 + _FLIPS)


def sentence(measure: str, first: Answers, of_first: str, second: Answers, of_second: str) -> str:
    """`of_first` and `of_second` say whose answers they are, as "at the start" does."""
    difference, p_value, beyond_noise = compare(first, second)
    measure = measure if measure.startswith(("k-NN", "mAP", "mIoU")) else measure[0].upper() + measure[1:]
    change = f"{abs(100 * difference):.1f} points {'higher' if difference > 0 else 'lower'}"
    finding = f"that is {change}" if difference else "the difference is zero"
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    return (
        f"{measure} is {first} {of_first}, against {second} {of_second}. On the same {first.describe_queries()} "
        f"{finding}, which is {'beyond' if beyond_noise else 'within'} the noise ({chance})."
    )
