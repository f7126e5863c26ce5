"""The `object_map` of a save: objects whose values are taken from others."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from tensorkeep.contract.adapter import Adapter
from tensorkeep.contract.places import Describe, Place, TensorPlace
from tensorkeep.errors import MismatchError, first_few
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Branch, join
from tensorkeep.tree.values import SCALARS


class MappedWalk(StateWalk):
    """A walk that visits the copy wherever it meets a mapped object, or a view of a mapped tensor."""

    def __init__(self, state: Any, adapters: Sequence[Adapter], pairs: Iterable[Any], ranks: int) -> None:
        given = [_checked(pair) for pair in pairs]
        lives, copies = (
            StateWalk(dict(enumerate(side)), adapters, saving=False) for side in zip(*given, strict=True)
        )
        self._pairs = _Pairs(lives.root, copies.root)
        views = {(view, at): place for view, places in lives.views.items() for at, place in places.items()}
        self._by_identity = {
            identity: place
            for identity, place in (*lives.seen.items(), *views.items())
            if place in self._pairs.copies
        }
        self._by_identity |= {id(place.target): place for place in lives.root.children.values()}
        self._met: set[Place] = set()
        self._is_in_copy = False
        super().__init__(state, adapters, saving=True, ranks=ranks)
        for number, place in lives.root.children.items():
            if not self._met.issuperset(self._pairs.tensors_of(place) or [place]):
                raise MismatchError(
                    f"The {type(place.target).__name__} that comes first in pair {number} of object_map is "
                    "not in the state, so its copy would not be saved. Each pair is (live, copy)."
                )

    def visit(self, obj: Any, key: str, describe: Describe | None = None) -> Place:
        live = self._live(id(obj))
        return super().visit(obj, key, describe) if live is None else self._visit_copy(live, key, describe)

    def share(self, identity: Hashable, place: TensorPlace, key: str, address: int = 0) -> Any:
        live = self._live((identity, address) if address else identity)
        if live is None:
            return super().share(identity, place, key, address)
        return self._visit_copy(live, key, None)

    def locate(self, tensor: Any, describe: Describe) -> tuple[str, Place]:
        live = self._live(id(tensor))
        if live is None or live not in self._met:
            self._is_in_copy, was = True, self._is_in_copy  # Locating a tensor must not count as saving it.
            found = super().locate(tensor, describe)
            self._is_in_copy = was
            return found
        return super().locate(self._pairs.copies[live].target, describe)

    def tensors(self) -> list[tuple[Any, str, Place]]:
        copies = {id(tensor): rest for tensor, *rest in super().tensors()}
        mapped: Any = ((live.target, copies.get(id(self._pairs.copies[live].target))) for live in self._met)
        return [*((tensor, *rest) for tensor, rest in mapped if rest), *super().tensors()]

    def takes_over(self, obj: Any) -> bool:
        return self._live(id(obj)) is not None or super().takes_over(obj)

    def _live(self, identity: Hashable) -> Place | None:
        """Returns the place of the mapped object with this identity, unless a copy is being walked."""
        return None if self._is_in_copy else self._by_identity.get(identity)

    def _visit_copy(self, live: Place, key: str, describe: Describe | None) -> Place:
        copy = self._pairs.copies[live]
        self._met.update((live, *self._pairs.tensors_of(live)))
        self._is_in_copy = True
        try:
            is_alike = copy.__class__.__module__ == live.__class__.__module__
            return super().visit(copy.target, key, describe if is_alike else None)
        finally:
            self._is_in_copy = False


def _checked(pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"object_map takes pairs (live, copy), and has a {type(pair).__name__}.")
    if type(pair[0]) in SCALARS or type(pair[0]) in (tuple, frozenset):
        raise TypeError(
            f"object_map cannot tell one {type(pair[0]).__name__} from another. Map the object that holds it."
        )
    return pair[0], pair[1]


class _Pairs:
    """Pairs each live place with its copy, down to the tensors, since another path may lead into a pair."""

    def __init__(self, lives: Any, copies: Any) -> None:
        self.copies: dict[Place, Place] = {}
        waiting = [(live, copies.children[n], f"pair {n}") for n, live in lives.children.items()]
        while waiting:
            live, copy, where = waiting.pop()
            if live in self.copies:
                if self.copies[live] is not copy and isinstance(live, Tensor):
                    raise MismatchError(
                        f"object_map gives one tensor two copies, the second in {where}. Give it one."
                    )
                continue
            self.copies[live] = copy
            if problem := _difference(live, copy):
                raise MismatchError(f"In {where} of object_map, {problem}. A copy must have the same form.")
            for name, child in live.children.items() if live.closed else ():
                waiting.append((child, copy.children[name], join(where, name)))

    def tensors_of(self, place: Place) -> list[Place]:
        """Returns the tensors at or beneath the place."""
        found, seen, waiting = [], {place}, [place]
        while waiting:
            each: Any = waiting.pop()
            if isinstance(each, Tensor):
                found.append(each)
            elif each.closed:
                new = [child for child in each.children.values() if child not in seen]
                seen.update(new)
                waiting += new
        return found  # type: ignore[return-value]


def _difference(live: Any, copy: Any) -> str | None:
    """Returns how the form of a copy differs from that of the live object, or `None`."""
    kinds = f"the live object is a {type(live.target).__name__}, and its copy a {type(copy.target).__name__}"
    if isinstance(live, Tensor) != isinstance(copy, Tensor):
        return kinds
    if isinstance(live, Tensor) and live.shape != copy.shape:
        return f"the live tensor is {live.spec}, and its copy {copy.spec}"
    if not live.closed:
        return None
    if not isinstance(copy, Branch):
        return kinds
    odd = live.children.keys() ^ copy.children.keys()
    return f"only one of the two has {first_few(sorted(map(str, odd)))}" if odd else None
