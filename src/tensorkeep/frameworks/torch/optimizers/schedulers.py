"""The places of learning-rate schedulers and the gradient scaler.

Their own loads accept anything, so what is stored is checked here.
"""

from __future__ import annotations

import copy
import inspect
from functools import partial
from typing import Any

from tensorkeep.contract.places import Builder, Order, Place, Plan, Walk
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.optimizers import releases, swa
from tensorkeep.frameworks.torch.optimizers.launch_settings import (
    FUNCTION_NAME,
    FUNCTIONS,
    SCHEDULER_FIELDS,
    scheduler_launch,
)
from tensorkeep.frameworks.torch.optimizers.optimizer import SCHEDULERS, OptimizerPlace
from tensorkeep.frameworks.torch.optimizers.rescheduling import Progress, Rescheduled
from tensorkeep.objects import settings
from tensorkeep.objects.stateful import STATE_DICT, Stateful
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, children_of, join

_ACCELERATED = "AcceleratedScheduler"


def _state_of(scheduler: Any) -> Any:
    return swa.without_functions(scheduler, scheduler.state_dict())


def _load(scheduler: Any, state: Any) -> None:
    scheduler.load_state_dict(releases.with_novelties(state, scheduler))
    swa.follow_names(scheduler)


_SCHEDULER = STATE_DICT._replace(get=_state_of, put=_load, order=Order.SCHEDULER)


class _SchedulerPlace(Stateful):
    """The place of a scheduler. It also compares the settings with those of the saved run's launch."""

    __slots__ = ("differences", "launch", "steps")

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler, _SCHEDULER)
        swa.name_functions(scheduler)
        self.launch = scheduler_launch(scheduler)
        self.differences: settings.Differences | None = None
        self.steps: Any = None

    @property
    def launch_record(self) -> settings.Values:
        return self.launch.record

    def conforms(self, stored: Branch) -> bool:
        return super().conforms(stored) and not releases.has_pickled_functions(stored)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if plan.is_partial:
            plan.needs_whole_state()
        if hasattr(self.target, "optimizer"):
            plan.shared.setdefault(SCHEDULERS, []).append(self.target)
        # It is matched after the optimizer, which knows whether its groups have moved.
        plan.postpone(Order.SCHEDULER, partial(self._match, stored, key, plan))

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        if releases.has_pickled_functions(stored):
            stored = releases.without_functions(stored, self.target, key, plan)
            plan.assign(self, stored)
        Stateful.match(self, stored, key, plan)
        parts = {name: each.read() for name, each in children_of(stored).items() if isinstance(each, Value)}
        # Without a record of the launch, the stored attributes are the best guess. That guess is too weak to
        # refuse a restore, so it serves only settings="live".
        recorded = settings.recorded_in(stored)
        if recorded is None and plan.settings == "live":
            recorded = settings.exactly(parts)
        if recorded is None and not plan.is_warm:
            for name, ours in self.launch.values.items():
                if name in parts and not plan.skips(join(key, name)):
                    settings.report_unknown(join(key, name), settings.as_plain(parts[name]), ours[0], plan)
        self.differences = settings.compare(self.launch, recorded, key, plan)
        self.steps = parts.get("last_epoch", _steps_of_chain(stored))
        for name in self.differences.saved:
            is_in_code = name.endswith(FUNCTION_NAME) or "." in name
            if FUNCTIONS in name and (is_in_code or inspect.isfunction(_holder_of(self.target, name))):
                plan.mismatch(
                    join(key, name), "it is a variable of your function, which only you can set back"
                )
        if plan.settings == "live" and hasattr(self.target, "optimizer"):
            siblings = plan.shared.setdefault((Rescheduled, id(self.target.optimizer)), [])
            siblings.append(self)
            if len(siblings) == 1:
                plan.postpone(Order.OBJECT, partial(_reschedule, siblings, key, plan))

    def result(self, builder: Builder) -> Any:
        super().result(builder)
        if self.differences is not None:
            builder.later(Order.SCHEDULER, self, partial(self._apply_settings, self.differences))
        if rescheduled := builder.plan.shared.get((Rescheduled, self)):
            builder.later(Order.OBJECT, self, rescheduled)
        return self.target

    def _apply_settings(self, differences: settings.Differences) -> None:
        """Sets each changed setting to the side that has won, after the stored state has been loaded."""
        start = self.launch.snapshot
        for name, value in differences.saved.items():
            # No state_dict() has the keywords of a partial, so the load has not set them.
            if isinstance(function := _holder_of(self.target, name), partial):
                function.keywords[name.rpartition("/")[2]] = value
        for name, value in differences.live.items():
            if FUNCTIONS not in name:
                value = copy.deepcopy(start.state[name]) if start and name in start.state else value
                setattr(_holder_of(self.target, name), name.rpartition("/")[2], value)
        swa.follow_names(self.target)
        differences.commit()

    def objection(self, stored: Branch, plan: Plan) -> str | None:
        saved, ours = (
            each.notes.get("class", "").rpartition(":")[2].rpartition(".")[2] for each in (stored, self)
        )
        # accelerate's wrapper does not say which class it wrapped.
        saved = "" if saved == _ACCELERATED else saved
        # A plain state_dict names no class, and may be from another release of torch.
        differs = (
            saved != ours if saved else releases.is_of_another(stored.children, self.children, self.target)
        )
        if differs:
            name = type(self.target).__name__
            return f"the state of {saved or 'another scheduler'} is stored, which {name} cannot use"
        if stored.notes.get("parts", self.notes.get("parts")) != self.notes.get("parts"):
            return f"it is made of {self.notes.get('parts')}, but {stored.notes['parts']} are stored"
        for name in ("base_lrs", "min_lrs", private.SCHEDULER_PARTS):
            theirs, mine = (len(children_of(side.children.get(name))) for side in (stored, self))
            if theirs and mine and theirs != mine:
                return f"it has {mine} {name}, but {theirs} are stored"
        optimizer = getattr(self.target, "optimizer", None)
        if any(
            isinstance(each, OptimizerPlace) and each.target is optimizer and each.groups_moved
            for each in plan.taken
        ):
            return "it goes by the order of its optimizer's groups, which is not the order that was saved"
        return None


def _steps_of_chain(stored: Node) -> Any:
    """Returns the step count of a stored `ChainedScheduler`'s first part, since it has none of its own."""
    parts = children_of(stored).get(private.SCHEDULER_PARTS)
    if isinstance(parts, Value):
        return parts.read()[0].get("last_epoch")
    count = children_of(children_of(parts).get(0)).get("last_epoch")
    return count.read() if isinstance(count, Value) else None


def _holder_of(scheduler: Any, name: str) -> Any:
    """Returns the scheduler, part or function that has the setting with this path."""
    holder = scheduler
    for step in name.split("/")[:-1]:
        holder = holder[int(step)] if step.isdigit() else getattr(holder, step)
    return holder


def _reschedule(places: list[_SchedulerPlace], key: str, plan: Plan) -> None:
    """Plans to recompute the rates of one optimizer's schedulers, if the new settings change them."""
    optimizer = places[0].target.optimizer
    owners = (each for each in plan.taken if isinstance(each, OptimizerPlace) and each.target is optimizer)
    changed = {name for owner in owners for group in owner.groups.values() for name in group.live}
    has_new_rate = not changed.isdisjoint({"lr", *SCHEDULER_FIELDS})
    if not has_new_rate and not any(each.differences and each.differences.live for each in places):
        return
    progress = [Progress(each.target, each.launch.snapshot, each.steps) for each in places]
    if not all(reached.can_be_computed for reached in progress):
        if has_new_rate:
            plan.shared[Rescheduled, places[0]] = partial(
                _take_rates_as_given, [each.target for each in places]
            )
        return
    try:
        plan.shared[Rescheduled, places[0]] = Rescheduled(progress).apply
    except Exception as error:
        plan.mismatch(key, f"the new schedule does not reach step {progress[0].steps} ({error})")


def _take_rates_as_given(schedulers: list[Any]) -> None:
    """Makes schedulers that cannot be replayed go on from the rates that their optimizer now has."""
    for scheduler in schedulers:
        for name, source in ("base_lrs", "initial_lr"), (private.LAST_RATES, "lr"):
            if hasattr(scheduler, name):
                groups = scheduler.optimizer.param_groups
                setattr(scheduler, name, [copy.copy(group.get(source, group["lr"])) for group in groups])


def is_accelerated(cls: type) -> bool:
    """Says whether the class is accelerate's wrapper around a scheduler."""
    return cls.__name__ == _ACCELERATED


def describe_scheduler(scheduler: Any, key: str, walk: Walk) -> Place:
    """Returns the place of a scheduler, or of the one that accelerate has wrapped."""
    # accelerate's wrapper hides the scheduler's class, and adds no state.
    if is_accelerated(type(scheduler)):
        return walk.visit(scheduler.scheduler, key)
    place = _SchedulerPlace(scheduler)
    record = settings.with_earlier(key, place.launch)
    if walk.saving:
        place.notes[settings.NOTE] = record
    if parts := getattr(scheduler, private.SCHEDULER_PARTS, None):
        place.notes["parts"] = [type(part).__name__ for part in parts]
    return place.unfold(key, walk)


def _check_scaler(scaler: Any, stored: dict[Any, Any]) -> str | None:
    """Returns an objection if only one of the stored and the live scaler is enabled."""
    if scaler.is_enabled() == ("scale" in stored):
        return None
    stored_is, live_is = ("disabled", "enabled") if scaler.is_enabled() else ("enabled", "disabled")
    return f"the stored scaler is {stored_is}, but that of the state is {live_is}"


SCALER = STATE_DICT._replace(check=_check_scaler)
