"""The step that a run stands for, where that is not its last.

A run with a head stands for its best step. Any other from given weights never stands for one that scored below them.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastload.runs import checkpoints, metrics
from fastload.runs.scores import best_scores


class Fallback(NamedTuple):
    step: int
    reason: str
    is_setback: bool = True  # If true, the reason deserves a warning.


def starts_from_weights(metadata: Mapping[str, Any]) -> bool:
    return any(metadata.get("origins", {}).values())


def fallback_of(run: Path, metadata: Mapping[str, Any]) -> Fallback | None:
    """None if the run stands for its last step. `metadata` is that of its newest checkpoint."""
    if "head" in (metadata.get("backbone") or {}):
        return _best_of_a_head(run) if metadata["evaluation_data"] else None
    return _no_worse_than_start(run) if starts_from_weights(metadata) else None


def _best_of_a_head(run: Path) -> Fallback | None:
    best = next(iter(checkpoints.best_of(run)), None)
    if best is None or best.step == checkpoints.saved_steps(run)[0]:
        return None
    choice = f"its best step, {best.step:,}" if best.step else "the weights that it started from"
    reason = f"{run} stands for {choice}, with {best}. For the last weights, name {run}@last."
    return Fallback(best.step, reason, is_setback=best.step == 0)


def _no_worse_than_start(run: Path) -> Fallback | None:
    lines = [line for line in metrics.evaluations(run) if "knn_top1" in line]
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
