"""Which of a run's evaluations was the best: by k-NN accuracy, or without labels by the features' effective rank."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from fastload.runs.metrics import Line


class Score(NamedTuple):
    step: int
    value: float
    is_accuracy: bool

    def __str__(self) -> str:
        return f"k-NN accuracy {self.value:.1%}" if self.is_accuracy else f"effective rank {self.value:.1f}"


def best_scores(evaluations: Iterable[Line], among_steps: Collection[int]) -> list[Score]:
    """The best score for each way in which the run was evaluated, the latest way first.

    A tie goes to the later step, but the start has to be beaten.
    Scores on other images or with other settings cannot be compared, so such a change must not cost the earlier best.
    """
    best: dict[object, Score] = {}
    for line in evaluations:
        if line["step"] in among_steps and line["effective_rank"] is not None:
            is_accuracy = "knn_top1" in line
            score = Score(line["step"], line["knn_top1" if is_accuracy else "effective_rank"], is_accuracy)
            way = line.get("measured_on"), is_accuracy
            earlier = best.pop(way, score)
            wins = score.value > earlier.value if earlier.step == 0 else score.value >= earlier.value
            best[way] = score if wins else earlier
    return list(reversed(best.values()))
