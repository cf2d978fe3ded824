from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastload.errors import require_choice


def export(
    run: Annotated[Path, Argument(help="A run's folder, or one of its checkpoints.")],
    format: Annotated[str, Option(metavar="huggingface|dinov2|timm")],
    out: Annotated[Path, Option(metavar="PATH", help="A folder for huggingface, a file for dinov2, either for timm.")],
    student: Annotated[bool, Option("--student", help="Of DINOv2, the student instead of the teacher.")] = False,
) -> None:
    """Write a run's backbone for another library. Needs one CPU."""
    from fastload.runs.export import FORMATS, export_run

    require_choice("--format", format, FORMATS)
    export_run(run, format, out, student)
