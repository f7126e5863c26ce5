"""The places of modules and other tracked objects, with the children that `tf.train.Checkpoint` finds."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import tensorflow as tf

from tensorkeep.contract.places import Builder, Order, Place, Plan, Walk
from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks.parts import Parts
from tensorkeep.frameworks.plain_objects import adopt_plain_objects, after_plain_objects
from tensorkeep.frameworks.tensorflow import private
from tensorkeep.frameworks.tensorflow.attributes import Attributes
from tensorkeep.frameworks.tensorflow.dtypes import spec_of
from tensorkeep.frameworks.tensorflow.tensors import ConstantPlace, require_eager
from tensorkeep.frameworks.tensorflow.variables import VARIABLE_VALUE
from tensorkeep.objects import trackable
from tensorkeep.objects.holders import Holder, holder_within, hosts_trackables
from tensorkeep.objects.split import replaced_by
from tensorkeep.objects.trackable import tracks_attributes
from tensorkeep.tree import roles
from tensorkeep.tree.nodes import Branch, Node, join, role_of
from tensorkeep.tree.values import SCALARS

NOTE = "tensorflow"  # the note with what an export needs; docs/guide/tensorflow-files.md lists its parts
MODULES = "TensorFlow's modules in a walk"

STATELESS = (tf.data.Dataset, tf.types.experimental.Callable)
"""TensorFlow tracks these only for the sake of a SavedModel."""

_CONTAINERS = (dict, list, tuple)  # TensorFlow's wrappers count as instances of these.
_COUNTER = "save_counter"


class Tracker(Parts):
    """The closed place of a tracked object or container.

    Like TensorFlow, it leaves out plain values, and children that have no value beneath them.
    """

    def __init__(self, target: Any, notes: dict[str, Any] | None = None) -> None:
        super().__init__(target, notes=notes)
        self.is_hollow = False
        """Whether there is no value beneath it, so that its holder leaves it out."""

    def adopt_tracked(self, items: Iterable[tuple[Any, Any]], key: str, walk: Walk) -> dict[Any, Place]:
        """Visits the named items and adds them as children. Leaves out the hollow ones, and returns them."""
        hollow: dict[Any, Place] = {}
        for name, item in items:
            if type(item) in SCALARS or isinstance(item, STATELESS):
                continue
            is_object = _is_object(item, walk)
            if is_object or isinstance(item, _CONTAINERS):
                name = self.stored_name(name, walk)
                item_key = join(key, name)
                place = walk.visit(item, item_key) if is_object else _visit_items(walk, item, item_key)
                if isinstance(place, Tracker) and place.is_hollow:
                    hollow[name] = place
                else:
                    self.add(name, place)
        return hollow

    def note(self, part: str, value: Any) -> None:
        """Sets one part of the note that an export to TensorFlow's format reads."""
        self.notes.setdefault(NOTE, {})[part] = value

    def result(self, builder: Builder) -> Any:
        # A chain of objects may be too long for the stack, so the children are done later.
        builder.soon(partial(self.finish, builder))
        return self.target

    def finish(self, builder: Builder) -> None:
        """Fills the children. Subclasses add what their object needs after that."""
        super().result(builder)


def _is_object(item: Any, walk: Walk) -> bool:
    """Says whether the item is visited by the walk, rather than looked into as a container or left out."""
    if isinstance(item, _CONTAINERS):
        return walk.takes_over(item)
    return isinstance(
        item, private.Trackable | trackable.Trackable | trackable.PythonState
    ) or walk.takes_over(item)


def _visit_items(walk: Walk, container: Any, key: str) -> Place:
    """Returns the place of a tracked container.

    The walk does not remember it, since the same list put directly in a state has its plain values stored.
    """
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
    """The place of a tracked object, such as a `tf.Module`."""

    keeps_identity = True

    def __init__(self, target: Any) -> None:
        super().__init__(target, {"role": roles.TRACKABLE})
        self._attributes: Attributes | None = None
        self._trackables: Holder | None = None

    def tracked(self) -> dict[str, Any]:
        """Returns, by name, the children that TensorFlow tracks."""
        return dict(tf.train.TrackableView.children(self.target))

    def unfold(self, key: str, walk: Walk) -> None:
        """Visits the tracked children, our own trackables, the tensors that it saves, and plain objects."""
        target, tracked = self.target, self.tracked()
        # Our `AutoTrackable` stores more of its containers than TensorFlow does, so they are left to it.
        if tracks_attributes(target):
            attributes = vars(target)
            tracked = {
                name: child
                for name, child in tracked.items()
                if not (isinstance(child, _CONTAINERS) and name in attributes)
            }
        own = {
            name for name in getattr(target, "__dict__", ()) if private.is_bookkeeping(name)
        } | tracked.keys()
        replaced = replaced_by(getattr(target, "__dict__", {}).values())
        self.adopt_tracked(
            ((name, each) for name, each in tracked.items() if id(each) not in replaced), key, walk
        )
        if hasattr(target, "__dict__") and hosts_trackables(target, own):
            self._trackables = holder_within(self, target, own, key, walk)
            for name, child in self._trackables.children.items():
                self.add(name, child)
        if (own_values := Attributes(target, saving=walk.saving)).places:
            self._attributes = own_values
            self.note("attributes", own_values.spellings)
            for name, place in own_values.places.items():
                self.add(name, place)
        may_hold = isinstance(target, tf.Module) and adopt_plain_objects(
            self, _own_attributes(target), key, walk
        )
        self.is_hollow = not self.children and not may_hold

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        super().match(stored, key, plan)
        if self._attributes:
            plan.postpone(Order.TENSOR, partial(self._attributes.check, key, plan))

    def finish(self, builder: Builder) -> None:
        super().finish(builder)
        if self._trackables:
            builder.result(self._trackables)
        if self._attributes:
            self._attributes.hand_over(self, builder)

    def stands_for(self, stored: Node) -> bool:
        return role_of(stored) == roles.TRACKABLE

    def copy_into(self, copies: dict[int, Any]) -> None:
        for value in getattr(self.target, "__dict__", {}).values():
            if isinstance(value, tf.distribute.Strategy | tf.compat.v1.distribute.Strategy):
                copies[id(value)] = value  # The copy is to run on the same devices.

    def check_copy(self) -> None:
        is_resource = isinstance(self.target, tf.saved_model.experimental.TrackableResource)
        is_iterator = isinstance(self.target, tf.data.Iterator | tf.data.NumpyIterator)
        if self._attributes and (is_resource or is_iterator):
            raise UnsupportedError(
                f"`like` has a {type(self.target).__name__}, which cannot be copied. Use restore()."
            )


def _own_attributes(module: Any) -> dict[str, Any]:
    """Returns a module's attributes, without the bookkeeping in which TensorFlow has them a second time."""
    return {name: value for name, value in vars(module).items() if not private.is_bookkeeping(name)}


class _Counter(ConstantPlace):
    """The `save_counter` of a `tf.train.Checkpoint`, which makes it only when it is first used."""

    bookkeeping = True

    def __init__(self, checkpoint: Any) -> None:
        super().__init__(None, spec_of(tf.int64, ()), tf.int64)
        self._checkpoint = checkpoint

    def result(self, builder: Builder) -> Any:
        if self.incoming:
            self._checkpoint.save_counter.assign(self.incoming.tensor())


class CheckpointPlace(ObjectPlace):
    """The place of a `tf.train.Checkpoint`.

    `Checkpoint(root)` stands for that root, with its other arguments as further children.
    """

    _root: Place | None = None

    def tracked(self) -> dict[str, Any]:
        if private.root_of(self.target) is self.target:
            return super().tracked()
        return private.children_beside_root(self.target)

    def unfold(self, key: str, walk: Walk) -> None:
        root = private.root_of(self.target)
        if root is self.target:
            super().unfold(key, walk)
        else:
            self._root = walk.visit(root, key)
            self.adopt_tracked(self.tracked().items(), key, walk)
            # The root is complete only after two rounds, if it is an optimizer.
            walk.postpone(partial(walk.postpone, self._adopt_root))
            after_plain_objects(walk, self._adopt_root)
        self.is_hollow = False
        if not walk.saving and not private.has_save_counter(self.target) and _COUNTER not in self.children:
            self.children[_COUNTER] = _Counter(self.target)
        elif not walk.saving and _COUNTER in self.children:
            self.children[_COUNTER].bookkeeping = True
        self._own = dict(self.children)

    def _adopt_root(self) -> None:
        """Takes the root's children and notes as its own."""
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
        if private.has_weak_root(self.target):
            raise UnsupportedError("`like` refers weakly to its root, so it cannot be copied. Use restore().")


def describe_object(target: Any, key: str, walk: Walk, kind: type[ObjectPlace] = ObjectPlace) -> Place:
    """Returns the place of a tracked object, which is of the class `kind`."""
    require_eager(key)
    place = walk.remember(kind(target))
    if isinstance(target, tf.Module):
        walk.shared.setdefault(MODULES, []).append(target)
    walk.descend(partial(place.unfold, key, walk), key)
    return place
