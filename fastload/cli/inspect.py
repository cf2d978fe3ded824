import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastload.cli import options
from fastload.errors import FastloadError, UsageError, require_choice
from fastload.terminal import counted, format_bytes, printable, progress, say

_MOST_PROBLEMS, _MOST_PARTS = 100, 10


def inspect(
    file: Annotated[str, Argument(help="A beton or a converted folder, or its URL.")],
    verify: Annotated[bool, Option("--verify", help="Check every byte, and name damaged samples.")] = False,
    preview: Annotated[Path | None, Option(metavar="OUT.png", help="Draw images beside their augmented crops.")] = None,
    recipe: Annotated[str | None, Option(metavar="multicrop|supervised|center", help="The preview's crops.")] = None,
    config: Annotated[str | None, Option(metavar="PRESET|FILE", help="Preview the crops of these settings.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="crops.KEY=VALUE", help="Change the preview's crops.")
    ] = None,
    augment: options.Augment = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a data set, check it, or show its augmented crops."""
    from fastload.data import inspection
    from fastload.data.finding import open_data
    from fastload.storage.cache import Cache
    from fastload.storage.urls import location_of

    if not preview and (recipe or config or assignments or augment):
        raise UsageError("--recipe, --config, --augment and --set choose a preview's crops. Add --preview OUT.png.")
    data = open_data(file, Cache(limit_gb=0))
    crops = _recipe(recipe, config, options.changes(assignments, {"crops.augment": augment}), data) if preview else None
    summary = inspection.describe(data)
    if made := inspection.provenance_of(location_of(file), data):
        summary["made_with"] = {"options": made.options, "excluded": len(made.excluded)}
    if verify:
        files = inspection.files_in(location_of(file))
        problems = (problem for each in files for problem in _damage_in(inspection.open_to_verify(*each)))
        summary |= {"verified": [str(path) for path, _ in files], "problems": list(islice(problems, _MOST_PROBLEMS))}
    print(json.dumps(summary) if as_json else "\n".join(map(printable, _lines(summary))))
    if summary.get("problems"):
        raise FastloadError(*summary["problems"])
    if preview:
        _draw(data, summary, crops).save(preview, "PNG")
        say(f"Wrote {preview}.")


def _recipe(name: str | None, config: str | None, changes: dict[str, Any], data: Any) -> Any:
    """The `crops` settings, as the method that they name would take them."""
    from fastload.loader.augment.recipes import NAMED, Supervised
    from fastload.loader.augment.resolving import suited
    from fastload.methods.registry import BUILT_IN
    from fastload.settings import SettingsError
    from fastload.training.config import config_files

    if others := [key for key in changes if key != "crops" or not isinstance(changes[key], dict)]:
        raise UsageError(
            f"--set {others[0]} changes no crop. Give settings such as crops.vertical_flip_probability=0.5."
        )
    preset, file = config_files.read_layers(config) if config else ({}, {})
    values = config_files.layered(preset, file, changes)
    if name:
        require_choice("--recipe", name, NAMED)
    method = BUILT_IN.get(str(values.get("method", "dinov2")))
    kind: Any = NAMED[name] if name else method.Settings.model_fields["crops"].annotation if method else Supervised
    if not isinstance(crops := values.get("crops", {}), dict):
        raise UsageError(f"In {config}, `crops` must be a section of settings.")
    try:
        return suited(kind(**crops), data.pixels, config_files.layered(file, changes).get("crops") or ())
    except SettingsError as error:
        lines = (f"Setting '{f'crops.{key}'.rstrip('.')}': {text}" for key, text in error.problems)
        raise UsageError(*lines, f"These are the crops of {kind.__name__}; --recipe chooses others.") from None


def _draw(data: Any, summary: dict[str, Any], recipe: Any) -> Any:
    from fastload.loader.io.image_set import ImageSet
    from fastload.runs.preview import contact_sheet, drawable_fields

    image, label = (next(iter(summary[kind]), None) for kind in ("images", "labels"))
    # A mask cannot follow mixup.
    hidden_kind = "mask" if recipe.mixing and recipe.mixing.mixup else None
    shown = (name for name, kind in summary["fields"].items() if name != (image or "image") and kind != hidden_kind)
    return contact_sheet(ImageSet(data, image, label, drawable_fields(data, shown) if len(data) else []), recipe)


def _damage_in(beton: Any) -> Iterator[str]:
    from fastload.beton.inspection import find_damage

    with progress(len(beton)) as update:

        def on_progress(done: int) -> None:
            if done % 256 == 0 or done == len(beton):
                update(done, f"{beton.path.name}: checked {done:,}/{len(beton):,} samples")

        yield from find_damage(beton, on_progress)


def _lines(summary: dict[str, Any]) -> list[str]:
    from fastload.beton.pixels import PixelFormat
    from fastload.beton.provenance import as_given

    def span(values: dict[str, int]) -> str:
        return f"{values['min']:,} to {values['max']:,}, median {values['median']:,}"

    classes = summary["classes"]
    lines = [
        f"{summary['file']}: {counted(summary['samples'], 'sample')}, {format_bytes(summary['bytes'])}, written by "
        f"{summary['written_by']}",
        f"fingerprint  {summary['fingerprint']}",
        "fields       " + ", ".join(f"{name} ({kind})" for name, kind in summary["fields"].items()),
        f"classes      {len(classes):,}"
        + (f": {', '.join(classes[:6])}{', …' if len(classes) > 6 else ''}" if classes else " named"),
    ]
    lines += PixelFormat.of(**summary["pixels"]).table()
    if (made := summary.get("made_with")) and any(made.values()):
        excluded = [f"--exclude of {counted(made['excluded'], 'image')}"] if made["excluded"] else []
        lines.append("made with    " + " ".join(filter(None, [as_given(made["options"]), *excluded])))
    if parts := summary.get("parts"):
        lines.append(f"parts        {len(parts):,}; inspect one for its labels and sizes")
        lines += [f"  {part['file']}: {counted(part['samples'], 'sample')}" for part in parts[:_MOST_PARTS]]
        lines += [f"  and {len(parts) - _MOST_PARTS:,} more"] if len(parts) > _MOST_PARTS else []
    for name, labels in summary["labels"].items():
        per_class = f"; images per class {span(labels['per_class'])}" if labels["distinct"] else ""
        lines.append(f"{name:12} {labels['distinct']:,} distinct, {labels['unlabelled']:,} unlabelled{per_class}")
    for name, images in summary["images"].items():
        stored = f"{images['jpeg']:,} JPEG, {images['raw']:,} raw"
        lines.append(f"{name:12} " + (f"{images['packed']:,} without loss" if "packed" in images else stored))
        lines += [f"  {key:10} {span(images[key])}" for key in ("width", "height", "bytes")]
    if summary.get("problems") == []:
        files = summary["verified"]
        names = ", ".join(files) if len(files) <= _MOST_PARTS else f"its {len(files):,} files"
        lines.append(
            f"Every byte of {names} is intact."
            if summary["written_by"] == "fastload"
            else "Every sample decodes. FFCV stores no checksums."
        )
    return lines
