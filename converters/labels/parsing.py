"""The rows of a table or a list, however it was saved: CSV, TSV, JSON, Parquet or plain lines."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from fastload.converters.file_types import is_sample_name
from fastload.converters.labels import coco, json_tables
from fastload.converters.labels.columns import LABEL_HEADINGS, is_index_heading, plain_heading
from fastload.converters.labels.tables import AmbiguousTableError, Row, Sheet, Table
from fastload.files import decoded
from fastload.wording import option

NamesAnImage = Callable[[str], bool]

# The column of paths is chosen on this many rows, spread over the file. Every row is then matched, or else reported.
_PROBED_ROWS = 500
_ROWS_ABOVE_THE_DATA = 20
_NUMBERS = re.compile(r"-?[\d.]+(\s+-?[\d.]+)+")


def read_text(table: Table) -> str:
    """Raises ValueError."""
    content = table.read()
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        return json_tables.from_parquet(content)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"MATLAB")):
        raise ValueError("it is a spreadsheet, an archive or MATLAB's data. Save the table as CSV.")
    text = decoded(content, table.encoding, option("labels_encoding"))
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a\0"))


def read_sheet(text: str, name: str, names_an_image: NamesAnImage, tries_all_rows: bool) -> Sheet | None:
    """The column of paths is the one whose cells name images, so separators and headings are tested, not guessed.

    It gives None if no row names an image, and raises ValueError.
    """
    if coco.is_coco(text):
        return coco.read(text, name)
    try:
        is_json = re.search(r'^[\s\[]*\{\s*"', text[:1000], re.MULTILINE) or re.match(r'\s*\[[\s\[]*"', text)
        candidates = [json_tables.rows_of(text)] if is_json else _splittings(text)
    except (csv.Error, RecursionError) as error:
        raise ValueError(f"{error}. Close its quotes, or save it as CSV.") from None
    for most in (_PROBED_ROWS, len(text)) if tries_all_rows else (_PROBED_ROWS,):
        top = _ROWS_ABOVE_THE_DATA
        probes = [rows[:top] + rows[top :: len(rows) // max(most, 1) + 1] for rows in candidates]
        ranked = [(*_path_column(probe, names_an_image), _regularity(probe)) for probe in probes]
        # The splitting that names the most images wins. A label may hold another separator, so ties go to the most
        # regular splitting.
        best = max(range(len(ranked)), key=lambda number: (ranked[number][0], ranked[number][2]))
        if ranked[best][0]:
            return _with_heading(candidates[best], ranked[best][1], names_an_image)
    return None


def _splittings(text: str) -> list[list[Row]]:
    def by_separator(separator: str) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(reader.line_num, cells)

    sample = text[: 1 << 16]
    separated = [
        list(by_separator(separator))
        for separator in "\t,;|"
        if sample.count(separator) * 3 >= sample.strip().count("\n") + 1
    ]
    if separated and len(text) > len(sample):
        return separated
    lines = [Row(number, [line.strip()]) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    by_every_space = [Row(number, line.split()) for number, [line] in lines]
    return [*separated, _by_spaces(lines), by_every_space, [Row(number, [line.strip('"')]) for number, [line] in lines]]


def _by_spaces(lines: list[Row]) -> list[Row]:
    """The path ends at its extension if it has one, else at the first space. The rest is a label, or numbers."""
    rows = []
    for number, [line] in lines:
        parts = re.fullmatch(r"(.+?\.[A-Za-z]\w{1,3})\s+(.*)", line)
        rows.append(Row(number, list(parts.groups()) if parts else line.split(None, 1)))
    if 2 * sum(bool(_NUMBERS.fullmatch(row.cell(1))) for row in rows) <= len(rows):
        return rows
    rows = [Row(row.line, [row.cells[0], *row.cell(1).split()]) for row in rows]
    for row in rows[:2]:  # CelebA's heading, under the number of rows, names only the columns after the path.
        if len(row.cells) == len(rows[-1].cells) - 1 and row.cells[-1][0].isalpha():
            row.cells.insert(0, "file")
    return rows


def _path_column(rows: list[Row], names_an_image: NamesAnImage) -> tuple[int, int]:
    """How many distinct images its cells name, and its number.

    Row numbers and class numbers may name 7.jpg too. So file names win, and a heading may rule a column out.
    """
    named: dict[int, list[str]] = defaultdict(list)
    for _, cells in rows:
        for column, cell in enumerate(cells):
            if cell and names_an_image(cell):
                named[column].append(cell)
    titled = (row for row in rows[:_ROWS_ABOVE_THE_DATA] if any(row.cells[1:]))
    heading = next((row for row in titled if not any(map(names_an_image, filter(None, row.cells)))), None)

    def rank(column: int) -> tuple[bool, bool, bool, bool, int]:
        title = heading.cell(column) if heading else "?"
        has_extensions = any("." in cell[:-2] for cell in named[column])
        may_be_paths = plain_heading(title) not in LABEL_HEADINGS
        is_headed_so = bool(re.search("image|img|file|path", title, re.IGNORECASE))
        return has_extensions, may_be_paths, not is_index_heading(title), is_headed_so, len(set(named[column]))

    ranks = {column: rank(column) for column in named}
    best = max(ranks, key=ranks.__getitem__, default=None)
    if best is None or not (ranks[best][0] or ranks[best][1]):
        return 0, 0
    for other, own in ranks.items():
        if own == ranks[best] and own[-1] > 1 and named[other] != named[best] and "".join(named[other]).isdecimal():
            raise AmbiguousTableError(
                f"columns {best + 1} and {other + 1} could both name the images. Give the names their extensions.",
                is_about_the_images=2 * own[-1] > len(rows),
            )
    return ranks[best][-1], best


def _regularity(rows: list[Row]) -> int:
    return max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)


def _with_heading(rows: list[Row], path_column: int, names_an_image: NamesAnImage) -> Sheet:
    """Above the first row that names an image, there may be a title, the heading, and rows of missing images."""
    start = next(number for number, row in enumerate(rows) if names_an_image(row.cell(path_column)))
    width = len(rows[start].cells)

    def is_data(row: Row) -> bool:
        path = row.cell(path_column)
        is_id = bool(re.search(r"\d", path)) and len(row.cells) == width > 1
        return is_sample_name(path) or (is_id and not has_known_heading(row))

    def has_known_heading(row: Row) -> bool:
        return not LABEL_HEADINGS.isdisjoint(map(plain_heading, row.cells))

    above = [number for number in range(start) if not is_data(rows[number])]
    above = [number for number in above if width == 1 or any(rows[number].cells[1:])]
    known = [number for number in above if has_known_heading(rows[number])]
    # Of equally full rows the first is the heading, since any later one is the row of a missing image.
    fullest = max(above, key=lambda number: sum(map(bool, rows[number].cells)), default=None)
    place = known[0] if known else fullest
    if place is None:
        return Sheet([], [row for row in rows[:start] if is_data(row)] + rows[start:], path_column)
    return Sheet(rows[place].cells, rows[place + 1 :], path_column)


def bare_labels(text: str) -> list[Row]:
    """The lines of a file that has a class number or a synset on each, and no paths. Raises ValueError."""
    lines = [Row(number, [line.strip()]) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or not all(re.fullmatch(r"n?\d+", line) for _, [line] in lines):
        example = f", such as {lines[len(lines) // 2].cells[0][:80]!r}," if lines else ""
        raise ValueError(
            f"none of its lines{example} has an image's path and a label. Give paths relative to the source."
        )
    return lines
