"""The note by which a branch remembers that it was a model of transformers, diffusers or peft."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.errors import CorruptError
from tensorkeep.tree.nodes import Branch, Node
from tensorkeep.tree.ranks import common_edges

NOTE = "pretrained"

TRANSFORMERS, DIFFUSERS, PEFT = "transformers", "diffusers", "peft"
OWN = "own"
"""The library of a model whose class has its own `from_pretrained`, through the hub's mixin."""

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"

# Libraries keep unknown keywords in their configs, so a token that was meant for the hub may be among them.
_SECRET_NAME = re.compile(r"((use_)?auth_|access_|api_|hf_|hub_)?token|\w*(api_key|password|secret)", re.I)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=://)[^/@\s]+@")


@dataclass
class Record:
    """The note's members. Names are dotted, and relative to the model. docs/format.md has them too."""

    library: str
    configs: dict[str, str] = field(default_factory=dict)
    """JSON text, by the name of its file, or for peft by that of its adapter."""
    failure: str = ""
    """The class of the error that has kept the model from being described."""
    is_read: bool = False
    """Whether it comes from a model's folder, so that the tensors have the names of its files already."""
    prefix: str = ""
    """What may come before the names in a file: `base_model_prefix`, or what a `PeftModel` adds."""
    tied: dict[str, str] = field(default_factory=dict)
    """The weights that `from_pretrained` ties again, each with the one that it takes."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """The model's tensors, as they were before the first view. It is empty if there has been none."""

    # Only of peft.
    holders: list[str] = field(default_factory=list)
    """The names of the submodules that have one child for each adapter."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many tensors each adapter has."""
    needed: list[str] = field(default_factory=list)
    """The base model's tensors that must go with an adapter, since they are trained or resized."""
    wanted: list[str] = field(default_factory=list)
    """Those that go with it if they can, since they may have changed."""

    def as_note(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def config(self, name: str) -> dict[str, Any]:
        """Returns one of the configs, parsed anew."""
        try:
            config = json.loads(self.configs.get(name, ""))
        except (ValueError, RecursionError):
            config = None
        if not isinstance(config, dict):
            raise CorruptError(f"The model's config {name!r} is no JSON object. Copy or save it again.")
        return config


_ITEM_TYPES = {"configs": str, "tied": str, "shapes": list, "counts": int}


def record_of(node: Node | None) -> Record | None:
    """Returns what a node remembers of its model, if anything."""
    note = node.notes.get(NOTE) if isinstance(node, Branch) else None
    if note is None:
        return None
    usual = vars(Record(""))
    members = {name: note[name] for name in usual if name in note} if type(note) is dict else {}
    if "library" not in members or not all(_is_like(usual[name], name, members[name]) for name in members):
        raise CorruptError(f"The checkpoint's note {NOTE!r} is malformed. Copy or save it again.")
    return Record(**members)


def _is_like(usual: Any, name: str, value: Any) -> bool:
    if type(value) is not type(usual):
        return False
    if type(value) is dict and any(type(each) is not _ITEM_TYPES[name] for each in value.values()):
        return False
    return type(value) not in (dict, list) or all(type(each) is str for each in value)


def as_text(config: dict[str, Any]) -> str:
    """Returns a config as a record holds it, without credentials."""
    return json.dumps(_without_secrets(config), separators=(",", ":"))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: _without_secrets(each)
            for name, each in value.items()
            if not (isinstance(each, str) and _SECRET_NAME.fullmatch(name))
        }
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return _SECRET_TEXT.sub("", value) if isinstance(value, str) else value


def records_in(root: Node) -> Iterator[tuple[str, Record]]:
    """Yields the key and the record of each model in a tree, the outermost first."""
    for key, node in common_edges(root):
        if record := record_of(node):
            yield key, record
