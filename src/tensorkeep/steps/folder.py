"""Names and lists the steps of a run, which is a folder with one checkpoint for each saved step.

A run has no index: its listing alone says what it holds. Going back to an earlier step starts a new *branch*.
The branch's *cut* is the first step that it takes over, and checkpoints of older branches from there on are
*abandoned*. A branch goes on from the one before it, unless a rollback (rollbacks.py) has begun it.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.native.checks import parsing
from tensorkeep.native.manifest import read_manifest
from tensorkeep.native.names import MANIFEST, save_id_of
from tensorkeep.steps.rollbacks import FOLDER as ROLLBACKS
from tensorkeep.steps.rollbacks import Rollback, rollbacks_in
from tensorkeep.storage import Folder
from tensorkeep.util.steps import require_step

_STEP = re.compile(r"step-(\d+)(?:-branch-([1-9]\d{0,5})-at-(\d+))?", re.ASCII)

Position = tuple[int, int]
"""A branch and a step. Checkpoints are saved in this order."""

Filter = Callable[[Position], bool]
"""Says whether a listing should include the step at a position."""


class Run(NamedTuple):
    """A run's folder, as it was when it was listed."""

    folder: Folder
    steps: dict[int, Folder]  # ascending, without the abandoned ones
    cuts: list[int]  # the cut of branch 1, 2, ...
    names: list[str]  # everything that the folder held
    unfinished: list[str]  # the names of the steps' folders that had no manifest
    is_certain: bool  # whether every cut is known, so that `steps` surely has no abandoned one
    rollbacks: Sequence[Rollback] = ()

    def checkpoint(self, step: int) -> Folder:
        """Returns the folder of a step. Raises `NotFoundError` if the run lacks it."""
        require_step(self.folder, step, self.steps)
        return self.steps[step]

    def abandons(self, position: Position) -> bool:
        """Says whether a later branch has taken over the step at this position."""
        branch, step = position
        if not self.rollbacks:
            return any(step >= cut for cut in self.cuts[branch:])
        parents, at = {each.branch: each.to[0] for each in self.rollbacks}, len(self.cuts)
        while at > branch and step < self.cuts[at - 1]:
            at = parents.get(at, at - 1)
        return at != branch and branch <= len(self.cuts)


def step_name(step: int, cuts: list[int]) -> str:
    """Returns the name of a step's folder on the branch that the last of `cuts` began."""
    return f"step-{step:08}" + (f"-branch-{len(cuts)}-at-{cuts[-1]}" if cuts else "")


def is_step_name(name: str) -> bool:
    """Says whether a folder's name is that of a step."""
    return _STEP.fullmatch(name) is not None


def position_of(path: str) -> Position:
    """Returns the branch and the step in the path or name of a step's folder."""
    match = _STEP.fullmatch(os.path.basename(path))
    assert match
    return int(match[2] or 0), int(match[1])


def step_folders(folder: Folder, present: list[str] | None = None) -> list[tuple[int, Folder]]:
    """Returns every folder that is named as a step, whether committed, abandoned or unfinished.

    `present` is the run's listing, if the caller has one already.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        matches = filter(None, map(_STEP.fullmatch, sorted(folder.names() if present is None else present)))
        return [(int(match[1]), folder.child(match[0])) for match in matches]
    return []


def list_run(folder: Folder, present: list[str] | None = None, wanted: Filter | None = None) -> Run:
    """Lists the committed steps of a run. A folder that does not exist is an empty run.

    `present` is a fresh listing, if the caller has one. Steps that `wanted` rejects are left out without a
    look. If it accepts a step, it must accept all those of later branches, whose names give the cuts.
    """
    run = _look_at(folder, present, wanted)
    # A trainer may commit one step and delete the other while we look. The run must not seem empty then, or
    # it would be taken for a new one.
    while not run.steps and run.unfinished:
        run, before = _look_at(folder, None, wanted), run
        if not run.steps and sorted(run.unfinished) == sorted(before.unfinished):
            break
    return run


def _look_at(folder: Folder, present: list[str] | None, wanted: Filter | None) -> Run:
    """Lists a run once, as `list_run` describes."""
    try:
        present = folder.names() if present is None else present
    except FileNotFoundError:
        present = []
    saved: list[tuple[int, int, str]] = []
    unfinished: list[str] = []
    known_cuts: dict[int, int] = {}
    matches = list(filter(None, map(_STEP.fullmatch, present)))
    if wanted:
        matches = [match for match in matches if wanted((int(match[2] or 0), int(match[1])))]
    committed = committed_among(folder, [match[0] for match in matches])
    for match in matches:
        if match[0] in committed:
            saved.append((int(match[2] or 0), int(match[1]), match[0]))
            if match[2]:
                known_cuts[int(match[2])] = int(match[3])
        else:
            unfinished.append(match[0])
    saved.sort()
    rollbacks = rollbacks_in(folder) if ROLLBACKS in present else []
    for each in rollbacks:
        known_cuts[each.branch] = each.to[1] + 1
    branches = range(1, max(known_cuts, default=0) + 1)
    # Retention may have removed a whole branch. Then only later manifests know where it was cut.
    for _, _, name in reversed(saved):
        if all(branch in known_cuts for branch in branches):
            break
        with suppress(CorruptError, NotFoundError, PermissionError), parsing(folder.child(name), MANIFEST):
            recorded = read_manifest(folder.child(name))["run"]["cuts"]
            known_cuts = dict(enumerate(map(int, recorded), 1)) | known_cuts
    for each in rollbacks:  # The branches that it passes over are out of the run's line, so any cut will do.
        known_cuts = dict.fromkeys(range(each.to[0] + 1, each.branch), each.to[1] + 1) | known_cuts
    cuts = [known_cuts.get(branch, known_cuts[branches[-1]]) for branch in branches]
    run = Run(folder, {}, cuts, present, unfinished, all(each in known_cuts for each in branches), rollbacks)
    steps = {step: name for branch, step, name in saved if not cuts or not run.abandons((branch, step))}
    return run._replace(steps={step: folder.child(steps[step]) for step in sorted(steps)})


def committed_among(folder: Folder, steps: list[str]) -> set[str]:
    """Returns the names of the steps that have a manifest.

    A step that cannot be looked into counts too, if a later one has a manifest. Otherwise its error is
    raised, since it may be the latest.
    """
    try:
        return folder.holders_of(MANIFEST, steps)
    except OSError as error:
        # An object store has retried already, so asking for each step would only repeat the wait.
        if folder.is_remote and not isinstance(error, PermissionError):
            raise
    committed: set[str] = set()
    for name in sorted(steps, key=position_of, reverse=True):
        try:
            if folder.child(name).has(MANIFEST):
                committed.add(name)
        except OSError:
            if not committed:
                raise
            committed.add(name)
    return committed


def open_run(folder: Folder, wanted: Filter | None = None) -> Run:
    """Lists a path that the user has called a run. Raises `UnsupportedError` for a file or one checkpoint."""
    try:
        if not (folder.has(MANIFEST) and any(map(save_id_of, folder.names()))):
            return list_run(folder, None, wanted)
        problem = "holds one checkpoint, not a run. Use restore() for it, or give the folder above"
    except NotADirectoryError:
        problem = "is a file, and a run is a folder. Choose another path"
    raise UnsupportedError(f"{folder} {problem}.")
