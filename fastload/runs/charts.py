"""Line charts of runs' metrics, as SVG."""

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


class Curve(NamedTuple):
    name: str  # A curve without a name has no entry in the legend.
    colour: str
    points: Sequence[tuple[float, float]]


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


def points_of(key: str, lines: Sequence[Line], along: str = "step") -> list[tuple[float, float]]:
    """The finite values, thinned out to what a chart can show. The last always stays."""
    points = [(line[along], line[key]) for line in lines if line.get(key) is not None and math.isfinite(line[key])]
    return points[:: -(len(points) // _MOST_POINTS + 1)][::-1]


def draw(chart: Chart, keys: Sequence[str], lines: Sequence[Line]) -> str:
    """Draws several measures of one run."""
    series = {key: points for key in keys if (points := points_of(key, lines))}
    curves = [Curve(key, colour, points) for colour, (key, points) in zip(COLOURS, series.items(), strict=False)]
    return overlay(chart, curves, lines[-1]["step"]) if curves else ""


def overlay(chart: Chart, curves: Sequence[Curve], end: float) -> str:
    """The horizontal axis goes from 0 to at least `end`. The first curve lies on top."""
    values = [value for curve in curves for _, value in curve.points]
    xs, ys = _ticks(0, max(end, 4)), _ticks(*_range_of(chart, values))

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
    for _, colour, points in reversed(curves):
        path = " ".join("{} {}".format(*place(*point)) for point in [points[0], *points])
        width = 1.6 if len(points) > 1 else 5  # A lone point is drawn as a dot.
        parts.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="{width}" stroke-linecap="round"/>')
    legend = "".join(
        f'<small style="color:{colour}">{escape(name)} {label(points[-1][1])}</small> '
        for name, colour, points in curves
        if name
    )
    return (
        f'<div><h2>{escape(chart.title)}</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(chart.title)}">{"".join(parts)}</svg>{legend}</div>'
    )
