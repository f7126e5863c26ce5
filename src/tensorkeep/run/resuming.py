"""Finds the checkpoint that a run resumes from. Only rank 0 looks, so that all ranks try the same ones."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal

from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few, warn
from tensorkeep.native.names import MANIFEST
from tensorkeep.run.ranks import Ranks
from tensorkeep.source.source import Source
from tensorkeep.steps.folder import Position, Run, open_run, position_of
from tensorkeep.steps.metrics import chosen_step
from tensorkeep.steps.retention import Best
from tensorkeep.steps.signs import BROKEN_LINK, foreign_checkpoints, has_lost_checkpoint, lost_steps
from tensorkeep.steps.writer import Head, head_of
from tensorkeep.storage import Folder

Step = int | Literal["best"]


class Search:
    """The search of one `resume`: for the given `step`, or else for the latest step that is whole.

    `links` are the symbolic links that led to the folder. `has_start` says that `init_from` was given.
    """

    def __init__(
        self,
        folder: Folder,
        links: list[str],
        step: Step | None,
        keep_best: tuple[Best, ...],
        ranks: Ranks,
        *,
        has_start: bool,
    ) -> None:
        self._folder, self._step, self._keep_best, self._ranks = folder, step, keep_best, ranks
        self._links, self._has_start = links, has_start
        self._lost: dict[str, str] = {}
        self.folder = folder
        """That of the step which has been restored."""
        self.passed_over: list[int] = []
        """The later steps that are damaged, or have lost their manifests."""
        self.seen: tuple[Run, Head | None] | None = None
        """The run as rank 0 saw it before the restore, during which another job may replace its head."""

    def restore(self, fill: Callable[[Folder], object]) -> int | None:
        """Calls `fill` with each candidate until one is whole. Returns its step, or `None` for a new run."""
        candidates = self._look()
        while True:
            try:
                return self._first_whole(candidates, fill)
            except NotFoundError:
                before, candidates = candidates, self._look()
                # If the steps have changed, another job's retention deleted one meanwhile, so the search
                # starts again.
                if before == candidates:
                    raise

    def summary(self, step: int | None) -> str:
        """Returns a line for the log, on what `restore` has done."""
        if step is None:
            return f"Starting a new run in {self._folder}, which has no checkpoint."
        passed = f", passing over the damaged steps {first_few(sorted(self.passed_over))}" * bool(
            self.passed_over
        )
        return f"Resumed step {step} from {self.folder}{passed}."

    def _look(self) -> list[Any]:
        """Returns the candidates that rank 0 finds, on every rank."""
        with self._ranks.call("resume()") as call:
            return call.on_rank_zero(self._candidates)

    def _candidates(self) -> list[Any]:
        """Returns the steps to try, each with its folder's name, the latest first."""
        run = open_run(self._folder)
        self.seen = run, head_of(run)
        if self._step is None:
            self._lost = lost_steps(run)
            self._refuse_broken_links(position_of(self.seen[1].path) if self.seen[1] else (0, -1))
            self._check_rollback(run)
            if not run.steps:
                self._refuse_signs_of_a_run(run)
        steps = reversed(run.steps) if self._step is None else [chosen_step(run, self._step, self._keep_best)]
        return [(step, run.steps[step].name) for step in steps]

    def _check_rollback(self, run: Run) -> None:
        """Warns if the step that a rollback chose is gone, and raises if nothing before it is left."""
        if not run.rollbacks or (run.steps and max(run.steps) >= run.rollbacks[-1].to[1]):
            return
        if run.steps and run.rollbacks[-1].branch < len(run.cuts):  # It has gone further back since.
            return
        finding = f"{self._folder} was rolled back to step {run.rollbacks[-1].to[1]}, which is gone."
        if not run.steps:
            raise NotFoundError(
                f"{finding} Choose another with `tensorkeep rollback`, or use another folder."
            )
        warn(f"{finding} Going on from an earlier step.")

    def _refuse_broken_links(self, latest: Position) -> None:
        """Raises if the folder, or a step after `latest`, is a broken link.

        A disk that is not mounted is no damage, so the steps on it must not be passed over.
        """
        steps = [
            name for name, state in self._lost.items() if state == BROKEN_LINK and position_of(name) > latest
        ]
        broken = [link for link in self._links if not os.path.exists(link)]
        if broken := broken + [self._folder.child(name).path for name in steps]:
            raise NotFoundError(
                f"Cannot resume {self._folder}: {broken[-1]} is {BROKEN_LINK}, {os.readlink(broken[-1])}. "
                "Mount or create that folder, or remove the link to go on without what it held."
            )

    def _refuse_signs_of_a_run(self, run: Run) -> None:
        """Raises if a folder without steps has held a run, which must not silently restart at step 0."""
        found = [f"{name} has {state}." for name, state in list(self._lost.items())[-8:]]
        if has_lost_checkpoint(run.names):
            found.append(f"It has the data of one checkpoint, but no {MANIFEST}.")
        if found:
            raise self._none_whole([*found, "Copy the run again with all its files, or use another folder."])
        if not self._has_start and (found := foreign_checkpoints(run.folder, run.names)):
            raise UnsupportedError(
                f"{self._folder} holds {first_few(found[::-1], 4)}, which no CheckpointManager has saved, "
                "so it is no new run. To go on from a checkpoint, pass init_from=lambda state: "
                "tensorkeep.restore(path, state). To start anew, use another folder."
            )

    def _first_whole(self, candidates: list[Any], fill: Callable[[Folder], object]) -> int | None:
        damage: list[str] = []
        for step, name in candidates:
            try:
                fill(self._folder.child(name))
            except CorruptError as error:
                if self._step is not None:
                    raise
                warn(f"Passing over step {step}. {error}")
                damage.append(str(error))
                self.passed_over.append(step)
            else:
                lost = (position_of(each) for each in self._lost)
                self.passed_over += [each[1] for each in lost if each > position_of(name)]
                self.folder = self._folder.child(name)
                self._warn_of_doubts(position_of(name))
                return int(step)
        if damage:
            raise self._none_whole(damage)
        return None

    def _none_whole(self, damage: list[str]) -> CorruptError:
        return CorruptError("\n".join([f"No checkpoint of the run {self._folder} is whole.", *damage]))

    def _warn_of_doubts(self, resumed: Position) -> None:
        """Warns of later steps that have lost their manifests, and if this one may have been abandoned."""
        if self._step is not None or not self.seen:
            return
        run = self.seen[0]
        if later := [name for name in self._lost if position_of(name) > resumed]:
            warn(f"Passing over {first_few(later)} in {run.folder}, which has {self._lost[later[-1]]}.")
        if not run.is_certain and resumed[0] < len(run.cuts):
            warn(
                f"Step {resumed[1]} of {run.folder} may have been abandoned: a later manifest is damaged. "
                "See `tensorkeep ls`."
            )


def require_filled(state: Any, returned: object) -> None:
    """Raises if the function `init_from` has returned a checkpoint's contents, which nothing would use."""
    own = [state, *(state.values() if isinstance(state, dict) else ())]
    if isinstance(returned, dict | Source) and returned and not any(returned is each for each in own):
        raise TypeError(
            f"init_from has returned a {type(returned).__name__}, which is not used, so the run would start "
            "from scratch. Fill the state that it is given, as in init_from=lambda state: "
            "tensorkeep.restore(path, state), and return no data."
        )
