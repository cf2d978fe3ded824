"""metrics.jsonl: one JSON object per line, each with the `step` after which it was measured."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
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
        "answers",
        "right_answers",
        "measured_on",
        "global_batch",
        "world_size",
        "effective_rank",
        "images_per_s",
        "tflops",
        "mfu",
        "data_wait",
        "network_wait",
        "rank_compute",
        "rank_data_wait",
        "rank_communication",
    }
)
# A line with either key has an evaluation's results. The first releases wrote only the second.
_OF_EVALUATIONS = ("measured_on", "effective_rank")


def read(run: Path) -> list[Line]:
    return list(_parsed(_texts(run)))


def evaluations(run: Path) -> list[Line]:
    """The lines with an evaluation's results. Only those are parsed, since a thread beside the training asks this."""
    marks = [f'"{key}":'.encode() for key in _OF_EVALUATIONS]
    return list(_parsed(text for text in _texts(run) if any(mark in text for mark in marks)))


def is_evaluation(line: Line) -> bool:
    return any(key in line for key in _OF_EVALUATIONS)


def first_step(run: Path) -> int | None:
    return next((line["step"] for line in _parsed(_texts(run))), None)


def _texts(run: Path) -> Iterator[bytes]:
    if (path := run / "metrics.jsonl").exists():
        with path.open("rb") as file:
            yield from file


def _parsed(texts: Iterable[bytes]) -> Iterator[Line]:
    """Leaves out a line that a crash cut short."""
    for text in texts:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield line


def latest_verdict(lines: Sequence[Line]) -> str:
    """The sentence of the last evaluation after step 0, or nothing."""
    return next((line["verdict"] for line in reversed(lines) if "verdict" in line), "")


def keep_until(run: Path, step: int) -> list[Line]:
    """Drops later lines and damaged ones, and returns the rest. With step 0, it drops all."""
    texts = list(_texts(run))
    lines = [line for line in _parsed(texts) if line["step"] <= step] if step else []
    if not (texts and len(lines) == len(texts) and texts[-1].endswith(b"\n")):
        replace(run, lines)
    return lines


def replace(run: Path, lines: list[Line]) -> None:
    write_atomically(run / "metrics.jsonl", "".join(map(_encode, lines)))


def append(run: Path, line: Line) -> None:
    with (run / "metrics.jsonl").open("a") as file:
        file.write(_encode(line))


def _encode(line: Line) -> str:
    """JSON has no NaN."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}) + "\n"
