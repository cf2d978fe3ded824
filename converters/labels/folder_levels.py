"""What each level of folders means: a split, a class, or only a way to group files.

The paths may lie in a folder or in an archive. A folder is the tuple of its names, from the top.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from fastload.converters.labels import names
from fastload.converters.labels.listing import Arrangement, Listing
from fastload.converters.labels.names import IMAGE_WORDS, PIECE_WORDS, SPLIT_WORDS, class_name, words
from fastload.converters.labels.split_folders import Folder, find_split_folders
from fastload.converters.source import SPLITS, Item
from fastload.errors import UsageError
from fastload.wording import counted, examples, option

# An empty folder with one of these names is no class.
_NEVER_CLASSES = ("annotations", "labels", "metadata")
_MEANINGS = {"split": "the splits", "class": "the classes", "any": "neither splits nor classes"}


class _Branch(NamedTuple):
    """A folder that holds images."""

    folder: Folder
    images: list[Item]
    levels: tuple[int, ...]  # These are the places of its names that may be classes, which are all but the split's.

    def name(self, depth: int) -> str:
        """It is "" if the folder is not that deep."""
        return self.folder[self.levels[depth]] if depth < len(self.levels) else ""

    def names_below(self, depth: int) -> list[str]:
        return [self.folder[level] for level in self.levels[depth + 1 :]]


class _ClassLevels(NamedTuple):
    depths: Sequence[int]  # The names at these depths together make a class.
    doubt: str = ""


def arrange(listing: Listing, roles: Sequence[str], labelled: bool) -> tuple[Arrangement, list[Item]]:
    """Also returns the images that lie in no split's folder. `roles` are those of `--folders`, if it was given."""
    by_folder = defaultdict[str, list[Item]](list)
    for item in listing.tree:
        by_folder[item.name.rpartition("/")[0]].append(item)
    folders = {tuple(name.split("/")) if name else (): images for name, images in by_folder.items()}
    if len(roles) > max(map(len, folders)) and set(roles) != {"any"}:
        raise UsageError(
            f"{option('folders')} names {counted(len(roles), 'level')}, and no image lies that deep. One is "
            f"{listing.tree[0].name}."
        )
    split_folders, left_out = find_split_folders(folders, roles)
    branches = defaultdict[str, list[_Branch]](list)
    for folder, (split, level) in split_folders.items():
        branches[split].append(_Branch(folder, folders[folder], tuple(n for n in range(len(folder)) if n != level)))

    splits: dict[str, list[Item]] = {}
    classes: list[str] = []
    class_places, doubts = dict[Folder, list[int]](), dict[str, str]()
    for split in sorted(branches, key=SPLITS.index):
        own = branches[split]
        if roles:
            chosen = _ClassLevels([n for n, role in enumerate(r for r in roles if r != "split") if role == "class"])
        else:
            chosen = _class_levels(own, classes, listing.details.is_archive)
        depths, splits[split], found = chosen.depths if labelled else (), [], set[str]()
        for branch in own:
            places = class_places[branch.folder] = [branch.levels[n] for n in depths if n < len(branch.levels)]
            label = class_name("/".join(branch.folder[place] for place in places)) or None
            splits[split] += [Item(item.name, label, item.size, item.key, item.group) for item in branch.images]
            found |= {label} if label else set()
        if chosen.doubt and labelled:
            doubts[split] = chosen.doubt
        elif classes and found and found.isdisjoint(classes):
            doubts[split] = (
                f"The class folders of {split} ({examples(sorted(found))}) match none of the training classes "
                f"({examples(classes)}). Rename them, give the labels with {option('labels', 'FILE')}, or pass "
                f"{option('labels', 'none')}."
            )
        if not classes and len(depths) == 1:
            found |= _empty_classes(listing, {b.folder[: class_places[b.folder][0]] for b in own if b.name(depths[0])})
        classes += sorted(found.difference(classes))
    split_levels = {folder: level for folder, (_, level) in split_folders.items()}
    meanings = _meanings(split_levels, class_places), _meanings(split_levels, dict.fromkeys(class_places, ()))
    names_splits = any(level is not None for level in split_levels.values())
    return Arrangement(splits, "the folders", classes, *meanings, doubts, names_splits), left_out


def _class_levels(branches: list[_Branch], known: Collection[str], is_archive: bool) -> _ClassLevels:
    """The classes are the top folders, as in torchvision's ImageFolder, unless those only hold or group others."""
    deepest = max(len(branch.levels) for branch in branches)
    for depth in range(deepest):
        here = {branch.name(depth) for branch in branches} - {""}
        are_all_deeper = all(branch.name(depth + 1) for branch in branches)
        if are_all_deeper and _are_initials(branches, depth):
            return _ClassLevels(range(depth + 1, deepest))  # Places365 has a/alley, and also a/arena/hockey.
        if not set(map(class_name, here)).isdisjoint(known):
            return _ClassLevels([depth])
        if len(here) == 1:
            is_around_splits = all(depth < len(b.levels) < len(b.folder) and b.levels[depth] == depth for b in branches)
            cannot_be_class = bool(known) or is_around_splits or (is_archive and depth == 0)
            if _is_wrapper(branches, depth, cannot_be_class):
                continue
            return _ClassLevels([depth])
        if _are_starts_of_names(branches, depth):
            break
        if _are_pieces(branches, here, depth):
            continue
        return _ClassLevels([depth], _doubt(branches, here, depth))
    return _ClassLevels([])


def _is_wrapper(branches: list[_Branch], depth: int, cannot_be_class: bool) -> bool:
    """Whether a level's only folder just holds the rest, as in pets/cat/ or val/images/."""
    name = next(branch.name(depth) for branch in branches if branch.name(depth))
    if cannot_be_class or _is_just_images(name):
        return True
    deeper = [branch for branch in branches if not all(map(_is_just_images, branch.names_below(depth)))]
    # A cover picture may lie beside the rest.
    return 2 * _image_count(deeper) > _image_count(branches)


def _image_count(branches: list[_Branch]) -> int:
    return sum(len(branch.images) for branch in branches)


def _is_just_images(name: str) -> bool:
    """Whether a name says only that the folder holds images, as JPEGImages and train_images do."""
    own = {word for word in words(name) if not (word.isdecimal() or word in SPLIT_WORDS)}
    return bool(own) and own <= IMAGE_WORDS


def _are_initials(branches: list[_Branch], depth: int) -> bool:
    return all(
        len(initial := branch.name(depth).lower()) == 1
        and (start := branch.name(depth + 1)[:2].lower()).startswith(initial)
        and (start.isalpha() or start[1:] in ("-", "_"))
        and not re.search(r"\d", branch.name(depth + 1))
        for branch in branches
    )


def _are_pieces(branches: list[_Branch], here: set[str], depth: int) -> bool:
    """images_001/ is a piece of a download. part1/ may be a kind of part, unless it holds folders of its own."""
    own_words = set(words(min(here)))
    if not names.are_numbered_alike(here):
        return False
    are_all_deeper = all(branch.name(depth + 1) for branch in branches)
    return bool(own_words & IMAGE_WORDS or (own_words & PIECE_WORDS and are_all_deeper))


def _are_starts_of_names(branches: list[_Branch], depth: int) -> bool:
    """Whether the folders are the starts of hashes, as in 0/a/0a17c3e9.jpg, or the thousands of numbered files."""

    def stems() -> Iterator[tuple[_Branch, str]]:
        return ((branch, names.stem_of(item.name)) for branch in branches for item in branch.images)

    def is_start_of_hash(branch: _Branch, stem: str) -> bool:
        start = "".join(map(branch.name, range(depth, len(branch.levels))))
        return bool(re.fullmatch(r"[0-9a-f-]{8,}", stem)) and stem.startswith(start)

    def is_in_its_thousand(branch: _Branch, stem: str) -> bool:
        name, number = branch.name(depth), stem.removeprefix("img")
        return name.endswith("000") and (name + number).isdecimal() and int(number or -1) // 1000 * 1000 == int(name)

    # A plain number such as 30000017 is no hash, and may well start with the number of its class.
    are_hashes = all(starmap(is_start_of_hash, stems())) and not all(stem.isdecimal() for _, stem in stems())
    return are_hashes or all(starmap(is_in_its_thousand, stems()))


def _doubt(branches: list[_Branch], here: set[str], depth: int) -> str:
    """Gives the question to ask where these folders may not be the classes."""
    deep = max(branches, key=lambda branch: len(branch.levels))

    def flag(*class_depths: int) -> str:
        places = {deep.levels[n] for n in class_depths}
        roles = ["class" if n in places else "any" if n in deep.levels else "split" for n in range(len(deep.folder))]
        while len(roles) > 1 and roles[-1] == "any":
            roles.pop()
        return option("folders", "/".join(roles))

    shown = examples(sorted(here))
    # Levels with one name throughout, as in candle/Data/Images/, are passed over.
    varying = (n for n in range(depth + 1, len(deep.levels)) if len({b.name(n) for b in branches} - {""}) > 1)
    inner_depth = next(varying, depth + 1)
    deeper = [branch for branch in branches if branch.name(inner_depth)]
    below = {(branch.name(depth), branch.name(inner_depth)) for branch in deeper}
    if _image_count(deeper) > 0.9 * _image_count(branches) and _look_like_classes(below):
        return (
            f"The classes may be the folders {shown}, or those inside them: "
            f"{examples(sorted({i for _, i in below}))}. Pass {flag(depth)} for the first, {flag(inner_depth)} for "
            f"the second, or {option('labels', 'none')}."
        )
    if len(repeating := [outer for outer, inner in below if inner in here - {outer}]) == len(here) - 1 > 1:
        copy = next(branch for branch in branches if branch.name(depth) == repeating[0])
        path = "/".join(copy.folder[: copy.levels[depth] + 1])
        return (
            f"{path}/ repeats the folders beside it, as a copy would. To leave it out, pass "
            f"{names.ignoring(f'/{path}')}. If it is a class, pass {flag(depth)}."
        )
    is_piece = names.are_numbered_alike(here) and not PIECE_WORDS.isdisjoint(words(min(here)))
    is_initial = all(
        len(branch.name(depth)) == 1 and re.match(f"{re.escape(branch.name(depth))}[a-z]", stem, re.IGNORECASE)
        for branch in branches
        for stem in (names.stem_of(item.name) for item in branch.images)
    )
    if is_piece or is_initial or any(name.lower() in ("images", "imgs", "jpegimages") for name in here):
        return (
            f"The folders {shown} may only group files. If they are the classes, pass {flag(depth)}; if not, {flag()}."
        )
    return ""


def _look_like_classes(pairs: set[tuple[str, str]]) -> bool:
    """Whether the inner folders do: they have words for names, or each outer folder has the same few."""
    counts = Counter(inner for _, inner in pairs if not _is_just_images(inner))
    if len(counts) < 2 or len(pairs) == len(dict(pairs)):
        return False
    are_words = not any(re.search(r"\d", name) for name in counts)
    return are_words or (min(counts.values()) > 1 and not any(re.search(r"\D\d|\d{4}", name) for name in counts))


def _empty_classes(listing: Listing, parents: set[Folder]) -> set[str]:
    """Empty folders beside the classes keep their numbers, as in ImageFolder. One with other files is no class."""
    beside = [folder for name in listing.folders if (folder := tuple(name.split("/")))[:-1] in parents]
    depths = {len(folder) for folder in beside}
    occupied = {tuple(item.name.split("/")[:depth]) for item in listing.others for depth in depths}
    return {class_name(f[-1]) for f in beside if f not in occupied and f[-1].lower() not in _NEVER_CLASSES}


def _meanings(split_levels: dict[Folder, int | None], class_levels: Mapping[Folder, Sequence[int]]) -> list[str]:
    found = defaultdict[tuple[int, str], set[str]](set)
    for folder, split_level in split_levels.items():
        for level, name in enumerate(folder):
            role = "split" if level == split_level else "class" if level in class_levels[folder] else "any"
            found[level, role].add(name)
    return [
        f"Folders at level {level + 1} ({examples(sorted(members))}): {_MEANINGS[role]}."
        for (level, role), members in sorted(found.items())
    ]
