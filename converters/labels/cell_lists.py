"""Reading one column of labels, whose cells may be lists.

Errors are ValueErrors, whose messages follow the table's name.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from fastload.converters.labels.class_columns import from_columns, from_one_column, mark_in
from fastload.converters.labels.label_sets import GAPS, ReadLabels, Written, as_label
from fastload.converters.labels.names import whole_number
from fastload.converters.labels.options import LayoutOptions
from fastload.data.classes import LabelSet
from fastload.wording import option

_SEPARATOR_WORDS = {"space": None, "comma": ","}  # These are arguments of `str.split`.
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ELEMENT = re.compile(rf"{_QUOTED}|-?\d+(?:\.\d*)?|True|False|true|false|None|null|nan")
# NumPy parts the elements with spaces alone, and pandas saves its arrays so.
_LITERAL_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_ELEMENT.pattern})(?:\s*,\s*|\s+|(?=[\])}}])))+[\])}}]|\[\s*\]")
_PIECE_OF_A_LIST = re.compile(r"""^\[|\[\s*['"]|['"]\s*\]""")


def from_cells(title: str, written: Sequence[str], places: Sequence[str], options: LayoutOptions) -> ReadLabels:
    """Without --label-separator, only brackets, | and ; make a list, since names have spaces and commas too."""
    cleaned = {cell: as_label(cell) for cell in set(written)}
    cells, filled = [cleaned[cell] for cell in written], set(cleaned.values()) - {""}
    if (options.minus_one_means or options.blank_means) and None not in map(mark_in, filled):
        return from_one_column(title, cells, places, options)
    lists = {} if options.label_separator == "none" else _bracketed(filled)
    if lists and (broken := set(filter(_PIECE_OF_A_LIST.search, filled - lists.keys()))):
        raise ValueError(f"{_first_of(broken, cells, places)}, which is no whole list like the others. Mend that cell.")
    numbers = [elements for cell, elements in lists.items() if not re.search(r"""['"]""", cell)]
    are_all_numbers = len(numbers) == len(filled)
    if len(numbers) == len(lists) and _are_vectors(numbers, are_all_numbers):
        return _from_vectors(lists, cells, places, options)
    if doubt := _doubt_about_numbers(numbers, are_all_numbers, options):
        raise ValueError(f"{_first_of(lists, cells, places)}, and {doubt}, or pass {option('labels', 'none')}.")
    return _from_names(lists, cells, options)


def _from_vectors(
    lists: Mapping[str, list[str]], cells: Sequence[str], places: Sequence[str], options: LayoutOptions
) -> ReadLabels:
    """Each list has a value for each class, and the classes go by their numbers."""
    width = len(next(iter(lists.values())))
    rows = [lists.get(cell, [""] * width) for cell in cells]
    read = from_columns(list(map(str, range(width))), rows, places, options)
    return read._replace(labels=[own if cell in lists else cell for cell, own in zip(cells, read.labels, strict=True)])


def _from_names(bracketed: Mapping[str, list[str]], cells: Sequence[str], options: LayoutOptions) -> ReadLabels:
    distinct, lists, remarks = set(cells), dict(bracketed), list[str]()
    separator = options.label_separator or (None if bracketed else _plain_separator(distinct))
    if separator == "none":
        remarks.append(f"each cell is one name ({option('label_separator')})")
    elif separator:
        parted = {cell: cell.split(_SEPARATOR_WORDS.get(separator, separator)) for cell in distinct - {"", *lists}}
        if any(len(names) > 1 for names in parted.values()):
            remarks.append(f"the labels in a cell are parted by {separator!r} ({option('label_separator')})")
        lists |= parted
    if options.blank_means and "" in distinct:
        remarks.append(f"an empty cell means {options.blank_means} ({option('blank_means')})")
        lists |= {"": []} if options.blank_means == "absent" else {}
    label_of = {cell: _label_of(lists[cell]) if cell in lists else cell for cell in distinct}
    return ReadLabels([label_of[cell] for cell in cells], remarks, are_names_whole=bool(separator or bracketed))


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
    elements, widths = {element for each in lists for element in each}, set(map(len, lists))
    if len(widths) != 1 or min(widths) < 2 or None in map(mark_in, elements - {""}):
        return False
    has_repeats = any(len(set(each)) < len(each) for each in lists)
    if not are_all_lists:
        return has_repeats and min(widths) > 2
    # If all are written as [0, 1], nothing shows which is meant.
    return any(each != ["0", "1"] for each in lists)


def _doubt_about_numbers(lists: Collection[list[str]], are_all_lists: bool, options: LayoutOptions) -> str | None:
    """Lists of numbers may also be probabilities, boxes or measurements."""
    elements, widths = {element.strip() for each in lists for element in each}, set(map(len, lists))
    if any(re.fullmatch(r"-?\d*\.?\d+([eE][-+]?\d+)?", each) and whole_number(each) is None for each in elements):
        return f"such lists have fractions, which are no classes. Choose another column with {option('label_columns')}"
    if not are_all_lists or len(widths) != 1 or min(widths) < 2 or None in map(whole_number, elements):
        return None
    if all(each == ["0", "1"] for each in lists):
        return "so do all others, which may mean both classes or only the second. Write names, or true and false"
    if options.multi_label or options.joins_multi_label:
        return None
    return f"all lists are as long, as measurements would be. If they list classes, pass {option('multi_label', True)}"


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
    change_places = not {own[0] for own in pieces.values()}.isdisjoint(own[-1] for own in pieces.values())
    may_be_numbers = separator != ","  # 0,5 is a half.

    def is_label(piece: str) -> bool:
        is_number = may_be_numbers and piece.removeprefix("-").isdecimal()
        return piece in labels or is_number or (change_places and counts[piece] > 1)

    made = [label for label, own in pieces.items() if all(map(is_label, own))]
    return made[0] if 2 * len(made) > len(pieces) and (len(made) > 1 or separator in ";,") else None
