"""What each column of a table means: the split, the label, a row number, or something that is not stored.

Errors are ValueErrors, whose messages follow the table's name.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fastload.converters.labels import cell_lists, class_columns
from fastload.converters.labels.class_columns import mark_in
from fastload.converters.labels.label_sets import GAPS, ReadLabels, Written, as_label
from fastload.converters.labels.names import declared_split, split_named, whole_number
from fastload.converters.labels.options import LayoutOptions
from fastload.converters.labels.tables import Row, Sheet
from fastload.data.classes import LabelSet
from fastload.errors import FastloadError
from fastload.wording import examples, option

_KAGGLE_HEADING = "predictionstring"  # This column holds a class and then boxes, as in "n01440764 5 8 120 90 ...".
LABEL_HEADINGS = frozenset(
    {"label", "labels", "class", "classname", "classid", "category", "target", "synset", "wnid", _KAGGLE_HEADING}
)
_SPLIT_HEADING = re.compile(r"(data|dataset|traintest|trainval|trainvaltest)?(split|partition)\d*")
_IS_IN_SPLIT = re.compile(r"(?:is)?(train|val|valid|validation|test)(ing)?(image|set)?")


class SplitColumn(NamedTuple):
    column: int
    splits: list[str | None]  # There is one for each row.


class LabelColumns(NamedTuple):
    columns: list[int]  # There are several if each class has its own.
    labels: list[Written]  # There is one for each row, which is "" if the row has none.
    classes: Sequence[str]  # They are empty unless the table lists its classes.
    is_declared: bool  # If false, this is merely the only column that could hold the labels.
    is_chosen: bool = False  # If true, --label-columns named it.
    remarks: Sequence[str] = ()
    are_names_whole: bool = True

    @property
    def has_sets(self) -> bool:
        return any(isinstance(label, LabelSet) for label in self.labels)


class WhichColumnError(ValueError):
    """No column is declared to hold the labels, and not exactly one could."""

    def __init__(self, message: str, has_categories: bool) -> None:
        super().__init__(message)
        self.has_categories = has_categories


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def is_index_heading(cell: str) -> bool:
    """pandas and R save their row numbers under these headings."""
    return bool(re.fullmatch(r"|unnamed\d+|index|indexlevel\d|level\d", plain_heading(cell)))


def is_split_heading(cell: str) -> bool:
    heading = plain_heading(cell)
    return bool(_SPLIT_HEADING.fullmatch(heading) or (heading.startswith("is") and _IS_IN_SPLIT.fullmatch(heading)))


def column_called(sheet: Sheet, title: str) -> int | None:
    titles = [sheet.title(column) for column in range(max(len(row.cells) for row in sheet.rows))]
    if title in titles:
        return titles.index(title)
    return next((n for n, own in enumerate(titles) if plain_heading(own) == plain_heading(title) != ""), None)


def columns_called(titles: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Finds the columns of --label-columns, where FIRST..LAST is a run of them. Raises WhichColumnError."""
    sheet, chosen = Sheet(list(titles), [Row(0, list(titles))], 0), list[int]()
    for title in wanted:
        names = [title] if title in titles else title.split("..", 1)
        ends = [column for name in names if (column := column_called(sheet, name.strip())) is not None]
        if len(ends) < len(names):
            raise WhichColumnError(f"it has no column {title!r}, only {examples(map(repr, titles), 12)}.", False)
        chosen += range(min(ends), max(ends) + 1)
    return list(dict.fromkeys(chosen))


def are_categories(cells: Collection[Written]) -> bool:
    """Labels recur, unlike captions, addresses and ids."""
    filled = list(filter(None, cells))
    return 2 <= len(set(filled)) <= len(filled) / 2


def find_split_column(sheet: Sheet, wanted: str | None) -> SplitColumn | None:
    """`wanted` is the value of --split-column."""
    if wanted is not None:
        title, _, order = wanted.partition(":")
        column = None if title.lower() == "none" else column_called(sheet, title)
        return None if column is None else _splits_in(sheet, column, order.split(",") if order else ())
    found = [_splits_in(sheet, column) for column in _filled(sheet, ()) if _looks_like_split(sheet, column)]
    if any(other.splits != found[0].splits for other in found):
        shown = examples(repr(sheet.title(each.column)) for each in found)
        raise ValueError(f"the columns {shown} give different splits. Choose one with {option('split_column')}.")
    if not found:
        return None
    # For fastai, is_valid marks the validation images. Elsewhere it may mark the usable ones.
    is_valid = plain_heading(sheet.title(found[0].column)) in ("isvalid", "valid")
    if is_valid and 2 * found[0].splits.count("val") > len(sheet.rows):
        raise ValueError(
            f"its column {sheet.title(found[0].column)!r} would hold out most images. If it should, name it with "
            f"{option('split_column')}. If it is no split, pass {option('split_column', 'none')}."
        )
    return found[0]


def declared_splits(title: str, cells: Sequence[str], wanted: str | None, file: str) -> list[str | None] | None:
    """Reads a lone column of a format that is no table, as a table's would be read. None if it has no splits."""
    rows = [Row(number, ["", cell]) for number, cell in enumerate(cells, 1)]
    try:
        found = find_split_column(Sheet(["image", title], rows, 0), wanted) if rows else None
    except ValueError as error:
        raise FastloadError(f"Cannot use {file}: {error}") from None
    return found.splits if found else None


def _looks_like_split(sheet: Sheet, column: int) -> bool:
    heading = plain_heading(sheet.title(column))
    if is_split_heading(heading) or heading in LABEL_HEADINGS:
        return heading not in LABEL_HEADINGS
    if _IS_IN_SPLIT.fullmatch(heading) and _is_flag(sheet, column):  # In a one-hot table, a train is a vehicle.
        others = [other for other in _filled(sheet, [column]) if _is_flag(sheet, other)]
        headings = [plain_heading(sheet.title(other)) for other in others]
        return all(other in LABEL_HEADINGS or _IS_IN_SPLIT.fullmatch(other) for other in headings)
    named = {split_named(cell) or cell for cell in set(_cells(sheet, column))} - {""}
    has_splits = "train" in named and len(named) <= 4 and len(set(map(declared_split, named)) - {None}) > 1
    return has_splits or named <= {"train", "test"}


def _splits_in(sheet: Sheet, column: int, order: Sequence[str] = ()) -> SplitColumn:
    """`order` has the splits that 0, 1 and 2 stand for."""
    cells, flag = _cells(sheet, column), _IS_IN_SPLIT.fullmatch(plain_heading(sheet.title(column)))
    meanings = {cell: declared_split(cell) for cell in set(cells) - {""}}
    if order:
        numbered: dict[int | None, str] = dict(enumerate(order))
        meanings = {cell: numbered.get(whole_number(cell)) for cell in meanings}
    elif flag:
        if_true = split_named(flag[1])
        sides = {True: if_true, False: "test" if if_true == "train" else "train", None: None}
        meanings = {cell: sides[_truth(cell)] for cell in meanings}
    if unknown := next((row for row, cell in zip(sheet.rows, cells, strict=True) if cell and not meanings[cell]), None):
        numbers = shlex.quote(f"{sheet.title(column)}:train,val,test")
        raise ValueError(
            f"its column {sheet.title(column)!r} looks like the split, but line {unknown.line} has "
            f"{unknown.cell(column)[:40]!r}. Write {'1 or 0' if flag else 'train, val or test'} there. Or say what 0, "
            f"1 and 2 stand for, as with {option('split_column', numbers)}, or pass {option('split_column', 'none')} "
            "to do without the column."
        )
    return SplitColumn(column, [meanings.get(cell) for cell in cells])


def find_label_columns(sheet: Sheet, options: LayoutOptions, taken: Collection[int | None]) -> LabelColumns:
    """`taken` are the columns of the split and the group."""
    titles = [sheet.title(column) for column in range(max(len(sheet.heading), *(len(row.cells) for row in sheet.rows)))]
    chosen = columns_called(titles, options.label_columns)
    if sheet.heading and (spilled := next((row for row in sheet.rows if any(row.cells[len(sheet.heading) :])), None)):
        raise ValueError(
            f"line {spilled.line} has more cells than the heading. Put quotes around a label that holds the separator."
        )
    if chosen:
        found = (
            _class_columns(sheet, chosen, options)
            if chosen[1:]
            else _labels_in(sheet, chosen[0], options, is_declared=True)
        )
        return found._replace(is_chosen=True)
    candidates = [column for column in _filled(sheet, taken) if not is_split_heading(sheet.title(column))]
    candidates = [column for column in candidates if not _is_row_number(sheet, column, len(candidates))]
    flags = [column for column in candidates if _is_flag(sheet, column)]
    headings = {column: plain_heading(sheet.title(column)) for column in candidates}
    declared = [column for column in candidates if headings[column] == "label"]
    declared = declared or [column for column in candidates if headings[column] in LABEL_HEADINGS]
    # A one-hot table may have a class that is called "label" or "target". Then every row must show that it is one.
    is_one_hot = _are_one_hot(sheet, flags, least_share=1 if declared else 0.75)
    if sheet.heading and len(flags) > 1 and flags == candidates and (is_one_hot or not declared):
        try:
            found = _class_columns(sheet, flags, options)
        except ValueError as error:
            alone = option("label_columns", sheet.title(flags[0]))
            raise ValueError(f"{error} To classify by one column alone, name it as with {alone}.") from None
        return found._replace(remarks=[*found.remarks, *_on_empty_columns(sheet)])
    if len(declared) == 1:
        return _labels_in(sheet, declared[0], options, is_declared=True)
    if len(candidates) == 1 or _is_class_and_box(sheet, candidates):
        return _labels_in(sheet, candidates[0], options, is_declared=bool(options.label_separator))
    if not candidates:
        raise WhichColumnError("it has no labels.", False)
    categories = [column for column in declared or candidates if are_categories(_cells(sheet, column))]
    likely = sheet.title((categories or declared or candidates)[0])
    advice = f"Name the right one, as in {option('label_columns', likely)}"
    if len(flags) > 1 and not declared:
        advice += f", or a column for each class, as in {option('label_columns', naming(sheet, flags))}"
    raise WhichColumnError(
        f"any of the columns {examples((repr(sheet.title(c)) for c in declared or candidates), 8)} could hold the "
        f"labels. {advice}.",
        bool(categories or declared),
    )


def naming(sheet: Sheet, columns: Sequence[int]) -> str:
    """The value of --label-columns that chooses these."""
    is_run = len(columns) > 3 and not set(_filled(sheet, columns)) & set(range(columns[0], columns[-1]))
    return f"{sheet.title(columns[0])}..{sheet.title(columns[-1])}" if is_run else ",".join(map(sheet.title, columns))


def unused_columns(sheet: Sheet, used: Collection[int | None]) -> list[str]:
    return [sheet.title(column) for column in _filled(sheet, used) if not _is_row_number(sheet, column, 1)]


def _cells(sheet: Sheet, column: int) -> list[str]:
    return [row.cell(column) for row in sheet.rows]


def _filled(sheet: Sheet, taken: Collection[int | None]) -> list[int]:
    columns = range(max(len(row.cells) for row in sheet.rows))
    free = (column for column in columns if column != sheet.path_column and column not in taken)
    return [column for column in free if any(row.cell(column) for row in sheet.rows)]


def _on_empty_columns(sheet: Sheet) -> list[str]:
    """Beside columns of classes, an empty one may be a class that no image has, or room for notes."""
    titles = (sheet.title(column) for column in range(len(sheet.heading or ())) if not any(_cells(sheet, column)))
    if empty := [repr(title) for title in titles if title]:
        return [f"an empty column is no class unless {option('label_columns')} names it: {examples(empty)}"]
    return []


def _is_row_number(sheet: Sheet, column: int, candidates: int) -> bool:
    """pandas keeps its row numbers when rows are dropped, shuffled or joined, so under a heading any numbers count."""
    if sheet.heading:
        is_leading = column <= max(sheet.path_column, 1) and column < len(sheet.heading)
        return is_leading and is_index_heading(sheet.heading[column]) and all(map(str.isdecimal, _cells(sheet, column)))
    offsets = {int(cell) - row.line if (cell := row.cell(0)).isdecimal() else None for row in sheet.rows}
    return column == 0 and candidates > 1 and offsets in ({-1}, {0})


def _truth(cell: str) -> bool | None:
    return None if mark_in(cell) in (None, -1) else bool(mark_in(cell))


def _is_flag(sheet: Sheet, column: int) -> bool:
    """A few other values are faults, which are named once the column is read."""
    counts = Counter(cell for cell in _cells(sheet, column) if cell.lower() not in GAPS)
    return (
        bool(counts)
        and sum(count for cell, count in counts.items() if mark_in(cell) is not None) >= 0.75 * counts.total()
    )


def _are_one_hot(sheet: Sheet, columns: list[int], least_share: float) -> bool:
    """`least_share` of the rows must have a mark, and none may have two."""
    marks = [sum(bool(_truth(row.cell(column))) for column in columns) for row in sheet.rows]
    return len(columns) > 1 and max(marks) == 1 and sum(marks) >= least_share * len(marks)


def _is_class_and_box(sheet: Sheet, columns: list[int]) -> bool:
    """Tiny ImageNet's table has no heading, and four numbers after each class."""
    if sheet.heading or len(columns) != 5 or sheet.rows[0].cell(columns[0]).isdecimal():
        return False
    return all(row.cell(column).isdecimal() for row in sheet.rows for column in columns[1:])


def _labels_in(sheet: Sheet, column: int, options: LayoutOptions, is_declared: bool) -> LabelColumns:
    cells = _cells(sheet, column)
    if sheet.lists and options.multi_label:
        return LabelColumns([column], [LabelSet.of(sheet.lists[row.line]) for row in sheet.rows], sheet.classes, True)
    if sheet.classes:
        return LabelColumns([column], list(map(as_label, cells)), sheet.classes, is_declared)
    if plain_heading(sheet.title(column)) == _KAGGLE_HEADING:
        cells = [cell.partition(" ")[0] for cell in cells]
    try:
        labels, remarks, are_names_whole = cell_lists.from_cells(sheet.title(column), cells, _lines(sheet), options)
    except ValueError:
        if is_declared:
            raise
        # The column may hold captions or boxes, and go unused. If it is used, its lists are refused then.
        labels, remarks, are_names_whole = ReadLabels(list(map(as_label, cells)), are_names_whole=False)
    return LabelColumns([column], labels, (), is_declared, remarks=remarks, are_names_whole=are_names_whole)


def _class_columns(sheet: Sheet, columns: list[int], options: LayoutOptions) -> LabelColumns:
    titles = [as_label(sheet.title(column)) for column in columns]
    if repeated := [title for title, count in Counter(titles).items() if count > 1]:
        raise ValueError(f"several columns are headed {repeated[0]!r}. Give each class one column.")
    rows = [[row.cell(column) for column in columns] for row in sheet.rows]
    labels, remarks, _ = class_columns.from_columns(titles, rows, _lines(sheet), options)
    return LabelColumns(columns, labels, sorted(titles), is_declared=True, remarks=remarks)


def _lines(sheet: Sheet) -> list[str]:
    return [f"line {row.line}" for row in sheet.rows]
