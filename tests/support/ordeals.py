"""The work that faults are thrown at.

An ordeal is a list of steps, each of which promises something once it has returned. `reached` says how many
of those promises a folder holds, and fails if anything in it is not whole.
"""

import io
import os
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from disks import MACHINE

import tensorkeep as tk
from tensorkeep import api, cli
from tensorkeep.catalog.trainer import commit, rollbacks
from tensorkeep.distributed import Call, ProcessGroup
from tensorkeep.integrations.trainer.saving import TrainerDestination, WeightFile
from tensorkeep.integrations.trainer.weights import Base
from tensorkeep.saving.save import save as save_pipeline
from tensorkeep.storage.local import LocalFolder


class Ordeal(NamedTuple):
    steps: list[Callable]
    reached: Callable


def state_of(version):
    return {"a": np.arange(1, 41) * version, "b": np.full(40, -version)}


def tuned_state(version):
    """Its base is large enough for steps to share it."""
    return {**state_of(version), "base": np.arange(2100) * bool(version)}


def diverging_state(version):
    return {**tuned_state(version), "norm": np.full(1, np.inf if version == 2 else 1.0)}


def place(root):
    return root / "new" / "place"


def version_of(source):
    with tk.open(source) as opened:
        make = diverging_state if "norm" in opened else tuned_state if "base" in opened else state_of
        tk.restore(opened, state := make(0))
    version = int(state["a"][0])
    assert all(np.array_equal(state[key], value) for key, value in make(version).items())
    return version


def saved_version(root):
    for manifest in place(root).glob("**/manifest.json"):
        tk.verify(manifest.parent)
    try:
        return version_of(place(root))
    except tk.NotFoundError:
        return 0
    except tk.CorruptError as error:
        if "place.index is missing" in str(error):  # TensorFlow's data files, before their first commit
            return 0
        raise


def save(root, version, **options):
    tk.save(place(root), state_of(version), **options)


def saves(*options, **common):
    steps = [partial(save, version=number + 1, **each, **common) for number, each in enumerate(options)]
    return Ordeal(steps, saved_version)


def go_on(root, version, step=None, back_to=None, make=state_of, **options):
    with tk.CheckpointManager(place(root), **options) as manager:
        state = make(0)
        manager.resume(state, step=back_to)
        assert state["a"][0] in ((version - 1, version) if back_to is None else (back_to,))
        manager.save(step or version, make(version))


def run(count, **options):
    return [partial(go_on, version=number + 1, **options) for number in range(count)]


class KeyValueStore(dict):
    """For ranks that are threads, so that one model of the disk sees them all."""

    put, has = dict.__setitem__, dict.__contains__

    def remove(self, key):
        self.pop(key, None)


def save_on_two_machines(root, version):
    def work(rank):
        MACHINE.set(rank)
        state = {
            key: tk.Shard(each[20 * rank :][:20], [20 * rank], [40])
            for key, each in state_of(version).items()
        }
        tk.save(place(root), state, distributed=ProcessGroup(store, rank, 2))

    store = KeyValueStore()
    with (
        patch.object(api, "process_group_for", lambda process_group: process_group),
        ThreadPoolExecutor(2) as pool,
    ):
        list(pool.map(work, range(2)))


def command(*arguments):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = cli.main(list(map(str, arguments)))
    assert status in (0, cli.WRONG_CALL), errors.getvalue()
    if status:
        raise OSError(errors.getvalue())


def copy(root, version):
    tk.save(root / "original", state_of(version))
    command("copy", root / "original", place(root))


@cache
def originals():
    """Runs of one, two and three steps. They are made once, so that faults meet only what reads them."""
    folder = tempfile.TemporaryDirectory()
    for version in (1, 2, 3):
        go_on(Path(folder.name), version, make=tuned_state)
        shutil.copytree(place(Path(folder.name)), Path(folder.name, str(version)))
    return folder


def copy_a_run(root, version):
    command("copy", Path(originals().name, str(version)), place(root))


def go_on_from_a_plain_copy(root):
    """`cp` syncs nothing, so a step that links to its files has to."""
    if not (place(root) / "step-00000002" / "manifest.json").exists():
        original = Path(originals().name, "1")
        shutil.copytree(original, place(root), copy_function=shutil.copyfile, dirs_exist_ok=True)
    for folder in (root, place(root).parent):
        LocalFolder(str(folder)).sync()
    go_on(root, 2, make=tuned_state, keep_last=1)


def has_step_2(root):
    step = place(root) / "step-00000002"
    return int((step / "manifest.json").exists() and version_of(step) == 2)


def first_manifest(root):
    return place(root) / "step-00000001" / "manifest.json"


def damage_and_prune(root):
    with suppress(FileNotFoundError), first_manifest(root).open("r+b", buffering=0) as file:
        file.write(b'{"checksum":"0000')
        os.fsync(file.fileno())
    command("prune", place(root), "--yes")


def pruned(root):
    with suppress(tk.NotFoundError):
        version = version_of(place(root))
        return version + (version == 2 and not first_manifest(root).exists())
    return 0


def roll_back(root):
    command("rollback", place(root), "--to", 1, "--yes")


def rolled_back(root):
    version = saved_version(root)
    return 3 if version == 1 and (place(root) / "step-00000002" / "manifest.json").exists() else version


def reported(root):
    return saved_version(root) and 1 + bool(
        tk.CheckpointManager(place(root), keep_best=tk.Best("x")).best_step
    )


def resumed_step(root):
    """What `resume` makes of the folder: a power cut in the first save must leave a new run."""
    return tk.CheckpointManager(place(root)).resume(state_of(0))


class Died(BaseException):
    pass


def save_after_a_death(root, version):
    """The first attempt dies between its rename and its sync, and the second sweeps what that replaced."""

    def replace(*arguments):
        real(*arguments)
        raise Died

    real = LocalFolder.replace
    with suppress(Died), patch.object(LocalFolder, "replace", replace):
        save(root, version)
    save(root, version)


def log(root):
    with tk.RunLog(place(root)) as run_log:
        run_log.add_summary({"the last tag": 1.0}, 1)


def log_and_flush(root):
    run_log = tk.RunLog(place(root))
    try:
        run_log.add_summary({"the last tag": 1.0}, 1)
        run_log.flush()
    finally:  # As a kill would, this closes the file without a sync.
        if run_log._stream and (file := run_log._stream._writer._file):
            file.close()


def logged(root):
    return int(any(b"the last tag" in each.read_bytes() for each in place(root).glob("**/events*")))


def save_for_lightning(root, version):
    pytest.importorskip("lightning")
    from tensorkeep.integrations import LightningCheckpointIO

    LightningCheckpointIO().save_checkpoint(state_of(version), place(root))


def save_for_trainer(root, version, step=None):
    """What `TrainerMixin` does around the Trainer's own save, which here is two small files."""
    run, state = LocalFolder(str(place(root))), state_of(version)
    commit.recover(run)
    new = commit.NewCheckpoint(run, commit.new_work_name(), step or version)
    destination = TrainerDestination(new, Base(None, has_adapter=False), {}, 1, False, 0)
    destination.files["model.safetensors"] = WeightFile({"a": state["a"]}, {})
    with destination:
        new.folder.child("more").make(durably=False)
        write_unsynced(new.folder, "trainer_state.json")
        write_unsynced(new.folder.child("more"), "config.json")
    save_pipeline({"model": state, "files": {"model.safetensors": {"a": state["a"]}}}, destination, Call())


def save_for_trainer_after_a_death(root, version):
    """The first attempt dies when it has moved the old checkpoint aside, and ends its work as it dies."""

    def rename(source, target):
        real(source, target)
        if Path(target).parent.name == "replaced":
            raise Died

    real = os.rename
    with suppress(Died), patch.object(os, "rename", rename):
        save_for_trainer(root, version, step=1)
    save_for_trainer(root, version, step=1)


def roll_back_for_trainer(root):
    (folder := LocalFolder(str(place(root)))).make()
    rollbacks.record(folder, rollbacks.Rollback(1, 2, {}))


def rolled_back_for_trainer(root):
    return int(bool(rollbacks.rollbacks_in(LocalFolder(str(place(root))))))


def write_unsynced(folder, name):
    with closing(folder.create(name, 0)) as file:
        file.write([memoryview(b'{"global_step": 1}')])


def add_as_a_callback(root):
    folder = LocalFolder(str(place(root) / "checkpoint-2"))
    before = commit.versions_in(folder)
    write_unsynced(folder, f"{len(before)}.txt")
    commit.record_changes(folder, before)


def trainer_version(root):
    """What a resume finds. A file that a callback has added counts as one more promise."""
    commit.recover(LocalFolder(str(place(root))))
    if not (steps := sorted(place(root).glob("checkpoint-*"))):
        return 0
    for step in steps:
        tk.verify(step)
    state = tk.load(place(root))["model"]
    assert all(np.array_equal(state[key], each) for key, each in state_of(state["a"][0]).items())
    return int(state["a"][0]) + (".txt" in (steps[-1] / "tensorkeep.json").read_text())


ONE, MANY = {}, {"max_shard_bytes": 1}
ORDEALS = {
    "overwrite": saves({}, {}),
    "after a death": Ordeal(
        [partial(save, version=1), partial(save_after_a_death, version=2)], saved_version
    ),
    "first step": Ordeal(run(1), resumed_step),
    "retention": Ordeal(run(2, keep_last=1, background=False), saved_version),
    "background": Ordeal(run(2, keep_last=1), saved_version),
    "links": Ordeal(run(3, make=tuned_state, keep_last=2, background=False), saved_version),
    "links in the background": Ordeal(run(2, make=tuned_state, keep_last=1), saved_version),
    "a link that is made a copy": Ordeal(run(2, make=diverging_state, keep_last=1), saved_version),
    "links to the same step": Ordeal(
        [*run(1, make=tuned_state), partial(go_on, version=2, step=1, make=tuned_state)], saved_version
    ),
    "links to a plain copy": Ordeal([go_on_from_a_plain_copy], has_step_2),
    "copy with links": Ordeal([partial(copy_a_run, version=each) for each in (1, 2, 3)], saved_version),
    "same step again": Ordeal([*run(1), partial(go_on, version=2, step=1)], saved_version),
    "going back": Ordeal([*run(2), partial(go_on, version=3, step=2, back_to=1)], saved_version),
    "two machines": Ordeal([partial(save_on_two_machines, version=each) for each in (1, 2)], saved_version),
    "metrics": Ordeal([*run(1), lambda root: tk.report_metrics(place(root), 1, {"x": 1})], reported),
    "prune": Ordeal([*run(2), damage_and_prune], pruned),
    "rollback": Ordeal([*run(2), roll_back], rolled_back),
    "copy": Ordeal([partial(copy, version=each) for each in (1, 2)], saved_version),
    "lightning": Ordeal([partial(save_for_lightning, version=each) for each in (1, 2)], saved_version),
    "trainer": Ordeal(
        [*(partial(save_for_trainer, version=each) for each in (1, 2)), add_as_a_callback], trainer_version
    ),
    "trainer's rollback": Ordeal([roll_back_for_trainer], rolled_back_for_trainer),
    "trainer after a death": Ordeal(
        [partial(save_for_trainer, version=1), partial(save_for_trainer_after_a_death, version=2)],
        trainer_version,
    ),
    "run log": Ordeal([log], logged),
    "flushed run log": Ordeal([log_and_flush], logged),
    "safetensors": saves({}, {}, format="safetensors"),
    "torch": saves({}, {}, format="torch"),
    "npz": saves({}, {}, format="npz"),
    "huggingface": saves(ONE, ONE, MANY, MANY, ONE, format="huggingface"),
    "tensorflow": saves(ONE, ONE, MANY, MANY, ONE, format="tensorflow"),
}
