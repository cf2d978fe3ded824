"""A run from given weights never stands for a model that scored below them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastload.runs import checkpoints, metrics
from fastload.runs.scores import best_scores


class Fallback(NamedTuple):
    step: int
    reason: str


def starts_from_weights(metadata: Mapping[str, Any]) -> bool:
    return any(metadata.get("origins", {}).values())


def fallback_of(run: Path, metadata: Mapping[str, Any]) -> Fallback | None:
    """The step that the run stands for in place of its last, if its latest evaluation did not beat its start.

    `metadata` is that of any of its checkpoints.
    """
    lines = [line for line in metrics.evaluations(run) if "knn_top1" in line] if starts_from_weights(metadata) else []
    lines = [line for line in lines if line.get("measured_on") == lines[-1].get("measured_on")]
    if len(lines) < 2 or lines[0]["step"] != 0 or lines[-1]["knn_top1"] > lines[0]["knn_top1"]:
        return None
    start, latest = lines[0]["knn_top1"], lines[-1]
    best = next(iter(best_scores(lines, checkpoints.saved_steps(run))), None)
    if best is None or best.value < start:  # Earlier releases did not keep the start.
        return None
    if best.step == 0:
        choice = f"No evaluation has beaten the weights that {run} started from, with {best}, so it stands for those."
    else:
        choice = f"{run} stands for its best step, {best.step:,}, with {best}, against {start:.1%} at the start."
    last = f"Step {latest['step']:,} has {latest['knn_top1']:.1%}. For the last weights, name {run}@last."
    return Fallback(best.step, f"{choice} {last}")
