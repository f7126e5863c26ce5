"""Matches live Keras objects to checkpoints that Keras or TensorFlow wrote, whose keys are not ours.

A Keras file has `layers/dense/vars/0`, and `tf.train.Checkpoint` has `_functional/_operations/1/_kernel`.
Each is followed beside the live objects, as its own loader would, to find every variable's tensor.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras

from tensorkeep.contract.allocators import on_host
from tensorkeep.contract.places import Builder, ClaimOptions, Order, Part, Place, Plan
from tensorkeep.errors import first_few
from tensorkeep.frameworks.keras import extras, private, structure, variables
from tensorkeep.frameworks.keras.private import KerasSaveable
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of, edges, join

_VARS, _ASSETS = "vars", "assets"
_WITH_VOCABULARY = (*extras.LOOKUPS, keras.layers.TextVectorization)
# Keras writes text as the locale says, which on Windows is one of these code pages.
_ENCODINGS = ("utf-8", *(f"cp{page}" for page in (874, 932, 936, 949, 950, *range(1250, 1259))))


def match(place: Any, stored: Node, key: str, plan: Plan) -> bool:
    """Matches all that is beneath a layer or an optimizer, if Keras or TensorFlow wrote `stored`.

    Returns whether one of them did. If not, the caller matches by key.
    """
    if not isinstance(stored, Branch):
        return False
    if _is_keras_file(stored) and _VARS not in place.children:
        finder: _Finder = _KerasFile(place, key, plan)
    elif private.ITERATIONS in stored.children or (
        stored.role == roles.TRACKABLE and isinstance(place.target, keras.Layer)
    ):
        finder = _ObjectGraph(place, key, plan)
    else:
        return False
    finder.follow(place.target, stored)
    finder.offer_all()
    return True


def _is_keras_file(stored: Branch) -> bool:
    """Says whether the branch comes from a Keras file.

    Every object in one has `vars`, but a sharded file may leave out the empty ones, so any depth will do.
    """
    if stored.role:
        return False
    return any(
        isinstance(node, Branch) and isinstance(node.children.get(_VARS), Branch)
        for _, node in edges(stored, "")
    )


def unbuilt(layer: Any) -> str:
    """Returns the message for a layer that is not built."""
    return (
        f"the {type(layer).__name__} is not built, so it lacks its variables. "
        "Call it on a batch, or call its build(), first"
    )


def count_tensors(stored: Node) -> int:
    """Returns the number of distinct tensors at or beneath a stored node."""
    return len({node for _, node in edges(stored, "") if isinstance(node, Tensor)})


def count_variables(optimizer: Node) -> int:
    """Returns the number of a stored optimizer's variables.

    A Keras file has those of an inner optimizer twice, so there only `vars` is counted.
    """
    return count_tensors(children_of(optimizer).get(_VARS, optimizer))


def first_step(name: Any) -> str:
    """Returns a stored name up to its first dot or slash."""
    return re.split("[./]", join("", name))[0]


class _Finder:
    """Finds the stored nodes for the places beneath `top`. Call `follow`, and then `offer_all`."""

    def __init__(self, top: Any, key: str, plan: Plan) -> None:
        self._top, self._key, self._plan = top, key, plan
        self._found: dict[Place, list[Node]] = {}  # the stored nodes of each place
        self._handled: set[Place] = set()  # places that must not be looked up by key
        self._followed: set[tuple[int, Node]] = set()
        # Properties return new lists. They are kept alive, or their ids could be used again.
        self._alive: list[Any] = []
        self._owners: dict[int, tuple[str, Any]] = {}  # by `id`, each live object's key and place
        for each, place in edges(top, key):
            self._owners.setdefault(id(place.target), (each, place))  # type: ignore[union-attr]

    def follow(self, live: Any, stored: Node | None) -> None:
        """Pairs the variables in a live object with the tensors in the node that is stored for it."""
        if stored is None or (id(live), stored) in self._followed:
            return
        self._followed.add((id(live), stored))
        self._alive.append(live)
        key, place = self._owners.get(id(live), ("", None))
        is_optimizer = isinstance(live, keras.Optimizer)
        if is_optimizer and (place is None or self._plan.skips(key, place)):
            self._plan.use(*(node for _, node in edges(stored, "") if place is not None))
            return
        with place.built_for(stored, key, self._plan) if is_optimizer else nullcontext():
            self._follow(live, stored, key, place)

    def _follow(self, live: Any, stored: Node, key: str, place: Any) -> None:
        """Takes one step of `follow`, in the way of the format. `place` is `None` if `live` has none."""
        raise NotImplementedError

    def _pair(self, variable: Any, stored: Node) -> None:
        """Records that the stored node belongs to the variable."""
        nodes = self._found.setdefault(variables.locate(variable, self._plan.live)[1], [])
        if stored not in nodes:
            nodes.append(stored)

    def _is_skipped(self, key: str, place: Place, stored: Node) -> bool:
        return self._plan.skips(key, place)

    def offer_all(self) -> None:
        """Offers each place the nodes that were found for it. A place with none is looked up by its key."""
        plan = self._plan
        left_alone: list[str] = []
        for key, place, is_optional in self._leaves(self._top, self._key, set(), is_optional=False):
            nodes = self._found.pop(place, [])
            if any(self._is_skipped(key, place, node) for node in nodes):
                plan.use(*nodes)
            elif nodes:
                plan.redirect(key, plan.stored.keys.get(nodes[0], key))  # type: ignore[arg-type]
                for node in nodes:
                    plan.offer(place, node, key)
            elif is_optional and not plan.is_stored(key):
                left_alone.append(key)
                if isinstance(place.target, extras.Extra):
                    self._report_extra(place, key)
            else:
                plan.offer(place, None, key)
        if left_alone:
            plan.messages.remarks.append(
                f"This format has no record of {first_few(left_alone)}, which stay as they are."
            )

    def _report_extra(self, place: Place, key: str) -> None:
        """Reports extra state that the file lacks, as missing if the layer has none, and else as a warning.

        The weights may mean nothing with another vocabulary, so this is never passed over in silence.
        """
        plan, extra = self._plan, place.target
        if extra.is_given() or plan.skips(key, place):
            return
        lack = f"{key!r} is not among the weights of a file that Keras or TensorFlow wrote"
        if extra.is_empty():
            plan.offer(place, None, key)
            plan.messages.hints.append(
                f"{lack}. Call the layer's adapt() first, or use keras.saving.load_model()."
            )
        else:
            plan.messages.warnings.append(f"{lack}. It stays as it is, and must be what the saved model had.")

    def _leaves(
        self, place: Any, key: str, seen: set[Place], *, is_optional: bool
    ) -> Iterator[tuple[str, Place, bool]]:
        """Yields each place to fill, with its key and whether these formats leave out its kind."""
        if place in seen or place in self._handled:
            return
        seen.add(place)
        target = place.target
        is_optional |= isinstance(target, keras.Metric | keras.random.SeedGenerator | extras.Extra)
        is_optimizer = isinstance(target, keras.Optimizer)
        is_unfollowed = is_optimizer and not any(target is each for each in self._alive)
        if not place.closed or is_unfollowed or not (target is None or structure.is_own(target)):
            yield key, place, is_optional
            return
        for name, child in place.children.items():
            is_carried = name == "states" and isinstance(target, keras.layers.RNN)
            yield from self._leaves(child, join(key, name), seen, is_optional=is_optional or is_carried)


class _ObjectGraph(_Finder):
    """Follows a TensorFlow checkpoint, in which each edge is named after an attribute."""

    def follow(self, live: Any, stored: Node | None) -> None:
        # An optimizer without `_iterations` is stored under our own keys, and matches by those.
        if not isinstance(live, keras.Optimizer) or private.ITERATIONS in children_of(stored):
            super().follow(live, stored)

    def _follow(self, live: Any, stored: Node, key: str, place: Any) -> None:
        if isinstance(live, keras.Variable):
            self._pair(live, stored)
            return
        held = structure.attributes_of(live) if structure.is_own(live) else dict(structure.items_of(live))
        by_text = {str(name): item for name, item in held.items()}
        for name, node in children_of(stored).items():
            if (item := by_text.get(str(name))) is not None:
                self.follow(item, node)
            elif isinstance(live, keras.Layer) and not live.built and count_tensors(node):
                self._plan.not_ready(key, unbuilt(live))


class _KerasFile(_Finder):
    """Follows a Keras file, which names a container's items by class, and variables by position."""

    def _follow(self, live: Any, stored: Node, key: str, place: Any) -> None:
        children = children_of(stored)
        if isinstance(live, KerasSaveable):
            if place is not None and isinstance(live, keras.Layer | keras.Optimizer):
                self._follow_own(live, children.get(_VARS) or Branch("dict", {}), key, place)
                self._follow_assets(live, children, place)
            parts: Any = private.saved_attributes(live)
        else:
            parts = _named_by_class(live)
        for name, part in parts:
            if isinstance(part, KerasSaveable | list | tuple | dict):
                self.follow(part, children.get(name))

    def _follow_own(self, owner: Any, stored: Node, key: str, place: Any) -> None:
        """Pairs a layer's or an optimizer's own variables with the stored `vars`."""
        given = children_of(stored)
        if isinstance(owner, keras.Optimizer):
            own = {str(position): variable for position, variable in enumerate(owner.variables)}
        elif isinstance(owner, _WITH_VOCABULARY):
            # These are the IDF weights, which are restored with the vocabulary.
            return self._plan.use(*given.values())
        elif given and not owner.built:
            return self._plan.not_ready(key, unbuilt(owner))
        else:
            own = extras.own_store(owner)
        if isinstance(owner, keras.Optimizer) and not owner.built and len(given) > len(own):
            # Its model is not built yet, which has already been reported.
            return self._handled.add(place)
        if own.keys() != given.keys():
            if not self._plan.skips(key, place):
                sizes = f"{len(given)} variables are stored, and the {type(owner).__name__} has {len(own)}"
                self._plan.mismatch(
                    key,
                    f"{sizes}. A Keras file has only their positions to match them by, so build it as it was "
                    "saved",
                )
            self._plan.use(*given.values())
            self._handled.update(_own_places(place))
        elif all(isinstance(value, keras.Variable) for value in own.values()):
            for name, variable in own.items():
                self._pair(variable, given[name])
        else:
            self._load_through_layer(owner, own, stored, key, place)
        return None

    def _follow_assets(self, owner: Any, children: Mapping[Any, Node], place: Any) -> None:
        """Offers the files that a layer has written as if our own format had stored them."""
        files = children_of(children.get(_ASSETS))
        files = {name: file for name, file in files.items() if isinstance(file, Tensor)}
        if isinstance(owner, _WITH_VOCABULARY):  # A TextVectorization has a copy of its lookup's file.
            self._plan.use(*files.values())
        if isinstance(owner, extras.LOOKUPS) and (file := files.get("vocabulary.txt")):
            weights = children_of(children.get(_VARS)).get("idf_weights")
            idf_weights = weights.read() if isinstance(weights, Tensor) else None
            lines = _with_unix_lines(file.read().tobytes(), owner)
            if state := extras.vocabulary_in(lines, idf_weights, owner):
                parts = {name: Value(part) for name, part in state.items()}
                self._found[place.children["adapted"]] = [Branch("dict", parts, {"role": roles.OBJECT})]
            elif lines:
                self._compare_vocabulary(place.children["adapted"], lines)
        elif files and isinstance(getattr(own := place.children.get(_ASSETS), "target", None), extras.Extra):
            self._found[own] = [Branch("dict", files, {"role": roles.OBJECT})]

    def _compare_vocabulary(self, place: Any, lines: bytes) -> None:
        """Reports a mismatch if the layer's vocabulary differs from a file that cannot be cut into tokens."""
        extra, plan = place.target, self._plan
        key = self._owners[id(extra)][0]
        if extra.is_given() or extra.is_empty() or plan.skips(key, place):
            return
        text = "\n".join(map(str, extra.state_dict()["vocabulary"]))
        if all(text.encode(each, "replace") != lines for each in _ENCODINGS):
            plan.mismatch(
                key,
                "the layer has another vocabulary than the file, whose own cannot be read: it has tokens "
                "with line breaks, or is not UTF-8. Give the layer the saved one with set_vocabulary()",
            )
        self._handled.add(place)

    def _load_through_layer(
        self, layer: Any, own: dict[str, Any], stored: Node, key: str, place: Any
    ) -> None:
        """Plans to let a layer load its `vars` itself. It stores more than its variables, as with LoRA."""
        plan = self._plan
        self._handled.update(_own_places(place))
        if plan.skips(key, place):
            return plan.use(*children_of(stored).values())
        for name, node in children_of(stored).items():
            if not isinstance(node, Tensor) or node.shape != (shape := extras.as_array(own[name]).shape):
                return plan.mismatch(key, f"its stored variable {name} is not of shape {list(shape)}")
        if plan.begin(Part(place, _VARS, stored, key)):
            plan.offer(_OwnLoad(layer), stored, join(key, _VARS))
        return None

    def _is_skipped(self, key: str, place: Place, stored: Node) -> bool:
        stored_key = self._plan.stored.keys.get(stored, key)  # type: ignore[arg-type]
        return super()._is_skipped(key, place, stored) or self._plan.skips(stored_key)


class _OwnLoad(Place):
    """An open place that passes the stored `vars` to a layer's `load_own_variables`."""

    takes_parts = True

    def __init__(self, layer: Any) -> None:
        self.target = layer

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.claim(stored, key, options=ClaimOptions(on_host("numpy")))

    def result(self, builder: Builder) -> Any:
        values = builder.build(builder.plan.taken[self])
        builder.later(Order.MODULE, self, partial(self.target.load_own_variables, values))
        return self.target


def _with_unix_lines(file: bytes, lookup: Any) -> bytes:
    """Returns a vocabulary file with LF line ends. Keras writes it as text, so on Windows it has CR LF."""
    may_be_in_tokens = file.endswith(b"\r") and not private.special_token_count(lookup)
    is_from_windows = file.count(b"\r\n") == file.count(b"\n") and not may_be_in_tokens
    return file.replace(b"\r\n", b"\n") if is_from_windows else file


def _own_places(place: Any) -> Iterator[Place]:
    """Yields the places beneath a layer, except those of other layers and those that a file leaves out."""
    for child in place.children.values():
        if child.closed and child.target is None:
            yield from _own_places(child)
        elif not isinstance(child.target, KerasSaveable | keras.random.SeedGenerator):
            yield child


def _named_by_class(container: Any) -> Iterator[tuple[str, Any]]:
    """Yields a container's items with their names in a Keras file: `dense`, `dense_1` and so on."""
    counts: Counter[str] = Counter()
    for _, item in structure.items_of(container):
        if isinstance(item, KerasSaveable | list | tuple | dict):
            name = (
                private.to_snake_case(type(item).__name__) if isinstance(item, KerasSaveable) else "container"
            )
            yield f"{name}_{counts[name]}" if counts[name] else name, item
            counts[name] += 1
