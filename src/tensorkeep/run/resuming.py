"""Finds the checkpoint that a run goes on from. Rank 0 looks, so that all ranks try the same ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from tensorkeep.errors import CorruptError, NotFoundError, first_few, warn
from tensorkeep.formats.native.names import MANIFEST
from tensorkeep.formats.runs.keeper import Head, head_of
from tensorkeep.formats.runs.metrics import chosen_step
from tensorkeep.formats.runs.retention import Best
from tensorkeep.formats.runs.steps import Position, Run, lacking_manifests, open_run, position_of
from tensorkeep.run.ranks import Ranks
from tensorkeep.storage import Folder

Step = int | Literal["best"]


class Search:
    def __init__(self, folder: Folder, step: Step | None, keep_best: tuple[Best, ...], ranks: Ranks) -> None:
        self._folder, self._step, self._keep_best, self._ranks = folder, step, keep_best, ranks
        self.seen: tuple[Run, Head | None] | None = None
        """The run as rank 0 saw it before the restore, during which another job may replace its head."""

    def restore(self, fill: Callable[[Folder], object]) -> int | None:
        """Returns the step that was filled from, or `None` if the run is new."""
        candidates = self._look()
        while True:
            try:
                return self._first_whole(candidates, fill)
            except NotFoundError:
                before, candidates = candidates, self._look()
                if before == candidates:  # else retention came between
                    raise

    def _look(self) -> list[Any]:
        with self._ranks.call("resume()") as call:
            return call.led(self._candidates)

    def _candidates(self) -> list[Any]:
        run = open_run(self._folder)
        self.seen = run, head_of(run)
        if self._step is None and not run.steps and len(lacking := lacking_manifests(run)) > 1:
            raise self._none_whole(
                [f"{first_few(lacking)} have no {MANIFEST}. Copy the run again, or remove them."]
            )
        steps = reversed(run.steps) if self._step is None else [chosen_step(run, self._step, self._keep_best)]
        return [(step, run.steps[step].name) for step in steps]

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
            else:
                self._warn_of_doubts(position_of(name))
                return int(step)
        if damage:
            raise self._none_whole(damage)
        self._warn_of_doubts((0, -1))
        return None

    def _none_whole(self, damage: list[str]) -> CorruptError:
        return CorruptError("\n".join([f"No checkpoint of the run {self._folder} is whole.", *damage]))

    def _warn_of_doubts(self, resumed: Position) -> None:
        if self._step is not None or not self.seen:
            return
        run = self.seen[0]
        if later := [name for name in lacking_manifests(run) if position_of(name) > resumed]:
            warn(f"Passing over {first_few(later)} in {run.folder}, which has its data but no {MANIFEST}.")
        if not run.is_certain and resumed[0] < len(run.cuts):
            warn(f"Step {resumed[1]} of {run.folder} may have been abandoned: a later manifest is damaged.")
