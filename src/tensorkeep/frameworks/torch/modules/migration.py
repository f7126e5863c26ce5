"""Tests whether a module's own load hooks accept other keys or shapes than the module has.

For instance, weight_norm renames old keys, and a quantization observer resizes its buffers. The module must
not change before the restore is certain, so the load is tried on a copy that has only meta tensors.
"""

import copy
import warnings
from collections import OrderedDict
from itertools import chain
from typing import Any

import torch
from torch.nn import Module, Parameter

from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.modules.structure import WRAPPER_NAMES, Structure
from tensorkeep.frameworks.torch.tensors.dtypes import torch_dtype
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, children_of
from tensorkeep.tree.values import thaw
from tensorkeep.util.introspection import supported_options

FIRST_VERSION = {"version": 1}


def flatten(node: Node, prefix: str = "") -> dict[str, Node]:
    """Returns the values beneath a module's branch, by the dotted names of its `state_dict()`."""
    flat: dict[str, Node] = {}
    for name, child in children_of(node).items():
        if isinstance(child, Branch) and child.role == roles.MODULE and name != private.EXTRA_STATE:
            flat |= flatten(child, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = child
    return flat


def stored_metadata(structure: Structure, stored: Node | None) -> OrderedDict[str, Any]:
    """Returns the saved version of each submodule for which it is known, as torch's `_metadata`."""
    of_state_dict = stored.notes.get("module_metadata", {}) if isinstance(stored, Branch) else {}
    # A wrapper comes before the module in it, which therefore wins.
    versions = {_unwrapped(name, structure): each for name, each in of_state_dict.items()}
    metadata: OrderedDict[str, Any] = OrderedDict()
    for prefix, part in structure.parts.items():
        node = stored
        for name in prefix.split(".")[:-1]:
            node = children_of(node).get(name)
        if isinstance(node, Branch) and node.role == roles.MODULE:
            found = node.notes.get("metadata", FIRST_VERSION)
        else:
            found = versions.get(prefix)
        if found is not None:
            metadata[part.attribute_prefix[:-1]] = thaw(found)
    return metadata


def _unwrapped(name: Any, structure: Structure) -> str:
    """Returns our prefix for a submodule's name in a file, which has the names of its wrappers too."""
    prefix = ""
    for step in filter(None, str(name).split(".")):
        is_wrapper = step in (*WRAPPER_NAMES, private.CHECKPOINTED[2])
        if not is_wrapper or f"{prefix}{step}." in structure.parts:
            prefix += f"{step}."
    return prefix


def accepts(module: Module, live: dict[str, Node], stored: Node, versions: dict[str, Any]) -> bool:
    """Says whether the module's own load takes all that is stored, and lacks nothing."""
    structure = Structure(module)
    dtypes = {torch_dtype(node.spec) for node in live.values() if isinstance(node, Tensor)}
    offered: Any = OrderedDict()
    for name, node in flatten(stored).items():
        if isinstance(node, Tensor):
            dtype, counterpart = torch_dtype(node.spec), live.get(name)
            # Another dtype is refused, since torch would cast it silently.
            if dtype not in dtypes or (
                isinstance(counterpart, Tensor) and not node.spec.same_elements(counterpart.spec)
            ):
                return False
            offered[structure.torch_name(name)] = torch.empty(node.shape, dtype=dtype, device="meta")
        elif isinstance(node, Value):
            offered[structure.torch_name(name)] = node.read()
        else:
            return False
    private.set_metadata(offered, versions)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _load_on_trial(skeleton_of(module), offered)
    except Exception:
        return False


def _load_on_trial(skeleton: Module, offered: Any) -> bool:
    """Loads into the copy, and says whether the load has written to every tensor.

    The lack of an error proves nothing, because a load may be lenient without saying so.
    """

    def tensors() -> dict[str, torch.Tensor]:
        return dict(chain(skeleton.named_parameters(), skeleton.named_buffers()))

    saved = {id(value) for value in skeleton.state_dict(keep_vars=True).values()}
    before = {
        name: (tensor, private.writes_to(tensor)) for name, tensor in tensors().items() if id(tensor) in saved
    }
    options = supported_options(skeleton.load_state_dict, strict=True)
    outcome = skeleton.load_state_dict(offered, **options)
    after = tensors()
    return not any(outcome or ()) and all(
        after.get(name) is not tensor or private.writes_to(tensor) > version
        for name, (tensor, version) in before.items()
    )


def skeleton_of(module: Module) -> Module:
    """Returns a deep copy of the module whose parameters and buffers are on the meta device."""
    stand_ins: dict[int, Any] = {}
    for tensor in (*module.parameters(), *module.buffers()):
        meta = torch.empty_like(tensor, device="meta")
        stand_ins[id(tensor)] = (
            Parameter(meta, tensor.requires_grad) if isinstance(tensor, Parameter) else meta
        )
    return copy.deepcopy(module, stand_ins)
