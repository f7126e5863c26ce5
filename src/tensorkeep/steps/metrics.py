"""Reads and writes the metrics of a run's steps, and finds the best step.

The metrics given to a save are in its manifest, which never changes. Later ones are *reports*: small files in
one folder of the run, named by the id of the save that they belong to.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorkeep.errors import CorruptError, NotFoundError, warn
from tensorkeep.native import names, plain
from tensorkeep.native.checks import damaged, parsing
from tensorkeep.native.documents import finding, is_sealed, read_sealed
from tensorkeep.native.manifest import peek_id, read_manifest, seal
from tensorkeep.steps.folder import Run
from tensorkeep.steps.records import checked_metrics, read_facts
from tensorkeep.steps.retention import Best, Facts, Rules, bad_losses, ranking
from tensorkeep.storage import Folder, owners
from tensorkeep.util.arguments import whole_number
from tensorkeep.util.spellings import step_in
from tensorkeep.util.steps import describe_steps

FOLDER = "tensorkeep-metrics"
_REPORT = re.compile(rf"({names.SAVE_ID.pattern})-(\d{{8}})-[0-9a-f]{{16}}\.json")


class Metrics:
    """The metrics of one run. It caches what it has read of the manifests and the reports."""

    def __init__(self, run_folder: Folder) -> None:
        self._folder = run_folder.child(FOLDER)
        self._own: dict[str, Facts | None] = {}  # what the manifests say, by the checkpoint's path
        self._merged: dict[str, Facts | None] = {}  # the same, with the reports added
        self._reports: dict[str, list[str]] = {}  # the files' names in order, by the save's id
        self._listing: set[str] = set()

    def recorded(self, checkpoint: Folder) -> Facts | None:
        """Returns what a step's manifest says, without its reports, or `None` if that cannot be read."""
        if checkpoint.path not in self._own:
            self._own[checkpoint.path] = read_facts(checkpoint)
        return self._own[checkpoint.path]

    def remember(self, checkpoint: Folder, facts: Facts) -> None:
        """Caches the facts of a step that has just been committed, so that its manifest need not be read."""
        self._own[checkpoint.path] = facts
        self._merged.pop(checkpoint.path, None)

    def facts(self, steps: Mapping[int, Folder], *, strict: bool = False) -> dict[int, Facts]:
        """Returns the facts of each step that can be read, with the reports merged into its metrics.

        With `strict`, a disk's error is raised. Otherwise that step is left out.
        """
        self._list_reports()
        return self._facts(steps, strict)

    def facts_for(self, rules: Rules, steps: Mapping[int, Folder]) -> dict[int, Facts]:
        """Returns the facts that retention needs. Mostly, those of the latest step say enough of the rest."""
        self._list_reports()
        if not steps or rules.need_facts or self._reports:
            return self._facts(steps, strict=False)
        head = self.recorded(steps[last := max(steps)])
        has_unrecorded_divergence = head and head.not_finite is None and bad_losses(head.metrics)
        if head is None or head.own_since is not None or has_unrecorded_divergence:
            return self._facts(steps, strict=False)
        return self._facts({last: steps[last]}, strict=False)

    def _facts(self, steps: Mapping[int, Folder], strict: bool) -> dict[int, Facts]:
        merged = self._merged
        return {
            step: facts
            for step, each in steps.items()
            if (facts := merged.get(each.path) or self._merge(each, strict))
        }

    def reported(self, save_id: str | None) -> dict[str, float]:
        """Returns the metrics that have been reported since the save with this id."""
        self._list_reports()
        return self._from_reports(save_id or "")

    def forget(self, checkpoint: Folder, save_id: str | None) -> None:
        """Removes the reports of a save that has been deleted or replaced, and drops it from the cache."""
        if not (known := self._own.get(checkpoint.path)) or known.id == save_id:
            self._own.pop(checkpoint.path, None)
            self._merged.pop(checkpoint.path, None)
        self._list_reports()
        for name in self._reports.pop(save_id or "", ()):
            self._folder.remove(name)

    def add(self, checkpoint: Folder, metrics: dict[str, float]) -> None:
        """Writes a report for a step. If the step is saved again meanwhile, the new save gets it."""
        save_id: str | None = read_manifest(checkpoint)["id"]
        while save_id:
            present = self._names()
            owners.sweep_temporary_files(self._folder, (name for name in present if name[0] == "."))
            earlier = filter(None, (_REPORT.fullmatch(name) for name in present if name.startswith(save_id)))
            count = max((int(match[2]) for match in earlier), default=0)
            self._write_report(name := f"{save_id}-{count + 1:08}-{names.new_save_id()}.json", metrics)
            if (current := peek_id(checkpoint)) == save_id:
                return
            self._folder.remove(name)  # The step has been saved again or deleted meanwhile.
            save_id = current

    def copy_to(self, other: Metrics, save_id: str, copy_id: str) -> None:
        """Copies a save's reports to another run, where its copy has the id `copy_id` and lacks them."""
        self._list_reports()
        other._list_reports()
        for name in self._reports.get(save_id, ()):
            copy = copy_id + name.removeprefix(save_id)
            if copy not in other._listing and (metrics := self._read_report(name)):
                other._write_report(copy, metrics)

    def _write_report(self, name: str, metrics: dict[str, float]) -> None:
        """Writes a report with a checksum, atomically and durably."""
        pending = owners.temporary_name()
        self._folder.make()
        try:
            self._folder.write(pending, seal({"metrics": plain.encode(metrics)}))
            self._folder.replace(pending, name)
        finally:
            with suppress(OSError):
                self._folder.remove(pending)
        self._folder.sync()

    def verify(self) -> None:
        """Reads every report, and raises `CorruptError` for the first that is damaged."""
        self._list_reports()
        for name in (name for reports in self._reports.values() for name in reports):
            self._read_report(name)

    def _names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return self._folder.names()
        return []

    def _list_reports(self) -> None:
        """Looks for new reports, and drops the merged facts that they make stale."""
        listing = set(self._names())
        changed = set()
        for match in filter(None, map(_REPORT.fullmatch, listing - self._listing)):
            self._reports[match[1]] = sorted([*self._reports.get(match[1], ()), match[0]])
            changed.add(match[1])
        self._listing = listing
        if changed:
            for path in [path for path, own in self._own.items() if own and own.id in changed]:
                self._merged.pop(path, None)

    def _merge(self, checkpoint: Folder, strict: bool) -> Facts | None:
        """Returns and caches a step's facts with its reports, or `None` if they cannot be read."""
        if checkpoint.path in self._merged:
            return None
        try:
            own = self.recorded(checkpoint)
            merged = own and own._replace(metrics={**own.metrics, **self._from_reports(own.id)})
        except CorruptError as error:
            warn(f"The metrics of {checkpoint} are unknown, so it is kept. {error}")
            merged = None
        except OSError:
            if strict:
                raise
            return None  # This is not cached, since the error may pass.
        self._merged[checkpoint.path] = merged
        return merged

    def _from_reports(self, save_id: str) -> dict[str, float]:
        """Returns the metrics in a save's reports. A later report overrides an earlier one."""
        reports = map(self._read_report, self._reports.get(save_id, ()))
        return {name: value for report in reports for name, value in report.items()}

    def _read_report(self, name: str) -> dict[str, float]:
        try:
            data = read_sealed(self._folder, name)
        except FileNotFoundError:  # Its checkpoint has just been deleted.
            return {}
        if not is_sealed(data):
            raise damaged(self._folder, finding(name, data))
        with parsing(self._folder, name):
            return checked_metrics(plain.decode(json.loads(data)["metrics"]))


def recorded_rules(run: Run) -> Rules:
    """Returns the retention rules of the manager that saved the latest readable step."""
    return next((facts.rules for facts in map(read_facts, reversed(run.steps.values())) if facts), Rules())


def best_step(run: Run, bests: tuple[Best, ...] = ()) -> int | None:
    """Returns the best step by the first of `bests`, or else by the run's recorded rule, if there is one."""
    if not (bests := bests or recorded_rules(run).keep_best):
        return None
    return next(iter(ranking(bests[0], Metrics(run.folder).facts(run.steps, strict=True))), None)


def chosen_step(run: Run, step: Any, bests: tuple[Best, ...] = ()) -> int:
    """Returns the step that a number or "best" means. Raises `NotFoundError` if the run lacks it."""
    if isinstance(step, str) and (step := step_in(step)) is None:
        step = max(run.steps, default=0)
    if not isinstance(step, str):
        run.checkpoint(number := whole_number("step", step, least=0))
        return number
    if (found := best_step(run, bests)) is None:
        bests = bests or recorded_rules(run).keep_best
        why = f"no step has a value of {bests[0].metric!r}" if bests else "it was not saved with keep_best"
        raise NotFoundError(
            f"The run {run.folder} has no best step: {why}. {describe_steps(run.steps)}. Give a step's "
            "number."
        )
    return found
