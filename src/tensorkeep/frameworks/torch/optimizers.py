"""PyTorch optimizers: open places whose state is keyed by parameter, not by position."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from tensorkeep.frameworks.torch import dtensors, tensors
from tensorkeep.frameworks.torch.dtypes import torch_dtype
from tensorkeep.frameworks.torch.exact_load import load_exactly
from tensorkeep.frameworks.torch.flattened import refuse_flattened
from tensorkeep.frameworks.torch.pairing import Member, members_of, pair_members
from tensorkeep.source.entry import Spec, Tensor, Value
from tensorkeep.source.tree import Branch, Node, children_of, edges, join
from tensorkeep.source.values import class_name
from tensorkeep.state.claims import Terms
from tensorkeep.state.containers import Group
from tensorkeep.state.places import Place, Slot, TensorPlace, describe
from tensorkeep.state.plan import Part
from tensorkeep.state.stateful import STATE_DICT, Order

if TYPE_CHECKING:
    from tensorkeep.state.build import Builder
    from tensorkeep.state.plan import Plan
    from tensorkeep.state.walk import Walk

SCHEDULERS = "the schedulers that a plan restores"
_SCALARS = ("step", "mu_product", "eta", "mu")  # which torch keeps in float32 whatever the parameter is
_MEMBERSHIP = ("params", "param_names")
_SCHEDULED = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class OptimizerPlace(Group):
    takes_parts = True

    def __init__(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        super().__init__(optimizer, notes={"role": "optimizer", "class": class_name(type(optimizer))})
        self.closed = False
        self.groups_moved = False
        self._state_dict = state_dict
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        self._places: dict[str, Place] = {}
        # What the match decides: each parameter's stored state, and the hyperparameters that are taken.
        self._states: dict[Any, Node | None] = {}
        self._settings: list[dict[Any, Place]] = [{} for _ in optimizer.param_groups]
        self._extras: dict[Any, Node] = {}
        self._casts: dict[Any, tuple[Any, torch.dtype]] = {}  # where a warm start casts the parameter

    def announce(self, key: str, walk: Walk) -> Place:
        refuse_flattened(self._parameters)
        walk.postpone(partial(self.unfold, key, walk))  # until every parameter has its key
        return walk.remember(self)

    def unfold(self, key: str, walk: Walk) -> None:
        names: dict[int, Any] = {}
        for number, parameter in zip(self._numbers, self._parameters, strict=True):
            name, place = walk.locate(parameter, tensors.describe_tensor)
            if name:
                names[number], self._places[name] = name, place
            else:
                names[number] = walk.tensor_keys.get(id(parameter), number)
        named = {
            **self._state_dict,
            "state": {
                names.get(number, number): state for number, state in self._state_dict["state"].items()
            },
            "param_groups": [
                {**group, "params": [names[number] for number in group["params"]]}
                for group in self._state_dict["param_groups"]
            ],
        }
        self.adopt(named.items(), key, walk)
        if walk.saving:
            self.notes["shapes"] = [list(parameter.shape) for parameter in self._parameters]

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.postpone(Order.OPTIMIZER, partial(self._match, stored, key, plan))

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        if plan.is_partial:  # its parameters have their keys only in the whole state
            return plan.needs_whole_state()
        parts = children_of(stored)
        live_groups, groups = (
            list(children_of(side.get("param_groups")).values()) for side in (self.children, parts)
        )
        live, saved = members_of(live_groups) or [], members_of(groups)
        if not isinstance(stored, Branch) or not groups or saved is None:
            return plan.mismatch(key, f"{describe(stored)} is stored, but the state has an optimizer")
        pairs = self._other_class(stored, groups[0], key) or pair_members(live, saved, self._places, plan)
        if isinstance(pairs, str):
            return plan.mismatch(key, pairs)
        if len(pairs) < len(saved):
            plan.needs_whole_state()
        shapes = dict(zip(saved, stored.notes.get("shapes", ()), strict=False))
        self._match_states(
            live, saved, pairs, shapes, children_of(parts.get("state")), join(key, "state"), plan
        )
        if len(pairs) < len(saved) and plan.ties:
            _tie_states(saved, set(pairs.values()), children_of(parts.get("state")), join(key, "state"), plan)
        self._match_groups(live_groups, groups, pairs, join(key, "param_groups"), plan)
        for name, node in parts.items():  # what hooks and subclasses add
            if name not in ("state", "param_groups") and self._begins(node, join(key, name), name, plan):
                plan.claim(node, join(key, name), self.children.get(name))
                self._extras[name] = node
        return None

    def _begins(self, stored: Node, key: str, name: Any, plan: Plan) -> bool:
        return not plan.skip.covers(key, stored) and plan.begin(Part(self, f"other {name}", stored, key))

    def _other_class(self, stored: Branch, group: Node, key: str) -> str | None:
        saved, ours = stored.notes.get("class", "").rpartition(":")[2], self.notes["class"].rpartition(":")[2]
        if saved == ours:
            return None
        theirs = set(children_of(group)) - _SCHEDULED - set(_MEMBERSHIP)
        mine = set(self.target.param_groups[0]) - _SCHEDULED - set(_MEMBERSHIP)
        # A plain state_dict names no class, and may be from a release with fewer settings.
        if theirs != mine and (saved or (theirs - mine and mine - theirs)):
            return f"the state of {saved or 'another optimizer'} is stored, which {ours} cannot use"
        if saved:
            warnings.warn(f"{key!r} was saved from {saved}, whose settings now go into {ours}.", stacklevel=2)
        return None

    def _match_states(
        self,
        live: list[Member],
        saved: list[Member],
        pairs: dict[Member, Member],
        shapes: dict[Member, list[int]],
        states: Any,
        key: str,
        plan: Plan,
    ) -> None:
        live_states = self.children["state"].children
        tied = {place for _, place in plan.live.ties}
        for member, number, parameter in zip(live, self._numbers, self._parameters, strict=True):
            member_key = join(key, member.name)
            if plan.skip.covers(member_key, self):
                continue
            if member not in pairs:
                plan.missing.append(member_key)
                continue
            state, stored_name = states.get(pairs[member].name), pairs[member].name
            if not self._has_state_of(parameter):
                plan.used.update(node for _, node in edges(state, ""))
                continue
            is_guess = isinstance(stored_name, str) and not isinstance(member.name, str)
            if not plan.begin(Part(self, f"state {number}", state, join(key, stored_name), is_guess)):
                continue
            self._states[number] = state
            if state is None:  # it never had a gradient
                continue
            taken = plan.taken.get(self._places.get(member.name))  # type: ignore[arg-type]
            if isinstance(taken, Tensor) and torch_dtype(taken.spec) not in (None, parameter.dtype):
                self._casts[number] = torch_dtype(taken.spec), parameter.dtype
            shape = _shape_of(parameter)
            shape = taken.shape if shape is None and isinstance(taken, Tensor) else shape
            if shape is not None and not self._suits(shape, shapes.get(pairs[member]), state):
                plan.mismatch(
                    member_key, f"the stored state is not that of a parameter of shape {list(shape)}"
                )
            plan.claim(
                state, member_key, live_states.get(member.name), Terms(partial(_allocate, tied, parameter))
            )
        names = {member.name for member in saved}
        for name, state in states.items():
            if name not in names and self._begins(state, join(key, name), name, plan):  # of no one parameter
                plan.claim(state, join(key, name), live_states.get(name))
                self._states[name] = state

    def _has_state_of(self, parameter: torch.Tensor) -> bool:
        """False if another process keeps it."""
        return True

    def _suits(self, shape: tuple[int, ...], saved_shape: list[int] | None, state: Node) -> bool:
        if saved_shape is not None:
            return list(shape) == saved_shape
        # A plain state_dict has no shapes. Moments have their parameter's, or broadcast to it.
        moments = [
            node.shape for node in children_of(state).values() if isinstance(node, Tensor) and node.shape
        ]
        return (
            isinstance(self.target, torch.optim.LBFGS)
            or not moments
            or any(
                len(moment) == len(shape) and all(n in (1, m) for n, m in zip(moment, shape, strict=True))
                for moment in moments
            )
        )

    def _match_groups(
        self, live_groups: list[Any], groups: list[Node], pairs: dict[Member, Member], key: str, plan: Plan
    ) -> None:
        for number, live in enumerate(live_groups):
            group_key = join(key, number)
            sources = {theirs.group for ours, theirs in pairs.items() if ours.group == number}
            if not live.children["params"].value and number < len(groups):
                sources = {number}
            if plan.skip.covers(group_key, live):
                continue
            if not sources:
                plan.missing.append(group_key)
                continue
            if len(sources) > 1:
                plan.mismatch(group_key, f"its parameters were saved in different groups, {sorted(sources)}")
                continue
            self.groups_moved |= sources != {number}
            part = Part(self, f"group {number}", groups[min(sources)], group_key)
            settings = children_of(part.stored)
            if not plan.begin(part):
                scheduled = () if plan.is_overtaken(part) else self._rescheduled(settings, plan)
                settings = {name: node for name, node in settings.items() if name in scheduled}
            for name, node in settings.items():
                if name in _MEMBERSHIP or plan.skip.covers(join(group_key, name), node):
                    plan.used.add(node)
                    continue
                current = live.children.get(name)
                # A tensor learning rate keeps its identity, which a compiled step depends on.
                taker = current if isinstance(current, TensorPlace) else Slot(current)
                self._settings[number][name] = taker
                plan.offer(taker, node, join(group_key, name))
                _report_change(
                    current, node, join(group_key, name), name == "lr" and "initial_lr" in live.children, plan
                )

    def _rescheduled(self, settings: Any, plan: Plan) -> set[str]:
        """The settings that a scheduler overwrote when it was made, if it comes later than its optimizer."""
        if not any(scheduler.optimizer is self.target for scheduler in plan.shared.get(SCHEDULERS, ())):
            return set()
        return {"lr", *_SCHEDULED, *(("momentum", "betas") if "base_momentum" in settings else ())}

    def attributes(self) -> dict[str, Any]:
        # An optimizer copies only three attributes. A scheduler's wrapper of `step` belongs to the original.
        return {name: value for name, value in vars(self.target).items() if name != "step"}

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Branch) and stored.notes.get("role") == "optimizer"

    def result(self, builder: Builder) -> Any:
        if not (self._states or self._extras or any(self._settings)):
            return self.target
        state = dict(self._state_dict["state"])
        for number, node in self._states.items():
            if node is None:
                state.pop(number, None)
            else:
                state[number] = builder.build(node)
            if number in self._casts and isinstance(state.get(number), dict):
                state[number] = _cast_moments(state[number], *self._casts[number])
        groups = [
            group | {name: builder.result(taker) for name, taker in settings.items()}
            for group, settings in zip(self._state_dict["param_groups"], self._settings, strict=True)
        ]
        extras = {name: builder.build(node) for name, node in self._extras.items()}
        state_dict = self._state_dict | extras | {"state": state, "param_groups": groups}
        builder.later(Order.OPTIMIZER, self, partial(self._load, state_dict))
        return self.target

    def _load(self, state_dict: dict[str, Any]) -> None:
        load_exactly(self.target, state_dict)


def _tie_states(saved: list[Member], paired: set[Member], states: Any, key: str, plan: Plan) -> None:
    """Two stages of a pipeline each store a weight that is one here. Their states for it must be equal."""
    owners = {plan.stored.find(each.name): each for each in saved if isinstance(each.name, str)}
    for _, *weights in list(plan.ties):
        members = [owners[each] for each in weights if each in owners and owners[each].name in states]
        if len(members) == 2 and len(paired.intersection(members)) == 1:
            taken, other = members if members[0] in paired else members[::-1]
            if not plan.skip.covers(other_key := join(key, other.name), states[other.name]):
                plan.tie(states[taken.name], states[other.name], other_key)


def _cast_moments(state: dict[Any, Any], old: torch.dtype, new: torch.dtype) -> dict[Any, Any]:
    """A step fails unless the moments that had their parameter's dtype still have it."""
    return {
        name: value.to(new)
        if torch.is_tensor(value) and value.dtype == old and name not in _SCALARS
        else value
        for name, value in state.items()
    }


def _shape_of(parameter: torch.Tensor) -> tuple[int, ...] | None:
    return None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def _report_change(current: Place | None, stored: Node, key: str, is_scheduled: bool, plan: Plan) -> None:
    if isinstance(current, Value) and isinstance(stored, Value) and current.value != stored.value:
        plan.remarks.append(f"{key} was {current.read()!r}, and the checkpoint sets it to {stored.read()!r}.")
        if not is_scheduled:
            how = "skip='lr', which covers the schedule too" if key.endswith("_lr") else "its key in skip="
            plan.surprises.append(f"{plan.remarks[-1]} To keep the live value, pass {how}.")


def _allocate(
    tied: set[Any], parameter: torch.Tensor, plan: Plan, spec: Spec, name: str, live: Place | None
) -> TensorPlace:
    """Fused kernels go silently wrong unless a moment has its parameter's strides."""
    if spec.traits.get("framework", "torch") != "torch":
        return plan.new_tensor(spec.traits["framework"], spec)
    like_parameter = spec.shape == parameter.shape and parameter.layout is torch.strided and name != "step"
    if dtensors.is_dtensor(parameter) and (like_parameter or spec.shape):
        if isinstance(live, dtensors.DTensorPlace) and live not in tied and live.accepts(spec):
            return live
        return dtensors.new_like(parameter, spec) or plan.new_tensor("numpy", spec)
    if isinstance(live, tensors.TorchTensor) and live not in tied and live.accepts(spec):
        moment = live.target
        if not moment.is_meta and (not like_parameter or moment.stride() == parameter.stride()):
            return live
    # Step counts and other scalars live on the host unless the optimizer had moved them.
    on_host = not like_parameter and not spec.shape and "device" not in spec.traits
    place = tensors.new_tensor(
        spec, "cpu" if on_host else tensors.real_device(parameter), parameter if like_parameter else None
    )
    return place or plan.new_tensor("numpy", spec)


def describe_optimizer(optimizer: Optimizer, key: str, walk: Walk) -> Place:
    state_dict = optimizer.state_dict()
    try:
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        is_usual = isinstance(state_dict["state"], dict) and sizes == [
            len(g["params"]) for g in optimizer.param_groups
        ]
    except (KeyError, TypeError, AttributeError):
        is_usual = False
    if not is_usual:  # a wrapper with a layout of its own
        return STATE_DICT._replace(order=Order.OPTIMIZER).describe(optimizer, key, walk)
    return OptimizerPlace(optimizer, state_dict).announce(key, walk)
