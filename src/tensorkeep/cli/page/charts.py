"""Draws the metrics' curves, with the run's saves, resumes and rollbacks."""

from __future__ import annotations

import io
from itertools import islice

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from tensorkeep.cli.page.curves import Curve
from tensorkeep.cli.page.findings import Findings
from tensorkeep.cli.page.markup import heading, legend, note, picture, text
from tensorkeep.tree.dtypes import Array

MOST_CHARTS = 24
_MOST_MARKS = 200  # of one kind, across a chart
_STRETCHES = 400  # of a long line, each of which keeps its lowest and its highest point
_MOST_BRANCHES = 20
_FAR = 1000  # A value that is this many times the usual ones would flatten them, even on a log scale.
_LARGEST = 1e100  # The axes' own arithmetic overflows near the end of the floats.

# From the palette of Okabe and Ito. Each meaning also has a shape of its own.
_LINE, _FAINT, _BAD, _RESUME, _ROLLBACK, _SAVE = "#0072b2", "#aaa", "#d55e00", "#009e73", "#a8477d", "#444"


def charts(found: Findings) -> str:
    """Returns the section of the metrics."""
    if not found.curves:
        hint = "No metrics were saved or logged. Pass metrics={'loss': ...} to the manager's save."
        return heading("Metrics") + note(hint)
    drawn = dict(islice(found.curves.items(), MOST_CHARTS))
    with matplotlib.style.context("default"):  # A user's own settings may ask for LaTeX, or for white text.
        figures = [
            f"<figure><figcaption>{text(name)}</figcaption>"
            f"{picture(_chart(curve, found, len(drawn) == 1), 'svg+xml', f'{name} over the steps')}</figure>"
            for name, curve in drawn.items()
        ]
    signs = [
        (_SAVE, "╹", "save"),
        (_RESUME, "┊", "resume"),
        (_ROLLBACK, "←", "rollback"),
        (_FAINT, "╍╍", "abandoned"),
        (_BAD, "│", "first bad step"),
        (_BAD, "✕", "NaN or infinite"),
        (_BAD, "▲", "off the scale"),
    ]
    section = f'{heading("Metrics")}{legend(signs)}<div class="charts">{"".join(figures)}</div>'
    if rest := list(found.curves)[MOST_CHARTS:]:
        section += note(f"Only {MOST_CHARTS} metrics are drawn. These are not: {', '.join(rest)}")
    if any(each.logged.shape[1] + each.saved.shape[1] > 2 * _STRETCHES for each in drawn.values()):
        section += note(f"A long curve has the lowest and the highest point of each of {_STRETCHES} parts.")
    if any(len(each.abandoned) > _MOST_BRANCHES for each in drawn.values()):
        section += note(f"Only the latest {_MOST_BRANCHES} stretches of abandoned steps are drawn.")
    return section


def _chart(curve: Curve, found: Findings, is_wide: bool) -> bytes:
    figure = Figure(figsize=(12.4 if is_wide else 6.1, 2.5), layout="constrained")
    axes = figure.add_subplot()
    abandoned = curve.abandoned[-_MOST_BRANCHES:]
    limit = _scale(axes, [curve.logged, curve.saved, *abandoned])
    for line in abandoned:
        _plot(axes, line, limit, is_abandoned=True)
    _plot(axes, curve.logged, limit)
    _plot(axes, curve.saved, limit, is_joined=not curve.logged.size)
    _mark_events(axes, found)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eee")
    axes.tick_params(labelsize=9)
    axes.set_xlabel("step", fontsize=9, labelpad=1)
    axes.xaxis.set_major_locator(
        MaxNLocator(12 if is_wide else 6, steps=[1, 2, 5], integer=True, min_n_ticks=1)
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:.0f}"))
    figure.savefig(file := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date"]))
    return file.getvalue()


def _scale(axes: Axes, lines: list[Array]) -> float:
    """Chooses the kind of scale, and returns the magnitude beyond which a value is off it."""
    values = np.concatenate([line[1] for line in lines])
    values = values[np.abs(values) <= _LARGEST]
    if not values.size:
        axes.set_yticks([])
        return _LARGEST
    usual = max(float(np.quantile(np.abs(values), 0.75, method="lower")), abs(values[0]))
    limit = _FAR * usual or _LARGEST
    values = values[np.abs(values) <= limit]
    if values.min() > 1 / _LARGEST and values.max() > 20 * values.min():
        axes.set_yscale("log")
        if values.max() < 300 * values.min():
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_ymargin(0.15)  # This leaves room for the marks at the edges.
    return limit


def _plot(axes: Axes, line: Array, limit: float, is_abandoned: bool = False, is_joined: bool = True) -> None:
    steps, values = line
    is_finite, is_shown = np.isfinite(values), np.abs(values) <= limit
    if is_shown.any() and (is_joined or len(steps) <= _MOST_MARKS):
        axes.plot(
            *_thinned(steps, np.where(is_shown, values, np.nan)),
            color=_FAINT if is_abandoned else _LINE,
            linestyle="none" if not is_joined else "--" if is_abandoned else "-",
            linewidth=1.3,
            marker="o" if is_shown.sum() <= _MOST_MARKS // 2 or not is_joined else "",
            markersize=3.5,
        )
    colour = _FAINT if is_abandoned else _BAD
    _marks(axes, steps[~is_finite], 0.97, "x", colour)
    _marks(axes, steps[is_finite & (values > limit)], 0.97, "^", colour)
    _marks(axes, steps[is_finite & (values < -limit)], 0.06, "v", colour)


def _thinned(steps: Array, values: Array) -> tuple[Array, Array]:
    """Returns few enough points to draw, among which are all spikes and gaps."""
    if len(steps) <= 2 * _STRETCHES:
        return steps, values
    kept = {0, len(steps) - 1}
    for part in np.array_split(np.arange(len(steps)), _STRETCHES):
        is_gap = np.isnan(values[part])
        kept.update(part[is_gap][:1])
        if (shown := part[~is_gap]).size:
            kept.update(shown[[values[shown].argmin(), values[shown].argmax()]])
    return steps[sorted(kept)], values[sorted(kept)]


def _spaced(steps: Array) -> Array:
    """Leaves out the steps whose marks would lie on top of an earlier one's."""
    if len(steps) <= _MOST_MARKS:
        return steps
    places = (steps - steps.min()) // (np.ptp(steps) / _MOST_MARKS or 1)
    return steps[np.unique(places, return_index=True)[1]]


def _marks(axes: Axes, steps: Array, height: float, marker: str, colour: str) -> None:
    """Marks steps at a fixed share of the chart's height."""
    if (steps := _spaced(steps)).size:
        heights, where = np.full(len(steps), height), axes.get_xaxis_transform()
        axes.plot(steps, heights, marker, color=colour, markeredgewidth=1.4, transform=where)


def _mark_events(axes: Axes, found: Findings) -> None:
    _marks(axes, np.array([each.step for each in found.steps], float), 0.02, "|", _SAVE)
    for step in set(found.events.resumes):
        axes.axvline(step, color=_RESUME, linestyle=":", linewidth=1.5)
    where = axes.get_xaxis_transform()
    for number, (before, to) in enumerate(found.events.rollbacks):
        height = 0.88 - 0.06 * (number % 4)
        axes.plot([before, to], [height, height], color=_ROLLBACK, linewidth=1.2, transform=where)
        _marks(axes, np.array([to], float), height, "<" if to <= before else ">", _ROLLBACK)
    if bad := found.health.first_bad:
        axes.axvline(bad.step, color=_BAD, linewidth=1)
