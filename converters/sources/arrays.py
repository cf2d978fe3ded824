"""NumPy's files: stacks of images with their labels, as MedMNIST and Keras save them, or one image a file."""

import posixpath
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastload.beton.pixels import MOST_BANDS
from fastload.converters.errors import BadImageError
from fastload.converters.labels import names
from fastload.converters.labels.annotation_files import is_named_for_splits
from fastload.converters.labels.columns import declared_splits, is_split_heading
from fastload.converters.labels.options import COLUMN_OPTIONS
from fastload.converters.scratch import Scratch
from fastload.converters.source import Details, Item
from fastload.converters.sources import archive_reader
from fastload.converters.sources.file_source import Files, FileSource
from fastload.errors import FastloadError, UsageError
from fastload.wording import counted, examples, option

_SUFFIXES = (".npy", ".npz")
_STACK_WORDS = frozenset({"images", "imgs", "x", "data"})
_LABEL_WORDS = frozenset({"label", "labels", "y", "target", "targets"})
_CLASS_LISTS = ("classes", "class_names", "label_names")
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class _Array(NamedTuple):
    name: str  # This is the path of a .npy file, or that of a .npz file and the key.
    values: NDArray[Any]

    @property
    def title(self) -> str:
        return _title_of(self.name)

    @property
    def words(self) -> set[str]:
        return set(names.words(self.title))

    @property
    def path(self) -> str:
        """This is the name with the title spelt out."""
        return posixpath.join(posixpath.dirname(self.name), self.title)


def _title_of(name: str) -> str:
    """Gives the last part of an array's name. Some call x_train just Xtr, which is spelt out."""
    own = re.sub(r"\.np[yz]$", "", name).rpartition("/")[2]
    short = re.fullmatch(r"([xy])_?(tr|va|te|ts)", own.lower())
    return f"{short[1]}_{names.SHORT_SPLIT_WORDS[short[2]]}" if short else own


class ArrayFolderSource(FileSource):
    name, is_tree = "a folder of NumPy arrays", True

    @classmethod
    def find(cls, files: Files) -> list[str]:
        paths = _array_files(files)
        return paths if files.folder and not any(map(_is_named_as_stack, paths)) else []

    def samples(self) -> list[Item]:
        return [item for item in self.files.others if item.name.endswith(".npy")]

    def read(self, item: Item) -> NDArray[Any]:
        try:
            values = np.load(self.root / item.name, mmap_mode="r")
        except _DAMAGE as error:
            raise BadImageError(f"it is not a whole NumPy array of numbers ({error})") from None
        if (stack := _as_stack(values[None])) is None:
            raise BadImageError(f"an array of {values.dtype} with the shape {values.shape} is not one image")
        return np.ascontiguousarray(stack[0])

    def other_files(self) -> list[Item]:
        return [item for item in self.files if not item.name.endswith(".npy")]


class ArrayStackSource(FileSource):
    name, suffixes = "NumPy arrays", _SUFFIXES

    @classmethod
    def find(cls, files: Files) -> list[str]:
        paths = _array_files(files)
        if paths and not files.folder and _STACK_WORDS & set(names.words(files.path.stem)):
            beside = files.root.glob(f"*{files.path.suffix}")  # The labels of images.npy lie beside it.
            paths += sorted(path.name for path in beside if _LABEL_WORDS & set(names.words(path.stem)))
        return list(dict.fromkeys(paths))

    def samples(self) -> Iterator[Item]:
        if len(self.options.label_columns) > 1:
            raise UsageError(
                f"{option('label_columns')} names one array here. That array may have a column for each class."
            )
        arrays = [array for path in self.paths for array in _arrays_in(self.root, path, self.files.scratch)]
        stacks = _image_stacks(arrays)
        class_list = next((array for array in arrays if names.stem_of(array.name) in _CLASS_LISTS), None)
        splits, meanings, used = set[str](), [], {class_list.name} if class_list else set()
        for stack in stacks:
            beside = _beside(stack, [array for array in arrays if array is not class_list])
            split_array, declared = _splits_for(stack, beside, self.options.split_column)
            final = {own: names.split_among(stack.path, [each.path for each in stacks], own) for own in set(declared)}
            groups = next((a for a in beside if _holds_groups(a, stack, self.options.group)), None)
            beside = [array for array in beside if array is not split_array and array is not groups]
            labels = _labels_for(stack, beside, self.options.label_columns) if self.options.labels else None
            texts = _as_texts(labels) if labels else [None] * len(stack.values)
            size = stack.values[0].nbytes
            group_names = _as_texts(groups) if groups else [None] * len(texts)
            for row, (text, group, own) in enumerate(zip(texts, group_names, declared, strict=True)):
                yield Item(f"{stack.name}/{row}", text, size, (stack.values, row), group, final[own])
            splits.update(final.values())
            used |= {array.name for array in (stack, labels, split_array, groups) if array}
            split = f"the splits in {split_array.name}" if split_array else final[None]
            height, width, *bands = stack.values.shape[1:]
            meanings.append(
                f"{stack.name}: {counted(len(texts), 'image')} of {width}×{height} with "
                f"{counted(bands[0] if bands else 1, 'band')}, for "
                f"{split}{f', labelled by {labels.name}' if labels else ''}."
            )
        unused_splits = [array.name for array in arrays if array.name not in used and is_named_for_splits(array.title)]
        is_undivided = len(splits) == 1 and not names.split_in(stacks[0].path)
        if unused_splits and is_undivided and self.options.split_column is None:
            raise FastloadError(
                f"{unused_splits[0]} seems to hold images out. Save an array 'split' with train, val or test for each "
                f"image, or pass {option('split_column', 'none')} to put all into train."
            )
        self.classes = [_as_text(name) or "" for name in class_list.values.ravel().tolist()] if class_list else []
        unused = {array.name: len(np.atleast_1d(array.values)) for array in arrays if array.name not in used}
        self.details = Details("the arrays", meanings, unused_fields=unused, used_options=COLUMN_OPTIONS)

    def read(self, item: Item) -> NDArray[Any]:
        stack, row = item.key
        return np.ascontiguousarray(stack[row])


def _array_files(files: Files) -> list[str]:
    found = [item for item in files.others if item.name.endswith(_SUFFIXES)]
    in_archives = sum(item.size for item in files.others if archive_reader.is_archive_name(item.name))
    paths = files.outweighing_images(found) if sum(item.size for item in found) > in_archives else []
    # Beside a few pictures, arrays are rather their features, unless their names say otherwise.
    return paths if not files.images or any(_STACK_WORDS & set(names.words(path)) for path in paths) else []


def _is_named_as_stack(path: str) -> bool:
    """Tells x_train.npy from a file with one image, such as cat/17.npy."""
    own = set(names.words(_title_of(path)))
    is_numbered = any(map(str.isdecimal, own)) and not own & {"images", "imgs"}
    return path.endswith(".npz") or (
        not is_numbered and bool(own & (_STACK_WORDS | _LABEL_WORDS | names.SPLIT_WORDS.keys()))
    )


def _arrays_in(root: Path, path: str, scratch: Scratch) -> Iterator[_Array]:
    """Large arrays are mapped and not loaded, so they may be larger than the memory."""
    try:
        if path.endswith(".npy"):
            yield _Array(path, np.load(root / path, mmap_mode="r"))
            return
        with zipfile.ZipFile(root / path) as archive:
            scratch.reserve(sum(member.file_size for member in archive.infolist()), path)
            for name in archive.namelist():
                with archive.open(name) as member:
                    is_small = archive.getinfo(name).file_size < 1 << 20  # Each mapped array holds a file open.
                    values = np.load(member) if is_small else np.load(scratch.copy_of(member), mmap_mode="r")
                # A lone array that was saved without a name goes by that of its file.
                key = "" if archive.namelist() == ["arr_0.npy"] else f"/{name.removesuffix('.npy')}"
                yield _Array(path + key, values)
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise FastloadError(
                f"{root / path} holds Python objects, and loading those can run code. Save it again with only arrays "
                "of numbers and strings."
            ) from None
        raise FastloadError(f"{root / path} is truncated or damaged ({error}). Download or copy it again.") from None


def _image_stacks(arrays: list[_Array]) -> list[_Array]:
    deep = [array for array in arrays if array.values.ndim > 2 and not array.words & (_LABEL_WORDS | {"mask", "masks"})]
    named = [array for array in deep if array.words & (_STACK_WORDS | {"image", "img"})]
    chosen = named or deep
    shown = examples((f"{array.name} {array.values.shape}" for array in deep or arrays), 6)
    # Two stacks of one split and one length may be images and their masks.
    lengths = Counter((names.split_in(each.path), posixpath.dirname(each.name), len(each.values)) for each in chosen)
    if not chosen or (not named and max(lengths.values()) > 1):
        raise FastloadError(
            f"Cannot tell which of these arrays holds the images: {shown}. Name its file alone, or call it 'images'. "
            "Its shape must be (images, height, width) or (images, height, width, bands)."
        )
    stacks = []
    for array in chosen:
        name, values = array
        if (stack := _as_stack(values)) is None or _may_be_one_image(array, arrays):
            raise FastloadError(
                f"{name} has the shape {values.shape} and the type {values.dtype}, which is not clearly a stack of "
                f"images. Save a stack under the name 'images', as (images, height, width) or with up to {MOST_BANDS} "
                "bands after those. Save single images as .npy files in a folder."
            )
        stacks.append(_Array(name, stack))
    return stacks


def _may_be_one_image(array: _Array, arrays: list[_Array]) -> bool:
    """Three axes may also be one image with bands, unless the name or a label for each image says otherwise."""
    shape = array.values.shape
    is_told = array.words & {"images", "imgs", *names.SPLIT_WORDS} or any(
        other.values.ndim in (1, 2) and len(other.values) == shape[0] and other.values.size < shape[0] * shape[1]
        for other in arrays
    )
    is_many = shape[0] > MOST_BANDS and (shape[-1] > MOST_BANDS or shape[1] == shape[-1])
    return len(shape) == 3 and not (is_told or is_many)


def _as_stack(values: NDArray[Any]) -> NDArray[Any] | None:
    """Gives the images with their bands last, or None if the shape does not say which axis has those."""
    if values.dtype.kind not in "buif" or not values.size or values.ndim not in (3, 4):
        return None
    if values.ndim == 3:
        return values if min(values.shape[1:]) > 4 else None  # Otherwise it is rather one picture in colour.
    first, middle, last = values.shape[1:]
    if last <= 4 or (last < min(first, middle) and last <= MOST_BANDS):
        return values
    return values.transpose(0, 2, 3, 1) if first < min(middle, last) and first <= MOST_BANDS else None


def _beside(stack: _Array, arrays: list[_Array]) -> list[_Array]:
    """The arrays that may be about a stack's images lie in the same file or folder, and name the same split."""
    return [
        array
        for array in arrays
        if posixpath.dirname(array.name) == posixpath.dirname(stack.name)
        and (names.split_in(array.path) == names.split_in(stack.path) or is_split_heading(array.title))
        and 0 < array.values.ndim <= 2
    ]


def _splits_for(stack: _Array, beside: list[_Array], wanted: str | None) -> tuple[_Array | None, list[str | None]]:
    """Finds an array with a split for each image, and reads it as a table's column would be read."""
    for array in beside:
        if array.values.shape == (len(stack.values),) and (wanted or is_split_heading(array.title)):
            cells = [text or "" for text in _as_texts(array)]
            if splits := declared_splits(array.title, cells, wanted, array.name):
                return array, splits
    return None, [None] * len(stack.values)


def _holds_groups(array: _Array, stack: _Array, wanted: str | None) -> bool:
    is_named = wanted is not None and names.without_split(array.title) == names.without_split(wanted)
    return is_named and len(array.values) == len(stack.values)


def _labels_for(stack: _Array, beside: list[_Array], wanted: Sequence[str]) -> _Array | None:
    if wanted:
        declared = [array for array in beside if set(names.without_split(wanted[0])) <= array.words]
    else:
        declared = [array for array in beside if array.words & _LABEL_WORDS]
    # images_1.npy goes with labels_1.npy.
    declared = [a for a in declared if a.words - _LABEL_WORDS == stack.words - _STACK_WORDS] or declared
    fitting = [a for a in beside if len(a.values) == len(stack.values) and not is_named_for_splits(a.title)]
    # np.savez calls arrays that were given no names arr_0 and arr_1.
    choices = declared or ([] if wanted else [array for array in fitting if "arr" in array.words])
    if len(choices) > 1 or (not choices and (beside if wanted else fitting)):
        raise UsageError(
            f"Any of {examples((array.title for array in choices or fitting or beside), 6)} could hold the labels of "
            f"{stack.name}. Name one with {option('label_columns')}, or pass {option('labels', 'none')}."
        )
    if choices and len(choices[0].values) != len(stack.values):
        raise FastloadError(
            f"{choices[0].name} has {counted(len(choices[0].values), 'label')} for the "
            f"{counted(len(stack.values), 'image')} of {stack.name}. Save both again."
        )
    return choices[0] if choices else None


def _as_texts(labels: _Array) -> list[str | None]:
    """Several labels of one image are spelt as a list, as a table's cell would have them."""
    rows = np.asarray(labels.values).reshape(len(labels.values), -1)
    is_one_hot = (
        rows.shape[1] > 1 and rows.dtype.kind in "buif" and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()
    )
    found = (rows.argmax(1)[:, None] if is_one_hot else rows).tolist()
    return [str(row) if len(row) > 1 else _as_text(row[0]) if row else None for row in found]


def _as_text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return (
        None if isinstance(value, float) and np.isnan(value) else str(int(value) if isinstance(value, bool) else value)
    )
