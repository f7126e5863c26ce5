"""Commands and followers are right while the run's trainer goes on."""

import itertools
import json
import os
import shutil
import time
import warnings

import pytest
from disks import LOOKING, intercepted
from helpers import run_python, state_of, train

import tensorkeep as tk
from tensorkeep.cli import main


def at_each_call(work, interference):
    """Yields what `work` gives if the trainer comes in before each of its system calls in turn."""
    for moment in itertools.count():
        calls = itertools.count()

        def call(name, real, *arguments, calls=calls, moment=moment, **options):
            if next(calls) == moment:
                interference()
            return real(*arguments, **options)

        with intercepted((*LOOKING, "open"), call):
            result = work()
        if next(calls) <= moment:
            return
        yield result


@pytest.mark.slow
@pytest.mark.parametrize("keep_last", [1, 2])
@pytest.mark.parametrize("stride", [0, 1], ids=["saves again", "moves on"])
@pytest.mark.parametrize("command", ["ls", "verify", "prune --yes", "prune --quick --yes"])
def test_a_command_takes_no_deleted_or_replaced_step_for_damage(path, capsys, command, stride, keep_last):
    manager = tk.CheckpointManager(path, keep_last=keep_last, background=False)
    for step in (1, 2):
        manager.save(step, state_of(step))

    def run():
        status = main([*command.split(), str(path), "--json"])
        return status, capsys.readouterr()

    results = list(at_each_call(run, lambda: manager.save(manager.latest_step + stride, state_of(0))))
    for status, (out, err) in results:
        assert status == 0, err
        report = json.loads(out)
        if command == "ls":
            assert {each["state"] for each in report} - {"unfinished"} == {"complete"}
        else:
            assert report["checkpoints"] if command == "verify" else not report["removals"]
    assert (len(results) > 20, len(manager.steps)) == (True, keep_last)
    tk.verify(path)


def steps_of(checkpoints):
    return [step for step, _ in checkpoints]


@pytest.mark.filterwarnings("error")
def test_a_lease_holds_though_the_trainers_clock_is_ahead(path):
    checkpoints = tk.follow(path, timeout=0)
    train(path, [1, 2, 3], keep_last=1, clock=lambda: time.time() + 1e6)
    assert steps_of(checkpoints) == [1, 2, 3]


@pytest.mark.parametrize("begun", [[], [1], [1, 2]])
def test_steps_that_were_deleted_unseen_are_warned_of(path, begun):
    train(path, begun, keep_last=2)
    checkpoints = tk.follow(path, timeout=0)
    shutil.rmtree(path / "tensorkeep-leases")
    train(path, range(len(begun) + 1, 5), keep_last=2)
    with pytest.warns(UserWarning, match="Step 2 .* deleted before they could be seen"):
        assert steps_of(checkpoints) == [3, 4]


def test_gaps_from_before_the_call_are_warned_of_only_right_after_after(path):
    train(path, range(1, 9), keep_every_steps=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert steps_of(tk.follow(path, timeout=0)) == [3, 6, 8]
        assert steps_of(tk.follow(path, timeout=0, after=5)) == [6, 8]
    with pytest.warns(UserWarning, match="Step 5 "):
        assert steps_of(tk.follow(path, timeout=0, after=3)) == [6, 8]


@pytest.mark.parametrize("new", [[1], [1, 2], [1, 2, 3]])
def test_a_new_run_in_the_followed_folder_is_followed_from_its_start(path, new):
    train(path, [1, 2])
    checkpoints = tk.follow(path, timeout=0)
    assert steps_of(itertools.islice(checkpoints, 2)) == [1, 2]
    shutil.rmtree(path)
    train(path, new, add=10)
    with pytest.warns(UserWarning, match="another run"):
        assert [source["w"].read()[0] - 10 for _, source in checkpoints] == new


def test_another_tools_run_that_appears_later_is_refused(path):
    checkpoints = tk.follow(path, timeout=5)
    tk.save(path / "epoch_1.pt", state_of(1))
    with pytest.raises(tk.UnsupportedError, match=r"epoch_1\.pt"):
        next(checkpoints)


def test_an_evaluators_calls_grow_with_the_steps_and_no_faster(tmp_path):
    def calls_for(length):
        train(folder := tmp_path / str(length), range(length), background=False)
        calls = []
        with intercepted(["stat", "lstat"], lambda name, real, *rest: calls.append(name) or real(*rest)):
            for step, _ in tk.follow(folder, timeout=0):
                tk.report_metrics(folder, step, {"loss": 1})
        assert len(os.listdir(folder / "tensorkeep-metrics")) == length
        return len(calls)

    assert calls_for(300) < 15 * calls_for(30)


@pytest.mark.processes
def test_an_exit_does_not_wait_for_the_thread_that_renews_an_ended_lease(path):
    """Python may stop that thread while it holds the lock, and only then close the generator."""
    code = """
        import sys, threading, tensorkeep as tk
        checkpoints = tk.follow(sys.argv[1])
        lease = checkpoints.gi_frame.f_locals["lease"]
        lease.end()
        (holder := threading.Thread(target=lease._lock.acquire)).start()
        holder.join()
        checkpoints.close()
        print("closed")
    """
    assert run_python(code, path).stdout == "closed\n"
