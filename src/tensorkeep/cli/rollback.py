"""`tensorkeep rollback`, which makes a run go on from an earlier step."""

from __future__ import annotations

import shlex
from argparse import Namespace

from tensorkeep.catalog.checking import check_any, check_complete, check_path, check_values
from tensorkeep.catalog.rolling_back import UNDO, Plan, plan_rollback
from tensorkeep.cli import output
from tensorkeep.errors import NotFoundError, first_few


def rollback(options: Namespace) -> None:
    """Says what the rollback would do, and does it if `--yes` is given."""
    plan = plan_rollback(options.path, UNDO if options.undo else options.to)
    acts = options.yes and plan.carry_out is not None
    # A resume would pass over a damaged step, and silently go on from an earlier one than was chosen.
    if error := check_path(plan.checkpoint.path, check_values if acts else check_complete).error:
        raise error
    if acts and plan.carry_out:
        plan.carry_out()
        if check_any(plan.checkpoint.path, check_complete).error:
            raise NotFoundError(
                f"A running job has just deleted step {plan.step}. The run is rolled back to the step before "
                "it: see `tensorkeep ls`."
            )
    if options.json:
        steps = {"step": plan.step, "latest_before": plan.latest, "abandoned": plan.abandoned}
        output.report({"rolled_back": acts, **steps, "path": plan.checkpoint.path})
    else:
        _print(plan, options.path, acts)


def _print(plan: Plan, path: str, has_acted: bool) -> None:
    if plan.carry_out is None:
        output.say(f"Step {plan.step} is the latest already, so there is nothing to do.")
        return
    goes = "goes" if has_acted else "would go"
    # Two branches may each have a step of that number.
    chosen = f"{plan.step} in {plan.checkpoint.name}" if plan.step in plan.abandoned else plan.step
    other = "the other step" if plan.step == plan.latest else "step"
    output.say(f"The next resume {goes} on from step {chosen}, and not from {other} {plan.latest}.")
    if plan.abandoned:
        output.say(f"Abandoned, but not deleted: {first_few(plan.abandoned, 12)}.")
    if has_acted:
        output.say(f"To undo it: tensorkeep rollback {shlex.quote(path)} --undo --yes")
    else:
        output.say("Nothing has been changed. Pass --yes to roll back.")
