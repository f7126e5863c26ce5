"""What the ranks of a restore settle together, before any of them changes its state."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tensorkeep.contract.sharded import check_local
from tensorkeep.distributed import Call
from tensorkeep.errors import UnsupportedError, warn
from tensorkeep.frameworks import running_process_group
from tensorkeep.restoring.regrouping import Regrouping
from tensorkeep.state.plan import RestorePlan
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree.stored import StoredCheckpoint


class RankCoordinator:
    """One rank's side of a restore. `call` is `None` if the restore was not made with `distributed`."""

    def __init__(self, stored: StoredCheckpoint, call: Call | None, *, is_follow_up: bool) -> None:
        self.stored = stored
        """The checkpoint, as this rank is to see it once `select_own_state` has been called."""
        self._call = call
        self._is_follow_up = is_follow_up
        self._regrouping: Regrouping | None = None

    def select_own_state(self, live: Callable[[], StateWalk], skip: str | re.Pattern[str] | None) -> None:
        """Wherever each rank has stored a value of its own, leaves only this rank's in `stored`."""
        store, call = self.stored.store, self._call
        if store.has_ranks or (call and call.size > store.writers == 1):
            # Even without `distributed`, a process of a job must not take another rank's state.
            group = call or running_process_group()
            self._regrouping = Regrouping(self.stored.tree, store.writers, live, skip, group.rank, group.size)
            self.stored = self.stored.view(self._regrouping.tree)

    def merge_unused(self, plan: RestorePlan) -> None:
        """Keeps a key in `plan.unused` only if no rank uses it.

        With pipeline parallelism, each rank restores only its own layers. For the same reason, one rank may
        find none of its tensors if another finds some. Without `distributed`, no other rank would fill the
        rest of a sharded tensor, so that raises.
        """
        if self._call and self._call.size > 1:
            found = [self.stored.store.save_id, self.stored.path, plan.unused, plan.finds_tensors]
            nowhere_used, plan.has_match = self._call.exchange(found, _merged)
            unused = set(nowhere_used)
            plan.unused_entries = {entry: key for entry, key in plan.unused_entries.items() if key in unused}
            plan.unused_items = [key for key in plan.unused_items if key in unused]
        elif not self._call and not self._is_follow_up:
            tree = plan.stored
            tree.check_keys()
            check_local((tree.keys.get(at, ""), each) for at, each in plan.sharded if not each.is_hand_made)

    def on_all(self, findings: list[bool]) -> list[bool]:
        """Returns, for each finding, whether it holds on every rank."""
        if self._call is None:
            return findings
        return list(
            self._call.exchange(findings, lambda each: [list(map(all, zip(*each, strict=True)))] * len(each))
        )

    def wait_for_all(self, plan: RestorePlan) -> None:
        """Returns once every rank's plan has passed its check, and reports lost per-rank state."""
        if self._call:
            self._call.exchange()
        if self._regrouping and (remarks := self._regrouping.remarks):
            plan.missing += [key for key in self._regrouping.missing if key not in plan.missing]
            plan.unused_items += self._regrouping.unused
            plan.messages.remarks += remarks
            warn(" ".join(remarks))


def _merged(messages: list[Any]) -> list[Any]:
    ids, paths, unused, finds = zip(*messages, strict=True)
    if other := next((rank for rank, each in enumerate(ids) if each != ids[0]), None):
        raise UnsupportedError(
            f"Rank {other} finds another checkpoint at {paths[other]} than rank 0 at {paths[0]}. Either the "
            "folder is not shared, or it has just been saved to. Give every rank the same folder, and try "
            "again."
        )
    return [(list(set(unused[0]).intersection(*unused[1:])), any(finds))] * len(messages)
