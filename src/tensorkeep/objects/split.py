"""One value that is stored as several tensors."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.contract.places import Builder, CannotStore, CannotStoreYet, Order, Place, Plan, Walk
from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.objects.trackable import Trackable
from tensorkeep.tree.dtypes import DType, as_dtype
from tensorkeep.tree.entry import Entry, Spec, Tensor
from tensorkeep.tree.nodes import Node, describe

Exchange = Callable[[dict[str, Any]], object]


def split_dependency(
    component_names: Sequence[str],
    component_dtypes: Sequence[Any],
    fill_save_buffer_fn: Exchange,
    consume_restore_buffer_fn: Exchange,
    *,
    replaces: Any = None,
) -> dict[str, Trackable]:
    """Stores one value as several tensors, such as a fused kernel as its parts.

    Args:
        component_names: The names of the parts.
        component_dtypes: The dtype of each.
        fill_save_buffer_fn: Is given an empty dict once for each save, and puts a tensor of any framework
            under each name.
        consume_restore_buffer_fn: Is given a dict of NumPy arrays by name, once for each restore that has
            them all.
        replaces: The tensor that the parts make up, if its holder would otherwise store it too.

    Returns:
        A trackable for each name. Track every one of them, or put them all in the state.

    Raises:
        ValueError: The names repeat, or there are not as many dtypes.

    Example:
        >>> fused = np.arange(4.0)
        >>> def fill(buffer):
        ...     buffer["q"], buffer["k"] = np.split(fused, 2)
        >>> def consume(parts):
        ...     fused[:] = np.concatenate([parts["q"], parts["k"]])
        >>> tk.save("ckpt", tk.split_dependency(["q", "k"], ["float64"] * 2, fill, consume))
        >>> tk.load("ckpt")["k"].tolist()
        [2.0, 3.0]
    """
    names, dtypes = list(component_names), list(component_dtypes)
    if isinstance(component_names, str) or not all(type(name) is str and name for name in names):
        raise TypeError(f"component_names must be a list of names, not {component_names!r}.")
    if not names or len(set(names)) != len(names):
        raise ValueError(f"component_names must be one or more different names, not {names}.")
    if len(dtypes) != len(names):
        raise ValueError(f"There are {len(names)} component_names, but {len(dtypes)} component_dtypes.")
    if not callable(fill_save_buffer_fn) or not callable(consume_restore_buffer_fn):
        raise TypeError("fill_save_buffer_fn and consume_restore_buffer_fn must be functions.")
    split = _Split(
        dict(zip(names, map(as_dtype, dtypes), strict=True)),
        fill_save_buffer_fn,
        consume_restore_buffer_fn,
        replaces,
    )
    return {name: Component(split, name) for name in names}


class _Split:
    def __init__(self, dtypes: dict[str, DType], fill: Exchange, consume: Exchange, replaces: Any) -> None:
        self.dtypes = dtypes
        self.fill = fill
        self.consume = consume
        self.replaces = replaces


class Component(Trackable):
    """One part of a split dependency, as the user tracks it."""

    def __init__(self, split: _Split, name: str) -> None:
        self.split = split
        self.name = name

    def __repr__(self) -> str:
        return f"<component {self.name!r} of a split dependency>"


def replaced_by(values: Iterable[Any]) -> set[int]:
    """Returns the `id` of each tensor that components among these values, or in their dicts, replace."""
    return {
        id(item.split.replaces)
        for value in values
        for item in (value.values() if isinstance(value, dict) else (value,))
        if type(item) is Component and item.split.replaces is not None
    }


class _Saving:
    """One split in one save. It calls the fill function, and checks that every component is tracked."""

    def __init__(self, split: _Split, key: str, walk: Walk) -> None:
        self.buffer: dict[str, Any] = {}
        self.untracked = dict.fromkeys(split.dtypes)
        split.fill(self.buffer)
        if unfilled := [name for name in split.dtypes if self.buffer.get(name) is None]:
            raise CannotStoreYet(
                f"its fill function left {first_few(unfilled)} unfilled. Put a tensor there."
            )
        if unknown := [name for name in self.buffer if name not in split.dtypes]:
            raise CannotStore(
                f"its fill function also gave {first_few(unknown)}, which is no component. Give only those "
                "in component_names."
            )
        walk.postpone(partial(self._refuse_parts, key))

    def _refuse_parts(self, key: str) -> None:
        if self.untracked:
            raise UnsupportedError(
                f"Cannot store {key!r} without {first_few(list(self.untracked))} of the same split "
                "dependency, since the split could not be restored. Track every component."
            )


def describe_component(component: Component, key: str, walk: Walk) -> Place:
    """Makes a component's place. In a save, that is the place of the tensor that the fill function gave."""
    split, name = component.split, component.name
    if not walk.saving:
        walk.shared.setdefault(split, set()).add(name)
        return walk.remember(_ComponentPlace(component))
    saving = walk.shared.get(split) or walk.shared.setdefault(split, _Saving(split, key, walk))
    saving.untracked.pop(name, None)
    if isinstance(saving.buffer[name], np.generic | bool | int | float | complex):
        saving.buffer[name] = np.asarray(saving.buffer[name])
    place = walk.visit(saving.buffer[name], key)
    if not isinstance(place, Tensor) or not place.spec.same_elements(Spec(split.dtypes[name], ())):
        given = place.spec if isinstance(place, Tensor) else f"a {type(place.target).__name__}"
        raise CannotStore(
            f"it is declared as {split.dtypes[name]}, but its fill function gave {given}. Make it agree with "
            "component_dtypes."
        )
    return place


class _Restoring:
    """One split in one plan. Nothing is kept for a later one, so two checkpoints cannot be mixed."""

    def __init__(self, split: _Split) -> None:
        self.split = split
        self.offers: dict[str, tuple[Place, Tensor, str]] = {}

    def decide(self, plan: Plan) -> None:
        """Plans to read all components, or none if one is lacking."""
        split, offers = self.split, self.offers
        keys = [key for _, _, key in offers.values()]
        if lacking := [name for name in split.dtypes if name not in offers]:
            for place, _, _ in offers.values():
                plan.assign(place, None)
            if plan.is_partial:
                plan.needs_whole_state()
            plan.messages.remarks.append(
                f"{first_few(keys)} cannot be restored without {first_few(lacking)}."
            )
            # No other key would be reported as missing.
            if not plan.live.shared[split].issuperset(lacking) or plan.has_skips():
                plan.report_missing(*keys)
            return
        count = sum(math.prod(stored.shape) for _, stored, _ in offers.values())
        shape = getattr(split.replaces, "shape", None)
        if shape is not None and count != math.prod(shape):
            plan.mismatch(keys[0], f"its split has {count} stored elements, and replaces {math.prod(shape)}")
        for place, stored, key in offers.values():
            plan.read_array(place, stored, key)


class _ComponentPlace(Entry, Place):
    __slots__ = ("target",)
    keeps_identity = waits_for_others = True

    def __init__(self, target: Component) -> None:
        self.target = target

    @property
    def is_tensor(self) -> bool:
        return True

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        dtype = self.target.split.dtypes[self.target.name]
        if not isinstance(stored, Tensor) or not stored.spec.same_elements(Spec(dtype, ())):
            return plan.mismatch(key, f"{describe(stored)} is stored, but the component is of {dtype}")
        restoring: _Restoring = plan.shared.setdefault(self.target.split, _Restoring(self.target.split))
        if not restoring.offers:
            plan.postpone(Order.TENSOR, partial(restoring.decide, plan))
        restoring.offers[self.target.name] = (self, stored, key)
        plan.count_as_match()
        return None

    def result(self, builder: Builder) -> Any:
        split = self.target.split
        if self in builder.plan.taken and self.target.name == next(iter(split.dtypes)):
            offers = builder.plan.shared[split].offers
            arrays = {name: builder.array(offers[name][0]) for name in split.dtypes}
            builder.later(Order.TENSOR, self, partial(split.consume, arrays))
        return self.target

    def check_copy(self) -> None:
        if isinstance(self.target.split.consume, types.FunctionType):
            raise UnsupportedError(
                "`like` has a split dependency whose consume function would still fill the original. "
                "Make that function a method, or use restore()."
            )
