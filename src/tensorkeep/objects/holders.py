"""The places of trackables and of `PythonState`."""

from __future__ import annotations

from collections import deque
from collections.abc import Set
from functools import partial
from typing import Any

from tensorkeep.contract.places import Builder, CannotStore, Order, Place, Plan, Walk
from tensorkeep.objects import extras, registry
from tensorkeep.objects.attributes import holds_state, mark_placeholders
from tensorkeep.objects.containers import Group, items_of
from tensorkeep.objects.split import replaced_by
from tensorkeep.objects.trackable import (
    TRACKED,
    PythonState,
    Trackable,
    attributes_of,
    bookkeeping_names,
    hidden_among,
    rebind,
    tracks_attributes,
    tracks_plain_values,
)
from tensorkeep.objects.values import ValuePlace
from tensorkeep.objects.watched import unwrapped
from tensorkeep.tree import roles
from tensorkeep.tree.dtypes import STRING
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of, describe, edges, join, role_of
from tensorkeep.tree.values import SCALARS

TEXT = "py_state"  # This is TensorFlow's name for it, so that its checkpoints match.
_OWN_STATE = "state"
_HOLDERS = (dict, list, tuple, deque)


class Holder(Group):
    """The closed place of a trackable or a `PythonState`. Its children are attributes, or were tracked."""

    __slots__ = ()
    keeps_identity = True

    def __init__(self, target: Any) -> None:
        super().__init__(target, notes={"role": roles.TRACKABLE})

    def unfold(self, key: str, walk: Walk) -> None:
        """Visits the children, and the object's own state if it has any."""
        self.adopt_attributes(dict(attributes_of(self.target)), key, walk)
        if isinstance(self.target, PythonState):
            self.add(TEXT, _Text(self.target, walk.saving))
        elif describe_rest := walk.describer_of_own_state(self.target):
            self.add(_OWN_STATE, describe_rest(self.target, join(key, _OWN_STATE), walk))
            walk.remember(self)

    def adopt_attributes(self, attributes: dict[str, Any], key: str, walk: Walk) -> None:
        """Visits those of the attributes that count as children for this kind of trackable."""
        target = self.target
        if not isinstance(target, Trackable):
            return
        declared = getattr(type(target), "__dataclass_fields__", ())
        replaced, changed = replaced_by(attributes.values()), []
        has_extras = tracks_attributes(target) and not tracks_plain_values(target)
        if has_extras:
            extras.note_launch_values(target, saving=walk.saving)
        for slot, value in attributes.items():
            name = slot.removeprefix(TRACKED)
            if name == slot and id(value) in replaced:
                walk.tensor_keys.setdefault(id(value), join(key, name))
            elif (
                name != slot
                or name in declared
                or tracks_plain_values(target)
                or (tracks_attributes(target) and holds_state(value, join(key, name), walk))
            ):
                self.add_child(name, value, key, walk)
            elif walk.saving and extras.changed_since_built(target, name, unwrapped(value)):
                self.add_child(name, value, key, walk)
                changed.append(name)
        if walk.saving and has_extras:
            self.notes[extras.NOTE] = changed
        for name in () if walk.saving else bookkeeping_names(target):
            self.children[name] = _Bookkeeping(getattr(target, name), getattr(target, name))

    def add_child(self, name: str, value: Any, key: str, walk: Walk) -> None:
        """Visits a value, and makes it a child."""
        stored_name = self.stored_name(name, walk)
        if stored_name in self.children and self.children[stored_name].target is value:
            return  # The same child is tracked, and is an attribute too.
        place = walk.visit(value, join(key, stored_name))
        self.add(stored_name, place)
        if tracks_attributes(self.target) and not walk.saving:
            if value is None:
                walk.placeholders[place] = _holds_objects
            else:
                mark_placeholders(place, walk)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        super().match(stored, key, plan)
        self.match_beyond_children(stored, key, plan)

    def match_beyond_children(self, stored: Node, key: str, plan: Plan) -> None:
        """Matches the extras, and refuses an immutable child whose new value no attribute could take."""
        if not self.is_excerpt:
            extras.take_stored_extras(self, stored, key, plan)
            extras.reset_others(self, stored, key, plan)
        if hidden := hidden_among(self.target, self.children):
            plan.postpone(Order.OBJECT, partial(self._refuse_immutable, hidden, key, plan))

    def _refuse_immutable(self, hidden: list[str], key: str, plan: Plan) -> None:
        for name in hidden:
            if self.children[name] in plan.taken and self.children[name].rebinds(plan):
                plan.mismatch(join(key, name), "it is immutable, and no attribute could take it")

    def result(self, builder: Builder) -> Any:
        # This is put off, since a long chain of objects would overflow the stack.
        builder.soon(partial(self.finish, builder))
        return self.target

    def finish(self, builder: Builder) -> None:
        """Rebinds the children whose results are new objects."""
        changed = {
            name: value
            for name, child in self.children.items()
            if (value := builder.result(child)) is not child.target
        }
        if changed:
            rebind(self.target, changed)

    def stands_for(self, stored: Node) -> bool:
        return role_of(stored) == roles.TRACKABLE


class _Bookkeeping(ValuePlace):
    __slots__ = ()
    bookkeeping = True


class _Text(Value, Place):
    """The text of a `PythonState`."""

    __slots__ = ("target",)
    keeps_identity = True

    def __init__(self, target: PythonState, saving: bool) -> None:
        self.target = target
        self.value = target.serialize() if saving else ""
        if not isinstance(self.value, str):
            raise CannotStore(
                f"its serialize() gave a {type(self.value).__name__}, not a str. Make it return one."
            )
        self.value = str.__str__(self.value)  # This turns a subclass of str into a plain one.

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        is_string = isinstance(stored, Tensor) and stored.dtype == STRING and not stored.shape
        if is_string or (isinstance(stored, Value) and type(stored.value) is str):
            plan.claim(stored, key)
        else:
            plan.mismatch(key, f"{describe(stored)} is stored, but a PythonState takes text")

    def result(self, builder: Builder) -> Any:
        if self in builder.plan.taken:
            text = builder.build(builder.plan.taken[self])
            builder.later(Order.OBJECT, self, partial(self._load, text))
        return self.target

    def _load(self, text: Any) -> None:
        text = text if isinstance(text, str) else text[()]
        self.target.deserialize(text if isinstance(text, str) else text.decode(errors="surrogateescape"))


class _Known(Group):
    """An object that a deferred restore has met before. Walking it again would make attaching quadratic."""

    __slots__ = ()
    is_excerpt = True

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.meet_again(self, stored, key)


def describe_holder(target: Any, key: str, walk: Walk) -> Place:
    """Makes the place of a trackable or a `PythonState`."""
    if isinstance(target, dict | list | tuple | set | deque):
        raise CannotStore("it is both a container and a Trackable. Keep the container in an attribute.")
    if id(target) in walk.known:
        return walk.remember(_Known(target))
    walk.has_trackables |= isinstance(target, Trackable)
    place = walk.remember(Holder(target))
    walk.descend(partial(place.unfold, key, walk), key)
    return place


def hosts_trackables(owner: Any, inner: Set[str]) -> bool:
    """Says whether a framework's module tracks children or holds trackables.

    `inner` are the names of the framework's own attributes, which are not looked at.
    """
    attributes = vars(owner)
    return _is_tracking(type(owner)) or any(
        map(_has_trackables, map(attributes.get, attributes.keys() - inner))
    )


def holder_within(host: Branch, owner: Any, inner: Set[str], key: str, walk: Walk) -> Holder:
    """Returns the place of what such a module holds beside its own state.

    `host` is the module's place, which is to take the children over.
    """
    walk.has_trackables |= isinstance(owner, Trackable)
    attributes = {name: value for name, value in attributes_of(owner) if name not in inner}
    trackables = {name: value for name, value in attributes.items() if _has_trackables(value)}
    place = Holder(owner)
    place.adopt_attributes(attributes, key, walk)
    for name, value in trackables.items():
        if not name.startswith(TRACKED) and holds_state(value, join(key, name), walk):
            place.add_child(name, value, key, walk)
    if isinstance(owner, PythonState):
        place.add(TEXT, _Text(owner, walk.saving))
    if extras.NOTE in place.notes:
        host.notes[extras.NOTE] = place.notes[extras.NOTE]
    walk.hosted[host] = place
    return place


def _has_trackables(value: Any) -> bool:
    """Says whether the value is or contains a trackable, or an object that a registered saver takes."""
    if type(value) in SCALARS:
        return False
    waiting, seen = [value], set()
    while waiting:
        item = waiting.pop()
        if _is_tracking(type(item)) or (registry.SAVERS and registry.saver_for(item)):
            return True
        if isinstance(item, _HOLDERS) and id(item) not in seen:
            seen.add(id(item))
            waiting += [each for each in items_of(item) or () if type(each) not in SCALARS]
    return False


def _is_tracking(cls: type) -> bool:
    # `issubclass` is slow for an abstract class.
    return Trackable in cls.__mro__ or PythonState in cls.__mro__


def _holds_objects(stored: Node) -> bool:
    """Says whether the stored node has parts that only a live object can take."""
    return any(
        isinstance(node, Branch) and node.role in _OBJECTS and children_of(node)
        for _, node in edges(stored, "")
    )


_OBJECTS = (
    roles.TRACKABLE,
    roles.MODULE,
    roles.OPTIMIZER,
    roles.OBJECT,
    roles.LOADER,
    roles.RANDOM_STATE,
    roles.SAVER,
)
