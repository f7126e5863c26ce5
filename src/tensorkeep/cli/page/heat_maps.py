"""Draws the norms and their changes: pictures with a pixel for each cell, beside labels that are text."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.image import imsave

from tensorkeep.cli.output import counted
from tensorkeep.cli.page.findings import Findings
from tensorkeep.cli.page.grids import Grid
from tensorkeep.cli.page.markup import heading, id_of, legend, note, picture, text
from tensorkeep.cli.page.rows import Row
from tensorkeep.tree.dtypes import Array

# The colours of changes are spaced evenly over these factors, since both 1% and 1000 times can be news.
_FACTORS = (1, 1.01, 1.1, 2, 10, 1000)
_CHANGE_LABELS = ("/1000", "/10", "/2", "-9%", "-1%", "0", "+1%", "+10%", "2x", "10x", "1000x")
_BAD, _ZERO, _NO_VALUE = (0, 0, 0, 255), (255, 255, 255, 255), (0, 0, 0, 0)
_AXIS_CHARACTERS = 36  # that fit along a map, with room between the labels


def heat_maps(found: Findings, sections: dict[str, list[Row]]) -> str:
    """Returns the sections of the heat maps."""
    if not sections:
        return f"{heading('Norms')}{note('No tensor of floats was read, so there are no norms to draw.')}"
    grid = found.norms.grid(found.health.steps)
    width = min(max(len(row.label) for rows in sections.values() for row in rows) + 9, 72)
    first_bad = set(found.first_bad_keys)
    parts: list[str] = []
    for title, rows in sections.items():
        merged = grid.merged([found.norms.rows[key] for key in row.keys] for row in rows)
        labels = (_label(row, anchor_of(title, n), first_bad) for n, row in enumerate(rows))
        parts.append(
            f"{heading(title)}{_explanation(found, rows, is_first=not parts)}"
            f'<div class="maps" style="--label:{width}ch;--rows:{len(rows)}">'
            f"{_maps(merged, _axis(found), ''.join(labels))}</div>"
        )
    return "".join(parts)


def anchor_of(title: str, number: int) -> str:
    """Returns the id of the list of a row's keys."""
    return f"{id_of(title)}-{number}"


def _explanation(found: Findings, rows: list[Row], is_first: bool) -> str:
    count, sentences = sum(len(row.keys) for row in rows), []
    if count > len(rows):
        sentences.append(f"{count:,} tensors are grouped into {len(rows)} rows; a label leads to its keys.")
    if (per_column := found.norms.steps_per_column) > 1:
        sentences.append(f"{len(found.steps):,} steps are grouped, {per_column} to a column.")
    if sentences:
        sentences.append("A cell has the largest norm and the strongest change in its group.")
    if count == len(rows):
        sentences.insert(0, f"{counted(count, 'tensor')}.")
    if is_first:
        sentences.append("An optimizer's state is told from the weights by its keys.")
        if any(each.not_finite and not each.bad_keys for each in found.health.steps):
            sentences.append("A tensor that is not bad, such as a mask, has the norm of its finite values.")
        if any(each.state == "abandoned" for each in found.others):
            sentences.append("Abandoned steps are left out; name their folders to see them.")
    signs = [
        ("#000", "■", "NaN or infinite"),
        ("#777", "□", "norm of zero"),
        ("#999", "▨", "no value, or a damaged step"),
        ("#b34700", "►", "went bad first"),
    ]
    return note(" ".join(sentences)) + legend(signs)


def _label(row: Row, anchor: str, first_bad: set[str]) -> str:
    label = text(row.label)
    if row.keys[1:]:
        label = f'<a href="#{anchor}">{label}</a> ({len(row.keys):,})'
    kind = "" if first_bad.isdisjoint(row.keys) else ' class="first"'
    return f'<li{kind} title="{text(row.label)}"><span><bdi dir="ltr">{label}</bdi></span></li>'


def _maps(grid: Grid, axis: str, labels: str) -> str:
    low, high = _range_of(np.where(grid.bad, np.nan, grid.norms))
    norms = _norm_colours((grid.norms - low) / (high - low))
    norms[np.isneginf(grid.norms)] = _ZERO
    sizes = np.interp(np.abs(grid.changes), np.log10(_FACTORS), np.linspace(0, 1, len(_FACTORS)))
    changes = _change_colours(0.5 + np.sign(grid.changes) * sizes / 2)
    for colours, values in ((norms, grid.norms), (changes, grid.changes)):
        colours[np.isnan(values)] = _NO_VALUE
        colours[grid.bad] = _BAD
    ticks = [f"{10 ** float(each):.3g}" for each in np.linspace(low, high, 5)]
    ramp = np.linspace(0, 1, 128)[None]
    norm_bar = _bar(_norm_colours(ramp), [f"≤{ticks[0]}", *ticks[1:-1], f"≥{ticks[-1]}"])
    change_bar = _bar(_change_colours(ramp), _CHANGE_LABELS)
    return (
        f'<div class="head"><div class="corner">step</div><div><h3>Norm</h3>{norm_bar}{axis}</div>'
        f"<div><h3>Change since the step before</h3>{change_bar}{axis}</div></div>"
        f'<div class="cells"><ol>{labels}</ol>{_png(norms, "Norms")}{_png(changes, "Changes")}</div>'
    )


def _range_of(norms: Array) -> tuple[float, float]:
    """Returns the ends of the scale. It stays near the rows' usual norms, or one explosion would fill it."""
    rows = [finite for row in norms if (finite := row[np.isfinite(row)]).size]
    if not rows:
        return -1, 1
    usual = [np.quantile(row, 0.5, method="lower") for row in rows]
    low = max(min(map(np.min, rows)), min(usual) - 1)
    high = min(max(map(np.max, rows)), max(usual) + 1)
    margin = 0.1 if high - low < 0.05 else 0
    return min(float(low) - margin, 307), min(float(high) + margin, 308)


# Both leave out the darkest colours, so that black stands alone for every kind of colour vision.
def _norm_colours(shares: Array) -> Array:
    return np.array(colormaps["viridis"](0.25 + 0.75 * np.clip(shares, 0, 1), bytes=True))


def _change_colours(shares: Array) -> Array:
    return np.array(colormaps["RdBu_r"](0.1 + 0.8 * shares, bytes=True))


def _png(colours: Array, description: str) -> str:
    imsave(file := io.BytesIO(), colours, format="png", origin="upper", metadata={"Software": None})  # type: ignore[dict-item]
    return picture(file.getvalue(), "png", description)


def _bar(colours: Array, labels: Sequence[str]) -> str:
    places = np.linspace(0, 1, len(labels)).tolist()
    return f'<div class="bar">{_png(colours, "Scale")}{_ticks(dict(zip(places, labels, strict=True)))}</div>'


def _axis(found: Findings) -> str:
    """Labels columns with their first steps, evenly, and so that the first bad one is among them."""
    per_column, bad = found.norms.steps_per_column, found.health.first_with_bad_keys
    steps = [each.step for each in found.health.steps]
    labels = list(map(str, steps[::per_column]))
    stride = math.ceil(len(labels) / max(_AXIS_CHARACTERS // max(3, *map(len, labels)), 1))
    chosen = range((steps.index(bad.step) // per_column if bad else 0) % stride, len(labels), stride)
    return f'<div class="axis">{_ticks({(at + 0.5) / len(labels): labels[at] for at in chosen})}</div>'


def _ticks(labels: dict[float, str]) -> str:
    return "".join(f'<span style="left:{share:.2%}">{label}</span>' for share, label in labels.items())
