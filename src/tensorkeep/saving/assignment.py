"""Each rank's side of step 2 of a save: reports what it holds, and learns what it is to write."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from xxhash import xxh3_64, xxh3_128_hexdigest

from tensorkeep.contract.places import TensorPlace
from tensorkeep.contract.sharded import ShardedPlace
from tensorkeep.distributed import Call
from tensorkeep.errors import UnsupportedError
from tensorkeep.native.documents import to_json
from tensorkeep.native.nodes import RankMark, Tables, encode_tree
from tensorkeep.native.rank_writes import RankWrites
from tensorkeep.saving import write_plan
from tensorkeep.saving.write_plan import WritePlan
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree import roles
from tensorkeep.tree.casts import cast
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Branch, Node, Tree, children_of, edges, join, role_of
from tensorkeep.tree.ranks import common_edges, replaced
from tensorkeep.tree.regions import Region
from tensorkeep.tree.tiles import part_of
from tensorkeep.util.threads import run_tasks, thread_count

_BATCH_COUNT = "num_batches_tracked"


def agree_on_writes(walk: StateWalk, call: Call) -> RankWrites:
    """Returns what this rank writes. Raises on every rank unless their states make one whole."""
    local = LocalTensors(walk, call.rank)
    assignment, described = _negotiate(local, call)
    while "own" in assignment:
        local.take_as_own(assignment["own"])
        assignment, described = _negotiate(local, call)
    return local.writes(assignment)._replace(described=described)


def _negotiate(local: LocalTensors, call: Call) -> tuple[Any, Tables]:
    """Returns this rank's assignment and, on rank 0, the encoded tree of the whole checkpoint."""
    plans: list[WritePlan] = []

    def choose_senders(reports: list[Any]) -> list[bool]:
        plans.append(WritePlan(reports))
        return plans[0].tree_senders()

    sends_tree = call.exchange(local.report(), choose_senders)
    assignment = call.exchange(
        local.tables if sends_tree else None, lambda trees: plans[0].assignments(trees)
    )
    return assignment, plans[0].described if plans else {}


class LocalTensors:
    """One rank's state, divided into what it has in common with the others and what is its own."""

    def __init__(self, walk: StateWalk, rank: int) -> None:
        self._rank = rank
        self._walk = walk
        self._per_rank = set(walk.per_rank)
        self._hashes: dict[Tensor, str] = {}
        self._divide()

    def take_as_own(self, positions: list[int]) -> None:
        """Treats the common tensors at these positions as if they were in a `PerRank`."""
        self._per_rank.update(self._tensors[position] for position in positions)
        self._divide()

    def _divide(self) -> None:
        walk, per_rank = self._walk, self._per_rank
        own: dict[Any, str] = {}
        for key, node in common_edges(walk.root, per_rank.__contains__) if per_rank else ():
            if node in per_rank:
                own.setdefault(node, key)
        self._own = Tree(Branch("dict", {key: node for node, key in own.items()}))
        _refuse_parts(self._own)
        root: Any = (
            replaced(walk.root, {node: RankMark(key) for node, key in own.items()}) if own else walk.root
        )
        self._keys = Tree(root).keys
        self.tables, numbers = encode_tree(root)
        self._tensors = [node for node in numbers if isinstance(node, Tensor)]
        self._must_agree = _training_state_among(numbers)
        self._buffers = walk.buffers | _batch_statistics_among(numbers)

    def report(self) -> dict[str, Any]:
        """Returns what `WritePlan` needs to know of this rank, as JSON data."""
        tilings: dict[tuple[Region, ...], int] = {}
        holds: list[int | str] = []
        hashed: dict[int, list[Tensor]] = {}
        for position, tensor in enumerate(self._tensors):
            if isinstance(tensor, ShardedPlace) and (tensor.is_hand_made or not tensor.is_whole):
                tiles = [tile for tile in tensor.tiles if tile.region.size]
                holds.append(tilings.setdefault(tuple(tile.region for tile in tiles), len(tilings)))
                if not tensor.spans_job:
                    hashed[position] = [tile.tensor for tile in tiles]
                continue
            holds.append(self._mark(tensor))
            if holds[-1] in (write_plan.MUST_AGREE, write_plan.MAY_BE_OWN):
                hashed[position] = [tensor]
        new = [tensor for tensor in chain(*hashed.values()) if tensor not in self._hashes]
        self._hashes.update(zip(new, _hashes(new), strict=True))
        hashes = {position: [self._hashes[part] for part in parts] for position, parts in hashed.items()}
        return {
            "tree": xxh3_128_hexdigest(to_json(self.tables)),
            "holds": [
                held + "".join(hashes.pop(at, ())) if isinstance(held, str) else held
                for at, held in enumerate(holds)
            ],
            "tilings": list(tilings),
            "hashes": {str(position): each for position, each in hashes.items()},
        }

    def _mark(self, whole: Tensor) -> str:
        """Returns the mark that says what follows if the tensor differs between ranks."""
        if isinstance(whole, ShardedPlace) and whole.spans_job:
            return write_plan.EQUAL
        if whole in self._buffers:
            return write_plan.FIRST_WILL_DO
        must_agree = isinstance(whole, TensorPlace) and whole.must_agree
        return write_plan.MUST_AGREE if must_agree or whole in self._must_agree else write_plan.MAY_BE_OWN

    def writes(self, assignment: Any) -> RankWrites:
        """Turns rank 0's assignment into the tensors and tiles to write."""
        keys: dict[Any, str] = {}
        numbers: dict[Node, int] = {}
        regions: dict[Any, Region] = {}
        stored_keys: dict[Any, str] = {}

        def add(tensor: Tensor, key: str, number: int) -> Tensor:
            # A tensor that is written twice needs a second object to serve as a key.
            tensor = cast(tensor, tensor.dtype, key) if tensor in keys else tensor
            keys[tensor], numbers[tensor] = key, number
            return tensor

        for position, number, layout in assignment["writes"]:
            tensor = self._tensors[position]
            for given in assignment["regions"][str(layout)]:
                region = Region(*map(tuple, given)) if given else Region.whole(tensor.shape)
                part = add(part_of(tensor, region), f"{self._keys[tensor]}{region if given else ''}", number)
                if given:
                    regions[part], stored_keys[part] = region, self._keys[tensor]
        own, own_numbers = encode_tree(self._own.root, self._rank)
        owned = children_of(self._own.root)
        as_stored = Tree(Branch("dict", {join(key, self._rank): node for key, node in owned.items()})).keys
        for entry, key in self._own.keys.items():
            if isinstance(entry, Tensor):
                stored_keys[add(entry, key, assignment["nodes"] + own_numbers[entry])] = as_stored[entry]
        return RankWrites(keys, numbers, regions, {}, own if owned else None, stored_keys)


def _refuse_parts(own: Tree) -> None:
    for entry, key in own.keys.items():
        if isinstance(entry, ShardedPlace) and not entry.is_whole:
            raise UnsupportedError(
                f"{key!r} is sharded across processes, and is in a PerRank, where each rank must have all of "
                "a tensor. Leave the PerRank out: every rank gets its own shards back without it."
            )


def _training_state_among(nodes: Iterable[Node]) -> set[Node]:
    """Returns what optimizers and generators hold. With another rank's, a run would go on differently."""
    owners = [node for node in nodes if role_of(node) in (roles.OPTIMIZER, *roles.GENERATORS)]
    return {node for owner in owners for _, node in edges(owner, "")}


def _batch_statistics_among(nodes: Iterable[Node]) -> set[Node]:
    """Returns batch norm's statistics. It goes by names, which also works for a flat `state_dict()`."""
    found = set()
    for children in (node.children for node in nodes if isinstance(node, Branch)):
        for count in (name for name in children if type(name) is str and name.endswith(_BATCH_COUNT)):
            layer = count.removesuffix(_BATCH_COUNT)
            names = count, f"{layer}running_mean", f"{layer}running_var"
            found |= {children[name] for name in names if name in children}
    return found


def _hashes(tensors: Sequence[Tensor]) -> list[str]:
    hashes = [""] * len(tensors)

    def fill(positions: range) -> None:
        for position in positions:
            hashes[position] = _hash(tensors[position])

    lanes = thread_count() if sum(tensor.spec.nbytes for tensor in tensors) > 16 << 20 else 1
    run_tasks([partial(fill, range(lane, len(tensors), lanes)) for lane in range(lanes)])
    return hashes


def _hash(tensor: Tensor) -> str:
    digest = xxh3_64()
    for window in tensor.windows():
        with tensor.reading(*window) as data:
            digest.update(data)
    return digest.hexdigest()
