"""`tensorkeep prune`, which deletes what a run no longer needs."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Collection
from dataclasses import replace

from tensorkeep.catalog.checking import check_complete, check_run, check_values
from tensorkeep.catalog.opening import open_stored, trainer_run
from tensorkeep.catalog.trainer import pruning as trainer_pruning
from tensorkeep.cli import WRONG_CALL, output
from tensorkeep.cli.arguments import BestOption
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.common.location import Location
from tensorkeep.steps import space
from tensorkeep.steps.folder import Run, open_run, step_folders
from tensorkeep.steps.metrics import Metrics
from tensorkeep.steps.pruning import Removal, loose_leftovers, removals
from tensorkeep.steps.retention import Best, Facts, Rules
from tensorkeep.steps.signs import lost_steps
from tensorkeep.storage import locate_parent
from tensorkeep.util.spellings import did_you_mean

_LOWER_IS_BETTER = re.compile(r"(?i)loss|err|perplexity|(?<![a-z])(ppl|nll|wer|cer|r?mse|mae|fid)(?![a-z])")


def prune(options: Namespace) -> int:
    """Lists what can be deleted, deletes it if `--yes` is given, and returns the exit status."""
    at = Location(*locate_parent(options.path))
    if step_folders(at.folder):
        found = _removals_in_run(open_run(at.folder), options)
    elif run := trainer_run(at):
        facts, check = trainer_pruning.facts_of(run), check_complete if options.quick else check_values
        found = trainer_pruning.removals(run, _rules(facts.values(), options) or Rules(), facts, check)
    elif not (found := loose_leftovers(at.folder, at.names) if at.names else []):
        open_stored(options.path).close()  # An unreadable path gives the more useful error.
        raise UnsupportedError(
            f"{options.path} is no run of tensorkeep, and has no leftovers of a killed save. Give the folder "
            "that holds the steps."
        )
    if not options.json:
        output.table([_row(each, size) for each, size in _with_freed(found)], right=[0, 2])
    spared = _carry_out(found) if options.yes else []
    done = _with_freed([each for each in found if each not in spared])
    total = sum(size for _, size in done)
    if options.json:
        listed = [{"step": e.step, "reason": e.reason, "freed": size, "path": e.path} for e, size in done]
        output.report({"deleted": options.yes, "freed": total, "removals": listed})
    elif not found:
        output.say("There is nothing to delete.")
    elif not options.yes:
        output.say(f"Nothing has been deleted. Pass --yes to delete these, and free {output.size(total)}.")
    else:
        which = f"All but {len(spared)} of these" if spared else "These"
        output.say(f"{which} have been deleted, which has freed {output.size(total)}.")
    return WRONG_CALL if spared else 0


def _with_freed(found: list[Removal]) -> list[tuple[Removal, int]]:
    return list(zip(found, space.freed(each.files for each in found), strict=True))


def _row(removal: Removal, freed: int) -> list[str]:
    return [
        "-" if removal.step is None else str(removal.step),
        removal.reason,
        output.size(freed),
        removal.path,
    ]


def _removals_in_run(run: Run, options: Namespace) -> list[Removal]:
    """Checks every step, and returns what can be deleted. Raises if that cannot be decided safely."""
    rules = _rules(Metrics(run.folder).facts(run.steps).values(), options)
    run, checked = check_run(run.folder, check_complete if options.quick else check_values)
    errors = {step: each.error for step, each in checked.items() if each.error}
    damaged = [step for step, error in errors.items() if isinstance(error, CorruptError | NotFoundError)]
    if len(damaged) == len(checked) and (damaged or lost_steps(run)):
        raise CorruptError(f"No step of {options.path} is whole, so nothing is deleted. See `tensorkeep ls`.")
    unreadable = errors.keys() - damaged
    # The latest step records the run's rules, so nothing can be decided without it.
    if (latest := max(checked.keys() - damaged, default=None)) in unreadable:
        raise errors[latest]
    return removals(run, rules, damaged, unreadable)


def _rules(facts: Collection[Facts], options: Namespace) -> Rules | None:
    """Returns the retention rules on the command line, or `None` if there are none.

    The run's own `keep_best` is added to them, unless its metric is given anew.
    """
    rules = Rules.checked(options.keep_last, None, options.keep_every_steps, options.keep_every_hours)
    if rules.keep_all and not options.keep_best:
        return None
    recorded = {best.metric: each.rules for each in facts for best in each.rules.keep_best}
    bests = [best for metric, its in recorded.items() for best in its.keep_best if best.metric == metric]
    known = {*recorded, *(name for each in facts for name in each.metrics)}
    given = [_as_best(each, bests, known) for each in options.keep_best or ()]
    others = [best for best in bests if all(best.metric != each.metric for each in given)]
    return replace(rules, keep_best=(*given, *others))


def _as_best(option: BestOption, recorded: list[Best], known: set[str]) -> Best:
    """Completes a `--keep-best`. A missing mode comes from the run's record, or from the metric's name."""
    if option.metric not in known:
        has = f"The run has {first_few(sorted(known))}" if known else "The run has no metrics"
        hint = did_you_mean(option.metric, known)
        raise ValueError(f"No step has the metric {option.metric!r} of --keep-best. {has}.{hint}")
    mode = option.mode or next((best.mode for best in recorded if best.metric == option.metric), None)
    if mode is None and not _LOWER_IS_BETTER.search(option.metric):
        raise ValueError(
            f"The run does not say whether the best {option.metric!r} is the highest or the lowest. "
            "End --keep-best with :max or :min."
        )
    return Best(option.metric, option.count, mode or "min")


def _carry_out(found: list[Removal]) -> list[Removal]:
    """Carries out the removals, and returns those that it could not, as for a write-protected step."""
    spared: list[Removal] = []
    for each in found:
        # An abandoned step that stays would come back if the branch that abandoned it went.
        if each.reason == "damaged" and any(other.reason == "abandoned" for other in spared):
            spared.append(each)
            continue
        try:
            each.carry_out()
        except (PermissionError, UnsupportedError) as error:
            output.complain(f"Cannot delete {each.path}: {error}")
            spared.append(each)
    return spared
