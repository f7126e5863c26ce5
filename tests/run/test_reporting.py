"""What the manager says of its work, its listeners' hooks, and its further arguments."""

import logging
import re

import numpy as np
import pytest
from helpers import data_files, flip_bit, state_of, train, value_at
from ranks import on_ranks

import tensorkeep as tk


def test_one_line_for_each_save_resume_and_deletion(path, caplog):
    train(path, [1, 2, 3])
    flip_bit(data_files(path / "step-00000003")[0])
    with caplog.at_level(logging.INFO, "tensorkeep"), pytest.warns(UserWarning, match="Passing over"):
        train(path, [4], keep_last=2)
    lines = [re.sub(r"\d\.\d{3} s", "T", each.replace(str(path), "RUN")) for each in caplog.messages]
    assert lines == [
        "Resumed step 2 from RUN/step-00000002, passing over the damaged steps 3.",
        "Saved step 4 to RUN/step-00000004-branch-1-at-3: 24 B, with a stall of T and a duration of T.",
        "Deleted step 1 of RUN, since no rule keeps it: keep_last=2.",
    ]


@pytest.mark.parametrize("background", [False, True])
def test_last_save(path, background):
    with tk.CheckpointManager(path, background=background) as manager:
        assert manager.last_save is None
        manager.save(5, state_of(5))
    step, size, stall, duration = manager.last_save
    assert (step, size) == (manager.last_save.step, 24) == (5, 24)
    assert 0 < stall < duration if background else stall == duration > 0


def test_step_on_restore_load_and_warm_start(path):
    train(path, [1, 2, 3], metrics={2: {"loss": 0}}, keep_last=3, keep_best=tk.Best("loss"))
    assert tk.load(path, step=1)["w"][0] == 1
    for fill in (tk.restore, tk.warm_start, lambda *a, **k: tk.restore(*a, strict=False, **k)):
        fill(path, state := state_of(0), step="best")
        assert state["w"][0] == 2
        with pytest.raises(tk.NotFoundError, match="no checkpoint of step 9"):
            fill(path, state, step=9)
    with pytest.raises(tk.NotFoundError, match="not a run"):
        tk.load(tk.save(path.with_suffix(".npz"), state) or path.with_suffix(".npz"), step=1)
    with pytest.raises(ValueError, match="open"):
        tk.load(tk.open(path), step=1)


def test_step_of_another_tools_run(path):
    for step in (1, 2):
        tk.save(path / f"ckpt-{step}", state_of(step), format="tensorflow", state_file=True)
    assert tk.load(path, step=1)["w"][0] == 1


def test_metadata_and_object_map(path):
    live, average = np.zeros(3), np.full(3, 7.0)
    with tk.CheckpointManager(path, every_steps=2, object_map=iter([(live, average)])) as manager:
        with pytest.raises(tk.UnsupportedError, match="metadata 'bad'"):
            manager.maybe_save(1, {"w": live}, metadata={"bad": object()})
        manager.maybe_save(2, {"w": live}, metadata=(notes := {"commit": ["abc"]}))
        notes["commit"].append("later")
        average += 1
        manager.save(3, {"w": live})
    assert [tk.open(path, step=step).metadata for step in (2, 3)] == [{"commit": ["abc"]}, {}]
    assert [value_at(path, step) for step in (2, 3)] == [7, 8]


class Diary:
    def __init__(self, stops_at=None, answer=True):
        self.events, self._stops_at, self._answer = [], stops_at, answer

    def begin(self):
        self.events.append("begin")

    def after_restore(self, step):
        self.events.append(f"restored {step}")

    def after_save(self, step, path):
        self.events.append(f"saved {step}")
        return self._answer if step == self._stops_at else None

    def end(self, step):
        self.events.append(f"end {step}")


def loop(path, diary, **options):
    with tk.CheckpointManager(path, every_steps=2, listeners=[diary], **options) as manager:
        for step in range(manager.resume(state_of(0)) + 1, 10):
            manager.maybe_save(step, state_of(step))
            if manager.should_stop:
                break
    manager.close()
    return step


def test_begin_and_end_come_once(path):
    loop(path, diary := Diary())
    assert diary.events == ["begin", "restored 0", *(f"saved {step}" for step in (2, 4, 6, 8)), "end 9"]


@pytest.mark.parametrize(
    ("answer", "last"), [(True, 4), (np.float64(1) < 2, 4), (False, 9), ("a path", 9), (1, 9)]
)
def test_after_save_may_stop_the_loop(path, answer, last):
    assert loop(path, Diary(4, answer), background=False) == last


def stop_on_one_rank(rank, path):
    return [
        loop(path / str(each), Diary(4 if rank else None), distributed=True, background=each)
        for each in (False, True)
    ]


@pytest.mark.processes
def test_all_ranks_stop_at_the_same_step(path):
    pytest.importorskip("torch")
    first, second = on_ranks(2, stop_on_one_rank, path)
    assert first == second
    assert first[0] == 4 <= first[1] <= 6
