"""Failing calls, power cuts and kills leave the old or the new checkpoint, whole."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pytest
from disks import CHANGING, LOOKING, Failing, Forgetful, intercepted, lay_out
from helpers import SUPPORT
from ordeals import ORDEALS, place, saved_version, state_of

import tensorkeep as tk
from tensorkeep.native import sharing

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's system calls"),
    pytest.mark.filterwarnings(
        "ignore:Passing over",
        "ignore:.*no checksums",
        "ignore:No rule keeps",
        "ignore:.*(turned NaN|may share one)",
    ),
]
VITAL = {"writev", "fsync", "replace"}
every_ordeal = pytest.mark.parametrize("name", ORDEALS)


@pytest.fixture
def scratch():
    """In memory, where thousands of real syncs cost nothing."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


def is_failure(work, root, failing):
    def call(name, *arguments, **options):
        # If a file cannot be shared, its bytes are written. If a link cannot be made a copy, it stays.
        is_link = name in VITAL and any(file == sharing.__file__ for file, _ in callers())
        return failing(f"{name} for a link" if is_link else name, *arguments, **options)

    with intercepted(CHANGING + LOOKING, call):
        try:
            work(root)
        except OSError as error:
            assert not isinstance(error, tk.NotFoundError)  # noqa: PT017
            return True
    # A sweep whose sync fails removes nothing, and the save goes on.
    follows_a_death = any(work is ORDEALS[name].steps[1] for name in ORDEALS if "after a death" in name)
    vital = VITAL - {"fsync"} if follows_a_death else VITAL
    assert not vital & set(failing.failed), "a failure was passed over"
    return False


@pytest.mark.slow
@every_ordeal
@pytest.mark.parametrize("goes_on", [False, True], ids=["once", "from then on"])
def test_failing_each_call(scratch, name, goes_on, record_property):
    steps, reached = ORDEALS[name]
    before, root, outcomes = scratch / "before", scratch / "root", []
    before.mkdir()
    steps[0](scratch)  # so that no import meets a fault
    for done, step in enumerate(steps):
        for number in itertools.count():
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(before, root)
            has_failed = is_failure(step, root, failing := Failing(number, goes_on))
            if not failing.failed:
                break
            assert done + (not has_failed) <= reached(root) <= done + 1, (done, number, failing.failed)
            outcomes.append(has_failed)
            step(root)
            assert reached(root) == done + 1
        step(before)
    assert sum(outcomes) > 3
    record_property("failed calls", len(outcomes))


@pytest.mark.parametrize("background", [False, True])
def test_a_manager_goes_on_after_each_failure(scratch, background):
    def save(root):
        manager.save(2, state_of(2))
        manager.wait()

    for number in itertools.count():
        root = scratch / str(number)
        with tk.CheckpointManager(place(root), keep_last=1, background=background) as manager:
            manager.save(1, state_of(1))
            manager.wait()
            is_failure(save, root, failing := Failing(number, goes_on=False))
            manager.save(3, state_of(3))
        assert (manager.steps, saved_version(root)) == ([3], 3)
        if not failing.failed:
            break
    assert number > 20


def power_cuts(scratch, name, tries, is_dropped=lambda: False):
    """Yields for each state that the disk could be left in: what it holds, and what had been promised."""
    steps, reached = ORDEALS[name]
    root = Path(tempfile.mkdtemp(dir=scratch))

    def call(name, real, *arguments, **options):
        return None if name == "fsync" and is_dropped() else disk(name, real, *arguments, **options)

    with closing(Forgetful(root, tries)) as disk, intercepted(CHANGING, call):
        for step in steps:
            step(root)
            disk.promise()
    for image, promised in disk.images.items():
        shutil.rmtree(root)
        lay_out(image, root)
        yield reached(root), promised


@every_ordeal
def test_a_power_cut_after_each_call(scratch, name, long, record_property):
    outcomes = list(power_cuts(scratch, name, tries=100 if long else 2))
    assert all(held >= promised for held, promised in outcomes)
    assert {held for held, _ in outcomes} == set(range(len(ORDEALS[name].steps) + 1))
    record_property("states after a power cut", len(outcomes))


PACKAGE = Path(tk.__file__).parent
SYNC = re.compile(r"\.sync\(\)|(file|copy)\.finish\(\)|^ +_flush\(|os\.fsync\(")
SYNCS = [
    (str(file.relative_to(PACKAGE)), number)
    for file in sorted(PACKAGE.rglob("*.py"))
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if SYNC.search(line) and "bucket" not in file.parts
]


def callers():
    return {(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)}


@pytest.fixture(scope="module")
def syncs_of(tmp_path_factory):
    """For each ordeal, the lines from which a sync is reached."""
    found = {}
    for name, ordeal in ORDEALS.items():
        root, lines = tmp_path_factory.mktemp("syncs"), found.setdefault(name, set())
        with intercepted(["fsync"], lambda *_, lines=lines: lines.update(callers())):
            for step in ordeal.steps:
                step(root)
    return found


@pytest.mark.parametrize(("file", "line"), SYNCS)
def test_without_any_one_sync_a_power_cut_does_harm(scratch, syncs_of, file, line):
    sync = str(PACKAGE / file), line

    def does_harm(name):
        try:
            return any(held < due for held, due in power_cuts(scratch, name, 2, lambda: sync in callers()))
        except (tk.CheckpointError, AssertionError):
            return True

    assert any(does_harm(name) for name, lines in syncs_of.items() if sync in lines)


def real_trial(*arguments, before=()):
    command = [*before, sys.executable, SUPPORT / "real_faults.py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3000)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.processes
def test_kills_at_random_moments(tmp_path, long, record_property):
    counts = real_trial("kills", tmp_path, 500 if long else 40)
    assert counts["old"] > 0
    for outcome, count in counts.items():
        record_property(f"kills that left the {outcome} checkpoint", count)


def on_ext4(scratch, *arguments):
    if os.geteuid() or not shutil.which("mkfs.ext4") or not os.path.exists("/dev/loop-control"):
        pytest.skip("needs root, mkfs.ext4 and loop devices")
    return real_trial("ext4", scratch, *arguments, before=["unshare", "--mount"])


@pytest.mark.processes
@pytest.mark.long
@every_ordeal
def test_a_power_cut_on_ext4(scratch, name, record_property):
    cuts = on_ext4(scratch, name)
    assert cuts > 5
    record_property("power cuts on ext4", cuts)


@pytest.mark.processes
@pytest.mark.long
def test_without_syncs_ext4_loses_a_save(scratch):
    with pytest.raises(AssertionError, match="has lost a save"):
        on_ext4(scratch, "overwrite", "fsync")
