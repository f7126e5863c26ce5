"""`tensorkeep health`."""

import math
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from helpers import data_files, flip_bit, run_python

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore:.*turned NaN")
MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)


def state_at(step, **changes):
    layers = {"first": np.full(4, 1.0 + step / 100), "second": np.ones(4, np.float32), "mask": MASK}
    return {"model": layers | changes, "count": np.arange(3), "best": math.inf}


def save_run(folder, states, metrics=None, **options):
    with tk.CheckpointManager(folder, **options) as manager:
        for step, state in states.items():
            manager.save(step, state, metrics=(metrics or {}).get(step, {"loss": 1 / step}))


NAN, INF = np.array([1, np.nan, np.nan, 1], np.float32), np.array([1, 1, 1, np.inf])
NIGHT = {
    10: state_at(10),
    20: state_at(20, second=np.full(4, 50, np.float32)),
    30: state_at(30, second=NAN),
    40: state_at(40, first=INF, second=NAN),
}


def verdict(found):
    return found["first_bad_step"], found["last_good_step"], found["keys"]


def test_it_names_when_and_where(cli):
    save_run("run", NIGHT)
    found = cli("health run --json", status=1)
    assert verdict(found) == (30, 20, ["model/second"])
    assert [each["not_finite"] for each in found["steps"]] == [3, 3, 5, 6]
    assert found["steps"][1]["jumps"][0] == {"key": "model/second", "before": 2, "norm": 100}
    assert found["steps"][1]["metrics"] == {"loss": 0.05}
    assert cli("health run", status=1).splitlines() == [
        "step  state  not finite  metrics         norms that jumped most",
        "  10  good            3  loss=0.1        -",
        "  20  good            3  loss=0.05       50x model/second  1.09x model/first",
        "  30  bad             5  loss=0.0333333  1.08x model/first",
        "  40  bad             6  loss=0.025      -",
        "The first bad step is 30.",
        "These keys went bad first: 'model/second'.",
        "The last good step is 20.",
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([MASK, MASK, MASK - np.eye(3, k=-1) * 0, np.full((3, 3), -np.inf)], (None, 4, [])),
        ([MASK, MASK, -MASK, MASK * np.nan], (3, 2, ["w"])),
        ([NAN, NAN], (1, None, ["w"])),
        ([NAN * np.nan, NAN, np.ones(4)], (None, 3, [])),
        ([np.ones(4), INF, np.ones(4)], (2, 3, ["w"])),
        ([INF, INF, np.full(4, np.inf)], (3, 2, ["w"])),
        ([np.zeros(0), np.full(2, 1e300)], (None, 2, [])),
        ([np.ones(1, ml_dtypes.bfloat16), np.full(1, np.nan, ml_dtypes.float8_e4m3fn)], (2, 1, ["w"])),
        ([np.ones(1, complex), np.full(1, complex(1, np.inf))], (2, 1, ["w"])),
    ],
)
def test_what_counts_as_bad(cli, values, expected):
    save_run("run", {step: {"w": each} for step, each in enumerate(values, 1)})
    assert verdict(cli("health run --json", status=int(expected[0] is not None))) == expected


def test_loss_that_turns_before_the_weights(cli):
    save_run("run", NIGHT, {10: {"loss": 1, "f1": math.nan}, 20: {"loss": math.inf}})
    assert verdict(cli("health run --json", status=1)) == (20, 10, ["model/second"])
    assert "where 'loss' is not finite" in cli("health run", status=1)


@pytest.mark.parametrize(
    ("added", "metrics", "bad"),
    [
        ({"moment": INF}, {}, 2),
        ({"mask": MASK}, {}, None),
        ({"loss": np.float32("nan")}, {"accuracy": 1}, 2),
        ({"best_val_loss": math.inf}, {}, None),
        ({}, {"val_nll": math.nan}, 2),
        ({}, {"f1": math.nan}, None),
    ],
)
def test_what_a_later_step_adds(cli, added, metrics, bad):
    save_run("run", {1: {"w": np.ones(1)}, 2: {"w": np.ones(1)} | added}, {2: metrics})
    assert cli("health run --json", status=int(bool(bad)))["first_bad_step"] == bad


def test_names_that_count_in_thousands_or_not_at_all(cli):
    for name in ("step_1k", "step_2k", "step_500", "best"):
        tk.save(f"{name}.npz", {"w": np.ones(1)})
    assert verdict(cli("health step_1k.npz step_2k.npz step_500.npz --json")) == (None, 2000, [])
    assert "'best.npz' has no step" in cli("health best.npz step_1k.npz step_2k.npz", status=2)
    assert "step_2k.npz" in cli("health step_1k.npz step_2k.npz")


def test_infinity_is_bad_if_a_deleted_step_was_finite(cli, tmp_path):
    save_run("run", {1: {"w": np.ones(4)}, 2: {"w": INF}})
    (tmp_path / "run/step-00000001/manifest.json").unlink()
    assert verdict(cli("health run --json", status=1)) == (2, None, ["w"])


def test_damaged_step_is_neither_good_nor_the_first_bad(cli, tmp_path):
    save_run("run", {step: state_at(step) for step in (1, 2)})
    flip_bit(data_files(tmp_path / "run/step-00000002")[0])
    assert verdict(cli("health run --json", status=1)) == (None, 1, [])
    assert "Step 2 is damaged" in cli("health run", status=1)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt", ""])
def test_list_of_checkpoints_goes_by_the_numbers_in_their_names(cli, suffix):
    names = {2: 10, 9: 20, 10: 30, 11: 40}
    for epoch, step in names.items():
        tk.save(f"v2-epoch{epoch}{suffix}", NIGHT[step]["model"])
    found = cli("health --json", *sorted(f"v2-epoch{each}{suffix}" for each in names), status=1)
    assert verdict(found) == (10, 9, ["second"])


def test_other_lists_count_from_one_and_a_wrong_path_is_named(cli):
    tk.save("b", {"w": np.ones(4), "loss": 0.5})
    tk.save("a", {"w": NAN, "loss": 0.7})
    found = cli("health b a --json", status=1)
    assert (verdict(found), found["steps"][0]["metrics"]) == ((2, 1, ["w"]), {"loss": 0.5})
    assert verdict(cli("health b --json")) == (None, 1, [])
    assert "does not exist" in cli("health b c", status=2)


@pytest.mark.parametrize("seed", range(3))
def test_norms_are_those_of_numpy(cli, seed):
    rng = np.random.default_rng(seed)
    values = [
        rng.normal(size=rng.integers(1, 1_500_000)).astype(rng.choice(["f2", "f4", "f8"])) for _ in "ab"
    ]
    save_run("run", {1: {"w": values[0]}, 2: {"w": values[1]}})
    (jump,) = cli("health run --json")["steps"][1]["jumps"]
    assert [jump["before"], jump["norm"]] == pytest.approx(
        [np.linalg.norm(each.astype(float)) for each in values]
    )


def test_it_holds_little_memory(cli):
    save_run("run", {1: {"w": np.ones(12 << 20, np.float32)}})
    tracemalloc.start()
    cli("health run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 36 << 20


@pytest.mark.processes
def test_in_a_bucket_each_byte_is_read_at_most_once(cli, s3, proxy):
    base = np.arange(1 << 19, dtype=np.float32)
    save_run(s3.url, {step: {"base": base, "w": np.full(1 << 17, step, np.float32)} for step in (1, 2, 3)})
    proxy.forget()
    assert verdict(cli(f"health {s3.url} --json")) == (None, 3, [])
    assert 3.5 * 2**20 < sum(proxy.reply_sizes) < 3.7 * 2**20  # The base is the same in all three.


@pytest.mark.processes
def test_it_imports_no_framework(tmp_path):
    save_run(tmp_path, {1: state_at(1)})
    code = "import sys, tensorkeep.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    assert "Every step is good" in run_python(code, "health", tmp_path).stdout


@pytest.mark.parametrize(
    ("name", "is_loss"), [("val_nll", True), ("train/MSE", True), ("best_loss", False), ("rmsex", False)]
)
def test_retention_keeps_the_step_that_health_calls_the_last_good_one(cli, name, is_loss):
    metrics = {step: {name: value} for step, value in enumerate([2, 1, math.nan, math.nan], 1)}
    save_run("run", {step: state_at(step) for step in metrics}, metrics, keep_last=1)
    assert tk.CheckpointManager("run").steps == ([2, 4] if is_loss else [4])
    assert cli("health run --json", status=int(is_loss))["last_good_step"] == (2 if is_loss else 4)


@pytest.mark.parametrize("format", ["torch", "npz", "tensorflow"])
def test_a_large_tensor_under_one_checksum_is_read_once_and_checked(cli, monkeypatch, tmp_path, format):
    values = np.ones(3_000_001, np.float32)
    values[[0, -1]] = np.nan
    tk.save("saved", {"w": values}, format=format)
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(real(*arguments)) or counts[-1])
    assert cli("health saved --json", status=1)["steps"][0]["not_finite"] == 2
    assert values.nbytes <= sum(counts) < 1.05 * values.nbytes
    flip_bit(max(tmp_path.iterdir(), key=os.path.getsize), 1000)
    assert "fails its checksum" in cli("health saved --json", status=1)["steps"][0]["damage"]
