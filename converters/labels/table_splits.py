"""Moving images to the splits that columns and lists give them."""

import re
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from fastload.converters.labels.annotations import Annotation
from fastload.converters.labels.matching import Matcher
from fastload.converters.labels.names import UnclearLayoutError, ignoring
from fastload.wording import counted, examples


class Splitting(NamedTuple):
    split_of: list[str]  # There is one for each image.
    used: Sequence[Annotation]
    notes: list[str]


def settle_splits(images: Matcher, tables: Sequence[Annotation]) -> Splitting:
    """An image that anything holds out stays out of train."""
    tables = [table for table in tables if any(table.splits)]
    for_training, held_out = dict[int, Annotation](), dict[int, tuple[str, Annotation]]()
    for table in tables:
        for place, split in zip(table.matched.places, table.splits, strict=True):
            if split == "train":
                for_training[place] = table
            elif split and held_out.setdefault(place, (split, table))[0] != split:
                _refuse_conflict(images.items[place].name, held_out[place], (split, table), tables)
    in_both = sorted(for_training.keys() & held_out.keys())
    if in_both and 2 * len(in_both) >= len(for_training):  # These are rather the folds of a cross-validation.
        place = in_both[0]
        _refuse_conflict(images.items[place].name, ("train", for_training[place]), held_out[place], tables)
    split_of = [held_out[place][0] if place in held_out else own for place, own in enumerate(images.split_of)]
    if len(set(split_of)) == 1 and all(table.split_column is None for table in tables):
        return Splitting(images.split_of, [], [])  # A name such as val.csv divides nothing if it lists every image.

    notes = []
    if disputed := [images.items[place].name for place in for_training if split_of[place] != "train"]:
        notes.append(
            f"{counted(len(disputed), 'image stays', 'images stay')} held out, though also listed for training: "
            f"{examples(disputed)}."
        )
    if for_training and split_of != images.split_of:
        unlisted = [
            item.name for n, item in enumerate(images.items) if split_of[n] == "train" and n not in for_training
        ]
        if unlisted:
            notes.append(
                "Warning: no table gives a split to "
                f"{counted(len(unlisted), 'image, which goes', 'images, which go')} to train: {examples(unlisted)}."
            )
    return Splitting(split_of, tables, notes)


def _refuse_conflict(
    image: str, first: tuple[str, Annotation], second: tuple[str, Annotation], tables: Sequence[Annotation]
) -> NoReturn:
    numbers = {table.table.name: list(map(int, re.findall(r"\d+", table.table.name))) for table in tables}
    later_folds = [name for name, own in numbers.items() if own != min(numbers.values())]
    dispensable = later_folds or ([second[1].table.name] if first[1] != second[1] else [])
    raise UnclearLayoutError(
        f"{image} is in {first[0]} according to {first[1].table}, and in {second[0]} according to {second[1].table}. "
        f"Give each image one split{f', or pass {ignoring(*dispensable)}' if dispensable else ''}."
    )
