"""Cleans up after a run's save: deletes steps that nothing keeps, sweeps leftovers, and warns."""

from __future__ import annotations

import difflib
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from tensorkeep.errors import UnsupportedError, first_few, warn
from tensorkeep.native import leftovers, names
from tensorkeep.native.writer import finish_deletion, remove_manifest
from tensorkeep.steps import leases
from tensorkeep.steps.folder import position_of, step_folders
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.retention import Facts, Rules, awaiting, diverged_losses, kept_steps
from tensorkeep.storage import Folder, owners

logger = logging.getLogger("tensorkeep")

_MOST_STEPS_WITHOUT_METRIC = 10
_HELD_OUT = r"^(val|valid|validation|eval|test)[-_/]"


class Cleaner:
    """Does the deleting for one `RunWriter`. It gives each warning only once."""

    def __init__(self, folder: Folder, rules: Rules, clock: Callable[[], float]) -> None:
        self._folder, self._rules, self._clock = folder, rules, clock
        self._suspects: set[str] | None = None  # the steps' folders that may have leftovers
        self._warned_of: set[object] = set()

    def apply_rules(
        self, steps: Mapping[int, Folder], metrics: Metrics, is_rolled_back: Callable[[], bool]
    ) -> Iterator[int]:
        """Deletes the steps that nothing keeps, and yields each. The latest must be durable."""
        head = steps[max(steps)]
        facts = {} if self._rules.keep_all else metrics.facts_for(self._rules, steps)
        order, recorded = list(steps), metrics.recorded(head)
        kept = kept_steps(self._rules, order, facts, recorded)
        storage_clock = partial(head.time_of, names.MANIFEST)
        for step in sorted(set(steps).difference(*kept.values())):
            # The leases are read for each step, since deleting takes a while and a follower may come
            # meanwhile.
            leased = leases.leased_from(self._folder, self._clock(), storage_clock=storage_clock, sweeps=True)
            if leased is not None and position_of(steps[step].path) >= leased:
                break
            if is_rolled_back():  # This may be the step that the run is to go on from.
                break
            if save_id := self._delete(steps[step]):
                logger.info(
                    "Deleted step %d of %s, since %s.", step, self._folder, _why_not_kept(self._rules)
                )
                with suppress(PermissionError):  # The reports belong to another user.
                    metrics.forget(steps[step], save_id)
                yield step
        if recorded:
            self._warn_of_divergence(order, facts, recorded)
        for best in self._rules.keep_best:
            self._warn_of_absent_metric(best.metric, order, facts, _MOST_STEPS_WITHOUT_METRIC)

    def finish(self, steps: Mapping[int, Folder], metrics: Metrics) -> None:
        """Warns of a metric that has never come, unless an evaluator may still report it."""
        if self._rules.keep_best and not self._folder.has(leases.FOLDER):
            for best in self._rules.keep_best:
                self._warn_of_absent_metric(best.metric, list(steps), metrics.facts(steps), least_steps=2)

    def suspect(self, name: str) -> None:
        """Makes the next sweep look into a step's folder, in which a save may have left files."""
        if self._suspects is not None:
            self._suspects.add(name)

    def sweep(self, unfinished: Iterable[str], now: float = 0) -> None:
        """Removes what dead processes have left. The first call looks into every step.

        Errors of the disk are ignored, since at worst some space is not freed.
        """
        if self._suspects is None:
            self._suspects = set()
            with suppress(OSError):
                self._suspects = self._first_suspects()
                owners.sweep_temporary_files(self._folder)
                leases.leased_from(self._folder, time.time(), sweeps=True)
        for name in {*self._suspects, *unfinished}:
            with suppress(OSError):
                may_have_more = leftovers.sweep(self._folder.child(name), now, is_step=True)
                if may_have_more:
                    self._suspects.add(name)
                else:
                    self._suspects.discard(name)

    def _first_suspects(self) -> set[str]:
        contents = self._folder.contents([folder.name for _, folder in step_folders(self._folder)])
        return {name for name, present in contents.items() if leftovers.may_be_among(present)}

    def _delete(self, checkpoint: Folder) -> str | None:
        """Deletes a step and returns its save's id, or `None` if it was not deleted.

        A step that cannot be deleted, such as a write-protected one, gets a warning and does not stop the
        run.
        """
        try:
            save_id = remove_manifest(checkpoint)
        except (OSError, UnsupportedError) as error:
            self.suspect(checkpoint.name)
            self._warn_once(checkpoint.path, f"No rule keeps {checkpoint}, but it cannot be deleted: {error}")
            return None
        if save_id:
            finish_deletion(checkpoint, save_id)
        return save_id

    def _warn_of_divergence(self, steps: list[int], facts: Mapping[int, Facts], head: Facts) -> None:
        losses = diverged_losses(steps, facts, head.last_good)
        for good in sorted(head.last_good._replace(losses=losses).steps):
            keys = [key for key, step in (*losses.items(), *head.last_good.tensors.items()) if step == good]
            self._warn_once(
                good,
                f"{first_few(keys)} turned NaN or infinite after step {good} of {self._folder}. That step is "
                f"kept until the run recovers. To go back to it, stop the job, and run `tensorkeep rollback` "
                f"with --to {good}, or call resume(state, step={good}) in the next launch only.",
            )
        # Either sign alone may be meant, as a score that is yet to come or a mask is.
        never = [name for name, good in losses.items() if good is None and not re.match(_HELD_OUT, name)]
        if never and head.not_finite and not head.last_good.steps:
            self._warn_once(
                None,
                f"{first_few(never)} turned NaN or infinite before the first save of {self._folder}, in "
                f"which {first_few(sorted(head.not_finite), 3)} is not finite either. No step may be good: "
                "see `tensorkeep health`.",
            )

    def _warn_of_absent_metric(
        self, metric: str, steps: list[int], facts: Mapping[int, Facts], least_steps: int
    ) -> None:
        """Warns that the latest steps lack a metric of `keep_best`.

        It does so at once if they have a similar name, and otherwise once `least_steps` steps all lack it.
        """
        if metric in self._warned_of or not (waiting := awaiting(steps, facts, metric)):
            return
        given = {name for step in waiting if step in facts for name in facts[step].metrics}
        # A name that a step has together with the metric is no misspelling of it.
        if len(waiting) < len(steps):
            given -= facts[steps[-len(waiting) - 1]].metrics.keys()
        # The metric's counterpart on the training data, such as `accuracy` for `val_accuracy`, is no
        # misspelling either.
        plain = {name: re.sub(r"^train(ing)?[-_/]", "", name) for name in given}
        spellings = {name.lower(): name for name in given if plain[name] != re.sub(_HELD_OUT, "", metric)}
        near = [spellings[each] for each in difflib.get_close_matches(metric.lower(), spellings, 1, 0.8)]
        if near or least_steps <= len(waiting) == len(steps):
            self._warn_once(
                metric,
                f"keep_best goes by the metric {metric!r}, which the latest steps of {self._folder} lack, so "
                f"all of them are kept. They have {first_few(near or sorted(given)) or 'no metrics'}. Pass "
                "it in metrics=, or correct its name.",
            )

    def _warn_once(self, subject: object, message: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            warn(message)


def _why_not_kept(rules: Rules) -> str:
    given = [
        f"keep_best of {first_few([best.metric for best in rules.keep_best])}"
        if name == "keep_best"
        else f"{name}={rule}"
        for name, rule in rules.as_record().items()
    ]
    return f"no rule keeps it: {', '.join(given)}"
