"""What one process writes of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorkeep.formats.native.nodes import Tables, encode_tree
from tensorkeep.source.entry import Entry, Tensor
from tensorkeep.source.regions import Region
from tensorkeep.source.tree import Node, Tree


class Share(NamedTuple):
    keys: Mapping[Entry, str]
    """The tensors among these are written, under these names."""

    numbers: Mapping[Node, int]

    regions: Mapping[Entry, Region]
    """Of those that are tiles."""

    described: Tables
    """The whole checkpoint's tree. Only rank 0 has it."""

    own: Tables | None = None
    """The tree of what this rank stores for itself."""

    @classmethod
    def whole(cls, tree: Tree) -> Share:
        described, numbers = encode_tree(tree.root)
        return cls(tree.keys, numbers, {}, described)

    def size(self) -> int:
        return sum(entry.spec.nbytes for entry in self.keys if isinstance(entry, Tensor))

    def with_copies(self, copies: Mapping[Any, Any]) -> Share:
        def moved(table: Mapping[Any, Any]) -> dict[Any, Any]:
            return {copies[tensor]: value for tensor, value in table.items()}

        return self._replace(keys=moved(self.keys), numbers=moved(self.numbers), regions=moved(self.regions))
