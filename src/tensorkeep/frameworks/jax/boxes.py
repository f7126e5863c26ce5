"""Objects that hold one value, and add nothing to its key: NNX's variables, refs and `Partitioned`."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from tensorkeep.frameworks.jax import pytrees
from tensorkeep.source.entry import Value
from tensorkeep.source.tiles import Tile
from tensorkeep.source.tree import Branch, Node
from tensorkeep.state.places import Place, TensorPlace, Unstorable
from tensorkeep.state.sharded import ShardedPlace

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk


class BoxKind(NamedTuple):
    get: Callable[[Any], Any]
    like: Callable[[Any, Any], Any]  # a new box such as the given one, with another value
    put: Callable[[Any, Any], object] | None = None  # if it is mutable

    def describe(self, box: Any, key: str, walk: Walk) -> Place:
        value = self.get(box)
        inner = pytrees.Vacancy() if value is None else walk.visit(value, key)
        if isinstance(inner, Unstorable):
            return inner
        inner.protect()
        place = next(boxed for cls, boxed in _BOXED if isinstance(inner, cls))(box, self, inner)
        return walk.remember(place) if self.put else place


class _Box(Place):
    """Is stored as the place within it is, and passes on to that place what it is offered."""

    def __init__(self, target: Any, kind: BoxKind, inner: Any) -> None:
        self.target = target
        self.inner = inner
        self._kind = kind
        self.keeps_identity = kind.put is not None and not inner.closed
        self.by_value = kind.put is None and inner.by_value
        self.bookkeeping = inner.bookkeeping

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        # Flax's files have the box too.
        is_boxed = isinstance(stored, Branch) and list(stored.children) == ["value"]
        if is_boxed and not isinstance(self.inner, Branch):
            stored = stored.children["value"]  # type: ignore[union-attr]
        if self.inner.closed:
            self.inner.match(stored, key, plan)
        else:
            plan.offer(self.inner, stored, key)

    def rebinds(self, plan: Plan) -> bool:
        return self._kind.put is None and bool(self.inner.rebinds(plan))

    def result(self, builder: Builder) -> Any:
        value = builder.result(self.inner)
        if value is self.inner.target:
            return self.target
        if self._kind.put is None:
            return self._kind.like(self.target, value)
        self._kind.put(self.target, value)
        return self.target

    def copy_into(self, copies: dict[int, Any]) -> None:
        if id(self.target) not in copies:
            self.inner.copy_into(copies)
            copies[id(self.target)] = self._kind.like(self.target, copy.deepcopy(self.inner.target, copies))


class _BoxedTensor(_Box, TensorPlace):
    def __init__(self, target: Any, kind: BoxKind, inner: Any) -> None:
        super().__init__(target, kind, inner)
        self.spec = inner.spec
        self.is_immutable = inner.is_immutable

    @property
    def unboxed(self) -> Any:
        return self.inner.unboxed

    @property
    def nbytes(self) -> int:
        return int(self.inner.nbytes)

    def memory(self) -> memoryview | None:
        return self.inner.memory()  # type: ignore[no-any-return]

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        return self.inner.reading(start, stop)  # type: ignore[no-any-return]

    def windows(self, start: int = 0, stop: int | None = None) -> list[tuple[int, int]]:
        return self.inner.windows(start, stop)  # type: ignore[no-any-return]

    def blank(self, original: Any) -> Any:
        return self._kind.like(original, self.inner.blank(self.inner.target))

    def stands_for(self, stored: Node) -> bool:
        return False


class _BoxedTiles(_BoxedTensor, ShardedPlace):  # type: ignore[misc]
    @property
    def tiles(self) -> Sequence[Tile]:
        return self.inner.tiles  # type: ignore[no-any-return]

    @property
    def is_whole(self) -> bool:
        return bool(self.inner.is_whole)


class _BoxedValue(_Box, Value):
    def __init__(self, target: Any, kind: BoxKind, inner: Any) -> None:
        super().__init__(target, kind, inner)
        self.value = inner.value
        self._is_placeholder = inner._is_placeholder


class _BoxedBranch(_Box, Branch):
    def __init__(self, target: Any, kind: BoxKind, inner: Any) -> None:
        super().__init__(target, kind, inner)
        self.kind, self.notes, self.closed = inner.kind, inner.notes, inner.closed
        self.children = self.takers = inner.children

    def renews(self, name: Any) -> bool:
        return False


_BOXED: list[tuple[type, type[_Box]]] = [
    (ShardedPlace, _BoxedTiles),
    (TensorPlace, _BoxedTensor),
    (Value, _BoxedValue),
    (Branch, _BoxedBranch),
]


def _refilled(box: Any, value: Any) -> Any:
    return pytrees.flatten(box)[1].unflatten([value])


_ANNOTATED = BoxKind(lambda box: next(iter(pytrees.flatten(box)[0].values())), _refilled)

VARIABLE = BoxKind(
    operator.methodcaller("get_raw_value"), _refilled, lambda variable, value: variable.set_raw_value(value)
)


def _hijax_like(variable: Any, value: Any) -> Any:
    nnx = sys.modules["flax.nnx"]
    return nnx.with_vars(_refilled(nnx.with_vars(variable, hijax=False), value), hijax=True)


HIJAX_VARIABLE = VARIABLE._replace(like=_hijax_like)
"""What NNX makes under `var_defaults(hijax=True)`. It is no pytree, and no subclass of `Variable`."""

REF = BoxKind(
    lambda ref: ref[...], lambda _, value: jax.new_ref(value), lambda ref, value: ref.__setitem__(..., value)
)


def describe_annotated(box: Any, key: str, walk: Walk) -> Place:
    has_one_value = len(pytrees.flatten(box)[0]) == 1
    return (_ANNOTATED.describe if has_one_value else pytrees.describe_node)(box, key, walk)
