"""Reading labels from a column for each class, which has 1, 0, -1 or nothing.

Errors are ValueErrors, whose messages follow the table's name.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

from fastload.beton.layout import ABSENT, PRESENT, UNKNOWN
from fastload.converters.labels.label_sets import GAPS, ReadLabels, Written
from fastload.converters.labels.names import whole_number
from fastload.converters.labels.options import LayoutOptions
from fastload.data.classes import LabelSet
from fastload.wording import option

_MEANINGS = {"present": PRESENT, "absent": ABSENT, "unknown": UNKNOWN}


@lru_cache(256)
def mark_in(cell: str) -> int | None:
    """Reads 1, 0 or -1, also as a word or as a spreadsheet writes it."""
    number = {"true": 1, "yes": 1, "false": 0, "no": 0}.get(cell.lower(), whole_number(cell.removesuffix(".")))
    return number if number in (1, 0, -1) else None


def from_columns(
    titles: Sequence[str], rows: Sequence[Sequence[str]], places: Sequence[str], options: LayoutOptions
) -> ReadLabels:
    """Each row has a cell for each title. If every row has exactly one 1, those are ordinary single classes."""
    marks, remarks = _marks(titles, rows, places, options)
    labels: dict[tuple[str, ...], Written] = {}
    is_one_hot, has_unknown_marks = True, options.minus_one_means == "unknown" or options.blank_means == "unknown"
    for row in set(map(tuple, rows)):
        present, absent = (
            [title for title, cell in zip(titles, row, strict=True) if marks[cell] == mark]
            for mark in (PRESENT, ABSENT)
        )
        is_empty = options.blank_means != "absent" and all(cell.lower() in GAPS for cell in row)
        labels[row] = "" if is_empty or not (present or absent) else LabelSet.of(present, absent)
        is_doubtful = has_unknown_marks and len(present) + len(absent) < len(titles)
        is_one_hot &= not labels[row] or (len(present) == 1 and not is_doubtful)
    if is_one_hot and not (options.multi_label or options.joins_multi_label):
        labels = {row: label.present[0] if isinstance(label, LabelSet) else "" for row, label in labels.items()}
        remarks = {name: remark for name, remark in remarks.items() if getattr(options, name)}
    return ReadLabels([labels[tuple(row)] for row in rows], list(remarks.values()))


def _marks(
    titles: Sequence[str], rows: Sequence[Sequence[str]], places: Sequence[str], options: LayoutOptions
) -> tuple[dict[str, int], dict[str, str]]:
    """Gives what each distinct cell says of its class, and by option, a remark on what that has decided."""
    written = {cell: mark_in(cell) for cell in {cell for row in rows for cell in row}}
    blanks = {cell for cell in written if cell.lower() in GAPS}

    def first_of(cells: Collection[str]) -> str:
        found = ((place, row) for place, row in zip(places, rows, strict=True) if any(cell in cells for cell in row))
        place, row = next(found)
        title, cell = next(pair for pair in zip(titles, row, strict=True) if pair[1] in cells)
        return f"{place} has {cell[:40]!r} in the column {title!r}"

    if odd := {cell for cell, mark in written.items() if mark is None} - blanks:
        raise ValueError(
            f"{first_of(odd)}. A class's column must hold only 1, 0 and -1. Give {option('label_columns')} one column "
            "of classes, or only such columns."
        )
    marks, remarks = {cell: mark for cell, mark in written.items() if mark is not None}, {}
    if minus_ones := {cell for cell, mark in marks.items() if mark == -1}:
        if options.minus_one_means is None:
            on_blanks = f" If an empty cell means absent, add {option('blank_means', 'absent')}." if blanks else ""
            raise ValueError(
                f"{first_of(minus_ones)}, which means absent in some data sets, such as CelebA, and uncertain in "
                f"others, such as CheXpert. Pass {option('minus_one_means', 'absent')}, unknown or present.{on_blanks}"
            )
        marks |= dict.fromkeys(minus_ones, _MEANINGS[options.minus_one_means])
        remarks["minus_one_means"] = f"-1 means {options.minus_one_means} ({option('minus_one_means')})"
    if blanks:
        # Where nothing else says that a class is absent, an empty cell does.
        meaning = options.blank_means or ("unknown" if ABSENT in marks.values() else "absent")
        marks |= dict.fromkeys(blanks, _MEANINGS[meaning])
        remarks["blank_means"] = f"an empty cell means {meaning} ({option('blank_means')})"
    return marks, remarks


def from_one_column(title: str, cells: Sequence[str], places: Sequence[str], options: LayoutOptions) -> ReadLabels:
    """A class's column on its own gives the two classes 0 and 1."""
    marks, remarks = _marks([title], [[cell] for cell in cells], places, options)
    return ReadLabels(["" if marks[cell] == UNKNOWN else str(marks[cell]) for cell in cells], list(remarks.values()))
