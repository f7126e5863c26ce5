"""Lists the checkpoints of a run, or those that a user has named, as one series of steps."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensorkeep.catalog.opening import steps_of, trainer_run
from tensorkeep.catalog.trainer.run import metrics_of
from tensorkeep.errors import first_few
from tensorkeep.formats.common.location import Location
from tensorkeep.steps.folder import is_step_name, list_run
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.retention import Facts
from tensorkeep.storage import PathLike, locate, locate_parent


class Member(NamedTuple):
    """One checkpoint of a series."""

    step: float
    path: PathLike
    metrics: Mapping[str, float] = {}
    once_finite: Collection[str] = ()  # keys that its run has seen finite, perhaps in a step that is gone
    is_of_a_run: bool = False  # whether it was found in a listing, and so may be deleted before it is read
    numbers: Mapping[str, float] = {}  # the floats at the top of its state, once it has been read


def series_of(paths: Sequence[PathLike]) -> list[Member]:
    """Returns the steps of one run, or else the checkpoints at these paths, ascending."""
    if len(paths) == 1 and (steps := steps_of(paths[0])):
        run = list_run(folder := locate(paths[0]))
        facts = Metrics(folder).facts(run.steps) if run.steps else {}
        members = [_member(step, path, facts.get(int(step))) for step, path in steps.items()]
        return [each._replace(is_of_a_run=True) for each in members]
    members = []
    for step, path in zip(_steps_in_names(list(map(str, paths))), paths, strict=True):
        at = Location(*locate_parent(path))
        is_own = is_step_name(at.name) and at.names is not None
        members.append(
            _member(step, path, Metrics(at.parent).facts({0: at.folder}).get(0) if is_own else None)
        )
    return sorted(members, key=lambda each: each.step)


def _member(step: float, path: PathLike, facts: Facts | None) -> Member:
    if facts:
        return Member(step, path, facts.metrics, facts.last_good.tensors.keys())
    at = Location(*locate_parent(path))
    return Member(step, path, metrics_of(at) if at.name.startswith("checkpoint-") else {})


def _steps_in_names(paths: list[str]) -> list[int]:
    """Returns the numbers that tell the paths apart, since a shell puts epoch10 before epoch2.

    One that follows the word "step" comes first. Without such numbers, the paths count from 1 as they stand.
    """
    paths = [re.sub(r"(?i)(\d{1,9})k(?![a-z])", r"\g<1>000", path) for path in paths]
    if steps := _numbers_in(paths):
        return steps
    numbered = [path for path in paths if re.search(r"\d", os.path.basename(path.rstrip("/")))]
    others, steps = [path for path in paths if path not in numbered], _numbers_in(numbered)
    if (
        others
        and steps
        and (steps != sorted(steps) or any("best" in os.path.basename(each) for each in others))
    ):
        raise ValueError(
            f"{first_few(others)} has no step in its name, so its turn is unknown. Leave it out."
        )
    return list(range(1, len(paths) + 1))


def _numbers_in(paths: list[str]) -> list[int]:
    named = [re.findall(r"(?i)(?:step|checkpoint)[-_=]?(\d{1,18})", path)[-1:] for path in paths]
    found = [re.findall(r"\d{1,18}", path) for path in paths] if len(paths) > 1 else [[]]
    for column in (*zip(*named, strict=False), *zip(*found, strict=False)):
        if len(set(map(int, column))) == len(paths):
            return list(map(int, column))
    return []


class Events(NamedTuple):
    """What has happened to a run beside its saves."""

    resumes: Sequence[int] = ()
    """The steps that it was resumed from, as far as a later save has recorded them."""
    rollbacks: Sequence[tuple[int, int]] = ()
    """For each, the latest step until then, and the one that it went back to."""


def events_of(paths: Sequence[PathLike]) -> Events:
    """Returns the resumes and rollbacks of a run. A list of checkpoints has none."""
    at = Location(*locate_parent(paths[0]))
    if len(paths) > 1 or not at.names:
        return Events()
    if (run := list_run(at.folder)).steps:
        facts = Metrics(at.folder).recorded(run.steps[max(run.steps)])
        return Events(
            facts.resumes if facts else (), [(each.before[1], each.to[1]) for each in run.rollbacks]
        )
    trainer = trainer_run(at)
    return Events((), [(each.before, each.to) for each in trainer.rollbacks] if trainer else ())
