"""Matches an adapter's own files with a peft model, and checks that an adapter is read as it was trained."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensorkeep.contract.places import Order, Plan
from tensorkeep.frameworks.torch.modules import lora, peft_models
from tensorkeep.frameworks.torch.modules.contents import ModuleContents
from tensorkeep.frameworks.torch.modules.peft_models import PeftModel
from tensorkeep.tree import adapter_names, pretrained
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node, edges, join

# The settings that change what the same tensors compute, and that no key or shape shows.
_DECISIVE = (
    *("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora", "scaling", "alora_invocation_tokens"),
    *("trainable_token_indices", "token_indices", "random_loc_seed", "ifft2_norm"),
    *("use_cayley_neumann", "num_cayley_neumann_terms", "coft"),
)
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)


def match_adapters(contents: ModuleContents, stored: Node, key: str, plan: Plan) -> None:
    """Call it before a module's children are matched, since it may tell the plan where they are stored."""
    for model in peft_models.models_in(contents):
        _Match(model, contents, stored, key, plan).begin()


class _Match:
    """The restore of one model with adapters."""

    def __init__(self, model: PeftModel, contents: ModuleContents, top: Node, key: str, plan: Plan) -> None:
        self._model, self._contents, self._plan = model, contents, plan
        self._key = join(key, model.prefix[:-1].replace(".", "/")) if model.prefix else key
        self._stored = plan.spellings(self._key)
        nodes = [node for _, node in self._stored.nodes] + ([] if model.prefix else [top])
        self._record = next(filter(None, map(pretrained.record_of, nodes)), None)
        if self._record is None:  # A file that a view has moved is still one flat table, with its note.
            whole = pretrained.record_of(plan.stored.root)
            self._record = whole if whole and whole.is_read else None
        if self._record and self._record.library != pretrained.PEFT:
            self._record = None

    def begin(self) -> None:
        adapter, record = self._adapter_for_files(), self._record
        own = self._model.tensors_of(adapter)
        # The name of a copy in modules_to_save is also that of a plain model's weight, so it shows nothing.
        telling = (each for name, each in own.items() if f".{adapter_names.COPIES}." not in f".{name}")
        if any(each and self._find(each) for each in telling):
            config = record.config(next(iter(record.configs))) if record and record.configs else {}
            self._match_files(adapter, config)
            self._plan.postpone(Order.MODULE, partial(self._compare, adapter, config, has_base=False))
        elif record:
            for name in record.configs:
                # Files that a view has given the model's names may be for any of its adapters.
                for ours in self._model.adapters if record.is_read else {name} & self._model.adapters.keys():
                    check = partial(self._compare, ours, record.config(name), has_base=True)
                    self._plan.postpone(Order.MODULE, check)

    def _adapter_for_files(self) -> str:
        """Returns the adapter that files are for. peft names a folder after any but the default one."""
        names = list(self._model.adapters)
        folders = self._record.configs if self._record and self._record.is_read else ()
        return next((name for name in (*folders, "default") if name in names), None) or self._active(names)

    def _active(self, names: list[str]) -> str:
        layers = self._model.layers.values()
        return next((name for layer in layers for name in layer.active_adapters if name in names), names[0])

    def _live_key(self, name: str) -> str:
        return join(self._key, name.replace(".", "/"))

    def _find(self, name_in_file: str) -> tuple[str, Node] | None:
        """Returns the key and the tensor that a file has for a name, with or without peft's prefix."""
        for name in dict.fromkeys([name_in_file, name_in_file.removeprefix(self._model.file_prefix)]):
            found: Any = self._stored
            for step in name.split("."):
                found = found and found.children.get(step)
            for key, node in found.nodes if found else ():
                if isinstance(node, Tensor):
                    return key, node
        return None

    def _match_files(self, adapter: str, config: dict[str, Any]) -> None:
        """Points each tensor at its name in the file. The frozen base model is not expected there."""
        model, plan, own = self._model, self._plan, self._model.tensors_of(adapter)
        placed: set[Node] = set()
        for name in model.values:
            is_of_base = name not in model.owners
            in_file = model.file_prefix + name if is_of_base else own.get(name)
            if in_file and (found := self._find(in_file)):
                plan.redirect(self._live_key(name), found[0])
                placed.add(found[1])
            elif is_of_base and not model.is_trained(name):
                plan.excuse(self._contents.places[model.prefix + name])  # type: ignore[arg-type]
            # peft writes a copy a second time if it is an embedding or a bias.
            spare = name.replace(f"{adapter_names.COPIES}.{adapter}.", f"{adapter_names.COPIES}.")
            if spare != name and (found := self._find(model.file_prefix + spare)):
                plan.use(found[1])
                placed.add(found[1])
        if reason := self._obstacle(adapter, config):
            self._refuse(adapter, reason)
        elif plan.is_warm:
            self._refuse_leftovers(placed)

    def _obstacle(self, adapter: str, config: dict[str, Any]) -> str | None:
        ours, own = vars(self._model.adapters[adapter]), self._model.tensors_of(adapter)
        if self._record and self._record.is_read and self._record.failure:
            return f"the {pretrained.ADAPTER_CONFIG} beside these weights is damaged. Copy it again"
        for each in (ours, ours | config):
            if reason := adapter_names.obstacle(each, own.values()):
                return f"{reason}. Load them with peft"
        if any(map(lora.merged_in, self._model.layers.values())):
            return "an adapter is merged into the base model, which these files lack. Unmerge it first"
        is_older = config and _release(config) < (0, 22) <= _release(ours)
        if is_older and any(".base_layer.out_proj.lora_B." in name for name in own):
            return "peft before 0.22 applied the adapter of an attention's out_proj twice. Load it with peft"
        return None

    def _refuse_leftovers(self, placed: set[Node]) -> None:
        """Keeps a warm start from loading a part of an adapter, which would compute something else."""
        tops = [*self._stored.nodes, *((key, node) for key, _, node in self._stored.passing)]
        for key, node in (edge for top_key, top in tops for edge in edges(top, top_key)):
            if isinstance(node, Tensor) and node not in placed and not self._plan.skips(key):
                # Without a record, other things than the adapter may be stored beside it.
                is_of_adapter = self._record or not self._model.holders.isdisjoint(re.split(r"[./]", key))
                if is_of_adapter:
                    self._plan.mismatch(
                        key,
                        "the model lacks this part of the adapter. Build it with the saved adapter config",
                    )

    def _compare(self, adapter: str, theirs: dict[str, Any], *, has_base: bool) -> None:
        """Fails the restore if the live config would read the adapter's tensors otherwise."""
        plan, model = self._plan, self._model
        places = (self._contents.places[model.prefix + name] for name in model.tensors_of(adapter))
        if not any(place in plan.taken for place in places):
            return
        changes = changed_settings(adapter, theirs, vars(model.adapters[adapter]), has_base=has_base)
        if not changes or plan.settings == "live":
            return
        self._refuse(
            adapter,
            f"{changes}, so its weights would compute something else. Build the model with the "
            "saved config, or restore with settings='live' if that is meant",
        )

    def _refuse(self, adapter: str, reason: str) -> None:
        """Reports the first of an adapter's tensors, or for a warm start, which may skip them, each one."""
        for key in map(self._live_key, self._model.tensors_of(adapter)):
            if not self._plan.skips(key):
                self._plan.mismatch(key, reason)
                if not self._plan.is_warm:
                    return


def changed_settings(adapter: str, theirs: dict[str, Any], ours: dict[str, Any], *, has_base: bool) -> str:
    """Words how the live config would read an adapter's tensors otherwise. It is empty if it would not."""
    return "; ".join(
        f"{name} of the adapter {adapter!r} was {theirs[name]!r:.80}, and is now {ours[name]!r:.80}"
        for name in _differing(theirs, ours, has_base)
    )


def _differing(theirs: dict[str, Any], ours: dict[str, Any], has_base: bool) -> Iterator[str]:
    """Yields the settings that decide what an adapter computes, and that differ."""
    if theirs.get("r") == ours.get("r"):  # With another rank, the shapes differ, and that is reported.
        for name in _DECISIVE:
            if name in theirs and name in ours and _comparable(theirs[name]) != _comparable(ours[name]):
                yield name
    # Such an initialisation takes the adapter out of the base weights, which an adapter's files lack.
    name = "init_lora_weights"
    if not has_base and name in theirs and name in ours:
        kinds = [_CHANGES_THE_BASE.match(str(each[name])) for each in (theirs, ours)]
        if len({kind and kind[0].lower() for kind in kinds}) > 1:
            yield name


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(each) for name, each in value.items()} or None
    return list(value) if isinstance(value, tuple | range) else value or None


def _release(config: dict[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,6}", str(config.get("peft_version")))[:2]))
