"""Flax linen, Optax, Flax NNX and Equinox."""

import re

import numpy as np
import pytest
from helpers import assert_same, keys_of

import tensorkeep as tk

jax = pytest.importorskip("jax")
flax = pytest.importorskip("flax")
optax = pytest.importorskip("optax")
eqx = pytest.importorskip("equinox")

from flax import linen, nnx  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402
from jax import numpy as jnp  # noqa: E402
from jax_helpers import assert_same_tree, bits, needs, shapes_of  # noqa: E402

from tensorkeep.frameworks.jax.renamed import Ref, new_ref, raw_value  # noqa: E402

ADAM = optax.adam(0.1)
DENSE = linen.Dense(2)
APPLY = DENSE.apply


def full(shape, value):
    return jax.device_put(np.full(shape, value, np.float32))


def restored(path, target, **options):
    state = {"x": target}
    tk.restore(path, state, **options)
    return state["x"]


def params_of(value):
    return {"kernel": full((3, 2), value), "bias": full(2, value)}


def fresh_state(tx=ADAM, params=None):
    return TrainState.create(apply_fn=APPLY, params=params or params_of(0), tx=tx)


@jax.jit
def stepped(state):
    return state.apply_gradients(grads=jax.tree.map(lambda x: x + 1, state.params))


# Linen and Optax


def test_a_train_state_has_plain_keys_and_keeps_the_functions_of_the_target(path):
    tk.save(path, {"x": (trained := stepped(fresh_state()))})
    moments = [f"x/opt_state/0/{moment}/{name}" for moment in ("mu", "nu") for name in ("bias", "kernel")]
    assert keys_of(path) == ["x/step", "x/params/bias", "x/params/kernel", "x/opt_state/0/count", *moments]
    assert_same_tree(tk.load(path, like={"x": jax.eval_shape(fresh_state)})["x"], trained)
    fresh = fresh_state()
    assert_same_tree(restored(path, fresh), trained.replace(step=1))
    assert_same_tree(fresh, fresh_state())


def test_the_step_may_be_a_number_or_a_weak_array(path):
    fresh, trained = fresh_state(), stepped(fresh_state())
    assert (type(fresh.step), trained.step.weak_type) == (int, True)
    tk.save(path, {"x": fresh.replace(step=5)})
    assert_same_tree(restored(path, trained).step, jnp.asarray(5))
    tk.save(path, {"x": trained})
    assert_same(restored(path, fresh).step, 1)


def test_a_train_state_as_the_root_points_to_load(path):
    tk.save(path, trained := stepped(fresh_state()))
    with pytest.raises(tk.UnsupportedError, match="A TrainState cannot take these values in place"):
        tk.restore(path, fresh := fresh_state())
    assert_same_tree(fresh, fresh_state())
    assert_same_tree(tk.load(path, like=shapes_of(fresh)), trained)


OPTIMIZERS = {
    "sgd": optax.sgd(0.1),  # whose state has no leaves
    "masked": optax.masked(ADAM, {"kernel": True, "bias": False}),
    "partition": optax.multi_transform({"a": ADAM, "b": optax.set_to_zero()}, {"kernel": "a", "bias": "b"}),
    "injected": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(1, 0, 9)),
    "accumulating": optax.MultiSteps(optax.chain(optax.clip(1), optax.add_noise(1, 0.5, 0), ADAM), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_states_restore_from_our_files_and_from_others(path, name):
    tx = OPTIMIZERS[name]
    trained = stepped(fresh_state(tx))
    flat = () if name == "accumulating" else ("safetensors", "npz")  # which cannot hold its empty tuple
    for format in ("tensorkeep", "torch", *flat):
        tk.save(path / format, trained, format=format)
        assert_same_tree(tk.load(path / format, like=shapes_of(trained)), trained)


@pytest.mark.parametrize("tx", [ADAM, OPTIMIZERS["sgd"], OPTIMIZERS["masked"]], ids=["adam", "sgd", "masked"])
def test_a_file_of_flax_restores_into_a_live_train_state(path, tx):
    trained = stepped(fresh_state(tx))
    path.write_bytes(flax.serialization.to_bytes({"x": trained}))
    assert_same_tree(restored(path, fresh_state(tx)), trained.replace(step=1))
    path.write_bytes(flax.serialization.to_bytes(trained))
    assert_same_tree(tk.load(path, like=shapes_of(trained)), trained)


def test_a_file_of_flax_has_dicts_for_sequences_of_numbers(path):
    path.write_bytes(flax.serialization.to_bytes({"betas": (0.9, 0.99), "losses": [3.0, 2.0, 1.0]}))
    assert_same(
        tk.load(path, like={"betas": (0.0, 0.0), "losses": [0.0]}),
        {"betas": (0.9, 0.99), "losses": [3.0, 2.0, 1.0]},
    )


def test_a_state_without_leaves_does_not_take_that_of_another_optimizer(path):
    tk.save(path, {"x": fresh_state(ADAM)})
    with pytest.raises(tk.MismatchError, match="Unused by the state, 5 keys"):
        restored(path, fresh_state(OPTIMIZERS["sgd"]))


@pytest.mark.parametrize(
    ("before", "after", "advice", "renamed"),
    [
        (
            ADAM,
            optax.chain(optax.clip(9), ADAM),
            "{'x/opt_state/': 'x/opt_state/1/', '/': '/'}",
            "opt_state/1/0",
        ),
        (
            optax.chain(optax.scale_by_adam()),
            optax.chain(optax.clip(9), optax.scale_by_adam()),
            r"rename(r'\b0\b', '1')",
            "opt_state/1",
        ),
    ],
    ids=["nested", "shifted"],
)
def test_the_rename_for_an_added_transform_is_suggested_and_works(path, before, after, advice, renamed):
    tk.save(path, {"x": (trained := stepped(fresh_state(before)))})
    state = {"x": fresh_state(after)}
    with pytest.raises(tk.MismatchError, match=re.escape(f"rename('^x/opt_state/0/', 'x/{renamed}/')")):
        tk.restore(path, state)
    assert advice in str(tk.warm_start(path, state, dry_run=True))
    with tk.open(path) as source:
        tk.restore(source.rename("^x/opt_state/0/", f"x/{renamed}/"), state)
    assert_same_tree(jax.tree.leaves(state["x"].opt_state), jax.tree.leaves(trained.opt_state))


def test_a_frozen_dict_is_keyed_and_rebuilt_as_a_dict_is(path):
    tk.save(path, {"x": {"dense": params_of(1)}})
    frozen = flax.core.freeze({"dense": params_of(0)})
    assert_same_tree(restored(path, frozen), flax.core.freeze({"dense": params_of(1)}))
    assert_same_tree(frozen, flax.core.freeze({"dense": params_of(0)}))


@pytest.mark.parametrize("on_host", [False, True])
def test_partitioned_adds_nothing_to_a_key(path, on_host):
    def boxed(value):
        params = {"kernel": linen.Partitioned(full((3, 2), value), ("x", None))}
        return jax.device_get(params) if on_host else params

    tk.save(path / "ours", {"x": boxed(1)})
    assert keys_of(path / "ours") == ["x/kernel"]
    (path / "flax").write_bytes(flax.serialization.to_bytes({"x": boxed(1)}))
    for source in (path / "ours", path / "flax"):
        assert_same_tree(restored(source, boxed(0)), boxed(1))
        assert_same_tree(tk.load(source, like={"x": (like := boxed(0))})["x"], boxed(1))
        assert_same_tree(like, boxed(0))


# NNX


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(4, 2, rngs=rngs)
        self.layers = nnx.Sequential(nnx.Linear(2, 2, use_bias=False, rngs=rngs), nnx.relu)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Dict(table=self.embed.embedding)
        self.constant = nnx.Variable(full(2, seed))
        self.calls = nnx.Variable(seed)
        self.cache = nnx.Cache({"k": full(1, seed)})


def test_an_nnx_module_has_the_keys_of_its_pure_state(path):
    tk.save(path, net := Net(1))
    pure = flax.traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(net)))
    function = [] if hasattr(nnx, "List") else [("layers", "layers", 1)]  # A plain list keeps its position.
    assert sorted(keys_of(path)) == sorted("/".join(map(str, names)) for names in [*pure, *function])
    with tk.open(path) as source:
        assert source["head/table"] is source["embed/embedding"]


@pytest.mark.parametrize("format", ["tensorkeep", "safetensors", "torch"])
def test_an_nnx_module_is_filled_in_place_and_keeps_its_ties(path, format):
    tk.save(path, Net(1), format=format)
    net = Net(2)
    table, layers = net.embed.embedding, net.layers
    tk.restore(path, net)
    assert net.embed.embedding is table is net.head["table"]
    assert net.layers is layers
    assert_same_tree(nnx.state(net), nnx.state(Net(1)))


@pytest.mark.parametrize("mode", ["hijax", "ref"])
def test_nnx_variables_that_jax_itself_mutates(path, mode):
    needs(nnx, "with_vars")

    def build(seed):
        return nnx.with_vars(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), **{mode: True})

    tk.save(path, saved := build(0))
    assert sorted(keys_of(path)) == ["bias", "kernel"]
    model = build(1)
    kernel, initial = model.kernel, bits(model.kernel[...])
    loaded = tk.load(path, like=model)
    assert (type(loaded.kernel), bits(kernel[...])) == (type(kernel), initial)
    tk.restore(path, model)
    assert model.kernel is kernel
    assert bits(kernel[...]) == bits(loaded.kernel[...]) == bits(saved.kernel[...]) != initial


def test_a_bare_array_in_an_nnx_module_is_rebound(path):
    def build(value):
        return nnx.Dict(table=full(1, value), tables=getattr(nnx, "List", list)([full(1, value), nnx.relu]))

    tk.save(path, build(1))
    assert_same_tree(tk.load(path, like := build(0)), build(1))
    assert_same_tree(like, build(0))
    tk.restore(path, like)
    assert_same_tree(like, build(1))


def test_a_tied_variable_refuses_two_values(path):
    untied = Net(1)
    untied.head["table"] = nnx.Param(full((4, 2), 3))
    tk.save(path, untied)
    with pytest.raises(tk.MismatchError, match="'head/table' is tied"):
        tk.restore(path, Net(2))


def test_nnx_shapes_are_checked_before_anything_changes(path):
    tk.save(path, nnx.Linear(2, 3, rngs=nnx.Rngs(0), bias_init=nnx.initializers.ones))
    layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    with pytest.raises(tk.MismatchError, match=r"'kernel': float32\[2, 3\] is stored"):
        tk.restore(path, layer)
    assert not layer.bias[...].any()


@pytest.mark.parametrize("is_abstract", [False, True])
def test_load_copies_an_nnx_graph_with_its_ties_and_cycles(path, is_abstract):
    def build(seed):
        net = Net(seed)
        net.head["owner"] = net
        return {"net": net, "embed": net.embed, "optimizer": nnx.Optimizer(Net(seed), ADAM, wrt=nnx.Param)}

    tk.save(path, saved := build(1))
    like = nnx.eval_shape(lambda: build(2)) if is_abstract else build(2)
    before = raw_value(like["embed"].embedding)
    back = tk.load(path, like)
    assert back["embed"] is back["net"].embed is not like["embed"]
    assert back["net"].head["owner"] is back["net"]
    assert back["net"].head["table"] is back["embed"].embedding
    assert raw_value(like["embed"].embedding) is before
    assert bits(back["embed"].embedding[...]) == bits(saved["embed"].embedding[...])
    assert bits(back["net"].dropout(jnp.ones(64))) == bits(saved["net"].dropout(jnp.ones(64)))
    assert back["optimizer"].tx == ADAM


def test_the_shapes_of_an_nnx_module_can_be_filled_in_place(path):
    tk.save(path, Net(1))
    tk.restore(path, net := nnx.eval_shape(lambda: Net(2)))
    assert bits(net.head["table"][...]) == bits(Net(1).embed.embedding[...])
    assert bits(net.layers(net.constant[...])) == bits(Net(1).layers(Net(1).constant[...]))


def test_an_nnx_state_and_its_pure_dict_stand_for_the_module(path):
    tk.save(path, nnx.to_pure_dict(nnx.state(Net(1))))
    tk.restore(path, net := Net(2))
    assert_same_tree(nnx.state(net), nnx.state(Net(1)))
    tk.save(path, Net(3))
    state = nnx.state(net)
    is_live_view = state["embed"]["embedding"] is net.embed.embedding  # In Flax 0.10 it is a copy.
    tk.restore(path, state)
    assert_same_tree(state, nnx.state(Net(3)))
    assert bits(net.embed.embedding[...]) == bits(Net(3 if is_live_view else 1).embed.embedding[...])


def param_in_a_ref(value):
    return nnx.Param(value, ref=True) if hasattr(nnx, "with_vars") else nnx.Param(new_ref(value))


def test_nnx_classes_that_are_no_pytrees_and_variables_of_other_sorts(path):
    class Loose(nnx.Module, pytree=False):
        def __init__(self, value):
            self.sizes, self.act = [value], nnx.relu
            self.blocks = [param_in_a_ref(full(1, value)), nnx.relu, nnx.Param(np.array([value]))]
            self.later = nnx.Variable(full(1, value) if value else None)

    tk.save(path, Loose(1))
    like = Loose(0)
    loaded = tk.load(path, like)
    assert (like.blocks[0][...], like.blocks[2][...], raw_value(like.later)) == (0, 0, None)
    tk.restore(path, like)
    for back in (loaded, like):
        assert (back.blocks[0][...], back.blocks[2][...], back.later[...], back.sizes) == (1, 1, 1, [0])
        assert back.blocks[1] is nnx.relu
        assert isinstance(raw_value(back.blocks[0]), Ref)


def test_nnx_modules_in_a_checkpoint_are_filled_once_when_they_appear(tmp_path):
    saved = tk.Checkpoint(net=Net(1)).save(tmp_path / "c")
    root, net = tk.Checkpoint(), Net(2)
    status = root.restore(saved)
    del net.layers
    root.net = net
    assert bits(net.embed.embedding[...]) == bits(Net(1).embed.embedding[...])
    net.embed.embedding[...] = full((4, 2), 7)
    net.layers = Net(2).layers
    status.run_restore_ops().assert_consumed()
    assert_same_tree(nnx.state(net.layers), nnx.state(Net(1).layers))
    assert bits(net.embed.embedding[...]) == bits(full((4, 2), 7))


def test_an_nnx_module_warm_starts_from_torch_names(path):
    weight = np.arange(6, dtype=np.float16).reshape(3, 2)
    tk.save(path, {"fc.weight": weight}, format="safetensors")
    model = nnx.Dict(fc=nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    with tk.open(path) as source:
        status = tk.warm_start(source.transpose("weight").rename("weight", "kernel"), model)
    assert (status.restored, status.missing) == (["fc/kernel"], ["fc/bias"])
    assert "name = fc/kernel, shape = (2, 3), *INIT_FROM_CKPT*" in str(status)
    assert bits(model["fc"].kernel[...]) == bits(weight.T.astype(np.float32))


# Equinox


def sequential(seed, activation=jax.nn.relu):
    first, second = jax.random.split(jax.random.key(seed))
    mlp = eqx.nn.MLP(2, 2, 2, 1, activation, use_final_bias=False, key=first)
    return eqx.nn.Sequential([mlp, eqx.nn.Lambda(activation), eqx.nn.Linear(2, 1, key=second)])


@pytest.mark.parametrize("format", ["tensorkeep", "safetensors"])
def test_the_functions_of_an_equinox_module_are_left_as_they_are(path, format):
    tk.save(path, {"x": sequential(1)}, format=format)
    names = ["0/layers/0/weight", "0/layers/0/bias", "0/layers/1/weight", "2/weight", "2/bias"]
    assert sorted(keys_of(path)) == sorted(f"x/layers/{name}" for name in names)
    expected = sequential(1, jnp.tanh)
    assert_same_tree(restored(path, sequential(2, jnp.tanh)), expected)
    assert_same_tree(tk.load(path, {"x": eqx.filter_eval_shape(sequential, 2, jnp.tanh)})["x"], expected)


def test_functions_keep_their_positions_in_a_list_also_for_the_optimizer(path):
    class Stack(eqx.Module):
        layers: list

    def build(seed):
        model = Stack([eqx.nn.Linear(2, 2, key=jax.random.key(seed)), jax.nn.relu, eqx.nn.Dropout(seed / 4)])
        return model, ADAM.init(eqx.filter(model, eqx.is_array))

    tk.save(path, build(1))
    assert_same_tree(tk.load(path, like=eqx.filter_eval_shape(build, 2)), build(1))


def test_a_layer_without_a_bias_is_not_given_one(path):
    tk.save(path, {"x": eqx.nn.Linear(2, 2, key=jax.random.key(1))})
    state = {"x": eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(2))}
    with pytest.raises(tk.MismatchError, match="Unused by the state, 1 key: 'x/bias'"):
        tk.restore(path, state)
    assert tk.warm_start(path, state).unused == ["x/bias"]
    assert state["x"].bias is None


def test_equinox_state_and_shared_layers(path):
    options = {"mode": "batch"} if "mode" in eqx.nn.BatchNorm.__dataclass_fields__ else {}

    def build(seed):
        norm, statistics = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", **options)
        statistics = jax.tree.map(lambda x: x + seed, statistics)
        pair = [eqx.nn.Linear(2, 2, key=jax.random.key(seed + number)) for number in (0, 1)]
        return norm, statistics, eqx.nn.Shared(pair, first_weight, second_weight)

    def first_weight(pair):
        return pair[0].weight

    def second_weight(pair):
        return pair[1].weight

    tk.save(path, build(1))
    back = tk.load(path, like=build(5))
    assert_same_tree(*(jax.tree.leaves(eqx.filter(each, eqx.is_array)) for each in (back, build(1))))
    assert back[2]()[0].weight is back[2]()[1].weight
    counted = back[1].get(back[0].batch_counter) if options else back[1].get(back[0].state_index)[0][0]
    assert counted == 1
