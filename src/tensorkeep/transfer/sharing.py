"""One rank's part in planning a save by many processes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from xxhash import xxh3_64, xxh3_128_hexdigest

from tensorkeep.errors import UnsupportedError, first_few, warn
from tensorkeep.formats.native import allotment
from tensorkeep.formats.native.allotment import Allotment
from tensorkeep.formats.native.manifest import to_json
from tensorkeep.formats.native.nodes import RankMark, encode_tree
from tensorkeep.formats.native.share import Share
from tensorkeep.source.derived import cast
from tensorkeep.source.entry import Tensor
from tensorkeep.source.ranks import common_edges, replaced
from tensorkeep.source.regions import Region
from tensorkeep.source.tiles import part_of
from tensorkeep.source.tree import Branch, Node, Tree, edges
from tensorkeep.state.places import TensorPlace
from tensorkeep.state.sharded import ShardedPlace
from tensorkeep.state.walk import Walk
from tensorkeep.team import Call
from tensorkeep.threads import run_tasks, thread_count

_SAMPLES = 4
_SAMPLE_ELEMENTS = 1024


def agree_on_share(walk: Walk, call: Call) -> Share:
    """Raises on every rank unless their states make one whole. Nothing has been written then."""
    holdings = Holdings(walk, call.rank)
    plans: list[Allotment] = []

    def hear(claims: list[Any]) -> list[bool]:
        plans.append(Allotment(claims))
        return plans[0].speakers()

    speaks = call.meet(holdings.claim(), hear)
    order = call.meet(holdings.tables if speaks else None, lambda trees: plans[0].orders(trees))
    if order["differing"]:
        warn(
            f"The values of {first_few(order['differing'])} differ between the ranks, and only the first "
            "rank's are saved. To save each rank's, use tensorkeep.PerRank."
        )
    return holdings.share(order)._replace(described=plans[0].described if plans else {})


class Holdings:
    """A rank's state in two trees: what it has in common with the others, and what is its own."""

    def __init__(self, walk: Walk, rank: int) -> None:
        self._rank = rank
        self._buffers = walk.buffers
        own: dict[Any, str] = {}
        for key, node in common_edges(walk.root, walk.per_rank.__contains__) if walk.per_rank else ():
            if node in walk.per_rank:
                own.setdefault(node, key)
        self._own = Tree(Branch("dict", {key: node for node, key in own.items()}))
        _refuse_parts(self._own)
        root: Any = (
            replaced(walk.root, {node: RankMark(key) for node, key in own.items()}) if own else walk.root
        )
        self._keys = Tree(root).keys
        self.tables, numbers = encode_tree(root)
        self._tensors = [node for node in numbers if isinstance(node, Tensor)]
        self._vital = _vital_among(numbers, walk)

    def claim(self) -> dict[str, Any]:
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
            if holds[-1] in (allotment.MUST_AGREE, allotment.SHOULD_AGREE):
                hashed[position] = [tensor]
        in_turn = iter(_hashes(list(chain(*hashed.values()))))
        hashes = {position: [next(in_turn) for _ in parts] for position, parts in hashed.items()}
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
        if isinstance(whole, ShardedPlace) and whole.spans_job:
            return allotment.EQUAL
        if whole in self._buffers:
            return allotment.MAY_DIFFER
        must_agree = isinstance(whole, TensorPlace) and whole.must_agree
        return allotment.MUST_AGREE if must_agree or whole in self._vital else allotment.SHOULD_AGREE

    def share(self, order: Any) -> Share:
        keys: dict[Any, str] = {}
        numbers: dict[Node, int] = {}
        regions: dict[Any, Region] = {}

        def add(tensor: Tensor, key: str, number: int) -> Tensor:
            tensor = cast(tensor, tensor.dtype, key) if tensor in keys else tensor  # a second entry for it
            keys[tensor], numbers[tensor] = key, number
            return tensor

        for position, number, layout in order["writes"]:
            tensor = self._tensors[position]
            for given in order["regions"][str(layout)]:
                region = Region(*map(tuple, given)) if given else Region.whole(tensor.shape)
                part = add(part_of(tensor, region), f"{self._keys[tensor]}{region if given else ''}", number)
                if given:
                    regions[part] = region
        own, own_numbers = encode_tree(self._own.root, self._rank)
        for entry, key in self._own.keys.items():
            if isinstance(entry, Tensor):
                add(entry, key, order["nodes"] + own_numbers[entry])
        return Share(keys, numbers, regions, {}, own if self._own.root.children else None)  # type: ignore[union-attr]


def _refuse_parts(own: Tree) -> None:
    for entry, key in own.keys.items():
        if isinstance(entry, ShardedPlace) and not entry.is_whole:
            raise UnsupportedError(
                f"{key!r} is sharded across processes, and is in a PerRank, where each rank must have all of "
                "a tensor. Leave the PerRank out: every rank gets its own shards back without it."
            )


def _vital_among(nodes: Iterable[Node], walk: Walk) -> set[Node]:
    """What optimizers and generators hold. With another rank's, a run would go on differently."""
    roles = {"optimizer", *(each.role for adapter in walk.adapters for each in adapter.generators.values())}
    owners = [node for node in nodes if isinstance(node, Branch) and node.notes.get("role") in roles]
    return {node for owner in owners for _, node in edges(owner, "")}


def _hashes(tensors: Sequence[Tensor]) -> list[str]:
    hashes = [""] * len(tensors)

    def fill(positions: range) -> None:
        for position in positions:
            hashes[position] = _hash(tensors[position])

    lanes = thread_count() if sum(tensor.spec.nbytes for tensor in tensors) > 16 << 20 else 1
    run_tasks([partial(fill, range(lane, len(tensors), lanes)) for lane in range(lanes)])
    return hashes


def _hash(tensor: Tensor) -> str:
    """Of all its values in host memory. On a device, where that would cost a further copy, of a sample."""
    digest, size = xxh3_64(), tensor.nbytes
    step = _SAMPLE_ELEMENTS * tensor.dtype.itemsize
    if "device" in tensor.spec.traits and size > _SAMPLES * step:
        starts = [(size // step - 1) * number // (_SAMPLES - 1) * step for number in range(_SAMPLES)]
        windows = [(start, start + step) for start in starts]
    else:
        windows = tensor.windows()
    for window in windows:
        with tensor.reading(*window) as data:
            digest.update(data)
    return digest.hexdigest()
