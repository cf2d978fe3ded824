"""metrics.jsonl: one JSON object per line, each with the `step` after which it was measured."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastload.files import write_atomically

Line = dict[str, Any]

# The trainer logs these for every method. Any other key is a gradient norm, an accuracy, or a method's own measure.
TRAINER_KEYS = frozenset(
    {
        "step",
        "epoch",
        "lr",
        "skipped",
        "advice",
        "verdict",
        "right_answers",
        "global_batch",
        "world_size",
        "effective_rank",
        "images_per_s",
        "tflops",
        "mfu",
        "share_of_peak",
        "data_wait",
        "network_wait",
        "rank_compute",
        "rank_data_wait",
        "rank_communication",
    }
)


def read(run: Path) -> list[Line]:
    """Leaves out a line that a crash cut short."""
    path, lines = run / "metrics.jsonl", []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines


def latest_verdict(lines: Sequence[Line]) -> str:
    """The sentence of the last evaluation after step 0, or nothing."""
    return next((line["verdict"] for line in reversed(lines) if "verdict" in line), "")


def replace(run: Path, lines: list[Line]) -> None:
    write_atomically(run / "metrics.jsonl", "".join(map(_encode, lines)))


def append(run: Path, line: Line) -> None:
    with (run / "metrics.jsonl").open("a") as file:
        file.write(_encode(line))


def _encode(line: Line) -> str:
    """JSON has no NaN."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}) + "\n"
