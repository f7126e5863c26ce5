"""A checkpoint's metrics: those in its manifest, and later ones, which are small files apart."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorkeep.arguments import whole_number
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few, warn
from tensorkeep.formats.native import names, plain
from tensorkeep.formats.native.checks import damaged, parsing
from tensorkeep.formats.native.manifest import is_sealed, read_manifest, seal
from tensorkeep.formats.runs.retention import Best, Facts, Rules, ranking
from tensorkeep.formats.runs.steps import Run
from tensorkeep.storage import Folder

FOLDER = "tensorkeep-metrics"
_REPORT = re.compile(rf"({names.SAVE_ID.pattern})-(\d{{8}})-[0-9a-f]{{16}}\.json")


def checked_metrics(metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict from names to numbers, not a {type(metrics).__name__}.")
    return {_checked_name(name): _as_number(name, value) for name, value in metrics.items()}


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A metric's name must be a str, not {name!r}.")
    return str.__str__(name)


def _as_number(name: str, value: Any) -> float:
    number = value
    if tuple(getattr(value, "shape", (1,))) == ():
        number = value.item() if hasattr(value, "item") else value.numpy().item()
    if not isinstance(number, int | float):
        raise TypeError(f"The metric {name!r} must be a number or a 0-d tensor, not {value!r:.60}.")
    return float(number) if isinstance(number, float) else int(number)


class Metrics:
    """Reads each manifest and each report once."""

    def __init__(self, run_folder: Folder) -> None:
        self._folder = run_folder.child(FOLDER)
        self._own: dict[str, Facts | None] = {}  # by the checkpoint's path
        self._merged: dict[str, Facts | None] = {}
        self._reports: dict[str, list[str]] = {}  # by the save's id, in order
        self._listing: set[str] = set()

    def facts(self, steps: Mapping[int, Folder]) -> dict[int, Facts]:
        """Those of the steps that can be read."""
        self._list_reports()
        merged = self._merged
        return {
            step: facts
            for step, each in steps.items()
            if (facts := merged.get(each.path) or self._merge(each))
        }

    def forget(self, checkpoint: Folder, save_id: str | None) -> None:
        """For one that has been deleted or replaced: removes its reports."""
        self._own.pop(checkpoint.path, None)
        self._merged.pop(checkpoint.path, None)
        self._list_reports()
        for name in self._reports.pop(save_id or "", ()):
            self._folder.remove(name)

    def add(self, checkpoint: Folder, metrics: dict[str, float]) -> None:
        save_id = read_manifest(checkpoint)["id"]
        self._list_reports()
        count = max((int(name.split("-")[1]) for name in self._reports.get(save_id, ())), default=0)
        self._write_report(f"{save_id}-{count + 1:08}-{names.new_save_id()}.json", metrics)

    def copy_to(self, other: Metrics, ids: Mapping[str, str]) -> None:
        """Gives another run the reports that it lacks. `ids` are those of the copies, by the saves' own."""
        self._list_reports()
        other._list_reports()
        for save_id, copy_id in ids.items():
            for name in self._reports.get(save_id, ()):
                copy = copy_id + name.removeprefix(save_id)
                if copy not in other._listing and (metrics := self._read_report(name)):
                    other._write_report(copy, metrics)

    def _write_report(self, name: str, metrics: dict[str, float]) -> None:
        pending = names.pending_manifest_name(names.new_save_id())
        self._folder.make()
        try:
            self._folder.write(pending, seal({"metrics": plain.encode(metrics)}))
            self._folder.replace(pending, name)
        finally:
            with suppress(OSError):
                self._folder.remove(pending)
        self._folder.sync()

    def verify(self) -> None:
        self._list_reports()
        for name in (name for reports in self._reports.values() for name in reports):
            self._read_report(name)

    def _list_reports(self) -> None:
        listing: set[str] = set()
        with suppress(FileNotFoundError):
            listing.update(self._folder.names())
        changed = set()
        for match in filter(None, map(_REPORT.fullmatch, listing - self._listing)):
            self._reports[match[1]] = sorted([*self._reports.get(match[1], ()), match[0]])
            changed.add(match[1])
        self._listing = listing
        for path in [path for path, own in self._own.items() if own and own.id in changed] if changed else ():
            self._merged.pop(path, None)

    def _merge(self, checkpoint: Folder) -> Facts | None:
        if checkpoint.path not in self._own:
            self._own[checkpoint.path] = _read_facts(checkpoint)
        own = self._own[checkpoint.path]
        if own is None or checkpoint.path in self._merged:
            return None
        self._merged[checkpoint.path] = None
        metrics = dict(own.metrics)
        try:
            for name in self._reports.get(own.id, ()):
                metrics |= self._read_report(name)
        except CorruptError as error:
            warn(f"The metrics of {checkpoint} are unknown, so it is kept. {error}")
            return None
        merged = self._merged[checkpoint.path] = own._replace(metrics=metrics)
        return merged

    def _read_report(self, name: str) -> dict[str, float]:
        try:
            data = self._folder.read(name)
        except FileNotFoundError:  # its checkpoint has just been deleted
            return {}
        if not is_sealed(data):
            raise damaged(self._folder, f"{name} fails its checksum")
        with parsing(self._folder, name):
            return checked_metrics(plain.decode(json.loads(data)["metrics"]))


def _read_facts(checkpoint: Folder) -> Facts | None:
    with suppress(CorruptError, NotFoundError, UnsupportedError), parsing(checkpoint, names.MANIFEST):
        manifest = read_manifest(checkpoint)
        record = manifest["run"] or {}
        metrics = checked_metrics(plain.decode(record["metrics"]) if "metrics" in record else {})
        return Facts(manifest["id"], float(manifest["time"]), metrics, record.get("kept_hours"))
    return None


def recorded_rules(run: Run) -> Rules:
    """Those of the manager that saved the latest readable step."""
    for checkpoint in reversed(run.steps.values()):
        with suppress(CorruptError, NotFoundError, UnsupportedError), parsing(checkpoint, names.MANIFEST):
            return Rules.from_record((read_manifest(checkpoint)["run"] or {}).get("retention", {}))
    return Rules()


def best_step(run: Run, bests: tuple[Best, ...] = ()) -> int | None:
    """By the first of `bests`, or else by the run's recorded rule."""
    bests = bests or recorded_rules(run).keep_best
    return next(iter(ranking(bests[0], Metrics(run.folder).facts(run.steps))), None) if bests else None


def chosen_step(run: Run, step: Any, bests: tuple[Best, ...] = ()) -> int:
    """The step that a number or "best" means. Raises if the run lacks it."""
    if not isinstance(step, str):
        run.checkpoint(number := whole_number("step", step, least=0))
        return number
    if step != "best":
        raise ValueError(f"step is a number, 'best', or None for the latest, not {step!r}.")
    if (found := best_step(run, bests)) is None:
        bests = bests or recorded_rules(run).keep_best
        why = f"no step has a value of {bests[0].metric!r}" if bests else "it was not saved with keep_best"
        steps = f"It has the steps {first_few(list(run.steps), 50)}" if run.steps else "It has no steps"
        raise NotFoundError(f"The run {run.folder} has no best step: {why}. {steps}.")
    return found
