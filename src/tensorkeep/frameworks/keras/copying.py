"""Copies Keras objects for `load(like=...)`.

`copy.deepcopy` alone would write a model to a `.keras` file and read it back. That fails for a class without
a config, and cuts the model's ties to the rest of the state.
"""

from __future__ import annotations

import copy
import inspect
from types import ModuleType
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils.tracking import Tracker

from tensorkeep.frameworks.keras.anatomy import is_of_keras, replace_items
from tensorkeep.source.values import SCALARS

_CONTAINERS = (list, dict, set)
# Made again when they are needed. They would go on working on the original.
_CACHES = (
    "train_function",
    "test_function",
    "predict_function",
    "_jax_state",
    "_eval_epoch_iterator",
    "history",
)
_SHARED = (
    "_distribution_strategy",
    "_distribute_strategy",
    "_layout",
    "lookup_table",
    "token_counts",
    "token_document_counts",
)


def copy_into(top: Any, copies: dict[int, Any], variables: list[Any]) -> None:
    """Adds `top`, and all of Keras's objects that it leads to, to the memo of `copy.deepcopy`.

    `variables` are those of the state, any of which an optimizer may have a record of.
    """
    originals = _make_shells(top, copies)
    for original in originals:
        twin = copies[id(original)]
        attributes = {
            name: None if name in _CACHES else copy.deepcopy(value, copies)
            for name, value in vars(original).items()
            if not (name in vars(twin) and inspect.isfunction(value))  # the wrappers that __new__ has made
        }
        vars(twin).update(attributes)
        if isinstance(original, _CONTAINERS):
            items = dict(original) if isinstance(original, dict) else list(original)
            replace_items(twin, copy.deepcopy(items, copies))
    for original in originals:
        _renew_identities(original, copies, variables)


def _make_shells(top: Any, copies: dict[int, Any]) -> list[Any]:
    originals, waiting, seen = [], [top], set()
    while waiting:
        item = waiting.pop()
        if type(item) in SCALARS or id(item) in seen or id(item) in copies:
            continue
        seen.add(id(item))
        cls: Any = type(item)
        if isinstance(item, ModuleType):
            copies[id(item)] = item
        elif isinstance(item, KerasSaveable | Tracker) or (
            is_of_keras(cls) and isinstance(item, _CONTAINERS)
        ):
            copies[id(item)] = object.__new__(cls) if isinstance(item, keras.Optimizer) else cls.__new__(cls)
            originals.append(item)
        if isinstance(item, (*_CONTAINERS, tuple)):
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
        if any(map(is_of_keras, cls.__mro__)) and not isinstance(item, type):
            for name, value in getattr(item, "__dict__", {}).items():
                if name in _SHARED:
                    copies.setdefault(id(value), value)
                elif name not in _CACHES:
                    waiting.append(value)
    return originals


def _renew_identities(original: Any, copies: dict[int, Any], variables: list[Any]) -> None:
    """Keras keeps some records by the `id` of an object."""
    twin = copies[id(original)]
    if isinstance(original, Tracker):
        twin.stored_ids = {name: set(map(id, items)) for name, (_, items) in twin.config.items()}
    elif isinstance(original, keras.Function):
        renamed = {str(id(each)): id(copies[id(each)]) for each in original._operations}
        parts = (node.partition("_") for node in original._nodes)
        vars(twin)["_nodes"] = {f"{renamed.get(owner, owner)}_{rest}" for owner, _, rest in parts}
    elif isinstance(original, keras.Optimizer):
        keys = {
            original._var_key(variable): twin._var_key(copy.deepcopy(variable, copies))
            for variable in (*variables, *original._trainable_variables)
        }
        for record in vars(twin).values():
            if isinstance(record, dict):
                replace_items(record, {keys.get(key, key): item for key, item in record.items()})
            elif isinstance(record, set):
                replace_items(record, {keys.get(key, key) for key in record})
