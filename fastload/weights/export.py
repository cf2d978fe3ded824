"""Writing a model for transformers, the official code, timm or ONNX."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder, publish
from fastload.runs import checkpoints
from fastload.runs.fallback import fallback_of
from fastload.terminal import say, warn
from fastload.weights import classifiers, layouts, onnx_format, single_files, timm_format, transformers_format
from fastload.weights.onnx_graph import Interface
from fastload.weights.weights import Weights
from fastload.wording import option

# A writer makes the file or folder at its first path, which then becomes its second. It returns how to use the result.
FORMATS: dict[str, Callable[[Weights, Path, Path], list[str]]] = {
    "huggingface": transformers_format.write,
    "dinov2": single_files.write_official,
    "timm": timm_format.write,
    "onnx": onnx_format.write,
}


def export_named(name: str, weights: Weights, format: str, out: Path, interface: Interface) -> None:
    """Exports the weights of the MODEL `name`, and tells the user."""
    notes = export(weights, format, out, interface)
    is_dinov2 = (weights.run_settings or {}).get("method", "dinov2") == "dinov2"
    step, total = weights.step, weights.total_steps
    when = "" if step is None else f", from step {step:,}{f' of {total:,}' if total else ''}"
    has_head = weights.head and classifiers.has_place_in(weights, format)
    what = "model with its head" if has_head else weights.role if is_dinov2 else "backbone"
    say(f"Wrote the {what} to {out}{when}.", *notes)
    is_chosen_step = re.search(r"@(best|\d+)$", name) and not Path(name).exists()
    if step is not None and total and step < total and not is_chosen_step and not _is_fallback(Path(name), step):
        warn(f"The run is unfinished at that step: {total - step:,} more were planned. `fastload train` resumes it.")


def _is_fallback(run: Path, step: int) -> bool:
    """Whether the run stands for that step in place of its last. Reading it has then said so."""
    return step in checkpoints.saved_steps(run) and bool(
        fallback_of(run, checkpoints.Checkpoint(checkpoints.path_of(run, step)).metadata)
    )


def export(weights: Weights, format: str, out: Path, interface: Interface | None = None) -> list[str]:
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
    write = partial(onnx_format.write, interface=interface) if format == "onnx" else FORMATS[format]
    notes = _notes_on_pixels(weights, is_normalised=format != "onnx" or bool(interface and interface.normalised))
    if weights.head and not classifiers.has_place_in(weights, format):
        notes.append(f"{format} has no place for this head, so it is left out. {option('format', 'onnx')} keeps it.")
        weights = replace(weights, head=None)
    make_output_folder(out.parent)
    unfinished = out.absolute().with_name(f".partial-{os.getpid()}{out.suffix if out.suffix.isascii() else ''}")
    try:
        usage = write(weights, unfinished, out)
        publish(unfinished, out)
    finally:
        shutil.rmtree(unfinished) if unfinished.is_dir() else unfinished.unlink(missing_ok=True)
    return usage + notes


def _can_write(weights: Weights, format: str) -> bool:
    return format == "onnx" or layouts.has_names(weights, format)


def _notes_on_pixels(weights: Weights, is_normalised: bool) -> list[str]:
    """`is_normalised` says that the model's input is."""
    if weights.pixels.recipe_bands and not is_normalised:
        return [f"It takes {weights.pixels}, as they are stored, with NaN for a missing value."]
    if weights.pixels.recipe_bands:
        mean, std = ([float(f"{value:.6g}") for value in values] for values in (weights.mean, weights.std))
        return [f"It takes {weights.pixels}, as (value − mean) / std with mean={mean} and std={std}."]
    scaled = [(kind, ends) for kind, ends in weights.pixels.scaled.items() if ends != (0, 255)]
    return [f"In training, {low:g} to {high:g} of {kind} images was 0 to 255." for kind, (low, high) in scaled]
