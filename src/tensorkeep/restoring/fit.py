"""Step 3 of a restore: checks that the checkpoint fits the state, and words the error if not."""

from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.restoring.status import differences
from tensorkeep.state.plan import RestorePlan
from tensorkeep.tree.compare import equal

_MOST_LINES = 12
_MOST_SETTINGS = 30


def conflicts(plan: RestorePlan) -> list[str]:
    """Returns a line for each key that does not fit, and for each tie whose stored values differ."""
    lines = [f"{key or 'the state'!r}: {reason}." for key, reason in plan.mismatches.items()]
    lines += [
        f"{key!r} is tied to another key in the state, but the two are stored with different values."
        for key, first, second in plan.required_equal
        if not equal(first, second)
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES} more."]
    return lines


def check_fit(plan: RestorePlan, path: str, *, strict: bool, may_match_nothing: bool = False) -> None:
    """Raises `MismatchError` unless the checkpoint fits the state."""
    lines = conflicts(plan)
    advice = "Change the state to fit, or pass skip= to keep the live values of those keys."
    if plan.lacks_tensors and not plan.finds_tensors and not lines and not may_match_nothing:
        lines = ["None of the state's tensors is stored."]
        advice = "Check the path. Name the state's entries as the checkpoint does, or rename() its keys."
    elif strict and (plan.missing or plan.unused) and not lines:
        advice = "Change the state to fit, name such keys in skip=, or restore with strict=False."
    elif not lines:
        _check_settings(plan, path)
        return
    lines += plan.messages.hints
    listed = "".join(
        f"\n  {line}" for line in (*lines, *differences(plan.missing, plan.unused, plan.stored.keys.values()))
    )
    raise MismatchError(
        f"The checkpoint {path} does not fit the state, so nothing was changed.{listed}\n{advice}"
    )


def _check_settings(plan: RestorePlan, path: str) -> None:
    if lines := list(dict.fromkeys(plan.messages.changed_settings)):
        more = [f"And {len(lines) - _MOST_SETTINGS} more."] if len(lines) > _MOST_SETTINGS else []
        listed = "".join(f"\n  {line}" for line in (*lines[:_MOST_SETTINGS], *more))
        raise MismatchError(
            f"The program has other settings than the run of {path}, so nothing was changed.{listed}\n"
            "Pass settings='live' to go on with the new ones, or settings='saved' for the old ones."
        )


def check_root(plan: RestorePlan) -> None:
    """Raises if the state itself is immutable, so that the caller would never see the restored values."""
    if plan.live.root.rebinds(plan):
        raise UnsupportedError(
            f"A {type(plan.live.root.target).__name__} cannot take these values in place. "
            "Put it in a dict, or get a new one with tensorkeep.load(source, like=state)."
        )
