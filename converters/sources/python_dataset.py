"""A Python data set with `len` and indexing, such as torchvision's or Hugging Face's."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastload.beton.pixels import MOST_BANDS
from fastload.converters.encode import field_types, images
from fastload.converters.encode.fields import FieldOptions, FieldValues, OutgrownError, Schema
from fastload.converters.errors import BadImageError, retrying
from fastload.converters.labels import groups
from fastload.converters.labels.classes import arrange_stored_labels
from fastload.converters.labels.label_sets import kind_of, on_unused_cell_options
from fastload.converters.labels.listing import Listing
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.partition import Partition
from fastload.converters.raster import Content
from fastload.converters.samples import Plan, Samples
from fastload.converters.source import LABEL_KEYS, Details, Item, Record, Source
from fastload.converters.sources import python_labels
from fastload.converters.sources.python_labels import Listed, without_axis
from fastload.errors import FastloadError, UsageError, suggestion
from fastload.terminal import progress
from fastload.wording import examples

_EXAMPLES = 32  # The fields are chosen from this many samples. A later one that does not fit starts the work again.
_OWN_OPTIONS = ("labels", "multi_label", "minus_one_means", "group", "known_classes", "joins_multi_label")


def open_dataset(
    dataset: Any,
    wanted: FieldOptions,
    layout: LayoutOptions,
    schema: Schema,
    partition: Partition | None = None,
    visible: bool = False,
) -> Samples:
    """`schema` is empty, or what an earlier attempt has learnt."""
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"Cannot convert a {type(dataset).__name__}. Pass a path, or a data set with len() and indexing."
        )
    if isinstance(layout.labels, Path):
        raise UsageError("A labels file goes with a path. A data set gives its own labels.")
    if given := [name for name, value in vars(layout).items() if value and name not in _OWN_OPTIONS]:
        raise UsageError(f"{given[0]} goes with a path. A data set gives its own samples and labels.")
    if not len(dataset):
        raise FastloadError("Found no image: the source is empty.")
    classes = [str(name) for name in getattr(dataset, "classes", ())] if layout.labels else []
    if layout.labels and layout.joins_multi_label:
        classes = classes or list(layout.known_classes)
    source = (
        _ImageFolderSource(dataset, bool(layout.labels))
        if _is_plain_image_folder(dataset)
        else _IndexedSource(dataset, wanted, layout, schema, partition, classes, visible)
    )
    items, meanings = list(source.samples()), list[str]()
    if layout.group and items:
        items, line = groups.with_groups(items, layout.group, has_column=any(item.group for item in items))
        meanings.append(line)
    origins = {}
    if isinstance(source, _IndexedSource) and source.has_lists:
        found = arrange_stored_labels(Listing(source, source.name, source.details, items, is_tree=False), layout)
        if found.doubts:
            raise FastloadError(found.doubts["train"])
        items, classes, origins = found.splits.get("train", []), found.classes, {"train": found.label_origin}
        meanings += found.meanings
    notes = [*source.details.notes, *on_unused_cell_options(layout, meanings)]
    plan, kind = Plan(source.name, meanings, origins), kind_of((item.label for item in items), layout)
    return Samples(
        source, source.stamp(), {"train": items}, source.read, classes, plan, notes, kind if classes else None
    )


class _ImageFolderSource(Source):
    """The files of torchvision's ImageFolder can be copied, which is faster and loses nothing."""

    name = "a Python data set"

    def __init__(self, dataset: Any, keeps_labels: bool) -> None:
        self._dataset, self._keeps_labels = dataset, keeps_labels

    def samples(self) -> Iterator[Item]:
        for path, label in self._dataset.samples:
            yield Item(os.path.relpath(path, self._dataset.root), label if self._keeps_labels else -1, key=path)

    def read(self, item: Item) -> bytes:
        return Path(item.key).read_bytes()


class _IndexedSource(Source):
    """Nothing shows whether an object still holds what it held in an earlier run, so it never resumes."""

    name = "a Python data set"

    def __init__(
        self,
        dataset: Any,
        wanted: FieldOptions,
        layout: LayoutOptions,
        schema: Schema,
        partition: Partition | None,
        classes: Sequence[str],
        visible: bool,
    ) -> None:
        self._dataset, self._wanted, self._keeps_labels, self.schema = dataset, wanted, bool(layout.labels), schema
        self.classes = classes
        self._items = [Item(str(n), key=n) for n in range(len(dataset)) if not partition or partition.takes(str(n))]
        self.has_lists = False  # If true, the items have the labels, and reading passes over them.
        self._unread = set[int]()  # Reading ahead has failed on these samples.
        # A data set need not be thread-safe. Decoding and encoding run outside this lock, and so still in parallel.
        self._lock = threading.Lock()
        firsts = []
        for index in dict.fromkeys(np.linspace(0, len(dataset) - 1, min(len(dataset), _EXAMPLES)).astype(int).tolist()):
            with suppress(BadImageError, OSError):  # The conversion itself will meet this sample again.
                firsts.append(self._named_values(index))
        self._read_ahead([values for _, values in firsts], layout, visible)
        for _, values in firsts if self.has_lists else ():
            python_labels.take_list(values)
        # A key such as "target" holds a class's number only if it always holds a whole number.
        self._other_targets = {
            name for _, values in firsts for name, value in values.items() if not _may_be_class(value)
        } | set(schema.forms or ())
        for image, values in firsts:
            with suppress(BadImageError, OSError):
                if not self.has_lists:
                    self._take_class(values)
                self.schema = self.schema.with_sample(self._open(image, _as_image(image), values)[1])
        self.fields, self.masks, self._warnings = self.schema.fields, self.schema.masks, self.schema.warnings()
        keys = {name for _, values in firsts for name in values} | set(self.schema.forms or ())
        if firsts and (
            unknown := [name for name in wanted.named if name not in (*keys, *LABEL_KEYS, *wanted.image_keys)]
        ):
            raise UsageError(f"The samples have no key {unknown[0]!r}. {suggestion(str(unknown[0]), sorted(keys))}")

    def samples(self) -> list[Item]:
        overlooked = len(self._dataset) - len(self._items)
        self.details = Details(
            "the samples", notes=self.schema.notes(), overlooked=overlooked, field_warnings=self._warnings
        )
        return self._items

    def read(self, item: Item) -> Record:
        given_image, values = self._named_values(item.key)
        if item.key in self._unread:
            raise BadImageError("the data set failed on it at first, so its labels and its group are unknown")
        if self.has_lists:
            python_labels.take_list(values)
        image, label = _as_image(given_image), None if self.has_lists else self._take_class(values)
        sample, found = self._open(given_image, image, values)
        grown = self.schema.with_sample(found)
        if (name := grown.first_change(self.schema)) is not None:
            raise OutgrownError(grown, name, item.key)
        for name, doubt in sample.doubts(found, self.schema, self._wanted).items() if sample else ():
            self._warnings.setdefault(name, doubt)
        return Record(image, label, partial(sample.encode, self.schema) if sample else None)

    def _read_ahead(self, firsts: Sequence[dict[str, Any]], layout: LayoutOptions, visible: bool) -> None:
        """Groups decide the splits, and lists the classes, so those of all samples are needed before one is written."""
        use = python_labels.use_of_lists(firsts, self._wanted, self.classes, layout) if self._keeps_labels else None
        group_key = layout.group if any(layout.group in values for values in firsts) else None
        if not (use or group_key):
            return
        lists: list[Listed] = [None] * len(self._items)
        with progress(len(lists), visible=visible, passing=True) as show:
            for place, item in enumerate(self._items):
                show(place, f"Reading labels and groups: {place:,}/{len(lists):,} samples")
                try:
                    values = retrying(partial(self._named_values, item.key), item.name)[1]
                except (BadImageError, OSError):  # The conversion itself will meet this sample again.
                    self._unread.add(item.key)
                    continue
                if group_key:
                    self._items[place] = item._replace(group=python_labels.as_group(values.get(group_key)))
                lists[place] = python_labels.take_list(values) if use else None
        if use and (use.is_certain or python_labels.are_classes(lists, self.classes, use.are_called_labels)):
            numbers = {name: number for number, name in enumerate(self.classes)}
            cells = (python_labels.spelt(listed, numbers) for listed in lists)
            self.has_lists = True
            self._items = [item._replace(label=cell) for item, cell in zip(self._items, cells, strict=True)]

    def _named_values(self, index: int) -> tuple[Any, dict[str, Any]]:
        """The sample's image, and all its other values by name."""
        try:
            with self._lock:
                sample = self._dataset[index]
        except Exception as error:
            # Pillow reports a damaged image as an OSError too, but without an error number.
            if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno):
                raise
            raise BadImageError(f"the data set raised {error!r}") from error
        if isinstance(sample, Mapping):
            values = {str(name): value for name, value in sample.items()}
            name = next((name for name in self._wanted.image_keys if name in values), None)
            if name is None:
                raise BadImageError(
                    f"it has no key {self._wanted.image_keys[0]!r}, only {examples(map(repr, values), 6)}; choose the "
                    'image with fields={KEY: "image"}'
                )
            image = field_types.without_wrapping(values.pop(name))
            # The stored image is always named "image", so another key of that name makes way.
            return image, {"other_image" if key == "image" else key: value for key, value in values.items()}
        image, *others = sample if isinstance(sample, tuple | list) and sample else [sample]
        values = {}
        for place, value in enumerate(others, 1):
            if isinstance(value, Mapping) and "image" not in value:
                values |= {str(name): inner for name, inner in value.items()}
            else:
                values[f"field_{place}" if place > 1 else "label" if _may_be_label(value) else "target"] = value
        return image, values

    def _take_class(self, values: dict[str, Any]) -> int:
        """Removes the class's number from the values, and returns it."""
        if not self._keeps_labels:
            values.pop("label", None)
        candidates = () if "label" in self._other_targets else LABEL_KEYS
        name = next((key for key in candidates if key in values and key not in self._other_targets), None)
        if isinstance(values.get("label"), str):
            raise FastloadError(
                f"A sample has the label {values['label']!r}. Labels must be numbers; name them in `classes`."
            )
        if name is None or not _may_be_class(values[name]):
            return -1
        label = values.pop(name)
        return -1 if label is None else operator.index(without_axis(label))

    def _open(
        self, given: Any, image: Any, values: dict[str, Any]
    ) -> tuple[FieldValues | None, dict[str, field_types.Form]]:
        values = {name: value for name, value in values.items() if self._wanted.includes(name)}
        if not (values or self.schema.stored):
            return None, {}
        with images.reading_errors():
            sample = FieldValues(values, given, image)
            found = sample.forms(self._wanted)
        # The user has asked for these, so a sample without them is the odd one out.
        for name in filter(self._wanted.includes, self._wanted.kinds):
            if name not in found or found[name].kind == field_types.UNSTORABLE:
                raise BadImageError(f"its key {name!r} is missing, or is no {self._wanted.kinds[name]}")
        return sample, found


def _may_be_class(value: Any) -> bool:
    return value is None or field_types.is_whole_number(without_axis(value))


def _may_be_label(value: Any) -> bool:
    """Whether the value that follows the image in a tuple may be its label.

    A string is taken for a label, so that it is refused as one.
    """
    array = field_types.as_array(value)
    return _may_be_class(value) or isinstance(value, float | str) or (array is not None and array.ndim < 2)


def _is_plain_image_folder(dataset: Any) -> bool:
    kind = type(dataset)
    if (kind.__module__, kind.__name__) != ("torchvision.datasets.folder", "ImageFolder"):
        return False
    return (
        not (dataset.transform or dataset.target_transform)
        and getattr(dataset.loader, "__name__", "") == "default_loader"
    )


def _as_image(image: Any) -> Content:
    if isinstance(image, bytes | Image.Image):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    is_tensor = hasattr(image, "detach")
    array = np.asarray(image.detach().cpu() if is_tensor else image)
    if array.ndim == 3 and _has_bands_first(array.shape[0], array.shape[2], is_tensor):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise BadImageError(f"a {type(image).__name__} of shape {array.shape} is not an image")
    return array


def _has_bands_first(first: int, last: int, is_tensor: bool) -> bool:
    """Whether the first axis holds the bands.

    Up to four are a picture's channels. If there are more, a tensor has them first, and an array has them on its
    shorter axis.
    """
    if min(first, last) <= 4:
        return first <= 4 and (is_tensor or last > 4)
    return first <= MOST_BANDS if is_tensor else first < last
