"""The comparison as one HTML file: the table, and the runs' curves overlaid."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastload.errors import FastloadError, UsageError
from fastload.files import make_output_folder, write_atomically
from fastload.runs import charts, pages
from fastload.runs.answers import measure_in
from fastload.runs.charts import Chart, Curve
from fastload.runs.comparing import table
from fastload.runs.comparing.pairing import Entry, name_of_measure, task_of
from fastload.runs.comparing.records import ELAPSED, RunRecord
from fastload.runs.comparing.summary import Summary
from fastload.runs.metrics import Line
from fastload.runs.pages import as_text
from fastload.terminal import printable
from fastload.wording import option

_TITLE = "Runs compared by fastload"
_COLOURS = (*charts.COLOURS[:4], "#c2255c", "#0c8599", "#8c6d1f", "#343a40")
_FAINT = "#ced4da"  # The runs beyond the colours all have this one.
_UNITS_S = {"hours": 3600, "minutes": 60, "seconds": 1}
_STYLE = """
h2{overflow-wrap:anywhere}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(380px,100%),1fr));gap:0 24px}
svg text{font-size:11px;fill:#495057}small{margin-right:10px;display:inline-block;overflow-wrap:anywhere}
.table{overflow-x:auto;margin:16px 0}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:3px 16px 3px 0;text-align:left;vertical-align:top;border-bottom:1px solid #e9ecef}
td:first-child{white-space:nowrap}i{display:inline-block;width:14px;height:4px;margin:0 6px 3px 0}
.verdict{font-size:17px;border-left:4px solid #1971c2;padding-left:12px}
"""


class _Drawn(NamedTuple):
    record: RunRecord
    colour: str


def require_writable(out: Path) -> None:
    """An earlier comparison is replaced, since it can be made again. Any other file is the user's."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{option('out')} must name a .html file, and not {out}.")
    if out.exists():
        with out.open("rb") as file:
            if f"<title>{_TITLE}</title>".encode() not in file.read(1024):
                raise FastloadError(f"{out} exists, and is no comparison. Remove it, or name another {option('out')}.")


def write(out: Path, summary: Summary, sets: Sequence[Sequence[Entry]]) -> None:
    runs = _with_colours([entry.record for members in sets for entry in members])
    columns, settings, alike = table.tables(summary)
    findings = sum(len(members) > 1 for members in sets)  # The further verdicts explain the tests.
    explanation = " ".join([table.common_sentence(summary, alike), *summary["verdicts"][findings:]])
    numbers = [f'<i style="background:{run.colour}"></i>{number}' for number, run in enumerate(runs, 1)]
    rows = zip(numbers, *(map(as_text, cells) for heading, cells in columns.items() if heading), strict=True)
    body = [
        *(f"<p class=verdict>{as_text(text)}</p>" for text in summary["verdicts"][:findings]),
        _table(map(as_text, columns), rows),
        f"<p>{as_text(explanation)}</p><p>{'<br>'.join(map(as_text, summary['notes']))}</p>",
        "<p>A legend gives each curve's last value, which need not be that of the step in the table.</p>",
        f"<div class=charts>{''.join([*_charts_of_measures(runs), *_charts_of_training(runs)])}</div>",
    ]
    if settings:
        rows_of_settings = (map(as_text, (key, *cells)) for key, cells in settings.items())
        body += ["<h2>The settings that differ</h2>", _table(["", *numbers], rows_of_settings)]
    make_output_folder(out.parent)
    write_atomically(out, pages.page(_TITLE, _STYLE, "".join(body)))


def _with_colours(records: Sequence[RunRecord]) -> list[_Drawn]:
    """Several steps of one run share its colour and its curves."""
    folders = list(dict.fromkeys(record.folder.resolve() for record in records))
    colours = dict(zip(folders, _COLOURS, strict=False))
    return [_Drawn(record, colours.get(record.folder.resolve(), _FAINT)) for record in records]


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The headings and the cells are HTML."""
    body = "".join(f"<tr><td>{'<td>'.join(cells)}" for cells in rows)
    return f"<div class=table><table><tr><th>{'<th>'.join(headings)}{body}</table></div>"


def _charts_of_measures(runs: Sequence[_Drawn]) -> Iterator[str]:
    """Only values that can be compared share a chart. A run without a measure in the table has its latest one."""
    tasks: dict[object, dict[_Drawn, Line]] = {}
    for run in runs:
        shown = run.record.evaluation or next(reversed(run.record.evaluations), {})
        if measure_in(shown):
            tasks.setdefault(task_of(run.record, shown), {})[run] = shown
    for members in tasks.values():
        name = name_of_measure([str(measure_in(shown)) for shown in members.values()])
        title = name.capitalize() if name.islower() else name  # Names such as mAP keep their spelling.
        title += f" on the queries of {printable(next(iter(members)).record.name)}" if len(tasks) > 1 else ""
        lines = {run: _measured_like(shown, run.record) for run, shown in members.items()}
        yield _chart(Chart(f"{title}, by step", in_percent=True), "value", lines)
        if longest_s := max(line[ELAPSED] for each in lines.values() for line in each):
            # The axis has whole numbers, and at least four of them.
            unit = next((unit for unit, seconds in _UNITS_S.items() if longest_s >= 4 * seconds), "seconds")
            timed = {
                run: [line | {unit: line[ELAPSED] / _UNITS_S[unit]} for line in each] for run, each in lines.items()
            }
            yield _chart(Chart(f"{title}, by {unit} of training", in_percent=True), "value", timed, unit)


def _measured_like(shown: Line, record: RunRecord) -> list[Line]:
    seconds, key = {line["step"]: line[ELAPSED] for line in record.lines}, str(measure_in(shown))
    return [
        {"step": line["step"], ELAPSED: seconds.get(line["step"], 0.0), "value": line.get(key)}
        for line in record.evaluations
        if line.get("measured_on") == shown.get("measured_on")
    ]


def _charts_of_training(runs: Sequence[_Drawn]) -> Iterator[str]:
    """Each method has a loss of its own, and so a chart for it."""
    lines = {run: run.record.lines for run in runs}
    for method in (methods := dict.fromkeys(run.record.method for run in runs)):
        own = {run: lines[run] for run in runs if run.record.method == method}
        yield _chart(Chart(f"Loss of {printable(method)}" if len(methods) > 1 else "Loss"), "loss", own)
    yield _chart(Chart("Learning rate"), "lr", lines)
    yield _chart(Chart("Samples per second, all ranks", from_zero=True), "images_per_s", lines)
    yield _chart(Chart("Effective rank of the features", from_zero=True), "effective_rank", lines)


def _chart(chart: Chart, key: str, lines: Mapping[_Drawn, Sequence[Line]], along: str = "step") -> str:
    """A run without a colour borrows one that this chart does not use. Only the coloured ones are in the legend."""
    spare = (colour for colour in _COLOURS if all(run.colour != colour for run in lines))
    curves: dict[Path, Curve] = {}
    for run, each in lines.items():
        if (folder := run.record.folder.resolve()) not in curves and (points := charts.points_of(key, each, along)):
            colour = next(spare, _FAINT) if run.colour == _FAINT else run.colour
            curves[folder] = Curve("" if colour == _FAINT else printable(run.record.folder), colour, points)
    end = max((curve.points[-1][0] for curve in curves.values()), default=0)
    return charts.overlay(chart, list(curves.values()), end) if curves else ""
