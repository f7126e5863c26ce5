"""Matches a live state with a stored tree: decides which node each place takes, and changes nothing."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

from tensorkeep.contract.places import (
    DEFAULT_CLAIM,
    Builder,
    Choice,
    ClaimOptions,
    Messages,
    Part,
    Place,
    Plan,
    TensorPlace,
)
from tensorkeep.contract.sharded import ShardedPlace
from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.objects import savers
from tensorkeep.objects.legacy import Renames, legacy_of
from tensorkeep.objects.values import Unstorable
from tensorkeep.state.claims import Claims
from tensorkeep.state.classes import Classes, refuse
from tensorkeep.state.conform import conformed
from tensorkeep.state.skip import Skip
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Entry, Spec, Tensor
from tensorkeep.tree.nodes import Branch, Node, Spellings, Tree, children_of, edges, join, lies_in, root_key
from tensorkeep.tree.values import Symbol

_MOST_NESTED_MATCHES = 100


class RestorePlan(Plan):
    """The plan of a restore, which `match_state` fills in. `Plan` documents what places may call.

    Places follow the stored tree's own edges where they can. The rest are looked up by their keys, which
    is how a nested state finds its values in a flat format. `key` is that of the live root.
    """

    live: StateWalk
    is_warm = is_partial = may_grow = False

    is_exacting = True
    """Whether it raises for a `skip` that matches nothing, and for an unknown saver that nothing needs."""

    def __init__(
        self,
        live: StateWalk,
        stored: Tree,
        skip: str | re.Pattern[str] | None = None,
        settings: Choice = None,
        key: str = "",
    ) -> None:
        self.live, self.stored, self.settings, self.key = live, stored, settings, key
        self.skip = Skip(skip, live.root, key, stored.spared)
        self.renamed = Renames()
        self.shared = {}

        # What is to be done.
        self.taken = {}
        self.fills = []
        self.arrays: dict[Place, Tensor] = {}
        """The places that take a tensor as a new NumPy array."""
        self.claims = Claims(live)
        self.parts: list[Part] = []
        self.builds: list[Callable[[Builder], object]] = []
        """Further work, which is given the builder once every place has its result."""

        # What is to be checked and reported.
        self.required_equal = []
        self.mismatches = {}
        self.messages = Messages()
        self.used: set[Node] = set()
        self.restored: list[str] = []
        self.missing: list[str] = []
        self.trivial: set[str] = set()
        """The keys of bookkeeping values, which do not count as a real match."""
        self.unused_entries: dict[Entry, str] = {}
        self.unused_items: list[str] = []
        """The keys of unused items in lists that are stored as one value."""
        self.lacks_tensors = False
        self.has_match = False
        """Whether a tensor was found in some way that `fills` and `claims` do not show."""

        self._by_key = False
        self._depth = 0
        self._deeper: deque[tuple[Place, Node, str]] = deque()
        self._unplaced: deque[tuple[Place, str]] = deque()
        self._absent: dict[Place, str] = {}
        self._excused: set[Any] = set()
        self._entered: set[Hashable] = set()
        self._originals: dict[Place, Node] = {}
        self._respelled: dict[str, tuple[Place, str]] = {}
        self._postponed: dict[int, deque[Callable[[], None]]] = {}

    @property
    def unused(self) -> list[str]:
        """The stored keys that nothing takes."""
        return [*self.unused_items, *self.unused_entries.values()]

    @property
    def finds_tensors(self) -> bool:
        """Whether any of the state's tensors is stored. Those inside generators and loaders do not count."""
        claimed = (not claim.options.incidental for claim in self.claims.tensors.values())
        return bool(self.fills) or self.has_match or any(claimed)

    @cached_property
    def sharded(self) -> list[tuple[Tensor, ShardedPlace]]:
        """The sharded places that are filled or replaced, each after its stored tensor. Match first."""
        claimed = [(stored, claim.live) for stored, claim in self.claims.tensors.items()]
        return [(stored, each) for stored, each in (*self.fills, *claimed) if isinstance(each, ShardedPlace)]

    def match_state(self, starts: Iterable[tuple[str, Node]] = ()) -> None:
        """Matches every place. `starts` are the keys and nodes of a live root that is not the stored one."""
        root = self.live.root
        for key, stored in starts or [
            (root_key(root if root.closed else self.stored.root), self.stored.root)
        ]:
            self.offer(root, stored, key)
        self._look_up_the_rest()
        while any(self._postponed.values()):
            self._postponed[min(order for order, queue in self._postponed.items() if queue)].popleft()()
            self._look_up_the_rest()
        self._find_missing_and_unused()

    def as_stored(self, place: Place) -> Node:
        """Returns what the place has taken, as it was before it was given the live state's form."""
        return self._originals.get(place) or self.taken[place]

    def take_all(self, options: ClaimOptions) -> None:
        """Claims the whole checkpoint. A load without a template calls this instead of `match_state`."""
        self.taken[self.live.root] = self.stored.root
        self.claim(self.stored.root, root_key(self.stored.root), options=options)

    # What places call while they match.

    def offer(self, place: Place, stored: Node | None, key: str) -> None:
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
        legacy = legacy_of(place.target)
        return (
            self.renamed.follow(legacy, children_of(stored), self.stored, key)
            if legacy
            else children_of(stored)
        )

    def spellings(self, key: str) -> Spellings:
        return self.stored.spellings(self.renamed.apply(key))

    def is_stored(self, key: str) -> bool:
        found = self.spellings(key)
        return bool(found.nodes or found.passing)

    def stored_key(self, key: str) -> str:
        return self.renamed.apply(key)

    def redirect(self, key: str, stored_key: str) -> None:
        self.renamed.prefixes[key] = stored_key

    def skips(self, key: str, node: Any = None) -> bool:
        return self.skip.covers(key, node)

    def has_skips(self) -> bool:
        return bool(self.skip)

    def find_class(self, name: str) -> type | None:
        return Classes(self.live, refuse).find_class(name)

    def revive(self, symbol: Symbol) -> Any:
        return Classes(self.live, refuse).revive(symbol)

    def assign(self, place: Place, stored: Node | None) -> None:
        if stored is None:
            del self.taken[place]
        else:
            self.taken[place] = stored

    def follow(self, key: str, inner: str) -> Node | None:
        stored_key = self.renamed.apply(key)
        if key not in self.renamed.followed:
            stored_key = join(stored_key, inner)
        found = self.stored.spellings(stored_key)
        if not found.nodes and not found.passing:
            return None
        self.redirect(key, stored_key)
        self.renamed.followed.add(key)
        return found.nodes[0][1] if found.nodes else found.gathered

    def fill(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        self.fills.append((stored, place))
        self.used.add(stored)
        self.restored.append(key)

    def claim(
        self, stored: Node, key: str, live: Place | None = None, options: ClaimOptions = DEFAULT_CLAIM
    ) -> None:
        """Takes all that is stored at `key`. `live` is what the state has there now."""
        self.claims.add(self, stored, key, "", live, options)

    def read_array(self, place: Place, stored: Tensor, key: str) -> None:
        self.arrays[place] = stored
        self.used.add(stored)
        self.restored.append(key)

    def take_whole(self, stored: Node, key: str) -> None:
        self.used.update([node for _, node in edges(stored, key)] if isinstance(stored, Branch) else [stored])
        self.restored.append(key)

    def tie(self, first: Node, second: Node, key: str) -> None:
        self.require_equal(first, second, key)
        self.take_whole(second, key)

    def require_equal(self, first: Node, second: Node, key: str) -> None:
        self.required_equal.append((key, first, second))

    def use(self, *nodes: Node) -> None:
        self.used.update(nodes)

    def count_as_match(self) -> None:
        self.has_match = True

    def report_missing(self, *keys: str) -> None:
        self.missing += keys

    def report_unused(self, *keys: str) -> None:
        self.unused_items += keys

    def excuse(self, *places: Node) -> None:
        self._excused.update(places)

    def when_built(self, work: Callable[[Builder], object]) -> None:
        self.builds.append(work)

    def pass_over(self, place: Place, key: str) -> None:
        self._absent.setdefault(place, key)
        self.has_match = True

    def begin(self, part: Part) -> bool:
        if self.has_done(part):
            return False
        self.parts.append(part)
        return True

    def begin_part(self, place: Place, name: str, stored: Node | None, key: str) -> bool:
        return self.begin(
            Part(place, name, stored, key if stored else join(key, f"\0{name}"), is_optional=True)
        )

    def leaves_live(self, key: str) -> None:
        self.messages.warnings.append(f"{key} is not in the checkpoint, and keeps its value.")

    def later(self, order: int, place: Place, work: Callable[[], object]) -> None:
        self.builds.append(lambda builder: builder.later(order, place, work))

    def misfit(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        self.mismatch(key, f"{stored.spec} is stored, but the state has {place.spec}")

    def mismatch(self, key: str, reason: str) -> None:
        self.mismatches.setdefault(key, reason)

    def not_ready(self, key: str, reason: str) -> None:
        if not lies_in(key, self.mismatches):
            self.mismatch(key, reason)

    def postpone(self, order: int, work: Callable[[], None]) -> None:
        self._postponed.setdefault(order, deque()).append(work)

    def new_tensor(
        self, framework: object, spec: Spec, near: Any = None, on_host: bool = False
    ) -> TensorPlace:
        for name in (framework, "numpy"):
            for adapter in self.live.frameworks:
                if adapter.name == name and (place := adapter.new_tensor(spec, near, on_host)):
                    return place
        raise UnsupportedError(
            f"No framework in use can hold a {spec}. Import the framework that saved it, or name its key in "
            "skip=."
        )

    # A deferred restore, which plans more than once, overrides these.

    def has_done(self, part: Part) -> bool:
        return False

    def is_superseded(self, part: Part) -> bool:
        return False

    def is_spent(self, place: Place, key: str) -> bool:
        return False

    def node_for(self, place: Any) -> Node | None:
        return self.taken.get(place)

    def needs_whole_state(self) -> None:
        pass

    def meet_again(self, place: Place, stored: Node, key: str) -> None:
        pass

    def _admits(self, place: Place, stored: Node, key: str) -> bool:
        """Says whether the place may be matched with the node at all."""
        if type(stored) is Branch and stored.notes and savers.is_saved(stored):
            return savers.may_take(place, stored, key, self)
        return True

    def _match(self, place: Place, stored: Node, key: str) -> None:
        place.match(stored, key, self)
        if place in self.live.hosted:
            self.live.hosted[place].match_beyond_children(stored, key, self)

    def _lacks(self, place: Place) -> bool:
        """Says whether a place for which no node was found counts as missing."""
        is_empty = isinstance(place, Branch) and not place.children and place.role != roles.SAVER
        is_needed = not place.bookkeeping and place not in self._excused
        return place not in self.taken and is_needed and not (is_empty and self.stored.omits_empty)

    # The matching itself.

    def _pair(self, place: Place, stored: Node, key: str) -> None:
        """Matches a place with a node. A place that already has another node makes the two a tie."""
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
        """Returns false for a visit that has already been made, which is how cycles end."""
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
                # Only the branch's notes are used. Each child comes back here to be looked up by its key.
                stored = nodes[0] if nodes else found.gathered
                if self._admits(place, stored, key):
                    self._match(place, stored, key)
        self._by_key = False

    def _look_up(self, place: Place, key: str, found: Spellings) -> None:
        """Matches by the exact key, or else by the only unclaimed one that differs just in "." and "/"."""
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

    def _find_missing_and_unused(self) -> None:
        """Works out what is missing and unused, once all matching is done."""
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
