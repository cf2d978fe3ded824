"""`--group`: which images must stay in one split, by a column of a table or a pattern in their paths."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fastload.converters.labels.annotations import Annotation
from fastload.converters.labels.label_sets import GAPS, as_label
from fastload.converters.labels.names import whole_number
from fastload.converters.source import Item
from fastload.errors import FastloadError, UsageError
from fastload.terminal import warn
from fastload.wording import counted, examples, option

_WILDCARDS = {"{group}": "([^/]+?)", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_PATTERN_EXAMPLE = "{group}_*.png"


def group_named(cell: str) -> str | None:
    """A spreadsheet may save patient 007 as 7 or 7.0, or 1001 as 1,001. Appended images must still find the group."""
    if cell.lower() in GAPS:
        return None
    is_in_thousands = re.fullmatch(r"\d{1,3}([.,'\s]\d{3})+", cell)
    number = whole_number(re.sub(r"\D", "", cell) if is_in_thousands else cell)
    return as_label(cell) if number is None else str(number)


def with_groups(
    items: Sequence[Item], wanted: str, tables: Sequence[Annotation] = (), has_column: bool = False
) -> tuple[list[Item], str]:
    """Gives the items with their groups, and a line for the plan. With `has_column`, the source has set them."""
    if any(table.group_column is not None for table in tables):
        groups = _from_tables(items, tables)
    elif has_column:
        groups = [item.group and group_named(item.group) for item in items]
    else:
        pattern = _as_pattern(wanted, tables)
        groups = [_matched(pattern, item.name) for item in items]
    flag, lacking = option("group", wanted), [item.name for item, own in zip(items, groups, strict=True) if not own]
    if len(lacking) == len(items):
        raise UsageError(
            f"{flag} gives no image a group. Their paths are such as {examples(lacking)}, and a pattern such as "
            f"{_PATTERN_EXAMPLE} must fit their ends."
        )
    if lacking:
        warn(
            f"{flag} gives no group to {counted(len(lacking), 'image')}, which may then lie in any split: "
            f"{examples(lacking)}."
        )
    grouped = [item._replace(group=own) for item, own in zip(items, groups, strict=True)]
    first = next(item for item in grouped if item.group)
    return grouped, (
        f"{flag}: {counted(len(set(groups) - {None}), 'group')}, which are never parted. {first.name} is in "
        f"{first.group!r}."
    )


def groups_in_paths(wanted: str, paths: Iterable[str]) -> list[str | None]:
    """Gives each path the group that a pattern finds in it, where there are no columns to name."""
    if not _is_pattern(wanted):
        raise UsageError(
            f"{option('group', wanted)} is no pattern for the paths, such as {_PATTERN_EXAMPLE}. To group by a column "
            "of a table, pass it to convert, and use the converted data."
        )
    pattern = _as_pattern(wanted, ())
    return [_matched(pattern, path) for path in paths]


def check_groups(splits: Mapping[str, Sequence[Item]], wanted: str | None) -> None:
    """The source's own splits are never changed, since results on them may have to be comparable with others'."""
    members = defaultdict[str, dict[str, str]](dict)
    for split, items in splits.items():
        for item in items:
            if item.group:
                members[item.group].setdefault(split, item.name)
    if not (divided := {group: own for group, own in members.items() if len(own) > 1}):
        return
    where = " and ".join(f"{name} in {split}" for split, name in next(iter(divided.values())).items())
    problem = (
        f"own splits divide {counted(len(divided), 'group')}: {examples(map(repr, divided))}. The first has {where}."
    )
    if wanted:
        raise FastloadError(
            f"The source's {problem} Move each group into one split, or leave out {option('group')} to keep the splits "
            "as they are."
        )
    warn(f"the source's {problem} Scores on them will be too high.")


def _from_tables(items: Sequence[Item], tables: Sequence[Annotation]) -> list[str | None]:
    groups: list[str | None] = [None] * len(items)
    for table in tables:
        if table.group_column is None:
            continue
        for row, place in zip(table.matched.sheet.rows, table.matched.places, strict=True):
            group = group_named(row.cell(table.group_column)) or groups[place]
            if groups[place] not in (None, group):
                raise FastloadError(
                    f"Line {row.line} of {table.table} puts {items[place].name} into the group {group!r}, and it is "
                    f"already in {groups[place]!r}. Give each image one group."
                )
            groups[place] = group
    return groups


def _is_pattern(wanted: str) -> bool:
    return "{group}" in wanted or bool(re.search(r"[(\[\\]", wanted))


def _as_pattern(wanted: str, tables: Sequence[Annotation]) -> re.Pattern[str]:
    if "{group}" in wanted:
        pieces = re.split(r"(\{group\}|\*\*|[*?])", wanted.lstrip("/"))
        start = "^" if wanted.startswith("/") else "(?:^|/)"
        return re.compile(start + "".join(_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces) + "$")
    if not _is_pattern(wanted):
        titles = (repr(title) for table in tables for title in table.matched.sheet.heading if title)
        found = f" Its tables have {shown}." if (shown := examples(dict.fromkeys(titles), 12)) else ""
        raise UsageError(
            f"{option('group', wanted)} is no column of the source.{found} Name one, or give a pattern for the paths, "
            f"as in {option('group', _PATTERN_EXAMPLE)}."
        )
    try:
        return re.compile(wanted)
    except re.error as error:
        raise UsageError(
            f"{option('group', wanted)} is no column, nor a regular expression: {error}. Give a pattern such as "
            f"{_PATTERN_EXAMPLE}."
        ) from None


def _matched(pattern: re.Pattern[str], name: str) -> str | None:
    found = pattern.search(name)
    return found and group_named(" ".join(filter(None, found.groups())) if pattern.groups else found[0])
