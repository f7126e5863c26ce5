import math
import os
import random
import shutil

import numpy as np
import pytest
from helpers import flip_bit

import tensorkeep as tk
from tensorkeep.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:keep_best goes by", "ignore:.*turned NaN")


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def save_all(path, steps, metrics=None, **options):
    with tk.CheckpointManager(path, background=False, **options) as manager:
        manager.resume({"step": 0})
        for number, step in enumerate(steps):
            manager.save(step, {"step": step}, metrics=metrics and metrics[number])
    return manager


def losses(*values):
    return [{} if value is None else {"loss": value} for value in values]


def test_saves_by_steps_and_by_seconds(path):
    clock = Clock()
    with tk.CheckpointManager(path, every_steps=10, every_seconds=35, clock=clock) as manager:
        for step in range(1, 16):
            clock.now += 10
            manager.maybe_save(step, {})
    assert manager.steps == [4, 8, 10, 14]


def test_the_best_is_remembered_by_a_restart_and_a_copy_and_is_never_nan(path, tmp_path):
    rules = {"keep_best": tk.Best("loss", 2)}
    assert save_all(path, range(5), losses(3, 1, math.nan, 2, 2), **rules).steps == [1, 3, 4]
    moved = shutil.copytree(path, tmp_path / "moved", copy_function=shutil.copy)
    manager = save_all(moved, [5, 6], losses(1.5, math.nan), **rules)
    assert (manager.steps, manager.best_step, tk.CheckpointManager(moved).best_step) == ([1, 5, 6], 1, 1)
    state = {"step": 0}
    assert (
        tk.open(moved, step="best")["step"].read()
        == tk.CheckpointManager(moved).resume(state, step="best")
        == 1
    )
    assert state["step"] == 1


def test_a_step_without_its_metric_waits_until_a_later_one_has_it(path):
    with tk.CheckpointManager(path, keep_best=tk.Best("score", mode="max")) as manager:
        for step in range(1, 5):
            manager.save(step, {})
        manager.wait()
        assert (manager.steps, manager.best_step) == ([1, 2, 3, 4], None)
        with pytest.raises(tk.NotFoundError, match=r"no step has a value of 'score'.*1, 2, 3, 4"):
            tk.open(path, step="best")
        tk.report_metrics(path, 2, {"score": 0.1, "other": 1})
        tk.report_metrics(path, 3, {"score": 0.5})
        tk.report_metrics(path, 2, {"score": np.float32(0.75)})
        manager.save(5, {})
    assert (manager.steps, manager.best_step) == ([2, 4, 5], 2)
    assert len(os.listdir(path / "tensorkeep-metrics")) == 2
    with pytest.raises(tk.NotFoundError, match="steps 2, 4, 5"):
        tk.report_metrics(path, 3, {"score": 1})


def test_a_step_saved_again_takes_new_metrics_and_a_damaged_report_keeps_its_step(path):
    with tk.CheckpointManager(path, keep_best=tk.Best("loss"), background=False) as manager:
        manager.save(1, {}, metrics={"loss": 5})
        manager.save(2, {})
        tk.report_metrics(path, 2, {"loss": 9})
        manager.save(2, {}, metrics={"loss": 6})
        tk.report_metrics(path, 2, {"loss": 1})
        (report,) = (path / "tensorkeep-metrics").iterdir()
        flip_bit(report, -4)
        with pytest.warns(UserWarning, match="unknown, so it is kept"):
            manager.save(3, {}, metrics={"loss": 7})
    assert manager.steps == [1, 2, 3]
    with pytest.raises(tk.CorruptError, match=report.name):
        tk.verify(path)


def test_metrics_may_be_tensors(path):
    torch = pytest.importorskip("torch")
    values = [torch.tensor(2.0, requires_grad=True), torch.tensor(1, dtype=torch.bfloat16), np.array(3)]
    assert save_all(path, range(3), losses(*values), keep_best=tk.Best("loss")).steps == [1, 2]
    for bad in ({"loss": torch.ones(2)}, {"loss": "low"}, {1: 1.0}, [1.0]):
        with pytest.raises(TypeError, match="metric"):
            save_all(path, [9], [bad])


def test_hours_are_counted_from_the_last_one_so_kept(path):
    clock = Clock()
    for minute in [50, 100, 120, 170, 200, 250, 300, 900, 910, 920]:
        clock.now = 60.0 * minute
        manager = save_all(path, [minute], keep_every_hours=2, clock=clock)
    assert manager.steps == [50, 170, 300, 900, 920]


@pytest.mark.filterwarnings("ignore:Passing over")
def test_a_manager_that_only_reads_changes_nothing(path):
    save_all(path, range(4), losses(1, 2, 3, 4))
    (path / "step-00000001" / "manifest.json").unlink()
    before = {file: file.stat().st_mtime_ns for file in [path, *path.rglob("*")]}
    with tk.CheckpointManager(path, every_steps=1, keep_best=tk.Best("loss")) as manager:
        assert (manager.resume({"step": 0}), manager.resume({"step": 0}, step="best")) == (3, 0)
    assert {file: file.stat().st_mtime_ns for file in [path, *path.rglob("*")]} == before


@pytest.mark.parametrize(
    "options",
    [
        {"keep_last": 0},
        {"keep_every_steps": 1.5},
        {"keep_every_hours": -1},
        {"every_seconds": math.nan},
        {"keep_best": "loss"},
        {"listeners": [object()]},
        {"save_on_signals": [9]},
        {"save_on_signals": 15},
    ],
)
def test_bad_options_are_refused_at_once(path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options)).rstrip("s")):
        tk.CheckpointManager(path, **options)


def test_bad_rules_and_steps_are_refused(path):
    for arguments in [("loss", 0), ("loss", 1, "lowest"), (5,)]:
        with pytest.raises((TypeError, ValueError), match=r"count|mode|name"):
            tk.Best(*arguments)
    manager = save_all(path, [1])
    for step, error in [
        ("newest one", ValueError),
        (1.0, TypeError),
        ("best", tk.NotFoundError),
        (2, tk.NotFoundError),
    ]:
        with pytest.raises(error, match="step"):
            manager.resume({"step": 0}, step=step)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that even root cannot write")
def test_a_folder_that_cannot_be_written_raises_at_the_first_step():
    manager = tk.CheckpointManager("/proc/self/run", every_steps=1000)
    assert manager.resume({}) == 0
    with pytest.raises(OSError, match="cannot be written here"):
        manager.maybe_save(1, {})


class Model:
    """The rules, written out plainly. A checkpoint is its value, its time and its loss."""

    def __init__(self, rules):
        self.rules, self.steps, self.cut = rules, {}, None

    def save(self, step, value, time, loss):
        if loss is None and step in self.steps and self.cut in (None, step):
            loss = self.steps[step][2]
        if self.cut is not None:
            self.steps = {each: record for each, record in self.steps.items() if each <= self.cut}
        self.steps[step], self.cut = [value, time, loss], None

    def ranked(self):
        scored = [(loss, step) for step, (_, _, loss) in self.steps.items() if loss is not None]
        return [step for _, step in sorted(scored)]

    def apply(self):
        rules, steps = self.rules, sorted(self.steps)
        kept, anchor = {*steps[-1:], *(() if rules else steps)}, -math.inf
        for number, step in enumerate(steps):
            time = self.steps[step][1]
            if len(steps) - number <= rules.get("keep_last", 0):
                kept.add(step)
            if "keep_every_steps" in rules and step % rules["keep_every_steps"] == 0:
                kept.add(step)
            if "keep_every_hours" in rules and time >= anchor + 3600 * rules["keep_every_hours"]:
                kept.add(step)
                anchor = time
            if "keep_best" in rules and (
                step in self.ranked()[: rules["keep_best"].count]
                or all(self.steps[later][2] is None for later in steps[number:])
            ):
                kept.add(step)
        self.steps = {step: self.steps[step] for step in sorted(kept)}


class Crash(BaseException):
    pass


@pytest.mark.parametrize("seed", range(25))
def test_random_lives_of_a_run_agree_with_the_model(path, monkeypatch, capsys, seed):
    rng, clock = random.Random(seed), Clock()
    choices = {"keep_last": 2, "keep_best": tk.Best("loss", 2), "keep_every_steps": 5, "keep_every_hours": 2}
    rules = {name: rule for name, rule in choices.items() if rng.random() < 0.5}
    model, state = Model(rules), {"value": np.zeros(1)}

    def restart(step=None):
        manager = tk.CheckpointManager(path, clock=clock, background=rng.random() < 0.5, **rules)
        done = manager.resume(state, step=step)
        assert done == (max(model.steps, default=0) if step is None else step)
        assert not model.steps or state["value"] == model.steps[done][0]
        model.cut = step
        return manager, done

    def crash(*arguments):
        raise Crash

    manager, done = restart()
    for _ in range(40):
        clock.now += rng.choice([0, 600, 5000])
        action = rng.choice(["save"] * 5 + ["crash", "crash later", "restart", "go back", "report", "prune"])
        loss = rng.choice([None, 1, rng.random(), rng.random()])
        if action in ("save", "crash", "crash later"):
            done, state["value"][0] = done + rng.randrange(4), rng.random()
            with monkeypatch.context() as patch:
                if action != "save":  # before the commit, or before anything is deleted
                    patch.setattr(
                        *((os, "replace") if action == "crash" else (manager._writer, "clean_up")), crash
                    )
                try:
                    manager.save(done, state, metrics=losses(loss)[0])
                    manager.wait()
                except Crash:
                    assert action != "save"
            if action != "crash":
                model.save(done, state["value"][0], clock.now, loss)
            if action == "save":
                model.apply()
            else:
                manager, done = restart()
        elif action == "restart" or not model.steps:
            manager, done = restart()
        elif action == "go back":
            manager, done = restart(rng.choice(list(model.steps)))
        elif action == "report":
            step = rng.choice(list(model.steps))
            model.steps[step][2] = rng.random()
            tk.report_metrics(path, step, {"loss": model.steps[step][2]})
        else:
            assert main(["prune", str(path), "--yes"]) == 0
            model.apply()
            assert len(list(path.glob("step-*/manifest.json"))) == len(model.steps)
        assert manager.steps == sorted(model.steps)
        assert manager.best_step == (next(iter(model.ranked()), None) if "keep_best" in rules else None)


def test_a_step_kept_by_hours_stays_when_an_earlier_one_is_lost(path):
    clock = Clock()
    for hour in range(7):
        clock.now = 3600.0 * hour
        if hour == 6:
            shutil.rmtree(path / "step-00000000")
        manager = save_all(
            path, [hour], losses(abs(hour - 1)), keep_every_hours=2, keep_best=tk.Best("loss"), clock=clock
        )
    assert manager.steps == [1, 2, 4, 6]
