"""`resume` returns 0 only for a folder that shows no sign of a run."""

import shutil
import sys

import numpy as np
import pytest
from helpers import OBEY_PERMISSIONS, run_python, snapshot, state_of, train, value_at

import tensorkeep as tk
from tensorkeep.cli import main

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's links, signals and modes")


def resume(path, **options):
    return tk.CheckpointManager(path).resume(state_of(0), **options)


def lay_out(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint",
        "model.ckpt-120.index model.ckpt-120.data-00000-of-00001",
        "gpt-500.index gpt-500.data-00000-of-00001",
        "checkpoint_7",
        "epoch_3.pt",
        "epoch3.pth.tar",
        "gpt_1000.pt",
        "net_1.pt net_2.pt",
        "250.pt",
        "G_12345.pth",
        "ep1.pt ep2.pt",
        "10_net_G.pth 20_net_G.pth",
        "fold0_epoch1.pt",
        "predictor_epoch_1.pt",
        "ppo_1000.zip ppo_2000.zip",
        "step-00000010.tar.gz",
        "weights/last.pt",
        "last_checkpoint model_final.pth",
        "model-12.safetensors",
        "params_5.npz",
        "rl_model_512_steps.zip",
        "model.01-0.53.weights.h5",
        "epoch=3-step=120.ckpt",
        "last.ckpt",
        "ckpt.pt",
        "checkpoints/epoch=3-step=120.ckpt",
        "checkpoints/checkpoint_0/optimizer.bin",
        "lightning_logs/version_0/checkpoints/epoch=0-step=9.ckpt",
        "checkpoint-500/model.safetensors",
        "trainer_state.json",
        "global_step40/mp_rank_00_model_states.pt",
        "latest_checkpointed_iteration.txt iter_0000040/mp_rank_00/model_optim_rng.pt",
        "step-100/.metadata",
        "40/_CHECKPOINT_METADATA",
    ],
)
def test_another_tools_run_is_named_and_init_from_overrides_it(path, tmp_path, names):
    lay_out(path, names)
    before = snapshot(path)
    with pytest.raises(tk.UnsupportedError, match=r"no new run.*init_from") as caught:
        resume(path)
    assert any(f"'{name.split('/')[0]}" in str(caught.value) for name in names.split())
    with pytest.raises(tk.UnsupportedError, match="followed"):
        tk.follow(path, timeout=0)
    assert resume(path, init_from=lambda state: None) == 0
    assert (snapshot(path), len(list(path.iterdir()))) == (
        before,
        len({n.split("/")[0] for n in names.split()}),
    )
    assert (train(path, [1], resumes=False), resume(path)) == ([1], 1)


@pytest.mark.parametrize(
    "names",
    [
        "pretrained.pt",
        "resnet50.pt gpt2.safetensors resnet-50.pth vit_base_patch16_224.pth model_7b.pt",
        "bert_model.ckpt.index bert_model.ckpt.data-00000-of-00001",
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors config.json",
        "llama-2/model.safetensors",
        "pretrained_cifar_100.pt vit_b_16.pt vit_b_32.pt resnet-200.pth tokenizer_32000.pt gan_4096.pt",
        "models/resnet18.pt models/resnet34.pt weights/saved_model.pb",
        "config.yaml slurm-4711.out log_1.txt events.out.tfevents.1798211224.host.1",
        "eval/dev-000100.json samples/step_100.png step_200/image.png epoch_1.log",
        "shard_000.pt shard_001.pt train_0.bin train_1.bin 0.tar 1.tar",
        "version_0/hparams.yaml checkpoints/.gitkeep",
    ],
)
def test_what_else_lies_in_a_new_runs_folder_is_no_sign(path, names):
    lay_out(path, names)
    assert resume(path) == 0


def test_the_folders_of_other_calls_are_signs_but_runs_beneath_it_are_not(tmp_path):
    tk.Checkpoint(w=np.ones(3)).save(tmp_path / "a" / "gpt")
    train(tmp_path / "b" / "checkpoints", [1])
    train(tmp_path / "c" / "seed_1", [1])
    for name, found in ("a", "'gpt-1'"), ("b", "'checkpoints/step-00000001'"):
        with pytest.raises(tk.UnsupportedError, match=found):
            resume(tmp_path / name)
    assert resume(tmp_path / "c") == 0


@pytest.mark.parametrize("steps", [[10], [10, 20]])
@pytest.mark.parametrize("lacking", ["*.json", "manifest.json"])
@pytest.mark.parametrize("first", [0, 10])
@pytest.mark.filterwarnings("ignore:Step .* is saved again")
def test_a_badly_copied_run_raises_and_nothing_deletes_its_weights(path, tmp_path, steps, lacking, first):
    train(tmp_path / "run", steps)
    shutil.copytree(tmp_path / "run", path, ignore=shutil.ignore_patterns(lacking))
    before = snapshot(path)
    with pytest.raises(tk.CorruptError, match="step-00000010 has data, but no manifest"):
        resume(path, init_from=lambda state: None)
    assert main(["prune", str(path), "--yes"]) == 1
    train(path, [first, 10, 20, 30], resumes=False, keep_last=1)
    train(path, [40], keep_last=1)
    assert before.items() <= snapshot(path).items()


def test_steps_whose_files_have_all_been_purged(path):
    train(path, [1, 2])
    for file in snapshot(path):
        file.unlink()
    with pytest.raises(tk.CorruptError, match="none of a checkpoint's files"):
        resume(path)


@needs_linux
def test_broken_links_are_not_passed_over_unless_a_later_step_is_there(path, tmp_path):
    train(tmp_path / "disk", [1, 2, 3])
    shutil.copytree(tmp_path / "disk", path)
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for folder in (tmp_path / "link", tmp_path / "link" / "gpt"):
        with pytest.raises(tk.NotFoundError, match=r"link is a link .*unmounted"):
            resume(folder)
    for step in ("step-00000001", "step-00000003"):
        assert resume(path) == 3
        shutil.rmtree(path / step)
        (path / step).symlink_to(tmp_path / "unmounted" / step)
    with pytest.raises(tk.NotFoundError, match="step-00000003 is a link"):
        resume(path)
    assert resume(path, step=2) == 2


@pytest.mark.processes
@needs_linux
def test_first_saves_that_are_killed_at_any_call_leave_a_new_run(path):
    code = """
        import itertools, os, sys, numpy as np, tensorkeep as tk
        state = {"w": np.ones(3)}
        tk.save(sys.argv[1] + "-warm", state)
        for last in itertools.count():
            manager = tk.CheckpointManager(sys.argv[1], background=False)
            if manager.resume(state):
                break
            if not (child := os.fork()):
                calls = itertools.count()
                sys.addaudithook(lambda event, _: event.startswith(("os.", "open")) and next(calls) == last
                                 and os._exit(0))
                manager.save(last + 1, state)
                os._exit(0)
            os.waitpid(child, 0)
        manager.save(1000, state)
        print(last)
    """
    assert int(run_python(code, path).stdout) > 10
    assert len(snapshot(path)) == 6


@pytest.mark.processes
@needs_linux
@pytest.mark.parametrize("target", ["step-00000001", "step-00000001/manifest.json"])
@pytest.mark.parametrize("mode", [0, 0o555])
def test_an_old_step_that_cannot_be_read_or_deleted_stops_nothing(path, target, mode):
    code = """
import sys, numpy as np, tensorkeep as tk
from tensorkeep.cli import main
state, rules = {"w": np.zeros(3)}, {"keep_last": 1, "keep_every_hours": 100}
for rule in ({"keep_last": 2}, rules):
    with tk.CheckpointManager(sys.argv[1], **rule) as manager:
        done = manager.resume(state)
        for step in range(done + 1, done + 4):
            manager.save(step, state)
print(done, main(["ls", sys.argv[1]]))
    """
    train(path, [1, 2])
    (path / target).chmod(mode)
    result = run_python(OBEY_PERMISSIONS + code, path)
    assert result.stdout.endswith("5 0\n")
    if (target, mode) != ("step-00000001/manifest.json", 0o555):
        (path / target).chmod(0o755)
        assert (result.stderr.count("cannot be deleted"), value_at(path, 1)) == (1, 1)
    assert {2, 3, 6, 7}.isdisjoint(steps := tk.CheckpointManager(path).steps)
    assert steps[-1] == 8


def test_only_a_manager_adds_a_step_to_its_run(path):
    train(path, [1])
    with pytest.raises(tk.UnsupportedError, match="only its manager writes"):
        tk.save(path / "step-00000002", {"w": np.ones(3)})
    assert tk.CheckpointManager(path).steps == [1]


def test_convert_spares_the_other_checkpoints_of_a_trainer(tmp_path, capsys):
    files = [tmp_path / f"checkpoint-{step}" / "model.safetensors" for step in (5, 10)]
    for value, file in enumerate(files):
        tk.save(file, {"w": np.full(1, value)})
    assert main(["convert", str(files[0].parent), str(files[1])]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert tk.load(files[1])["w"] == 1


@pytest.mark.parametrize("read", [tk.load, tk.open])
def test_an_init_from_that_only_reads_does_not_start_from_scratch(tmp_path, read):
    tk.save(start := tmp_path / "start", state_of(5))
    manager, state = tk.CheckpointManager(tmp_path / "run"), state_of(0)
    with pytest.raises(TypeError, match="Fill the state"):
        manager.resume(state, init_from=lambda state: read(start))
    manager.resume(state, init_from=lambda state: tk.restore(start, state) and state)
    assert state["w"][0] == 5
