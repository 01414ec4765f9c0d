"""Time per run, as SVG. Both axes are logarithmic where their range asks for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.markup import Html, tag
from magpy_nb.report.events import Sample

WIDTH, HEIGHT = 440, 170
LEFT, RIGHT, TOP, BOTTOM = 56, 430, 10, 146
LINEAR_RUNS = 60


def chart(title: str, samples: Sequence[Sample], plain_seconds: float | None) -> Html:
    """`plain_seconds` is drawn as a dashed line."""
    times = [max(seconds, 1e-7) for seconds in (*(s.seconds for s in samples), plain_seconds or 0)]
    times = times if plain_seconds else times[:-1]
    low, high = min(times) / 1.5, max(times) * 1.5
    first, last = samples[0].run, max(samples[-1].run, samples[0].run + 1)
    is_long = last - first > LINEAR_RUNS
    x = _scale(first, last, LEFT + 8, RIGHT - 8, math.log if is_long else float)
    y = _scale(low, high, BOTTOM, TOP, math.log)

    parts = []
    for seconds in _round_numbers(low, high):
        parts += [
            _line(y(seconds), stroke="#8883"),
            _label(markup.duration(seconds), LEFT - 6, y(seconds) + 4, "end"),
        ]
    runs = (
        _round_numbers(first, last) if is_long else range(first, last + 1, (last - first) // 8 + 1)
    )
    parts += [_label(f"{run:,.0f}", x(run), BOTTOM + 16, "middle") for run in runs]
    parts.append(_label("run", LEFT - 6, BOTTOM + 16, "end"))
    if plain_seconds:
        parts.append(_line(y(plain_seconds), stroke=markup.GREY, stroke_dasharray="5 4"))
    for sample, seconds in zip(samples, times, strict=False):
        colour, tier = markup.TIERS[sample.tier]
        hover = tag("title", f"run {sample.run:,}: {markup.duration(seconds)}, {tier}")
        place = {"cx": f"{x(sample.run):.1f}", "cy": f"{y(seconds):.1f}"}
        parts.append(tag("circle", hover, **place, r=2 if is_long else 3.5, fill=colour))
    style = f"{markup.MONOSPACE}; white-space: nowrap; overflow: hidden; text-overflow: ellipsis"
    picture = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    size = f"width: {WIDTH}px; max-width: 100%"
    return tag("div", tag("div", title, style=style), picture, style=size)


def _scale(
    low: float, high: float, start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    return lambda value: (
        start + (end - start) * (warp(value) - warp(low)) / (warp(high) - warp(low))
    )


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1,) if high / low > 100 else (1, 2, 5)
    return [n for power in powers for step in steps if low <= (n := step * 10.0**power) <= high]


def _line(y: float, **stroke: str) -> Html:
    return tag("line", x1=LEFT, x2=RIGHT, y1=f"{y:.1f}", y2=f"{y:.1f}", **stroke)


def _label(text: str, x: float, y: float, anchor: str) -> Html:
    look = {"fill": "currentColor", "opacity": 0.7, "font_size": 11, "text_anchor": anchor}
    return tag("text", text, x=f"{x:.1f}", y=f"{y:.1f}", **look)
