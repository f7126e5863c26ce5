"""Examines a whole run for the command: why each step is kept, and what could be deleted."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tensorkeep.native import leftovers, names
from tensorkeep.native.manifest import peek_id
from tensorkeep.native.writer import delete_checkpoint
from tensorkeep.steps.divergence import last_finite_steps, not_finite_in
from tensorkeep.steps.folder import Run, position_of, step_folders
from tensorkeep.steps.leases import leased_from
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.retention import Facts, Rules, kept_steps
from tensorkeep.steps.space import statuses
from tensorkeep.storage import FileStatus, Folder, owners

LEFTOVERS = "remains of a save"


class Removal(NamedTuple):
    """Something that could be deleted, with the reason to show and the function that deletes it."""

    step: int | None
    path: str
    reason: str
    carry_out: Callable[[], object]
    files: Sequence[FileStatus] = ()


def reasons_to_keep(run: Run, metrics: Metrics) -> dict[int, list[str]]:
    """Returns why each step is kept, by the rules of the latest save. An empty list means that it is not."""
    head = _latest_facts(run.steps, metrics)
    return _reasons(run.folder, run.steps, head.rules if head else Rules(), metrics, head)


def removals(
    run: Run, rules: Rules | None, damaged: Collection[int], unreadable: Collection[int]
) -> list[Removal]:
    """Returns all that could be deleted from a run, in the order in which to do so.

    An abandoned step must go before the branch that abandoned it. If `rules` are given, they apply to all
    steps. Without them, each step is kept as the manager that saved the latest would keep it.
    """
    found: list[Removal] = []

    def add(step: int, folder: Folder, reason: str) -> None:
        if not folder.is_link():
            save_id = peek_id(folder)
            delete = partial(_delete, run, folder, save_id)
            found.append(Removal(step, folder.path, reason, delete, _files_of(folder, save_id)))

    # The rules go by the whole steps alone, so that a damaged one cannot crowd a whole one out.
    whole = {step: each for step, each in run.steps.items() if step not in damaged and step not in unreadable}
    metrics, leased = Metrics(run.folder), leased_from(run.folder, time.time())
    head = _with_divergence(latest := _latest_facts(whole, metrics), whole, metrics)
    folders = step_folders(run.folder, run.names)
    if whole and not _has_no_good_step(latest, head, whole):  # An abandoned one may be the only way back.
        for step, folder in folders:
            is_leased = leased is not None and position_of(folder.path) >= leased
            if run.abandons(position_of(folder.path)) and not is_leased and folder.name not in run.unfinished:
                with suppress(PermissionError):
                    add(step, folder, "abandoned")
    # A lease may keep an abandoned step, which would come back if the branch that abandoned it went.
    if leased is None:
        for step in damaged:
            add(step, run.steps[step], "damaged")
    reasons = _reasons(run.folder, whole, rules or (head.rules if head else Rules()), metrics, head)
    for step in whole:
        if not reasons[step] or (rules and reasons[step] == ["of an earlier job"]):
            add(step, whole[step], "no rule keeps it")
    own_since = (head and head.own_since) or 0
    return (
        found + _leftovers_of_steps(run, folders, whole, own_since) + loose_leftovers(run.folder, run.names)
    )


def _has_no_good_step(recorded: Facts | None, head: Facts | None, whole: Collection[int]) -> bool:
    """Says whether the latest save has recorded a divergence, and no step from before it is whole."""
    has_diverged = recorded and (recorded.last_good.tensors or recorded.last_good.losses)
    return bool(head and has_diverged and head.last_good.steps.isdisjoint(whole))


def _leftovers_of_steps(
    run: Run, folders: list[tuple[int, Folder]], whole: Mapping[int, Folder], own_since: int
) -> list[Removal]:
    """Returns what killed saves have left in the steps' folders, and empty folders before the latest step."""
    found: list[Removal] = []
    empty = {name for name, present in run.folder.contents(run.unfinished).items() if not present}
    latest = max(whole, default=-1)
    for step, folder in folders:
        # Files without a mark may be a checkpoint that lost its manifest. They go only if the same job has
        # saved a whole step since.
        with suppress(PermissionError):
            found += _leftovers(step, folder, unmarked_too=own_since <= step <= latest)
        is_passed = whole and position_of(folder.path) < position_of(whole[latest].path)
        if is_passed and folder.name in empty and folder.exists():
            found.append(Removal(step, folder.path, LEFTOVERS, folder.remove_if_empty))
    return found


def loose_leftovers(folder: Folder, present: list[str]) -> list[Removal]:
    """Returns what killed saves and exports have left directly in a folder, which need not be a run."""
    found = _leftovers(None, folder, unmarked_too=names.MANIFEST in present)
    for name in owners.deserted_temporary_files(folder, present):
        remove = partial(folder.remove, name)
        found.append(Removal(None, folder.child(name).path, LEFTOVERS, remove, statuses(folder, [name])))
    return found


def _leftovers(step: int | None, folder: Folder, *, unmarked_too: bool) -> list[Removal]:
    return [
        Removal(step, folder.path, LEFTOVERS, each.remove, statuses(folder, each.files))
        for each in leftovers.leftovers_in(folder)
        if (each.is_deserted() if each.is_marked else unmarked_too)
    ]


def _files_of(step: Folder, save_id: str | None) -> list[FileStatus]:
    """Returns the files that deleting a step removes. Without an id, those are the files of every save."""
    with suppress(FileNotFoundError):
        saves = leftovers.files_by_save(step.names())
        own = saves.get(save_id or "") or [name for files in saves.values() for name in files]
        return statuses(step, [names.MANIFEST, *own])
    return []


def _latest_facts(steps: Mapping[int, Folder], metrics: Metrics) -> Facts | None:
    return next(filter(None, map(metrics.recorded, reversed(list(steps.values())))), None)


def _with_divergence(head: Facts | None, steps: Mapping[int, Folder], metrics: Metrics) -> Facts | None:
    """Returns the latest step's facts, with its last good steps found anew if they are unknown or lost."""
    if head is None or (head.not_finite is not None and head.last_good.steps <= steps.keys()):
        return head
    *before, last = steps
    keys = not_finite_in(steps[last]) if head.not_finite is None else head.last_good.tensors
    tensors = last_finite_steps(
        keys,
        {step: steps[step] for step in before},
        lambda folder: (facts := metrics.recorded(folder)) and facts._replace(not_finite=None),
    )
    return head._replace(last_good=head.last_good._replace(tensors=tensors))


def _reasons(
    folder: Folder, steps: Mapping[int, Folder], rules: Rules, metrics: Metrics, head: Facts | None
) -> dict[int, list[str]]:
    kept = kept_steps(rules, list(steps), metrics.facts(steps), head)
    if (leased := leased_from(folder, time.time())) is not None:
        kept["leased"] = [step for step, each in steps.items() if position_of(each.path) >= leased]
    reasons: dict[int, list[str]] = {step: [] for step in steps}
    for reason, some in kept.items():
        for step in dict.fromkeys(some):
            reasons[step].append(reason)
    return reasons


def _delete(run: Run, folder: Folder, save_id: str | None) -> None:
    """Deletes a step and its reported metrics, unless it has been saved again since `save_id` was read."""
    if peek_id(folder) != save_id:
        return
    # A damaged manifest cannot name its files, so all go but those of a save that is still running.
    if not delete_checkpoint(folder) and folder.has(names.MANIFEST):
        files = leftovers.files_by_save(folder.names())
        folder.remove(names.MANIFEST)
        with suppress(FileNotFoundError):  # A trainer has swept the folder away meanwhile.
            folder.sync()
        for each in (leftovers.Leftovers(folder, *item) for item in files.items()):
            if not each.is_marked or each.is_deserted():
                each.remove()
        folder.remove_if_empty()
    Metrics(run.folder).forget(folder, save_id)
