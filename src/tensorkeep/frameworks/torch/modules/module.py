"""The place of a whole module: it checks what a restore would do to the module, and finishes the restore."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.nn import Module

from tensorkeep.contract.places import Builder, Order, Place, Plan, Walk
from tensorkeep.errors import CheckpointError, first_few, warn
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.modules import attributes, dropped_values, lora, peft_restore, pretrained
from tensorkeep.frameworks.torch.modules.attributes import Attribute
from tensorkeep.frameworks.torch.modules.contents import ModuleContents
from tensorkeep.frameworks.torch.modules.loading import load_through_torch
from tensorkeep.frameworks.torch.modules.structure import is_ordinary
from tensorkeep.frameworks.torch.modules.submodule import SubmodulePlace
from tensorkeep.objects.values import AnyValue
from tensorkeep.tree import roles
from tensorkeep.tree.nodes import Node, edges, join, role_of
from tensorkeep.tree.values import class_name

_DROPPED = "the module gives it in state_dict(), but does not take it back. Give it a load hook that does"


def describe_module(module: Module, key: str, walk: Walk) -> Place:
    """Returns the place of a module, and visits all that it holds."""
    place = walk.remember(ModulePlace(module, key))
    place.contents.visit(walk)
    if walk.saving:
        pretrained.note_models(place.contents)
        pretrained.note_untrained(place.contents)
    return place


class ModulePlace(SubmodulePlace):
    """The closed place of the outermost module, with one branch beneath it for each submodule."""

    __slots__ = ("_dropped_keys", "_unverified", "contents")

    def __init__(self, module: Module, key: str) -> None:
        super().__init__(module, "", key)
        self.contents = ModuleContents(self)
        self.notes["class"] = class_name(type(self.contents.structure.parts[""].module))
        self._unverified: dict[str, Node] = {}
        """The stored values for which only the real load can show whether the module takes them."""
        self._dropped_keys: list[str] = []
        """The keys that the module does not take, and that a warm start goes on without."""

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        self.stored = self.stored or stored
        peft_restore.match_adapters(self.contents, stored, key, plan)
        super().match(stored, key, plan)
        contents = self.contents
        if contents.copied:
            plan.postpone(Order.MODULE, partial(self._tie_copies, key, plan))
        if contents.lora_layers or not all(map(is_ordinary, contents.structure.modules())):
            plan.postpone(Order.MODULE, partial(self._check, plan))

    def _tie_copies(self, key: str, plan: Plan) -> None:
        """Requires equal stored values for the copies that `state_dict()` gives of one tied parameter."""
        firsts: dict[int, Node] = {}
        for name, parameter in self.contents.copied.items():
            stored = plan.taken.get(self.contents.places[name])
            if stored is not None and (first := firsts.setdefault(id(parameter), stored)) is not stored:
                plan.require_equal(first, stored, join(key, name.replace(".", "/")))

    def _check(self, plan: Plan) -> None:
        """Refuses a restore whose keys and shapes fit, but which would still leave the module wrong."""
        contents = self.contents
        taken = {name: plan.taken[place] for name, place in contents.places.items() if place in plan.taken}
        for weight in contents.quantized:
            for name, reason in weight.objections(taken).items():
                plan.mismatch(contents.key_of(name), reason)
        for layer in contents.lora_layers:
            names, filled = layer.names(plan)
            if objection := lora.objection(layer.target, layer.stored_note(lora.NOTE), names, filled):
                for name in filled:
                    plan.mismatch(contents.key_of(layer.prefix + name), objection)
        if not plan.mismatches:
            self._check_dropped_values(taken, plan)

    def _check_dropped_values(self, taken: dict[str, Node], plan: Plan) -> None:
        """Refuses stored values that the module's load would silently ignore. A warm start only warns."""
        contents = self.contents
        scales = contents.scale_names()
        candidates = {}
        for name in dropped_values.candidates_among(contents.structure, contents.state_dict):
            place = contents.places[name]
            if name in taken and name not in scales:
                candidates[name] = place.live if isinstance(place, AnyValue) else place
        dropped, unverified = dropped_values.find(
            contents.structure, self.target, contents.state_dict, candidates, taken, plan
        )
        if plan.is_warm:
            self._dropped_keys = [contents.key_of(name) for name in dropped]
            return
        self._unverified = {name: taken[name] for name in unverified}
        for name in dropped:
            plan.mismatch(contents.key_of(name), _DROPPED)

    def copy_into(self, copies: dict[int, Any]) -> None:
        for weight in self.contents.quantized:
            weight.copy_into(copies)

    def stands_for(self, stored: Node) -> bool:
        return role_of(stored) == roles.MODULE

    def result(self, builder: Builder) -> Any:
        for delegate in self.contents.delegates:
            builder.result(delegate)
        if restored := self._restored_values(builder):
            builder.later(Order.MODULE, self, partial(self._load, restored, builder.plan))
        self._restore_attributes(builder)
        self._restore_merged_flags(builder)
        if self._dropped_keys:
            keys = first_few(self._dropped_keys)
            _remark(builder.plan, f"Not loaded, since the module does not take them: {keys}.")
        return self.target

    def _restored_values(self, builder: Builder) -> dict[str, Any]:
        """Returns, by dotted name, the values of `state_dict()` that this restore gives."""
        contents, taken = self.contents, builder.plan.taken
        values = {
            name: builder.result(place)
            for name, place in contents.places.items()
            if (_takes_anything(place, taken) if place.closed else place in taken)
        }
        for prefix, submodule in contents.submodules.items():
            if attributes.is_metric(submodule.target):
                for name in submodule.takers:
                    if prefix + name in values and attributes.is_open_state(submodule.target, name):
                        live = contents.state_dict[prefix + name]
                        values[prefix + name] = attributes.in_form_of(live, values[prefix + name])
            if submodule.migrated is not None:
                values |= {prefix + name: builder.build(node) for name, node in submodule.migrated.items()}
        return values

    def _restore_attributes(self, builder: Builder) -> None:
        """Sets the state that is kept in plain attributes, and warns of any that the checkpoint lacks."""
        plan, lacking = builder.plan, []
        for submodule in self.contents.submodules.values():
            if not submodule.has_extra_children:
                continue
            for name, taker in submodule.takers.items():
                if not isinstance(taker, Attribute):
                    continue
                key = join(submodule.key, name)
                if taker.is_due:
                    builder.later(Order.MODULE, self, partial(taker.put, builder.result(taker)))
                elif submodule.stored is not None and not plan.is_stored(key) and not plan.skips(key):
                    lacking.append(key)
        lacking = [key for key in lacking if not key.endswith(private.LORA_CACHES)]
        if lacking and not plan.is_warm:
            _remark(plan, f"The checkpoint lacks {first_few(lacking)}, so the live values are kept.")

    def _restore_merged_flags(self, builder: Builder) -> None:
        """Tells each LoRA layer whether its restored weight has an adapter merged into it."""
        plan, unknown = builder.plan, []
        for layer in self.contents.lora_layers:
            if lora.takes_base(layer.target, layer.names(plan)[1]):
                merged = layer.stored_note(lora.NOTE)
                if merged is not None:
                    builder.later(Order.MODULE, self, partial(lora.set_merged, layer.target, merged))
                elif layer.notes[lora.NOTE] or (layer.stored_note("role") and not plan.is_warm):
                    unknown.append(layer.key)
        if unknown:
            _remark(
                plan,
                f"The checkpoint does not say whether an adapter was merged into {first_few(unknown, 3)}. "
                "It is taken to be as in the live model.",
            )

    def _load(self, restored: dict[str, Any], plan: Plan) -> None:
        """Finishes the restore once the tensors have been filled.

        Only hooks, extra state and packed weights need torch's own load as well.
        """
        structure = self.contents.structure
        modules = structure.modules()
        if not all(map(is_ordinary, modules)):
            self._verify(load_through_torch(self.contents, restored), plan)
            for weight in self.contents.quantized:
                weight.put(restored)
            for module in modules:
                attributes.forget_result(module)
        on_meta = [
            prefix + name
            for prefix, part in structure.parts.items()
            for name, tensor in private.tensors_of(part.module)
            if tensor is not None and tensor.is_meta
        ]
        if on_meta:
            _remark(
                plan,
                f"Still on the meta device, without values: {first_few(on_meta)}. Initialise them before "
                "use; to_empty() alone leaves them garbage. For buffers that no checkpoint holds, build the "
                "model under accelerate's init_empty_weights(), which keeps buffers real.",
            )

    def _verify(self, unexpected: list[str], plan: Plan) -> None:
        """Raises if the real load has dropped a value that no trial could check beforehand."""
        torch_name = self.contents.structure.torch_name
        suspects = {name: node for name, node in self._unverified.items() if torch_name(name) in unexpected}
        after = self.target.state_dict() if suspects else {}
        for name, stored in suspects.items():
            if not dropped_values.is_restored(stored, after.get(torch_name(name)), plan):
                raise CheckpointError(f"{self.contents.key_of(name)!r}: {_DROPPED}, or name it in skip=.")


def _remark(plan: Plan, line: str) -> None:
    """Puts a line into both the status and the log."""
    plan.messages.remarks.append(line)
    warn(line)


def _takes_anything(place: Any, taken: dict[Any, Node]) -> bool:
    return any(node in taken and not node.closed for _, node in edges(place, ""))  # type: ignore[union-attr]
