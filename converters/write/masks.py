"""Giving each sample its mask as a field: in class numbers, upright, and shrunk or cut as its image is."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastload.beton.extra_fields import Mask, pack_mask, unpack_mask
from fastload.beton.mask_format import MASK_FIELD, MaskFormat
from fastload.beton.writer import Blob
from fastload.converters.encode.images import Encoding, reading_errors
from fastload.converters.encode.parallel import in_order
from fastload.converters.encode.rasters.band_files import BandFiles
from fastload.converters.encode.rasters.reading import TIFF_SIGNATURES
from fastload.converters.encode.rasters.tiling import Tiler
from fastload.converters.errors import BadImageError, retrying
from fastload.converters.labels.tables import Table
from fastload.converters.masks import class_tables, values
from fastload.converters.masks.finding import NO_IMAGE, NO_MASK, MaskSet
from fastload.converters.masks.frames import Frame, frame_of, frame_of_tiff, turn_of_mask
from fastload.converters.masks.legend import Legend, LegendMaker
from fastload.converters.masks.mask_images import MaskImage
from fastload.converters.masks.options import MaskOptions, UnclearMasksError
from fastload.converters.masks.survey import Survey, survey
from fastload.converters.options import Task
from fastload.converters.raster import Content, turned
from fastload.converters.samples import Samples
from fastload.converters.scratch import Scratch, Span
from fastload.converters.source import Item, Record
from fastload.data.groups import file_of
from fastload.errors import FastloadError, UsageError
from fastload.terminal import warn
from fastload.wording import counted, examples, option


class FileMasks:
    """The masks of `--masks`. It is made from the whole files, before they are joined or cut."""

    def __init__(
        self, samples: Samples, masks: MaskSet, options: MaskOptions, task: Task, known: MaskFormat | None
    ) -> None:
        self._files, self._masks, self._orientation = samples, masks, options.orientation
        self._task = task
        _require_classes_for_parts(masks.table, task)
        _name_unpaired(masks, task)
        items, names = [] if self._masks.is_drawn else list(samples.items()), self._masks.names
        found = _survey(items, lambda i, stack: self._masks.open(names[i.name], stack), lambda i: names[i.name], task)
        self._legend = LegendMaker(found, self._masks.table, options.ignored, known).make()
        self._known = known

    def beside_images(self, samples: Samples) -> Samples:
        def read(item: Item) -> Record:
            record = samples.record(item)
            return _with_mask(record, partial(self._fitted, item.name, record.image))

        return self._attached(samples, read)

    def beside_tiles(self, samples: Samples, tiler: Tiler, scratch: Scratch) -> Samples:
        """Tiles are stored shuffled, so their masks are cut scene by scene, and wait in scratch space."""
        tiles = defaultdict[str, list[Item]](list)
        for tile in samples.items():
            if not isinstance(tile.key, str):
                tiles[file_of(tile.name)].append(tile)
        scenes = [item for item in self._files.items() if item.name in tiles]
        waiting: dict[str, Span] = {}
        problems: dict[str, str] = {}

        def cut(scene: Item) -> list[bytes] | str:
            try:
                return retrying(lambda: list(self._cut(scene, tiles[scene.name], tiler)), scene.name)
            except BadImageError as error:
                return str(error)

        for scene, packed in zip(scenes, in_order(cut, scenes, self._task.workers), strict=True):
            if isinstance(packed, str):
                problems[scene.name] = packed
            else:
                waiting |= {t.name: scratch.keep(each) for t, each in zip(tiles[scene.name], packed, strict=True)}
        stored = Mask(self._legend.element.str, 1, most_bytes=tiler.side**2 * self._legend.element.itemsize)

        def blob_of(name: str, _: Encoding) -> Blob:
            return _blob(unpack_mask(scratch.read(waiting[name]), stored), self._legend.format)

        def read(item: Item) -> Record:
            if problem := problems.get(file_of(item.name)):
                raise BadImageError(problem)
            return _with_mask(samples.record(item), partial(blob_of, item.name))

        return self._attached(samples, read)

    def _attached(self, samples: Samples, read: Callable[[Item], Record]) -> Samples:
        stored = Mask(self._legend.element.str, 1)
        return _described(replace(samples, read=read), self._legend, stored, self._masks.origin, self._known)

    def _fitted(self, name: str, image: Content, encoding: Encoding) -> Blob:
        frame = frame_of(image)
        with self._upright(name, frame) as mask:
            width, height = frame.upright_size
            fitted_width, fitted_height = encoding.fitted(width, height)
            own = values.resized(mask.rows(0, height), fitted_width, fitted_height)
            return _blob(self._legend.apply(own, mask.palette), self._legend.format)

    def _cut(self, scene: Item, tiles: list[Item], tiler: Tiler) -> Iterator[bytes]:
        with reading_errors():
            frame = self._frame_of_scene(scene, tiler)
        with self._upright(scene.name, frame) as mask:
            read_rows = lru_cache(1)(mask.rows)  # The tiles come row by row.
            for tile in tiles:
                rows, columns = tiler.pixels_under(tile)
                strip = read_rows(int(rows[0]), int(rows[-1]) + 1)
                yield pack_mask(self._legend.apply(strip[np.ix_(rows - rows[0], columns)], mask.palette))

    def _frame_of_scene(self, scene: Item, tiler: Tiler) -> Frame:
        """A TIFF or a slide may be too large to be read whole."""
        cover, folder = tiler.covers[scene.name], self._files.source.details.folder
        size = cover.width, cover.height
        if folder and scene.key is None:
            with (folder / scene.name).open("rb") as file:
                if file.read(4) in TIFF_SIGNATURES:
                    frame = frame_of_tiff(file)
                    return frame if frame.upright_size == size else Frame(size)
        is_one_picture = not (cover.is_slide or isinstance(scene.key, BandFiles))
        return frame_of(self._files.record(scene).image) if is_one_picture else Frame(size)

    @contextmanager
    def _upright(self, name: str, image: Frame) -> Iterator[MaskImage]:
        """Opens an image's mask. Any fault of it becomes a BadImageError that names it."""
        mask_name = self._masks.names[name]
        try:
            with reading_errors(), ExitStack() as cleanup:
                mask = self._masks.open(mask_name, cleanup)
                if (turn := turn_of_mask(mask.frame, image, self._orientation, name)) is not None:
                    whole = turned(mask.rows(0, mask.frame.size[1]), turn)
                    mask = replace(mask, rows=lambda top, bottom: whole[top:bottom])
                yield mask
        except BadImageError as error:
            raise BadImageError(f"its mask {mask_name}: {error}") from None


def with_classes_of_key(
    samples: Samples, options: MaskOptions, task: Task, known: MaskFormat | None, is_appended: bool
) -> Samples:
    """Gives a format to a Python data set's key "mask".

    Unless the user says what its values mean, they stay as they are, and get a format only if they are class numbers.
    """
    given = samples.masks.get(MASK_FIELD)
    is_wanted = bool(options.classes or options.ignored is not None or known)
    if given is None:
        if is_wanted and not known:
            raise UsageError('No key "mask" holds a mask. Give the samples one, and pass fields={"mask": "mask"}.')
        return samples
    element = np.dtype(given.element)
    if not is_wanted and (is_appended or given.channels > 1 or element.kind not in "iu" or element == np.int8):
        return samples.noting(_ON_PLAIN_MASKS)
    readable = given._replace(most_bytes=1 << 33)

    def values_in(blob: Blob) -> values.Values:
        pixels = unpack_mask(blob.content, readable)
        return values.of_pixels(pixels.view(np.uint8) if pixels.dtype == np.bool_ else pixels)

    def open_mask(item: Item, _: ExitStack) -> MaskImage:
        encode = samples.record(item).encode_fields
        assert encode is not None
        return MaskImage.of_array(values_in(encode(Encoding(format="raw"))[MASK_FIELD]))

    table = None
    if isinstance(options.classes, tuple):
        table = class_tables.of_list(options.classes, option("mask_classes")) if options.classes else None
    else:
        table = class_tables.read(Table.on_disk(options.classes, options.classes.parent))
    try:
        _require_classes_for_parts(table, task)
        found = _survey(list(samples.items()), open_mask, lambda item: f"sample {item.name}", task)
        legend = LegendMaker(found, table, options.ignored, known).make()
        if not is_wanted and any(legend.numbers[value] != value for value in found.by_index.masks):
            return samples.noting(_ON_PLAIN_MASKS)
    except UnclearMasksError:
        if is_wanted:
            raise
        return samples.noting(_ON_PLAIN_MASKS)
    is_renumbered = bool(options.classes or options.ignored is not None)
    stored = Mask(legend.element.str, 1) if is_renumbered else given

    def read(item: Item) -> Record:
        record = samples.record(item)

        def encode(encoding: Encoding) -> dict[str, Any]:
            assert record.encode_fields is not None
            fields = record.encode_fields(encoding)
            numbers = legend.apply(values_in(fields[MASK_FIELD])).astype(stored.element)
            return fields | {MASK_FIELD: _blob(numbers, legend.format)}

        return record._replace(encode_fields=encode)

    return _described(replace(samples, read=read), legend, stored, 'the key "mask"', known)


_ON_PLAIN_MASKS = (
    f'The key "mask" is stored as it is, without classes. To segment, name its values with {option("mask_classes")}.'
)


def _survey(
    items: list[Item], open_mask: Callable[[Item, ExitStack], MaskImage], name_of: Callable[[Item], str], task: Task
) -> Survey:
    found = survey(items, open_mask, name_of, task.workers, task.skips_unreadable, not task.quiet)
    if found.problem and not found.by_index.masks:
        raise UnclearMasksError(f"None of the masks can be used. The first is {found.problem}.")
    return found


def _require_classes_for_parts(table: object, task: Task) -> None:
    if task.partition and table is None:
        raise UnclearMasksError(
            f"Each {option('part')} reads only its own masks, and might find other classes. Name them for all with "
            f"{option('mask_classes')}, as in background,road."
        )


def _name_unpaired(masks: MaskSet, task: Task) -> None:
    if masks.unpaired and task.on_error == "fail":
        name, reason = masks.unpaired[0]
        raise FastloadError(f"{name}: {reason}. Mend or remove it, or pass {option('on_error', 'skip')}.")
    for reason, one, several in (
        (NO_MASK, "image has no mask, and is", "images have no mask, and are"),
        (NO_IMAGE, "mask has no image, and is", "masks have no image, and are"),
    ):
        if names := [name for name, own in masks.unpaired if own == reason]:
            warn(f"{counted(len(names), one, several)} left out: {examples(names)}.")


def _described(samples: Samples, legend: Legend, stored: Mask, origin: str, known: MaskFormat | None) -> Samples:
    meaning = f"Masks from {origin}, with {counted(len(legend.format.classes), 'class')}, {legend.meaning}."
    plan = replace(samples.plan, meanings=[meaning, *samples.plan.meanings])
    samples = replace(samples, plan=plan, mask_format=legend.format, class_mask=stored)
    if known and (new := legend.format.classes[len(known.classes) :]):
        return samples.noting(f"New mask classes, after the {len(known.classes):,} that are there: {examples(new)}.")
    return samples


def _with_mask(record: Record, encode_mask: Callable[[Encoding], Blob]) -> Record:
    def encode(encoding: Encoding) -> dict[str, Any]:
        return (record.encode_fields(encoding) if record.encode_fields else {}) | {MASK_FIELD: encode_mask(encoding)}

    return record._replace(encode_fields=encode)


def _blob(numbers: NDArray[Any], mask_format: MaskFormat) -> Blob:
    (height, width), count = numbers.shape, len(mask_format.classes)
    run_numbers, lengths = values.runs_of(numbers)
    pixels = np.bincount(np.minimum(run_numbers.astype(np.intp), count), lengths, count + 1).astype(np.int64)
    return Blob(pack_mask(numbers), width, height, class_pixels=pixels)
