"""The tensors that an object saves by itself: a table's keys, an iterator's position, a `PythonState`'s text.

TensorFlow calls them the object's attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from tensorkeep.contract.places import Builder, CannotStore, Order, Place, Plan
from tensorkeep.errors import first_few
from tensorkeep.frameworks.tensorflow import private, variants
from tensorkeep.frameworks.tensorflow.dtypes import spec_of
from tensorkeep.frameworks.tensorflow.tensors import ConstantPlace
from tensorkeep.tree.entry import Buffer, Sink, Spec, Tensor
from tensorkeep.tree.nodes import join

_ITERATORS = (tf.data.Iterator, tf.data.NumpyIterator)
_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


class _Snapshot(ConstantPlace):
    """A tensor that an object has given as its state at this moment."""

    is_immutable = False  # The tensor is immutable, but the object that gave it is not.


class _Attribute(_Snapshot):
    """An ordinary tensor, which takes any shape that its object may accept.

    For a table, `row` is the shape that each item must have.
    """

    def __init__(self, tensor: Any, row: tuple[int, ...] | None) -> None:
        super().__init__(tensor, spec_of(tensor.dtype, tuple(tensor.shape)), tensor.dtype, tensor)
        self._row = row

    def accepts(self, spec: Spec) -> bool:
        return spec.same_elements(self.spec) and (self._row is None or spec.shape[1:] == self._row)


class _Variant(_Snapshot):
    """A variant tensor, held as its encoded bytes."""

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
    """The places of all the tensors that one object saves by itself.

    They go back to the object in one call, so a restore must have all of them or none.
    """

    def __init__(self, owner: Any, *, saving: bool) -> None:
        self.places: dict[str, Place] = {}
        self.spellings: dict[str, list[str]] = {}
        """For each place, the attribute and the suffix that make its key in TensorFlow's files."""
        self._owner = owner
        self._saving = saving
        self._calls: list[Callable[[dict[str, Any]], object]] = []
        if saver := private.saver_name(owner):
            raise CannotStore(f"TensorFlow's saver {saver!r} writes it. Give it one with register_saver().")
        try:
            if private.serializes_itself(owner):
                self._add_serialized()
            else:
                for name, saveable in private.saveables_of(owner).items():
                    self._add_saveable(name, saveable)
        except tf.errors.OpError as error:
            advice = (
                "Use stateless operations in its dataset, and no Python function or generator. Or else "
                "store tk.ResumableLoader(dataset), which replays the epoch"
            )
            raise CannotStore(
                f"TensorFlow cannot give its state ({error.message:.300}). "
                f"{advice if isinstance(owner, _ITERATORS) else 'Leave it out'}."
            ) from None

    def _add_serialized(self) -> None:
        """Adds the tensors of an object that serializes itself."""
        owner = self._owner
        legacy_name = private.legacy_name(owner)
        # A restore needs only the name, and a shuffle buffer is costly to serialize.
        if isinstance(owner, _ITERATORS) and not self._saving:
            tensors = {private.ITERATOR_STATE: None}
        else:
            tensors = private.serialize(owner)
        names = {}
        for name, tensor in tensors.items():
            escaped = private.escape_local_name(name)
            if legacy_name:
                names[name] = self._add(legacy_name + escaped, tensor, legacy_name, escaped)
            else:
                names[name] = self._add(name, tensor, escaped, "")
        if isinstance(owner, tf.train.experimental.PythonState):
            self._calls.append(lambda values: owner.deserialize(values["py_state"].numpy()))
        else:
            self._calls.append(
                lambda values: private.deserialize(owner, {old: values[new] for old, new in names.items()})
            )

    def _add_saveable(self, attribute: str, saveable: Any) -> None:
        """Adds the tensors of a `SaveableObject`, which is TensorFlow's older protocol."""
        if not hasattr(saveable, "specs") or any(spec.slice_spec for spec in saveable.specs):
            raise CannotStore(f"it saves {attribute!r} in slices. Name its class in register_type().")
        names = [
            self._add(spec.name, spec.tensor, attribute, spec.name.removeprefix(attribute))
            for spec in saveable.specs
        ]
        self._calls.append(lambda values: saveable.restore([values[name] for name in names], None))

    def _add(self, name: str, tensor: Any, attribute: str, suffix: str) -> str:
        """Makes the place for one tensor, and returns its name."""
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
        """Reports a mismatch if only some tensors are stored, or a table's keys and values do not pair up."""
        taken = {name: plan.taken[place] for name, place in self.places.items() if place in plan.taken}
        lengths = {node.shape[:1] for node in taken.values() if isinstance(node, Tensor)}
        for name in taken:
            if lacking := [other for other in self.places if other not in taken]:
                plan.mismatch(join(key, name), f"it cannot be restored without {first_few(lacking)}")
            elif isinstance(self._owner, _TABLES) and len(lengths) > 1:
                plan.mismatch(join(key, name), "the table is stored with unequal numbers of keys and values")

    def hand_over(self, holder: Place, builder: Builder) -> None:
        """Arranges to give the object its restored tensors, if the plan has any for it."""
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
