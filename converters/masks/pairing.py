"""Which mask belongs to which image, by their paths alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from functools import lru_cache

from fastload.converters.file_types import is_image_name, is_nifti_name
from fastload.converters.labels.masks import MASK_WORDS
from fastload.converters.labels.names import IMAGE_WORDS, class_name, declared_split, stem_of, without_split
from fastload.converters.masks.options import UnclearMasksError
from fastload.wording import option

Naming = Callable[[str], Hashable]
_CITYSCAPES_WORDS = re.compile(r"_?(leftImg8bit|gtFine_labelIds)")


def pair(images: Collection[str], masks: Collection[str]) -> dict[str, str]:
    """Gives the mask of each image that has one. The closest likeness of names is tried first."""
    found = _pair_by(images, _stem, masks, _stem)
    found |= _pair_by({*images} - found.keys(), _subject, {*masks} - {*found.values()}, _subject, (images, masks))
    return found or _pair_by(images, _without_ending(images), masks, _without_ending(masks))


def _pair_by(
    images: Collection[str],
    name_of_image: Naming,
    masks: Collection[str],
    name_of_mask: Naming,
    everything: tuple[Collection[str], Collection[str]] | None = None,
) -> dict[str, str]:
    """Where names recur, as in a/1.jpg and b/1.jpg, the folders that both sides have must be equal too."""
    all_images, all_masks = everything or (images, masks)
    if not (images and masks):
        return {}
    recurs = len({*map(name_of_image, all_images)}) < len(all_images) or len({*map(name_of_mask, all_masks)}) < len(
        all_masks
    )
    of_images, of_masks = (
        {f for path in side for f in _folders(posixpath.dirname(path))} for side in (all_images, all_masks)
    )
    shared = of_images & of_masks if recurs else set()
    alike = defaultdict[Hashable, tuple[list[str], list[str]]](lambda: ([], []))
    for side, (paths, name_of) in enumerate([(images, name_of_image), (masks, name_of_mask)]):
        for path in sorted(paths):
            folders = tuple(folder for folder in _folders(posixpath.dirname(path)) if folder in shared)
            alike[folders, name_of(path)][side].append(path)
    found = {}
    for own_images, own_masks in alike.values():
        if own_images and len(own_masks) > 1:
            raise UnclearMasksError(
                f"Both {own_masks[0]} and {own_masks[1]} could be the mask of {own_images[0]}. Name the folder of one "
                f"kind with {option('masks')}, or leave the others out with {option('ignore')}."
            )
        if own_masks and len(own_images) > 1:
            raise UnclearMasksError(
                f"{own_masks[0]} could be the mask of both {own_images[0]} and {own_images[1]}. Put the masks into "
                f"folders that are named as the images' are, or leave some images out with {option('ignore')}."
            )
        if own_images and own_masks:
            found[own_images[0]] = own_masks[0]
    return found


def _stem(path: str) -> str:
    """A mask may keep its image's extension, as in 17.jpg.png."""
    if is_nifti_name(path):  # nnU-Net numbers a scan's channels, and not its mask.
        return class_name(stem_of(path).removesuffix("_0000"))
    stem = stem_of(path) if is_image_name(path) or path.endswith(".npy") else posixpath.basename(path)
    return class_name(stem_of(stem) if is_image_name(stem) else stem)


def _subject(path: str) -> tuple[str, ...]:
    """Leaves out the words that only say what a file is, so that img_17.jpg fits 17_mask.png."""
    pieces = re.split(r"[_.\- ]+", _CITYSCAPES_WORDS.sub("", _stem(path)))
    bare = (re.sub(r"^[A-Za-z]+(?=\d+$)|^[A-Za-z]+$", _unless_generic, piece) for piece in pieces)
    return tuple(filter(None, bare))


def _unless_generic(word: re.Match[str]) -> str:
    return "" if word[0].lower() in MASK_WORDS or word[0].lower() in IMAGE_WORDS else word[0]


def _without_ending(paths: Collection[str]) -> Naming:
    """All of a side's names may end in the same word, as in 21_training.tif and 21_manual1.gif."""
    stems = list(map(_stem, paths))
    endings = (stems[0][word.start() :] for word in re.finditer(r"[_.\- ][A-Za-z]", stems[0]) if len(stems) > 1)
    ending = next((each for each in endings if all(stem.endswith(each) for stem in stems)), "")
    return lambda path: _stem(path).removesuffix(ending)


@lru_cache(4096)
def _folders(path: str) -> tuple[Hashable, ...]:
    """Reduces each folder's name to what tells it from its siblings, so that train_masks fits training."""
    bare = (
        part
        for name in path.split("/")
        for part in (declared_split(name), tuple(w for w in without_split(name) if w not in MASK_WORDS | IMAGE_WORDS))
    )
    return tuple(dict.fromkeys(filter(None, bare)))
