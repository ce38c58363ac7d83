"""A report as one HTML page. Every name passes through `escape`."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from string import Template

from fxq.analysis.advice import Point
from fxq.analysis.findings import Histogram, LayerReport

_WIDTH, _HEIGHT, _MARGIN = 1000, 220, 34
_HIGHEST_DRAWN = 80.0  # dB
_MOST_HISTOGRAM_HEIGHT = 28


def render(
    title: str,
    verdict: str,
    layers: list[LayerReport],
    curve: Sequence[Point],
    remedy: str,
    stayed_float: dict[str, list[str]],
    fused: list[str],
) -> str:
    advice = f"<p>For more accuracy, or let <code>min_sqnr=</code> choose:</p><pre>{escape(remedy)}</pre>"
    return Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).substitute(
        title=escape(title),
        verdict=escape(verdict),
        advice=advice if remedy else "",
        chart=_chart(sorted(layers, key=lambda layer: layer.position)),
        curves=_curve(curve, "latency", "of float's latency") + _curve(curve, "megabytes", "MB"),
        rows="\n".join(map(_row, layers)),
        stayed_float=_items(f"{name}: {reason}" for reason, names in stayed_float.items() for name in names),
        fused=_items(fused),
    )


def _items(texts: Iterable[str]) -> str:
    return "".join(f"<li>{escape(text)}</li>" for text in texts) or "<li>Nothing.</li>"


def _chart(layers: list[LayerReport]) -> str:
    """Errors point up: the taller a bar, the worse its layer."""
    levels = [error.sqnr for layer in layers for error in (layer.alone, layer.accumulated)]
    worst = 10 * math.floor(max(-20, min([*levels, _HIGHEST_DRAWN - 10])) / 10)
    step = (_WIDTH - 2 * _MARGIN) / max(1, len(layers))

    def height(sqnr: float) -> float:
        return 10 + (_HEIGHT - 30) * (min(max(sqnr, worst), _HIGHEST_DRAWN) - worst) / (_HIGHEST_DRAWN - worst)

    parts = [
        f'<path class="rule" d="M{_MARGIN + 8} {height(level):.1f}H{_WIDTH}"/>'
        f'<text y="{height(level) + 4:.1f}">{level} dB</text>'
        for level in range(worst, int(_HIGHEST_DRAWN) + 1, 10)
    ]
    for index, layer in enumerate(layers):
        left, top = 1.5 * _MARGIN + index * step, height(layer.alone.sqnr)
        parts.append(
            f'<rect class="{layer.blame}" x="{left:.1f}" y="{top:.1f}" width="{0.8 * step:.2f}" '
            f'height="{_HEIGHT - 20 - top:.1f}"><title>{escape(layer.name)}: {layer.alone.sqnr:.1f} dB</title></rect>'
        )
    points = " ".join(
        f"{1.5 * _MARGIN + (index + 0.4) * step:.1f},{height(layer.accumulated.sqnr):.1f}"
        for index, layer in enumerate(layers)
    )
    return f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}<polyline points="{points}"/></svg>'


def _curve(points: Sequence[Point], cost: str, unit: str) -> str:
    """Error against a cost. The first point is the model's."""
    pairs = [(x, min(point.sqnr, _HIGHEST_DRAWN)) for point in points if (x := getattr(point, cost)) is not None]
    if not pairs or not all(math.isfinite(sqnr) for _, sqnr in pairs):
        return ""
    (left, right), (worst, best) = ((min(axis), max(axis)) for axis in zip(*pairs, strict=True))
    width, bottom = _WIDTH // 2, _HEIGHT - 30
    places = [
        (
            2 * _MARGIN + (width - 3 * _MARGIN) * (x - left) / (right - left or 1),
            16 + (bottom - 16) * (sqnr - worst) / (best - worst or 1),
        )
        for x, sqnr in pairs
    ]
    line, (x, y) = " ".join(f"{x:.1f},{y:.1f}" for x, y in places), places[0]
    return (
        f'<svg class="chart curve" viewBox="0 0 {width} {_HEIGHT}"><polyline points="{line}"/>'
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5"/><text x="{x + 10:.1f}" y="{y:.1f}">this model</text>'
        f'<text y="20">{worst:.0f} dB</text><text y="{bottom + 4}">{best:.0f} dB</text>'
        f'<text x="{2 * _MARGIN}" y="{_HEIGHT - 8}">{left:.3g}</text>'
        f'<text x="{width - _MARGIN}" y="{_HEIGHT - 8}" text-anchor="end">{right:.3g} {escape(unit)}</text></svg>'
    )


def _row(layer: LayerReport) -> str:
    def number(value: float, spec: str) -> str:
        return f'<td data-value="{max(-1e30, min(value, 1e30))}">{value:{spec}}</td>'

    return (
        f'<tr>{number(layer.position, "d")}<td class="name">{escape(layer.name)}</td><td>{layer.kind}</td>'
        f"{number(layer.alone.sqnr, '.1f')}{number(layer.accumulated.sqnr, '.1f')}"
        f"{number(layer.accumulated.cosine, '.5f')}{number(layer.accumulated.mse, '.1e')}{number(layer.clipped, '.3%')}"
        f'<td class="{layer.blame}">{layer.blame}</td><td>{_bars(layer.input)}</td><td>{_bars(layer.weight)}</td></tr>'
    )


def _bars(histogram: Histogram | None) -> str:
    """Counts are drawn on a logarithmic scale, so that a lone outlier shows."""
    if histogram is None:
        return "float"
    left, right = min(histogram.low, histogram.range[0]), max(histogram.high, histogram.range[1])

    def across(value: float) -> float:
        return 140 * (value - left) / (right - left or 1)

    tallest, width = math.log2(1 + max(histogram.counts)) or 1, (histogram.high - histogram.low) / len(histogram.counts)
    tops = (_MOST_HISTOGRAM_HEIGHT * (1 - math.log2(1 + count) / tallest) for count in histogram.counts)
    outline = "".join(f"V{top:.0f}H{across(histogram.low + bin * width):.0f}" for bin, top in enumerate(tops, 1))
    first, last = histogram.range
    title = f"{histogram.format}: {first:.4g} to {last:.4g}; values from {histogram.low:.4g} to {histogram.high:.4g}"
    return (
        f'<svg width="140" height="{_MOST_HISTOGRAM_HEIGHT}"><title>{escape(title)}</title>'
        f'<rect x="{across(first):.0f}" width="{across(last) - across(first):.0f}" height="100%"/>'
        f'<path d="M{across(histogram.low):.0f} {_MOST_HISTOGRAM_HEIGHT}{outline}V{_MOST_HISTOGRAM_HEIGHT}z"/></svg>'
    )
