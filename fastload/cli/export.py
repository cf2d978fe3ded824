from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastload.errors import UsageError, require_choice
from fastload.terminal import say


def export(
    run: Annotated[Path, Argument(help="A run's folder, or one of its checkpoints.")],
    format: Annotated[str, Option(metavar="huggingface|dinov2|timm")],
    out: Annotated[Path, Option(metavar="PATH", help="A folder for huggingface, a file for dinov2, either for timm.")],
    student: Annotated[bool, Option("--student", help="The student instead of the teacher.")] = False,
) -> None:
    """Write a run's backbone for another library. Needs one CPU."""
    require_choice("--format", format, ("huggingface", "dinov2", "timm"))
    if not run.exists():
        raise UsageError(f"{run} does not exist. Name a run's folder, such as runs/imagenet.")
    from fastload.runs import export, models

    notes = export.export(models.read_weights(run, student=student), format, out)
    say(f"Wrote the {'student' if student else 'teacher'} to {out}.", *notes)
