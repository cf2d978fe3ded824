"""What a run says at its end of the models that it has kept."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastload.runs import checkpoints
from fastload.runs.fallback import fallback_of


def naming_the_best(run: Path, metadata: Mapping[str, Any], last_step: int) -> list[str]:
    """Lines that name the best checkpoint, unless it is that of `last_step`, and a start that was better."""
    if fallback := fallback_of(run, metadata):
        return [fallback.reason]
    best = next(iter(checkpoints.best_of(run)), None)
    if best is None:
        return []
    lines = []
    if best.step != last_step:
        lines.append(f"The best checkpoint is that of step {best.step:,}, with {best}. To use it, name {run}@best.")
    start = next(iter(checkpoints.best_of(run, (0, best.step))), best)
    if start.step == 0 and start.key == "knn_top1":  # The features of random weights often have the highest rank.
        lines.append(f"No checkpoint is better than the weights that the run started from, with {start}.")
    return lines
