"""report.html: one file with no script and no outside resource."""

import base64
import io
import math
import re
from collections.abc import Sequence
from html import escape, unescape
from pathlib import Path

from PIL import Image

from fastload.files import write_atomically
from fastload.runs import metrics
from fastload.runs.metrics import Line
from fastload.terminal import printable

_COLOURS = ("#1971c2", "#e8590c", "#2f9e44", "#9c36b5", "#868e96")
_TITLES = {
    "images_per_s": "Samples per second, all ranks",
    "mfu": "MFU: the share of the GPUs' peak arithmetic",
    "network_wait": "Time spent waiting for the network",
    "effective_rank": "Effective rank of the features",
    "teacher_entropy": "Teacher entropy, nats",
    "prototypes_used": "Prototypes in use, per micro-batch",
}
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MOST_POINTS = 400, 200, 46, 22, 400
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:1280px;margin:24px auto;padding:0 16px;color:#212529;background:#fff}
h1{font-size:22px;margin-bottom:0;overflow-wrap:anywhere}h2{font-size:15px;margin:20px 0 4px}
pre{background:#f1f3f5;padding:10px;white-space:pre-wrap;overflow-wrap:anywhere;font-size:13px}img{max-width:100%}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(330px,1fr));gap:0 24px}
svg text{font-size:11px;fill:#495057}small{margin-right:10px;white-space:nowrap}li,.failure{color:#9a3412}
td,th{padding:2px 16px 2px 0;text-align:right}.bar{display:flex;width:min(360px,30vw);height:12px}
"""


def encode_picture(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_report(
    run: Path, lines: Sequence[Line], total_steps: int, overview: str, crops: str, failure: str = ""
) -> None:
    """`crops` is from `encode_picture`, or empty."""
    step = lines[-1]["step"] if lines else 0
    advice = "".join(
        f"<li>Step {line['step']:,}: {escape(text)}</li>" for line in lines for text in line.get("advice", ())
    )
    charts = "".join(_chart(title, keys, lines) for title, keys in _charts(lines).items())
    refresh = '<meta http-equiv="refresh" content="60">' if step < total_steps and not failure else ""
    failed = f"<h2>The run failed</h2><pre class=failure>{escape(failure)}</pre>" if failure else ""
    sheet = f'<h2>Images and their crops</h2><img alt="Images beside their crops" src="{crops}">' if crops else ""
    write_atomically(
        run / "report.html",
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width">{refresh}'
        f"<title>{escape(printable(run.absolute().name))}</title><style>{_STYLE}</style><h1>{escape(printable(run))}</h1>{failed}"
        f"<p>Step {step:,} of {total_steps:,}</p><pre>{escape(overview)}</pre>"
        f"<h2>Advice</h2>{f'<ul>{advice}</ul>' if advice else '<p>None.</p>'}<div class=charts>{charts}</div>"
        f"{_time_split(lines)}{sheet}</html>",
    )


def record_failure(run: Path, lines: Sequence[str]) -> None:
    """Rewrites the report with the reason and the last metrics. The ranks are gone, so the old page gives the rest."""
    page = (run / "report.html").read_text(encoding="utf-8")
    if found := re.search(r"<p>Step [\d,]+ of ([\d,]+)</p><pre>(.*?)</pre>", page, re.DOTALL):
        crops = re.search(r'<img [^>]*src="(.*?)"', page)
        total_steps, failure = int(found[1].replace(",", "")), "\n".join(map(printable, lines))
        write_report(run, metrics.read(run), total_steps, unescape(found[2]), crops[1] if crops else "", failure)


def _charts(lines: Sequence[Line]) -> dict[str, list[str]]:
    """The keys that each chart shows, by its title. Each of a method's own measures gets a chart."""
    keys = dict.fromkeys(key for line in lines for key in line if not key.startswith("grad_norm_"))
    accuracies = [key for key in keys if key.startswith("knn_")]
    others = [key for key in keys if key in _TITLES or key not in {"loss", *accuracies, *metrics.TRAINER_KEYS}]
    return {"Loss": ["loss"], "k-NN accuracy": accuracies} | {_TITLES.get(key, key): [key] for key in others}


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    rough = (high - low or abs(high) or 1) / 4
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _chart(title: str, keys: Sequence[str], lines: Sequence[Line]) -> str:
    series = {
        key: [
            (line["step"], line[key])
            for line in lines
            if math.isfinite(math.nan if line.get(key) is None else line[key])
        ]
        for key in keys
    }
    series = {key: points[:: -(len(points) // _MOST_POINTS + 1)][::-1] for key, points in series.items() if points}
    if not series:
        return ""
    values = [value for points in series.values() for _, value in points]
    xs, ys = (
        _ticks(0, max(lines[-1]["step"], 4)),
        _ticks(0 if keys[0] in ("images_per_s", "mfu", "network_wait") else min(values), max(values)),
    )

    def place(step: float, value: float) -> tuple[float, float]:
        x = _LEFT + (_WIDTH - _LEFT - 24) * step / xs[-1]
        return round(x, 1), round(8 + (_HEIGHT - _BOTTOM - 8) * (ys[-1] - value) / (ys[-1] - ys[0]), 1)

    def label(value: float) -> str:
        return (
            f"{100 * value:.4g}%"
            if keys[0].startswith(("knn", "mfu", "network_wait"))
            else f"{value:,.0f}"
            if abs(value) >= 1000
            else f"{value:.4g}"
        )

    parts = [f'<text x="{place(x, ys[0])[0]}" y="{_HEIGHT - 6}" text-anchor="middle">{x:,.0f}</text>' for x in xs]
    for value in ys:
        y = place(0, value)[1]
        parts.append(f'<path d="M{_LEFT} {y}H{_WIDTH - 24}" stroke="#e9ecef"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y + 4}" text-anchor="end">{label(value)}</text>')
    legend = ""
    for colour, (key, points) in zip(_COLOURS, series.items(), strict=False):
        path = " ".join("{} {}".format(*place(*point)) for point in [points[0], *points])
        parts.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="1.6" stroke-linecap="round"/>')
        legend += f'<small style="color:{colour}">{escape(key)} {label(points[-1][1])}</small> '
    return (
        f'<div><h2>{escape(title)}</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}">{"".join(parts)}</svg>{legend}</div>'
    )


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
            for share, colour in zip(shares, _COLOURS, strict=False)
        )
        rows += f"<tr><td>{rank}{''.join(f'<td>{share:.0%}' for share in shares)}<td><div class=bar>{bar}</div>"
    kinds = zip(("compute", "data wait", "communication"), _COLOURS, strict=False)
    heading = "".join(f'<th style="color:{colour}">{kind}' for kind, colour in kinds)
    return f"<h2>Where each rank's time goes</h2><table><tr><th>rank{heading}{rows}</table>" if rows else ""
