"""The options by which a user says what a source's folders, columns and lists mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fastload.converters.source import SPLITS
from fastload.errors import UsageError
from fastload.wording import option

FOLDER_ROLES = ("split", "class", "any")
COLUMN_OPTIONS = ("label_columns", "split_column", "group")
CELL_OPTIONS = ("multi_label", "label_separator", "minus_one_means", "blank_means")


@dataclass(frozen=True)
class LayoutOptions:
    labels: Path | bool = True  # It is either a table's path, or says whether to take the source's own labels.
    labels_encoding: str | None = None
    label_columns: tuple[str, ...] = ()
    # This is a column's name, with the splits that 0, 1 and 2 stand for if it has numbers, or else "none".
    split_column: str | None = None
    folders: tuple[str, ...] = ()  # Each level of folders has one of FOLDER_ROLES, from the top.
    ignore: tuple[str, ...] = ()
    zip_encoding: str | None = None
    masks_are_samples: bool = False
    multi_label: bool = False  # If false, the labels show whether an image may have several.
    label_separator: str | None = None  # This may also be "space", "comma" or "none".
    minus_one_means: str | None = None
    blank_means: str | None = None
    group: str | None = None  # This is a column's name or a pattern.
    has_volumes: bool = False  # If true, NIfTI files are samples, and a table's row may name a folder of files.
    ignores_tables: bool = False
    known_classes: Sequence[str] = ()  # These are the classes of the data set that the images are appended to.
    joins_multi_label: bool = False  # If true, an image of that data set may have several labels.

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        labels, folders, masks, ignore = (keywords[name] for name in ("labels", "folders", "masks", "ignore"))
        label_columns, split_column = keywords["label_columns"], keywords["split_column"]
        table = labels is None if labels is None or str(labels).lower() == "none" else Path(labels)
        columns = label_columns.split(",") if isinstance(label_columns, str) else label_columns or ()
        if table is False and (given := [name for name in ("label_columns", *CELL_OPTIONS) if keywords[name]]):
            raise UsageError(
                f"{option(given[0])} is about labels, and {option('labels', 'none')} keeps none. Leave one out."
            )
        roles = () if folders is None else tuple(folders.strip("/").lower().split("/"))
        if not set(roles) <= set(FOLDER_ROLES) or roles.count("split") > 1:
            raise UsageError(
                f"{option('folders')} says of each level of folders whether it is the split, a class or any other, as "
                f"in split/class or any/class, not {folders!r}."
            )
        _, colon, order = (split_column or "").partition(":")
        if colon and not set(order.split(",")) <= set(SPLITS):
            raise UsageError(
                f"After the colon, {option('split_column')} lists the splits that 0, 1 and 2 stand for, as in "
                f"partition:train,val,test, not {split_column!r}."
            )
        return cls(
            table,
            _text_encoding(keywords["labels_encoding"]),
            tuple(str(column).strip() for column in columns),
            split_column,
            roles,
            (ignore,) if isinstance(ignore, str) else tuple(map(str, ignore or ())),
            _text_encoding(keywords["zip_encoding"]),
            masks_are_samples=isinstance(masks, str) and masks.lower() == "none",
            multi_label=bool(keywords["multi_label"]),
            label_separator="space" if keywords["label_separator"] == " " else keywords["label_separator"] or None,
            minus_one_means=keywords["minus_one_means"],
            blank_means=keywords["blank_means"],
            group=keywords["group"] or None,
            has_volumes=keywords["slices"] is not None,
        )


# These read every image of a source, and nothing beside them.
ONLY_IMAGES = LayoutOptions(labels=False, folders=("any",), masks_are_samples=True, ignores_tables=True)


def _text_encoding(name: str | None) -> str | None:
    try:
        b"a".decode(name or "utf-8", "ignore")
    except LookupError:
        raise UsageError(f"There is no text encoding {name!r}. Name one such as cp1251, gbk or utf-16.") from None
    return name
