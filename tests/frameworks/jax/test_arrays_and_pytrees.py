"""JAX's arrays on one device, and pytrees of the user's own."""

import dataclasses
import random
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, auto, data_files, flip_bit, keys_of, run_python

import tensorkeep as tk

jax = pytest.importorskip("jax")

from jax import numpy as jnp  # noqa: E402
from jax_helpers import assert_same_tree, bits, shapes_of  # noqa: E402

from tensorkeep.frameworks.jax import devices, renamed  # noqa: E402


def array(*values, dtype=np.float32):
    return jax.device_put(np.array(values, dtype))


def restored(path, target, **options):
    state = {"x": target}
    tk.restore(path, state, **options)
    return state["x"]


@pytest.fixture(params=["fast", "public"])
def either_upload(request, monkeypatch):
    assert devices.batched_device_put is not None
    if request.param == "public":
        monkeypatch.setattr(devices, "batched_device_put", None)


@jax.tree_util.register_pytree_node_class
class Pair:
    """It has no keys, and its treedef holds a function."""

    def __init__(self, left, right, combine=max):
        self.left, self.right, self.combine = left, right, combine

    def tree_flatten(self):
        return (self.left, self.right), self.combine

    @classmethod
    def tree_unflatten(cls, combine, children):
        return cls(*children, combine)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    weights: object
    activation: object = dataclasses.field(default=abs, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scores:
    loss: object
    count: object


Moments = namedtuple("Moments", "mean variance")


# Arrays

DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "float32", "complex64"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn", "int4", "uint4", "int2"),
]


@pytest.mark.usefixtures("either_upload")
def test_every_dtype_and_shape_comes_back_with_any_target_or_none(path):
    generator = np.random.default_rng(0)
    values = {
        f"{name}{shape}": generator.uniform(-2, 7, shape)
        .astype(np.int32 if "int" in name else np.float32)
        .astype(getattr(ml_dtypes, name, name))
        for name in DTYPES
        for shape in [(), (0, 3), (3, 5)]
    }
    state = jax.device_put(values)
    tk.save(path, state)
    assert_same(tk.load(path), dict(sorted(values.items())))
    assert_same_tree(tk.load(path, framework="jax"), state)
    assert_same_tree(tk.load(path, like=shapes_of(state)), state)
    target = jax.device_put(jax.tree.map(np.zeros_like, values))
    tk.restore(path, target)
    assert_same_tree(target, state)


def test_an_array_of_several_windows_that_has_to_be_copied_off_its_device(path):
    values = np.random.default_rng(0).integers(-8, 8, (5, 1 << 20)).astype(ml_dtypes.int4)
    state = {"x": jax.device_put(values)}
    tk.save(path, state)
    assert_same(tk.load(path)["x"], values)
    assert state["x"]._npy_value is None  # no copy stays behind


@pytest.mark.usefixtures("either_upload")
@pytest.mark.parametrize("how", ["concrete", "abstract", "by hand", "none", "open"])
def test_weak_types_are_kept(path, how):
    state = {"scalar": jnp.asarray(0.1), "vector": jnp.full(3, 2.5), "strong": jnp.float32(0.1)}
    tk.save(path, state)
    if how == "open":
        tk.restore(path, back := dict.fromkeys(state))
    else:
        like = {
            "concrete": {"scalar": jnp.float32(0), "vector": jnp.zeros(3), "strong": jnp.asarray(0.0)},
            "abstract": shapes_of(state),
            "by hand": {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in state.items()},
            "none": None,
        }[how]
        back = tk.load(path, like, framework="jax")
    assert_same_tree(back, state)
    assert (jnp.bfloat16(2) * back["scalar"]).dtype == jnp.bfloat16
    assert (jnp.bfloat16(2) * back["strong"]).dtype == jnp.float32


def test_a_weak_target_stays_weak_where_the_file_does_not_say(path):
    tk.save(path, {"x": 0.5})
    assert_same_tree(restored(path, jnp.asarray(0.0)), jnp.asarray(0.5))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys_come_back_with_any_target_or_none(path, impl):
    def keys(seed):
        key = jax.random.key(seed, impl=impl)
        return {"one": key, "many": jax.random.split(key, (2, 3))}

    tk.save(path, state := keys(7))
    tk.restore(path, target := keys(0))
    tk.restore(path, vacant := dict.fromkeys(state))
    for back in (target, vacant, tk.load(path, like=shapes_of(state)), tk.load(path, framework="jax")):
        assert_same_tree(back, state)
        assert not back["one"].committed
    assert_same(tk.load(path)["many"], np.asarray(jax.random.key_data(state["many"])))
    assert tk.load(path)["one"].shape == ((2,) if impl == "threefry2x32" else (4,))


def test_a_key_of_another_generator_is_refused_though_its_data_has_the_same_shape(path):
    tk.save(path, {"x": jax.random.key(1, impl="rbg")})
    with pytest.raises(
        tk.MismatchError, match="'x': a random key of rbg is stored, but the state has one of unsafe"
    ):
        restored(path, jax.random.key(1, impl="unsafe_rbg"))


def test_raw_keys_and_typed_keys_take_each_others_data(path):
    tk.save(path, {"x": jax.random.PRNGKey(3)})
    assert_same_tree(restored(path, jax.random.key(0)), jax.random.key(3))
    tk.save(path, {"x": jax.random.key(3)})
    assert_same_tree(restored(path, jax.random.PRNGKey(0)), jax.random.PRNGKey(3))


@pytest.mark.parametrize(
    "value", [np.int64(2**40 + 5), np.uint64(2**32), np.float64(0.1), np.float64(1e300), np.complex128(0.1j)]
)
def test_lossy_narrowing_raises(path, value):
    tk.save(path, {"ok": np.ones(1, np.float32), "x": np.array([1, value], value.dtype)})
    with pytest.raises(tk.UnsupportedError, match=r"'x': JAX would narrow.*jax_enable_x64"):
        tk.load(path, framework="jax")
    state = {"ok": np.zeros(1, np.float32), "x": jax.ShapeDtypeStruct((2,), value.dtype)}
    with pytest.raises(tk.UnsupportedError, match="'x': JAX would narrow"):
        tk.restore(path, state)
    with pytest.raises(tk.MismatchError, match="'x'"):
        tk.restore(path, state | {"x": jnp.zeros(2, jax.dtypes.canonicalize_dtype(value.dtype))})
    assert state["ok"] == 0


def test_a_number_that_does_not_fit_raises(path):
    tk.save(path, {"x": 2**40 + 5})
    with pytest.raises(tk.MismatchError, match="cannot hold"):
        restored(path, jnp.asarray(0))


def test_narrowing_without_loss_is_allowed_where_there_is_no_target(path):
    tk.save(path, {"count": np.array([-3, 7]), "loss": np.array([0.5, np.nan, np.inf])})
    expected = {"count": array(-3, 7, dtype=np.int32), "loss": array(0.5, np.nan, np.inf)}
    assert_same_tree(tk.load(path, framework="jax"), expected)


@pytest.mark.usefixtures("either_upload")
def test_64_bits_are_kept_with_x64(path):
    with renamed.enable_x64(True):
        state = {"x": array(2**40 + 5, dtype=np.int64)}
        target = array(0, dtype=np.int64)
        tk.save(path, state)
        assert_same_tree(tk.load(path, framework="jax"), state)
    assert_same_tree(restored(path, target), state["x"])
    with pytest.raises(tk.UnsupportedError, match="1099511627781 into 5"):
        restored(path, None)


def test_numpy_leaves_stay_numpy(path):
    tk.save(path, {"x": Pair(np.array([2**40 + 5]), array(1))})
    like = {"x": Pair(np.array([0]), array(0))}
    assert_same_tree(tk.load(path, like), {"x": Pair(np.array([2**40 + 5]), array(1))})
    assert like["x"].left == 0
    assert_same_tree(restored(path, like["x"]), Pair(np.array([2**40 + 5]), array(1)))


def test_what_jax_cannot_hold_is_loaded_as_numpy(path):
    generator = np.random.Generator(np.random.Philox(1))  # whose state is uint64
    state = {
        "names": np.array(["a", "bc"]),
        "days": np.array([1], "datetime64[D]"),
        "raw": np.array([b"x"], object),
    }
    tk.save(path, state | {"generator": generator})
    back = tk.load(path, framework="jax")
    assert back.pop("generator").random() == generator.random()
    assert_same(back, state)


def test_restored_arrays_depend_on_no_file_and_no_other_restore(path):
    tk.save(path, {"x": jnp.ones(1 << 16)})
    first = restored(path, jnp.zeros(1 << 16))
    flip_bit(data_files(path)[0])
    tk.save(path, {"x": jnp.full(1 << 16, 2, np.float32)})
    second = restored(path, first)
    assert (np.asarray(first) == 1).all()
    assert (np.asarray(second) == 2).all()


def test_jax_takes_over_the_memory_that_was_read_into(path, monkeypatch):
    buffers, make = [], devices.host_buffer
    monkeypatch.setattr(devices, "host_buffer", lambda *given: buffers.append(make(*given)) or buffers[-1])
    tk.save(path, {"x": jnp.ones(1000)})
    assert restored(path, jnp.zeros(1000)).unsafe_buffer_pointer() == buffers[0].ctypes.data


@pytest.mark.usefixtures("either_upload")
def test_a_guard_against_implicit_transfers_lets_a_save_and_a_restore_pass(path):
    tree = [array(1, 2), array(3, dtype=ml_dtypes.int4), jnp.asarray(1.5), jax.random.key(4)]
    shapes = shapes_of(tree)
    with jax.transfer_guard("disallow"):
        tk.save(path, tree)
        loaded = tk.load(path, like=shapes)
    assert_same_tree(loaded, tree)


def test_damage_leaves_the_arrays_as_they_were(path):
    tk.save(path, {"a": array(1), "b": array(2)})
    flip_bit(data_files(path)[0])
    state = {"a": array(0), "b": array(0)}
    with pytest.raises(tk.CorruptError):
        tk.restore(path, state)
    assert_same_tree(state, {"a": array(0), "b": array(0)})


def test_what_has_no_values_cannot_be_saved(path):
    with pytest.raises(tk.UnsupportedError, match="'x': it is only a shape"):
        tk.save(path, {"x": jax.ShapeDtypeStruct((1,), np.float32)})
    with pytest.raises(tk.UnsupportedError, match="'x': it is being traced"):
        jax.jit(lambda x: tk.save(path, {"x": x}))(1.0)
    assert not path.exists()


def test_a_ref_is_filled_in_place(path):
    ref = renamed.new_ref(array(1, 2))
    tk.save(path, {"x": ref, "again": ref})
    assert keys_of(path) == ["x"]
    target = renamed.new_ref(array(0, 0))
    assert bits(tk.load(path, like={"x": target})["x"][...]) == bits(array(1, 2))
    assert bits(target[...]) == bits(array(0, 0))
    assert restored(path, target) is target
    assert bits(target[...]) == bits(array(1, 2))


# Donation

increment = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)


@pytest.mark.parametrize("background", [True, False])
def test_a_save_holds_the_values_at_the_call_and_does_not_block_donation(path, background):
    state = {"train": increment({"large": jnp.zeros(1 << 18), "small": jnp.zeros(3, jnp.bfloat16)})}
    with tk.CheckpointManager(path, background=background) as manager:
        for step in range(1, 6):
            manager.save(step, state)
            saved = dict(state["train"])
            state["train"] = increment(state["train"])
            assert all(each.is_deleted() for each in saved.values())
    for step in range(1, 6):
        assert all((each == step).all() for each in tk.load(manager.path(step))["train"].values())


def test_a_donated_array_cannot_be_saved_but_is_a_good_target(path):
    old = {"w": jnp.zeros(4) + 1, "key": jax.random.key(0)}
    new = {"w": increment(old["w"]), "key": jax.random.key(1)}
    old["key"].delete()
    with pytest.raises(tk.UnsupportedError, match=r"'w': it has been deleted.*donated"):
        tk.save(path, old)
    tk.save(path, new)
    assert_same_tree(tk.load(path, like=old), new)
    tk.restore(path, old)
    assert_same_tree(old, new)
    assert bits(increment(old["w"])) == bits(array(3, 3, 3, 3))


# Pytrees


def test_a_node_is_rebuilt_with_the_treedef_of_the_target(path):
    tk.save(path, {"x": Pair(array(1), Layer({"w": array(2)}, abs), max)})
    assert keys_of(path) == ["x/0", "x/1/weights/w"]
    back = restored(path, Pair(array(0), Layer({"w": array(0)}, round), min))
    assert_same_tree(back, Pair(array(1), Layer({"w": array(2)}, round), min))
    assert_same(tk.load(path)["x"], {0: np.float32([1]), 1: {"weights": {"w": np.float32([2])}}})


def test_an_immutable_node_is_left_as_it_was(path):
    tk.save(path, {"x": Layer({"inner": [array(1)]})})
    old = Layer({"inner": [array(0)]})
    assert_same_tree(restored(path, old), Layer({"inner": [array(1)]}))
    assert_same_tree(old, Layer({"inner": [array(0)]}))


@pytest.mark.parametrize("root", [lambda x: x, lambda x: Layer([x]), lambda x: (x,)])
def test_an_immutable_root_raises_and_points_to_load(path, root):
    tk.save(path, root(array(1)))
    with pytest.raises(tk.UnsupportedError, match=r"load\(source, like=state\)"):
        tk.restore(path, root(array(0)))
    assert_same_tree(tk.load(path, like=root(array(0))), root(array(1)))


def test_a_mutable_dataclass_is_filled_in_place(path):
    tk.save(path, Scores(array(1), 2))
    tk.restore(path, scores := Scores(array(0), 0))
    assert_same_tree(scores, Scores(array(1), 2))


def test_a_node_that_hands_out_copies_still_gets_its_values(path):
    @jax.tree_util.register_pytree_node_class
    class Schedule:
        def __init__(self, rate, step):
            self.rate, self.step = rate, step

        def tree_flatten(self):
            return ([self.rate, self.step],), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children[0])

    tk.save(path, {"x": Schedule(0.5, 7)})
    assert vars(restored(path, Schedule(1.0, 0))) == {"rate": 0.5, "step": 7}


def test_dicts_keep_their_order_and_keys_of_mixed_types(path):
    def weights(value):
        return {"b": array(value), 1: array(value + 1), "a": {}, 0: None}

    tk.save(path, {"x": Layer(weights(1))})
    for back in (restored(path, Layer(weights(5))).weights, tk.load(path, framework="jax")["x"]["weights"]):
        assert list(back) == ["b", 1, "a", 0]
        assert_same_tree(list(back.values()), list(weights(1).values()))


def test_none_in_a_node_takes_what_is_stored(path):
    tk.save(path, {"x": Layer(Scores(array(1), 2))})
    assert_same_tree(restored(path, Layer(None)), Layer(Scores(array(1), 2)))


def test_a_node_that_cannot_be_rebuilt_is_refused(path):
    tk.save(path, {"x": Layer(array(1))})
    with pytest.raises(tk.MismatchError, match="Layer is stored, and the state has none"):
        restored(path, None)


def test_a_node_within_a_state_dict_is_rebuilt(path):
    class Trainer:
        def __init__(self, value):
            self.tree = Pair(array(value), Layer({"w": array(value)}))

        def state_dict(self):
            return {"tree": self.tree}

        def load_state_dict(self, state):
            self.tree = state["tree"]

    tk.save(path, Trainer(1))
    tk.restore(path, trainer := Trainer(0))
    assert_same_tree(trainer.tree, Trainer(1).tree)


def test_a_leaf_that_cannot_be_stored_raises_with_its_key(path):
    with pytest.raises(tk.UnsupportedError, match=r"'x/1'.*object"):
        tk.save(path, {"x": Pair(array(1), object())})
    with pytest.raises(tk.UnsupportedError, match="'f'"):  # outside a node, a function is a mistake
        tk.save(path, {"w": array(1), "f": abs})


def test_a_callable_proxy_for_an_array_is_not_passed_over_as_a_function(path):
    class Proxy:
        __call__ = __jax_array__ = lambda self: array(1)

    with pytest.raises(tk.UnsupportedError, match="'x/weights'"):
        tk.save(path, {"x": Layer(Proxy())})


def test_a_callable_leaf_that_holds_arrays_is_refused(path):
    class Scale:
        def __init__(self):
            self.factor = array(2)

        def __call__(self, x):
            return x * self.factor

    with pytest.raises(tk.UnsupportedError, match="'x/1': the state in 'factor' of its Scale"):
        tk.save(path, {"x": Pair(array(1), Scale())})


def random_tree(shape, values, depth=0):
    """`shape` decides the structure, and `values` the leaves."""
    kind = shape.randrange(0 if depth else 3, 10 if depth < 4 else 3)
    if kind < 3:
        number = values.randrange(100)
        return [array(number, number), array(number, dtype=np.int8), None][kind]
    a, b = (random_tree(shape, values, depth + 1) for _ in range(2))
    return [{"b": a, "a": b}, [a, b], (a, b), Moments(a, b), Pair(a, b), Layer([a, b]), Scores(a, b)][
        kind - 3
    ]


@pytest.mark.parametrize("seed", range(25))
def test_random_trees(path, seed):
    def tree(values):
        return {"x": random_tree(random.Random(seed), random.Random(values))}

    tk.save(path, tree(1))
    like = tree(2)
    assert_same_tree(tk.load(path, like), tree(1))
    assert_same_tree(tk.load(path, shapes_of(like)), tree(1))
    assert_same_tree(like, tree(2))
    tk.restore(path, like, strict=bool(seed % 2)).assert_consumed()
    assert_same_tree(like, tree(1))


# Identity means nothing


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: {"layer": {"w": x}, "n": 1}, lambda x: [Layer(x)]])
def test_two_keys_that_hold_one_value_are_separate(path, hold):
    same = hold(array(0))
    tk.save(path, {"params": same, "ema": same})
    assert len(keys_of(path)) == 2 * len(jax.tree.leaves(same))
    tk.save(path, trained := {"params": hold(array(1)), "ema": hold(array(2))})
    assert_same_tree(tk.load(path, like={"params": same, "ema": same}), trained)
    tk.restore(path, state := {"params": same, "ema": same})
    assert_same_tree(state, trained)
    tk.restore(path, state := {"params": same, "ema": same}, skip="^ema")
    assert_same_tree(state, {"params": hold(array(1)), "ema": hold(array(0))})


def test_a_dict_that_one_key_holds_is_filled_in_place(path):
    tk.save(path, {"x": {"w": array(1)}})
    params = {"w": array(0)}
    assert restored(path, params) is params
    assert_same_tree(params, {"w": array(1)})


def test_object_map_saves_the_averages_under_the_keys_of_the_weights(path):
    params, averages = {"w": array(1)}, {"w": array(2)}
    tk.save(path, {"x": Layer(params), "ema": averages}, object_map=[(params, averages)])
    assert_same_tree(tk.load(path, framework="jax"), {"x": {"weights": averages}, "ema": averages})


# Partial and deferred restores


def test_a_mismatch_changes_nothing(path):
    tk.save(path, {"a": array(1), "x": Layer(array(1, 2))})
    state = {"a": array(0), "x": Layer(array(0))}
    with pytest.raises(tk.MismatchError, match=r"'x/weights': float32\[2\] is stored"):
        tk.restore(path, state)
    assert_same_tree(state, {"a": array(0), "x": Layer(array(0))})


def test_a_lenient_restore_gives_each_value_once(path):
    tk.save(path, {"x": Layer({"a": array(1), "b": array(2)}), "late": array(3)})
    state = {"x": Layer({"a": array(0), "c": array(0)})}
    status = tk.restore(path, state, strict=False)
    assert (status.restored, status.missing) == (["x/weights/a"], ["x/weights/c"])
    assert_same_tree(state, {"x": Layer({"a": array(1), "c": array(0)})})
    state.update(x=Layer({"a": array(9), "b": array(0)}), late=array(0))
    status.run_restore_ops().assert_consumed()
    assert_same_tree(state, {"x": Layer({"a": array(9), "b": array(2)}), "late": array(3)})


def test_a_checkpoint_rebinds_its_children_now_and_when_they_are_attached(tmp_path):
    def net(value):
        return auto(w=array(value), layers=[Layer(array(value))], moments={"m": array(value)})

    saved = tk.Checkpoint(key=jax.random.key(1), train=Layer({"w": array(2)}), net=net(3)).save(
        tmp_path / "c"
    )
    root = tk.Checkpoint(key=jax.random.key(0))
    status = root.restore(saved)
    assert_same_tree(root.key, jax.random.key(1))
    root.train = Layer({"w": array(0)})
    assert_same_tree(root.train, Layer({"w": array(2)}))
    root.net = auto(layers=[], moments={})
    root.net.w = array(0)
    root.net.layers.append(Layer(array(0)))
    root.net.moments["m"] = array(0)
    status.assert_consumed()
    assert_same_tree(vars(root.net), vars(net(3)))
    root.train = Layer({"w": array(7)})  # as each step of training does
    status.assert_consumed()
    assert_same_tree(root.train, Layer({"w": array(7)}))


def test_an_array_that_is_tracked_late_is_rebound(path):
    saved = tk.Trackable()
    saved.w = saved.track(array(1), "w")
    tk.save(path, saved)
    tk.restore(path, fresh := tk.Trackable(), strict=False)
    fresh.w = array(0)
    assert_same_tree([fresh.track(fresh.w, "w"), fresh.w], [array(1), array(1)])


def test_warm_start_casts_overlaps_and_leaves_the_rest(path):
    tk.save(path, {"old": {"w": np.float64([0.1, 2]), "table": np.ones((1, 2), np.float32)}})
    fresh = {"w": array(0, 0, dtype=jnp.bfloat16), "table": jnp.full((2, 2), 5, np.float32), "head": array(7)}
    state = {"x": Layer(fresh)}
    status = tk.warm_start(path, state, assignment_map={"old/": "x/weights/"}, on_mismatch="overlap")
    assert status.missing == ["x/weights/head"]
    expected = {"w": array(0.1, 2, dtype=jnp.bfloat16), "table": array([1, 1], [5, 5]), "head": array(7)}
    assert_same_tree(state["x"], Layer(expected))


# Other formats and frameworks


@pytest.mark.parametrize("format", ["safetensors", "huggingface", "torch", "npz", "tensorflow"])
def test_exports_restore(path, format):
    def tree(value):
        step = jnp.asarray(value)
        return {"x": Pair(Layer({"w": array(value, 2)}), None), "key": jax.random.key(value), "step": step}

    tk.save(path, tree(1) | {"step": 1}, format=format)
    assert_same_tree(tk.load(path, like=tree(0)), tree(1))


def test_torch_and_jax_restore_each_others_bits(path):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(3, 2).to(torch.bfloat16)
    tk.save(path, {"x": layer})
    params = restored(path, {"weight": jnp.zeros((2, 3), jnp.bfloat16), "bias": jnp.zeros(2, jnp.bfloat16)})
    assert bits(params["weight"]) == layer.weight.detach().view(torch.uint8).numpy().tobytes()
    assert_same_tree(tk.load(path, framework="jax")["x"]["bias"], params["bias"])
    tk.save(path, {"x": params})
    twin = restored(path, torch.nn.Linear(3, 2).to(torch.bfloat16))
    assert_same(dict(twin.state_dict()), dict(layer.state_dict()))


@pytest.mark.processes
def test_jax_alone_imports_no_library_of_layers(path):
    code = """
        import sys, jax, tensorkeep as tk
        state = {"w": jax.numpy.ones(2), "f": jax.tree_util.Partial(abs, 1), "rng": tk.RandomState()}
        tk.save(sys.argv[1], state)
        tk.restore(sys.argv[1], state)
        print(*{"flax", "optax", "equinox", "torch"} & set(sys.modules))
    """
    assert run_python(code, path).stdout.split() == []


def test_a_scalar_type_is_a_plain_value(path):
    tk.save(path, {"dtypes": [jnp.bfloat16, jnp.bool_], "one": jnp.int4})
    state = {"dtypes": [], "one": jnp.float32}
    tk.restore(path, state)
    assert list(map(id, [*state["dtypes"], state["one"]])) == list(
        map(id, [jnp.bfloat16, jnp.bool_, jnp.int4])
    )


@pytest.mark.parametrize("base", [dict, list])
def test_a_registered_container_keeps_children_that_are_not_its_items(path, base):
    class Scaled(base):
        def __init__(self, scale, item):
            super().__init__({0: item} if base is dict else [item])
            self.scale = scale

    jax.tree_util.register_pytree_node(Scaled, lambda x: ((x.scale, x[0]), None), lambda _, x: Scaled(*x))
    tk.save(path, {"x": Scaled(jnp.full(2, 3.0), jnp.full(2, 4.0))})
    state = {"x": Scaled(jnp.zeros(2), jnp.zeros(2))}
    tk.restore(path, state)
    assert (state["x"].scale.tolist(), state["x"][0].tolist()) == ([3, 3], [4, 4])
