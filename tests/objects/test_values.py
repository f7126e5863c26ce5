"""Plain values and containers come back with their exact types."""

import argparse
import dataclasses
import enum
import random
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, run_python

import tensorkeep as tk

try:
    import torch
except ImportError:
    torch = None

Point = namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "WARMUP MAIN")
Access = enum.Flag("Access", "READ WRITE")


@dataclasses.dataclass
class Progress:
    step: object
    weights: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    step: object
    weights: object


NAN_WITH_PAYLOAD = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]
HASHABLE = [
    *(None, True, False, 0, -1, 2**53, -(2**127), 0.1, -0.0, 1e308, 5e-324, float("inf"), float("-inf"), 1.0),
    *(1 + 2j, "", "text", "é/.\n\0😀", "\ud83d\ude00", "\udc80", b"", b"\xff\0", (), (1, (2.0, "3"))),
    *(
        Path("a/b"),
        PurePosixPath("/a"),
        PureWindowsPath("C:/a"),
        frozenset({1, "a"}),
        np.int8(-3),
        np.float64(0.3),
    ),
]
VALUES = [
    *HASHABLE,
    *(float("nan"), NAN_WITH_PAYLOAD, complex(float("inf"), float("nan")), set(), {1, (2, b"3")}, [], {}),
    *(np.uint64(2**64 - 1), np.bool_(True), np.str_("a"), np.bytes_(b""), np.datetime64("2020-02-02")),
    *(ml_dtypes.bfloat16(1.5), np.dtype(">i2")),
    *((torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])) if torch else ()),
]
NUMPY_DTYPES = ["?", "i1", "u8", "f2", ">f4", "c16", "U3", "S2", "M8[ms]", ml_dtypes.bfloat16, ml_dtypes.int4]
TORCH_DTYPES = ["float32", "bfloat16", "int64", "bool", "complex64", "float8_e5m2"]


def random_tree(rng, depth, classes):
    choice = rng.random()
    if depth == 0 or choice < 0.25:
        shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
        numbers = np.random.default_rng(rng.getrandbits(32)).integers(0, 7, shape)
        if choice < 0.08 or 0.3 < choice < 0.5:
            return np.array(numbers).astype(rng.choice(NUMPY_DTYPES)).T
        if torch and (choice < 0.16 or choice > 0.8):
            dtype = getattr(torch, rng.choice(TORCH_DTYPES))
            return torch.tensor(numbers).to(dtype).permute(list(range(len(shape)))[::-1])
        return rng.choice(
            VALUES + ([Phase.MAIN, Access.READ | Access.WRITE, {Phase.MAIN}] if classes else [])
        )
    items = [random_tree(rng, depth - 1, classes) for _ in range(rng.randrange(5))]
    make = rng.choice(
        [list, tuple, deque, dict, OrderedDict, Counter] + ([Point, Progress, Frozen] * classes)
    )
    if make in (Point, Progress, Frozen):
        return make(*[*items, 1, 2][:2])
    if not issubclass(make, dict):
        return make(items)
    names = ["a", "b.c", "d/e", 7, -2.5, None, (1, "x"), b"k", True, "é", *([Phase.WARMUP] * classes)]
    return make(dict(zip(rng.sample(names, len(items)), items, strict=True)))


def comparable(tree):
    if dataclasses.is_dataclass(tree):
        return [type(tree), comparable(tree.step), comparable(tree.weights)]
    if isinstance(tree, dict):
        return [type(tree), {name: comparable(item) for name, item in tree.items()}]
    if type(tree) in (list, tuple, deque, Point):
        return [type(tree), *map(comparable, tree)]
    return tree


@pytest.mark.parametrize("seed", range(60))
def test_random_trees_round_trip(path, seed):
    tree = {"tree": random_tree(random.Random(seed), 4, classes=True)}
    tk.save(path, tree)
    tk.verify(path)
    into_nothing = {"tree": None}
    tk.restore(path, into_nothing)
    assert_same(comparable(into_nothing), comparable(tree))
    assert_same(comparable(tk.load(path, like=tree)), comparable(tree))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_each_value_loads_with_its_type_and_bits(path, value):
    tk.save(path, {"alone": value, "listed": [value, value]})
    assert_same(tk.load(path), {"alone": value, "listed": [value, value]})


@pytest.mark.parametrize("name", HASHABLE, ids=lambda value: type(value).__name__)
def test_dict_keys_keep_their_types(path, name):
    tree = {"dict": {name: np.arange(2)}}
    tk.save(path, tree)
    assert_same(tk.load(path), tree)
    blank = {"dict": {name: np.zeros(2, int)}}
    tk.restore(path, blank)
    assert_same(blank, tree)


def test_an_int_too_long_for_str(path):
    tk.save(path, {"n": -(7**20000)})
    assert tk.load(path)["n"] + 7**20000 == 0


def test_container_details_survive(path):
    tk.save(path, {"recent": deque([1, 2], maxlen=2), "lists": defaultdict(list, a=[1])})
    loaded = tk.load(path)
    assert loaded["recent"].maxlen == 2
    assert loaded["lists"].default_factory is list


@pytest.mark.parametrize("root", [5, None, "text", [1, 2], (), {}, np.arange(3), (np.ones(2), 1)], ids=repr)
def test_anything_may_be_the_root(path, root):
    tk.save(path, root)
    assert_same(tk.load(path), root)


def test_classes_load_as_plain_data_without_a_template(path):
    tk.save(path, {"progress": Progress(3, np.ones(2)), "point": Point(1, 2), "phase": Phase.MAIN})
    expected = {"progress": {"step": 3, "weights": np.ones(2)}, "point": {"x": 1, "y": 2}, "phase": 2}
    assert_same(tk.load(path), expected)


def test_enum_members_are_found_by_name(path):
    tk.save(path, {"phase": Phase.MAIN})
    renumbered = enum.Enum("Phase", "MAIN WARMUP")
    state = {"phase": renumbered.WARMUP}
    tk.restore(path, state)
    assert state["phase"] is renumbered.MAIN
    with pytest.raises(tk.MismatchError, match=r"'MAIN'.*no member"):
        tk.restore(path, {"phase": enum.Enum("Phase", "OTHER").OTHER})


@pytest.mark.processes
def test_a_class_named_in_a_file_is_never_imported(path):
    import http

    tk.save(path, {"status": http.HTTPStatus.OK})
    result = run_python(
        """
        import sys, tensorkeep as tk
        state = {"status": None}
        try:
            tk.restore(sys.argv[1], state)
        except tk.MismatchError as error:
            print(error)
        assert state == {"status": None} and tk.load(sys.argv[1]) == {"status": 200}
        assert "http" not in sys.modules
        """,
        path,
    )
    assert "HTTPStatus OK is stored, which this program has not defined or imported" in result.stdout


def test_shared_objects_and_cycles(path):
    weights, losses = np.arange(3.0), [1.0]
    tree = {"a": {"w": weights, "losses": losses}, "b": weights, "c": losses}
    tree["a"]["parent"] = tree
    tk.save(path, tree)
    loaded = tk.load(path)
    assert loaded["a"]["parent"] is loaded
    assert loaded["b"] is loaded["a"]["w"]
    assert loaded["c"] is loaded["a"]["losses"]
    again = tk.load(path, like=tree)
    assert again["a"]["parent"] is again
    assert again["b"] is again["a"]["w"] is not weights
    assert_same(again["b"], weights)


def test_immutable_values_are_never_tied(path):
    betas = (0.9, 0.99)
    tk.save(path, {"a": (1, 2), "b": (3, 4)})
    state = {"a": betas, "b": betas}
    tk.restore(path, state)
    assert state == {"a": (1, 2), "b": (3, 4)}


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        argparse.Namespace(a=len),
        {object()},
        {object(): 1},
        iter(range(3)),
        Progress,
        random.SystemRandom(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_refused_by_key_before_any_file(path, value):
    with pytest.raises(tk.UnsupportedError, match=r"'outer/1/bad(/a)?'"):
        tk.save(path, {"outer": [np.ones(1), {"bad": value}]})
    assert not path.exists()


@pytest.mark.parametrize("tree", [{1: 0, "1": 0}, {"a/b": 0, "a": {"b": 0}}])
def test_two_values_with_one_key_are_refused(path, tree):
    with pytest.raises(tk.UnsupportedError, match="one key"):
        tk.save(path, tree)


def nested(depth):
    tree = {"w": np.ones(1)}
    for _ in range(depth):
        tree = {"next": tree}
    return tree


def test_deep_nesting_works_or_is_refused(path):
    tk.save(path, nested(145))
    assert_same(tk.load(path), nested(145))
    tk.restore(path, nested(145)).assert_consumed()
    with pytest.raises(tk.UnsupportedError, match="deep"):
        tk.save(path, nested(5000))


def test_metadata(path):
    metadata = {"note": "é", "sizes": (1, 2), "nested": {3: [float("inf")]}}
    tk.save(path, {}, metadata=metadata)
    with tk.open(path) as source:
        assert_same(source.metadata, metadata)
    with pytest.raises(tk.UnsupportedError, match="'weights'"):
        tk.save(path, {}, metadata={"weights": np.ones(2)})
