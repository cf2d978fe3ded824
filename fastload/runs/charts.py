"""Line charts of a run's metrics, as SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from fastload.runs.metrics import Line

COLOURS = ("#1971c2", "#e8590c", "#2f9e44", "#9c36b5", "#868e96")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MOST_POINTS = 400, 200, 46, 22, 400
_LEAST_SPAN = 0.05  # An axis spans at least this share of its largest value.


class Chart(NamedTuple):
    title: str
    from_zero: bool = False  # If false, the axis spans only the values.
    in_percent: bool = False


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    rough = (high - low or abs(high) or 1) / 4
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _range_of(chart: Chart, values: Sequence[float]) -> tuple[float, float]:
    """Values that hardly differ get a range that is wide enough to show them as the flat line that they are."""
    low, high = 0 if chart.from_zero else min(values), max(values)
    lacking = max(_LEAST_SPAN * max(abs(low), abs(high)) - (high - low), 0)
    return low - lacking, high


def draw(chart: Chart, keys: Sequence[str], lines: Sequence[Line]) -> str:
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
    xs, ys = _ticks(0, max(lines[-1]["step"], 4)), _ticks(*_range_of(chart, values))

    def place(step: float, value: float) -> tuple[float, float]:
        x = _LEFT + (_WIDTH - _LEFT - 24) * step / xs[-1]
        return round(x, 1), round(8 + (_HEIGHT - _BOTTOM - 8) * (ys[-1] - value) / (ys[-1] - ys[0]), 1)

    def label(value: float) -> str:
        if chart.in_percent:
            return f"{100 * value:.4g}%"
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"

    parts = [f'<text x="{place(x, ys[0])[0]}" y="{_HEIGHT - 6}" text-anchor="middle">{x:,.0f}</text>' for x in xs]
    for value in ys:
        y = place(0, value)[1]
        parts.append(f'<path d="M{_LEFT} {y}H{_WIDTH - 24}" stroke="#e9ecef"/>')
        parts.append(f'<text x="{_LEFT - 5}" y="{y + 4}" text-anchor="end">{label(value)}</text>')
    legend = ""
    for colour, (key, points) in zip(COLOURS, series.items(), strict=False):
        path = " ".join("{} {}".format(*place(*point)) for point in [points[0], *points])
        parts.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="1.6" stroke-linecap="round"/>')
        legend += f'<small style="color:{colour}">{escape(key)} {label(points[-1][1])}</small> '
    return (
        f'<div><h2>{escape(chart.title)}</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(chart.title)}">{"".join(parts)}</svg>{legend}</div>'
    )
