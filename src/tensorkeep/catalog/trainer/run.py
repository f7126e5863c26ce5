"""Lists the checkpoints in a Trainer's `output_dir`, whether the stock Trainer or the mixin wrote them."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from tensorkeep.catalog.trainer import checkpoint, rollbacks
from tensorkeep.catalog.trainer.record import Record, read_record
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.formats.common.documents import parsed_file
from tensorkeep.formats.common.location import Location
from tensorkeep.native.checks import checksum, damaged, parsing
from tensorkeep.storage import Folder
from tensorkeep.storage.open_files import Damage
from tensorkeep.util.steps import require_step

TRAINER_STATE = "trainer_state.json"
_STEP = re.compile(r"checkpoint-(\d{1,18})", re.ASCII)
_MOST_LOGGED = 50_000_000  # numbers in its history. Its size is limited too.
_BEING_WRITTEN = "checkpoint-is-incomplete.txt"  # The Trainer's own sign, in a save after SIGTERM.


def name_of(step: int) -> str:
    """Returns the name of a step's folder."""
    return f"checkpoint-{step}"


def step_of(name: str) -> int | None:
    """Returns the step of a folder's name, or `None` if it is no checkpoint's."""
    match = _STEP.fullmatch(name)
    return int(match[1]) if match else None


def is_finished(at: Location) -> bool:
    """Says whether a save to the folder has ended. The stock Trainer writes its own state last."""
    names = at.names or ()
    return checkpoint.recognises(at) or (TRAINER_STATE in names and _BEING_WRITTEN not in names)


def trainer_state(at: Location) -> dict[str, Any]:
    """Returns a checkpoint's `trainer_state.json`. Raises `CorruptError` if it is missing or malformed."""
    if TRAINER_STATE not in (at.names or ()):
        raise damaged(at.folder, f"{TRAINER_STATE} is missing")
    with parsing(at.folder, TRAINER_STATE):
        try:
            state = dict(parsed_file(at.inside(TRAINER_STATE), _MOST_LOGGED))
        except Damage as error:
            raise damaged(at.folder, error.finding) from None
        int(state["global_step"])
    return state


def metrics_of(at: Location) -> dict[str, float]:
    """Returns the numbers that the Trainer had logged at the checkpoint's own step."""
    metrics: dict[str, float] = {}
    with suppress(CorruptError, UnsupportedError), parsing(at.folder, TRAINER_STATE):
        state = trainer_state(at)
        for line in state.get("log_history", ()):
            if line.get("step") == state["global_step"]:
                metrics |= {name: value for name, value in line.items() if type(value) in (int, float)}
    return {name: value for name, value in metrics.items() if name == "loss" or _is_a_result(name)}


def _is_a_result(name: str) -> bool:
    return name.startswith("eval_") and not name.endswith(("_runtime", "_per_second", "_time"))


def record_of(at: Location) -> Record | None:
    """Returns a checkpoint's record, or `None` if it is the stock Trainer's or the record is damaged."""
    with suppress(CorruptError):
        return read_record(at.folder) if checkpoint.recognises(at) else None
    return None


def identity_of(at: Location) -> str:
    """Returns what tells a checkpoint from another that later gets the same name."""
    if record := record_of(at):
        return record.save_id
    with suppress(CorruptError, UnsupportedError):
        return checksum(repr(trainer_state(at)).encode()).hex()
    return ""


class TrainerRun:
    """One listing of an `output_dir`."""

    def __init__(self, folder: Folder, names: list[str] | None = None) -> None:
        at = Location(folder, "")
        found = {
            step: at.inside(name) for name in names or at.names or () if (step := step_of(name)) is not None
        }
        self.folder = folder
        self.all = {step: found[step] for step in sorted(found) if found[step].names is not None}
        """Every folder of a step, ascending."""
        finished = {step: each for step, each in self.all.items() if is_finished(each)}
        self.rollbacks = rollbacks.rollbacks_in(folder) if rollbacks.NAME in (names or at.names or ()) else []
        self.abandoned = self._abandoned_among(finished)
        """The steps beyond a rollback's, or beyond one that was saved later, as after starting anew."""
        self.steps = {step: each for step, each in finished.items() if step not in self.abandoned}
        """The others whose save has ended, ascending."""

    def _abandoned_among(self, finished: dict[int, Location]) -> set[int]:
        rollback = self.rollbacks[-1] if self.rollbacks else rollbacks.Rollback(0, 0, {})
        named = {
            (name, each) for name, each in rollback.present.items() if (step_of(name) or 0) > rollback.to
        }
        for at in list(finished.values())[:-1]:
            if record := record_of(at):
                # A rollback overrules what was saved before it, and so may bring an abandoned step back.
                is_overruled = rollback.present.get(at.name) == record.save_id
                pairs = record.abandons.items()
                named.update(each for each in pairs if not is_overruled or each[0] != name_of(rollback.to))
        names = dict(named)
        return {
            step for step, at in finished.items() if at.name in names and (at.name, identity_of(at)) in named
        }

    def choose(self, step: int | str | None) -> Location:
        """Returns the checkpoint of a step, of "best" by the Trainer's own choice, or else the latest."""
        latest = self.steps[max(self.steps)]
        if step is None:
            return latest
        if step == "best" and not (step := self.best_step()):
            raise NotFoundError(
                f"The run {self.folder} has no best step, since its Trainer had no metric_for_best_model. "
                "Give a step's number."
            )
        require_step(self.folder, step, self.steps)  # type: ignore[arg-type]
        return self.steps[int(step)]

    def best_step(self, by: int | None = None) -> int | None:
        """Returns the step that a checkpoint names as the best, if any. By default, the latest is asked."""
        path = trainer_state(self.steps[max(self.steps) if by is None else by]).get("best_model_checkpoint")
        return step_of(re.split(r"[/\\]", path)[-1]) if isinstance(path, str) else None
