"""Finds the newest whole checkpoint of a Trainer, and restores one that the mixin has written."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from tensorkeep.catalog.checking import check_complete
from tensorkeep.catalog.opening import open_stored
from tensorkeep.catalog.trainer import checkpoint, commit
from tensorkeep.catalog.trainer.checkpoint import MODEL, TrainerFiles
from tensorkeep.catalog.trainer.run import TrainerRun, is_finished, trainer_state
from tensorkeep.distributed import Call
from tensorkeep.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, first_few, warn
from tensorkeep.formats.common.documents import parsed_file
from tensorkeep.formats.common.location import Location
from tensorkeep.frameworks.torch.modules.peft_restore import changed_settings
from tensorkeep.integrations.trainer.weights import Base
from tensorkeep.native.checks import damaged
from tensorkeep.restoring.policies import Strict
from tensorkeep.restoring.restore import restore
from tensorkeep.storage import Folder, locate
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree.nodes import children_of
from tensorkeep.tree.pretrained import PEFT, record_of
from tensorkeep.tree.stored import StoredCheckpoint

NewCall = Callable[[str], Call]

# What a resume needs of a checkpoint of the stock Trainer, which trains on without any but the first.
_STOCK_PARTS = {
    "weights": re.compile(
        r"(adapter_|pytorch_)?model(\.safetensors|\.bin)(\.index\.json)?|pytorch_model_fsdp.*"
    ),
    "optimizer": re.compile(r"optimizer(\.pt|\.bin|_\d+)"),
    "scheduler": re.compile(r"scheduler\.pt"),
    "random state": re.compile(r"rng_state(_\d+)?\.pth"),
}


class Found(NamedTuple):
    """A checkpoint that has been verified."""

    path: str
    trainer_state: dict[str, Any]
    notes: dict[str, Any] | None  # Its metadata. One of the stock Trainer has none.


def newest_whole(run: Folder, new_call: NewCall, adapters: Collection[str]) -> Found | None:
    """Returns the checkpoint to resume from, or `None` for a new run. Only rank 0 lists, and warns."""

    def candidates() -> list[str]:
        commit.recover(run)
        listing = TrainerRun(run)
        if left := [at.name for step, at in listing.all.items() if step in listing.abandoned]:
            warn(f"Passing over {first_few(left)} in {run}, since the run has gone back to an earlier step.")
        steps = (at for step, at in listing.all.items() if at.names and step not in listing.abandoned)
        return [at.folder.path for at in steps]

    with new_call("the search for a checkpoint") as call:
        paths = call.on_rank_zero(candidates)
    damage = []
    for path in reversed(paths):
        try:
            return verified(path, new_call, adapters)
        except CorruptError as error:
            if call.rank == 0:
                warn(f"Passing over {locate(path).name}. {error}")
            damage.append(str(error))
    # A kill in the stock Trainer's very first save leaves a folder that never was a checkpoint.
    if len(paths) > 1 or any(is_finished(Location(locate(path), "")) for path in paths):
        lines = [f"No checkpoint in {run} is whole.", *damage, "To start anew, use another output_dir."]
        raise CorruptError("\n".join(lines))
    return None


def verified(path: str, new_call: NewCall, adapters: Collection[str] = ()) -> Found:
    """Reads every byte of a checkpoint, which the ranks divide. Raises `CorruptError` if it is damaged.

    This comes first, since the Trainer cannot go back to another checkpoint once it has begun with one.
    `adapters` names those of the model.
    """
    with new_call(f"the check of {locate(path).name}") as call:
        at, notes = Location(locate(path), ""), None
        if at.names is None:
            raise NotFoundError(f"There is no checkpoint at {path}. Check the path.")
        if checkpoint.recognises(at):
            with checkpoint.read(at) as stored:
                assert isinstance(stored.store, TrainerFiles)
                stored.store.verify(slice(call.rank, None, call.size))
                notes = stored.store.notes
        elif call.rank == 0:
            _verify_stock(at, adapters, call.size)
        return Found(path, trainer_state(at), notes)


def _verify_stock(at: Location, adapters: Collection[str], ranks: int) -> None:
    """Checks what can be checked. Only the files of `torch.save` have checksums."""
    if not is_finished(at):
        raise damaged(at.folder, "its save never finished")
    homes = {name: at if name == "default" else at.inside(name) for name in adapters}
    folders = [at, *(home for home in homes.values() if home is not at)]
    files = [folder.inside(name) for folder in folders for name in folder.names or ()]
    lacking = [what for what, name in _STOCK_PARTS.items() if not any(name.fullmatch(f.name) for f in files)]
    if lacking:
        only_model = "" if len(lacking) < 3 else ", as after save_only_model"
        raise damaged(at.folder, f"it has no {' and no '.join(lacking)}{only_model}")
    for name, home in homes.items():
        if not any(map(_STOCK_PARTS["weights"].fullmatch, home.names or ())):
            raise damaged(at.folder, f"it has no weights of the adapter {name!r}")
    for file in files:
        if file.name in ("config.json", "adapter_config.json"):
            _verify_config(file)
        elif file.head is not None and any(each.fullmatch(file.name) for each in _STOCK_PARTS.values()):
            _verify_stock_file(file)
    names = {file.name for file in files}
    wanted = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
    if missing := [name for name in wanted if name not in names]:
        # Only a run of several ranks numbers these files, so a lone one has lost its fellows.
        numbered = {name for name in names if name.startswith("rng_state_")}
        if numbered and numbered != {f"rng_state_{rank}.pth" for rank in range(max(2, len(numbered)))}:
            raise damaged(at.folder, "the random state of one of its ranks is missing")
        warn(f"{at.name} has no {first_few(missing)}, so the random numbers will not be the same.")


def _verify_config(at: Location) -> None:
    try:
        parsed_file(at)
    except Damage as error:
        raise damaged(at.parent, error.finding) from None


def _verify_stock_file(at: Location) -> None:
    try:
        stored = open_stored(at.folder.path)
    except (NotFoundError, UnsupportedError) as error:
        if at.starts_with(b"PK"):  # It may hold objects that only torch knows.
            return
        raise damaged(at.parent, f"{at.name} cannot be read ({error})") from None
    with stored, suppress(UnsupportedError):
        check_complete(stored)
        if stored.store.unchecked is None:
            stored.store.verify()


def best_of(found: Found) -> str | None:
    """Returns where the best checkpoint so far is now. The run may have moved since it noted the path."""
    if not (noted := found.trainer_state.get("best_model_checkpoint")):
        return None
    logged = found.trainer_state.get("log_history", [])
    for path in (os.path.join(os.path.dirname(found.path.rstrip(os.sep)), os.path.basename(noted)), noted):
        if os.path.isdir(path):
            try:
                theirs = trainer_state(Location(locate(path), "")).get("log_history", [])
            except CorruptError:
                return str(path)  # Its load will say so.
            if repr(theirs) == repr(logged[: len(theirs)]):  # Otherwise it belongs to another run.
                return str(path)
    warn(f"The best checkpoint so far, {noted}, is gone. Only a better one will be loaded at the end.")
    return None


def restore_state(path: str, state: dict[str, Any], base: Base, call: Call) -> None:
    """Fills `state`, and passes over whatever else the checkpoint has. The program's settings win."""
    with call.guarded():
        stored = checkpoint.read(Location(locate(path), ""))
    with stored:
        assert isinstance(stored.store, TrainerFiles)
        with call.guarded():
            if call.rank == 0:
                base.check(stored.store.base, path)
            _check_adapters(stored, state[MODEL])
        present = children_of(stored.tree.root)
        # A loss scaler comes and goes with fp16.
        state = {name: each for name, each in state.items() if name in present or name == MODEL}
        others = [name for name in present if name not in state]
        skip = f"^({'|'.join(others)})(/|$)" if others else None
        restore(stored, Strict(state, skip, "live"), call if call.size > 1 else None)


def _check_adapters(stored: StoredCheckpoint, model: Any) -> None:
    """Raises if an adapter would now compute something else, which `settings="live"` would let pass."""
    record = record_of(children_of(stored.tree.root)[MODEL])
    if record is None or record.library != PEFT:
        return
    for name in record.configs.keys() & getattr(model, "peft_config", {}).keys():
        ours = vars(model.peft_config[name])
        if changes := changed_settings(name, record.config(name), ours, has_base=True):
            raise MismatchError(
                f"Cannot resume {stored.path}: {changes}, so its weights would compute something else. Use "
                "the saved config, or another output_dir."
            )
