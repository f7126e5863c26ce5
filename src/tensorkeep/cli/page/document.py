"""Puts the page together. It loads nothing and runs nothing."""

from __future__ import annotations

from importlib.resources import files
from itertools import takewhile

from tensorkeep.cli.health import verdict_on
from tensorkeep.cli.output import counted
from tensorkeep.cli.page.charts import charts
from tensorkeep.cli.page.findings import Findings
from tensorkeep.cli.page.heat_maps import anchor_of, heat_maps
from tensorkeep.cli.page.markup import OPENING, id_of, note, text
from tensorkeep.cli.page.rows import Row, sections_of
from tensorkeep.cli.page.table import factor, table
from tensorkeep.errors import first_few

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_DAMAGES = 5


def page_of(found: Findings) -> str:
    """Returns the whole page."""
    title = text(found.paths[0] if len(found.paths) == 1 else counted(len(found.paths), "checkpoint"))
    style = files("tensorkeep.cli.page").joinpath("style.css").read_text("utf-8")
    sections = sections_of(found.norms.rows)
    links = (f'<a href="#{id_of(each)}">{each}</a>' for each in ("Metrics", *sections, "Steps"))
    parts = [
        OPENING,
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{style}</style></head><body>",
        f"<nav>{''.join(links)}</nav><h1>{title}</h1>",
        note(_summary(found)),
        _verdict(found),
        charts(found),
        heat_maps(found, sections),
        table(found),
        _grouped_keys(sections, set(found.first_bad_keys)),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _summary(found: Findings) -> str:
    steps, (resumes, rollbacks) = found.steps, found.events
    span = f"from {steps[0].step} to {steps[-1].step}" if steps[1:] else f"number {steps[0].step}"
    sentences = [
        f"{counted(len(steps), 'step')}, {span}, with {counted(len(found.norms.rows), 'float tensor')}."
    ]
    sentences += [f"Rolled back from step {before} to step {to}." for before, to in rollbacks[-5:]]
    if resumes:
        sentences.append(f"Resumed from step{'s' * (len(resumes) > 1)} {first_few(resumes, 12)}.")
    return " ".join(sentences)


def _verdict(found: Findings) -> str:
    lines = verdict_on(found.health)
    if (damaged := sum(bool(each.damage) for each in found.health.steps)) > _MOST_DAMAGES:
        lines[_MOST_DAMAGES:damaged] = [
            f"The table has {counted(damaged - _MOST_DAMAGES, 'more damaged step')}."
        ]
    # One NaN spreads to every layer within a step or two, so the save before it often says more.
    before = takewhile(lambda each: not each.bad_keys, found.health.steps)
    if found.first_bad_keys and (moved := [each for each in before if each.jumps]):
        jumps = ", ".join(map(factor, moved[-1].jumps))
        lines.append(f"Before the keys went bad, these norms jumped most in step {moved[-1].step}: {jumps}.")
    state = "good" if all(each.state == "good" for each in found.health.steps) else "bad"
    return f'<div class="verdict {state}">{"".join(f"<p>{text(line)}</p>" for line in lines)}</div>'


def _grouped_keys(sections: dict[str, list[Row]], first_bad: set[str]) -> str:
    """Lists the keys that have no row of their own. They are not folded away, so any browser finds them."""
    groups = [
        f'<dt id="{anchor_of(title, number)}">{text(row.label)}</dt><dd>'
        + "\n".join(f"<mark>{text(key)}</mark>" if key in first_bad else text(key) for key in row.keys)
        + "</dd>"
        for title, rows in sections.items()
        for number, row in enumerate(rows)
        if row.keys[1:]
    ]
    return f"<h2>Keys of the grouped rows</h2><dl>{''.join(groups)}</dl>" if groups else ""
