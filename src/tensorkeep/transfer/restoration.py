"""A non-strict restore. It keeps its checkpoint open for as long as values may still be asked for."""

from __future__ import annotations

import itertools
import logging
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tensorkeep.collector import without_collector
from tensorkeep.errors import first_few, warn
from tensorkeep.frameworks import active_adapters
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Node
from tensorkeep.state.build import Builder
from tensorkeep.state.excerpt import Excerpt, places_at
from tensorkeep.state.followed import Followed
from tensorkeep.state.ledger import Ledger
from tensorkeep.state.open_plan import OpenPlan, Scope
from tensorkeep.state.plan import Plan
from tensorkeep.state.receipts import Spots, receipts_of
from tensorkeep.state.status import Tally
from tensorkeep.state.trackable import Trackable, listeners_of, set_listeners
from tensorkeep.state.verdict import check_fit, check_root
from tensorkeep.state.walk import Walk
from tensorkeep.state.watched import Path
from tensorkeep.transfer.accord import Accord
from tensorkeep.transfer.fill import carry_out

logger = logging.getLogger("tensorkeep")

_PENDING: weakref.WeakSet[Restoration] = weakref.WeakSet()
_SERIALS = itertools.count()


class Restoration:
    """Lives as long as its status, or as a trackable for which it has values."""

    def __init__(self, source: Source, state: Any, skip: str | re.Pattern[str] | None) -> None:
        self._source = source
        self._skip = skip
        self._serial = next(_SERIALS)
        self._ledger = Ledger(source._tree)
        self._followed = Followed(self._ledger)
        # Weakly where possible, so that the files are closed as soon as the root is dropped.
        self._root: Callable[[], Any] = weakref.ref(state) if isinstance(state, Trackable) else lambda: state
        self._kept_root: Any = None
        self._needs_whole_state = False
        self._release = weakref.finalize(self, source._hold())
        self._lock = threading.RLock()
        self._is_planning = False
        self._depth = 0

    def start(self, accord: Accord, *, may_match_nothing: bool) -> None:
        try:
            with self._working():
                plan = self._plan("first")
                accord.pool(plan)
                check_fit(plan, self._source._path, strict=False, may_match_nothing=may_match_nothing)
                check_root(plan)
                accord.go_ahead(plan)
                self._deliver(plan)
        except BaseException:
            self.discard()
            raise

    @without_collector
    def catch_up(self) -> None:
        """Fills what has appeared anywhere in the state."""
        with self._working():
            if self._release.alive:
                self._fill(self._plan("whole"))

    @without_collector
    def attached(self, holder: Trackable, path: Path) -> bool:
        with self._working():
            # A quick test comes first, since a training loop may set attributes on every step.
            if self._is_planning or not self._followed.stored_at(holder, path[0]):
                return False
            plan = None
            if id(holder) in self._followed.known and not self._needs_whole_state:
                plan = self._plan_attachment(holder, path)
            if plan is None or plan.wants_whole_state:
                plan = self._plan("whole", (holder, path))
            self._fill(plan)
            self._followed.watch_containers(holder, path[:1])
            return bool(plan.restored)

    @without_collector
    def tally(self, *, look: bool) -> Tally:
        """Only a look at the state shows what is missing, and what later restores have given."""
        with self._lock:
            ledger = self._ledger
            restored, unused = dict(ledger.restored), ledger.unused
            missing, mismatched, remarks = [], [], list(ledger.remarks)
            if look or ledger.is_overtaken:
                plan = self._plan("whole")
                restored |= dict.fromkeys(plan.confirmed)
                unused = {entry: key for entry, key in unused.items() if entry not in plan.confirmed_nodes}
                mismatched = list(plan.mismatches)
                missing = list(dict.fromkeys([*plan.missing, *ledger.lost, *plan.restored, *mismatched]))
                if plan.restored and self._release.alive:
                    remarks.append(f"Call run_restore_ops() to fill {first_few(plan.restored)}.")
            unused_keys = [*ledger.left_over, *unused.values()]
            stored = self._source._tree.keys.values()
            return Tally(list(restored), missing, unused_keys, mismatched, remarks, ledger.trivial, stored)

    def discard(self) -> None:
        with self._lock:
            for sighting in list(self._followed.expecting.values()):
                self._followed.leave(sighting.holder(), self)
            self._kept_root = None
            _PENDING.discard(self)
            self._release()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            self._depth += 1  # an object that is given its state may attach children of its own
            try:
                yield
            finally:
                self._depth -= 1
            if not self._depth and not self._ledger.is_pending:
                self.discard()

    @contextmanager
    def _planning(self) -> Iterator[None]:
        self._is_planning = True
        try:
            yield
        finally:
            self._is_planning = False

    def _plan(self, scope: Scope, attachment: tuple[Trackable, Path] | None = None) -> OpenPlan:
        with self._planning():
            self._ledger.receipts.prune()
            walk = Walk(self._root(), active_adapters(), saving=False)
            plan = OpenPlan(walk, self._ledger, self._skip, scope)
            plan.focus = places_at(walk, *attachment) if attachment else None
            plan.match_state()
            return plan

    def _plan_attachment(self, holder: Trackable, path: Path) -> OpenPlan:
        with self._planning():
            visits = self._followed.known[id(holder)].visits
            walk = Excerpt(holder, visits[0][0], path, active_adapters(), self._followed.known)
            plan = OpenPlan(walk, self._ledger, self._skip, "attachment", visits[0][0])
            plan.match_state(visits)
            return plan

    def _fill(self, plan: OpenPlan) -> None:
        check_fit(plan, self._source._path, strict=False, may_match_nothing=True)
        self._deliver(plan)

    def _deliver(self, plan: OpenPlan) -> None:
        with ExitStack() as if_refused:
            # Committed before objects are handed their state, since they may attach children then.
            carry_out(Builder(plan, in_place=True), self._source, lambda: self._commit(plan, if_refused))
            if_refused.pop_all()
        _overtake(plan, plan.spots, self._serial)
        if grown := plan.grown_keys():
            self._plan("whole").sign_for_grown(grown)
        self._ledger.remarks += [line for line in plan.remarks if line not in self._ledger.remarks]
        for place in plan.visits:
            if not place.is_excerpt:
                self._followed.watch_containers(place.target)
        for line in plan.surprises:
            logger.warning("%s", line)

    def _commit(self, plan: OpenPlan, if_refused: ExitStack) -> None:
        if_refused.callback(plan.commit())
        if_refused.callback(self._followed.known.clear)  # or an object that is attached again is not entered
        if not plan.is_partial:
            self._needs_whole_state = plan.wants_whole_state
        if not self._ledger.is_pending:
            return
        _PENDING.add(self)
        compared: set[tuple[Node, Node]] = set()
        for place, visits in plan.visits.items():
            is_followed = place.keeps_identity and not place.is_excerpt and self._followed.add(place, visits)
            if is_followed and isinstance(place.target, Trackable):
                self._listen(place.target, visits[0][1], compared)

    def _listen(self, holder: Trackable, stored: Node, compared: set[tuple[Node, Node]]) -> None:
        others: list[Any] = [each for each in listeners_of(holder) if each is not self]
        set_listeners(holder, sorted([*others, self], key=lambda each: each._serial))
        if holder is not self._root():
            self._kept_root = self._root()  # an optimizer's parameters are named from there
        for other in others if self._skip is None else ():
            # Or a program that restores again and again would keep every checkpoint open.
            if other._serial < self._serial and other._followed.is_covered(holder, stored, compared):
                other._followed.leave(holder, other)
                if other._followed.expecting.keys() <= {id(other._kept_root)}:
                    other._kept_root = None


def _overtake(plan: Plan, spots: Spots, serial: int) -> None:
    for earlier in [each for each in _PENDING if each._serial < serial]:
        ledger = earlier._ledger
        if not plan.is_partial:
            ledger.receipts.prune()
        for spot, receipt in receipts_of(plan, partial(spots.to_sign_for_others, root=earlier._root())):
            ledger.receipts.overtake(spot, receipt.as_foreign())
            ledger.is_overtaken = True


def overtake_pending(plan: Plan) -> None:
    """Keeps earlier restores from overwriting what a strict one has filled."""
    if _PENDING:
        _overtake(plan, Spots(plan.live), next(_SERIALS))


def warn_of_pending(walk: Walk) -> None:
    for restoration in list(_PENDING):
        is_whole = walk.has_met(restoration._root())
        keys = (
            list(restoration._ledger.unused.values()) if is_whole else restoration._followed.pending_in(walk)
        )
        if keys and restoration._ledger.is_overtaken and restoration._root() is not None:
            unused = set(restoration.tally(look=False).unused)
            keys = [key for key in keys if key in unused]
        if keys:
            warn(
                f"The values of {first_few(keys)} are still pending from {restoration._source._path}, and "
                "are not in this save. Attach their objects first, or call discard_pending() on that status."
            )
