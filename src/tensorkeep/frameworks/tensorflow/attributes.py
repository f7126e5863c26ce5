"""What an object saves by itself: a table's keys, an iterator's position, a `PythonState`'s text."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.python.checkpoint import saveable_compat
from tensorflow.python.saved_model import registration
from tensorflow.python.trackable.trackable_utils import escape_local_name
from tensorflow.python.training.saving import saveable_object_util

from tensorkeep.errors import first_few
from tensorkeep.frameworks.tensorflow import variants
from tensorkeep.frameworks.tensorflow.dtypes import spec_of
from tensorkeep.frameworks.tensorflow.tensors import Constant
from tensorkeep.source.entry import Buffer, Sink, Spec, Tensor
from tensorkeep.source.tree import join
from tensorkeep.state.places import CannotStore, Place
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan

_ITERATORS = (tf.data.Iterator, tf.data.NumpyIterator)
_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


class _Snapshot(Constant):
    is_immutable = False  # since its object is not


class _Attribute(_Snapshot):
    """The object decides which shapes it takes. `row` is the shape of one item, if the rest is known."""

    def __init__(self, tensor: Any, row: tuple[int, ...] | None) -> None:
        super().__init__(tensor, spec_of(tensor.dtype, tuple(tensor.shape)), tensor.dtype, tensor)
        self._row = row

    def accepts(self, spec: Spec) -> bool:
        return spec.same_elements(self.spec) and (self._row is None or spec.shape[1:] == self._row)


class _Variant(_Snapshot):
    def __init__(self, tensor: Any = None) -> None:
        self._encoded = Buffer.empty(variants.spec_of(), 0) if tensor is None else variants.encode(tensor)
        super().__init__(None, self._encoded.spec, tf.variant)

    def memory(self) -> memoryview:
        return self._encoded.data

    def accepts(self, spec: Spec) -> bool:
        return spec.same_elements(self.spec)

    def prepare(self, stored: Tensor) -> Sink:
        self._encoded = Buffer.empty(stored.spec, stored.nbytes)
        return self._encoded

    def result(self, builder: Builder) -> Any:
        return self._encoded


class Attributes:
    """They go back to their object all in one call, so a restore must have all or none."""

    def __init__(self, owner: Any, *, saving: bool) -> None:
        self.places: dict[str, Place] = {}
        self.spellings: dict[str, list[str]] = {}
        """For each, the attribute and the end of the key under which TensorFlow's files have it."""
        self._owner = owner
        self._saving = saving
        self._calls: list[Callable[[dict[str, Any]], object]] = []
        if saver := registration.get_registered_saver_name(owner):
            raise CannotStore(f"TensorFlow's saver {saver!r} writes it. Give it one with register_saver().")
        try:
            if saveable_object_util.trackable_has_serialize_to_tensor(owner):
                self._add_serialized()
            else:
                for name, factory in owner._gather_saveables_for_checkpoint().items():
                    self._add_saveable(name, factory(name=name) if callable(factory) else factory)
        except tf.errors.OpError as error:
            advice = "Use stateless operations in its dataset, or set its experimental_external_state_policy"
            raise CannotStore(
                f"TensorFlow cannot give its state ({error.message:.300}). "
                f"{advice if isinstance(owner, _ITERATORS) else 'Leave it out'}."
            ) from None

    def _add_serialized(self) -> None:
        owner = self._owner
        legacy_name = saveable_compat.get_saveable_name(owner)
        if isinstance(owner, _ITERATORS) and not self._saving:  # a shuffle buffer is costly to write out
            tensors = {"_STATE": None}
        else:
            tensors = owner._serialize_to_tensors()
        names = {}
        for name, tensor in tensors.items():
            spelling = (
                (legacy_name, escape_local_name(name)) if legacy_name else (escape_local_name(name), "")
            )
            names[name] = self._add("".join(spelling) if legacy_name else name, tensor, *spelling)
        if isinstance(owner, tf.train.experimental.PythonState):
            self._calls.append(lambda values: owner.deserialize(values["py_state"].numpy()))
        else:
            self._calls.append(
                lambda values: owner._restore_from_tensors({old: values[new] for old, new in names.items()})
            )

    def _add_saveable(self, attribute: str, saveable: Any) -> None:
        """The older protocol."""
        if isinstance(saveable, tf.Variable):
            saveable = next(saveable_object_util.saveable_objects_for_op(saveable, attribute))
        if not hasattr(saveable, "specs") or any(spec.slice_spec for spec in saveable.specs):
            raise CannotStore(f"it saves {attribute!r} in slices. Name its class in register_type().")
        names = [
            self._add(spec.name, spec.tensor, attribute, spec.name.removeprefix(attribute))
            for spec in saveable.specs
        ]
        self._calls.append(lambda values: saveable.restore([values[name] for name in names], None))

    def _add(self, name: str, tensor: Any, attribute: str, suffix: str) -> str:
        if isinstance(tensor, dict):
            raise CannotStore(f"it saves {name!r} in slices. Name its class in register_type().")
        if tensor is not None:
            tensor = tf.convert_to_tensor(tensor() if callable(tensor) else getattr(tensor, "tensor", tensor))
        if tensor is None or tensor.dtype == tf.variant:
            self.places[name] = _Variant(tensor if self._saving else None)
        else:
            self.places[name] = _Attribute(tensor, self._row_of(tensor))
        self.spellings[name] = [attribute, suffix]
        return name

    def _row_of(self, tensor: Any) -> tuple[int, ...] | None:
        return tuple(tensor.shape[1:]) if isinstance(self._owner, _TABLES) else None

    def check(self, key: str, plan: Plan) -> None:
        taken = {name: plan.taken[place] for name, place in self.places.items() if place in plan.taken}
        lengths = {node.shape[:1] for node in taken.values() if isinstance(node, Tensor)}
        for name in taken:
            if lacking := [other for other in self.places if other not in taken]:
                plan.mismatch(join(key, name), f"it cannot be restored without {first_few(lacking)}")
            elif isinstance(self._owner, _TABLES) and len(lengths) > 1:
                plan.mismatch(join(key, name), "the table is stored with unequal numbers of keys and values")

    def hand_over(self, holder: Place, builder: Builder) -> None:
        if any(place in builder.plan.taken for place in self.places.values()):
            values = {name: builder.result(place) for name, place in self.places.items()}
            order = Order.LOADER if isinstance(self._owner, _ITERATORS) else Order.OBJECT
            builder.later(order, holder, partial(self._load, values))

    def _load(self, values: dict[str, Any]) -> None:
        tensors = {
            name: variants.decode(each) if isinstance(each, Buffer) else each for name, each in values.items()
        }
        for call in self._calls:
            call(tensors)
