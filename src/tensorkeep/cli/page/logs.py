"""Reads the scalars that were logged between the saves, in event files or a Trainer's history."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from typing import Any

from tensorkeep.catalog.trainer.run import trainer_state
from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.run.log.event_file import event_file_names, read_events
from tensorkeep.storage import Folder

_START = 1  # TensorBoard's `SessionLog.START`
_NO_CURVES = ("step", "epoch", "total_flos", "num_input_tokens_seen")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


class Trace:
    """The points of one metric in the order of their steps, and the stretches that were abandoned."""

    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")
        self.abandoned: list[tuple[array[float], array[float]]] = []

    def add(self, step: float, value: float) -> None:
        if self.steps and step < self.steps[-1]:
            self.abandon_from(step)
        self.steps.append(step)
        self.values.append(value)

    def abandon_from(self, step: float) -> None:
        if (cut := bisect_left(self.steps, step)) < len(self.steps):
            fork = max(cut - 1, 0)
            self.abandoned.append((self.steps[fork:], self.values[fork:]))
            del self.steps[cut:], self.values[cut:]


def event_scalars(folder: Folder) -> dict[str, Trace]:
    """Returns the scalars of a folder's event files. What a resume has purged is abandoned."""
    traces: defaultdict[bytes, Trace] = defaultdict(Trace)
    for name in sorted(event_file_names(folder)):
        for event in read_events(folder, name):
            if event.session_log.status == _START:
                for trace in traces.values():
                    trace.abandon_from(event.step)
            for point in event.summary.points:
                if point.HasField("scalar"):
                    traces[point.tag].add(event.step, point.scalar)
                elif point.tag in traces and len(point.ListFields()) == 1:  # Only a tag: that is a purge.
                    traces[point.tag].abandon_from(event.step)
    return {tag.decode(errors="backslashreplace"): trace for tag, trace in traces.items()}


def trainer_scalars(latest: Location, abandoned: Location | None) -> dict[str, Trace]:
    """Returns the history of a Trainer's latest checkpoint, and where an abandoned one's differs from it."""
    traces: defaultdict[str, Trace] = defaultdict(Trace)
    points, others = _history(latest), _history(abandoned) if abandoned else []
    alike = (repr(one) == repr(other) for one, other in zip(points, others, strict=False))  # NaN is alike.
    shared = next((at for at, is_alike in enumerate(alike) if not is_alike), min(len(points), len(others)))
    for name, step, value in others:
        traces[name].add(step, value)
    for name, step, _ in others[shared:]:
        traces[name].abandon_from(step)
    for name, step, value in points[shared:]:
        traces[name].add(step, value)
    return dict(traces)


def _history(at: Location) -> list[tuple[str, float, float]]:
    """Returns the name, the step and the value of each number in a checkpoint's `log_history`."""
    lines: Any = None
    with suppress(CorruptError, UnsupportedError):
        lines = trainer_state(at).get("log_history")
    return [
        (name, line["step"], value)
        for line in (lines if isinstance(lines, list) else ())
        if isinstance(line, dict) and _is_number(line.get("step")) and 0 <= line["step"] < 2**63
        for name, value in line.items()
        if _is_number(value) and name not in _NO_CURVES and not name.endswith(_TIMINGS)
    ]


def _is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 1024)
