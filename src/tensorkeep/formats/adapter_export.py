"""Picks the tensors and configs of a peft model's adapters, as `PeftModel.from_pretrained` reads them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.formats.common import flat
from tensorkeep.source.routes import Route, routes_of
from tensorkeep.tree import adapter_names
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.tree.nodes import Tree
from tensorkeep.tree.pretrained import Record

_FOLDER_NAME = re.compile(r"[^./\\:\0][^/\\:\0]{0,200}")


class Adapter(NamedTuple):
    """What one folder gets."""

    tensors: dict[str, Tensor]
    config: dict[str, Any]


def adapters_of(tree: Tree, record: Record) -> dict[str, Adapter]:
    """Returns each adapter by its subfolder. That is empty for a lone one, and for "default"."""
    if record.failure and record.is_read:
        raise _refusal("its adapter_config.json is damaged. Copy it again")
    if record.failure:
        raise _refusal(f"its config could not be recorded ({record.failure}). Use its save_pretrained()")
    routes = {
        route.key.replace("/", "."): route for route in routes_of(tree.root) if isinstance(route.node, Entry)
    }
    if record.is_read:
        return {"": Adapter(_tensors(routes), record.config(next(iter(record.configs), "")))}
    owned: dict[str, dict[str, str | None]] = {}
    for name in routes:
        if owner := adapter_names.owner_of(name, record.holders, record.configs, record.prefix):
            owned.setdefault(owner.adapter, {})[name] = owner.in_file
    if not owned:
        raise _refusal(f"none of its tensors is left under its name. There are {first_few(list(routes), 3)}")
    shared = _of_base(routes, record, {name for each in owned.values() for name in each})
    adapters = {}
    for adapter, names in owned.items():
        config = record.config(adapter)
        _check(adapter, names, config, record)
        own = {str(in_file): routes[name] for name, in_file in names.items()}
        folder = "" if len(owned) == 1 or adapter == "default" else adapter
        if folder and not _FOLDER_NAME.fullmatch(folder):
            raise _refusal(f"{adapter!r:.80} is no name for a folder. Drop the other adapters")
        adapters[folder] = Adapter(_tensors(own | shared), config)
    return adapters


def _check(adapter: str, names: dict[str, str | None], config: dict[str, Any], record: Record) -> None:
    if reason := adapter_names.obstacle(config, names.values()):
        raise _refusal(f"{reason}. Restore the model, and use its save_pretrained()")
    if len(names) < record.counts.get(adapter, 0):
        raise _refusal(
            f"{adapter!r} has {record.counts[adapter]} tensors, and only {len(names)} are left. "
            "peft would initialise the others anew. Keep all of an adapter, or none"
        )
    for name, in_file in names.items():
        if in_file != adapter_names.PROMPT and not str(in_file).startswith("base_model."):
            raise _refusal(f"peft would not find {name!r}. Leave the keys as they are")


def _of_base(routes: dict[str, Route], record: Record, owned: set[str]) -> dict[str, Route]:
    """Returns the base model's tensors that go with each adapter. peft loads any that its file has."""
    merged = {route.node for name, route in routes.items() if name not in owned and _is_merged(route)}
    if lacking := [name for name in record.needed if name not in routes]:
        raise _refusal(
            f"it needs {first_few(lacking, 3)} of the base model, which are trained or resized, and which "
            "this source lacks"
        )
    if twice := [name for name in record.needed if routes[name].node in merged]:
        raise _refusal(
            f"it needs {first_few(twice, 3)} of the base model, and is merged into them, so it would count "
            "twice. Call unmerge_adapter() before the save, or save the result of merge_and_unload()"
        )
    return {
        record.prefix + name: routes[name]
        for name in (*record.needed, *record.wanted)
        if name in routes and routes[name].node not in merged
    }


def _is_merged(route: Route) -> bool:
    return any(branch and branch.notes.get("merged") for branch, _ in route.steps)


def _tensors(routes: dict[str, Any]) -> dict[str, Tensor]:
    return {name: flat.as_tensor(route.node, name, "huggingface") for name, route in routes.items()}


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot export the model's adapter: {reason}.")
