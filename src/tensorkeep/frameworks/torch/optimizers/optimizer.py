"""The place of a PyTorch optimizer, whose state is stored by each parameter's key and not by its position."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from tensorkeep.contract.places import Builder, ClaimOptions, Order, Part, Place, Plan, Walk
from tensorkeep.frameworks.torch import gradients, private
from tensorkeep.frameworks.torch.fsdp1 import refuse_flattened
from tensorkeep.frameworks.torch.optimizers import low_bit, moments, trainable
from tensorkeep.frameworks.torch.optimizers.launch_settings import (
    KERNEL_OPTIONS,
    MEMBER_FIELDS,
    SCHEDULER_FIELDS,
    group_launch,
)
from tensorkeep.frameworks.torch.optimizers.loading import load_exactly
from tensorkeep.frameworks.torch.optimizers.pairing import Member, members_of, pair_members, tie_states
from tensorkeep.frameworks.torch.optimizers.param_groups import GroupMatch
from tensorkeep.frameworks.torch.optimizers.updates import TorchUpdater
from tensorkeep.frameworks.torch.tensors import describe_subclass, describe_tensor, subclasses
from tensorkeep.frameworks.torch.tensors.dtypes import torch_dtype
from tensorkeep.objects import settings
from tensorkeep.objects.containers import Group
from tensorkeep.objects.stateful import STATE_DICT
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Branch, Node, children_of, describe, edges, join, role_of
from tensorkeep.tree.values import class_name

ACCELERATED_OPTIMIZER = "AcceleratedOptimizer"
SCHEDULERS = "the schedulers that a plan restores"
"""The key in `Plan.shared` of a list of those schedulers."""
# The name of an optimizer that this one steps is this prefix, and then the attribute that holds it.
_INNER = "inner."


class OptimizerPlace(Group):
    """The open place of an optimizer. It takes each parameter's state, and each group, separately.

    `wrapper` is accelerate's optimizer around it, if there is one. `is_inner` says that another optimizer
    steps it. A subclass may override `inner_optimizers`, `has_state_of` and `load`.
    """

    takes_parts = True

    def __init__(
        self, optimizer: Optimizer, state_dict: dict[str, Any], wrapper: Any = None, is_inner: bool = False
    ) -> None:
        super().__init__(optimizer, notes={"role": roles.OPTIMIZER, "class": class_name(type(optimizer))})
        self.closed = False
        self.groups_moved = False
        """Whether any group was saved at another position, which a scheduler cannot follow."""
        self._is_inner = is_inner
        self._state_dict, self._wrapper = state_dict, wrapper
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        self._places: dict[str, Place] = {}
        # The match fills in the rest: each parameter's stored state, and the hyperparameters to take.
        self._states: dict[Any, Node | None] = {}
        self.groups: dict[int, GroupMatch] = {}
        self._extras: dict[Any, Node] = {}
        # For each parameter that a warm start casts, this has the stored and the live dtype.
        self._casts: dict[Any, tuple[Any, torch.dtype]] = {}

    def announce(self, key: str, walk: Walk) -> Place:
        """Adds this place to the walk, and returns it. Its children are visited later."""
        refuse_flattened(self.parameters)
        walk.postpone(partial(self.unfold, key, walk))  # It must wait until every parameter has its key.
        return walk.remember(self)

    def unfold(self, key: str, walk: Walk) -> None:
        """Visits the optimizer's `state_dict()`, with each parameter's key in place of its number."""
        names: dict[int, Any] = {}
        for number, parameter in zip(self._numbers, self.parameters, strict=True):
            name, place = walk.locate(parameter, describe_tensor)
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
        optimizer = self.target
        if walk.saving:
            numbers = dict(zip(map(id, self.parameters), self._numbers, strict=True))
            for parameter, name, moment in low_bit.partly_quantized(optimizer):
                owner = join(join(key, "state"), names[numbers[id(parameter)]])
                walk.visit(moment, join(owner, name), describe_subclass)
        self.adopt(named.items(), key, walk)
        self._launches = [
            group_launch(optimizer, n, is_late=walk.is_late) for n in range(len(named["param_groups"]))
        ]
        self._module_places = trainable.modules_of(self.parameters, walk)
        for module in self._module_places:
            trainable.record(module, optimizer, walk)
        if not self._is_inner:
            gradients.watch(optimizer)
        by_name = {names[number]: each for number, each in zip(self._numbers, self.parameters, strict=True)}
        self._gradients = gradients.Gradients(optimizer, by_name, self._wrapper)
        if not self._is_inner and (not walk.saving or self._gradients.are_pending()):
            accumulated = gradients.GradientsPlace(self._gradients)
            self.children[gradients.NAME] = accumulated.announce(join(key, gradients.NAME), walk)
        for name, inner in self.inner_optimizers(walk).items():
            place = OptimizerPlace(inner, inner.state_dict(), is_inner=True)
            self.children[name] = place.announce(join(key, name), walk)
        records = [settings.with_earlier(join(key, n), each) for n, each in enumerate(self._launches)]
        if walk.saving:
            self.notes["shapes"] = [list(parameter.shape) for parameter in self.parameters]
            self.notes[settings.NOTE] = records
            if private.takes_step_hooks(optimizer):
                stored = [(by_name[name], place) for name, place in self._places.items()]
                walk.updaters.append(TorchUpdater(optimizer, stored, self.children["state"]))

    @property
    def launch_record(self) -> list[settings.Values]:
        """The settings that each group had at the launch, as a save records them."""
        return [launch.record for launch in self._launches]

    def inner_optimizers(self, walk: Walk) -> dict[str, Optimizer]:
        """Returns the optimizers that this one holds, unless their state is stored some other way."""
        optimizer, found = self.target, {}
        for name, value in vars(optimizer).items():
            for number, each in enumerate(value if type(value) in (list, tuple) else [value]):
                if (
                    isinstance(each, Optimizer)
                    and each.state is not optimizer.state
                    and not walk.has_met(each)
                ):
                    found[f"{_INNER}{name}" + (f".{number}" if each is not value else "")] = each
        if walk.saving:
            # The outer optimizer's own state_dict() may already have their tensors.
            return {name: each for name, each in found.items() if not _is_stored(each, walk)}
        return found

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        plan.postpone(Order.OPTIMIZER, partial(self._match, stored, key, plan))

    def _match(self, stored: Node, key: str, plan: Plan) -> None:
        """Pairs the parameters, and then matches their states, the groups, and whatever else is stored."""
        if plan.is_partial:
            # The parameters have their keys only in the whole state.
            return plan.needs_whole_state()
        parts = children_of(stored)
        live_groups = list(children_of(self.children.get("param_groups")).values())
        groups = list(children_of(parts.get("param_groups")).values())
        live, saved = members_of(live_groups) or [], members_of(groups)
        if not isinstance(stored, Branch) or not groups or saved is None:
            return plan.mismatch(key, f"{describe(stored)} is stored, but the state has an optimizer")
        pairs = self._class_objection(stored, groups[0], plan) or pair_members(
            live, saved, self._places, self._module_places, plan
        )
        if isinstance(pairs, str):
            return plan.mismatch(key, pairs)
        if len(pairs) < len(saved):
            plan.needs_whole_state()
        shapes = dict(zip(saved, stored.notes.get("shapes", ()), strict=False))
        states, state_key = children_of(parts.get("state")), join(key, "state")
        self._match_states(live, pairs, shapes, states, state_key, plan)
        self._match_unowned_states(saved, states, state_key, plan)
        if len(pairs) < len(saved) and plan.required_equal:
            tie_states(saved, set(pairs.values()), states, state_key, plan)
        self._match_groups(
            live_groups, groups, settings.recorded_in(stored), pairs, join(key, "param_groups"), plan
        )
        for module in self._module_places:
            trainable.match(module, self.target, plan)
        own = self._match_own_parts(stored, key, plan)
        # Hooks and subclasses may add further entries to the state dict.
        for name, node in parts.items():
            is_extra = name not in ("state", "param_groups", *own)
            if is_extra and self._begin_extra(node, join(key, name), name, plan):
                plan.claim(node, join(key, name), self.children.get(name))
                self._extras[name] = node
        return None

    def _match_own_parts(self, stored: Branch, key: str, plan: Plan) -> list[str]:
        """Matches the gradients and the inner optimizers, which need not be stored. Returns their names."""
        own = [name for name in self.children if name == gradients.NAME or str(name).startswith(_INNER)]
        for name in own:
            node, part_key = stored.children.get(name), join(key, name)
            if name == gradients.NAME:
                self._match_gradients(node, part_key, plan)
            elif node is not None:
                plan.offer(self.children[name], node, part_key)
            elif settings.NOTE not in stored.notes and type(self.target).state_dict is Optimizer.state_dict:
                plan.messages.warnings.append(f"{part_key} is not in the checkpoint, and keeps its state.")
        return own

    def _match_gradients(self, stored: Node | None, key: str, plan: Plan) -> None:
        """Plans to restore the accumulated gradients, or to drop the live ones if none are stored."""
        if plan.is_warm:
            # They belong to an update of the other run, so they are not read.
            if stored is not None:
                plan.use(*(each for _, each in edges(stored, "")))
            return
        if (stored and plan.skips(key, stored)) or not plan.begin_part(self, gradients.NAME, stored, key):
            return
        if stored is None:
            plan.later(Order.SCHEDULER, self, self._gradients.drop_if_pending)
        else:
            place = self.children[gradients.NAME]
            plan.assign(place, stored)
            place.match(stored, key, plan)

    def _begin_extra(self, stored: Node, key: str, name: Any, plan: Plan) -> bool:
        """Says whether this plan takes an entry that belongs to no parameter or group, and records it."""
        return not plan.skips(key, stored) and plan.begin(Part(self, f"other {name}", stored, key))

    def _class_objection(self, stored: Branch, group: Node, plan: Plan) -> str | None:
        """Returns an objection if the stored state is that of another kind of optimizer, or `None`."""
        saved, ours = stored.notes.get("class", "").rpartition(":")[2], self.notes["class"].rpartition(":")[2]
        # accelerate's wrapper does not say which class it wrapped.
        saved = "" if saved == ACCELERATED_OPTIMIZER else saved
        if saved.rpartition(".")[2] == ours.rpartition(".")[2]:
            return None
        theirs = set(children_of(group)) - SCHEDULER_FIELDS - {*MEMBER_FIELDS, *KERNEL_OPTIONS}
        mine = set(self.target.param_groups[0]) - SCHEDULER_FIELDS - {*MEMBER_FIELDS, *KERNEL_OPTIONS}
        # A plain state_dict names no class, and may be from a release with fewer settings.
        if (saved and (theirs != mine or not plan.is_warm)) or (theirs - mine and mine - theirs):
            return f"the state of {saved or 'another optimizer'} is stored, which {ours} cannot use"
        return None

    def _match_states(
        self,
        live: list[Member],
        pairs: dict[Member, Member],
        shapes: dict[Member, list[int]],
        states: Any,
        key: str,
        plan: Plan,
    ) -> None:
        """Claims the stored state of each paired parameter, and reports the others as missing."""
        live_states = self.children["state"].children
        tied = {place for _, place in plan.live.ties}
        for member, number, parameter in zip(live, self._numbers, self.parameters, strict=True):
            member_key = join(key, member.name)
            if plan.skips(member_key, self):
                continue
            if member not in pairs:
                plan.report_missing(member_key)
                continue
            state, stored_name = states.get(pairs[member].name), pairs[member].name
            if not self.has_state_of(parameter):
                plan.use(*(node for _, node in edges(state, "")))
                continue
            is_guess = isinstance(stored_name, str) and not isinstance(member.name, str)
            if not plan.begin(Part(self, f"state {number}", state, join(key, stored_name), is_guess)):
                continue
            self._states[number] = state
            if state is None:
                # The parameter never had a gradient.
                continue
            taken = plan.taken.get(self._places.get(member.name))  # type: ignore[arg-type]
            if isinstance(taken, Tensor) and torch_dtype(taken.spec) not in (None, parameter.dtype):
                self._casts[number] = torch_dtype(taken.spec), parameter.dtype
                moments.check_range(state, taken.dtype, self._places[str(member.name)], member_key)
            shape = _shape_of(parameter)
            shape = taken.shape if shape is None and isinstance(taken, Tensor) else shape
            if shape is not None and not moments.fit_shape(
                self.target, shape, shapes.get(pairs[member]), state
            ):
                plan.mismatch(
                    member_key, f"the stored state is not that of a parameter of shape {list(shape)}"
                )
            plan.claim(
                state,
                member_key,
                live_states.get(member.name),
                ClaimOptions(
                    partial(moments.allocate, tied, parameter),
                    new_subclass=partial(low_bit.blank_moment, self.target, parameter),
                ),
            )

    def _match_unowned_states(self, saved: list[Member], states: Any, key: str, plan: Plan) -> None:
        """Claims the entries of the stored `state` that belong to no one parameter."""
        live_states = self.children["state"].children
        names = {member.name for member in saved}
        for name, state in states.items():
            if name not in names and self._begin_extra(state, join(key, name), name, plan):
                plan.claim(state, join(key, name), live_states.get(name))
                self._states[name] = state

    def has_state_of(self, parameter: torch.Tensor) -> bool:
        """Says whether this process keeps the parameter's state, and not another rank."""
        return True

    def _match_groups(
        self,
        live_groups: list[Any],
        groups: list[Node],
        records: Any,
        pairs: dict[Member, Member],
        key: str,
        plan: Plan,
    ) -> None:
        """Matches each live group with the stored group that its parameters were in."""
        for number, live in enumerate(live_groups):
            group_key = join(key, number)
            sources = {theirs.group for ours, theirs in pairs.items() if ours.group == number}
            if not live.children["params"].value and number < len(groups):
                sources = {number}
            if plan.skips(group_key, live):
                continue
            if not sources:
                plan.report_missing(group_key)
                continue
            if len(sources) > 1:
                plan.mismatch(group_key, f"its parameters were saved in different groups, {sorted(sources)}")
                continue
            self.groups_moved |= sources != {number}
            (source,) = sources
            part = Part(self, f"group {number}", groups[source], group_key)
            recorded = records[source] if type(records) is list and source < len(records) else None
            stored = children_of(part.stored)
            match = self.groups[number] = GroupMatch(self.target, live, self._launches[number])
            if plan.begin(part):
                match.compare(stored, recorded, group_key, plan, self._has_scheduler(plan))
            else:
                scheduled = () if plan.is_superseded(part) else self._overwritten_by_scheduler(stored, plan)
                stored = {name: node for name, node in stored.items() if name in scheduled}
            match.take(stored, group_key, plan)

    def _overwritten_by_scheduler(self, stored: Any, plan: Plan) -> set[str]:
        """Returns the settings to restore again for a scheduler that comes after its optimizer.

        The scheduler overwrote them when it was made.
        """
        if not self._has_scheduler(plan):
            return set()
        return {"lr", *SCHEDULER_FIELDS, *(("momentum", "betas") if "base_momentum" in stored else ())}

    def _has_scheduler(self, plan: Plan) -> bool:
        """Says whether this plan also restores a scheduler of this optimizer."""
        return any(scheduler.optimizer is self.target for scheduler in plan.shared.get(SCHEDULERS, ()))

    def attributes(self) -> dict[str, Any]:
        # An optimizer copies only three attributes. A scheduler's wrapper of `step` belongs to the original.
        return {name: value for name, value in vars(self.target).items() if name != "step"}

    def copy_into(self, copies: dict[int, Any]) -> None:
        for _, place in edges(self.children["state"], ""):
            if isinstance(place, subclasses.SubclassPlace):
                place.copy_into(copies)

    def stands_for(self, stored: Node) -> bool:
        return role_of(stored) == roles.OPTIMIZER

    def result(self, builder: Builder) -> Any:
        if not (self._states or self._extras or any(each.takers for each in self.groups.values())):
            return self.target
        state = dict(self._state_dict["state"])
        for number, node in self._states.items():
            if node is None:
                state.pop(number, None)
            else:
                state[number] = builder.build(node)
            if number in self._casts and isinstance(state.get(number), dict):
                state[number] = moments.cast_state(state[number], *self._casts[number])
        groups = [
            group | (self.groups[number].result(builder) if number in self.groups else {})
            for number, group in enumerate(self._state_dict["param_groups"])
        ]
        extras = {name: builder.build(node) for name, node in self._extras.items()}
        state_dict = self._state_dict | extras | {"state": state, "param_groups": groups}
        builder.later(Order.OPTIMIZER, self, partial(self.load, state_dict))
        return self.target

    def load(self, state_dict: dict[str, Any]) -> None:
        """Hands the optimizer its restored state, in the form of its `state_dict()`."""
        load_exactly(self.target, state_dict)


def _shape_of(parameter: torch.Tensor) -> tuple[int, ...] | None:
    """Returns a parameter's shape, or `None` if it is lazy and has none yet."""
    return None if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def _is_stored(inner: Optimizer, walk: Walk) -> bool:
    """Says whether the walk has already met all the tensors of an inner optimizer's state."""
    values = (each for state in inner.state.values() if isinstance(state, dict) for each in state.values())
    held = [each for each in values if torch.is_tensor(each)]
    return bool(held) and all(map(walk.has_met, held))


def describe_optimizer(optimizer: Any, key: str, walk: Walk) -> Place:
    """Returns the place of an optimizer, or of the one that accelerate has wrapped."""
    wrapper = None
    # accelerate's wrapper hides the optimizer's class, and adds no state.
    while type(optimizer).__name__ == ACCELERATED_OPTIMIZER:
        wrapper, optimizer = wrapper or optimizer, optimizer.optimizer
    if wrapper and (walk.has_met(optimizer) or type(optimizer).__module__.startswith("torch.distributed.")):
        return walk.visit(optimizer, key)
    state_dict = optimizer.state_dict()
    try:
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        live_sizes = [len(group["params"]) for group in optimizer.param_groups]
        is_usual = isinstance(state_dict["state"], dict) and sizes == live_sizes
    except (KeyError, TypeError, AttributeError):
        is_usual = False
    if not is_usual:
        # A wrapper with a layout of its own is stored like any other object with a state_dict().
        return STATE_DICT._replace(order=Order.OPTIMIZER).describe(optimizer, key, walk)
    return OptimizerPlace(optimizer, state_dict, wrapper).announce(key, walk)
