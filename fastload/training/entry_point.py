"""The function that a launcher hands to its ranks. Only they import the trainer, which takes seconds."""

from fastload.training.request import RunRequest


def carry_out(request: RunRequest) -> None:
    from fastload.training.loop import run_rank

    run_rank(request)
