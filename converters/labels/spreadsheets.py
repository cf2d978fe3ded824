"""Writing a CSV table whose text a spreadsheet shows as it is."""

import codecs
import csv
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from fastload.files import as_unicode

# A spreadsheet leaves such a path alone. It might take any other for a formula, a number or a date.
_PLAIN_PATH = re.compile(r"\w.*\.[A-Za-z].*|[^\W\d].*/.*|/.*", re.DOTALL)
_FORMULA = re.compile(r"(?![+-][\d.]+$)[=+\-@\t\r].+", re.DOTALL)


def path_cell(name: str) -> str:
    return name if _PLAIN_PATH.fullmatch(name) else f"./{name}"


def label_cell(name: str) -> str:
    """Programs match a label by its exact text, so only one that would be run as a formula is changed."""
    return f"'{name}" if _FORMULA.fullmatch(name) else name


def write(path: Path, headings: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> None:
    is_ascii = True
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(headings)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in rows:
            writer.writerow([as_unicode(cell) if isinstance(cell, str) else cell for cell in row])
            is_ascii &= all(cell.isascii() for cell in row if isinstance(cell, str))
    if not is_ascii:  # Excel reads UTF-8 as such only after a byte-order mark, which other readers trip over.
        with path.open("rb") as plain:
            path.unlink()
            with path.open("wb") as marked:
                marked.write(codecs.BOM_UTF8)
                shutil.copyfileobj(plain, marked)
