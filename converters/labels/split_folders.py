"""Finding the folders that are splits, at any depth."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fastload.converters.labels import names
from fastload.converters.labels.names import UnclearLayoutError, ignoring, split_named
from fastload.converters.source import Item
from fastload.wording import counted, examples, option

Folder = tuple[str, ...]

_MOST_PREVIEWS = 10  # Up to this many images may lie loose beside the splits' folders, and are left out.


class Place(NamedTuple):
    split: str
    level: int | None  # This says which of a folder's names is the split's, if any is.


def find_split_folders(
    folders: Mapping[Folder, list[Item]], roles: Sequence[str]
) -> tuple[dict[Folder, Place], list[Item]]:
    """Gives the split of each folder that holds images, and the images that lie in none."""
    splits = _as_told(folders, roles) if roles else _by_their_names(folders)
    if not splits:
        return dict.fromkeys(folders, Place("train", None)), []
    places = {}
    for folder in folders:
        if levels := [end - 1 for end in range(1, len(folder) + 1) if folder[:end] in splits]:
            places[folder] = Place(splits[folder[: levels[0] + 1]], levels[0])
    outside = sorted(folders.keys() - places.keys())
    above = {folder[:end] for folder in splits for end in range(len(folder))}
    left_out = [item for folder in outside for item in folders[folder]]
    if strangers := [folder for folder in outside if folder not in above]:
        tops = dict.fromkeys(next(f[:n] for n in range(len(f) + 1) if f[:n] not in above) for f in strangers)
        raise UnclearLayoutError(
            f"{examples(map(_path, tops))} {'lies' if len(tops) == 1 else 'lie'} beside the splits' folders "
            f"{examples(map(_path, sorted(splits)))}. Move the images into a split, or pass "
            f"{_ignoring(*list(tops)[:20])} to leave them out. To put all images into train, pass "
            f"{option('folders', 'any')}."
        )
    if len(left_out) > _MOST_PREVIEWS:
        raise UnclearLayoutError(
            f"{counted(len(left_out), 'image')}, such as {left_out[0].name}, lie in no split's folder. Move them into "
            f"one. To put all images into train, pass {option('folders', 'any')}."
        )
    return places, left_out


def _as_told(folders: Collection[Folder], roles: Sequence[str]) -> dict[Folder, str]:
    if "split" not in roles:
        return {}
    end, splits = roles.index("split") + 1, {}
    for folder in sorted({folder[:end] for folder in folders if len(folder) >= end}):
        if (split := names.declared_split(folder[-1])) is None:
            raise UnclearLayoutError(
                f"{option('folders')} says that {_path(folder)} is a split, but its name has none of train, val and "
                f"test. Rename it, change {option('folders')}, or pass {_ignoring(folder)}."
            )
        splits[folder] = split
    return splits


def _by_their_names(folders: Collection[Folder]) -> dict[Folder, str]:
    children = defaultdict[Folder, set[str]](set)
    for folder in folders:
        for end, name in enumerate(folder):
            children[folder[:end]].add(name)
    splits: dict[Folder, str] = {}
    lone: dict[Folder, str] = {}
    for parent in sorted(children, key=len):
        if any(parent[:end] in splits for end in range(1, len(parent) + 1)):
            _refuse_splits_inside_splits(parent, children[parent], splits)
            continue
        named = _named_as_splits(parent, children[parent])
        is_only_branch = all(len(children[parent[:end]]) == 1 for end in range(len(parent)))
        if len(named) > 1 or (named and is_only_branch and _is_lone_split(parent, named, children, folders)):
            splits |= {(*parent, name): split for name, split in named.items()}
        else:
            lone |= {(*parent, name): split for name, split in named.items()}
            _refuse_splits_as_classes(parent, children)
    # Where most classes have train/ and test/, one may have only either.
    depths = {len(folder) for folder in splits}
    splits |= {folder: split for folder, split in lone.items() if len(folder) in depths}
    for folder, split in lone.items():
        # A train is also a vehicle, and what is not valid may be invalid.
        is_class = split == "train" or "invalid" in map(str.lower, children[folder[:-1]])
        if not (is_class or any(folder[:end] in splits for end in range(len(folder) + 1))):
            _ask_if_split(folder)
    _refuse_folds(splits)
    return splits


def _named_as_splits(parent: Folder, children: set[str]) -> dict[str, str]:
    named = {name: split for name in children if (split := split_named(name))}
    # Any other family of names is left beside these, which stops the conversion.
    alike = names.splits_of_alike_names(children)
    named = alike if len(named) < 2 and alike else named
    if len(set(named.values())) < len(named):
        raise UnclearLayoutError(
            f"The folders {examples(sorted(named), 5)} name one split twice. To join them, pass "
            f"{option('folders', 'any/' * len(parent) + 'split')}, with /class after it if they hold classes."
        )
    return named


def _is_lone_split(
    parent: Folder, named: dict[str, str], children: Mapping[Folder, set[str]], folders: Collection[Folder]
) -> bool:
    """One split's name among other folders is a split only if it alone has folders inside."""
    [(name, split)] = named.items()
    if children[parent] == {name}:
        return parent not in folders or split == "train"
    return {child for child in children[parent] if (*parent, child) in children} == {name}


def _refuse_splits_as_classes(parent: Folder, children: Mapping[Folder, set[str]]) -> None:
    """train_256/ and val_large/ are splits under names that are not certain, or two classes."""
    own = sorted(children[parent])
    if not 2 <= len(own) <= 4:
        return
    inside = [children.get((*parent, name), set()) for name in own]
    declared = set(map(names.declared_split, own))
    are_named_so = len(declared) > 1 and None not in declared
    hints_at_splits = any(re.search("train|test|(?<!in)val(?!id$)", name, re.IGNORECASE) for name in own)
    if are_named_so or (hints_at_splits and set.intersection(*inside)):
        above = "any/" * len(parent)
        raise UnclearLayoutError(
            f"The folders {examples(own, 4)} look like splits. If they are, pass "
            f"{option('folders', above + ('split/class' if any(inside) else 'split'))}. If they are classes, pass "
            f"{option('folders', above + 'class')}."
        )


def _refuse_splits_inside_splits(parent: Folder, children: set[str], splits: Mapping[Folder, str]) -> None:
    """In train/train/ and train/val/, the outer name is only that of the download."""
    named = {split_named(name) for name in children} - {None}
    if named - {"train"} and len(named) > 1:
        raise UnclearLayoutError(
            f"{_path(parent)} lies in a split, and holds folders that are named as splits again. Say which level "
            f"gives the splits, as with {option('folders', 'any/' * len(parent) + 'split/class')}."
        )


def _ask_if_split(folder: Folder) -> None:
    above = "any/" * (len(folder) - 1)
    raise UnclearLayoutError(
        f"{_path(folder)} is named as a split, but no train/ lies beside it. If it is held out, move the other images "
        f"into train/, or pass {_ignoring(folder)}. If it is not, say which level has the classes, as with "
        f"{option('folders', above + 'class')}, or pass {option('folders', 'any')}."
    )


def _refuse_folds(splits: Collection[Folder]) -> None:
    """The folds of a cross-validation hold the same images, so one's val/ is in another's train/."""
    parents = sorted({folder[:-1] for folder in splits})
    if len(parents) > 1 and all({"fold", "split", "cv"} & set(names.words("/".join(each))) for each in parents):
        raise UnclearLayoutError(
            f"{examples(map(_path, parents))} look like folds, which divide the same images in several ways. Name one "
            f"of them as the source. To join them, pass {option('folders', 'any/' * len(parents[0]) + 'split/class')}."
        )


def _ignoring(*folders: Folder) -> str:
    """The leading slash spares any class of the same name."""
    return ignoring(*("/" + "/".join(folder) for folder in folders))


def _path(folder: Folder) -> str:
    return "/".join(folder) + "/"
