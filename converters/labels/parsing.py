"""A table of paths and labels, however it was saved: CSV, TSV, JSON Lines or a plain list."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastload.converters.labels import coco
from fastload.converters.labels.tables import Entry, Labels, Table
from fastload.converters.sources import parquet
from fastload.errors import FastloadError
from fastload.files import decode_text

_LABEL_HEADINGS = ("label", "labels", "class", "classname", "classid", "category", "target", "synset", "wnid")
_KAGGLE_HEADING = "predictionstring"  # This column holds a class and then boxes, as in "n01440764 5 8 120 90 ...".
_PROBED_ROWS = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_labels(table: Table, names_an_image: Callable[[str], bool], needs_heading: bool = False) -> Labels:
    """The column of paths is the one whose cells name images, so separators and headings are tested, not guessed.

    A file with one column that names no image gives entries with an empty path.
    """
    try:
        text, notes = _read_text(table)
        if coco.is_coco(text):
            found = coco.read(text, table.name)
            return found._replace(notes=notes + found.notes)
        is_json = re.search(r'^[\s\[]*\{\s*"', text[:1000], re.MULTILINE)
        candidates = [list(_json_rows(text))] if is_json else _splittings(text)
        ranked = [(*_path_column(rows[:_PROBED_ROWS], names_an_image), rows) for rows in candidates]
        # The splitting that names the most images wins. A label may hold another separator, so ties go to the most
        # regular splitting.
        hits, column, rows = max(ranked, key=lambda entry: (entry[0], _regularity(entry[2][:_PROBED_ROWS])))
        return Labels(_entries(rows, column, names_an_image, needs_heading) if hits else _bare_labels(text), [], notes)
    except (ValueError, csv.Error, RecursionError) as error:
        raise FastloadError(f"Cannot use the labels in {table}: {error}") from None


def _read_text(table: Table) -> tuple[str, list[str]]:
    """The text, and a note if its encoding had to be assumed."""
    content, notes = table.read(), list[str]()
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        return parquet.as_json_lines(content), notes
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FastloadError(f"{table} is a spreadsheet or an archive. Save the table as CSV.")
    text, assumed = decode_text(content)
    has_mark = content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if table.encoding and not has_mark:  # A byte-order mark says for certain what the encoding is.
        try:
            text, assumed = content.decode(table.encoding), None
        except UnicodeDecodeError as error:
            raise ValueError(f"byte {error.start:,} is not {table.encoding}. Name another --labels-encoding.") from None
    if assumed:
        example = re.search(r"\w*[^\0-\x7f]+\w*", text)
        notes.append(
            f"Warning: {table} is not Unicode, so it was read as {assumed}, which gives "
            f"{example and example[0][:40]!r}. If that is wrong, pass --labels-encoding, such as cp1251 or shift_jis."
        )
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a\0")), notes


def _json_rows(text: str) -> Iterator[Row]:
    """JSON Lines, or one array of objects. The keys make a heading row."""
    is_array, records = text.lstrip().startswith("["), []
    for number, line in enumerate(json.loads(text) if is_array else text.split("\n"), 1):
        try:
            if is_array or line.strip():
                record: Any = line if is_array else json.loads(line)
                records.append((number, {_heading(key): value for key, value in record.items()}))
        except (ValueError, AttributeError):
            raise ValueError(f"line {number} is not a JSON object. JSON Lines has one object on each line.") from None
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    yield Row(0, keys)
    for number, record in records:
        yield Row(number, ["" if record.get(key) is None else str(record[key]).strip() for key in keys])


def _splittings(text: str) -> list[list[Row]]:
    def by_separator(separator: str) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(reader.line_num, cells)

    def by_space() -> Iterator[Row]:
        """The path ends at its extension if it has one, else at the first space."""
        for number, line in enumerate(text.split("\n"), 1):
            if parts := re.fullmatch(r"(.+?\.[A-Za-z]\w{1,3})\s+(.*)", line.strip()):
                yield Row(number, list(parts.groups()))
            elif line.strip():
                yield Row(number, line.strip().split(None, 1))

    sample = text[: 1 << 16]
    separated = [
        list(by_separator(separator))
        for separator in "\t,;|"
        if sample.count(separator) * 3 >= sample.strip().count("\n") + 1
    ]
    return separated if separated and len(text) > len(sample) else [*separated, list(by_space())]


def _path_column(rows: list[Row], names_an_image: Callable[[str], bool]) -> tuple[int, int]:
    """How many distinct images its cells name, and its number. A row number may name 7.jpg too, so file names win."""
    named: dict[int, list[str]] = defaultdict(list)
    for _, cells in rows:
        for column, cell in enumerate(cells if len(cells) > 1 else ()):
            named[column] += [cell] if names_an_image(cell) else []
    ranks = {column: (any("." in cell[:-2] for cell in cells), len(set(cells))) for column, cells in named.items()}
    best = max(ranks, key=ranks.__getitem__, default=0)
    for other, rank in ranks.items():
        if rank == ranks[best] and rank[1] > 1 and named[other] != named[best] and "".join(named[other]).isdecimal():
            raise ValueError(
                f"columns {best + 1} and {other + 1} could both name the images. Give the names their extensions."
            )
    return len(set(named[best])), best


def _regularity(rows: list[Row]) -> int:
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).casefold()


def _entries(
    rows: list[Row], path_column: int, names_an_image: Callable[[str], bool], needs_heading: bool
) -> list[Entry]:
    def cell(row: Row, column: int) -> str:
        return row.cells[column] if column < len(row.cells) else ""

    start = next(number for number, row in enumerate(rows) if names_an_image(cell(row, path_column)))
    body = [row for row in rows[start:] if names_an_image(cell(row, path_column))]
    filled = sorted({column for row in body for column, text in enumerate(row.cells) if text} - {path_column})
    above = [row for row in rows[:start] if cell(row, path_column) and any(cell(row, column) for column in filled)]
    known = (*_LABEL_HEADINGS, _KAGGLE_HEADING)
    heading = next(
        (row for row in above if any(_heading(text) in known for text in row.cells)), above[-1] if above else None
    )
    names = {column: _heading(cell(heading, column)) if heading else "" for column in filled}
    if heading and (spilled := next((row for row in body if any(row.cells[len(heading.cells) :])), None)):
        raise ValueError(
            f"line {spilled.line} has more cells than the heading. Put quotes around a label that holds the separator."
        )
    choices = [c for c in filled if names[c] == "label"] or [c for c in filled if names[c] in known]
    if needs_heading and not choices:
        raise ValueError("it has no column headed 'label' or 'class'. If one holds the classes, head it 'label'.")
    is_class_and_box = (
        not heading and len(filled) == 5 and all(cell(r, c).isdecimal() for r in body for c in filled[1:])
    )
    choices = choices or (filled[:1] if is_class_and_box and not cell(body[0], filled[0]).isdecimal() else filled)
    if len(choices) != 1:
        shown = ", ".join(repr(cell(heading or body[0], column)) for column in choices[:8])
        raise ValueError(
            f"any of the columns {shown} could hold the labels. Head the right one 'label'."
            if choices
            else "it has no labels."
        )
    [column] = choices
    entries = []
    for row in rows[rows.index(heading) + 1 if heading else start :]:
        label = unicodedata.normalize("NFKC", cell(row, column)).strip("\0 ")
        if "\n" in label:
            raise ValueError(f"the label that ends on line {row.line} spans several lines. Close its quotes.")
        if needs_heading and label.startswith(("[", "{")):
            raise ValueError(f"line {row.line} has a list of labels, and an image can have only one.")
        if names[column] == _KAGGLE_HEADING:
            label = label.partition(" ")[0]
        entries.append(Entry(row.line, cell(row, path_column), label))
    return entries


def _bare_labels(text: str) -> list[Entry]:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or not all(re.fullmatch(r"n?\d+", line) for _, line in lines):
        example = f", such as {lines[len(lines) // 2][1][:80]!r}," if lines else ""
        raise ValueError(
            f"none of its lines{example} has an image's path and a label. Give paths relative to the source."
        )
    return [Entry(number, "", line) for number, line in lines]
