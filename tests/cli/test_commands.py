import os
import subprocess
import sys

import numpy as np
import pytest
from corpus import READABLE, needs_corpus, path_of
from helpers import assert_same, data_files, flip_bit, run_python

import tensorkeep as tk


def state_of(step):
    w = np.array([[1, 2, np.nan], [4, 5, 2 * step]], np.float32)
    return {"model": {"w": w, "tied": w, "b": np.arange(3)}, "step": step}


@pytest.fixture
def run(tmp_path):
    with tk.CheckpointManager(tmp_path / "run", background=False) as manager:
        for step in (1, 2, 3):
            manager.save(step, state_of(step))
        return manager


def test_ls_gives_each_steps_state(cli, run, tmp_path):
    assert [line.split()[0] for line in cli("ls run").splitlines()] == ["step", "1", "2", "3"]
    with tk.CheckpointManager(tmp_path / "run") as manager:
        manager.resume(state_of(0), step=2)
        manager.save(4, state_of(4))
    data_files(run.path(1))[0].unlink()
    (tmp_path / "run" / "step-00000009").mkdir()
    listed = cli("ls run --json", status=1)
    states = {1: "damaged", 2: "complete", 3: "abandoned", 4: "complete", 9: "unfinished"}
    assert {each["step"]: each["state"] for each in listed} == states
    assert listed[1]["size"] == 48
    assert abs(listed[1]["time"] - os.path.getmtime(run.path(2))) < 60


def test_show(cli, run):
    assert [line.split() for line in cli("show run --stats --step 2").splitlines()] == [
        ["model/w", "(2,", "3)", "float32", "24", "B", "min", "1", "max", "5", "mean", "3.2", "NaN", "1"],
        ["model/tied", "->", "model/w"],
        ["model/b", "(3,)", "int64", "24", "B", "min", "0", "max", "2", "mean", "1", "NaN", "0"],
        ["step", "=", "2"],
        ["tensorkeep:", "2", "tensors,", "9", "values,", "48", "B"],
    ]
    assert cli("show run --json")["entries"][0] == {
        "key": "model/w",
        "shape": [2, 3],
        "dtype": "float32",
        "bytes": 24,
    }
    assert cli("show run --key model.b") == "[0 1 2]\n"
    assert cli("show run --key model/tied --json")["value"] == [[1, 2, "nan"], [4, 5, 6]]
    assert "nearest to 'stpe' is 'step'" in cli("show run --key stpe", status=2)


def test_keys_and_values_never_act_on_a_terminal(cli):
    odd = "[bold]\x1b[2J\n\u202e\udc80"
    tk.save("a", {odd: np.ones(1), "text": odd, "huge": 10**5000}, metadata={odd: odd})
    tk.save("b", {"text": ""})
    for text in (
        cli("show a"),
        cli("show a --key text"),
        cli("diff a b", status=1),
        cli("show", odd, status=2),
    ):
        assert "[bold]\\x1b[2J" in text
        assert text.replace("\n", "").isprintable()
    assert cli("show a --json")["entries"][0]["key"] == odd


def test_diff(cli, run):
    assert "No difference in 3 keys" in cli("diff run run")
    assert "changed  model/w  in 1 element, by up to 4" in cli("diff run run --step 1 --step 3", status=1)
    cli("diff run run --step 1 --step 3 --atol 4")
    cli("diff run run --step 1 --step 3 --rtol 0.5", status=1)
    w = state_of(2)["model"]["w"].astype(np.float16)
    tk.save("other.npz", {"model.w": w, "model.b": np.arange(4), "step": 2, "new": w})
    found = cli("diff run other.npz --step 2 --json", status=1)
    assert (found["added"], found["removed"], found["same"]) == (["new"], ["model/tied"], 1)
    assert [(each["key"], each["b"]) for each in found["changed"]] == [
        ("model/w", "float16[2, 3]"),
        ("model/b", "int64[4]"),
    ]


@pytest.mark.parametrize(
    ("a", "b", "largest"),
    [
        (np.array([2**62]), np.array([2**62 + 1]), 1),
        (np.array([0], np.uint8), np.array([200], np.uint8), 200),
        (np.array([np.nan]), np.array([1.0]), "inf"),
        (np.array([1.0]), np.array([np.inf]), "inf"),
        (np.array([b"a"], object), np.array([b"b"], object), None),
        (np.array(["a"]), np.array(["b"]), None),
        ([1.0, float("nan")], [1.0, 2.0], None),
    ],
)
def test_no_difference_is_missed(cli, a, b, largest):
    tk.save("a", {"x": a})
    tk.save("b", {"x": b})
    cli("diff a a")
    assert (
        cli("diff a b --json --atol 0.5" + " --rtol 0.1" * (largest == "inf"), status=1)["largest"] == largest
    )


def test_verify(cli, run):
    assert cli("verify run").count(": ok\n") == 3
    flip_bit(data_files(run.path(2))[0])
    assert "'model/w'" in cli("verify run", status=1)
    assert [bool(each["damage"]) for each in cli("verify run --json", status=1)["checkpoints"]] == [
        False,
        True,
        False,
    ]
    cli("verify run --step 3")
    cli("show run --step 2 --stats", status=1)
    tk.save("a.safetensors", {"w": np.ones(1)})
    assert "no checksums" in cli("verify a.safetensors")


def test_convert_applies_the_views_in_order(cli, run):
    cli("convert run out.npz --step 1 --select model --drop tied --rename ^w$ k --transpose k --cast float16")
    assert_same(
        dict(np.load("out.npz")),
        {"k": state_of(1)["model"]["w"].T.astype(np.float16), "b": np.arange(3)},
    )
    tk.save("both", {"w": {"a": np.zeros(1)}, "avg": {"a": np.ones(1)}})
    cli("convert both tf --ema avg w --select w --format tensorflow")
    assert tk.load("tf") == {"a": 1}


def test_average(cli, run):
    for arguments, step in [
        ("run --last 3", 2),
        ("run --last 2 --step 2", 1.5),
        (f"{run.path(1)} run --weights 3 1", 1.5),
    ]:
        cli(f"average {arguments} -o mean")
        assert_same(tk.load("mean")["model"], state_of(step)["model"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("frobnicate", "invalid choice"),
        ("show", "PATH"),
        ("show nowhere", "does not exist"),
        ("ls nowhere", "does not exist"),
        ("verify nowhere", "does not exist"),
        ("show run --step 7", "steps 1, 2, 3"),
        ("diff run run --atol -1", "0 or more"),
        ("convert run x --drop (", "no regular expression"),
        ("convert run x --rename w \\9", "no replacement"),
        ("convert run x --cast nonsense", "no dtype"),
        ("convert run x --preset bert", "no original TensorFlow BERT"),
        ("convert run x.h5", "does not write"),
        ("convert run run", "which no checkpoint has"),
        ("average run -o x", "--last N"),
        ("average run --last 4 -o x", "has 1, 2, 3"),
    ],
)
def test_a_wrong_call_gets_one_line(cli, run, line, message):
    assert message in cli(line, status=2)
    assert os.listdir() == ["run"]


@needs_corpus
def test_every_format_is_listed_shown_compared_and_verified(cli):
    for case in READABLE:
        path = path_of(case)
        assert cli("show --stats --json", path)["tensors"] > 0
        assert {each["state"] for each in cli("ls --json", path)} == {"complete"}
        cli("diff", path, path)
        cli("verify", path)
    assert [each["step"] for each in cli("ls --json", path_of("tensorflow/bidaf-ema"))] == [10, 20, 30]


@pytest.mark.processes
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_tree_and_a_bar_and_no_framework_is_imported(run, tmp_path):
    code = (
        "import pty, sys; pty.spawn([sys.executable, '-X', 'importtime', '-m', 'tensorkeep', *sys.argv[1:]])"
    )
    options = {"stdin": subprocess.DEVNULL, "env": os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}}
    shown = run_python(code, "show", "--stats", tmp_path / "run", **options).stdout
    assert all(part in shown for part in ("model/\n", "├─ w", "└─ b", "Reading", " numpy\n"))
    assert not {"torch", "tensorflow", "jax"} & set(shown.split())


def test_a_shared_container_counts_under_each_of_its_keys(cli):
    m, n = {"w": np.zeros(1)}, {"w": np.ones(1)}
    tk.save("a", {"x": m, "y": n, "z": m})
    tk.save("b", {"x": m, "y": n, "z": n})
    assert "changed  z/w" in cli("diff a b", status=1)
    assert "-> x" in cli("show a")


def test_ls_says_why_each_step_is_kept_and_best_can_be_chosen(cli):
    with tk.CheckpointManager("run", keep_last=1, keep_best=tk.Best("loss"), keep_every_steps=3) as manager:
        for step, loss in enumerate([0.5, 0.25, 0.75, 1], 1):
            manager.save(step, {"step": step}, metrics={"loss": loss})
    listed = [(each["step"], each["kept"], each["metrics"]) for each in cli("ls run --json")]
    assert listed == [
        (2, ["lowest 1 by loss"], {"loss": 0.25}),
        (3, ["every 3 steps"], {"loss": 0.75}),
        (4, ["latest", "last 1"], {"loss": 1}),
    ]
    assert "lowest 1 by loss  loss=0.25" in cli("ls run")
    assert cli("show run --step best --key step") == "2\n"
    cli("prune run --keep-best loss:1:max --yes")
    assert manager.steps == [4]


def test_prune_lists_first_and_deletes_only_its_own(cli, run, tmp_path):
    with tk.CheckpointManager("run") as manager:
        manager.resume(state_of(0), step=2)
        for step in (4, 5, 6, 7):
            manager.save(step, state_of(step))
    flip_bit(data_files(run.path(7))[0])
    flip_bit(run.path(5) / "manifest.json")
    (run.path(1) / "notes.txt").write_text("mine")
    (run.path(4) / "manifest.json").unlink()
    before = sorted(tmp_path.rglob("*"))
    reasons = [(each["step"], each["reason"]) for each in cli("prune run --keep-last 2 --json")["removals"]]
    assert reasons == [
        (3, "abandoned"),
        (5, "damaged"),
        (7, "damaged"),
        (1, "no rule keeps it"),
        (4, "remains of a save"),
    ]
    assert sorted(tmp_path.rglob("*")) == before
    cli("prune run --keep-last 2 --yes")
    assert (run.steps, len(os.listdir("run")), os.listdir("run/step-00000001")) == ([2, 6], 3, ["notes.txt"])
    for step in run.steps:
        flip_bit(data_files(run.path(step))[0])
    assert "No step" in cli("prune run --yes", status=1)
