"""The one restore. `restore`, `load`, `warm_start`, the manager and deferred values all come through here."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from tensorkeep.catalog.opening import open_stored
from tensorkeep.distributed import Call
from tensorkeep.errors import NotFoundError, printable
from tensorkeep.restoring.coordinator import RankCoordinator
from tensorkeep.restoring.fill import fill_tensors
from tensorkeep.restoring.pending import superseding
from tensorkeep.restoring.policy import AnyPlan, Policy, Result
from tensorkeep.restoring.saver_files import unpack_saver_files
from tensorkeep.state.build import StateBuilder
from tensorkeep.state.plan import RestorePlan
from tensorkeep.storage import PathLike
from tensorkeep.tree import roles
from tensorkeep.tree.nodes import role_of
from tensorkeep.tree.stored import StoredCheckpoint

logger = logging.getLogger("tensorkeep")


def restore(
    source: PathLike | StoredCheckpoint, policy: Policy[AnyPlan, Result], call: Call | None = None
) -> Result:
    """Restores as `policy` says. With `call`, all ranks take part, and any one's error is raised on all."""
    with call or Call(), _opened(source, policy, call) as ranks, ExitStack() as cleanup:  # 1. Open.
        plan = policy.plan(ranks.stored)  # 2. Plan what each place takes.
        ranks.merge_unused(plan)
        policy.check(plan, ranks)  # 3. Check the plan on every rank. Nothing has been changed yet.
        ranks.wait_for_all(plan)
        root = policy.state
        if not policy.is_dry_run:
            builder = StateBuilder(plan, in_place=policy.in_place, plain_as=policy.plain_as)
            unpack_saver_files(builder, ranks.stored, cleanup)
            fill_tensors(builder)  # 4. Fill the tensors.
            over_earlier = superseding(plan, policy.serial) if policy.in_place else nullcontext()
            with over_earlier, policy.handing_over(plan):
                root = builder.finish()  # 5. Hand objects their state.
    _log(plan)  # 6. Report.
    return policy.result(plan, root)


@contextmanager
def _opened(
    source: PathLike | StoredCheckpoint, policy: Policy[Any, Any], call: Call | None
) -> Iterator[RankCoordinator]:
    """Opens a path, and yields the coordinator that has the checkpoint as this rank is to see it."""
    with ExitStack() as stack:
        try:
            stored = (
                source if isinstance(source, StoredCheckpoint) else stack.enter_context(open_stored(source))
            )
        except NotFoundError as error:
            # The other ranks' errors reach the user only if rank 0 has found the checkpoint.
            if call and call.rank:
                raise NotFoundError(f"{error} Its folder must be shared by all ranks.") from None
            raise
        if stored.tree.weights and policy.state is not None and role_of(policy.live.root) == roles.MODULE:
            stored = stored.view(stored.tree.weights_alone())
        ranks = RankCoordinator(stored, call, is_follow_up=policy.is_follow_up)
        # A local load without a template returns what every rank has stored.
        if not policy.is_follow_up and (call or policy.state is not None):
            ranks.select_own_state(lambda: policy.live, policy.skip)
        yield ranks


def _log(plan: RestorePlan) -> None:
    for line in plan.messages.replaced_fields:
        logger.info("%s", printable(line))
    for line in plan.messages.warnings:
        logger.warning("%s", line)
