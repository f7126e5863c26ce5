"""Decides whether the destination of a copy holds the same run, so that two runs are never mixed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.native.manifest import manifest_of, original_of
from tensorkeep.steps.folder import Run, position_of
from tensorkeep.steps.records import read_facts
from tensorkeep.steps.retention import Facts
from tensorkeep.steps.signs import foreign_checkpoints, lost_steps


class _Step(NamedTuple):
    """What a step's manifest says of its ancestry. `original` and `parent` are ids of saves."""

    name: str
    original: str
    parent: str | None
    facts: Facts


def refuse_another_run(run: Run, there: Run, overwrite: bool) -> None:
    """Raises unless `there` is empty, or can be shown to be the same run at an earlier or a later time."""
    if any(ours != theirs for ours, theirs in zip(run.cuts, there.cuts, strict=False)):
        raise UnsupportedError(
            f"Cannot copy to {there.folder}: it has gone back to other steps than {run.folder} has, so the "
            "two cannot be one run. Choose another destination."
        )
    if not overwrite and (doubt := _doubt(run, there)):
        raise UnsupportedError(
            f"Cannot copy to {there.folder}: {doubt}, so it may be another run. Choose another "
            "destination, or pass --overwrite."
        )


def _doubt(run: Run, there: Run) -> str | None:
    """Returns a clause that says why `there` may be another run, or `None` if nothing suggests that."""
    if not there.steps:
        # A damaged step that the source has too is no reason to refuse, since the copy mends it.
        found = {*lost_steps(there), *foreign_checkpoints(there.folder, there.names)} - set(run.names)
        return f"it holds {first_few(sorted(found))}" if found else None
    ours, theirs = _steps_of(run), _steps_of(there)
    if not ours or not theirs:
        return None if there.steps.keys() <= run.steps.keys() else "no manifest says which run it holds"
    if lost := [step for step, each in theirs.items() if _would_be_lost(step, each, run, ours)]:
        return f"it has other checkpoints of the steps {first_few(lost)}"
    if not _ancestry(ours) & _ancestry(theirs):
        return f"its steps {first_few(list(theirs))} do not go back to those of {run.folder}"
    ours = {step: each for step, each in ours.items() if not there.abandons(position_of(each.name))}
    theirs = {step: each for step, each in theirs.items() if not run.abandons(position_of(each.name))}
    if forks := _forks(ours, theirs):
        return f"it has other checkpoints of the steps {first_few(forks)}"
    if ours.keys() - theirs.keys() and (
        strays := _skipped_steps(ours, theirs) + _skipped_steps(theirs, ours)
    ):
        return f"only one of the two has ever had the steps {first_few(sorted(strays))}"
    return None


def _steps_of(run: Run) -> dict[int, _Step]:
    """Returns the steps whose manifests can be read."""
    return {
        step: _Step(folder.name, original_of(manifest), (manifest.get("run") or {}).get("parent"), facts)
        for step, folder in run.steps.items()
        if (manifest := manifest_of(folder)) and (facts := read_facts(folder))
    }


def _would_be_lost(step: int, theirs: _Step, run: Run, ours: dict[int, _Step]) -> bool:
    """Says whether the copy would replace or abandon a step there, though the run itself has done neither."""
    if run.abandons(position_of(theirs.name)):
        return theirs.facts.time > max(
            [ours[max(ours)].facts.time, *(each.time + 1 for each in run.rollbacks)]
        )
    if step not in ours or ours[step].name != theirs.name:
        return False
    is_saved_again = ours[step].parent in (theirs.facts.id, theirs.original)
    return ours[step].original != theirs.original and not is_saved_again


def _forks(ours: dict[int, _Step], theirs: dict[int, _Step]) -> list[int]:
    """Returns the steps that a job has saved there, where our run went on from other saves of those steps."""
    followed = {each.facts.previous: each.parent for each in ours.values() if each.parent}
    return [
        step
        for step, each in theirs.items()
        if step not in ours
        and each.original == each.facts.id
        and followed.get(step, each.original) != each.original
    ]


def _ancestry(steps: dict[int, _Step]) -> set[str]:
    """Returns the ids of these steps' saves, and of the saves that they are known to descend from."""
    known = ((each.facts.id, each.original, each.parent, each.facts.origin) for each in steps.values())
    return {save_id for ids in known for save_id in ids if save_id}


def _skipped_steps(one: dict[int, _Step], other: dict[int, _Step]) -> list[int]:
    """Returns the steps of `other` that lie between two steps that `one` has saved in a row."""
    steps = list(other)
    return [
        stray
        for step, each in one.items()
        if each.facts.previous is not None
        for stray in steps[bisect_right(steps, each.facts.previous) : bisect_left(steps, step)]
    ]
