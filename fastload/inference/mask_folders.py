"""`predict` for a segmenter: a folder with a mask for each image. After an interruption, it goes on with the rest."""

import json
import shutil
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastload.beton.mask_format import default_colour
from fastload.converters.file_types import is_image_name
from fastload.converters.labels import spreadsheets
from fastload.errors import UsageError
from fastload.evaluation import windows
from fastload.evaluation.devices import spread
from fastload.files import publish, replacing, write_atomically
from fastload.inference import mask_files
from fastload.inference.inputs import Inputs
from fastload.inference.job import PredictingJob, Wanted
from fastload.inference.mask_files import Georeference
from fastload.inference.plain_files import PlainFiles
from fastload.inference.vectors import report_skipped
from fastload.models.heads import PixelHead
from fastload.terminal import progress, say, warn
from fastload.wording import counted, format_duration, option

Mask = NDArray[np.integer]
Result = TypeVar("Result")

CLASSES_FILE = "class_dict.csv"  # `convert --masks` finds a table of this name by itself.
_VERSION = 1  # Unfinished work of another version is done again.
_THREADS = {"cpu": 1, "cuda": 2}  # While a GPU works on one image, another is decoded or written.
_PNG, _GEOTIFF = ".png", ".tif"
_ROWS_AT_ONCE = 256


def predict(job: PredictingJob, open_inputs: Callable[[], Inputs], wanted: Wanted) -> Path | list[tuple[str, Mask]]:
    head = job.weights.head
    assert isinstance(head, PixelHead)
    given = {
        "top": wanted.top,
        "threshold": wanted.threshold,
        "size": job.options.size,
        "whole": job.options.whole or None,
    }
    if unused := [name for name, value in given.items() if value is not None]:
        raise UsageError(
            f"{job.name} is a segmenter, which gives every pixel one class, and sees whole images {head.scale}. "
            f"Leave out {option(unused[0])}."
        )
    if wanted.out and (wanted.out.suffix.lower() == ".csv" or is_image_name(wanted.out.name)):
        raise UsageError(f"{job.name} is a segmenter, so {option('out')} must name a folder for its masks.")
    inputs = open_inputs()
    if wanted.out:
        return _write_folder(job, head, inputs, wanted.out)
    masks, skipped = _for_each_mask(job, inputs, range(len(inputs)), lambda index, mask: (inputs.source(index), mask))
    report_skipped(inputs, skipped, len(inputs))
    return masks


def _write_folder(job: PredictingJob, head: PixelHead, inputs: Inputs, out: Path) -> Path:
    """A mask gets its name only when it is complete, so those that exist are the work that is done."""
    work, stems = job.folder / "work", stems_for(inputs.sources())
    folder, record = work / "masks", work / "progress.json"
    identity = json.dumps([_VERSION, job.fingerprint, inputs.fingerprint, head.model_dump(mode="json")])
    if record.exists() and record.read_text() != identity:
        say("The unfinished work was for another model, other images or other options, so it starts again.")
        record.unlink()
    if not record.exists():
        shutil.rmtree(work, ignore_errors=True)
    colours = head.colours or [default_colour(number) for number in range(len(head.classes))]

    def write(index: int, mask: Mask) -> None:
        place = Georeference.of(inputs.content(index)) if isinstance(inputs, PlainFiles) else None
        path = folder / (stems[index] + (_GEOTIFF if place else _PNG))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, work) as partial:
            if place:
                mask_files.write_geotiff(partial, mask, colours, place)
            else:
                mask_files.write_png(partial, mask, colours)
        if not record.exists():
            write_atomically(record, identity)

    due = [n for n, stem in enumerate(stems) if not any((folder / (stem + end)).exists() for end in (_PNG, _GEOTIFF))]
    if len(due) < len(inputs):
        say(f"Resuming after {len(inputs) - len(due):,} of {counted(len(inputs), 'image')}.")
    _, skipped = _for_each_mask(job, inputs, due, write)
    report_skipped(inputs, skipped, len(inputs))
    rows = ((value, spreadsheets.label_cell(name), *colours[value]) for value, name in enumerate(head.classes))
    spreadsheets.write(folder / CLASSES_FILE, ("value", "class", "red", "green", "blue"), rows)
    publish(folder, out)
    say(f"Wrote {counted(len(inputs) - len(skipped), 'mask')} to {out}. Its {CLASSES_FILE} names their values.")
    if not isinstance(inputs, PlainFiles) and ".tif" in inputs.source(0).lower():
        warn("Converted images have no georeference. For masks that keep it, name the original files.")
    return out


def _for_each_mask(
    job: PredictingJob, inputs: Inputs, indices: Sequence[int], use: Callable[[int, Mask], Result]
) -> tuple[list[Result], dict[int, str]]:
    """What `use` makes of each image's mask, and by index why an image has none."""
    models: list[Any] = job.models
    skipped: dict[int, str] = {}

    def result_for(model: Any, index: int) -> list[Result]:
        if isinstance(image := inputs.whole_image(index, job.view), str):
            skipped[index] = image
            return []
        mask = windows.mask_of(model, image)
        for top in range(0, len(mask), _ROWS_AT_ONCE):
            strip = mask[top : top + _ROWS_AT_ONCE]
            strip[image.is_blank(range(top, top + len(strip)))] = mask_files.unknown_in(mask)
        return [use(index, mask)]

    def work(place: int, numbers: range) -> Generator[list[Result], None, None]:
        return (result_for(models[place % len(models)], indices[number]) for number in numbers)

    devices, started, results = job.devices * _THREADS[job.devices[0].type], time.monotonic(), []
    with progress(len(inputs)) as show, closing(spread(work, range(len(indices)), devices)) as finished:
        for count, result in enumerate(finished, 1):
            results += result
            done, rate = len(inputs) - len(indices) + count, count / (time.monotonic() - started)
            show(done, f"{done:,}/{len(inputs):,} images  {format_duration((len(inputs) - done) / rate)} left")
    return results, skipped


def stems_for(sources: Iterable[str]) -> list[str]:
    """Each mask's path within the folder, without its suffix. No two are alike, even where case does not count.

    It is the image's path. Images that differ only in their suffixes keep those, and any that are still alike get
    their numbers.
    """
    paths = ["/".join(part for part in source.split("/") if part not in ("", ".", "..")) for source in sources]
    stems = [str(PurePosixPath(path).with_suffix("")) if is_image_name(path) else path for path in paths]
    uses = Counter(map(str.casefold, stems))
    stems = [stem if uses[stem.casefold()] == 1 else path for stem, path in zip(stems, paths, strict=True)]
    while len(uses := Counter(map(str.casefold, stems))) < len(stems):
        stems = [stem if uses[stem.casefold()] == 1 else f"{stem}#{number}" for number, stem in enumerate(stems)]
    return stems
