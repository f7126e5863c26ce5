"""What the ranks of a restore settle together, before any of them changes its state."""

from __future__ import annotations

import re
from typing import Any

from tensorkeep.errors import UnsupportedError, warn
from tensorkeep.frameworks import running_team
from tensorkeep.source.source import Source
from tensorkeep.state.plan import Plan
from tensorkeep.state.sharded import check_local, sharded_in
from tensorkeep.state.verdict import finds_tensors
from tensorkeep.team import Call
from tensorkeep.transfer.regrouping import Regrouping


class Accord:
    """`source` is the checkpoint as this rank is to see it. For a local call, `call` is `None`."""

    def __init__(
        self, call: Call | None, source: Source, state: Any, skip: str | re.Pattern[str] | None = None
    ) -> None:
        self._call = call
        self._regrouping = None
        self.source = source
        store = source._store
        if state is None and call is None:  # a load of all that is stored
            return
        if store.has_ranks or (call and call.size > store.writers == 1):
            seat = call or running_team()  # a local call in a job still must not take another rank's state
            self._regrouping = Regrouping(source._tree, store.writers, state, skip, seat.rank, seat.size)
            self.source = source._with(self._regrouping.tree)

    def pool(self, plan: Plan) -> None:
        """What any rank takes is not unused. A stage of a pipeline may be all new, if another is stored."""
        if self._call is None:
            keys = plan.stored.keys
            check_local((keys.get(at, ""), place) for at, place in sharded_in(plan) if not place.is_hand_made)
        elif self._call.size > 1:
            found = [self.source._store.save_id, self.source._path, plan.unused, finds_tensors(plan)]
            nowhere_used, plan.finds_tensors = self._call.meet(found, _pooled)
            unused = set(nowhere_used)
            plan.unused_entries = {entry: key for entry, key in plan.unused_entries.items() if key in unused}
            plan.left_over = [key for key in plan.left_over if key in unused]

    def on_all(self, findings: list[bool]) -> list[bool]:
        """For each, whether it holds on every rank."""
        if self._call is None:
            return findings
        return list(
            self._call.meet(findings, lambda each: [list(map(all, zip(*each, strict=True)))] * len(each))
        )

    def go_ahead(self, plan: Plan) -> None:
        """Returns once the plan of every rank is known to fit."""
        if self._call:
            self._call.meet()
        if self._regrouping and (remarks := self._regrouping.remarks):
            plan.missing += [key for key in self._regrouping.missing if key not in plan.missing]
            plan.left_over += self._regrouping.unused
            plan.remarks += remarks
            warn(" ".join(remarks))


def _pooled(messages: list[Any]) -> list[Any]:
    ids, paths, unused, finds = zip(*messages, strict=True)
    if other := next((rank for rank, each in enumerate(ids) if each != ids[0]), None):
        raise UnsupportedError(
            f"Rank {other} finds another checkpoint at {paths[other]} than rank 0 at {paths[0]}. Either the "
            "folder is not shared, or it has just been saved to."
        )
    return [(list(set(unused[0]).intersection(*unused[1:])), any(finds))] * len(messages)
