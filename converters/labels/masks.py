"""Telling masks from the images that they lie beside. Names must show both what a file is and which image it fits."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, NoReturn

from fastload.converters.labels.names import (
    IMAGE_WORDS,
    SPLIT_WORDS,
    UnclearLayoutError,
    ignoring,
    split_named,
    stem_of,
    words,
)
from fastload.converters.source import Item
from fastload.wording import option

MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anno", "gt", "groundtruth", "truth"}
    | {"seg", "segs", "segmentation", "segmentations", "trimap", "trimaps", "manual", "semantic", "instance"}
)
# This spares most names from being split into words, which is slower.
_MAY_HAVE_MASK_WORD = re.compile("mask|label|ann|gt|truth|seg|trimap|manual|semantic|instance")
_MOST_SIBLINGS = 10  # Among more folders of any name, one that is named like masks is a class.
_JPEG_SUFFIXES = (".jpg", ".jpeg")

Folders = dict[str, list[Item]]  # Each folder has the images that lie directly in it.


class Masks(NamedTuple):
    files: list[Item]
    folders: list[str]  # These hold nothing but masks.


def find_masks(images: list[Item]) -> Masks:
    """Stops with a question where files look like masks, but might be samples."""
    folders = _by_folder(images)
    found = Masks([], [])
    for folder, partners, are_certain in _folders_beside_images(folders):
        own = _below(folders, [folder])
        is_named = has_mask_word(posixpath.basename(folder))
        are_paired = _most_are_paired(own, _below(folders, partners))
        if are_certain and is_named and are_paired:
            found.files.extend(own)
            found.folders.append(folder)
        # Classes of numbered photographs pair up by chance, so among several, JPEGs raise no doubt.
        elif (is_named or are_paired) if are_certain else are_paired and (len(partners) == 1 or _are_lossless(own)):
            _ask(f"{folder}/ lies beside the images and may hold their masks", own[0], posixpath.basename(folder))
    left_out = {item.name for item in found.files}
    for files in folders.values():
        if files[0].name not in left_out:
            found.files.extend(_named_as_masks(files))
    left_out = {item.name for item in found.files}
    samples = [item for item in images if item.name not in left_out]
    _refuse_twins(samples)
    _refuse_companions(samples)
    return Masks(list({item.name: item for item in found.files}.values()), found.folders)


def may_have_masks(images: list[Item]) -> bool:
    """Whether `find_masks` would compare the names of files, which takes all of them."""
    has_candidates = any(_folders_beside_images(_by_folder(images))) or bool(_common_endings(images))
    return has_candidates or any(has_mask_word(stem_of(i.name)) for i in images)


def _by_folder(images: list[Item]) -> Folders:
    folders = defaultdict(list)
    for item in images:
        folders[item.name.rpartition("/")[0]].append(item)
    return dict(folders)


def _below(folders: Folders, tops: Iterable[str]) -> list[Item]:
    """A top that ends with a dot stands for only the files that lie directly in it."""
    found = []
    for top in tops:
        if posixpath.basename(top) == ".":
            found += folders[posixpath.dirname(top)]
        else:
            found += folders.get(top, ())
            found += [item for name in folders.keys() - {top} if name.startswith(f"{top}/") for item in folders[name]]
    return sorted(found, key=lambda item: item.name)


def _folders_beside_images(folders: Folders) -> Iterator[tuple[str, list[str], bool]]:
    """Yields each folder that may accompany others, those others, and whether their names say that they are images."""
    children = defaultdict[str, set[str]](set)
    for folder in folders:
        while folder and posixpath.basename(folder) not in children[parent := posixpath.dirname(folder)]:
            children[parent].add(posixpath.basename(folder))
            folder = parent
    for parent, names in sorted(children.items()):
        of_images = [name for name in sorted(names) if _is_folder_of_images(name)]
        for name in sorted(names.difference(of_images)):
            if has_mask_word(name):
                bare = [word for word in words(name) if word not in MASK_WORDS]
                partners = of_images or [other for other in names if split_named(other) or words(other) == bare]
                partners = partners or (["."] if parent in folders and len(names) == 1 else [])
            else:  # Depth maps and thumbnails lie beside a folder that is called just "images", too.
                partners = [other for other in of_images if set(words(other)) <= IMAGE_WORDS and not split_named(name)]
            are_certain = bool(partners)
            if not partners and has_mask_word(name) and len(names) <= _MOST_SIBLINGS:
                partners = [other for other in names if "mask" not in other.lower() and not has_mask_word(other)]
            if partners:
                yield posixpath.join(parent, name), [posixpath.join(parent, other) for other in partners], are_certain


def _are_lossless(files: list[Item]) -> bool:
    return not any(item.name.lower().endswith(_JPEG_SUFFIXES) for item in files)


def _is_folder_of_images(name: str) -> bool:
    return not IMAGE_WORDS.isdisjoint(words(name)) and "mask" not in name.lower() and not has_mask_word(name)


def has_mask_word(name: str) -> bool:
    return bool(_MAY_HAVE_MASK_WORD.search(name.lower())) and not MASK_WORDS.isdisjoint(words(name))


def _subject(item: Item) -> tuple[str, ...]:
    """The words of a file's name that its image and its mask share. Cityscapes calls its images leftImg8bit."""
    own = words(stem_of(item.name).replace("leftImg8bit", ""))
    return tuple(word for word in own if not (word in MASK_WORDS or word in IMAGE_WORDS or word in SPLIT_WORDS))


def _partners(masks: Iterable[Item], images: Iterable[Item]) -> list[tuple[str, ...]]:
    """The subject of the image of each mask that has one. A mask's name may go on, as in 17_mask_2."""
    subjects, found = set(map(_subject, images)), []
    for subject in map(_subject, masks):
        starts = (subject[:end] for end in range(len(subject), 0, -1)) if subject else [subject]
        found += [start for start in starts if start in subjects][:1]
    return found


def _most_are_paired(masks: Collection[Item], images: Iterable[Item]) -> bool:
    return 2 * len(_partners(masks, images)) > len(masks)


def _named_as_masks(files: list[Item]) -> list[Item]:
    """Finds files such as 17_mask.png beside 17.jpg, in one folder."""
    start = files[0].name.rfind("/") + 1
    if not _MAY_HAVE_MASK_WORD.search("/".join([item.name[start:] for item in files]).lower()):
        return []
    masks = [item for item in files if has_mask_word(item.name[start:])]
    if not masks:
        return []
    images = [item for item in files if not has_mask_word(item.name[start:])]
    partners = _partners(masks, images)
    if 2 * len(partners) <= len(masks):
        return []
    # A JPEG is seldom a mask, and often a photograph of someone who wears one.
    are_lossless = _are_lossless(masks)
    are_common = 2 * len(set(partners)) >= len(images)
    if are_lossless and are_common:
        return masks
    if are_lossless or are_common:
        example = next(item for item in masks if _partners([item], images))
        name = example.name[start:]
        word = list(_MAY_HAVE_MASK_WORD.finditer(name.lower()))[-1]
        pattern = f"*{name[word.start() - 1 :]}" if word.start() else f"{name[: word.end() + 1]}*"
        _ask("Some files are named like masks of the images beside them", example, pattern)
    return []


def _refuse_twins(images: list[Item]) -> None:
    """17.png beside 17.jpg may be its mask, its copy or another picture."""
    pngs = [item for item in images if item.name.endswith(".png")]
    jpegs = {item.name.rpartition(".")[0] for item in images if item.name.endswith(_JPEG_SUFFIXES)} if pngs else set()
    twins = [item for item in pngs if item.name.removesuffix(".png") in jpegs]
    if len(twins) > 1 and 2 * len(twins) > max(len(pngs), len(jpegs)):
        _ask("Most JPEGs have a PNG of the same name, which may be their mask", twins[0], "*.png")


def _refuse_companions(images: list[Item]) -> None:
    """Whatever its last word is, 17_lesion.bmp may be the mask of 17.bmp, if most such files have an image."""
    for ending in _common_endings(images):
        own = [item for item in images if item.name.endswith(ending)]
        stems = {stem_of(item.name) for item in images}
        paired = [item for item in own if posixpath.basename(item.name).removesuffix(ending) in stems]
        if len(paired) > 1 and 2 * len(paired) > len(own):
            _ask("Many files are named after an image, and may be its mask", paired[0], f"*{ending}")


def _common_endings(images: list[Item]) -> list[str]:
    """Finds endings such as _lesion.bmp that many lossless files have, but not so many that they lack partners."""
    lossless = (item.name for item in images if not item.name.lower().endswith(_JPEG_SUFFIXES))
    counts = Counter(name[name.rfind("_") :] for name in lossless)
    common = (ending for ending, count in counts.items() if 0.2 * len(images) <= count <= 0.7 * len(images))
    return sorted(ending for ending in common if re.fullmatch(r"_\w*[A-Za-z]\w*\.\w+", ending))


def _ask(problem: str, example: Item, pattern: str) -> NoReturn:
    raise UnclearLayoutError(
        f"{problem}, such as {example.name}. To leave them out, pass {ignoring(pattern)}. If they are samples, pass "
        f"{option('masks', 'none')}."
    )
