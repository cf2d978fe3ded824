"""report.html: one file with no script and no outside resource.

The page is made from report.json, metrics.jsonl and pictures/. So the launcher can write it once the ranks are gone.
"""

import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fastload.errors import FastloadError
from fastload.files import write_atomically
from fastload.runs import charts, metrics, pages
from fastload.runs.answers import MEASURES, measure_in
from fastload.runs.charts import Chart
from fastload.runs.metrics import Line

VERSION = 1
STATE_FILE = "report.json"
_CHARTS = {
    "lr": Chart("Learning rate"),
    "images_per_s": Chart("Samples per second, all ranks", from_zero=True),
    "mfu": Chart("MFU: the share of the GPUs' peak arithmetic", from_zero=True, in_percent=True),
    "network_wait": Chart("Time spent waiting for the network", from_zero=True, in_percent=True),
    "effective_rank": Chart("Effective rank of the features", from_zero=True),
}
_FIRST_PICTURE, _LATEST_PICTURE, _CROPS = "pictures/start.jpg", "pictures/latest.jpg", "pictures/crops.jpg"
_FINDINGS = "pictures/findings.html"  # This part of the page shows where a model with a head goes wrong.
_TITLES = {"top1": "Accuracy", "knn_top1": "k-NN accuracy"}
_STYLE = """
pre{background:#f1f3f5;padding:10px;white-space:pre-wrap;overflow-wrap:anywhere;font-size:13px}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(330px,100%),1fr));gap:0 24px}
svg text{font-size:11px;fill:#495057}small{margin-right:10px;white-space:nowrap}li,.failure{color:#9a3412}
td,th{padding:2px 16px 2px 0;text-align:right}.bar{display:flex;width:min(360px,30vw);height:12px}
.verdict{font-size:17px;border-left:4px solid #1971c2;padding-left:12px}
figure{display:inline-block;margin:0 24px 8px 0}@media(max-width:600px){.ranks td:last-child{display:none}}
.classes th,.matrix th{font-weight:400;max-width:220px;overflow-wrap:anywhere}.matrix{overflow-x:auto;font-size:13px}
.matrix table{border-collapse:collapse}.matrix td{min-width:28px;padding:3px;text-align:center;border:1px solid #e9ecef}
.matrix th{min-width:90px}.matrix tr:first-child th{min-width:0;padding:4px 0;text-align:center;vertical-align:bottom}
.matrix span{writing-mode:vertical-rl;rotate:180deg;max-height:160px;text-align:left}
.mistakes figure{vertical-align:top;max-width:100%;margin-right:12px;font-size:12px;overflow-wrap:anywhere}
"""


class ReportState(NamedTuple):
    """What the page shows beside the metrics and the pictures. Each start of a run stores it anew."""

    total_steps: int | None  # A run with a time budget knows it only at its end.
    overview: list[str]
    charts: Mapping[str, Chart] = {}  # These are for the method's own measures, by name.


def begin(run: Path, state: ReportState, crops: Image.Image | None) -> None:
    keep_state(run, state)
    _keep(run / _CROPS, crops)


def keep_state(run: Path, state: ReportState) -> None:
    write_atomically(run / STATE_FILE, json.dumps({"version": VERSION, **state._asdict()}))


def read_state(run: Path) -> ReportState:
    values = json.loads((run / STATE_FILE).read_bytes())
    if (version := values.pop("version")) > VERSION:
        raise FastloadError(f"{run / STATE_FILE} has version {version}. Upgrade fastload to read it.")
    own = {key: Chart(*fields) for key, fields in values.pop("charts", {}).items()}
    return ReportState(**values, charts=own)


def total_steps_of(run: Path) -> int | None:
    """A run's length. Releases before report.json stored it only in the page."""
    if (run / STATE_FILE).is_file():
        return read_state(run).total_steps
    path = run / "report.html"
    found = re.search(rb"<p>Step [\d,]+ of ([\d,]+)</p>", path.read_bytes()) if path.is_file() else None
    return int(found[1].replace(b",", b"")) if found else None


def keep_picture(run: Path, step: int, picture: Image.Image) -> None:
    """The report shows what the model saw at step 0, and at its latest evaluation."""
    _keep(run / (_LATEST_PICTURE if step else _FIRST_PICTURE), picture)


def keep_findings(run: Path, html: str | None) -> None:
    """The report shows those of the best step."""
    if html is None:
        (run / _FINDINGS).unlink(missing_ok=True)
    else:
        (run / _FINDINGS).parent.mkdir(exist_ok=True)
        write_atomically(run / _FINDINGS, html.encode())


def _keep(path: Path, picture: Image.Image | None) -> None:
    if picture is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, pages.as_jpeg(picture))


def write(run: Path, state: ReportState, lines: Sequence[Line], failure: Sequence[str] = ()) -> None:
    names = _FIRST_PICTURE, _LATEST_PICTURE, _CROPS, _FINDINGS
    kept = {name: (run / name).read_bytes() for name in names if (run / name).exists()}
    write_atomically(run / "report.html", page(str(run), state, lines, kept, failure))


def page(
    title: str, state: ReportState, lines: Sequence[Line], kept: Mapping[str, bytes], failure: Sequence[str] = ()
) -> str:
    """`kept` has the files of pictures/."""
    step, total = lines[-1]["step"] if lines else 0, state.total_steps
    advice = "".join(
        f"<li>Step {line['step']:,}: {escape(text)}</li>" for line in lines for text in line.get("advice", ())
    )
    drawn = "".join(charts.draw(chart, keys, lines) for chart, keys in _charts(lines, state.charts).items())
    verdict = metrics.latest_verdict(lines)
    reason, overview = ("\n".join(map(pages.as_text, texts)) for texts in (failure, state.overview))
    crops = pages.data_url(kept[_CROPS]) if _CROPS in kept else ""
    body = [
        f"<h2>The run failed</h2><pre class=failure>{reason}</pre>" if failure else "",
        f"<p class=verdict>{escape(verdict)}</p>" if verdict else "",
        f"<p>Step {step:,}{f' of {total:,}' if total else ''}</p><pre>{overview}</pre>",
        f"<h2>Advice</h2>{f'<ul>{advice}</ul>' if advice else '<p>None.</p>'}<div class=charts>{drawn}</div>",
        kept.get(_FINDINGS, b"").decode(),
        _what_the_model_sees(kept, lines),
        _time_split(lines),
        f'<h2>Images and their crops</h2><img alt="Images beside their crops" src="{crops}">' if crops else "",
    ]
    return pages.page(title, _STYLE, "".join(body), refreshes=(not total or step < total) and not failure)


def _what_the_model_sees(jpegs: Mapping[str, bytes], lines: Sequence[Line]) -> str:
    latest = max((line["step"] for line in lines if "effective_rank" in line), default=0)
    captions = {_FIRST_PICTURE: "At the start"} | ({_LATEST_PICTURE: f"At step {latest:,}"} if latest else {})
    figures = "".join(
        f'<figure><figcaption>{caption}</figcaption><img alt="What the model sees. {caption}" '
        f'src="{pages.data_url(jpegs[name])}"></figure>'
        for name, caption in captions.items()
        if name in jpegs
    )
    explanation = (
        "Each row has an image and, at its end, the images nearest to it. In between, similar colours mark patches "
        "with similar features, and bright patches are those that a ViT attends to."
    )
    return f"<h2>What the model sees</h2><p>{explanation}</p>{figures}" if figures else ""


def _charts(lines: Sequence[Line], own: Mapping[str, Chart]) -> dict[Chart, list[str]]:
    """The keys that each chart shows. Each of a method's own measures gets a chart."""
    keys = dict.fromkeys(
        key
        for line in lines
        for key, value in line.items()
        if not key.startswith("grad_norm_") and not isinstance(value, list | dict)
    )
    measure = next(filter(None, map(measure_in, reversed(lines))), "knn_top1")
    of_measure = ("knn_",) if measure == "knn_top1" else (measure, "top5", "balanced_top1")
    judging = [key for key in keys if key.startswith(of_measure)]
    others = [key for key in keys if key in _CHARTS or key not in {"loss", *judging, *metrics.TRAINER_KEYS}]
    named = {Chart("Loss"): ["loss"], Chart(_TITLES.get(measure, MEASURES[measure]), in_percent=True): judging}
    return named | {_CHARTS.get(key) or own.get(key) or Chart(key): [key] for key in others}


def _time_split(lines: Sequence[Line]) -> str:
    recent = [line for line in lines[-20:] if "rank_data_wait" in line]
    recent = [line for line in recent if line["world_size"] == recent[-1]["world_size"]]
    rows = ""
    for rank in range(recent[-1]["world_size"] if recent else 0):
        shares = [
            sum(line[f"rank_{kind}"][rank] for line in recent) / len(recent)
            for kind in ("compute", "data_wait", "communication")
        ]
        bar = "".join(
            f'<i style="width:{share:.1%};background:{colour}"></i>'
            for share, colour in zip(shares, charts.COLOURS, strict=False)
        )
        rows += f"<tr><td>{rank}{''.join(f'<td>{share:.0%}' for share in shares)}<td><div class=bar>{bar}</div>"
    kinds = zip(("compute", "data wait", "communication"), charts.COLOURS, strict=False)
    heading = "".join(f'<th style="color:{colour}">{kind}' for kind, colour in kinds)
    return f"<h2>Where each rank's time goes</h2><table class=ranks><tr><th>rank{heading}{rows}</table>" if rows else ""
