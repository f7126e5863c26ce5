"""Modules, and all else that TensorFlow tracks. They have the children that `tf.train.Checkpoint` finds."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks.tensorflow.attributes import Attributes
from tensorkeep.frameworks.tensorflow.dtypes import spec_of
from tensorkeep.frameworks.tensorflow.tensors import Constant, require_eager
from tensorkeep.frameworks.tensorflow.variables import VARIABLE_VALUE
from tensorkeep.source.tree import Branch, Node, join
from tensorkeep.source.values import SCALARS
from tensorkeep.state import trackable
from tensorkeep.state.containers import Group
from tensorkeep.state.holders import Holder, holder_within, hosts_trackables
from tensorkeep.state.places import CannotStore, Place
from tensorkeep.state.split import replaced_by
from tensorkeep.state.stateful import Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

NOTE = "tensorflow"  # what an export needs; docs/tensorflow-files.md lists its parts
MODULES = "TensorFlow's modules in a walk"

Trackable = tf.__internal__.tracking.Trackable
STATELESS = (tf.data.Dataset, tf.types.experimental.Callable)
"""TensorFlow tracks these only for the sake of a SavedModel."""

_CONTAINERS = (dict, list, tuple)  # TensorFlow's wrappers pass for them
_COUNTER = "save_counter"


class Tracker(Group):
    """Closed. Like TensorFlow, it passes over plain values, and over what has no value beneath it."""

    def __init__(self, target: Any, notes: dict[str, Any] | None = None) -> None:
        super().__init__(target, notes=notes)
        self.is_hollow = False

    def adopt_tracked(self, items: Iterable[tuple[Any, Any]], key: str, walk: Walk) -> dict[Any, Place]:
        """Returns the hollow ones, which it leaves out."""
        hollow: dict[Any, Place] = {}
        for name, item in items:
            if type(item) in SCALARS or isinstance(item, STATELESS):
                continue
            is_object = _is_object(item, walk)
            if is_object or isinstance(item, _CONTAINERS):
                name = self.stored_name(name, walk)
                place = (walk.visit if is_object else partial(_visit_items, walk))(item, join(key, name))
                if isinstance(place, Tracker) and place.is_hollow:
                    hollow[name] = place
                else:
                    self.add(name, place)
        return hollow

    def add(self, name: Any, place: Place) -> None:
        if self.children.setdefault(name, place) is not place:
            raise CannotStore(f"two different children have the name {name!r}. Rename either of them.")

    def note(self, part: str, value: Any) -> None:
        self.notes.setdefault(NOTE, {})[part] = value

    def result(self, builder: Builder) -> Any:
        builder.soon(partial(self.finish, builder))  # not now, since a chain of objects may be long
        return self.target

    def finish(self, builder: Builder) -> None:
        for child in self.children.values():
            builder.result(child)


def _is_object(item: Any, walk: Walk) -> bool:
    if isinstance(item, _CONTAINERS):
        return walk.takes_over(item)
    return isinstance(item, Trackable | trackable.Trackable | trackable.PythonState) or walk.takes_over(item)


def _visit_items(walk: Walk, container: Any, key: str) -> Place:
    """Apart from the walk's own memory, since the same list put in a state has its plain values stored."""
    place: Tracker | None = walk.shared.get((Tracker, id(container)))
    if place is not None:
        return place
    place = walk.shared[Tracker, id(container)] = Tracker(container)
    if isinstance(container, dict):
        place.adopt_tracked(container.items(), key, walk)
    elif fields := getattr(container, "_fields", None):
        place.adopt_tracked([*zip(fields, container, strict=True), *enumerate(container)], key, walk)
    else:
        hollow = place.adopt_tracked(enumerate(container), key, walk)
        if place.children and len(place.children) + len(hollow) == len(container):
            place.kind, place.children = "list", dict(sorted((place.children | hollow).items()))
    place.is_hollow = not place.children
    return place


class ObjectPlace(Tracker):
    keeps_identity = True

    def __init__(self, target: Any) -> None:
        super().__init__(target, {"role": "trackable"})
        self._attributes: Attributes | None = None
        self._guests: Holder | None = None

    def tracked(self) -> dict[str, Any]:
        return dict(tf.train.TrackableView.children(self.target))

    def unfold(self, key: str, walk: Walk) -> None:
        target, tracked = self.target, self.tracked()
        if getattr(type(target), "_tracks_attributes", False):  # an AutoTrackable stores more of its lists
            attributes = vars(target)
            tracked = {
                name: child
                for name, child in tracked.items()
                if not (isinstance(child, _CONTAINERS) and name in attributes)
            }
        own = {name for name in getattr(target, "__dict__", ()) if name.startswith("_self_")} | tracked.keys()
        replaced = replaced_by(getattr(target, "__dict__", {}).values())
        self.adopt_tracked(
            ((name, each) for name, each in tracked.items() if id(each) not in replaced), key, walk
        )
        if hasattr(target, "__dict__") and hosts_trackables(target, own):
            self._guests = holder_within(target, own, key, walk)
            for name, guest in self._guests.children.items():
                self.add(name, guest)
        if (own_values := Attributes(target, saving=walk.saving)).places:
            self._attributes = own_values
            self.note("attributes", own_values.spellings)
            for name, place in own_values.places.items():
                self.add(name, place)
        self.is_hollow = not self.children

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        super().match(stored, key, plan)
        if self._attributes:
            plan.postpone(Order.TENSOR, partial(self._attributes.check, key, plan))

    def finish(self, builder: Builder) -> None:
        super().finish(builder)
        if self._guests:
            builder.result(self._guests)
        if self._attributes:
            self._attributes.hand_over(self, builder)

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == "trackable"

    def copy_into(self, copies: dict[int, Any]) -> None:
        for value in getattr(self.target, "__dict__", {}).values():
            if isinstance(value, tf.distribute.Strategy | tf.compat.v1.distribute.Strategy):
                copies[id(value)] = value  # a copy runs on the same devices

    def check_copy(self) -> None:
        is_resource = isinstance(self.target, tf.saved_model.experimental.TrackableResource)
        if self._attributes and (
            is_resource or isinstance(self.target, tf.data.Iterator | tf.data.NumpyIterator)
        ):
            raise UnsupportedError(
                f"`like` has a {type(self.target).__name__}, which cannot be copied. Use restore()."
            )


class _Counter(Constant):
    """The `save_counter` of a `tf.train.Checkpoint`, which makes it only when it is first used."""

    bookkeeping = True

    def __init__(self, checkpoint: Any) -> None:
        super().__init__(None, spec_of(tf.int64, ()), tf.int64)
        self._checkpoint = checkpoint

    def result(self, builder: Builder) -> Any:
        if self.arrival:
            self._checkpoint.save_counter.assign(self.arrival.tensor())


class CheckpointPlace(ObjectPlace):
    """`Checkpoint(root)` stands for that root, with its other arguments as further children."""

    _root: Place | None = None

    def tracked(self) -> dict[str, Any]:
        view = self.target._saver._graph_view
        if view.root is self.target:
            return super().tracked()
        return {name: child for name, child in view.attached_dependencies if child is not view.root}

    def unfold(self, key: str, walk: Walk) -> None:
        root = self.target._saver._graph_view.root
        if root is self.target:
            super().unfold(key, walk)
        else:
            self._root = walk.visit(root, key)
            self.adopt_tracked(self.tracked().items(), key, walk)
            walk.postpone(partial(walk.postpone, self._adopt_root))  # when even an optimizer is complete
        self.is_hollow = False
        if not walk.saving and self.target._save_counter is None and _COUNTER not in self.children:
            self.children[_COUNTER] = _Counter(self.target)
        elif not walk.saving and _COUNTER in self.children:
            self.children[_COUNTER].bookkeeping = True
        self._own = dict(self.children)

    def _adopt_root(self) -> None:
        if isinstance(self._root, Branch):
            self.children, self.notes = self._root.children | self.children, self._root.notes
        else:
            self.children[VARIABLE_VALUE] = self._root
            self.note("attributes", {VARIABLE_VALUE: [VARIABLE_VALUE, ""]})

    def renews(self, name: Any) -> bool:
        return bool(name == _COUNTER)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if self._root is None:
            return super().match(stored, key, plan)
        plan.offer(self._root, stored, key)
        offered = plan.offered(self, stored, key)
        for name, child in self._own.items():
            plan.offer(child, offered.get(name), join(key, name))
        return None

    def finish(self, builder: Builder) -> None:
        super().finish(builder)
        if self._root is not None:
            builder.result(self._root)

    def check_copy(self) -> None:
        if isinstance(self.target._root, weakref.ref):
            raise UnsupportedError("`like` refers weakly to its root, so it cannot be copied. Use restore().")


def describe_object(target: Any, key: str, walk: Walk, kind: type[ObjectPlace] = ObjectPlace) -> Place:
    require_eager(key)
    place = walk.remember(kind(target))
    if isinstance(target, tf.Module):
        walk.shared.setdefault(MODULES, []).append(target)
    walk.descend(partial(place.unfold, key, walk), key)
    return place
