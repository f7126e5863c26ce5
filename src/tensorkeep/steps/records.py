"""Writes and reads a step's `Facts` as the member `run` of its manifest."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.native import names, plain
from tensorkeep.native.checks import parsing
from tensorkeep.native.manifest import Manifest, read_manifest
from tensorkeep.steps.retention import Facts, LastGood, Rules
from tensorkeep.storage import Folder


def as_record(facts: Facts) -> dict[str, Any]:
    """Returns the facts as JSON data, without the id and the time, which the manifest has elsewhere."""
    last_good = {name: dict(steps) for name, steps in facts.last_good._asdict().items() if steps}
    optional = {
        "kept_hours": facts.kept_hours,
        "previous": facts.previous,
        "own_since": facts.own_since,
        "last_good": last_good or None,
        "resumes": list(facts.resumes) or None,
    }
    return {
        "metrics": plain.encode(dict(facts.metrics)),
        "retention": facts.rules.as_record(),
        "origin": facts.origin,
        "not_finite": sorted(facts.not_finite or ()),
        **{name: value for name, value in optional.items() if value is not None},
    }


def read_facts(checkpoint: Folder) -> Facts | None:
    """Returns a step's facts, or `None` if its manifest is absent, damaged, or from a later release."""
    with suppress(CorruptError, NotFoundError, UnsupportedError), parsing(checkpoint, names.MANIFEST):
        return _facts_of(read_manifest(checkpoint))
    return None


def _facts_of(manifest: Manifest) -> Facts:
    record = manifest["run"] or {}
    tensors, losses = (record.get("last_good", {}).get(name, {}) for name in LastGood._fields)
    return Facts(
        id=manifest["id"],
        time=float(manifest["time"]),
        metrics=checked_metrics(plain.decode(record["metrics"]) if "metrics" in record else {}),
        rules=Rules.from_record(record.get("retention", {})),
        kept_hours=record.get("kept_hours"),
        origin=record.get("origin"),
        previous=_step(record.get("previous")),
        own_since=_step(record.get("own_since")),
        not_finite=frozenset(record["not_finite"]) if "not_finite" in record else None,
        last_good=LastGood(
            {key: int(step) for key, step in tensors.items()},
            {name: _step(step) for name, step in losses.items()},
        ),
        resumes=tuple(map(int, record.get("resumes", ()))),
    )


def _step(value: Any) -> int | None:
    return None if value is None else int(value)


def checked_metrics(metrics: Any) -> dict[str, float]:
    """Returns a user's metrics as Python numbers by name, or raises `TypeError`."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict from names to numbers, not a {type(metrics).__name__}.")
    return {_checked_name(name): _as_number(name, value) for name, value in metrics.items()}


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A metric's name must be a str, not {name!r}.")
    return str.__str__(name)  # This gives a plain str, also for a subclass such as an enum's member.


def _as_number(name: str, value: Any) -> float:
    number = value
    if tuple(getattr(value, "shape", (1,))) == ():
        number = value.item() if hasattr(value, "item") else value.numpy().item()
    if not isinstance(number, int | float):
        raise TypeError(f"The metric {name!r} must be a number or a 0-d tensor, not {value!r:.60}.")
    return float(number) if isinstance(number, float) else int(number)
