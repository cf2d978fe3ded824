"""Writing a backbone for transformers, the official code, timm or ONNX."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder, publish
from fastload.runs import checkpoints
from fastload.runs.fallback import fallback_of
from fastload.terminal import say, warn
from fastload.weights import layouts, onnx_format, reader, single_files, timm_format, transformers_format
from fastload.weights.sizes import GivenSize
from fastload.weights.weights import Weights
from fastload.wording import option

# A writer makes the file or folder at its first path, which then becomes its second. It returns how to use the result.
FORMATS: dict[str, Callable[[Weights, Path, Path], list[str]]] = {
    "huggingface": transformers_format.write,
    "dinov2": single_files.write_official,
    "timm": timm_format.write,
    "onnx": onnx_format.write,
}


def export_run(
    name: str, format: str, out: Path, student: bool, size: GivenSize | None, whole: bool, heads: int | None
) -> None:
    if format == "onnx":
        onnx_format.require_installed()
    weights = reader.read_named(name, student=student, heads=heads, size=size, whole=whole)
    notes = export(weights, format, out)
    is_dinov2 = (weights.run_settings or {}).get("method", "dinov2") == "dinov2"
    step, total = weights.step, weights.total_steps
    when = "" if step is None else f", from step {step:,}{f' of {total:,}' if total else ''}"
    say(f"Wrote the {weights.role if is_dinov2 else 'backbone'} to {out}{when}.", *notes)
    is_chosen_step = re.search(r"@(best|\d+)$", name) and not Path(name).exists()
    if step is not None and total and step < total and not is_chosen_step and not _is_fallback(Path(name), step):
        warn(f"The run is unfinished at that step: {total - step:,} more were planned. `fastload train` resumes it.")


def _is_fallback(run: Path, step: int) -> bool:
    """Whether the run stands for that step in place of its last. Reading it has then said so."""
    return step in checkpoints.saved_steps(run) and bool(
        fallback_of(run, checkpoints.Checkpoint(checkpoints.path_of(run, step)).metadata)
    )


def export(weights: Weights, format: str, out: Path) -> list[str]:
    """Returns what the user should know. `out` appears only when it is whole."""
    if not _can_write(weights, format):
        others = " or ".join(option("format", each) for each in FORMATS if _can_write(weights, each))
        raise UsageError(f"The model is {weights.architecture}, which has no names in {format}. Pass {others}.")
    if (format == "onnx") != (out.suffix.lower() == ".onnx"):
        raise UsageError(
            f"{option('format', 'onnx')} goes with a name that ends in .onnx, and no other format does. Change {out}."
        )
    if out.exists() and (format == "onnx" or not (out.is_dir() and not any(out.iterdir()))):
        raise FastloadError(f"{out} already exists. Remove it, or name another {option('out')}.")
    weights.view()  # Every format describes the view, so a model without one is refused.
    make_output_folder(out.parent)
    partial = out.absolute().with_name(f".partial-{os.getpid()}{out.suffix if out.suffix.isascii() else ''}")
    try:
        notes = FORMATS[format](weights, partial, out)
        publish(partial, out)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
    return notes + _notes_on_pixels(weights)


def _can_write(weights: Weights, format: str) -> bool:
    return format == "onnx" or layouts.has_names(weights, format)


def _notes_on_pixels(weights: Weights) -> list[str]:
    if weights.pixels.recipe_bands:
        mean, std = ([float(f"{value:.6g}") for value in values] for values in (weights.mean, weights.std))
        return [f"It takes {weights.pixels}, as (value − mean) / std with mean={mean} and std={std}."]
    scaled = [(kind, ends) for kind, ends in weights.pixels.scaled.items() if ends != (0, 255)]
    return [f"In training, {low:g} to {high:g} of {kind} images was 0 to 255." for kind, (low, high) in scaled]
