"""The matcher: decides which stored node each place takes, before anything is changed."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.source.entry import Entry, Spec, Tensor
from tensorkeep.source.tree import Branch, Node, Spellings, Tree, children_of, edges, join, lies_in, root_key
from tensorkeep.state import savers
from tensorkeep.state.claims import Claims, Terms
from tensorkeep.state.conform import conformed
from tensorkeep.state.legacy import Renames, legacy_of
from tensorkeep.state.places import Place, TensorPlace, Unstorable
from tensorkeep.state.skip import Skip
from tensorkeep.state.status import Tally
from tensorkeep.state.walk import Walk

_USUAL_TERMS = Terms()
_MOST_NESTED_MATCHES = 100


class Part(NamedTuple):
    """One piece of what a place takes piece by piece. `is_guess` if it was paired only by position."""

    place: Place
    name: str
    stored: Node | None
    key: str
    is_guess: bool = False


class Plan:
    """Places follow the stored tree's own edges where they can, and are looked up by key where not."""

    patient = False
    """Whether more of the state may come, so that waiting is better than guessing."""

    is_exacting = True
    """Whether it minds a `skip` that matches nothing, and an unknown saver that the state has no use for."""

    is_warm = False
    """Whether it starts a new run from another's values, rather than resuming one."""

    is_partial = False
    """Whether it sees only an excerpt of the state."""

    def __init__(
        self, live: Walk, stored: Tree, skip: str | re.Pattern[str] | None = None, key: str = ""
    ) -> None:
        self.live = live
        self.stored = stored
        self.skip = Skip(skip, live.root, key, stored.spared)
        self.key = key
        self.renamed = Renames()

        self.taken: dict[Place, Node] = {}
        self.fills: list[tuple[Tensor, TensorPlace]] = []
        """Live tensors, each with what it will be filled from."""
        self.arrays: dict[Place, Tensor] = {}
        """Places that take a tensor as a new NumPy array."""
        self.claims = Claims()
        self.parts: list[Part] = []
        self.errands: dict[Hashable, savers.Errand] = {}
        self.shared: dict[Hashable, Any] = {}
        """For places that decide together."""
        self.ties: list[tuple[str, Node, Node]] = []
        """Two stored nodes that were offered to one place, and so must be equal."""

        self.used: set[Node] = set()
        self.restored: list[str] = []
        self.missing: list[str] = []
        self.trivial: set[str] = set()
        self.unused_entries: dict[Entry, str] = {}
        self.left_over: list[str] = []
        """Unused items of lists that are stored as one value."""
        self.mismatches: dict[str, str] = {}
        self.remarks: list[str] = []
        """Lines for the report."""
        self.surprises: list[str] = []
        """Lines for the log, which also reaches those who never see the report."""
        self.hints: list[str] = []
        """Why keys are missing or unused, where their names do not show it."""
        self.lacks_tensors = self.finds_tensors = False

        self._by_key = False
        self._depth = 0
        self._deeper: deque[tuple[Place, Node, str]] = deque()
        self._unplaced: deque[tuple[Place, str]] = deque()
        self._absent: dict[Place, str] = {}
        self._entered: set[Hashable] = set()
        self._originals: dict[Place, Node] = {}
        self._respelled: dict[str, tuple[Place, str]] = {}
        self._postponed: dict[int, deque[Callable[[], None]]] = {}

    @property
    def unused(self) -> list[str]:
        return [*self.left_over, *self.unused_entries.values()]

    def match_state(self, starts: Iterable[tuple[str, Node]] = ()) -> None:
        """`starts` are the keys and nodes of the live root, if it is not the stored root."""
        root = self.live.root
        for key, stored in starts or [
            (root_key(root if root.closed else self.stored.root), self.stored.root)
        ]:
            self.offer(root, stored, key)
        self._look_up_the_rest()
        while any(self._postponed.values()):
            self._postponed[min(order for order, queue in self._postponed.items() if queue)].popleft()()
            self._look_up_the_rest()
        self._take_stock()

    def as_stored(self, place: Place) -> Node:
        """What the place has taken, before it was given the live state's form."""
        return self._originals.get(place) or self.taken[place]

    def take_all(self, terms: Terms) -> None:
        """Instead of `match_state`, for a load without a template."""
        self.taken[self.live.root] = self.stored.root
        self.claim(self.stored.root, root_key(self.stored.root), terms=terms)

    # What places call while they match.

    def offer(self, place: Place, stored: Node | None, key: str) -> None:
        """Lets a place match the node that the stored tree has at the same edge, if it has one."""
        if self.skip.covers(key, place):
            return
        if stored is None or self._by_key:
            self._unplaced.append((place, key))
        elif not place.closed:
            self._pair(place, stored, key)
        elif self._depth < _MOST_NESTED_MATCHES:
            self._depth += 1
            self._pair(place, stored, key)
            self._depth -= 1
        else:
            self._deeper.append((place, stored, key))

    def offered(self, place: Any, stored: Node, key: str) -> Mapping[Any, Node]:
        """The stored children, by the names that a closed place has for them."""
        legacy = legacy_of(place.target)
        return (
            self.renamed.follow(legacy, children_of(stored), self.stored, key)
            if legacy
            else children_of(stored)
        )

    def spellings(self, key: str) -> Spellings:
        """What is stored for a live key. Unlike a stored branch, it also serves flat formats."""
        return self.stored.spellings(self.renamed.apply(key))

    def is_stored(self, key: str) -> bool:
        found = self.spellings(key)
        return bool(found.nodes or found.passing)

    def follow(self, key: str, inner: str) -> Node | None:
        """Looks for all that is beneath `key` one step further down, if the checkpoint has that step."""
        stored_key = self.renamed.apply(key)
        if key not in self.renamed.followed:
            stored_key = join(stored_key, inner)
        found = self.stored.spellings(stored_key)
        if not found.nodes and not found.passing:
            return None
        self.renamed.prefixes[key] = stored_key
        self.renamed.followed.add(key)
        return found.nodes[0][1] if found.nodes else found.gathered

    def fill(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        self.fills.append((stored, place))
        self.used.add(stored)
        self.restored.append(key)

    def claim(self, stored: Node, key: str, live: Place | None = None, terms: Terms = _USUAL_TERMS) -> None:
        """Takes all that is stored at `key`. `live` is what the state has there now."""
        self.claims.add(self, stored, key, "", live, terms)

    def read_array(self, place: Place, stored: Tensor, key: str) -> None:
        self.arrays[place] = stored
        self.used.add(stored)
        self.restored.append(key)

    def take_whole(self, stored: Node, key: str) -> None:
        """Counts all that is stored at `key` as used, without reading it."""
        self.used.update(node for _, node in edges(stored, key))
        self.restored.append(key)

    def tie(self, first: Node, second: Node, key: str) -> None:
        self.ties.append((key, first, second))
        self.take_whole(second, key)

    def pass_over(self, place: Place, key: str) -> None:
        self._absent.setdefault(place, key)
        self.finds_tensors = True

    def begin(self, part: Part) -> bool:
        """Whether the part is to be taken now."""
        if self.has_done(part):
            return False
        self.parts.append(part)
        return True

    def misfit(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        self.mismatch(key, f"{stored.spec} is stored, but the state has {place.spec}")

    def mismatch(self, key: str, reason: str) -> None:
        self.mismatches.setdefault(key, reason)

    def not_ready(self, key: str, reason: str) -> None:
        """Says that the object at `key` has yet to make the tensors that are stored for it."""
        if not lies_in(key, self.mismatches):
            self.mismatch(key, reason)

    def postpone(self, order: int, work: Callable[[], None]) -> None:
        """For matching that depends on how other places have matched."""
        self._postponed.setdefault(order, deque()).append(work)

    def new_tensor(
        self, framework: object, spec: Spec, near: Any = None, on_host: bool = False
    ) -> TensorPlace:
        """In that framework where possible. NumPy can hold anything."""
        for name in (framework, "numpy"):
            for adapter in self.live.adapters:
                if adapter.name == name and (place := adapter.new_tensor(spec, near, on_host)):
                    return place
        raise UnsupportedError(f"No framework in use can hold a {spec}.")

    # What a plan that runs more than once overrides.

    def has_done(self, part: Part) -> bool:
        return False

    def is_overtaken(self, part: Part) -> bool:
        """Whether a part that is done was last given by another restore, or to another object."""
        return False

    def is_spent(self, place: Place, key: str) -> bool:
        """Whether the place has had its value, or the key has given one."""
        return False

    def node_for(self, place: Any) -> Node | None:
        return self.taken.get(place)

    def needs_whole_state(self) -> None:
        """Says that a place depends on others that the plan has not seen."""

    def meet_again(self, place: Place, stored: Node, key: str) -> None:
        """Notes a further path to a closed place."""

    def _admits(self, place: Place, stored: Node, key: str) -> bool:
        if type(stored) is Branch and stored.notes and savers.is_saved(stored):
            return savers.admits(place, stored, key, self)
        return True

    def _match(self, place: Place, stored: Node, key: str) -> None:
        place.match(stored, key, self)

    def _lacks(self, place: Place) -> bool:
        is_empty = isinstance(place, Branch) and not place.children and place.notes.get("role") != savers.ROLE
        return (
            place not in self.taken and not place.bookkeeping and not (is_empty and self.stored.omits_empty)
        )

    # The matching itself.

    def _pair(self, place: Place, stored: Node, key: str) -> None:
        first = self.as_stored(place) if place in self.taken else None
        if first is None:
            if self._admits(place, stored, key):
                if type(stored) is Branch and not place.closed and place.conforms(stored):
                    self._originals[place], stored = stored, conformed(stored, place, key, self)
                self.taken[place] = stored
                self._match(place, stored, key)
                if place.bookkeeping:
                    self.trivial.add(key)
        elif first is stored:
            self.meet_again(place, stored, key)
            if isinstance(stored, Entry) and stored in self.used:
                self.restored.append(key)
        elif not place.closed:
            self.tie(first, stored, key)
        elif not self._enter((place, stored)):
            self.meet_again(place, stored, key)
        elif self._admits(place, stored, key):
            self._match(place, stored, key)

    def _enter(self, visit: Hashable) -> bool:
        """False for a visit that has been made, which is how cycles end."""
        is_new = visit not in self._entered
        self._entered.add(visit)
        return is_new

    def _look_up_the_rest(self) -> None:
        while self._deeper or self._unplaced:
            self._by_key = not self._deeper
            if self._deeper:
                self._pair(*self._deeper.popleft())
                continue
            place, key = self._unplaced.popleft()
            found = self.spellings(key)
            if not place.closed:
                self._look_up(place, key, found)
                continue
            nodes = [node for _, node in found.nodes]
            if self._enter((place, *nodes, *(passing[1:] for passing in found.passing))):
                # The branch only gives its notes: each child comes back here to be looked up.
                stored = nodes[0] if nodes else found.gathered
                if self._admits(place, stored, key):
                    self._match(place, stored, key)
        self._by_key = False

    def _look_up(self, place: Place, key: str, found: Spellings) -> None:
        """The exact key, or else the only one that differs in "." and "/" and is nobody's exact key."""
        exact = self.renamed.apply(key)
        candidates = [(spelled, node) for spelled, node in found.nodes if spelled == exact] or [
            (spelled, node) for spelled, node in found.nodes if spelled not in self._live_keys
        ]
        if len({node for _, node in candidates}) > 1:
            spellings = " and ".join(repr(spelled) for spelled, _ in candidates)
            raise MismatchError(
                f"{key!r} is ambiguous: the checkpoint has {spellings}. Use one's exact spelling."
            )
        if candidates:
            spelled, node = candidates[0]
            rival, rival_key = self._respelled.setdefault(spelled, (place, key))
            if rival is not place and rival_key != key:
                raise MismatchError(
                    f"The stored {spelled!r} is ambiguous: it fits {rival_key!r} and {key!r}. Rename either."
                )
        elif found.passing and not (isinstance(place, Entry) and place.is_tensor):
            node = found.gathered
        else:
            self._absent.setdefault(place, key)
            return
        self._by_key = False
        self._pair(place, node, key)

    @cached_property
    def _live_keys(self) -> set[str]:
        return {key for key, _ in edges(self.live.root, self.key or root_key(self.live.root))}

    def _take_stock(self) -> None:
        for place, key in self._absent.items():
            if self._lacks(place):
                if isinstance(place, Unstorable):
                    raise UnsupportedError(place.message)
                self.missing.append(key)
                self.lacks_tensors |= isinstance(place, Entry) and place.is_tensor
        self.used.update(self.skip.excused(self.stored, self.renamed, must_match=self.is_exacting))
        unused = savers.unused_entries(self.stored, self.used, minds_savers=self.is_exacting)
        if self.mismatches:
            unused = {entry: key for entry, key in unused.items() if not lies_in(key, self.mismatches)}
        self.unused_entries = unused

    def tally(self) -> Tally:
        return Tally(
            self.restored, self.missing, self.unused, list(self.mismatches), self.remarks, self.trivial
        )
