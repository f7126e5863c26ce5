"""What the `state_dict()` of a scheduler has in some releases of torch, and not in others."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tensorkeep.contract.places import Plan
from tensorkeep.frameworks.torch import private
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, children_of, join

# Earlier releases left these methods in the state, so that `torch.save` pickled them with their scheduler.
_FUNCTIONS = ("anneal_func", "scale_fn", "is_better")
_OPTIONAL = {
    *("verbose", "default_min_lr", "use_beta1", *_FUNCTIONS),
    *private.SCHEDULER_NOVELTIES,
    *private.SCHEDULER_BOOKKEEPING - {private.SCHEDULER_PARTS},
}
# Each of torch's schedulers that has one of these has always had it.
_TELLING = {
    *("gamma", "step_size", "milestones", "T_max", "T_0", "patience", "factor", "start_factor", "power"),
    *("total_steps", "total_size", "lr_lambdas"),
}


def is_of_another(stored: Collection[Any], live: Collection[Any], scheduler: Any) -> bool:
    """Says whether the names in a stored state show that it is of another kind than the live scheduler."""
    theirs, ours = set(stored) - set(live) - _OPTIONAL, set(live) - set(stored) - _OPTIONAL
    is_torchs = type(scheduler).__module__.startswith("torch.")
    return bool(theirs and ours) or (is_torchs and not _TELLING.isdisjoint(theirs | ours))


def with_novelties(state: Any, scheduler: Any) -> Any:
    """Returns a stored state with the live values of what its release lacked, which a load may insist on."""
    lacking = [name for name in private.SCHEDULER_NOVELTIES if hasattr(scheduler, name) and name not in state]
    if not lacking or type(state) is not dict:
        return state
    return state | {name: each for name, each in scheduler.state_dict().items() if name in lacking}


def has_pickled_functions(stored: Node) -> bool:
    """Says whether a scheduler's stored state, or that of one of its parts, has such a method."""
    children = children_of(stored)
    parts = children.get(private.SCHEDULER_PARTS)
    return any(_is_pickled(children.get(name)) for name in _FUNCTIONS) or any(
        _is_pickled(children_of(part).get(name))
        for part in children_of(parts).values()
        for name in _FUNCTIONS
    )


def without_functions(stored: Any, scheduler: Any, key: str, plan: Plan) -> Node:
    """Returns the stored state without its methods. The live scheduler has its own, which must be alike."""
    if not isinstance(stored, Branch) or not type(scheduler).__module__.startswith("torch."):
        return stored  # type: ignore[no-any-return]
    children = dict(stored.children)
    for name in (name for name in _FUNCTIONS if _is_pickled(children.get(name))):
        function = children.pop(name)
        plan.take_whole(function, join(key, name))
        ours = next(
            (getattr(scheduler, each) for each in private.ANNEAL_KINDS if hasattr(scheduler, each)), None
        )
        if ours and ours not in _name_of(function):
            plan.mismatch(
                join(key, name), f"{_name_of(function)} is stored, but the state's strategy is {ours}"
            )
    parts, live = children.get(private.SCHEDULER_PARTS), getattr(scheduler, private.SCHEDULER_PARTS, ())
    if isinstance(parts, Branch) and len(parts.children) == len(live):
        pruned = {
            number: without_functions(part, each, join(join(key, private.SCHEDULER_PARTS), number), plan)
            for (number, part), each in zip(parts.children.items(), live, strict=True)
        }
        children[private.SCHEDULER_PARTS] = Branch(parts.kind, pruned, parts.notes)
    return Branch(stored.kind, children, stored.notes)


def _is_pickled(node: Node | None) -> bool:
    return isinstance(node, Branch) and "class" in node.notes and node.role is None


def _name_of(function: Node) -> str:
    """Returns the name of a pickled function or method, which is the last of its texts."""
    texts = [each.value for each in children_of(function).values() if isinstance(each, Value)]
    return str(texts[-1]) if texts else "a function"
