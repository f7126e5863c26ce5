"""Decides which of the model's tensors need not be stored with the rest of the state.

Those are the ones that the Trainer's files of weights have, and the frozen base beneath an adapter.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64

from tensorkeep.catalog.trainer.checkpoint import MODEL, in_file, of_base, with_model
from tensorkeep.contract.sharded import ShardedPlace
from tensorkeep.distributed import Call
from tensorkeep.errors import MismatchError, first_few
from tensorkeep.frameworks import active_adapters
from tensorkeep.saving.capture import Capture
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree import adapter_names, roles
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Branch, Node, Tree, join
from tensorkeep.tree.pretrained import PEFT, Record, record_of
from tensorkeep.tree.ranks import common_edges

_PART_BYTES = 16 << 10
# Where PEFT keeps a module that it trains a copy of. It is often a new head, which differs by launch.
_REPLACED_MODULE = "/original_module/"


def _tensors_of(model: Node, own: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the model's tensors under each of their keys, except those that each rank has for itself.

    A tensor subclass counts as one tensor, since its parts mean something only together.
    """
    found = common_edges(model, lambda node: node in own or _is_subclass(node))
    return {
        join(MODEL, key): node
        for key, node in found
        if (isinstance(node, Tensor) or _is_subclass(node)) and node not in own
    }


def is_peft(model: Any) -> bool:
    """Says whether the model is a `PeftModel`, compiled or not."""
    return isinstance(getattr(model, "_orig_mod", model), getattr(sys.modules.get("peft"), "PeftModel", ()))


def _is_subclass(node: Node) -> bool:
    return isinstance(node, Branch) and node.role == roles.TORCH_SUBCLASS


def _parts_of(node: Node) -> list[Any]:
    return [part for _, part in common_edges(node) if isinstance(part, Tensor)]


def _sample(tensor: Any) -> str:
    """Returns a hash of the first, middle and last bytes, after a word that says what they are a part of.

    Hashing all of a base model would take longer than the save.
    """
    if _is_subclass(tensor):
        words, hashes = zip(*(_sample(each).split(" ") for each in _parts_of(tensor)), strict=True)
        return f"{'+'.join(words)} {xxh3_64(''.join(hashes).encode()).hexdigest()}"
    part = "whole"
    if isinstance(tensor, ShardedPlace):
        if not tensor.tiles:
            return "none "
        part = "whole" if tensor.is_whole else str(tensor.tiles[0].region).replace(" ", "")
        tensor = tensor if tensor.is_whole else tensor.tiles[0].tensor
    size, digest = tensor.nbytes, xxh3_64(str(tensor.spec).encode())
    for start in (
        sorted({0, size // 2 // _PART_BYTES * _PART_BYTES, max(0, size - _PART_BYTES)}) if size else ()
    ):
        with tensor.reading(start, min(start + _PART_BYTES, size)) as data:
            digest.update(data)
    return f"{part} {digest.hexdigest()}"


class Base:
    """The tensors of a model with an adapter, as the program has made them. For any other model, none."""

    def __init__(self, model: Any, *, has_adapter: bool) -> None:
        self._samples: dict[str, str] = {}
        self._frozen: set[str] = set()
        if has_adapter:
            walk = StateWalk(model, active_adapters(), saving=False)
            learning = {id(each) for each in model.parameters() if each.requires_grad}
            for key, tensor in _tensors_of(walk.root, walk.per_rank).items():
                if all(part.has_values for part in _parts_of(tensor)):
                    self._samples[key] = _sample(tensor)
                    if id(tensor.target) not in learning and _REPLACED_MODULE not in key:
                        self._frozen.add(key)

    def unchanged(self, tensors: Mapping[str, Any]) -> dict[str, str]:
        """Returns the samples of the frozen tensors that are still as the program made them.

        Those of one layer count together, since a quantized weight cannot be restored without its scales.
        """
        now = {key: _sample(tensors[key]) for key in self._frozen & tensors.keys()}
        changed = {key.rpartition("/")[0] for key in now if now[key] != self._samples[key]}
        return {key: sample for key, sample in now.items() if key.rpartition("/")[0] not in changed}

    def check(self, stored: Mapping[str, str], path: str) -> None:
        """Raises unless this is the base that a checkpoint has left out. Other shards are not compared."""
        other = [
            key
            for key, sample in stored.items()
            if (live := self._samples.get(key, sample)) != sample and live.split()[0] == sample.split()[0]
        ]
        if other:
            raise MismatchError(
                f"The adapter in {path} was trained on another base model, so nothing was changed: "
                f"{first_few(other, 4)} had other values or another dtype. Load the same base in the same "
                "way, and call set_seed() first if any part of it is new. To put the adapter on this base "
                "all the same, use PeftModel.from_pretrained and start a new run."
            )


def _goes_with_adapter(record: Record | None, key: str) -> bool:
    """Says whether an export of the adapter has this tensor, as it has resized embeddings."""
    name = key.removeprefix(f"{MODEL}/").replace("/", ".")
    if record is None or record.library != PEFT:
        return False
    return name in (*record.needed, *record.wanted) or bool(
        adapter_names.owner_of(name, record.holders, record.configs, record.prefix)
    )


def without_known(capture: Capture, files: Mapping[Any, Tensor], base: Base, call: Call) -> Capture:
    """Returns the capture with a stand-in for each tensor of the model that need not be stored.

    `files` has the tensors in the files of weights, by file and name. Only rank 0 has any, so it decides.
    """
    walk = capture.walk
    assert walk is not None
    tensors = _tensors_of(walk.root.children[MODEL], walk.per_rank)

    def decide() -> dict[str, list[str]]:
        homes = {tensor: list(label) for label, tensor in files.items()}
        trained = {tensor for updater in walk.updaters for tensor in updater.tensors()}
        record = record_of(walk.root.children[MODEL])
        found = {key: homes[tensor] for key, tensor in tensors.items() if tensor in homes}
        for key, sample in base.unchanged(tensors).items():
            is_needed = not trained.isdisjoint(_parts_of(tensors[key])) or _goes_with_adapter(record, key)
            if not is_needed:
                found.setdefault(key, [sample])
        return found

    changes: dict[Node, Node | None] = {node: node for node in walk.per_rank}
    for key, known in call.on_rank_zero(decide).items():
        if key in tensors:
            changes[tensors[key]] = in_file(*known) if len(known) == 2 else of_base(*known)
    walk.root = with_model(walk.root, changes)
    return Capture(Tree(walk.root), walk)
