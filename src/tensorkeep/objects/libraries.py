"""Recipes for objects of other libraries that keep their state behind other methods than `state_dict()`."""

from __future__ import annotations

import re
import sys
from typing import Any

from tensorkeep.contract.places import Place, Plan, Walk
from tensorkeep.objects.stateful import STATE_DICT, Stateful
from tensorkeep.tree.entry import Value
from tensorkeep.tree.nodes import Branch, Node, edges

_RESOLVER = re.compile(r"\$\{[^}]*:")


def is_config(obj: Any) -> bool:
    """Says whether the object is a config of OmegaConf."""
    return issubclass(type(obj), getattr(sys.modules.get("omegaconf"), "Container", ()))


def is_iterator(cls: type) -> bool:
    """Says whether the class is an iterator that gives its place and takes it back, as Grain's do."""
    return all(hasattr(cls, name) for name in ("__next__", "get_state", "set_state"))


def _regroup(_: Any, own: Any, first: Branch, rank: int, new_ranks: str) -> tuple[Node, str]:
    return (
        own or first,
        "its position was counted in another division of the data, so samples may repeat or be missed",
    )


# Each rank has its own part of the data.
ITERATOR = STATE_DICT._replace(
    get=lambda iterator: iterator.get_state(),
    put=lambda iterator, state: iterator.set_state(state),
    regroup=_regroup,
)


def _contents(config: Any) -> Any:
    # Interpolations stay as they are written: one may stand for a secret in the environment.
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def _merge(config: Any, stored: Any) -> None:
    omegaconf = sys.modules["omegaconf"]
    with omegaconf.flag_override(config, ["readonly", "struct"], False):
        config.merge_with(stored)


_CONFIG = STATE_DICT._replace(get=_contents, put=_merge)


class _Config(Stateful):
    """A config of OmegaConf. It gets the stored values, and keeps any that the checkpoint lacks."""

    __slots__ = ()

    def objection(self, stored: Branch, plan: Plan) -> str | None:
        # A resolver is a function of the program's, which would be called with the file's arguments.
        if calls := _resolver_calls(stored) - _resolver_calls(self):
            return f"{min(calls)!r:.80} is stored, which calls a resolver, and the state has no such call"
        return super().objection(stored, plan)


def _resolver_calls(root: Branch) -> set[str]:
    values = (node.value for _, node in edges(root, "") if isinstance(node, Value))
    items = (item for value in values for item in (value if type(value) in (list, tuple) else [value]))
    return {item for item in items if type(item) is str and _RESOLVER.search(item)}


def describe_config(config: Any, key: str, walk: Walk) -> Place:
    """Makes the place of a config of OmegaConf."""
    return _Config(config, _CONFIG).unfold(key, walk)
