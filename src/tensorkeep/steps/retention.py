"""Decides which steps of a run are kept.

Everything here is a pure function of what the manifests say, so a restart changes nothing. `kept_steps` is
the entry point: it applies the user's `Rules`, and adds the steps that stay in spite of them. The deleting is
done by cleaner.py after a save, and by pruning.py for the command.

To add a rule:

1. Add a field to `Rules`, named as the manager's argument. Its default, `None`, means "not set".
2. Write a function like `_keep_last` that says which steps the rule keeps, and add a row to `_RULES`.
3. Take the argument in `CheckpointManager` (run/manager.py), and the option in `tensorkeep prune`
   (cli/arguments.py and cli/prune.py). Both pass it to `Rules.checked`.
4. Describe it in docs/guide/runs.md, and under `retention` in docs/format.md.

Each manifest records the rules under their field names, so a name can never change. A rule that is a number
needs no code for that; a class such as `Best` needs a line in `Rules.from_record`. An older release ignores a
rule that it does not know, so its `prune` may delete the steps that only this rule keeps.

If the rule must know something new about each step, add that to `Facts`, set it in `RunWriter._describe`
(writer.py), and write and read it in records.py.
"""

from __future__ import annotations

import heapq
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from tensorkeep.util.arguments import positive_number, whole_number

Kept = dict[str, Sequence[int]]
"""Steps that stay, under the reason that `tensorkeep ls` shows. A step may have several reasons."""

# The best loss so far is left out, since it often begins as infinity.
_LOSS = re.compile(
    r"(?i)(?!.*(best|lowest)).*(loss|perplexity|cross_entropy|(?<![a-z])(nll|ppl|mse)(?![a-z]))"
)


class LastGood(NamedTuple):
    """For each tensor and loss that has turned NaN or infinite, the last step before it did."""

    tensors: Mapping[str, int] = {}
    losses: Mapping[str, int | None] = {}  # `None` for a loss that was not finite from the first step on

    @property
    def steps(self) -> set[int]:
        """The steps that are the last good one of anything."""
        return {step for step in (*self.tensors.values(), *self.losses.values()) if step is not None}


class Facts(NamedTuple):
    """What a step's manifest says about it as a part of its run. docs/format.md explains each member."""

    id: str
    time: float
    metrics: Mapping[str, float]
    rules: Rules
    kept_hours: float | None = None
    origin: str | None = None
    previous: int | None = None
    own_since: int | None = None
    not_finite: frozenset[str] | None = None  # `None` if its values were not looked at
    last_good: LastGood = LastGood()
    resumes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Best:
    """A rule for `CheckpointManager(keep_best=...)`, which keeps the steps with the best values of a metric.

    NaN is never among the best. Of equal values, the earlier step wins. A step without the metric is kept
    until a later step has it, so that an evaluator can still report it.

    Args:
        metric: The name of a metric that is given to `save`, `maybe_save` or `report_metrics`.
        count: How many steps to keep.
        mode: "min" if lower values are better, or "max" if higher ones are.

    Raises:
        TypeError: If `metric` is not a str, or `count` is not an integer.
        ValueError: If `count` is below 1, or `mode` is neither "min" nor "max".

    Example:
        >>> with tk.CheckpointManager("run", keep_best=tk.Best("loss")) as manager:
        ...     for step, loss in [(1, 0.9), (2, 0.4), (3, 0.6), (4, 0.7)]:
        ...         manager.save(step, {"w": np.zeros(2)}, metrics={"loss": loss})
        >>> manager.best_step, manager.steps  # The latest step is always kept.
        (2, [2, 4])
    """

    metric: str
    count: int = 1
    mode: str = "min"

    def __post_init__(self) -> None:
        if type(self.metric) is not str:
            raise TypeError(f"Best takes a metric's name, not a {type(self.metric).__name__}.")
        object.__setattr__(self, "count", whole_number("count", self.count, least=1))
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode is 'min' or 'max', not {self.mode!r}.")


@dataclass(frozen=True)
class Rules:
    """The manager's `keep_*` arguments. Each field has a row in `_RULES`, which says what it does."""

    keep_last: int | None = None
    keep_best: tuple[Best, ...] = ()
    keep_every_steps: int | None = None
    keep_every_hours: float | None = None

    @classmethod
    def checked(cls, *in_order: Any, **by_name: Any) -> Rules:
        """Returns the rules for a user's values of the fields, or raises. `None` leaves a rule unset."""
        given = {name: value for name, value in vars(cls(*in_order, **by_name)).items() if value is not None}
        return cls(**{name: _RULES[name].checked(name, value) for name, value in given.items()})

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Rules:
        """Returns the rules that `as_record` has put into a manifest."""
        given = {name: record.get(name) for name in _RULES}
        bests = record.get("keep_best", ())
        given["keep_best"] = [Best(each["metric"], each["count"], each["mode"]) for each in bests]
        return cls.checked(**given)

    def as_record(self) -> dict[str, Any]:
        """Returns the rules that are set, as JSON data."""
        return {name: rule for name, rule in asdict(self).items() if rule}

    @property
    def keep_all(self) -> bool:
        """Whether no rule is set, so that every step stays."""
        return self == Rules()

    @property
    def need_facts(self) -> bool:
        """Whether a rule that is set needs the facts of every step, and not only the step numbers."""
        return any(rule.needs_facts and getattr(self, name) for name, rule in _RULES.items())

    def kept(self, steps: Sequence[int], facts: Mapping[int, Facts]) -> Kept:
        """Returns the steps that these rules keep.

        `steps` and `facts` both ascend. `facts` lacks the steps whose manifests cannot be read.
        """
        if self.keep_all:
            return {"no rule": steps}
        kept = {"latest": steps[-1:]}
        for name, rule in _RULES.items():
            if value := getattr(self, name):
                kept |= rule.kept(value, steps, facts)
        if self.need_facts and len(facts) != len(steps):
            kept["unreadable"] = [step for step in steps if step not in facts]
        return kept


class _Rule(NamedTuple):
    """What one field of `Rules` means."""

    checked: Callable[[str, Any], Any]
    """Takes the field's name and a user's value. Returns the value in a hashable form, or raises."""

    kept: Callable[[Any, Sequence[int], Mapping[int, Facts]], Kept]
    """Takes that value, the steps and their facts. Returns the steps that the rule keeps."""

    needs_facts: bool
    """Whether `kept` looks at the facts. Unless some rule does, most manifests are not read for it."""


def _keep_last(count: int, steps: Sequence[int], facts: Mapping[int, Facts]) -> Kept:
    return {f"last {count}": steps[-count:]}


def _keep_every_steps(interval: int, steps: Sequence[int], facts: Mapping[int, Facts]) -> Kept:
    return {f"every {interval} steps": [step for step in steps if not step % interval]}


def _keep_every_hours(hours: float, steps: Sequence[int], facts: Mapping[int, Facts]) -> Kept:
    return {f"every {hours:g} hours": spaced(facts, hours)}


def _keep_best(bests: tuple[Best, ...], steps: Sequence[int], facts: Mapping[int, Facts]) -> Kept:
    kept: Kept = {}
    for best in bests:
        kept[_reason_of(best)] = ranking(best, facts)
        # An evaluator may yet report that one of these is the best.
        kept[f"awaits {best.metric}"] = awaiting(steps, facts, best.metric)
    return kept


def _checked_bests(name: str, value: Any) -> tuple[Best, ...]:
    bests = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(each, Best) for each in bests):
        raise TypeError(f"{name} takes Best(metric, count, mode), or a list of those, not {value!r}.")
    return bests


_RULES = {
    "keep_last": _Rule(partial(whole_number, least=1), _keep_last, needs_facts=False),
    "keep_every_steps": _Rule(partial(whole_number, least=1), _keep_every_steps, needs_facts=False),
    "keep_every_hours": _Rule(positive_number, _keep_every_hours, needs_facts=True),
    "keep_best": _Rule(_checked_bests, _keep_best, needs_facts=True),
}
"""Every rule, by its field in `Rules`. A step's reasons are listed in this order."""


def ranking(best: Best, facts: Mapping[int, Facts]) -> list[int]:
    """Returns the steps that `best` keeps, the best first."""
    metric = best.metric
    # NaN is unequal to itself, so this leaves out both NaN and a missing metric.
    scores = {
        step: score for step, each in facts.items() if (score := each.metrics.get(metric, math.nan)) == score
    }
    choose = heapq.nsmallest if best.mode == "min" else heapq.nlargest
    # Both functions are stable, so the earlier of two equal steps wins.
    return choose(best.count, scores, key=scores.__getitem__)


def spaced(facts: Mapping[int, Facts], hours: float) -> list[int]:
    """Returns the first step, and each that was saved at least `hours` after the last one chosen.

    A step that was chosen when it was saved stays chosen, or losing an earlier one would shift all the rest.
    """
    chosen, since = [], -math.inf
    for step, each in facts.items():
        if is_spaced(each.time, since, hours) or each.kept_hours == hours:
            chosen.append(step)
            since = each.time
    return chosen


def is_spaced(time: float, since: float, hours: float) -> bool:
    """Says whether `time` is at least `hours` after `since`.

    A time before `since` counts too: one of the two dates is wrong, so nobody knows how long it has been.
    """
    return not since <= time < since + 3600 * hours


def awaiting(steps: Sequence[int], facts: Mapping[int, Facts], metric: str) -> list[int]:
    """Returns the steps after the last one that has the metric, the latest first."""
    waiting = []
    for step in reversed(steps):
        if step in facts and metric in facts[step].metrics:
            break
        waiting.append(step)
    return waiting


def _reason_of(best: Best) -> str:
    return f"{'lowest' if best.mode == 'min' else 'highest'} {best.count} by {best.metric}"


def kept_steps(rules: Rules, steps: Sequence[int], facts: Mapping[int, Facts], head: Facts | None) -> Kept:
    """Returns all steps that stay: those that the rules keep, and those that stay in spite of them.

    The second kind are the last good steps before a divergence, and those of an earlier job in the same
    folder. `head` has the facts of the latest step.
    """
    kept = rules.kept(steps, facts)
    if rules.keep_all or head is None:
        return kept
    last_good = head.last_good._replace(losses=diverged_losses(steps, facts, head.last_good))
    kept["last good"] = [step for step in last_good.steps if step in steps]
    # Until a manifest records a diverged loss that was reported late, the step that has it is the only
    # evidence. Without that step, the last good one would no longer be kept.
    late = last_good.losses.items() - head.last_good.losses.items()
    kept["first bad"] = [steps[bisect_left(steps, good + 1)] for _, good in late if good is not None]
    if head.own_since is not None:
        kept["of an earlier job"] = _of_earlier_jobs(steps, facts, head.own_since)
        # An earlier job's scores may be of another task, and must not push this one's best out.
        own = {step: each for step, each in facts.items() if step >= head.own_since}
        for best in rules.keep_best:
            kept[_reason_of(best)] = sorted({*kept[_reason_of(best)], *ranking(best, own)})
    return kept


def _of_earlier_jobs(steps: Sequence[int], facts: Mapping[int, Facts], own_since: int) -> list[int]:
    """Returns the steps before `own_since` that stay.

    Those are the latest, the unreadable and the last good ones, and each step that is kept by the rules that
    it was saved under.
    """
    earlier = steps[: bisect_left(steps, own_since)]
    known = {step: facts[step] for step in earlier if step in facts}
    kept = {*earlier[-1:], *(step for step in earlier if step not in known)}
    if known:
        kept.update(known[max(known)].last_good.steps.intersection(earlier))
    for rules in {each.rules for each in known.values()}:
        chosen = set[int]().union(
            *rules.kept(steps, facts).values(), *(ranking(best, known) for best in rules.keep_best)
        )
        kept.update(step for step in chosen if step in known and known[step].rules == rules)
    return sorted(kept)


def diverged_losses(
    steps: Sequence[int], facts: Mapping[int, Facts], recorded: LastGood
) -> dict[str, int | None]:
    """Returns, for each loss whose latest value is not finite, the step before its first such value.

    `recorded` is what the latest save knew, from steps that may have been deleted since.
    """
    diverged: dict[str, int | None] = {}
    recovered: dict[str, int] = {}  # the last step with a finite value
    for step, each in facts.items():
        bad = bad_losses(each.metrics)
        for name in each.metrics:
            if name not in bad:
                recovered[name] = step
                diverged.pop(name, None)
            elif name not in diverged:
                diverged[name] = steps[at - 1] if (at := bisect_left(steps, step)) else None
    for name, good in recorded.losses.items():
        if name not in recovered or (good is not None and recovered[name] <= good):
            diverged[name] = good
    return diverged


def bad_losses(metrics: Mapping[str, float]) -> list[str]:
    """Returns the metrics that are losses, by their names, and are NaN or infinite."""
    return [name for name, value in metrics.items() if value - value != 0 and _LOSS.match(name)]
