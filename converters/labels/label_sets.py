"""Reading several labels an image: from a column for each class, or from a list in one cell.

Errors are ValueErrors, whose messages follow the table's name.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from fastload.beton.layout import ABSENT, PRESENT, UNKNOWN, MultiLabel
from fastload.converters.labels.names import class_name, whole_number
from fastload.converters.labels.options import LayoutOptions
from fastload.data.classes import Label, LabelSet
from fastload.wording import option, options_in

Written = str | LabelSet  # This is an image's label as it was written. The text is one class, or empty for no label.
MEANINGS = {"present": PRESENT, "absent": ABSENT, "unknown": UNKNOWN}
GAPS = frozenset({"", "na", "n/a", "#n/a", "nan", "none", "null"})  # Programs write these for a missing value.

_SEPARATOR_WORDS = {"space": None, "comma": ","}  # These are arguments of `str.split`.
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ELEMENT = re.compile(rf"{_QUOTED}|-?\d+(?:\.\d*)?|True|False|true|false|None|null|nan")
# NumPy parts the elements with spaces alone, and pandas saves its arrays so.
_LITERAL_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_ELEMENT.pattern})(?:\s*,\s*|\s+|(?=[\])}}])))+[\])}}]|\[\s*\]")
_PIECE_OF_A_LIST = re.compile(r"""^\[|\[\s*['"]|['"]\s*\]""")


class ReadLabels(NamedTuple):
    labels: list[Written]
    remarks: Sequence[str] = ()  # These go into the plan. Each names the option that it is about.
    are_names_whole: bool = True  # If false, a name may yet be a list that nothing has parted.


def as_label(cell: str) -> str:
    return class_name(cell.replace("\xa0", " ").strip("\0 \u200b"))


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
        marks |= dict.fromkeys(minus_ones, MEANINGS[options.minus_one_means])
        remarks["minus_one_means"] = f"-1 means {options.minus_one_means} ({option('minus_one_means')})"
    if blanks:
        # Where nothing else says that a class is absent, an empty cell does.
        meaning = options.blank_means or ("unknown" if ABSENT in marks.values() else "absent")
        marks |= dict.fromkeys(blanks, MEANINGS[meaning])
        remarks["blank_means"] = f"an empty cell means {meaning} ({option('blank_means')})"
    return marks, remarks


def from_cells(title: str, cells: Sequence[str], places: Sequence[str], options: LayoutOptions) -> ReadLabels:
    """Reads one column. Without --label-separator, only brackets, | and ; make a list, since names have the others."""
    cleaned = {cell: as_label(cell) for cell in set(cells)}
    cells, distinct = [cleaned[cell] for cell in cells], set(cleaned.values())
    if all(mark_in(cell) is not None or not cell for cell in distinct) and (
        options.minus_one_means or options.blank_means
    ):
        marks, remarks = _marks([title], [[cell] for cell in cells], places, options)
        return ReadLabels(
            ["" if marks[cell] == UNKNOWN else str(marks[cell]) for cell in cells], list(remarks.values())
        )
    lists = {} if options.label_separator == "none" else _bracketed(distinct)
    if lists and (broken := set(filter(_PIECE_OF_A_LIST.search, distinct - lists.keys()))):
        raise ValueError(f"{_first_of(broken, cells, places)}, which is no whole list like the others. Mend that cell.")
    numbers = [elements for cell, elements in lists.items() if not re.search(r"""['"]""", cell)]
    are_all_numbers = len(numbers) == len(distinct - {""})
    if len(numbers) == len(lists) and _are_vectors(numbers, are_all_numbers):
        width = len(next(iter(lists.values())))
        rows = [lists.get(cell, [""] * width) for cell in cells]
        vectors = from_columns(list(map(str, range(width))), rows, places, options)
        labels = (label if cell in lists else cell for cell, label in zip(cells, vectors.labels, strict=True))
        return vectors._replace(labels=list(labels))

    if doubt := _doubt_about_numbers(
        numbers, are_all_numbers and not (options.multi_label or options.joins_multi_label)
    ):
        raise ValueError(f"{_first_of(lists, cells, places)}, and {doubt}, or pass {option('labels', 'none')}.")

    separator, said = options.label_separator or (None if lists else _plain_separator(distinct)), []
    if separator == "none":
        said.append(f"each cell is one name ({option('label_separator')})")
    elif separator:
        parted = {cell: cell.split(_SEPARATOR_WORDS.get(separator, separator)) for cell in distinct - {"", *lists}}
        if any(len(names) > 1 for names in parted.values()):
            said.append(f"the labels in a cell are parted by {separator!r} ({option('label_separator')})")
        lists |= parted
    if options.blank_means and "" in distinct:
        said.append(f"an empty cell means {options.blank_means} ({option('blank_means')})")
        lists |= {"": []} if options.blank_means == "absent" else {}
    label_of = {cell: _label_of(lists[cell]) if cell in lists else cell for cell in distinct}
    return ReadLabels([label_of[cell] for cell in cells], said, are_names_whole=bool(separator or lists.keys() - {""}))


def _first_of(wanted: Collection[str], cells: Sequence[str], places: Sequence[str]) -> str:
    return next(f"{place} has {cell[:80]!r}" for place, cell in zip(places, cells, strict=True) if cell in wanted)


def _label_of(names: Sequence[str]) -> Written:
    """A list of one is an ordinary label."""
    label = LabelSet.of(filter(None, (as_label(name.strip()) for name in names)))
    return label.present[0] if len(label.present) == 1 else label


def _bracketed(cells: Collection[str]) -> dict[str, list[str]]:
    """Gives the elements of those cells that are lists. Alone, a name such as [unknown] or (1) is none."""
    literal = {
        cell: list(map(_unquoted, _ELEMENT.findall(cell)))
        for cell in cells
        if _LITERAL_LIST.fullmatch(cell) and not re.fullmatch(r"\(\d+\)", cell)
    }
    bare = {
        cell: cell[1:-1].split(",")
        for cell in cells
        if cell not in literal and "..." not in cell and re.fullmatch(r"\[[^\[\]{}'\"]+\]|\{[^\[\]{}:'\"]+\}", cell)
    }
    return literal | bare if literal or any(len(names) > 1 for names in bare.values()) else {}


def _unquoted(element: str) -> str:
    if element[0] not in "'\"":
        return "" if element.lower() in GAPS else element.removesuffix(".")
    with suppress(ValueError):
        return str(json.loads(element))
    with suppress(ValueError, SyntaxError):
        return str(ast.literal_eval(element))
    return element[1:-1]


def _are_vectors(lists: Collection[list[str]], are_all_lists: bool) -> bool:
    """Tells [0, 1, 1], which has a value for each class, from [0, 1] as a list of two classes' numbers."""
    if len({len(each) for each in lists}) != 1 or any(
        cell and mark_in(cell) is None for each in lists for cell in each
    ):
        return False
    width, has_repeats = len(next(iter(lists))), any(len(set(each)) < len(each) for each in lists)
    return (has_repeats or (len(lists) > 1 and width > 1)) if are_all_lists else (has_repeats and width > 2)


def _doubt_about_numbers(lists: Collection[list[str]], needs_varying_lengths: bool) -> str | None:
    """Lists of numbers may also be probabilities, boxes or measurements."""
    elements = {element.strip() for each in lists for element in each}
    if any(re.fullmatch(r"-?\d*\.?\d+([eE][-+]?\d+)?", each) and whole_number(each) is None for each in elements):
        return f"such lists have fractions, which are no classes. Choose another column with {option('label_columns')}"
    lengths = set(map(len, lists))
    if needs_varying_lengths and len(lengths) == 1 and min(lengths) > 1 and None not in map(whole_number, elements):
        return (
            f"all lists are as long, as measurements would be. If they list classes, pass {option('multi_label', True)}"
        )
    return None


def _plain_separator(labels: Collection[str]) -> str | None:
    if any(re.search(r"\w\W*\|\W*\w", label) for label in labels if "|" in label):
        return "|"
    return ";" if _combination(labels, ";") else None


def ask_about_lists(places: Mapping[str, str], are_tags: bool = False) -> None:
    """Raises where the labels may be lists. `places` says where each label first stands."""
    for separator in ",+ ":
        tagged = (label for label in places if are_tags and separator in label and separator != "+")
        if label := _combination(places, separator) or next(tagged, None):
            flag = option("label_separator", {" ": "space", ",": "comma"}.get(separator, separator))
            raise ValueError(
                f"{places[label]} has several labels, or one name: {label[:80]!r}. For several, pass "
                f"{flag}. If each cell is one name, pass {option('label_separator', 'none')}."
            )
    if label := next((label for label in places if re.fullmatch(r"[\[({].*\w.*[,\s].*\w.*[\])}]", label)), None):
        raise ValueError(
            f"{places[label]} has {label[:80]!r}, which is no plain list of names or numbers. Write it as one. If each "
            f"cell is one name, pass {option('label_separator', 'none')}."
        )


def _combination(labels: Collection[str], separator: str) -> str | None:
    """Separators also occur in names, as in "sea lion", so most labels that have one must be made of other labels.

    A piece that never stands alone counts as a label if it recurs, unless all pieces keep their places, as the
    words of "red apple" and "green apple" do.
    """
    pieces = {label: [piece.strip() for piece in label.split(separator)] for label in labels if separator in label}
    pieces = {label: own for label, own in pieces.items() if whole_number(label) is None}
    counts = Counter(piece for own in pieces.values() for piece in set(own))
    do_move = not {own[0] for own in pieces.values()}.isdisjoint(own[-1] for own in pieces.values())
    may_be_numbers = separator != ","  # 0,5 is a half.

    def is_label(piece: str) -> bool:
        return (
            piece in labels
            or (piece.removeprefix("-").isdecimal() and may_be_numbers)
            or (do_move and counts[piece] > 1)
        )

    made = [label for label, own in pieces.items() if all(map(is_label, own))]
    return made[0] if 2 * len(made) > len(pieces) and (len(made) > 1 or separator in ";,") else None


def joined(first: Written, second: Written) -> Written:
    """An image with several rows has each class that any of them gives it."""
    if not (first and second):
        return first or second
    one, other = (label if isinstance(label, LabelSet) else LabelSet((label,)) for label in (first, second))
    present = {*one.present, *other.present}
    if one.absent is None or other.absent is None:
        return LabelSet.of(present)
    return LabelSet.of(present, {*one.absent, *other.absent} - present)


def renamed(label: Written, renaming: Mapping[str, str | None]) -> Written | None:
    if not isinstance(label, LabelSet):
        return renaming.get(label, label)
    if not renaming:
        return label
    present, absent = ([new for name in names or () if (new := renaming.get(name, name))] for names in label)
    # A list of only -1 says that the image has no label, and not that it has none of the classes.
    if label.absent is None:
        return LabelSet.of(present) if present or not label.present else None
    return LabelSet.of(present, absent)


def kind_of(labels: Iterable[Label], options: LayoutOptions) -> MultiLabel | None:
    """It is None if these are ordinary single classes."""
    have_columns = {label.absent is not None for label in labels if isinstance(label, LabelSet)}
    return "columns" if True in have_columns else "lists" if have_columns or options.multi_label else None


def on_unused_cell_options(options: LayoutOptions, plan: Iterable[str]) -> list[str]:
    """The plan names each of these options that has had an effect."""
    causes = {
        "label_separator": "no cell has it",
        "minus_one_means": "no class's column has -1",
        "blank_means": "no cell of labels is empty",
    }
    used = options_in(" ".join(plan))
    return [
        f"Warning: {option(name)} was not used, since {cause}."
        for name, cause in causes.items()
        if getattr(options, name) and name not in used
    ]
