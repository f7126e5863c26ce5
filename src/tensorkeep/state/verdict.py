"""Decides whether a plan may be carried out."""

from xxhash import xxh3_128_digest

from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.source.entry import Tensor, Value
from tensorkeep.source.tree import Branch, Node
from tensorkeep.state.plan import Plan
from tensorkeep.state.status import differences

_MOST_LINES = 12


def conflicts(plan: Plan) -> list[str]:
    lines = [f"{key or 'the state'!r}: {reason}." for key, reason in plan.mismatches.items()]
    lines += [
        f"{key!r} is tied to another key in the state, but the two are stored with different values."
        for key, first, second in plan.ties
        if not equal(first, second, set())
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES} more."]
    return lines


def finds_tensors(plan: Plan) -> bool:
    claimed = (not terms.incidental for terms, _, _ in plan.claims.tensors.values())
    return bool(plan.fills) or plan.finds_tensors or any(claimed)


def check_fit(plan: Plan, path: str, *, strict: bool, may_match_nothing: bool = False) -> None:
    """Raises `MismatchError` unless the checkpoint fits the state."""
    lines = conflicts(plan)
    advice = "Change the state to fit, or pass skip= to keep the live values of those keys."
    if plan.lacks_tensors and not finds_tensors(plan) and not lines and not may_match_nothing:
        lines, advice = ["None of the state's tensors is stored."], "Check the path and the state's keys."
    elif strict and (plan.missing or plan.unused) and not lines:
        advice = "Change the state to fit, name such keys in skip=, or restore with strict=False."
    elif not lines:
        return
    lines += plan.hints
    listed = "".join(
        f"\n  {line}" for line in (*lines, *differences(plan.missing, plan.unused, plan.stored.keys.values()))
    )
    raise MismatchError(
        f"The checkpoint {path} does not fit the state, so nothing was changed.{listed}\n{advice}"
    )


def check_root(plan: Plan) -> None:
    if plan.live.root.rebinds(plan):
        raise UnsupportedError(
            f"A {type(plan.live.root.target).__name__} cannot take these values in place. "
            "Put it in a dict, or get a new one with tensorkeep.load(source, like=state)."
        )


def equal(first: Node, second: Node, compared: set[tuple[Node, Node]]) -> bool:
    if first is second or (first, second) in compared:
        return True
    compared.add((first, second))
    if isinstance(first, Branch) and isinstance(second, Branch):
        if first.notes.get("key") != second.notes.get("key"):  # two objects in the same files of a saver
            return False
        return first.children.keys() == second.children.keys() and all(
            equal(child, second.children[name], compared) for name, child in first.children.items()
        )
    if isinstance(first, Value) and isinstance(second, Value):
        return bool(first.value == second.value) or repr(first.value) == repr(second.value)  # NaN
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    if (first.shape, first.nbytes) != (second.shape, second.nbytes) or not first.spec.same_elements(
        second.spec
    ):
        return False
    for window in min(first.windows(), second.windows(), key=len):  # one may be readable only whole
        with first.reading(*window) as one, second.reading(*window) as other:
            if xxh3_128_digest(one) != xxh3_128_digest(other):
                return False
    return True
