"""Retention never deletes the last good step."""

import math
import warnings

import ml_dtypes
import numpy as np
import pytest
from helpers import flip_bit, state_of, train, value_at, without_later_records

import tensorkeep as tk
from tensorkeep.cli import main

NAN, INF = math.nan, math.inf
pytestmark = pytest.mark.filterwarnings("ignore:.*turned NaN")


def save_each(path, states, metrics=(), **rules):
    """Each in a new manager, as after a restart. Returns the run's steps."""
    for number, state in enumerate(states):
        with tk.CheckpointManager(path, **{"keep_last": 1, **rules}) as manager:
            done = manager.latest_step and manager.resume(tk.load(path))
            manager.save((done or 0) + 1, state, metrics=metrics[number] if metrics else None)
    return manager.steps


def test_the_last_good_step_stays_with_one_warning_until_the_run_recovers(path, capsys):
    with tk.CheckpointManager(path, keep_last=2, background=False) as manager:
        with pytest.warns(UserWarning, match=r"'w' turned NaN .* after step 2 .*step=2") as heard:  # noqa: PT031
            for step, value in enumerate([1, 2, INF, NAN, NAN, NAN], 1):
                manager.save(step, state_of(value))
        assert (manager.steps, len(heard)) == ([2, 5, 6], 1)
        assert main(["ls", str(path)]) == main(["prune", str(path), "--keep-last", "1", "--yes"]) == 0
        assert "last good" in capsys.readouterr().out
        assert manager.steps == [2, 6]
        manager.save(7, state_of(7))
        assert manager.steps == [6, 7]


def test_it_stays_across_restarts_and_is_let_go_after_going_back(path):
    assert save_each(path, map(state_of, [1, 2, NAN, NAN, NAN])) == [2, 5]
    with tk.CheckpointManager(path, keep_last=1) as manager:
        manager.save(manager.resume(state_of(0), step=2) + 1, state_of(3))
    assert manager.steps == [3]


FLOATS = ["float16", "float32", "float64", "longdouble", "complex64", ">f4"]
FLOATS += [
    getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 9, 1_200_001])
def test_one_bad_value_is_found_in_any_dtype_and_place(path, dtype, size):
    rng = np.random.default_rng(size)
    extremes = ml_dtypes.finfo(dtype) if isinstance(dtype, type) else np.finfo(np.dtype(dtype).name)
    good = np.resize(np.array([extremes.max, extremes.min, 0, 1], dtype), 2 * size)[:: 1 + size % 2][:size]
    others = {f"other{n}": np.ones(size % 10, dtype) for n in range(15)} | {"bits": np.full(4, -1)}
    with tk.CheckpointManager(path, keep_last=1, background=False) as manager:
        for step, value in enumerate([NAN, -NAN, INF, -INF]):
            manager.save(2 * step, {**others, "w": good})
            assert manager.steps == [2 * step]
            bad = np.repeat(good, 2)[::2] if step % 2 else good.copy()
            bad[rng.integers(size) if step else -1] = value
            with pytest.warns(UserWarning, match="^'w' turned"):
                manager.save(2 * step + 1, {"w": bad, **others})
            assert manager.steps == [2 * step, 2 * step + 1]


def test_what_never_was_finite_does_not_count_and_hides_nothing(path):
    def state(step):
        late = {"cache": np.full(2, -INF)} if step > 2 else {}
        return {"mask": np.float32([0, -INF]), "best": INF, **late, **state_of(NAN if step > 4 else step)}

    metrics = [{"best_loss": INF, "accuracy": NAN if step else 1} for step in range(4)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert save_each(path, map(state, range(1, 5)), metrics) == [4]
    assert save_each(path, map(state, [5, 6])) == [4, 6]


def test_each_tensor_has_its_own_last_good_step(path):
    states = [
        {"a": np.full(1, INF if step > 1 else 0), **state_of(NAN if step > 4 else 0)} for step in range(1, 8)
    ]
    assert save_each(path, states) == [1, 4, 7]


def test_a_loss_counts_even_where_later_steps_lack_it(path):
    metrics = [{"Val_Loss": 1}, {}, {"Val_Loss": INF}, {}, {"Val_Loss": NAN}, {}]
    assert save_each(path, [{}] * 6, metrics) == [2, 6]
    assert save_each(path, [{}], [{"Val_Loss": 2}]) == [7]


def test_a_loss_that_an_evaluator_reports_counts(path):
    train(path, range(1, 5))
    tk.report_metrics(path, 3, {"loss": NAN})
    for _ in range(2):
        main(["prune", str(path), "--keep-last", "1", "--yes"])
    assert train(path, [5, 6], keep_last=2) == [2, 5, 6]
    tk.report_metrics(path, 5, {"loss": 1})
    assert train(path, [7], keep_last=2) == [6, 7]


def test_the_last_good_step_is_not_replaced_by_a_bad_one_of_its_number(path):
    with pytest.raises(tk.CheckpointError, match=r"step 1 again: 'w' turned NaN"):  # noqa: PT012, SIM117
        with tk.CheckpointManager(path, keep_last=1) as manager:
            manager.save(1, state_of(1))
            manager.save(1, state_of(NAN))
    assert value_at(path) == 1


@pytest.mark.parametrize("who", ["manager", "prune"])
def test_steps_without_a_record_are_read(path, who):
    save_each(
        path, [{"mask": np.full(1, -INF), **state_of(value)} for value in (1, 2, NAN, NAN)], keep_last=9
    )
    without_later_records(path)
    if who == "prune":
        assert main(["prune", str(path), "--keep-last", "1", "--quick", "--yes"]) == 0
        assert tk.CheckpointManager(path).steps == [2, 4]
    else:
        assert save_each(path, [{"mask": np.full(1, -INF), **state_of(NAN)}]) == [2, 5]


def test_prune_keeps_the_step_before_a_last_good_one_that_is_damaged(path):
    save_each(path, map(state_of, [1, 2, 3, NAN, NAN]), keep_last=9)
    flip_bit(path / "step-00000003" / "manifest.json")
    assert main(["prune", str(path), "--keep-last", "1", "--yes"]) == 0
    assert tk.CheckpointManager(path).steps == [2, 5]


def test_it_stays_under_a_manager_that_has_not_resumed_and_when_keys_are_renamed(path):
    assert save_each(path, [state_of(1), state_of(NAN), {"renamed": state_of(NAN)["w"]}]) == [1, 3]
    train(path, [4, 5], resumes=False, keep_last=1)
    assert tk.CheckpointManager(path).steps == [1, 3, 5]


def test_other_weights_with_a_nan_loss_do_not_replace_a_good_step(path):
    with tk.CheckpointManager(path, background=False) as manager:
        manager.save(1, state_of(1), metrics={"loss": 1})
        with pytest.raises(tk.CheckpointError, match="'loss' turned NaN"):
            manager.save(1, state_of(1e30), metrics={"loss": NAN})
        manager.save(1, state_of(1), metrics={"loss": NAN})
    assert value_at(path, 1) == 1


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("good", [2, 3])
def test_a_second_divergence_is_seen_although_the_step_that_recovered_is_gone(path, good):
    losses = {0: {"loss": float("nan")}, 1: {"loss": 1.0}, good + 1: {"loss": float("nan")}}
    train(path, [0], metrics=losses)
    steps = train(path, range(1, good + 3), resumes=False, metrics=losses, keep_every_steps=100)
    assert steps == [0, good, good + 2]


@pytest.mark.parametrize(
    ("value", "metrics", "warns"),
    [(NAN, {"loss": NAN}, True), (-INF, {"loss": 1, "val_loss": NAN}, False), (1, {"loss": NAN}, False)],
)
@pytest.mark.parametrize("rules", [{}, {"keep_last": 1}])
def test_a_run_that_diverged_before_its_first_save_gets_one_warning(path, value, metrics, warns, rules):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with tk.CheckpointManager(path, background=False, **rules) as manager:
            for step in (1, 2, 3):
                manager.save(step, state_of(value), metrics=metrics)
    assert ["before the first save" in str(each.message) for each in heard] == [True] * warns
