"""The matcher's rules, on NumPy and plain values."""

import copy
import dataclasses
import random
import re
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
from helpers import assert_same

import tensorkeep as tk


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@dataclasses.dataclass(frozen=True)
class Frozen:
    step: int
    weights: np.ndarray


def saved():
    return {"net": {"w": np.ones((2, 3), "f4"), "b": np.ones(3, "f4")}, "step": 7}


def blank():
    return {"net": {"w": np.zeros((2, 3), "f4"), "b": np.zeros(3, "f4")}, "step": 0}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "wrong",
    [np.zeros(4, "f4"), np.zeros((1, 3), "f4"), np.zeros(3, "f8"), np.zeros((), "f4"), 0.0, "text"],
    ids=repr,
)
def test_a_wrong_shape_or_dtype_always_raises_and_changes_nothing(path, wrong, strict):
    tk.save(path, saved())
    state = blank()
    state["net"]["b"] = wrong
    before = copy.deepcopy(state)
    with pytest.raises(tk.MismatchError, match=r"'net/b': float32\[3\] is stored"):
        tk.restore(path, state, strict=strict)
    assert_same(state, before)


def test_missing_and_unused_keys(path):
    tk.save(path, saved())
    state = blank()
    state["net"]["bias"] = state["net"].pop("b")
    with pytest.raises(tk.MismatchError, match=r"(?s)Missing.*'net/bias'.*Unused.*'net/b'.*nearest"):
        tk.restore(path, state)
    assert not state["net"]["w"].any()
    status = tk.restore(path, state, strict=False)
    assert (status.restored, status.missing, status.unused) == (["net/w", "step"], ["net/bias"], ["net/b"])
    assert "net/bias" in str(status)
    assert state["net"]["w"].all()
    assert status.assert_nontrivial_match() is status
    for assertion in (status.assert_consumed, status.assert_existing_objects_matched):
        with pytest.raises(AssertionError, match="net/bias"):
            assertion()


def test_a_lenient_restore_fails_when_no_tensor_matches_and_names_the_prefix(path):
    tk.save(path, {"module.w": np.ones(2), "step": 1})
    with pytest.raises(tk.MismatchError, match=r"extra 'module\.'"):
        tk.restore(path, {"w": np.zeros(2), "step": 0}, strict=False)


def test_skip_keeps_live_values(path):
    tk.save(path, {**saved(), "old_head": {"w": np.ones(1)}})
    state = {**blank(), "new_head": np.zeros(5), "unknown": object()}
    state["net"]["b"] = np.zeros(9)
    status = tk.restore(path, state, skip="head|/b$|unknown")
    assert (status.restored, status.missing, status.unused) == (["net/w", "step"], [], [])
    with pytest.raises(tk.MismatchError, match="matches no key"):
        tk.restore(path, blank(), strict=False, skip="typo")


def test_skip_reaches_into_open_places(path):
    tk.save(path, {"holder": Holder({"a": 1, "b": 2, "c": 3})})
    holder = Holder({"a": 0, "b": 0})
    tk.restore(path, {"holder": holder}, skip="holder/[bc]")
    assert holder.state == {"a": 1, "b": 0}


def test_skipping_one_name_of_a_tied_tensor_keeps_it(path):
    tk.save(path, {"a": np.ones(1), "b": np.ones(1), "c": np.ones(1)})
    tied = np.zeros(1)
    tk.restore(path, {"a": tied, "b": tied, "c": np.zeros(1)}, skip="b")
    assert not tied.any()


def test_open_places_take_what_is_stored(path):
    tree = {
        "best": {"w": np.ones(2)},
        "losses": [1.0, 2.0],
        "history": [{"loss": 1.0}, {"loss": 2.0}],
        "buffers": [np.ones(1), np.ones(2)],
        "seen": {1, 2},
        "counts": Counter(a=2),
        "recent": deque([1, 2], maxlen=3),
    }
    tk.save(path, tree)
    state = {
        "best": None,
        "losses": [0.0] * 5,
        "history": [{"other": 0}],
        "buffers": [],
        "seen": {9},
        "counts": Counter(),
        "recent": deque(maxlen=3),
    }
    before = dict(state)
    tk.restore(path, state).assert_consumed()
    assert_same(state, tree)
    assert all(state[name] is before[name] for name in state if name != "best")


def test_a_dict_with_items_is_closed(path):
    tk.save(path, {"config": {"a": 1, "b": 2}})
    with pytest.raises(tk.MismatchError, match="config/b"):
        tk.restore(path, {"config": {"a": 0}})


@pytest.mark.parametrize(
    "state", [{"grown": [np.ones(4)], 3: None}, [1, np.ones(1)], np.ones(2), None], ids=repr
)
def test_an_object_gets_its_state_whatever_its_form(path, state):
    tk.save(path, {"holder": Holder(state)})
    borrowed = np.zeros(4)
    holder = Holder({"grown": [borrowed]})
    tk.restore(path, {"holder": holder})
    assert_same(holder.state, state)
    assert not borrowed.any()  # it might have belonged to something else


def test_an_object_that_refuses_its_state_is_named(path):
    class Refusing(Holder):
        def load_state_dict(self, state):
            raise KeyError("count")

    tk.save(path, {"holder": Holder({})})
    with pytest.raises(tk.CheckpointError, match=r"Refusing at 'holder'.*count.*partly overwritten"):
        tk.restore(path, {"holder": Refusing({})})


def test_immutable_values_are_rebound_in_their_holder(path):
    tk.save(path, {"pair": (np.ones(1), 2), "frozen": Frozen(3, np.ones(1))})
    first, second = np.zeros(1), np.zeros(1)
    frozen = Frozen(0, second)
    state = {"pair": (first, 0), "frozen": frozen}
    tk.restore(path, state)
    assert state["pair"][0] is first
    assert (state["pair"][1], state["frozen"].step, frozen.step) == (2, 3, 0)
    assert first.all()
    assert second.all()


def test_an_immutable_root_points_to_load(path):
    tk.save(path, (np.ones(1), 2))
    state = (np.zeros(1), 0)
    with pytest.raises(tk.UnsupportedError, match="load"):
        tk.restore(path, state)
    assert_same(tk.load(path, like=state), (np.ones(1), 2))
    assert_same(state, (np.zeros(1), 0))


def test_numbers_and_0d_tensors_match_each_other(path):
    tk.save(path, {"a": 3, "b": np.array(2**40), "c": 0.1})
    state = {"a": np.array(0, "i4"), "b": 0, "c": np.array(0, "f4")}
    tk.restore(path, state)
    assert_same(state, {"a": np.array(3, "i4"), "b": 2**40, "c": np.array(0.1, "f4")})


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(2**40, "i4"), (-1, "u1"), (0.5, "i8"), (1e300, "f4"), (1e-300, "f4"), (2**24 + 1, "f4"), (1j, "f8")],
)
def test_a_number_that_a_tensor_cannot_hold_is_a_mismatch(path, number, dtype):
    tk.save(path, {"a": number})
    with pytest.raises(tk.MismatchError, match="cannot hold"):
        tk.restore(path, {"a": np.zeros((), dtype)})


def test_a_list_of_numbers_fills_a_list_of_0d_tensors(path):
    tk.save(path, {"list": [1.0, 2.0, 3.0]})
    state = {"list": [np.zeros(()), np.zeros(())]}
    assert tk.restore(path, state, strict=False).unused == ["list/2"]
    assert state["list"] == [1.0, 2.0]


SPELLINGS = [
    lambda leaf: {"a": {"b": {"c": leaf}}},
    lambda leaf: {"a/b/c": leaf},
    lambda leaf: {"a.b.c": leaf},
    lambda leaf: {"a": {"b.c": leaf}},
    lambda leaf: {"a/b": {"c": leaf}},
]


@pytest.mark.parametrize("stored", SPELLINGS)
@pytest.mark.parametrize("live", SPELLINGS)
def test_dots_and_slashes_match(path, stored, live):
    tk.save(path, stored(np.ones(1)))
    array = np.zeros(1)
    tk.restore(path, live(array))
    assert array.all()


def test_the_exact_key_wins_and_an_ambiguous_one_raises(path):
    tk.save(path, {"a.b": {"c": np.full(1, 1)}, "a": {"b.c": np.full(1, 2)}})
    state = {"a/b.c": np.zeros(1, int), "a.b/c": np.zeros(1, int)}
    tk.restore(path, state)
    assert [array[0] for array in state.values()] == [2, 1]
    with pytest.raises(tk.MismatchError, match="ambiguous"):
        tk.restore(path, {"a/b/c": np.zeros(1, int)}, strict=False)
    tk.save(path, {"a/b/c": np.ones(1)})
    with pytest.raises(tk.MismatchError, match="ambiguous"):
        tk.restore(path, {"a.b/c": np.zeros(1), "a/b.c": np.zeros(1)})
    assert tk.restore(path, {"a/b/c": np.zeros(1), "a.b.c": np.zeros(1)}, strict=False).missing == ["a.b.c"]


def test_any_path_to_a_shared_object_matches(path):
    layer = {"w": np.ones(1)}
    tk.save(path, {"first": layer, "second": layer})
    for state in ({"second": {"w": np.zeros(1)}}, {"first/w": np.zeros(1), "second.w": np.zeros(1)}):
        tk.restore(path, state).assert_consumed()
    tk.save(path, {"second.w": np.ones(1)})
    live = {"w": np.zeros(1)}
    tk.restore(path, {"first": live, "second": live})
    assert live["w"].all()


@pytest.mark.parametrize("twin", [lambda array: array, lambda array: array[:]], ids=["same", "view"])
def test_a_tied_tensor_refuses_two_values(path, twin):
    tied = np.zeros(2)
    tk.save(path, {"a": np.ones(2), "b": np.array([1.0, 2.0])})
    with pytest.raises(tk.MismatchError, match="'b' is tied"):
        tk.restore(path, {"a": tied, "b": twin(tied)})
    assert not tied.any()
    tk.save(path, {"a": np.ones(2), "b": np.ones(2)})
    tk.restore(path, {"a": tied, "b": twin(tied)})
    assert tied.all()


def test_a_tie_between_an_open_and_a_closed_place_survives(path):
    weights = np.ones(2)
    tk.save(path, {"holder": Holder({"watched": weights}), "w": weights})
    state = {"holder": Holder({}), "w": np.zeros(2)}
    tk.restore(path, state)
    assert state["holder"].state["watched"] is state["w"]


def test_load_leaves_its_template_unchanged(path):
    tk.save(path, {**saved(), "holder": Holder({"n": 1}), "losses": [1.0]})
    like = {**blank(), "holder": Holder({}), "losses": []}
    loaded = tk.load(path, like=like)
    assert_same(loaded["net"], saved()["net"])
    assert (loaded["holder"].state, loaded["losses"]) == ({"n": 1}, [1.0])
    assert_same(like["net"], blank()["net"])
    assert (like["holder"].state, like["losses"]) == ({}, [])


@dataclasses.dataclass
class Meter:
    total: float

    def __post_init__(self):
        self.unit = "s"


def test_containers_inside_lists_and_tuples_keep_their_identity(path):
    tk.save(path, {"tuple": ({"epoch": 7}, [1.0]), "list": [Meter(2.0), {"a": 1}, [3], Meter(4.0)]})
    held = [{"epoch": 0}, [], Meter(0.0), {"b": 0}, []]
    state = {"tuple": tuple(held[:2]), "list": held[2:]}
    tk.restore(path, state)
    assert held == [{"epoch": 7}, [1.0], Meter(2.0), {"a": 1}, [3]]
    assert state["list"] == [*held[2:], Meter(4.0)]


def test_one_container_at_several_spots_of_a_list_is_not_overwritten(path):
    tk.save(path, [{"n": 1}, {"n": 2}])
    state = [{"n": 0}] * 2
    tk.restore(path, state)
    assert state == [{"n": 1}, {"n": 2}]


def test_an_objects_containers_keep_what_cannot_be_stored(path):
    class Config(dict):
        pass

    def make(value):
        return Holder(
            {"sums": defaultdict(lambda: 0.5, a=value), "config": Config(a=value), "meter": Meter(value)}
        )

    tk.save(path, make(1))
    tk.restore(path, holder := make(0))
    assert holder.state == make(1).state
    assert (holder.state["sums"]["new"], type(holder.state["config"]), holder.state["meter"].unit) == (
        0.5,
        Config,
        "s",
    )
    with pytest.warns(UserWarning, match="without its factory"):
        tk.restore(path, Holder({}))


def test_an_object_that_clears_a_list_which_the_state_also_holds(path):
    class Refilling(Holder):
        def load_state_dict(self, state):
            self.state["log"].clear()
            self.state["log"].extend(state["log"])

    def make(log):
        return {"holder": Refilling({"log": log}), "log": log}

    tk.save(path, make([1, 2]))
    tk.restore(path, make(log := []))
    assert log == [1, 2]


def test_generators_do_not_count_as_matched_tensors(path):
    tk.save(path, {"net": np.ones(1), "rng": tk.RandomState()})
    with pytest.raises(tk.MismatchError, match="None of the state's tensors"):
        tk.restore(path, {"model": np.ones(1), "rng": tk.RandomState()}, strict=False)


def test_load_leaves_the_global_generators_alone(path):
    tk.save(path, [tk.RandomState()])
    random.random()
    before = random.getstate()
    with pytest.warns(UserWarning, match="restore"):
        tk.load(path, like=[tk.RandomState()])
    assert random.getstate() == before


def test_skip_covers_lists_and_tensors_that_an_object_shares(path):
    tk.save(path, {"list": [1, 2], "w": (weights := np.ones(1)), "holder": Holder({"w": weights, "n": 1})})
    state = {"list": [9], "w": (weights := np.zeros(1)), "holder": Holder({"w": weights})}
    tk.restore(path, state, skip="^list/|^w$")
    assert state["holder"].state["w"] is weights
    assert (state["list"], weights[0], state["holder"].state["n"]) == ([9], 0, 1)


@pytest.mark.parametrize("stored", [Meter(1.0), [np.ones(1), np.ones(1)]], ids=["field", "position"])
def test_skip_cannot_leave_a_hole(path, stored):
    tk.save(path, {"x": stored})
    with pytest.raises(tk.MismatchError, match="needs a value"):
        tk.restore(path, {"x": None}, skip="x/(total|0)")


@pytest.mark.parametrize("skip", ["", "*.bias", ["a", "b"]], ids=repr)
def test_a_bad_skip_is_named(path, skip):
    tk.save(path, saved())
    with pytest.raises((TypeError, ValueError), match="skip"):
        tk.restore(path, blank(), skip=skip)


def test_overlapping_views_must_agree(path):
    matrix, live = np.arange(4.0).reshape(2, 2), np.zeros((2, 2))
    tk.save(path, [matrix, matrix.T, matrix[1]])
    tk.restore(path, [live, live.T, live[1]])
    assert_same(live, matrix)
    tk.save(path, {"a": matrix, "b": matrix.copy()})
    with pytest.raises(tk.MismatchError, match="shares memory"):
        tk.restore(path, {"a": live, "b": live.T})


@pytest.mark.parametrize(("old", "new"), [("", "net/"), ("net/", ""), ("a+b.", "c/d/"), ("x/0/", "x/\\1/")])
def test_the_suggested_rename_works_as_printed(path, old, new):
    tk.save(path, {f"{old}w": np.ones(2), f"{old}b": np.ones(1)})
    state = {f"{new}w": np.zeros(2), f"{new}b": np.zeros(1)}
    with pytest.raises(tk.MismatchError) as raised:
        tk.restore(path, state)
    (view,) = re.findall(r"restore from (.*)\.\n", str(raised.value))
    tk.restore(eval(view, {"tk": tk, "path": path}), state)
    assert all(each.all() for each in state.values())


def test_no_rename_is_suggested_that_would_move_other_keys(path):
    tk.save(path, {"a": {"w": np.ones(2), "b": np.ones(1)}})
    with pytest.raises(tk.MismatchError, match="Missing") as raised:
        tk.restore(path, {"a": {"b": np.zeros(1)}, "c": {"w": np.zeros(2)}})
    assert ".rename(" not in str(raised.value)
