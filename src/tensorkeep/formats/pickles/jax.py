"""Rules that convert the pickled arrays and containers of JAX, Flax, Haiku and Optax."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorkeep.formats.pickles.inert import Instance, Unfamiliar, expect, is_mapping, pairs_of
from tensorkeep.tree.entry import Buffer, Spec
from tensorkeep.tree.nodes import Branch, Node

if TYPE_CHECKING:
    from tensorkeep.formats.pickles.converter import Converter

_KEY_IMPLS = {"fry": "threefry2x32", "rbg": "rbg", "urbg": "unsafe_rbg"}  # by the tag that each has

# A named tuple is pickled without the names of its fields. Any other still restores, by position.
_OPTAX_FIELDS = {
    **dict.fromkeys(["ScaleByAdamState", "ScaleByBeliefState", "ScaleByNovogradState"], "count mu nu"),
    "ScaleByAmsgradState": "count mu nu nu_max",
    "ScaleByAdaDeltaState": "e_g e_x",
    "ScaleByLionState": "count mu",
    "ScaleByRmsState": "nu",
    "ScaleByRssState": "sum_of_squares",
    "ScaleByScheduleState": "count",
    "FactoredState": "count v_row v_col v",
    "TraceState": "trace",
    "EmaState": "count ema",
    "MaskedState": "inner_state",
    **dict.fromkeys(["MultiTransformState", "PartitionState"], "inner_states"),
    "MultiStepsState": "mini_step gradient_step inner_opt_state acc_grads skip_state",
    "ApplyIfFiniteState": "notfinite_count last_finite total_notfinite inner_state",
    "InjectHyperparamsState": "count hyperparams inner_state",
    "InjectStatefulHyperparamsState": "count hyperparams hyperparams_states inner_state",
}


def _with_traits(tensor: Node, **traits: Any) -> Node:
    if not isinstance(tensor, Buffer):
        raise Unfamiliar
    return Buffer(Spec(tensor.dtype, tensor.shape, {"framework": "jax", **traits}), tensor.data)


def _array(converter: Converter, call: Instance) -> Node:
    """Converts an array, which is pickled as the parts of a NumPy array's pickle and its own attributes."""
    if len(call.args) < 4 or not (attributes := converter.attributes(call.args[3])):
        raise Unfamiliar
    host = Instance(call.args[0], expect(call.args[1], tuple))
    host.state = call.args[2]
    is_weak = attributes.get("weak_type") is True
    return _with_traits(converter.node(host), **({"weak_type": True} if is_weak else {}))


def _key(converter: Converter, call: Instance) -> Node:
    """Converts a typed random key to its data."""
    attributes = converter.attributes(call.state) or {}
    impl = attributes.get("_impl", attributes.get("impl"))
    tag = impl.args[-1] if type(impl) is Instance and impl.args else None
    if type(tag) is not str or tag not in _KEY_IMPLS:
        raise Unfamiliar
    return _with_traits(converter.node(attributes.get("_base_array")), key_impl=_KEY_IMPLS[tag])


def _mapping(converter: Converter, call: Instance) -> Node:
    """Converts an immutable mapping to the dict that it wraps."""
    attributes = converter.attributes(call.state) or {}
    inner: Any = call.args[0] if call.args else attributes.get("_mapping", attributes.get("_dict"))
    if not is_mapping(inner):
        raise Unfamiliar
    return converter.adopt(converter.remember(call, Branch("dict", {})), pairs_of(inner))


def other(converter: Converter, call: Instance) -> Node | None:
    """Converts a state of Optax or a variable of Flax, whose classes are many. Gives `None` for the rest."""
    module, _, name = call.name.partition(":")
    if module.startswith("optax.") and call.state is None:
        fields = _OPTAX_FIELDS.get(name, "").split()
        if len(fields) != len(call.args):
            return converter.adopt_items(Branch("tuple", {}, {"class": call.name}), call.args)
        return converter.adopt(Branch("dict", {}), zip(fields, call.args, strict=True))
    # A wrapper adds nothing to its value's key. Users derive their own variables, so attributes tell those.
    attributes = (converter.attributes(call.state) or {}) if is_mapping(call.state) else {}
    if "_var_metadata" in attributes or module.startswith(
        ("flax.nnx.variable", "flax.core.meta", "flax.linen.spmd")
    ):
        for held in ("_raw_value", "raw_value", "value"):
            if held in attributes:
                return converter.remember(call, converter.node(attributes[held]))
    return None


NODES: dict[str, Callable[[Any, Instance], Node]] = {
    "jax._src.array:_reconstruct_array": _array,
    "jax._src.device_array:reconstruct_device_array": _array,
    **dict.fromkeys(
        [
            "jax._src.random.prng:PRNGKeyArray",
            "jax._src.prng:PRNGKeyArray",
            "jax._src.prng:PRNGKeyArrayImpl",
        ],
        _key,
    ),
    **dict.fromkeys(
        [
            "flax.core.frozen_dict:FrozenDict",
            "flax.nnx.statelib:State",
            *(f"haiku._src.data_structures:{name}" for name in ("FlatMap", "FlatMapping", "frozendict")),
        ],
        _mapping,
    ),
}
