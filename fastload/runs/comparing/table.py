"""The table's cells as plain text, for the terminal and the page alike."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from rich.cells import cell_len

from fastload.runs.answers import with_interval
from fastload.runs.comparing.summary import MEASURE_NAMES, Row, Summary
from fastload.terminal import printable
from fastload.wording import format_duration

Columns = dict[str, list[str]]  # Each heading has a cell for each run.

_WIDEST_SETTINGS = 60  # If the differing settings need more characters than this, they are listed below the table.


def tables(summary: Summary) -> tuple[Columns, Columns, list[str]]:
    """Gives the table, the settings that did not fit into it, and what is alike for all runs."""
    rows = summary["runs"]
    facts = _facts(rows)
    alike = {name: cells[0] for name, cells in facts.items() if len(set(cells)) == 1}
    differing = {name: cells for name, cells in facts.items() if name not in alike}
    settings = {key: _cells_of_setting(key, rows) for key in summary["differing"]}
    fits = sum(map(_width, settings, settings.values())) <= _WIDEST_SETTINGS
    table = {
        "": [str(number) for number in range(1, len(rows) + 1)],
        "run": [row["name"] for row in rows],
        **_results(rows),
        "step": list(map(_step, rows)),
        "time": [_if_known(row["training_seconds"], format_duration) for row in rows],
        **differing,
        # A setting of a user's own may have the name of a column, such as "step".
        **({f"{key} ": cells for key, cells in settings.items()} if fits else {}),
    }
    shown = {heading: cells for heading, cells in table.items() if any(cells)}
    return shown, {} if fits else settings, [f"{name} {value}" for name, value in alike.items() if value]


def _facts(rows: Sequence[Row]) -> Columns:
    """The fingerprint is shown where the same data has two names, or where other data has the same name."""
    names = {row["data_fingerprint"]: row["data"] for row in reversed(rows) if row["data"]}
    known = {(row["data_fingerprint"], row["data"]) for row in rows if row["data_fingerprint"] and row["data"]}

    def data(row: Row) -> str:
        if (fingerprint := row["data_fingerprint"]) is None:
            return row["data"] or ""
        name = row["data"] or names.get(fingerprint)
        is_ambiguous = name and any((key == fingerprint) != (other == name) for key, other in known)
        return f"{name} ({fingerprint[:8]})" if is_ambiguous else name or fingerprint[:8]

    return {
        "method": [row["method"] for row in rows],
        "data": list(map(data, rows)),
        "world size": [", ".join(map(str, row["world_sizes"])) for row in rows],
    }


def _results(rows: Sequence[Row]) -> Columns:
    names = [MEASURE_NAMES.get(row["measure"], "") for row in rows]
    is_mixed = len(set(filter(None, names))) > 1
    values = [f"{_value(row)} {name if is_mixed else ''}".strip() for row, name in zip(rows, names, strict=True)]
    columns = {"measure" if is_mixed else max(names): values} if any(names) else {}
    if len({row["query_set"] for row in rows} - {None}) > 1:
        columns["queries"] = [f"set {row['query_set']}: {row['queries']:,}" if row["queries"] else "" for row in rows]
    tests = [row["against"] for row in rows]
    bests = {test["name"] for test in tests if test}
    return columns | {
        "against the best": ["best" if row["name"] in bests else _if_known(row["against"], _lead) for row in rows],
        "p": [_if_known(test and test["p_value"], lambda p: "<0.001" if p < 0.001 else f"{p:.2g}") for test in tests],
        "to settle": [_if_known(test and test["queries_to_settle"], "{:,}".format) for test in tests],
    }


def _value(row: Row) -> str:
    if row["interval"]:
        return with_interval(row["value"], *row["interval"])
    if row["value"] is None:
        return "none"
    return format(row["value"], ".1f" if row["measure"] == "effective_rank" else ".1%")


def _lead(test: Row) -> str:
    return f"{100 * test['difference']:+.2f} points, {'worse' if test['beyond_noise'] else 'a tie'}"


def _step(row: Row) -> str:
    total = f" of {row['total_steps']:,}" if row["total_steps"] not in (None, row["step"]) else ""
    is_unfinished = not row["finished"] and (row["total_steps"] or row["minutes"])
    states = {"unfinished": is_unfinished, "timed": row["minutes"], "extended": row["extended_at"]}
    return ", ".join([f"{row['step']:,}{total}", *(word for word, holds in states.items() if holds)])


def _cells_of_setting(key: str, rows: Sequence[Row]) -> list[str]:
    """Long fractions, such as a measured mean, are rounded unless that would hide a difference."""
    exact, rounded = (
        [_setting(shown(row["settings"][key])) if key in row["settings"] else "" for row in rows]
        for shown in (lambda value: value, _rounded)
    )
    return rounded if len(set(rounded)) == len(set(exact)) else exact


def _rounded(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _setting(value: object) -> str:
    """It is spelt as --set takes it."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def _if_known(value: Any, word: Callable[[Any], str]) -> str:
    return "" if value is None else word(value)


def _width(heading: str, cells: Sequence[str]) -> int:
    return max(cell_len(printable(text)) for text in (heading, *cells)) + 2


def _runs_by_value(cells: Sequence[str]) -> str:
    """Words a setting's column, as "0.1 in 1-3, 5; 0.2 in 4". The numbers are those of the table's rows."""
    spans: dict[str, list[str]] = {}
    for cell, neighbours in groupby(enumerate(cells, 1), key=itemgetter(1)):
        first, *others = (number for number, _ in neighbours)
        spans.setdefault(cell, []).append(f"{first}-{others[-1]}" if others else str(first))
    return "; ".join(f"{cell} in {', '.join(runs)}" for cell, runs in spans.items() if cell)


def common_sentence(summary: Summary, alike: Sequence[str]) -> str:
    has_several = len(summary["runs"]) > 1
    sentences = [
        f"{'All have' if has_several else 'It has'} the {', '.join(alike)}." if alike else "",
        "No setting differs." if has_several and not summary["differing"] else "",
        "Brackets are 95% intervals." if any(row["interval"] for row in summary["runs"]) else "",
    ]
    return " ".join(filter(None, sentences))


def terminal_lines(summary: Summary) -> Iterator[str]:
    table, settings, alike = tables(summary)
    widths = list(map(_width, table, table.values()))
    for cells in (table, *zip(*table.values(), strict=True)):
        texts = map(printable, cells)
        yield "".join(text + " " * (width - cell_len(text)) for text, width in zip(texts, widths, strict=True)).rstrip()
    width = _width("", list(settings))
    listed = [f"{key:{width}}{_runs_by_value(cells)}" for key, cells in settings.items()]
    for paragraph in (listed, [common_sentence(summary, alike), *summary["verdicts"]], summary["notes"]):
        yield from ["", *filter(None, paragraph)] if any(paragraph) else []
