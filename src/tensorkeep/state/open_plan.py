"""The matcher of a non-strict restore, which may run again as the state grows, and gives each value once."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from tensorkeep.source.entry import Entry, Tensor
from tensorkeep.source.tree import Branch, Node, edges, join, lies_in
from tensorkeep.state.ledger import Ledger
from tensorkeep.state.places import Place
from tensorkeep.state.plan import Part, Plan
from tensorkeep.state.receipts import Receipt, Spots, has_grown, receipt_for, receipts_of, spot_of
from tensorkeep.state.walk import Walk

Visit = tuple[str, Node]
Scope = Literal["first", "whole", "attachment"]


class OpenPlan(Plan):
    """Changes nothing, not even the ledger, until `commit`. So it also serves to look at a state."""

    def __init__(
        self, live: Walk, ledger: Ledger, skip: str | re.Pattern[str] | None, scope: Scope, key: str = ""
    ) -> None:
        super().__init__(live, ledger.stored, skip, key)
        self.ledger = ledger
        self.scope = scope
        self.patient = live.has_trackables or scope == "attachment"
        self.is_partial = scope == "attachment"
        self.renamed = ledger.renamed  # which depends on the checkpoint and the classes alone
        self.spots = Spots(live)
        self.visits: dict[Place, list[Visit]] = {}
        """How each closed place was reached."""
        self.confirmed: list[str] = []
        self.confirmed_nodes: set[Node] = set()
        """Further keys of objects that have their value, from this restore or from a later one."""
        self.wants_whole_state = False
        self.focus: set[Place] | None = None
        """The places that were attached, if the others are not to be filled unasked."""
        self._settled: dict[Place, Node] = {}
        self._given: list[tuple[str, Place]] = []
        self._reached: list[str] = []
        self._open_edges: dict[str, Node] = {}
        self._first_keys: dict[str, str] = {}
        self._waiting: set[str] = set()

    def commit(self) -> Callable[[], None]:
        """Enters what was given into the ledger, and returns how to make it pending again."""
        ledger = self.ledger
        if self.scope == "first":
            ledger.unused = self.unused_entries
            for entry in ledger.unused:
                ledger.expect(entry)
        if self.scope != "attachment":
            ledger.left_over = self.left_over
        replaced = []
        for spot, receipt in receipts_of(self, self.spots.to_sign):
            replaced.append((spot, ledger.receipts.get(spot)))
            ledger.receipts.put(spot, receipt)
        restored = [key for key in (*self.restored, *self.confirmed) if key not in ledger.restored]
        given = {*restored, *(part.key for part in self.parts)}
        given.update(key for key, place in self._given if self.node_for(place))
        given -= ledger.given
        reached = set(self._reached) - ledger.reached
        closed = ledger.open_edges & reached
        used: Any = (node for node in (*self.used, *self.confirmed_nodes) if node in ledger.unused)
        taken = {node: ledger.unused.pop(node) for node in used}
        ledger.restored.update(dict.fromkeys(restored))
        ledger.given |= given
        ledger.reached |= reached
        ledger.open_edges -= closed
        ledger.lost += [key for key in self.missing if key not in ledger.lost and _lies_beneath(key, given)]
        ledger.trivial |= self.trivial
        ledger.first_keys |= self._first_keys
        for key, parent in self._open_edges.items():
            if key not in ledger.reached:
                ledger.open_edges.add(key)
                ledger.expect(parent)

        def undo() -> None:
            for spot, before in reversed(replaced):
                ledger.receipts.put(spot, before)
            ledger.unused.update(taken)
            ledger.given -= given
            ledger.reached -= reached
            ledger.open_edges |= closed
            for key in restored:
                ledger.restored.pop(key, None)

        return undo

    def grown_keys(self) -> set[str]:
        """Those of the plain values that have been given tensors or objects."""
        return {
            key for key, place in self._given if place in self.taken and has_grown(place, self.taken[place])
        }

    def sign_for_grown(self, keys: set[str]) -> None:
        """For a look at the state after a restore: what it finds at `keys` is what that restore has made."""
        for key, place in [*self._given, *((key, place) for place, key in self._absent.items())]:
            if lies_in(key, keys) and (stored := self.ledger.find(key)):
                for spot in self.spots.to_sign(place):
                    self.ledger.receipts.put(spot, receipt_for(place, stored))

    def offered(self, place: Any, stored: Node, key: str) -> Mapping[Any, Node]:
        offered = super().offered(place, stored, key)
        if isinstance(stored, Branch) and not self._by_key and not (self.is_partial and place.is_excerpt):
            for name, node in offered.items():
                is_empty = isinstance(node, Branch) and not node.children
                if name not in place.takers and not is_empty and not self.skip.covers(join(key, name), node):
                    self._open_edges[join(key, name)] = stored
        return offered

    def node_for(self, place: Any) -> Node | None:
        return self.taken.get(place) or self._settled.get(place)

    def not_ready(self, key: str, reason: str) -> None:
        if self.scope == "first" and not lies_in(key, self._waiting):
            self._waiting.add(key)
            self.surprises.append(f"{key or 'the state'!r}: {reason}. Then call run_restore_ops().")
        self.finds_tensors = True

    def needs_whole_state(self) -> None:
        self.wants_whole_state = True

    def meet_again(self, place: Place, stored: Node, key: str) -> None:
        if not place.closed:
            self._reached.append(key)
            self._given.append((key, place))
            return
        known = self.live.known.get(id(place.target))
        visits = known.visits if known else self.visits.get(place, [])
        first = next((first for first, node in visits if node is stored), None)
        if first is not None:
            self._reached.append(key)
            if first != key:
                self._first_keys[key] = first
        elif self.is_partial and (not isinstance(stored, Branch) or stored.children):
            self.needs_whole_state()

    def is_spent(self, place: Place, key: str) -> bool:
        return key in self.ledger.given or self._receipt(place) is not None

    def has_done(self, part: Part) -> bool:
        receipt = self.ledger.receipts.get(spot_of(part))
        if receipt is None:
            if part.key in self.ledger.given:
                self.missing.append(part.key)
            return part.key in self.ledger.given
        if receipt.is_foreign and part.stored is not None:
            self._confirm(part.stored, part.key)
        was_wrong = receipt.is_guess and not part.is_guess and receipt.stored is not part.stored
        return receipt.is_overtaken or not was_wrong

    def is_overtaken(self, part: Part) -> bool:
        receipt = self.ledger.receipts.get(spot_of(part))
        return receipt is None or receipt.is_overtaken

    def _admits(self, place: Place, stored: Node, key: str) -> bool:
        if place in self.spots and not place.takes_parts:
            if receipt := self._receipt(place):
                self._settle(place, receipt, stored, key)
                return False
            if key in self.ledger.given and not place.closed:
                self._absent.setdefault(place, key)
                return False
            waits_for = self.live.placeholders.get(place)
            if waits_for and waits_for(stored):
                self._open_edges[key] = stored
                return False
            if not place.closed:
                if self.focus is not None and place not in self.focus and not place.waits_for_others:
                    return False
                if self.is_partial and isinstance(stored, Tensor) and stored not in self.ledger.unused:
                    self.needs_whole_state()  # it may be a view of the tensor that has had this value
                self._given.append((key, place))
        self._reached.append(key)
        return super()._admits(place, stored, key)

    def _receipt(self, place: Place) -> Receipt | None:
        for receipt in map(self.ledger.receipts.get, self.spots.to_look_at(place)):
            if receipt and (place.plain or not receipt.plain_only):
                return receipt
        return None

    def _settle(self, place: Place, receipt: Receipt, stored: Node, key: str) -> None:
        self._settled[place] = stored
        self._reached.append(key)
        if key in self.ledger.given:
            return
        self._given.append((key, place))
        if receipt.stored is None or receipt.stored is stored:
            self._confirm(stored, key)
        else:
            self.tie(receipt.stored, stored, key)

    def _confirm(self, stored: Node, key: str) -> None:
        for each, node in edges(stored, key):
            if isinstance(node, Entry):
                self.confirmed.append(each)
                self.confirmed_nodes.add(node)

    def _match(self, place: Place, stored: Node, key: str) -> None:
        if place.closed:
            key = self.ledger.first_keys.get(key, key)
            self.visits.setdefault(place, []).append((key, stored))
        place.match(stored, key, self)

    def _lacks(self, place: Place) -> bool:
        receipt = self._receipt(place)
        is_restored = place in self._settled or (receipt is not None and not receipt.is_foreign)
        return not is_restored and super()._lacks(place)

    def _take_stock(self) -> None:
        if self.scope == "first":
            super()._take_stock()
        else:
            self.missing += [key for place, key in self._absent.items() if self._lacks(place)]


def _lies_beneath(key: str, holders: set[str]) -> bool:
    return bool(key) and lies_in(key.rpartition("/")[0], holders)
