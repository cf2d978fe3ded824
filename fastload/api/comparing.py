"""`compare`, which needs only the runs' folders."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from fastload.api.declaration import Option, command
from fastload.arguments import AnyPath


@command
def compare(
    runs: Annotated[
        AnyPath | Sequence[AnyPath],
        Option(
            "Runs, each also as RUN@best, RUN@last or RUN@STEP, or a folder of runs.",
            python_help="A list of runs, each also as RUN@best, RUN@last or RUN@STEP, or a folder of runs.",
            repeats=True,
        ),
    ],
    *,
    out: Annotated[AnyPath | None, Option("Write a page too, with the curves overlaid.", "FILE.html")] = None,
) -> dict[str, Any]:
    """Show how runs differ, and test each against the best. Needs one CPU.

    It returns what `fastload compare --json` prints.
    """
    from fastload.runs.comparing import page, pairing, records
    from fastload.runs.comparing.summary import summarise

    if out is not None:
        page.require_writable(Path(out))
    found, notes = records.read_all([runs] if isinstance(runs, str | os.PathLike) else list(runs))
    sets = pairing.paired_sets(found)
    summary = summarise(sets, notes)
    if out is not None:
        page.write(Path(out), summary, sets)
    return summary
