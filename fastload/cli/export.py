from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastload.cli import options
from fastload.errors import require_choice


def export(
    run: Annotated[str, Argument(help="A run's folder, RUN@best, RUN@STEP, or any other model that eval reads.")],
    format: Annotated[str, Option(metavar="huggingface|dinov2|timm|onnx", help="What to write it for.")],
    out: Annotated[
        Path, Option(metavar="PATH", help="A folder for huggingface, a folder or a file for timm, else a file.")
    ],
    student: Annotated[bool, Option("--student", help="Of DINOv2, the student instead of the teacher.")] = False,
    size: options.Size = None,
    heads: options.Heads = None,
) -> None:
    """Write a run's backbone for another library. Needs one CPU."""
    from fastload.weights.export import FORMATS, export_run

    require_choice("--format", format, FORMATS)
    export_run(run, format, out, student, size, heads)
