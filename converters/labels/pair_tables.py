"""The table of pairs that `similar` writes and `convert --exclude` reads, also after a spreadsheet has saved it."""

import codecs
import csv
import io
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from fastload.converters.labels.tables import Table
from fastload.errors import FastloadError, UsageError
from fastload.files import NotUnicodeError, as_unicode, decoded
from fastload.wording import option

HEADINGS = ("first", "second", "similarity")
DIGITS = 4
# A spreadsheet leaves such a name alone. It might take any other for a formula, a number or a date.
_PLAIN_NAME = re.compile(r"\w.*\.[A-Za-z].*|[^\W\d].*/.*", re.DOTALL)

Pair = tuple[str, str, float]


def write(path: Path, pairs: Iterable[Pair]) -> None:
    is_ascii = True
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(HEADINGS)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for *names, similarity in pairs:
            cells = [name if _PLAIN_NAME.fullmatch(name) or name[0] == "/" else f"./{name}" for name in map(str, names)]
            writer.writerow([*map(as_unicode, cells), round(float(similarity), DIGITS)])
            is_ascii &= "".join(cells).isascii()
    if not is_ascii:  # Excel reads UTF-8 as such only after a byte-order mark, which other readers trip over.
        with path.open("rb") as plain:
            path.unlink()
            with path.open("wb") as marked:
                marked.write(codecs.BOM_UTF8)
                shutil.copyfileobj(plain, marked)


def read(path: Path) -> dict[str, list[str]]:
    """The names in each column that the table has, with "second" before "first". A plain list is one column."""
    if not path.is_file():
        raise UsageError(f"{option('exclude', path)} is not a file. Name a table that `fastload similar` wrote.")
    content = Table.on_disk(path, path.parent).read()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FastloadError(f"{path} is a spreadsheet or an archive. Save the table as CSV.")
    try:
        text = decoded(content).replace("\ufeff", "").rstrip("\x1a\0")
        for separator in ",;\t|":
            lines = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
            for cells in lines:
                headings = [cell.strip().casefold() for cell in cells]
                if columns := {name: headings.index(name) for name in ("second", "first") if name in headings}:
                    rows = list(lines)
                    return {name: _cells(rows, column) for name, column in columns.items()}
    except NotUnicodeError as error:
        raise FastloadError(f"Cannot read the table {path}: {error}") from None
    except csv.Error as error:
        raise FastloadError(f"Cannot read the table {path}: {error}. Save it as CSV.") from None
    return {"": _cells([[line.strip('"')] for line in text.splitlines()], 0)}


def _cells(rows: list[list[str]], column: int) -> list[str]:
    return list(dict.fromkeys(row[column] for row in rows if len(row) > column and row[column].strip()))
