"""Reading splits and classes from relative paths, whether they lie in a folder or in an archive."""

import re
import sys
from collections import defaultdict
from collections.abc import Collection

from fastload.converters.source import SPLITS, Item, examples, split_named
from fastload.errors import FastloadError

# A folder with one of these names is a class only if it holds images.
NEVER_CLASSES = ("annotations", "labels", "metadata")
_SPLIT_WITH_AFFIXES = re.compile(r"(.*[-_ ]|)(train|val|valid|validation|test)(?:ing)?([-_ ].*|)", re.IGNORECASE)


class UnclearLabelsError(FastloadError):
    """The images can be read, but the folders do not clearly give their classes."""


def arrange(
    files: list[Item], folders: Collection[str], notes: list[str], *, unwrap: bool = False, labelled: bool = True
) -> tuple[dict[str, list[Item]], list[str]]:
    """Splits of items labelled by their top folder, and the classes as ImageFolder numbers them.

    `folders` includes empty ones, since those count in ImageFolder too. With `unwrap`, a single folder around
    everything is never taken for a class. Unless `labelled`, only splits are read from the folders.
    """
    prefix = ""
    groups = _by_top_folder(files, prefix)
    wrapper, inner = prefix, groups
    while len(inner) == 1 and "" not in inner and not _split_folders(inner, wrapper):
        wrapper += f"{next(iter(inner))}/"
        inner = _by_top_folder(files, wrapper)
    if unwrap or _split_folders(inner, wrapper):
        prefix, groups = wrapper, inner

    split_folders = _split_folders(groups, prefix)
    if labelled and not split_folders:
        _refuse_splits_as_classes(groups, prefix)
    if left_out := [
        item.name for name, items in groups.items() if split_folders and name not in split_folders for item in items
    ]:
        notes.append(f"Left out, as they are in no split's folder: {examples(left_out)}.")
    roots = {split: f"{prefix}{name}/" for name, split in split_folders.items()} or {"train": prefix}
    members = {split: groups[name] for name, split in split_folders.items()} or {"train": files}
    splits: dict[str, list[Item]] = {}
    classes: list[str] = []
    for split in sorted(roots, key=SPLITS.index):
        root = roots[split]
        if not labelled:
            splits[split] = members[split]
            continue
        by_class = _by_top_folder(members[split], root)
        while split_folders and len(by_class) == 1 and not by_class.keys() & {"", *classes}:
            inside = _by_top_folder(members[split], deeper := f"{root}{next(iter(by_class))}/")
            if "" in inside:
                break
            root, by_class = deeper, inside  # The lone folder only wraps the classes, as in train/train/cat/.
        loose = by_class.pop("", [])
        # A lone folder with an unknown name, such as val/images/, is not a class.
        if classes and len(by_class) == 1 and not by_class.keys() & set(classes):
            loose, by_class = members[split], {}
        if by_class:
            children = (name[len(root) :] for name in folders if name.startswith(root))
            empty = {name for name in children if "/" not in name and name.lower() not in NEVER_CLASSES}
            found = by_class.keys() | (set() if classes else empty)
            classes += _new_classes(split, found, classes, notes)
        splits[split] = loose + [item._replace(label=name) for name, items in by_class.items() for item in items]
    return splits, classes


def _new_classes(split: str, found: set[str], known: list[str], notes: list[str]) -> list[str]:
    new = sorted(found - set(known))
    if known and len(new) == len(found):
        raise UnclearLabelsError(
            f"The class folders of {split} ({examples(new)}) match none of the training classes ({examples(known)}). "
            "Rename them, give the labels with --labels FILE, or convert without labels: --labels none."
        )
    if known and new:
        notes.append(f"Classes of {split} that train lacks, numbered after all of train's: {examples(new)}.")
    return new


def _refuse_splits_as_classes(groups: dict[str, list[Item]], prefix: str) -> None:
    """train/ and eval/ that hold the same folders are splits under a name that we do not know, not two classes."""
    if 2 <= len(groups) <= 3 and any(re.search("train|test|val", name, re.IGNORECASE) for name in groups):
        inside = [_by_top_folder(items, f"{prefix}{name}/").keys() - {""} for name, items in groups.items() if name]
        if len(inside) > 1 and set.intersection(*inside):
            raise UnclearLabelsError(
                f"The folders {examples(sorted(groups))} look like splits. Name them train, val and test; or, if they "
                "are classes, say so with --labels FILE."
            )


def _by_top_folder(files: list[Item], prefix: str) -> dict[str, list[Item]]:
    """Files directly under `prefix` come under ""."""
    groups = defaultdict(list)
    for item in files:
        end = item.name.find("/", len(prefix))
        groups[sys.intern(item.name[len(prefix) : end]) if end >= 0 else ""].append(item)
    return dict(groups)


def _named_alike(folders: Collection[str]) -> dict[str, str]:
    """Folder → split, for names that differ only in the split's word, such as seg_train and seg_test."""
    families: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for parts in filter(None, map(_SPLIT_WITH_AFFIXES.fullmatch, folders)):
        families[parts[1].lower(), parts[3].lower()][parts[0]] = split_named(parts[2]) or ""
    found = {affixes: family for affixes, family in families.items() if len(set(family.values())) > 1}
    if len(found) > 1:  # Where train_images lies beside train_masks, for example, the images are meant.
        found = {affixes: family for affixes, family in found.items() if re.search("image|img", "".join(affixes))}
    return next(iter(found.values())) if len(found) == 1 else {}


def _split_folders(groups: dict[str, list[Item]], prefix: str) -> dict[str, str]:
    """Folder → split. A lone "train" among other folders is a class, as in vehicles, unless only it has classes."""
    named = {name: split for name in groups if (split := split_named(name))}
    if len(named) < 2:
        named = _named_alike(groups) or named
    others = groups.keys() - named.keys() - {""}
    if len(named) == 1 and (others or "" in groups):
        nested = {name for name, items in groups.items() if any("/" in i.name[len(prefix + name) + 1 :] for i in items)}
        if (others and nested != named.keys()) or (not others and "train" not in named.values()):
            return {}
    if len(set(named.values())) < len(named):
        raise FastloadError(f"The folders {examples(sorted(named), 5)} name one split twice. Merge or rename them.")
    return named
