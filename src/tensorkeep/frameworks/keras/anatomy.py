"""Names what a Keras object holds, by its structure. Keras's own names differ from instance to instance."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.utils.naming import to_snake_case

from tensorkeep.source.values import SCALARS
from tensorkeep.state.places import CannotStore

_OWN_TYPES = (keras.Variable, keras.Layer, keras.Optimizer, keras.Metric, keras.random.SeedGenerator)
_AUTOMATIC_NAME = re.compile(r"variable(_\d+)?")
_TORCH_REGISTRIES = ("_modules", "_parameters", "_buffers")

# Second references to what other attributes hold, and what compile() and fit() make for themselves.
_INTERNAL = re.compile(
    r"_(self_\w+|layers|metrics|seed_generators|(non_)?(trainable_)?variables|torch_params|tracker|functional"
    r"|operations(_by_depth)?|nodes(_by_depth)?|(in|out)bound_nodes|nnx_op_mapping|compiled?_\w+|loss_tracker"
    r"|jax_state|losses(_override)?|optimizer_map|modules|parameters|buffers)|nnx_operations"
)


def attributes_of(owner: Any) -> dict[str, Any]:
    """The same on each backend, though torch keeps modules and parameters apart."""
    attributes = dict(vars(owner))
    for registry in _TORCH_REGISTRIES if keras.backend.backend() == "torch" else ():
        attributes |= attributes.get(registry) or {}
    return attributes


def is_internal(name: str) -> bool:
    return _INTERNAL.fullmatch(name) is not None


def is_own(value: Any) -> bool:
    return isinstance(value, _OWN_TYPES)


def is_graph(owner: Any) -> bool:
    """Whether its layers are known by their positions."""
    return isinstance(owner, keras.Sequential | Functional)


def is_named_by_user(layer: Any) -> bool:
    return not re.fullmatch(rf"{re.escape(to_snake_case(type(layer).__name__))}(_\d+)?", layer.name)


def is_backend_state(value: Any) -> bool:
    """Keras does not list these among a layer's variables, but training may well change them."""
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if tf and isinstance(value, tf.Variable | tf.Module | tf.random.Generator):
        return True
    return bool(torch and isinstance(value, torch.nn.Parameter | torch.nn.Module))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, dict):
        return container.items()
    return enumerate(container) if isinstance(container, list | tuple | set) else ()


def replace_items(container: Any, items: Any) -> None:
    """Past TensorFlow's wrappers, and past the methods of Keras's containers, which would track each item."""
    container = getattr(container, "__wrapped__", container)
    base: Any = next(cls for cls in type(container).__mro__ if not is_of_keras(cls))
    base.clear(container)
    if isinstance(container, dict):
        for name, item in items.items():
            base.__setitem__(container, name, item)
    else:
        (base.extend if isinstance(container, list) else base.update)(container, items)


def is_of_keras(cls: type) -> bool:
    return cls.__module__.startswith("keras.")


def leaves_of(value: Any, is_state: Callable[[Any], bool]) -> Iterator[Any]:
    """The state in an attribute, which may be a container of any depth."""
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if type(item) in SCALARS:
            continue
        if is_state(item):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            items = [each for _, each in items_of(item)]
            if isinstance(item, set) and sum(map(is_state, items)) > 1:
                raise CannotStore("it keeps layers or variables in a set, which has no order. Use a list.")
            waiting += items


def named_parts(owner: Any, is_state: Callable[[Any], bool]) -> dict[str, Any]:
    """The attributes that hold state, without leading underscores: a Dense layer's `_kernel` is `kernel`."""
    parts: dict[str, Any] = {}
    if is_graph(owner):
        parts["layers"] = owner.layers
    attributes = attributes_of(owner)
    for name in sorted(attributes, key=lambda name: (name == "optimizer", name.startswith("_"), name)):
        value = attributes[name]
        if type(value) not in SCALARS and not is_internal(name) and _any(leaves_of(value, is_state)):
            parts[free_name(parts, name.lstrip("_") or name, name)] = value
    return parts


def _any(items: Iterator[Any]) -> bool:
    return any(True for _ in items)


def add_the_rest(parts: dict[str, Any], owner: Any, elsewhere: Container[int] = ()) -> None:
    """Adds what Keras tracks and no attribute holds. `elsewhere` are the ids of what is stored anyway."""
    held = {id(leaf) for leaf in leaves_of(list(parts.values()), is_own)}

    def rest(*registries: str) -> list[Any]:
        tracked = {id(each): each for name in registries for each in vars(owner).get(name, ())}
        return [
            each
            for identity, each in tracked.items()
            if identity not in held and identity not in elsewhere
            if not isinstance(each, keras.layers.InputLayer)
        ]

    is_optimizer = isinstance(owner, keras.Optimizer)  # whose `_trainable_variables` are the model's
    variables = rest("_variables") if is_optimizer else rest(*_VARIABLE_REGISTRIES)
    counts = Counter(variable.name for variable in variables)
    unnamed = []
    for variable in variables:
        if counts[variable.name] > 1 or variable.name in parts or _AUTOMATIC_NAME.fullmatch(variable.name):
            unnamed.append(variable)
        else:
            parts[variable.name] = variable
    for name, items in (("variables", unnamed), ("layers", rest("_layers", "_metrics", "_seed_generators"))):
        if items:
            parts[free_name(parts, name)] = items


_VARIABLE_REGISTRIES = ("_trainable_variables", "_non_trainable_variables", "_variables")


def free_name(taken: Container[str], *choices: str) -> str:
    name = next((name for name in choices if name not in taken), choices[-1])
    while name in taken:
        name = f"_{name}"
    return name


def slots_of(optimizer: Any) -> list[dict[str, Any]]:
    """For each of its variables the slots, by name."""
    members = list(optimizer._trainable_variables)
    slots: list[dict[str, Any]] = [{} for _ in members]
    names: set[str] = set()
    for attribute, value in sorted(attributes_of(optimizer).items()):
        if is_internal(attribute) or not isinstance(value, list | tuple) or len(value) != len(members):
            continue
        filled = [(at, slot) for at, slot in enumerate(value) if slot is not None]
        if filled and all(isinstance(slot, keras.Variable) for _, slot in filled):
            endings = {_ending(slot, members[at]) for at, slot in filled}
            ending = endings.pop() if len(endings) == 1 else None
            name = free_name(names, ending or attribute.lstrip("_"), attribute)
            names.add(name)
            for at, slot in filled:
                slots[at][name] = slot
    _add_by_name(optimizer, members, slots)
    return slots


def _add_by_name(optimizer: Any, members: list[Any], slots: list[dict[str, Any]]) -> None:
    """For an optimizer that keeps its slots in some other way than in lists beside its variables."""
    known = {id(slot) for each in slots for slot in each.values()}
    positions: dict[str, list[int]] = {}
    for at, member in enumerate(members):
        positions.setdefault(_prefix(member), []).append(at)
    for slot in optimizer._variables:
        cuts = [] if id(slot) in known else [match.end() for match in re.finditer("_", slot.name)]
        owners = [
            (at, slot.name[cut:])
            for cut in cuts
            for at in positions.get(slot.name[:cut], ())
            if slot.name[cut:] not in slots[at] and tuple(slot.shape) == tuple(members[at].shape)
        ]
        if owners:
            at, name = min(owners, key=lambda owner: (len(owner[1]), owner[0]))
            slots[at][name] = slot


def _prefix(variable: Any) -> str:
    """How the names of its slots begin."""
    return re.sub("[/:]", "_", variable.path if hasattr(variable, "path") else str(variable.name)) + "_"


def _ending(slot: Any, variable: Any) -> str | None:
    prefix: str = _prefix(variable)
    return slot.name[len(prefix) :] if slot.name.startswith(prefix) else None
