"""What open places take: whole stored subtrees, which the builder later makes values of."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep.source.entry import Entry, Spec, Tensor
from tensorkeep.source.tree import Branch, Node, join
from tensorkeep.state.places import Place, TensorPlace
from tensorkeep.state.sharded import ShardedPlace

if TYPE_CHECKING:
    from tensorkeep.state.plan import Plan

Allocate = Callable[["Plan", Spec, str, Place | None], TensorPlace]
"""Finds a home for a claimed tensor, given its spec, its name and its live counterpart."""

_REBUILT_FROM_FIELDS = (None, "dataclass", "namedtuple")
_TAKE_ANY_KEYS = (None, "object", "module", "random_state")


def as_saved(plan: Plan, spec: Spec, name: str, live: Place | None) -> TensorPlace:
    if isinstance(live, ShardedPlace) and live.shape == spec.shape:
        return live.twin(plan, spec)
    likes: Any = live.spec.traits if isinstance(live, Tensor) else {}  # for a format that names no framework
    framework = spec.traits.get("framework") or likes.get("framework")
    return plan.new_tensor(framework, spec, live.target if live else None)


def on_host(framework: str) -> Allocate:
    return lambda plan, spec, name, live: plan.new_tensor(framework, spec, on_host=True)


class Terms(NamedTuple):
    """How an open place takes what is stored beneath it."""

    allocate: Allocate = as_saved
    refill: bool = False  # the live containers there are the user's own, and keep their identity
    whole: bool = False  # the state is of no use in parts, so `skip` does not reach into it
    incidental: bool = False  # its tensors are only the insides of a generator or a loader
    as_data: bool = False  # no object is to be restored, so the files of savers are just bytes


class Claims:
    def __init__(self) -> None:
        self.tensors: dict[Tensor, tuple[Terms, str, Place | None]] = {}
        """Each with its name and its live counterpart."""
        self.counterparts: dict[Node, tuple[Place, Terms]] = {}
        """What the state has now where a container is claimed."""
        self.edits: dict[Branch, dict[Any, Place | None]] = {}
        """For each claimed branch, its skipped children: the live one to keep, if there is one."""

    def add(self, plan: Plan, stored: Node, key: str, name: Any, live: Place | None, terms: Terms) -> None:
        if isinstance(stored, Tensor):
            self.tensors.setdefault(stored, (terms, name, live))
        elif live is not None:
            self.counterparts.setdefault(stored, (live, terms))
        if isinstance(stored, Entry):
            plan.used.add(stored)
            plan.restored.append(key)
            return
        if stored in self.edits:  # by another path
            return
        if stored.notes.get("role") == "saver" and not terms.as_data:
            plan.mismatch(key, "a saver wrote it, and the state has no object there that it accepts")
            return
        if terms.as_data and str(stored.notes.get("role")).startswith("numpy."):
            terms = terms._replace(allocate=on_host("numpy"))  # a generator's insides suit no other framework
        beside: dict[Any, Any] = live.children if isinstance(live, Branch) else {}
        edits = self.edits[stored] = (
            _skipped(plan, stored, key, beside) if plan.skip and not terms.whole else {}
        )
        for child_name, child in stored.children.items():
            if child_name in edits:
                continue
            counterpart: Any = beside.get(child_name)
            if (
                type(child) is Branch
                and child.notes
                and _own_role(plan, counterpart) == child.notes.get("role", "")
            ):
                plan.offer(counterpart, child, join(key, child_name))
            else:
                self.add(plan, child, join(key, child_name), child_name, counterpart, terms)
        for child_name in beside.keys() - stored.children.keys() - edits.keys():
            if _own_role(plan, beside[child_name]) in ("module", "optimizer", "trackable", "saver"):
                plan.offer(beside[child_name], None, join(key, child_name))  # to be found missing


def _skipped(plan: Plan, stored: Branch, key: str, beside: dict[Any, Any]) -> dict[Any, Place | None]:
    children = stored.children | beside
    edits = {
        name: beside.get(name) for name, node in children.items() if plan.skip.covers(join(key, name), node)
    }
    role = stored.notes.get("role")
    if stored.kind in ("list", "tuple", "deque") or role not in _TAKE_ANY_KEYS:
        for name in (name for name, kept in edits.items() if kept is None):
            plan.mismatch(
                join(key, name), f"it is skipped, but its {role or stored.kind} needs a value there"
            )
    return edits


def _own_role(plan: Plan, live: Place | None) -> str | None:
    """The role of a module or the like. It cannot be made anew, so it is filled even inside an open place."""
    role = live.notes.get("role") if isinstance(live, Branch) else None
    is_rebuilt = role in _REBUILT_FROM_FIELDS or any(role in each.rebuilders for each in plan.live.adapters)
    return None if is_rebuilt else role
