"""Which runs answered the same queries, and whether the best of those beats the others by more than chance."""

import math
from collections.abc import Collection, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fastload.runs import verdict
from fastload.runs.answers import LEVEL, MEASURES, Answers, measure_in
from fastload.runs.comparing.records import RunRecord
from fastload.runs.metrics import Line

POWER = 0.8  # With the number of queries that is named, a test finds the difference this often.
_NO_DIFFERENCE = 1e-6  # Stored credits have the precision of fp32.


class PairedTest(NamedTuple):
    difference: float  # This is the run's measure minus the best one's.
    p_value: float  # This allows for the number of runs.
    beyond_noise: bool
    queries_to_settle: int | None  # Only a tie has it, and only if the measures differ at all.


class Entry(NamedTuple):
    record: RunRecord
    answers: Answers | None
    test: PairedTest | None = None  # The best of a set has none.


def paired_sets(records: Sequence[RunRecord]) -> list[list[Entry]]:
    """Each set has the runs that can be paired, the best first. Larger sets come first, and unpaired runs last."""
    sets: dict[object, list[tuple[RunRecord, Answers]]] = {}
    unpaired = []
    for record in records:
        answers = Answers.in_line(record.evaluation) if record.measure else None
        if answers is None:
            unpaired.append([Entry(record, None)])
        else:
            sets.setdefault(task_of(record, record.evaluation), []).append((record, answers))
    return [*map(_ranked, sorted(sets.values(), key=len, reverse=True)), *unpaired]


def task_of(record: RunRecord, evaluation: Line) -> object:
    """This is equal for evaluations whose values can be compared: those of the same queries, labels and measure."""
    # A backbone's k-NN and a classifier's head each name one class for a query, so both are accuracies.
    measure = "top1" if (key := measure_in(evaluation)) == "knn_top1" else key
    if answers := Answers.in_line(evaluation):
        queries: object = answers.queries, answers.sizes.tobytes()
    else:
        queries = evaluation.get("measured_on") or record.folder  # The first releases did not note even that.
    return measure, queries, record.settings.get("data.label_field")


def name_of_measure(keys: Collection[str]) -> str:
    """Names the measures of one task."""
    return MEASURES["top1" if "top1" in keys else next(iter(keys))]


def _ranked(runs: Sequence[tuple[RunRecord, Answers]]) -> list[Entry]:
    (record, best), *others = sorted(runs, key=lambda run: run[1].value, reverse=True)
    tested = [Entry(other, answers, against_best(answers, best, len(runs))) for other, answers in others]
    return [Entry(record, best), *tested]


def against_best(answers: Answers, best: Answers, runs: int) -> PairedTest:
    """The best was picked after seeing the answers, so any pair of the `runs` might have been tested.

    Bonferroni's correction therefore counts all pairs. Counting only the tests that are made would, among 50 equally
    good runs, find some false difference about a third of the time.
    """
    pairs = math.comb(runs, 2)
    difference, p_value, _ = verdict.compare(answers, best)
    if difference:
        # A p-value from random permutations has a floor, which many pairs would lift above the level. Hoeffding's
        # bound holds for the same test, and has none.
        leads = best.credits - answers.credits
        p_value = min(p_value, 2 * math.exp(-(leads.sum() ** 2) / (2 * (leads @ leads))))
    p_value = min(pairs * p_value, 1.0)
    is_open = p_value >= LEVEL and abs(difference) > _NO_DIFFERENCE
    needed = queries_to_settle(answers, best, LEVEL / pairs) if is_open else None
    return PairedTest(difference, p_value, p_value < LEVEL, needed)


def queries_to_settle(answers: Answers, best: Answers, level: float) -> int:
    """How many queries in all a test at that level needs, if the two models differ as they do on these.

    This is Connor's formula for McNemar's test (Biometrics 43, 1987), for leads of any size, and with groups as units.
    """
    leads = best.credits - answers.credits
    lead, z = abs(float(leads.mean())), NormalDist().inv_cdf
    spread = z(1 - level / 2) * math.sqrt(np.mean(leads**2)) + z(POWER) * float(leads.std())
    # An exact test needs a total lead that is larger by the smallest that one group has.
    continuity = float(np.abs(leads[leads != 0]).min())
    # This solves groups * lead - continuity = sqrt(groups) * spread.
    groups = ((spread + math.sqrt(spread**2 + 4 * lead * continuity)) / (2 * lead)) ** 2
    queries = math.ceil(max(groups, len(leads) + 1) * answers.count / len(leads))
    unit = int(10 ** max(len(str(queries)) - 2, 0))  # It is rounded up to two digits, since it is a rough number.
    return math.ceil(queries / unit) * unit
