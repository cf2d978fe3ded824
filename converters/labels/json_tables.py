"""JSON as a table: one object on each line, or a document in one of the usual forms."""

import json
from typing import Any

from fastload.converters.file_types import is_sample_name
from fastload.converters.labels.columns import plain_heading
from fastload.converters.labels.names import declared_split
from fastload.converters.labels.tables import Row, as_cell
from fastload.errors import missing_extra


def rows_of(text: str) -> list[Row]:
    """The keys make a heading row. Raises ValueError."""
    try:
        records = list(enumerate(_records_in(json.loads(text)), 1))
    except json.JSONDecodeError:
        lines = enumerate(text.split("\n"), 1)
        records = [(number, _parsed(line)) for number, line in lines if line.strip()]
    if odd := next((number for number, record in records if not isinstance(record, dict)), None):
        raise ValueError(
            f"it is not valid JSON, nor JSON Lines, where line {odd} is not a JSON object. Remove any comment or "
            "trailing comma."
        )
    titles = {plain_heading(key): key for _, record in records for key in record}
    rows = [Row(0, list(titles.values()))]
    for number, record in records:
        cells = {plain_heading(key): as_cell(value) for key, value in record.items()}
        rows.append(Row(number, [cells.get(key, "") for key in titles]))
    return rows


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError:
        return None


def _records_in(document: Any) -> list[Any]:
    if isinstance(document, list):
        return list(map(_as_record, document))
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if by_split := {key: members for key, members in lists.items() if declared_split(key)}:
        return [_as_record(member) | {"split": key} for key, members in by_split.items() for member in members]
    if all(map(is_sample_name, document)):
        return [{"path": path} | (own if isinstance(own, dict) else {"label": own}) for path, own in document.items()]
    inner = [members for key, members in lists.items() if key in ("images", "data", "samples", "labels")]
    # Otherwise the document is JSON Lines with one line.
    is_one_record = any(isinstance(value, str) and is_sample_name(value) for value in document.values())
    return list(map(_as_record, inner[0])) if len(inner) == 1 and not is_one_record else [document]


def _as_record(member: Any) -> dict[str, Any]:
    """A member of a list may also be a path, or a path and its label."""
    if isinstance(member, dict):
        return member
    return {"path": member[0], "label": member[1:] or None} if isinstance(member, list) and member else {"path": member}


def from_parquet(content: bytes) -> str:
    """Converts a Parquet table of labels to JSON Lines. Raises ValueError."""
    pyarrow = import_pyarrow()
    rows = pyarrow.parquet.read_table(pyarrow.BufferReader(content)).to_pylist()
    return "\n".join(json.dumps(row, default=str) for row in rows)


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "parquet") from None
    return pyarrow
