"""Rank 0's plan for a save by many processes: one tree of all, and a writer for every element.

A rank says what it *holds* of each tensor in its tree. A number is the position of a list of regions, among
its `tilings`. Text means all of the tensor: one of the marks below, and perhaps a hash of the values.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

from tensorkeep.errors import MismatchError
from tensorkeep.formats.native.merging import Wanted, merged
from tensorkeep.formats.native.nodes import Tables, encode_tree
from tensorkeep.source.dtypes import STRING
from tensorkeep.source.layouts import Layout, fault_in_tiling
from tensorkeep.source.regions import Region
from tensorkeep.source.tree import Tree

EQUAL = "="  # by its framework's word
MUST_AGREE = "!"  # a weight, or the state of an optimizer or a generator
SHOULD_AGREE = "?"
MAY_DIFFER = "~"  # a buffer, which is taken from the first rank

_LEAST_SHARED_BYTES = 64 << 10
_LEAST_SPLIT_BYTES = 4 << 20
# Every reader needs all of what is replicated. It is not spread thinner than these.
_LEAST_SHARERS = 8
_BYTES_PER_SHARER = 64 << 20

Ranks = tuple[int, ...]


class Allotment:
    """`claims` are the ranks' first messages."""

    def __init__(self, claims: Sequence[Any]) -> None:
        self._claims = claims
        by_tree = defaultdict(list)
        for rank, claim in enumerate(claims):
            by_tree[claim["tree"]].append(rank)
        self._groups: list[Ranks] = [tuple(ranks) for ranks in by_tree.values()]
        self._tree_of = {rank: number for number, ranks in enumerate(self._groups) for rank in ranks}
        self._replicas: dict[Any, dict[Region, list[int]]] = {}
        self._layouts: dict[Any, Layout] = {}
        self._differing: list[str] = []
        self.described: Tables = {}

    def speakers(self) -> list[bool]:
        """For each rank, whether it is to send its tree. One does so for all that have the same."""
        firsts = {ranks[0] for ranks in self._groups}
        return [rank in firsts for rank in range(len(self._claims))]

    def orders(self, trees: Sequence[Tables | None]) -> list[Any]:
        """What each rank is to write. Raises unless the ranks' states make one whole."""
        root = merged([(trees[ranks[0]] or {}, ranks) for ranks in self._groups], len(self._claims))
        keys = {entry: key for entry, key in Tree(root).keys.items() if isinstance(entry, Wanted)}
        placed = self._place(keys)
        self.described, numbers = encode_tree(root, placed)  # type: ignore[arg-type]
        orders: list[Any] = [
            {"writes": [], "regions": {}, "nodes": len(numbers), "differing": self._differing[:100]}
            for _ in self._claims
        ]
        layouts: dict[int | Layout, tuple[int, list[int]]] = {}
        for tensor, layout in placed.items():
            if layout not in layouts:
                regions: dict[int, list[Region | None]] = defaultdict(list)
                whole = Region.whole(tensor.shape)
                for region, writer in [(None, layout)] if isinstance(layout, int) else layout.tiles_in(whole):
                    regions[writer].append(region)
                for writer, some in regions.items():
                    orders[writer]["regions"][str(len(layouts))] = some
                layouts[layout] = len(layouts), list(regions)
            number, writers = layouts[layout]
            writes = {tree: (position, numbers[tensor], number) for tree, position in tensor.sources}
            for writer in writers:
                orders[writer]["writes"].append(writes[self._tree_of[writer]])
        return orders

    def _place(self, keys: dict[Wanted, str]) -> dict[Wanted, int | Layout]:
        columns = [
            list(zip(*(self._claims[rank]["holds"] for rank in ranks), strict=True)) for ranks in self._groups
        ]
        placed: dict[Wanted, int | Layout] = {}
        replicated: dict[Ranks, list[Wanted]] = defaultdict(list)
        for turn, (tensor, key) in enumerate(keys.items()):
            ranks = tuple(chain(*(self._groups[tree] for tree, _ in tensor.sources)))
            holds = tuple(chain(*(columns[tree][position] for tree, position in tensor.sources)))
            if not math.prod(tensor.shape):
                placed[tensor] = ranks[0]
            elif set(map(type, holds)) != {str}:
                placed[tensor] = self._place_shards(tensor, key, ranks, holds, turn)
            elif self._agree(key, ranks, holds) and tensor.spec.nbytes >= _LEAST_SHARED_BYTES:
                replicated[ranks].append(tensor)
            else:
                placed[tensor] = ranks[0]
        for ranks, tensors in replicated.items():
            placed |= self._share_out(tensors, ranks)
        return {tensor: placed[tensor] for tensor in keys}

    def _agree(self, key: str, ranks: Ranks, holds: tuple[str, ...]) -> bool:
        if len(set(holds)) == 1:
            return holds[0] != MAY_DIFFER
        other = next(rank for rank, each in zip(ranks, holds, strict=True) if each != holds[0])
        if holds[0].startswith(MUST_AGREE):
            raise MismatchError(
                f"{key!r} has other values on rank {other} than on rank {ranks[0]}, and only one could be "
                "stored. Give each rank's a key of its own, or wrap it in tensorkeep.PerRank or Shard."
            )
        self._differing.append(key)
        return False

    def _share_out(self, tensors: list[Wanted], ranks: Ranks) -> dict[Wanted, int | Layout]:
        """Each goes to the rank that has least to write. One that is more than a fair share is cut up."""
        total = sum(tensor.spec.nbytes for tensor in tensors)
        loads = [(0, rank) for rank in sorted(ranks)[: max(_LEAST_SHARERS, total // _BYTES_PER_SHARER)]]
        placed: dict[Wanted, int | Layout] = {}
        for tensor in sorted(tensors, key=lambda each: -each.spec.nbytes):
            size, count = tensor.spec.nbytes, 1
            if size >= _LEAST_SPLIT_BYTES and tensor.shape and tensor.dtype != STRING:
                count = min(math.ceil(size * len(loads) / total), tensor.shape[0])
            chosen = sorted([heapq.heappop(loads) for _ in range(count)], key=lambda each: each[1])
            for load, rank in chosen:
                heapq.heappush(loads, (load + size // count, rank))
            if count == 1:
                placed[tensor] = chosen[0][1]
                continue
            rows = -(-tensor.shape[0] // count)
            slabs = (
                Region.sliced(tensor.shape, [slice(at, at + rows)]) for at in range(0, tensor.shape[0], rows)
            )
            placed[tensor] = Layout.of({slab: rank for slab, (_, rank) in zip(slabs, chosen, strict=False)})
        return placed

    def _place_shards(
        self, tensor: Wanted, key: str, ranks: Ranks, holds: tuple[Any, ...], turn: int
    ) -> Layout:
        """The work is done once for all tensors that are split alike. Replicas of a shard take turns."""
        split = tensor.shape, ranks, holds
        if split not in self._replicas:
            self._replicas[split] = self._find_replicas(tensor.shape, key, ranks, holds)
        replicas = self._replicas[split]
        is_hashed = any(
            str(position) in self._claims[self._groups[tree][0]]["hashes"]
            for tree, position in tensor.sources
        )
        if is_hashed and max(map(len, replicas.values())) > 1:
            self._compare_replicas(tensor, key)
        turn = turn % len(next(iter(replicas.values()))) if tensor.spec.nbytes >= _LEAST_SHARED_BYTES else 0
        if (id(replicas), turn) not in self._layouts:
            writers = {region: holders[turn % len(holders)] for region, holders in replicas.items()}
            self._layouts[id(replicas), turn] = Layout.of(writers)
        return self._layouts[id(replicas), turn]

    def _find_replicas(
        self, shape: tuple[int, ...], key: str, ranks: Ranks, holds: tuple[Any, ...]
    ) -> dict[Region, list[int]]:
        replicas: dict[Region, list[int]] = defaultdict(list)
        for rank, held in zip(ranks, holds, strict=True):
            for region in self._regions_of(rank, held, shape):
                replicas[region].append(rank)
        if fault := fault_in_tiling(shape, replicas):
            raise MismatchError(
                f"The shards of {key!r} do not make a whole of the shape {list(shape)}: {fault}. "
                "Check their offsets, and that every rank that has one takes part."
            )
        return replicas

    def _compare_replicas(self, tensor: Wanted, key: str) -> None:
        """Shards come with hashes where no framework says that two of one region are equal."""
        firsts: dict[Region, tuple[int, str | None]] = {}
        for tree, position in tensor.sources:
            for rank in self._groups[tree]:
                claim = self._claims[rank]
                regions = self._regions_of(rank, claim["holds"][position], tensor.shape)
                for region, hashed in zip_longest(regions, claim["hashes"].get(str(position), ())):
                    first, expected = firsts.setdefault(region, (rank, hashed))
                    if hashed != expected:
                        raise MismatchError(
                            f"The shards of {key!r} overlap: rank {first} and rank {rank} both have "
                            f"{region}, with different values. Check their offsets. If they are of two "
                            "tensors, as in two stages of a pipeline, give each a key of its own."
                        )

    def _regions_of(self, rank: int, held: int | str, shape: tuple[int, ...]) -> list[Region]:
        if isinstance(held, str):
            return [Region.whole(shape)]
        return [Region(tuple(offset), tuple(size)) for offset, size in self._claims[rank]["tilings"][held]]
