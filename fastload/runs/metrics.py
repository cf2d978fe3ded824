"""metrics.jsonl: one JSON object per line, each with the `step` after which it was measured."""

import json
import math
from pathlib import Path
from typing import Any

from fastload.files import write_atomically

Line = dict[str, Any]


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


def replace(run: Path, lines: list[Line]) -> None:
    write_atomically(run / "metrics.jsonl", "".join(map(_encode, lines)))


def append(run: Path, line: Line) -> None:
    with (run / "metrics.jsonl").open("a") as file:
        file.write(_encode(line))


def _encode(line: Line) -> str:
    """JSON has no NaN."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}) + "\n"
