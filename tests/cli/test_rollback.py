"""`tensorkeep rollback`."""

import random
import shutil

import numpy as np
import pytest
from held_saves import held_back
from helpers import data_files, flip_bit, snapshot, state_of, train, value_at

import tensorkeep as tk


def resumed(folder="run"):
    step = tk.CheckpointManager(folder).resume(state := state_of(0))
    return step, state["w"][0]


@pytest.fixture
def run(cli, tmp_path):
    losses = {step: {"loss": abs(step - 20)} for step in (10, 20, 30, 40)}
    train("run", losses, metrics=losses, keep_last=9, keep_best=tk.Best("loss"))
    return tmp_path / "run"


def test_it_acts_only_with_yes_and_deletes_nothing(cli, run):
    before = snapshot(run)
    assert "Nothing has been changed" in cli("rollback run --to 20")
    assert (snapshot(run), resumed()) == (before, (40, 40))
    assert cli("rollback run --to 20 --yes --json")["abandoned"] == [30, 40]
    assert resumed() == (20, 20)
    assert before.items() <= snapshot(run).items()
    assert [each["state"] for each in cli("ls run --json")] == ["complete"] * 2 + ["abandoned"] * 2
    assert train("run", [30], add=100, keep_last=1) == [30]
    assert (resumed(), value_at(run / "step-00000040")) == ((30, 130), 40)


@pytest.mark.parametrize(("to", "step"), [("best", 20), ("step-00000030", 30), ("0.01k", 10), ("latest", 40)])
def test_spellings_of_the_step(cli, run, to, step):
    cli(f"rollback run --to {to} --yes")
    assert resumed() == (step, step)


@pytest.mark.filterwarnings("ignore:.*turned NaN")
def test_last_good(cli, run):
    train("run", [50, 60], add=np.nan)
    cli("rollback run --to last-good --yes")
    assert resumed() == (40, 40)
    train("never", [1], add=np.nan)
    assert "No step of never is good" in cli("rollback never --to last-good --yes", status=2)


@pytest.mark.parametrize("back", ["--undo", "--to step-00000040"])
def test_it_can_be_undone_even_after_training_on(cli, run, back):
    cli("rollback run --to 10 --yes")
    train("run", [20, 40, 50], add=100)
    cli(f"rollback run {back} --yes")
    assert (resumed(), tk.CheckpointManager("run").steps) == ((40, 40), [10, 20, 30, 40])
    assert train("run", [50], add=200) == [10, 20, 30, 40, 50]
    cli("rollback run --undo --yes")
    assert (resumed(), value_at("run", 20)) == ((50, 150), 120)


def test_the_step_itself_can_be_saved_again(cli, run):
    cli("rollback run --to 20 --yes")
    assert train("run", [20], add=100) == [10, 20]
    assert [each["state"] for each in cli("ls run --json") if each["step"] == 20] == ["abandoned", "complete"]


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_running_job_cannot_commit_over_it(cli, run, is_in_flight):
    manager = tk.CheckpointManager("run", keep_last=1)
    manager.resume(state := state_of(0))

    def save():
        with held_back():
            if is_in_flight:
                manager.save(50, state)
            cli("rollback run --to 20 --yes")
        manager.wait() if is_in_flight else manager.save(50, state)

    with pytest.raises(tk.CheckpointError, match="rolled back to step 20"):
        save()
    assert resumed() == (20, 20)
    assert manager.resume(state) == 20
    manager.save(21, state)
    manager.close()
    assert manager.steps == [21]


def test_job_that_has_just_committed_does_not_delete_the_step(cli, run):
    class RollsBack:
        def after_save(self, step, path):
            cli("rollback run --to 20 --yes")

    train("run", [50], keep_last=1, listeners=[RollsBack()], background=False)
    assert resumed() == (20, 20)


def test_job_that_has_not_resumed_cannot_commit_over_it_either(cli, run):
    manager = tk.CheckpointManager(run)
    cli("rollback run --to 10 --yes")
    with pytest.raises(tk.CheckpointError, match="rolled back to step 10"):
        manager.save(50, state_of(50))


def test_step_that_is_gone_since_is_named(cli, run):
    cli("rollback run --to 20 --yes")
    shutil.rmtree(run / "step-00000020")
    with pytest.warns(UserWarning, match="rolled back to step 20, which is gone"):
        assert resumed() == (10, 10)
    shutil.rmtree(run / "step-00000010")
    with pytest.raises(tk.NotFoundError, match="which is gone"):
        tk.CheckpointManager(run).resume(state_of(0), init_from=print)
    cli("rollback run --undo --yes")
    assert resumed() == (40, 40)


@pytest.mark.filterwarnings("ignore:.*turned NaN")
def test_prune_spares_abandoned_steps_if_only_they_are_good(cli):
    train("run", [10])
    train("run", [20], add=np.nan)
    cli("rollback run --to 10 --yes")
    train("run", [15], keep_last=1)
    cli("rollback run --undo --yes")
    cli("prune run --yes")
    cli("rollback run --to 15 --yes")
    assert resumed() == (15, 15)


def test_refusals_change_nothing(cli, run):
    flip_bit(data_files(run / "step-00000020")[0])
    tk.save("one", state_of(1))
    before = snapshot(run)
    assert "damaged" in cli("rollback run --to 20 --yes", status=1)
    assert "nearest are 20 and 30" in cli("rollback run --to 26 --yes", status=2)
    assert "nothing to undo" in cli("rollback run --undo --yes", status=2)
    assert "no run" in cli("rollback one --to 1 --yes", status=2)
    assert "does not exist. Did you mean 'run'?" in cli("rollback runn --to 1 --yes", status=2)
    assert snapshot(run) == before


def test_copy_prune_and_follow_heed_it(cli, run):
    cli("copy run mirror")
    cli("rollback run --to 20 --yes")
    cli("copy run mirror")
    assert resumed("mirror") == (20, 20)
    train("run", [30], add=100)
    assert [(step, source["w"][0]) for step, source in tk.follow("run", timeout=0)][1:] == [
        (20, 20),
        (30, 130),
    ]
    cli("prune run --yes")
    assert [each["step"] for each in cli("ls run --json")] == [10, 20, 30]
    assert "deleted since" in cli("rollback run --undo --yes", status=2)


@pytest.mark.processes
def test_in_a_bucket(cli, s3):
    train(s3.url, [1, 2, 3])
    with tk.CheckpointManager(s3.url, background=False) as manager:
        manager.resume(state_of(0))
        cli(f"rollback {s3.url} --to 1 --yes")
        with pytest.raises(tk.CheckpointError, match="rolled back"):
            manager.save(4, state_of(4))
    assert resumed(s3.url) == (1, 1)
    assert train(s3.url, [2], add=10) == [1, 2]


@pytest.mark.parametrize("seed", range(12))
def test_any_series_of_saves_and_rollbacks(cli, seed):
    """The model knows each checkpoint's line: the values of the steps that led to it."""
    draw, lines, line = random.Random(seed), {}, {}
    for value in range(1, 16):
        if lines and draw.random() < 0.4:
            name = draw.choice(list(lines))
            cli(f"rollback run --to {name} --yes")
            line = lines[name]
        else:
            with tk.CheckpointManager("run", background=False) as manager:
                back = draw.choice(list(line)) if line and draw.random() < 0.3 else None
                done = manager.resume(state_of(0), step=back)
                manager.save(step := done + draw.randint(1, 3), state_of(value))
            line = {at: each for at, each in line.items() if at <= done} | {step: value}
            lines[manager.path(step).name] = line
        assert {step: value_at("run", step) for step in tk.CheckpointManager("run").steps} == line
    cli("copy run mirror")
    assert {step: value_at("mirror", step) for step in tk.CheckpointManager("mirror").steps} == line


def test_a_step_of_another_branch_is_named_by_its_folder(cli, run):
    cli("rollback run --to 10 --yes")
    train("run", [20, 40], add=100)
    assert "step 40 in step-00000040, and not from the other step 40." in cli("rollback run --undo")
