"""The values that training scripts keep beside their weights."""

import argparse
import collections
import datetime as dt
import functools
import random
import re
import sys
import textwrap
import types
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pytest
from held_saves import held_back
from helpers import assert_same

import tensorkeep as tk

ZONE = ZoneInfo("Europe/Berlin") if "Europe/Berlin" in available_timezones() else dt.timezone.utc
VALUES = [
    dt.datetime(2024, 5, 6, 7, 8, 9, 10),
    dt.datetime(2024, 5, 6, tzinfo=dt.timezone(dt.timedelta(hours=-3, minutes=-30))),
    dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZONE),
    dt.date(1, 1, 1),
    dt.time(23, 59, 1, 5),
    dt.timedelta(days=-2, microseconds=1),
    Decimal("0.10"),
    Decimal("-Infinity"),
    Fraction(-1, 3),
    uuid.UUID(int=7),
    range(2, 2**70, 3),
    slice(1, None, -1),
]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_standard_value_comes_back_exactly(path, value):
    tk.save(path, {"alone": value, "nested": [np.ones(1), (value,)]}, metadata={"value": value})
    tk.restore(path, state := {"alone": None, "nested": []})
    found = [state["alone"], state["nested"][1][0], tk.load(path)["alone"], tk.open(path).metadata["value"]]
    assert set(map(repr, found)) == {repr(value)}


def test_random_moments_and_keys(path):
    draw = random.Random(0)
    moments = [dt.datetime.fromtimestamp(draw.uniform(0, 4e9), draw.choice([None, ZONE])) for _ in range(300)]
    tk.save(
        path, state := {"moments": moments, "by day": {each.date(): Decimal(each.day) for each in moments}}
    )
    assert repr(tk.load(path)) == repr(state)


@pytest.mark.parametrize(
    "value", [each for each in VALUES if getattr(each, "tzinfo", None) is not ZONE], ids=repr
)
def test_standard_value_in_a_torch_file(tmp_path, value):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(1), "value": value}, tmp_path / "old.pt")
    assert repr(tk.load(tmp_path / "old.pt")["value"]) == repr(value)


class Text(str):
    def __str__(self):
        return "something else"


class Rate(float): ...


class Labelled(str): ...


def test_subclass_of_a_plain_type_is_stored_as_that_type(path):
    tk.save(path, {"text": Text("a"), "rate": Rate(0.5), "python": sys.version_info, Text("name"): 1})
    assert repr(tk.load(path)) == repr({"text": "a", "rate": 0.5, "python": (*sys.version_info,), "name": 1})
    tk.restore(path, state := {"text": Text("b"), "rate": Rate(0.5), "python": None, "name": 0})
    assert [(type(each), each) for each in (state["text"], state["rate"])] == [(Text, "a"), (Rate, 0.5)]


def test_subclass_with_attributes_is_refused(path):
    (text := Labelled("a")).label = 3
    with pytest.raises(tk.UnsupportedError, match="Labelled"):
        tk.save(path, {"text": text})


def model_of(library, frozen=False):
    if library == "pydantic":
        pydantic = pytest.importorskip("pydantic")
        config = pydantic.ConfigDict(frozen=frozen, extra="allow")
        return pydantic.create_model("Settings", rate=(float, ...), sizes=(list, ...), __config__=config)
    return pytest.importorskip("attrs").make_class("Settings", ["rate", "sizes"], frozen=frozen, slots=frozen)


def omega(**fields):
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    omegaconf.set_readonly(config := omegaconf.create(fields), True)
    return config


SETTINGS = {
    "Namespace": lambda: argparse.Namespace,
    "SimpleNamespace": lambda: types.SimpleNamespace,
    "OmegaConf": lambda: omega,
    "pydantic": lambda: model_of("pydantic"),
    "frozen pydantic": lambda: model_of("pydantic", frozen=True),
    "attrs": lambda: model_of("attrs"),
    "frozen attrs": lambda: model_of("attrs", frozen=True),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_settings_come_back(path, kind):
    make = SETTINGS[kind]()
    tk.save(path, {"settings": (saved := make(rate=0.25, sizes=[1, 2]))})
    assert tk.load(path) == {"settings": {"rate": 0.25, "sizes": [1, 2]}}
    state = {"settings": (live := make(rate=0.5, sizes=[]))}
    assert tk.load(path, like=state) == {"settings": saved}
    assert live.rate == 0.5
    tk.restore(path, state)
    assert state["settings"] == saved
    assert (state["settings"] is live) == ("frozen" not in kind)
    assert live.rate == (0.5 if "frozen" in kind else 0.25)


@pytest.mark.parametrize("kind", [kind for kind in SETTINGS if kind != "OmegaConf"])
def test_settings_are_made_where_the_state_has_none(path, kind):
    make = SETTINGS[kind]()
    tk.save(path, {"first": make(rate=0.1, sizes=[]), "all": [saved := make(rate=0.25, sizes=[1])]})
    tk.restore(path, state := {"first": make(rate=0.1, sizes=[]), "all": None})
    assert state["all"] == [saved]
    assert repr(state["all"]) == repr([saved])


def test_cached_number_is_computed_from_the_restored_fields(path):
    class Settings(pytest.importorskip("pydantic").BaseModel):
        rate: float

        @functools.cached_property
        def doubled(self):
            return 2 * self.rate

    tk.save(path, {"settings": Settings(rate=0.25)})
    live = Settings(rate=1)
    assert live.doubled == 2
    tk.restore(path, {"settings": live})
    assert live.doubled == 0.5


@pytest.mark.parametrize("base", [str, float])
def test_no_advice_would_lose_the_value_of_a_subclass(path, base):
    value = type("Tagged", (base,), {})(1)
    value.tag = 2
    with pytest.raises(tk.UnsupportedError, match=f"Store it as a plain {base.__name__}"):
        tk.save(path, {"value": value})


def test_empty_namespace_takes_all(path):
    tk.save(path, {"args": (saved := argparse.Namespace(rate=1, inner=types.SimpleNamespace(w=[2])))})
    tk.restore(path, state := {"args": argparse.Namespace()})
    assert state["args"] == saved


def test_namespace_from_a_torch_file(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"args": argparse.Namespace(rate=0.25)}, tmp_path / "old.pt")
    tk.restore(tmp_path / "old.pt", state := {"args": argparse.Namespace(rate=1.0)})
    assert state["args"].rate == 0.25


def test_extra_fields_and_private_tensors_of_pydantic(path):
    pydantic = pytest.importorskip("pydantic")

    class Settings(pydantic.BaseModel, extra="allow"):
        _mean: np.ndarray = pydantic.PrivateAttr(default_factory=lambda: np.zeros(2))

    (saved := Settings(more=3))._mean += 1
    tk.save(path, {"settings": saved})
    tk.restore(path, {"settings": (live := Settings(more=0))})
    assert (live.model_dump(), live._mean.tolist()) == ({"more": 3}, [1, 1])


def test_interpolations_are_not_resolved_and_no_resolver_comes_from_a_file(path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    tk.save(path, {"config": omega(key="${oc.env:SECRET}", a=1, b="${a}")})
    assert tk.load(path)["config"] == {"key": "${oc.env:SECRET}", "a": 1, "b": "${a}"}
    tk.restore(path, {"config": (live := omega(key="${oc.env:SECRET}", a=2, b=0, new=5))})
    assert (live.b, live.new) == (1, 5)
    with pytest.raises(tk.MismatchError, match="resolver"):
        tk.restore(path, {"config": omega(key="", a=2, b=0)})


def test_settings_beside_the_tensors_of_a_trackable_stay_the_programs(path):
    def build(rate):
        root = tk.AutoTrackable()
        root.args, root.parts = (
            argparse.Namespace(rate=rate),
            [np.full(1, rate), argparse.Namespace(rate=rate)],
        )
        root.parts.append(dt.timedelta(rate))
        return root

    tk.save(path, build(1.0))
    tk.restore(path, root := build(2.0))
    assert (root.parts[0][0], root.parts[1].rate, root.parts[2].days, root.args.rate) == (1, 2, 2, 2)


@pytest.mark.parametrize("held", [0, 3, 5, 9])
def test_replay_deque_takes_any_number_of_transitions(path, vector, held):
    Transition = collections.namedtuple("Transition", "state reward")

    def replay(length, start):
        return collections.deque((Transition(vector(start + n), n) for n in range(length)), maxlen=9)

    tk.save(path, {"replay": replay(5, 0), "last": Transition(vector(0), 0)})
    tk.restore(path, state := {"replay": (live := replay(held, 100)), "last": Transition(vector(0), 0)})
    assert state["replay"] is live
    assert [(float(each.state[0]), each.reward) for each in live] == [(n, n) for n in range(5)]


@pytest.mark.parametrize("seed", range(6))
def test_long_deque_is_saved_in_the_background_as_in_the_foreground(tmp_path, vector, seed):
    Step, draw = collections.namedtuple("Step", "state more"), random.Random(seed)
    seen = [vector(n, 1) for n in range(1201)]
    make = [
        lambda n: (seen[n], n, np.float32(n), seen[n + 1], False),
        lambda n: Step(seen[n], {"reward": [0.5, n], "next": seen[n + 1]}),
        lambda n: n / 2,
        lambda n: seen[n] if n != 700 else dt.date(2000, 1, 1),
        lambda n: [seen[n], (), None],
        lambda n: draw.choice([(n,), {1: seen[n]}, seen[n], "text"]),
    ][seed]
    state = {"replay": collections.deque(map(make, range(1200)), maxlen=2000), "w": vector(3)}
    tk.save(tmp_path / "now", state)
    with tk.CheckpointManager(tmp_path / "run") as manager, held_back():
        manager.save(1, state)
        state["replay"].clear()
        for each in seen:
            each += 1
    assert_same(tk.load(tmp_path / "run"), tk.load(tmp_path / "now"))
    assert (
        len(tk.open(tmp_path / "run")) <= len(tk.open(tmp_path / "now")) + 1
    )  # The first item shares nothing.


def test_deque_of_objects_must_have_its_length(path):
    tk.save(path, {"all": collections.deque([tk.Checkpoint(w=np.ones(1)), tk.Checkpoint(w=np.ones(1))])})
    with pytest.raises(tk.MismatchError, match="all/1"):
        tk.restore(path, {"all": collections.deque([tk.Checkpoint(w=np.ones(1))])})


@pytest.mark.parametrize("kind", ["dataset", "loader"])
@pytest.mark.parametrize("hold", [dict, tk.Checkpoint])
def test_grain_iterator_resumes(path, kind, hold):
    grain = pytest.importorskip("grain")

    def batches():
        if kind == "dataset":
            return iter(grain.MapDataset.range(20).shuffle(seed=1).to_iter_dataset().batch(2))
        sampler = grain.samplers.IndexSampler(20, shuffle=True, seed=1, num_epochs=1)
        return iter(grain.DataLoader(data_source=list(range(20)), sampler=sampler))

    stopped, fresh = batches(), batches()
    for _ in range(7):
        next(stopped)
    tk.save(path, hold(data=stopped))
    tk.restore(path, hold(data=fresh))
    assert np.array_equal(list(fresh), list(stopped))


def test_named_tuple_that_is_a_pytree_of_its_own(path):
    jax, optimizers = map(pytest.importorskip, ("jax", "jax.example_libraries.optimizers"))
    init, update, _ = optimizers.adam(0.1)
    params = {"w": jax.numpy.ones(3)}
    tk.save(path, {"opt": (saved := update(0, params, init(params)))})
    tk.restore(path, state := {"opt": init(params)})
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(update(1, params, each))) for each in (state["opt"], saved))
    )


class Meter:
    def __init__(self):
        self.total, self.history, self.log = 0, [np.zeros(1)], print


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0


class Wide:
    def __init__(self):
        vars(self).update({f"a{n}": n for n in range(20)}, total=0, log=print)


class Counting:
    total = 0

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


@pytest.mark.parametrize("cls", [Meter, Slotted, Wide, Counting])
def test_the_lines_in_the_refusal_make_the_object_storable(path, cls):
    (saved := cls()).total = 7
    with pytest.raises(tk.UnsupportedError, match="'meter'") as refused:
        tk.save(path, {"meter": saved})
    exec(textwrap.dedent(str(refused.value).partition("\n")[2]), {"tk": tk})
    tk.save(path, {"meter": saved})
    tk.restore(path, {"meter": (live := cls())})
    assert live.total == 7


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (len, "__name__"),
        (sys.__stderr__, "tell()"),
        (iter([1]), "ResumableLoader"),
        (object(), "register_type"),
    ],
)
def test_advice_for_what_has_no_state_to_give(path, value, advice):
    with pytest.raises(tk.UnsupportedError, match=re.escape(advice)):
        tk.save(path, {"value": value})
