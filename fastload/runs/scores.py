"""Which of a run's evaluations was the best: by its measure, or without labels by the features' effective rank."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from fastload.runs.answers import MEASURES, measure_in
from fastload.runs.metrics import Line


class Score(NamedTuple):
    step: int
    value: float
    key: str  # The line of the metrics has the value under this.

    def __str__(self) -> str:
        return f"{MEASURES[self.key]} {self.value:.1%}" if self.key in MEASURES else f"effective rank {self.value:.1f}"


def score_of(evaluation: Line) -> Score | None:
    """None if the model's outputs were not finite."""
    key = measure_in(evaluation) or "effective_rank"
    is_finite = evaluation[key] is not None and evaluation.get("effective_rank", 0) is not None
    return Score(evaluation["step"], evaluation[key], key) if is_finite else None


def best_scores(evaluations: Iterable[Line], among_steps: Collection[int]) -> list[Score]:
    """The best score for each way in which the run was evaluated, the latest way first.

    A tie goes to the later step, but the start has to be beaten.
    Scores on other images or with other settings cannot be compared, so such a change must not cost the earlier best.
    """
    best: dict[object, Score] = {}
    for line in evaluations:
        if line["step"] in among_steps and (score := score_of(line)):
            way = line.get("measured_on"), score.key
            earlier = best.pop(way, score)
            wins = score.value > earlier.value if earlier.step == 0 else score.value >= earlier.value
            best[way] = score if wins else earlier
    return list(reversed(best.values()))
