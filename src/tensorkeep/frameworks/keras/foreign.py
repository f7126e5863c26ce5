"""Restores from what Keras and TensorFlow wrote themselves, whose keys are not ours.

A Keras file has `layers/dense/vars/0`, and `tf.train.Checkpoint` has `_functional/_operations/1/_kernel`.
Each is followed beside the live objects, as its own loader would, to find every variable's tensor.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.saving.saving_lib import _walk_saveable
from keras.src.utils.naming import to_snake_case

from tensorkeep.errors import first_few
from tensorkeep.frameworks.keras import anatomy, extras, variables
from tensorkeep.source.entry import Tensor, Value
from tensorkeep.source.tree import Branch, Node, children_of, edges, join
from tensorkeep.state.claims import Terms, on_host
from tensorkeep.state.places import Place
from tensorkeep.state.plan import Part
from tensorkeep.state.stateful import STATE_DICT, Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan

_VARS, _ASSETS = "vars", "assets"
_WITH_VOCABULARY = (*extras.LOOKUPS, keras.layers.TextVectorization)


def match(place: Any, stored: Node, key: str, plan: Plan) -> bool:
    """Matches all that is beneath a layer or an optimizer, if one of the two wrote it. Says whether."""
    if not isinstance(stored, Branch):
        return False
    if _is_keras_file(stored) and _VARS not in place.children:
        finder: _Finder = _KerasFile(place, key, plan)
    elif "_iterations" in stored.children or (
        stored.notes.get("role") == "trackable" and isinstance(place.target, keras.Layer)
    ):
        finder = _ObjectGraph(place, key, plan)
    else:
        return False
    finder.follow(place.target, stored)
    finder.offer_all()
    return True


def _is_keras_file(stored: Branch) -> bool:
    """Every object in a Keras file has `vars`, but the shards of one may leave out those that are empty."""
    if stored.notes.get("role"):
        return False
    return any(
        isinstance(node, Branch) and isinstance(node.children.get(_VARS), Branch)
        for _, node in edges(stored, "")
    )


def unbuilt(layer: Any) -> str:
    return (
        f"the {type(layer).__name__} is not built, so it lacks its variables. "
        "Call it on a batch, or call its build(), first"
    )


def count_tensors(stored: Node) -> int:
    return len({node for _, node in edges(stored, "") if isinstance(node, Tensor)})


def count_variables(optimizer: Node) -> int:
    """A Keras file has those of an inner optimizer twice."""
    return count_tensors(children_of(optimizer).get(_VARS, optimizer))


def first_step(name: Any) -> str:
    return re.split("[./]", join("", name))[0]


class _Finder:
    """Finds the stored nodes of the places beneath `top`."""

    def __init__(self, top: Any, key: str, plan: Plan) -> None:
        self._top, self._key, self._plan = top, key, plan
        self._found: dict[Place, list[Node]] = {}
        self._settled: set[Place] = set()  # those that are not to be looked for by key
        self._followed: set[tuple[int, Node]] = set()
        self._alive: list[Any] = []  # properties make lists, whose ids must not be used again
        self._owners: dict[int, tuple[str, Any]] = {}
        for each, place in edges(top, key):
            self._owners.setdefault(id(place.target), (each, place))  # type: ignore[union-attr]

    def follow(self, live: Any, stored: Node | None) -> None:
        if stored is None or (id(live), stored) in self._followed:
            return
        self._followed.add((id(live), stored))
        self._alive.append(live)
        key, place = self._owners.get(id(live), ("", None))
        is_optimizer = isinstance(live, keras.Optimizer)
        if is_optimizer and (place is None or self._plan.skip.covers(key, place)):
            self._plan.used.update(node for _, node in edges(stored, "") if place is not None)
            return
        with place.built_for(stored, key, self._plan) if is_optimizer else nullcontext():
            self._follow(live, stored, key, place)

    def _follow(self, live: Any, stored: Node, key: str, place: Any) -> None:
        raise NotImplementedError

    def _pair(self, variable: Any, stored: Node) -> None:
        nodes = self._found.setdefault(variables.locate(variable, self._plan.live)[1], [])
        if stored not in nodes:
            nodes.append(stored)

    def _is_skipped(self, key: str, place: Place, stored: Node) -> bool:
        return self._plan.skip.covers(key, place)

    def offer_all(self) -> None:
        plan = self._plan
        left_alone: list[str] = []
        for key, place, is_optional in self._leaves(self._top, self._key, set(), is_optional=False):
            nodes = self._found.pop(place, [])
            if any(self._is_skipped(key, place, node) for node in nodes):
                plan.used.update(nodes)
            elif nodes:
                plan.renamed.prefixes[key] = plan.stored.keys.get(nodes[0], key)  # type: ignore[arg-type]
                for node in nodes:
                    plan.offer(place, node, key)
            elif is_optional and not plan.is_stored(key):
                left_alone.append(key)
                if isinstance(place.target, extras.Extra):
                    self._report_extra(place, key)
            else:
                plan.offer(place, None, key)
        if left_alone:
            plan.remarks.append(
                f"This format has no record of {first_few(left_alone)}, which stay as they are."
            )

    def _report_extra(self, place: Place, key: str) -> None:
        """The weights may mean nothing with another vocabulary, so this is never passed over in silence."""
        plan, extra = self._plan, place.target
        if extra.is_given() or plan.skip.covers(key, place):
            return
        lack = f"{key!r} is not among the weights of a file that Keras or TensorFlow wrote"
        if extra.is_empty():
            plan.offer(place, None, key)
            plan.hints.append(f"{lack}. Call the layer's adapt() first, or use keras.saving.load_model().")
        else:
            plan.surprises.append(f"{lack}. It stays as it is, and must be what the saved model had.")

    def _leaves(
        self, place: Any, key: str, seen: set[Place], *, is_optional: bool
    ) -> Iterator[tuple[str, Place, bool]]:
        """Each with whether it is of a sort that these formats leave out."""
        if place in seen or place in self._settled:
            return
        seen.add(place)
        target = place.target
        is_optional |= isinstance(target, keras.Metric | keras.random.SeedGenerator | extras.Extra)
        is_unfollowed = isinstance(target, keras.Optimizer) and not any(
            target is each for each in self._alive
        )
        if not place.closed or is_unfollowed or not (target is None or anatomy.is_own(target)):
            yield key, place, is_optional
            return
        for name, child in place.children.items():
            is_carried = name == "states" and isinstance(target, keras.layers.RNN)
            yield from self._leaves(child, join(key, name), seen, is_optional=is_optional or is_carried)


class _ObjectGraph(_Finder):
    """TensorFlow names an edge as the attribute is named."""

    def follow(self, live: Any, stored: Node | None) -> None:
        if not isinstance(live, keras.Optimizer) or "_iterations" in children_of(
            stored
        ):  # or it has our keys
            super().follow(live, stored)

    def _follow(self, live: Any, stored: Node, key: str, place: Any) -> None:
        if isinstance(live, keras.Variable):
            self._pair(live, stored)
            return
        held = anatomy.attributes_of(live) if anatomy.is_own(live) else dict(anatomy.items_of(live))
        by_text = {str(name): item for name, item in held.items()}
        for name, node in children_of(stored).items():
            if (item := by_text.get(str(name))) is not None:
                self.follow(item, node)
            elif isinstance(live, keras.Layer) and not live.built and count_tensors(node):
                self._plan.not_ready(key, unbuilt(live))


class _KerasFile(_Finder):
    """Keras names an item of a container after its class, and a variable after its position."""

    def _follow(self, live: Any, stored: Node, key: str, place: Any) -> None:
        children = children_of(stored)
        if isinstance(live, KerasSaveable):
            if place is not None and isinstance(live, keras.Layer | keras.Optimizer):
                self._follow_own(live, children.get(_VARS) or Branch("dict", {}), key, place)
                self._follow_assets(live, children, place)
            parts: Any = _walk_saveable(live)
        else:
            parts = _named_by_class(live)
        for name, part in parts:
            if isinstance(part, KerasSaveable | list | tuple | dict):
                self.follow(part, children.get(name))

    def _follow_own(self, owner: Any, stored: Node, key: str, place: Any) -> None:
        given = children_of(stored)
        if isinstance(owner, keras.Optimizer):
            own = {str(position): variable for position, variable in enumerate(owner.variables)}
        elif isinstance(owner, _WITH_VOCABULARY):
            return self._plan.used.update(given.values())  # weights that go with the vocabulary
        elif given and not owner.built:
            return self._plan.not_ready(key, unbuilt(owner))
        else:
            own = extras.own_store(owner)
        if isinstance(owner, keras.Optimizer) and not owner.built and len(given) > len(own):
            return self._settled.add(place)  # its model is not built yet, which has been said
        if own.keys() != given.keys():
            if not self._plan.skip.covers(key, place):
                sizes = f"{len(given)} variables are stored, and the {type(owner).__name__} has {len(own)}"
                self._plan.mismatch(key, f"{sizes}. A Keras file has only their positions to match them by")
            self._plan.used.update(given.values())
            self._settled.update(_own_places(place))
        elif all(isinstance(value, keras.Variable) for value in own.values()):
            for name, variable in own.items():
                self._pair(variable, given[name])
        else:
            self._hand_over(owner, own, stored, key, place)
        return None

    def _follow_assets(self, owner: Any, children: Mapping[Any, Node], place: Any) -> None:
        """Offers the files that a layer has written as if our own format had stored them."""
        files = children_of(children.get(_ASSETS))
        files = {name: file for name, file in files.items() if isinstance(file, Tensor)}
        if isinstance(owner, _WITH_VOCABULARY):  # a TextVectorization has a copy of its lookup's
            self._plan.used.update(files.values())
        if isinstance(owner, extras.LOOKUPS) and (file := files.get("vocabulary.txt")):
            weights = children_of(children.get(_VARS)).get("idf_weights")
            idf_weights = weights.read() if isinstance(weights, Tensor) else None
            if state := extras.vocabulary_in(file.read().tobytes(), idf_weights, owner):
                parts = {name: Value(part) for name, part in state.items()}
                self._found[place.children["adapted"]] = [Branch("dict", parts, {"role": STATE_DICT.role})]
        elif files and isinstance(getattr(own := place.children.get(_ASSETS), "target", None), extras.Extra):
            self._found[own] = [Branch("dict", files, {"role": STATE_DICT.role})]

    def _hand_over(self, layer: Any, own: dict[str, Any], stored: Node, key: str, place: Any) -> None:
        """For a layer that stores something else than its variables, as with LoRA: it loads that itself."""
        plan = self._plan
        self._settled.update(_own_places(place))
        if plan.skip.covers(key, place):
            return plan.used.update(children_of(stored).values())
        for name, node in children_of(stored).items():
            if not isinstance(node, Tensor) or node.shape != (shape := extras.as_array(own[name]).shape):
                return plan.mismatch(key, f"its stored variable {name} is not of shape {list(shape)}")
        if plan.begin(Part(place, _VARS, stored, key)):
            plan.offer(_OwnLoad(layer), stored, join(key, _VARS))
        return None

    def _is_skipped(self, key: str, place: Place, stored: Node) -> bool:
        stored_key = self._plan.stored.keys.get(stored, key)  # type: ignore[arg-type]
        return super()._is_skipped(key, place, stored) or self._plan.skip.covers(stored_key)


class _OwnLoad(Place):
    takes_parts = True

    def __init__(self, layer: Any) -> None:
        self.target = layer

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.claim(stored, key, terms=Terms(on_host("numpy")))

    def result(self, builder: Builder) -> Any:
        values = builder.build(builder.plan.taken[self])
        builder.later(Order.MODULE, self, partial(self.target.load_own_variables, values))
        return self.target


def _own_places(place: Any) -> Iterator[Place]:
    """Those beneath it that belong to no other layer, and are not of a sort that the file leaves out."""
    for child in place.children.values():
        if child.closed and child.target is None:
            yield from _own_places(child)
        elif not isinstance(child.target, KerasSaveable | keras.random.SeedGenerator):
            yield child


def _named_by_class(container: Any) -> Iterator[tuple[str, Any]]:
    counts: Counter[str] = Counter()
    for _, item in anatomy.items_of(container):
        if isinstance(item, KerasSaveable | list | tuple | dict):
            name = to_snake_case(type(item).__name__) if isinstance(item, KerasSaveable) else "container"
            yield f"{name}_{counts[name]}" if counts[name] else name, item
            counts[name] += 1
