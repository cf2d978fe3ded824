"""The commands that look at a data set: `inspect` and `bench`."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, Literal

from fastload.api.declaration import Option, command
from fastload.api.shared_options import Assignments, Augment
from fastload.arguments import AnyPath
from fastload.errors import UsageError
from fastload.storage.cache import Cache
from fastload.storage.urls import location_of
from fastload.terminal import progress, say
from fastload.wording import option

_MOST_PROBLEMS = 100

File = Annotated[AnyPath, Option("A beton or a converted folder, or its URL.")]
RecipeName = Literal["multicrop", "supervised", "center"]


@command
def inspect(
    file: File,
    *,
    verify: Annotated[bool, Option("Check every byte, and name damaged samples.")] = False,
    preview: Annotated[AnyPath | None, Option("Draw images beside their augmented crops.", "OUT.png")] = None,
    recipe: Annotated[RecipeName | None, Option("The preview's crops.")] = None,
    config: Annotated[AnyPath | None, Option("Preview the crops of these settings.", "PRESET|FILE")] = None,
    set: Assignments = None,
    augment: Augment = None,
) -> dict[str, Any]:
    """Describe a data set, check it, or show its augmented crops.

    It returns what `fastload inspect --json` prints. With `verify`, its "problems" list the damage, and no preview is
    drawn if there is any.
    """
    from fastload.data import inspection
    from fastload.data.finding import open_data

    if not preview and (recipe or config or set or augment):
        raise UsageError(
            f"{option('recipe')}, {option('config')}, {option('augment')} and {option('set')} choose a preview's "
            f"crops. Add {option('preview', 'OUT.png')}."
        )
    data = open_data(file, Cache(limit_gb=0))
    crops = _recipe(recipe, config, set or {}, augment, data) if preview else None
    summary = inspection.describe(data)
    if made := inspection.provenance_of(location_of(file), data):
        summary["made_with"] = {"options": made.options, "excluded": len(made.excluded)}
    if verify:
        files = inspection.files_in(location_of(file), data)
        problems = (problem for each in files for problem in _damage_in(inspection.open_to_verify(*each)))
        summary |= {"verified": [str(path) for path, _ in files], "problems": list(islice(problems, _MOST_PROBLEMS))}
    if preview and not summary.get("problems"):
        _draw(data, summary, crops).save(preview, "PNG")
        say(f"Wrote {preview}.")
    return summary


def _recipe(
    name: str | None, config: AnyPath | None, assigned: Mapping[str, Any], augment: str | None, data: Any
) -> Any:
    """The `crops` settings, as the method that they name would take them."""
    from fastload.loader.augment.recipes import NAMED, Supervised
    from fastload.loader.augment.resolving import resolve_recipe
    from fastload.methods.registry import BUILT_IN, name_in
    from fastload.settings import SettingsError
    from fastload.training.config import config_files

    changes = config_files.with_flags(config_files.nested(assigned.items()), {"crops.augment": augment})
    if others := [key for key in changes if key != "crops" or not isinstance(changes[key], dict)]:
        raise UsageError(
            f"{option('set')} {others[0]} changes no crop. Give settings such as crops.vertical_flip_probability=0.5."
        )
    preset, file = config_files.read_preset_and_file(os.fspath(config)) if config else ({}, {})
    own = config_files.merged(file, changes)
    values = config_files.merged(preset, own)
    method = BUILT_IN.get(name_in(values))
    kind: Any = NAMED[name] if name else method.Settings.model_fields["crops"].annotation if method else Supervised
    if not isinstance(crops := values.get("crops", {}), dict):
        raise UsageError(f"In {config}, `crops` must be a section of settings.")
    try:
        return resolve_recipe(kind(**crops), data.pixels, own.get("crops") or ())
    except SettingsError as error:
        lines = (f"Setting '{f'crops.{key}'.rstrip('.')}': {text}" for key, text in error.problems)
        raise UsageError(
            *lines, f"These are the crops of {kind.__name__}; {option('recipe')} chooses others."
        ) from None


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


def _parse_workers(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@command
def bench(
    file: File,
    *,
    recipe: Annotated[RecipeName, Option("The crops to make.")] = "multicrop",
    num_workers: Annotated[
        Literal["auto"] | int, Option("With auto, fixed counts are measured too.", "auto|N", parse=_parse_workers)
    ] = "auto",
    device: Annotated[str, Option("cpu, cuda or cuda:N.", "D")] = "cpu",
    decoder: Annotated[str, Option("auto, cpu, dali or nvimgcodec.", "D")] = "auto",
    seconds: Annotated[float, Option("For each measurement.", "S", lowest=0)] = 2.0,
) -> dict[str, Any]:
    """Measure the loader on this machine: images per second, time per stage, and a sweep over workers.

    It returns what `fastload bench --json` prints.
    """
    from fastload.data.finding import open_data
    from fastload.loader.augment import recipes
    from fastload.loader.io.image_set import ImageSet
    from fastload.loader.pipeline import throughput

    # Without a cache, data at a URL is measured as in a first epoch.
    images = ImageSet(open_data(file, Cache(limit_gb=0)))

    def measure(workers: int | str) -> dict[str, Any]:
        crops = recipes.NAMED[recipe]()
        return throughput.measure(images, crops, seconds, num_workers=workers, device=device, decoder=decoder)

    result = measure(num_workers)
    cores = max(round(result["cores"]), 1)
    counts = sorted({cores, 2 * cores, *(1 << n for n in range(cores.bit_length()))}) if num_workers == "auto" else []
    sweep = [{"num_workers": count, "images_per_s": measure(count)["images_per_s"]} for count in counts]
    return {"file": str(images.data), "recipe": recipe, **result, "sweep": sweep}
