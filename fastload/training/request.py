"""What a launcher hands to its ranks. Only the ranks import the trainer itself, which takes seconds."""

from dataclasses import dataclass
from pathlib import Path

from fastload.training.method import Method
from fastload.training.settings import RunSettings


@dataclass(frozen=True)
class RunRequest:
    method: Method
    settings: RunSettings
    data: Path | None
    eval_files: tuple[Path, Path] | None  # These are the bank and the queries of the k-NN.
    out: Path
    stop_after: int | None = None
    extend: bool = False
    profile: bool = False


def carry_out(request: RunRequest) -> None:
    from fastload.training.loop import run_rank

    run_rank(request)
