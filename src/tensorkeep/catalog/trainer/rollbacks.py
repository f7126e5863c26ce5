"""Records the rollbacks of a Trainer's run, in one file that is replaced in one step."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.native import documents, manifest
from tensorkeep.native.checks import damaged, parsing
from tensorkeep.storage import Folder, owners

NAME = "_tensorkeep-rollbacks.json"


class Rollback(NamedTuple):
    """One rollback, from the step `before` to the step `to`."""

    to: int
    before: int
    present: dict[str, str]
    """The identity of each checkpoint that was there, by name. Those beyond `to` are abandoned."""


def rollbacks_in(run: Folder) -> list[Rollback]:
    """Returns the run's rollbacks, oldest first. Raises `CorruptError` if their file is damaged."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not documents.is_sealed(data := documents.read_sealed(run, NAME)):
            raise damaged(run, f"{documents.finding(NAME, data)}. Without that file, no rollback counts")
        with parsing(run, NAME):
            return [Rollback(*each) for each in json.loads(data)["rollbacks"]]
    return []


def record(run: Folder, rollback: Rollback) -> None:
    """Makes a rollback take effect, durably."""
    pending = owners.temporary_name()
    run.write(pending, manifest.seal({"rollbacks": [*rollbacks_in(run), rollback]}))
    run.replace(pending, NAME)
    run.sync()
