"""A run: a folder of checkpoints, one for each saved step. It has no index; listing it is the truth.

Going back to an earlier step starts a new *branch*. Its *cut* is the first step that it takes
over: checkpoints of older branches from there on are abandoned.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.native.checks import parsing
from tensorkeep.formats.native.manifest import read_manifest
from tensorkeep.formats.native.names import MANIFEST, is_index, save_id_of, writer_of
from tensorkeep.storage import Folder

_STEP = re.compile(r"step-(\d+)(?:-branch-([1-9]\d{0,5})-at-(\d+))?", re.ASCII)

Position = tuple[int, int]
"""A branch and a step. Checkpoints are saved in this order."""


class Run(NamedTuple):
    folder: Folder
    steps: dict[int, Folder]  # ascending, without the abandoned ones
    cuts: list[int]  # of branch 1, 2, ...
    names: list[str]  # of all that the folder held
    unfinished: list[str]  # of the steps' folders that had no manifest
    is_certain: bool  # that no step of an older branch is an abandoned one

    def checkpoint(self, step: int) -> Folder:
        if step not in self.steps:
            present = (
                f"It has the steps {first_few(list(self.steps), 50)}" if self.steps else "It has no steps"
            )
            raise NotFoundError(f"The run {self.folder} has no checkpoint of step {step!r}. {present}.")
        return self.steps[step]


def step_name(step: int, cuts: list[int]) -> str:
    return f"step-{step:08}" + (f"-branch-{len(cuts)}-at-{cuts[-1]}" if cuts else "")


def is_step_name(name: str) -> bool:
    return _STEP.fullmatch(name) is not None


def position_of(path: str) -> Position:
    match = _STEP.fullmatch(os.path.basename(path))
    assert match
    return int(match[2] or 0), int(match[1])


def step_folders(folder: Folder) -> list[tuple[int, Folder]]:
    """All that are named as steps: committed, abandoned or unfinished."""
    with suppress(FileNotFoundError, NotADirectoryError):
        matches = filter(None, map(_STEP.fullmatch, sorted(folder.names())))
        return [(int(match[1]), folder.child(match[0])) for match in matches]
    return []


def lacking_manifests(run: Run) -> list[str]:
    """Steps that have all their data but no manifest. A bad copy leaves those; a kill also leaves a mark."""
    with suppress(FileNotFoundError, NotADirectoryError):
        steps = [(name, run.folder.child(name).names()) for name in sorted(run.unfinished)]
        unmarked = [(name, files) for name, files in steps if not any(map(writer_of, files))]
        return [name for name, files in unmarked if MANIFEST not in files and any(map(is_index, files))]
    return []


def list_run(folder: Folder, present: list[str] | None = None) -> Run:
    """The committed steps. A folder that does not exist is an empty run. `present` is a fresh listing."""
    run = _look_at(folder, present)
    # A trainer may commit one step and delete the other between two looks. That is no new run.
    while not run.steps and run.unfinished:
        run, before = _look_at(folder), run
        if not run.steps and sorted(run.unfinished) == sorted(before.unfinished):
            break
    return run


def _look_at(folder: Folder, present: list[str] | None = None) -> Run:
    try:
        present = folder.names() if present is None else present
    except FileNotFoundError:
        present = []
    saved: list[tuple[int, int, str]] = []
    unfinished: list[str] = []
    known_cuts: dict[int, int] = {}
    matches = list(filter(None, map(_STEP.fullmatch, present)))
    committed = folder.holders_of(MANIFEST, [match[0] for match in matches])
    for match in matches:
        if match[0] in committed:
            saved.append((int(match[2] or 0), int(match[1]), match[0]))
            if match[2]:
                known_cuts[int(match[2])] = int(match[3])
        else:
            unfinished.append(match[0])
    saved.sort()
    branches = range(1, max(known_cuts, default=0) + 1)
    # Retention may have removed a whole branch. Then only later manifests know where it was cut.
    for _, _, name in reversed(saved):
        if all(branch in known_cuts for branch in branches):
            break
        with suppress(CorruptError, NotFoundError), parsing(folder.child(name), MANIFEST):
            known_cuts = (
                dict(enumerate(map(int, read_manifest(folder.child(name))["run"]["cuts"]), 1)) | known_cuts
            )
    cuts = [known_cuts.get(branch, known_cuts[branches[-1]]) for branch in branches]
    steps = {step: name for branch, step, name in saved if all(step < cut for cut in cuts[branch:])}
    return Run(
        folder,
        {step: folder.child(steps[step]) for step in sorted(steps)},
        cuts,
        present,
        unfinished,
        all(branch in known_cuts for branch in branches),
    )


def open_run(folder: Folder) -> Run:
    """As `list_run`, for a path that the user has called a run."""
    try:
        if not (folder.has(MANIFEST) and any(map(save_id_of, folder.names()))):
            return list_run(folder)
        problem = "holds one checkpoint, not a run. Use restore() for it, or give the folder above"
    except NotADirectoryError:
        problem = "is a file, and a run is a folder. Choose another path"
    raise UnsupportedError(f"{folder} {problem}.")
