"""`tensorkeep diff`, which compares two checkpoints key by key."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

from tensorkeep.catalog.opening import open_stored, steps_of
from tensorkeep.cli import DIFFERS, output
from tensorkeep.cli.numbers import difference, holds_numbers
from tensorkeep.errors import UnsupportedError, warn
from tensorkeep.formats.common.flat import as_tensor
from tensorkeep.native import plain
from tensorkeep.source.routes import routes_of
from tensorkeep.tree.entry import Entry, Tensor, Value
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.progress import bar


def diff(options: Namespace) -> int:
    """Prints the keys that are added, removed and changed, and returns the exit status."""
    first_step, second_step = _steps(options)
    with open_stored(options.a, first_step) as a, open_stored(options.b, second_step) as b:
        if a.path == b.path and len(options.step or ()) == 1:
            warn(f"Both sides are {a.path}. For two steps of one run, give --step twice.")
        ours, theirs = _entries(a), _entries(b)
        removed = [key for key in ours if _counterpart(b, key, ours) is None]
        added = [key for key in theirs if _counterpart(a, key, theirs) is None]
        pairs: dict[tuple[Entry, Entry], str] = {}
        for side, stored in ((ours, b), (theirs, a)):
            for key, entry in side.items():
                if other := _counterpart(stored, key, side):
                    pairs.setdefault((entry, other) if side is ours else (other, entry), key)
        with bar("Comparing", "read", lambda: a.tree.size() + b.tree.size()):
            changes = {key: _change(*pair, options.atol, options.rtol) for pair, key in pairs.items()}
    changed = [{"key": key, **change} for key, change in changes.items() if change]
    largest = max((each["largest"] for each in changed if each.get("largest") is not None), default=None)
    same = len(pairs) - len(changed)
    if options.json:
        output.report(
            {"added": added, "removed": removed, "changed": changed, "same": same, "largest": largest}
        )
    else:
        rows = [*(["removed", key] for key in removed), *(["added", key] for key in added)]
        output.table(rows + [["changed", each["key"], _worded(each)] for each in changed])
        counts = f"{len(added)} added, {len(removed)} removed, {len(changed)} changed, {same} the same"
        summary = counts if rows or changed else f"No difference in {output.counted(len(pairs), 'key')}"
        output.say(summary + ("." if largest is None else f". The largest difference is {largest:.6g}."))
    return DIFFERS if added or removed or changed else 0


def _steps(options: Namespace) -> list[int | str | None]:
    """Returns the steps to open of A and of B. A single `--step` applies to whichever is a run."""
    steps: list[int | str | None] = options.step or [None, None]
    if len(steps) > 2:
        raise ValueError("Give --step once, or twice for A and for B.")
    if len(steps) == 2:
        return steps
    are_runs = [bool(steps_of(path)) for path in (options.a, options.b)]
    return [steps[0] if is_run or not any(are_runs) else None for is_run in are_runs]


def _entries(stored: StoredCheckpoint) -> dict[str, Entry]:
    """Returns the tensors and plain values by key."""
    return {route.key: route.node for route in routes_of(stored.tree.root) if isinstance(route.node, Entry)}


def _counterpart(stored: StoredCheckpoint, key: str, own_keys: dict[str, Entry]) -> Entry | None:
    """Returns the entry that a key of the other checkpoint finds here, however its format spells it."""
    node = stored.find_loosely(key, excluding=own_keys)
    return node if isinstance(node, Entry) else None


def _change(a: Entry, b: Entry, atol: float, rtol: float) -> dict[str, Any] | None:
    """Returns a record of how two entries differ, or `None` if they count as the same."""
    forms = {"a": _form(a), "b": _form(b)}
    first, second = _as_tensor(a), _as_tensor(b)
    if first is None or second is None:
        is_same = isinstance(a, Value) and isinstance(b, Value) and _is_same(a.value, b.value)
        return None if is_same else forms
    are_alike = first.spec.same_elements(second.spec)
    if first.shape != second.shape or not (are_alike or (holds_numbers(first) and holds_numbers(second))):
        return forms
    found = difference(first, second, atol, rtol)
    # With a tolerance only the values count, and a plain number has no dtype of its own.
    is_recast = not are_alike and not (atol or rtol) and a.is_tensor and b.is_tensor
    return forms | found._asdict() if found.elements or is_recast else None


def _as_tensor(entry: Entry) -> Tensor | None:
    try:
        return as_tensor(entry, "", "")
    except UnsupportedError:
        return None


def _is_same(a: Any, b: Any) -> bool:
    """Says whether two plain values are equal, by their stored forms, since NaN is unequal to itself."""
    with np.errstate(all="ignore"):
        return plain.encode(a) == plain.encode(b) or (
            type(a) is type(b) and isinstance(a, set | frozenset) and a == b
        )


def _form(entry: Entry) -> str:
    """Returns a tensor's dtype and shape, or the beginning of a plain value, as text."""
    return str(entry.spec) if isinstance(entry, Tensor) else f"{output.text_of(entry.read()):.60}"


def _worded(change: dict[str, Any]) -> str:
    """Returns the text for a record from `_change`."""
    parts = []
    if change["a"] != change["b"] or "elements" not in change:
        parts.append(f"{change['a']} -> {change['b']}")
    if change.get("elements"):
        by = "" if change["largest"] is None else f", by up to {change['largest']:.6g}"
        parts.append(f"in {output.counted(change['elements'], 'element')}{by}")
    return ", ".join(parts)
