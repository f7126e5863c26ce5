"""A Trainer's `output_dir`: what a resume does after damage and kills, and what the command makes of it."""

import json
import os
import random
import runpy
import shutil
import signal
from itertools import count

import pytest
import torch
from helpers import ROOT
from ranks import job
from tiny_models import tiny_gpt
from trainers import Stock, assert_same_run, assert_same_weights, crashed, on, steps_in, trained, with_lora

import tensorkeep as tk
from tensorkeep import cli

OPTIONS = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("unbroken"), **OPTIONS)


@pytest.fixture
def run(unbroken, tmp_path):
    """The steps 2 and 4."""
    shutil.copytree(unbroken.args.output_dir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-6"))
    return tmp_path / "run"


def command(capsys, *arguments):
    capsys.readouterr()
    status = cli.main(list(map(str, arguments)))
    return status, capsys.readouterr().out


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("harm", [flip, cut, os.remove])
def test_damage_to_any_file_is_found(run, harm):
    files = files_in(run / "checkpoint-4")
    assert len(files) == 11
    for path in files:
        data = path.read_bytes()
        harm(path)
        with pytest.raises(tk.CorruptError, match="checkpoint-4"):
            tk.verify(run)
        path.write_bytes(data)
    tk.verify(run)


def test_no_flipped_bit_is_read_as_a_weight(run):
    path, draw = run / "checkpoint-4/model.safetensors", random.Random(0)
    for at in draw.sample(range(path.stat().st_size), 40):
        flip(path, at)
        with pytest.raises(tk.CorruptError, match=r"model\.safetensors fails its checksum"):
            tk.load(run)
        flip(path, at)


def test_slices_of_weights_are_checked_too(run):
    with tk.open(run) as source, tk.open(run / "checkpoint-4/model.safetensors") as plain:
        assert (
            source["model/transformer/wte/weight"][3:9, ::2] == plain["transformer.wte.weight"][3:9, ::2]
        ).all()
        assert source["model/lm_head/weight"] is source["model/transformer/wte/weight"]


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "trainer_state.json", "tensorkeep.json", "tensorkeep/manifest.json", "tensorkeep"],
)
def test_damaged_checkpoint_is_passed_over_and_then_replaced(run, unbroken, name):
    path = run / "checkpoint-4" / name
    shutil.rmtree(path) if path.is_dir() else flip(path)
    with pytest.warns(UserWarning, match="Passing over checkpoint-4"):
        assert_same_run(trained(run, resume=True, **OPTIONS), unbroken)
    tk.verify(run)
    assert sorted(os.listdir(run)) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_damage_raises_if_nothing_else_is_left_or_the_checkpoint_was_named(run):
    flip(run / "checkpoint-4/model.safetensors")
    with pytest.raises(tk.CorruptError, match=r"model\.safetensors"):
        trained(run, resume=run / "checkpoint-4")
    cut(run / "checkpoint-2/config.json")
    with (
        pytest.warns(UserWarning, match="Passing over"),
        pytest.raises(tk.CorruptError, match="No checkpoint"),
    ):
        trained(run, resume=True)
    with pytest.raises(tk.NotFoundError, match="checkpoint-3"):
        trained(run, resume=run / "checkpoint-3")
    assert steps_in(run) == [2, 4]


def test_missing_or_empty_folder_starts_anew(tmp_path, unbroken):
    assert_same_run(trained(tmp_path / "new/run", resume=True, **OPTIONS), unbroken)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        *(
            (name, os.remove)
            for name in ("trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state.pth")
        ),
        *((name, cut) for name in ("trainer_state.json", "model.safetensors", "optimizer.pt")),
        ("optimizer.pt", lambda path: flip(path, path.stat().st_size // 2)),
        ("scheduler.pt", lambda path: path.write_bytes(b"")),
    ],
)
def test_damaged_stock_checkpoint_is_passed_over(tmp_path, unbroken, name, harm):
    crashed(tmp_path, 5, Stock, **OPTIONS)
    harm(tmp_path / "checkpoint-4" / name)
    with pytest.warns(UserWarning, match="Passing over checkpoint-4"):
        assert_same_weights(trained(tmp_path, resume=True, **OPTIONS).model, unbroken.model)
    assert "rng_state.pth" not in os.listdir(tmp_path / "checkpoint-4")


def test_kill_in_the_first_stock_save_starts_anew(tmp_path, unbroken):
    tiny_gpt().save_pretrained(tmp_path / "checkpoint-2")
    with pytest.warns(UserWarning, match="never finished"):
        assert_same_run(trained(tmp_path, resume=True, **OPTIONS), unbroken)


def test_limit_removes_what_is_of_no_use_before_what_is_old(run):
    tiny_gpt().save_pretrained(run / "checkpoint-5")
    (run / "checkpoint-best").mkdir()
    with pytest.warns(UserWarning, match="never finished"):
        trained(run, resume=True, max_steps=6, save_total_limit=3)
    assert sorted(os.listdir(run)) == ["checkpoint-2", "checkpoint-4", "checkpoint-6", "checkpoint-best"]


def test_going_back_abandons_the_later_steps(run, capsys):
    other = {"save_steps": 1, "learning_rate": 0.1, "max_steps": 6}
    crashed(run, 1, **other)
    states = [(row["step"], row["state"]) for row in json.loads(command(capsys, "ls", run, "--json")[1])]
    assert states == [(1, "complete"), (2, "abandoned"), (4, "abandoned")]
    with pytest.warns(UserWarning, match="'checkpoint-2', 'checkpoint-4'.* an earlier step"):
        assert_same_run(trained(run, resume=True, **other), trained(run.parent / "b", **other))
    assert {row["state"] for row in json.loads(command(capsys, "ls", run, "--json")[1])} == {"complete"}


def test_command_takes_the_folder_as_a_run(run, unbroken, capsys, tmp_path):
    tiny_gpt().save_pretrained(run / "checkpoint-5")
    rows = json.loads(command(capsys, "ls", run, "--json")[1])
    assert [(row["step"], row["state"]) for row in rows] == [
        (2, "complete"),
        (4, "complete"),
        (5, "unfinished"),
    ]
    losses = {line["step"]: line["eval_loss"] for line in unbroken.state.log_history if "eval_loss" in line}
    assert rows[1]["metrics"] == {"eval_loss": losses[4]}
    assert command(capsys, "verify", run)[0] == 0
    assert "optimizer" in command(capsys, "show", run)[1]
    assert tk.open(run, step=2)["scheduler/last_epoch"].read() == 2
    assert tk.open(run, step="best")["scheduler/last_epoch"].read() == min((2, 4), key=losses.get)
    assert command(capsys, "copy", run, tmp_path / "copy")[0] == 0
    tk.verify(tmp_path / "copy")
    assert command(capsys, "copy", run, tmp_path / "one", "--step", "2")[0] == 0
    tk.verify(tmp_path / "one")
    os.remove(run / "checkpoint-4/config.json")
    assert command(capsys, "ls", run)[0] == 1


def test_prune_spares_the_best_and_the_latest(unbroken, tmp_path, capsys):
    shutil.copytree(unbroken.args.output_dir, run := tmp_path / "run")
    for step in (1, 7):
        tiny_gpt().save_pretrained(run / f"checkpoint-{step}")
    assert "Nothing has been deleted" in command(capsys, "prune", run, "--keep-last", "1")[1]
    assert steps_in(run) == [1, 2, 4, 6, 7]
    assert command(capsys, "prune", run, "--keep-last", "1", "--yes")[0] == 0
    assert steps_in(run) == [*sorted({unbroken.state.best_global_step, 6}), 7]


def test_prune_takes_a_damaged_step_and_never_the_last_whole_one(run, capsys):
    flip(run / "checkpoint-4/model.safetensors")
    assert command(capsys, "prune", run, "--keep-last", "1", "--yes")[0] == 0
    assert os.listdir(run) == ["checkpoint-2"]
    flip(run / "checkpoint-2/model.safetensors")
    assert command(capsys, "prune", run, "--yes")[0] == 1
    assert os.listdir(run) == ["checkpoint-2"]


def test_rollback_is_heeded_by_the_next_resume_and_by_a_running_job(run, unbroken, capsys):
    def latest():
        return tk.open(run)["scheduler/last_epoch"].read()

    def roll_back(*_):
        assert command(capsys, "rollback", run, "--to", "2", "--yes")[0] == 0

    with pytest.raises(tk.CheckpointError, match="rolled back"):
        trained(run, resume=True, callbacks=[on("on_train_begin", roll_back)], save_total_limit=1, **OPTIONS)
    assert (latest(), steps_in(run)) == (2, [2, 4])
    assert command(capsys, "rollback", run, "--undo", "--yes")[0] == 0
    assert latest() == 4
    roll_back()
    with pytest.warns(UserWarning, match="Passing over 'checkpoint-4'"):
        assert_same_run(trained(run, resume=True, **OPTIONS), unbroken)
    status, printed = command(capsys, "health", run, "--json")
    assert (status, [each["step"] for each in json.loads(printed)["steps"]]) == (0, [2, 4, 6])


def test_stock_folder_is_a_run_too(tmp_path, capsys):
    trainer = trained(tmp_path, Stock, max_steps=4)
    assert [row["step"] for row in json.loads(command(capsys, "ls", tmp_path, "--json")[1])] == [2, 4]
    tk.restore(tmp_path, model := tiny_gpt())
    assert_same_weights(model, trainer.model)


def test_final_weights_beside_the_steps_are_what_opens(run):
    (final := tiny_gpt()).save_pretrained(run)
    tk.restore(run, model := tiny_gpt())
    assert_same_weights(model, final)
    assert "optimizer/state/model/transformer/wte/weight/exp_avg" in tk.open(run, step=4)


@pytest.mark.parametrize("fill", [tk.restore, tk.warm_start])
@pytest.mark.parametrize("model", [tiny_gpt, lambda: with_lora(tiny_gpt())])
def test_lone_model_is_filled_from_a_checkpoint(tmp_path, fill, model):
    trainer = trained(tmp_path, model=model, max_steps=2)
    torch.manual_seed(0)
    fill(tmp_path / "checkpoint-2", fresh := model())
    assert_same_weights(fresh, trainer.model)


def test_stored_run_of_format_1_resumes(tmp_path):
    pytest.importorskip("peft")
    data = ROOT / "tests/data/version-1"
    launch = runpy.run_path(str(data / "write_trainer.py"))["launch"]
    shutil.copytree(data / "trainer", tmp_path / "a")
    (resumed := launch(tmp_path / "a")).train(resume_from_checkpoint=True)
    (unbroken := launch(tmp_path / "b")).train()
    assert tk.open(tmp_path / "a/checkpoint-1/tensorkeep").metadata["position"]["batches"] == 1
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


def train_until_killed(rank, folder, calls):
    """Dies just before that many syncs, renames and removals have been made."""
    counter = count()

    def counted(function):
        def call(*arguments, **options):
            if next(counter) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("fsync", "rename", "unlink"):
        setattr(os, name, counted(getattr(os, name)))
    torch.distributed.destroy_process_group()
    trained(folder, resume=True, save_total_limit=1, max_steps=6)


@pytest.mark.processes
@pytest.mark.slow
def test_killed_run_ends_as_an_unbroken_one(tmp_path):
    for calls in (18, 41):
        assert job(1, train_until_killed, tmp_path / "a", calls)[0].status == -signal.SIGKILL
        for step in steps_in(tmp_path / "a"):
            tk.verify(tmp_path / f"a/checkpoint-{step}")
    assert steps_in(tmp_path / "a")
    resumed = trained(tmp_path / "a", resume=True, save_total_limit=1, max_steps=6)
    assert_same_run(resumed, trained(tmp_path / "b", max_steps=6))
    assert os.listdir(tmp_path / "a") == ["checkpoint-6"]


def resized():
    (model := tiny_gpt()).resize_token_embeddings(260, mean_resizing=False)
    return model


@pytest.mark.parametrize("base", [None, tiny_gpt, resized])
def test_run_exports_a_folder_that_loads(tmp_path, capsys, base):
    trainer = trained(
        run := tmp_path / "run", model=lambda: with_lora(base()) if base else tiny_gpt(), max_steps=2
    )
    (with_lora(tiny_gpt()) if base else tiny_gpt()).save_pretrained(run)  # as `save_model` does
    out = tmp_path / "out"
    assert command(capsys, "convert", run, out, "--select", "model", "--format", "huggingface")[0] == 0
    torch.manual_seed(0)
    if base:
        loaded = pytest.importorskip("peft").PeftModel.from_pretrained(base(), out)
    else:
        loaded = type(trainer.model).from_pretrained(out)
    assert_same_weights(loaded, trainer.model)
