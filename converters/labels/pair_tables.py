"""The table of pairs that `similar` writes and `convert --exclude` reads, also after a spreadsheet has saved it."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from fastload.converters.labels import spreadsheets
from fastload.converters.labels.tables import Table
from fastload.errors import FastloadError, UsageError
from fastload.files import NotUnicodeError, decoded
from fastload.wording import option

HEADINGS = ("first", "second", "similarity")
DIGITS = 4

Pair = tuple[str, str, float]


def write(path: Path, pairs: Iterable[Pair]) -> None:
    cell = spreadsheets.path_cell
    rows = ((cell(str(first)), cell(str(second)), round(float(score), DIGITS)) for first, second, score in pairs)
    spreadsheets.write(path, HEADINGS, rows)


def read(path: Path, keyword: str) -> dict[str, list[str]]:
    """The names in each column that the table has, with "second" before "first". A plain list is one column.

    `keyword` is the option that gave the table.
    """
    if not path.is_file():
        raise UsageError(
            f"{option(keyword, path)} is not a file. Name a table that `fastload similar` wrote, or a list of paths."
        )
    content = Table.on_disk(path, path.parent).read()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FastloadError(f"{path} is a spreadsheet or an archive. Save the table as CSV.")
    try:
        text = decoded(content).replace("\ufeff", "").rstrip("\x1a\0")
        for separator in ",;\t|":
            lines = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
            for cells in lines:
                headings = [cell.strip().casefold() for cell in cells]
                if {"source", "fate"} <= set(headings):
                    raise FastloadError(
                        f"{path} is a selection's table, which lists kept and dropped images alike. Save the `source` "
                        f"of those that you mean for {option(keyword)} in a file, one on each line."
                    )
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
