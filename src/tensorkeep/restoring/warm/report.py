"""The report of a warm start."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorkeep.errors import first_few, printable
from tensorkeep.objects.savers import unused_entries
from tensorkeep.restoring.status import KeyReport, Status
from tensorkeep.restoring.warm.plan import WarmPlan
from tensorkeep.restoring.warm.suggestions import suggestions
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.tree.nodes import Tree, edges, root_key

logger = logging.getLogger("tensorkeep")

_MARK = "*INIT_FROM_CKPT*"
_MOST_LISTED = 100


class Row(NamedTuple):
    """One tensor's line of the report."""

    key: str
    shape: tuple[int, ...] | None
    is_loaded: bool
    owner: object  # It is the same for all keys of a tie.
    is_optional: bool = False  # It would not be missed, as inside an open place.

    def __str__(self) -> str:
        return f"name = {printable(self.key)}, shape = {self.shape}" + (
            f", {_MARK}" if self.is_loaded else ""
        )


class WarmReport:
    """What a warm start loads, skips and casts, with hints if that is little.

    `stored` is the source's own tree, before any `assignment_map`. `misses` are from `near_misses`.
    """

    def __init__(self, plan: WarmPlan, stored: Tree, misses: dict[str, str], *, dry_run: bool) -> None:
        unused = unused_entries(stored, plan.sources_used, minds_savers=False)
        self.keys = KeyReport(
            plan.restored,
            plan.missing,
            [*plan.unused_items, *unused.values()],
            [*plan.skipped, *plan.partial, *misses],
            plan.messages.remarks,
            plan.trivial,
            list(stored.keys.values()),
        )
        rows = list(_rows(plan))
        distinct = list({row.owner: row for row in rows}.values())
        loaded = [row for row in distinct if row.is_loaded]
        self.rows = [row._replace(owner=None) for row in rows]  # The report must not keep the state alive.
        own = [row for row in distinct if not row.is_optional]
        found = sum(row.is_loaded for row in own)
        # A few large tensors, such as fused experts, may be most of a model.
        taken, wanted = _values([row for row in own if row.is_loaded]), _values(own)
        spare = sum(math.prod(entry.shape) for entry in unused if entry.shape is not None)
        lacks_values = 2 * taken <= wanted and wanted - taken <= spare
        self.is_poor = found < len(own) and (2 * found <= len(own) or lacks_values)
        self.hints = []
        if self.is_poor or misses:
            live = {row.key: row.shape for row in rows if not row.is_optional and not plan.skips(row.key)}
            shapes = {key: entry.shape for entry, key in stored.keys.items() if entry.is_tensor}
            matched = {row.key for row in rows if row.is_loaded or row.key in plan.skipped}
            self.hints = suggestions(live, shapes, matched, set(unused.values()))
        self.complaints = plan.skip.complaints()
        verb = "Would load" if dry_run else "Loaded"
        self._summary = [
            f"{verb} {len(loaded)} of {len(distinct)} tensors, with {_values(loaded) - plan.left_fresh:,} of "
            f"{_values(distinct):,} values.",
            *_listed("Cast", plan.casts),
            *_listed("Copied in part", plan.partial),
            *_listed("Skipped", plan.skipped | misses),
            *(
                [f"Unused ({len(self.keys.unused)}): {first_few(self.keys.unused, _MOST_LISTED)}."]
                if self.keys.unused
                else []
            ),
        ]

    def closing_lines(self) -> list[str]:
        """Returns the lines that follow the table of tensors."""
        return [*self._summary, *self.keys.remarks, *self.hints, *self.complaints]

    def log(self) -> None:
        """Logs every line. The closing ones are warnings if the match is poor or `skip` matched nothing."""
        for row in self.rows:
            logger.info("%s", row)
        for line in self.closing_lines():
            is_warning = self.is_poor or line in self.complaints
            logger.log(logging.WARNING if is_warning else logging.INFO, "%s", line)


class WarmStatus(Status):
    """The status of a warm start, which prints as a table of all tensors."""

    def __init__(self, report: WarmReport) -> None:
        super().__init__(report.keys)
        self._report = report

    def __str__(self) -> str:
        return "\n".join([*map(str, self._report.rows), *self._report.closing_lines()])

    def _repr_html_(self) -> str:
        from html import escape

        cells = [
            (printable(row.key), str(row.shape), _MARK if row.is_loaded else "") for row in self._report.rows
        ]
        body = "".join(
            "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in cells
        )
        notes = "".join(f"<p>{escape(line)}</p>" for line in self._report.closing_lines())
        return f"<table><tr><th>name</th><th>shape</th><th>loaded</th></tr>{body}</table>{notes}"


def _rows(plan: WarmPlan) -> Iterator[Row]:
    """Yields a row for each key of a tensor. Inside an open place, those are the stored keys."""
    filled: set[Any] = {*(place for _, place in plan.fills), *plan.arrays}
    restored = set(plan.restored)
    root = plan.live.root
    listed = set()
    for key, node in edges(root, root_key(root)):
        if isinstance(node, Entry) and node.is_tensor:
            listed.add(key)
            stored = plan.taken.get(node)  # type: ignore[call-overload]
            is_loaded = node in filled or key in restored or (stored in plan.used and key not in plan.skipped)
            # A lazy parameter has no shape of its own yet.
            known = node if node.shape or not isinstance(stored, Tensor) or not is_loaded else stored
            yield Row(key, known.shape, is_loaded, node, is_optional=plan.is_excused(node))
    for key in plan.restored:
        if key not in listed and (stored := plan.stored.find(plan.stored_key(key))) in plan.claims.tensors:
            yield Row(key, stored.shape, True, stored, is_optional=True)


def _values(rows: list[Row]) -> int:
    return sum(math.prod(row.shape) for row in rows if row.shape is not None)


def _listed(title: str, reasons: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        by_reason.setdefault(reason, []).append(key)
    return [f"{title}, {reason}: {first_few(keys, _MOST_LISTED)}." for reason, keys in by_reason.items()]
