"""What one rank writes in a save, as it passes from step to step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep.contract.staging import Updater
from tensorkeep.distributed import Call
from tensorkeep.native.rank_writes import RankWrites
from tensorkeep.saving.assignment import agree_on_writes
from tensorkeep.saving.capture import Capture
from tensorkeep.saving.long_deques import WalkSparingDeques
from tensorkeep.saving.staging import Stage
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.tree.nodes import Tree
from tensorkeep.tree.ranks import replaced

if TYPE_CHECKING:
    from tensorkeep.saving.overlap import Overlap


class Payload(NamedTuple):
    """The tensors that this rank writes, and the function that says where each goes.

    A lone rank encodes its tree only when `writes` is called, so a background save does that on its thread.
    """

    tensors: list[Tensor]
    keys: Mapping[Entry, str]
    writes: Callable[[], RankWrites]
    tree: Tree | None = None  # Another program's format is written from this, by a lone rank.
    updaters: Sequence[Updater] = ()
    linked: Collection[Tensor] = ()  # Their files are already there, so they are not among `tensors`.
    beside: Mapping[Any, Tensor] = {}  # Those of `tensors` that the destination writes into files of its own.

    def size(self) -> int:
        """Returns the bytes of its tensors."""
        return sum(tensor.spec.nbytes for tensor in self.tensors)

    def trained(self) -> Iterator[Tensor]:
        """Yields the tensors that an optimizer updates."""
        for updater in self.updaters:
            yield from updater.tensors()

    def without(self, linked: set[Tensor]) -> Payload:
        """Returns what is left to write, once the files of these tensors have been linked."""
        return self._replace(tensors=[each for each in self.tensors if each not in linked], linked=linked)


def assigned(capture: Capture, call: Call) -> Payload:
    """Step 2 of a save: gives every byte to one rank. A lone rank takes all, and hashes nothing."""
    tree, walk = capture
    updaters = walk.updaters if walk else ()
    if walk is None or call.size == 1:
        tensors = [entry for entry in tree.keys if isinstance(entry, Tensor)]
        spares = walk if isinstance(walk, WalkSparingDeques) and walk.spared else None
        return Payload(tensors, tree.keys, partial(_whole, tree, spares), tree, updaters)
    writes = agree_on_writes(walk, call)
    tensors = [entry for entry in writes.keys if isinstance(entry, Tensor)]
    return Payload(tensors, writes.keys, lambda: writes, None, updaters)


def _whole(tree: Tree, unfinished: WalkSparingDeques | None) -> RankWrites:
    if unfinished:
        unfinished.finish()
    return RankWrites.whole(Tree(tree.root) if unfinished else tree)


class Snapshot:
    """Step 4 of a save: a copy of the payload, so that training may change the tensors.

    With `overlap`, the tensors that an optimizer updates are copied later. `as_tree` is for an export.
    """

    def __init__(self, payload: Payload, stage: Stage, overlap: Overlap | None, *, as_tree: bool) -> None:
        late = overlap.late_among(payload.tensors, payload.keys, payload.updaters) if overlap else []
        left_out = set(late)
        self._copies = stage.copy([each for each in payload.tensors if each not in left_out])
        # This comes last, since the copy above waits for all that is queued on a device.
        self._late = overlap.start(late, payload.keys) if overlap else None
        self._live, self._as_tree = payload, as_tree

    def payload(self, call: Call) -> Payload:
        """Returns the payload with the copies in it. Call it once: it lets go of the live tensors."""
        live, copies, late = self._live, self._copies, self._late
        del self._live, self._copies, self._late
        copies |= late(call) if late else {}
        writes = live.writes()
        # The tensors of a long deque have been added only now, and are copies already.
        copies |= {each: each for each in writes.keys if isinstance(each, Tensor) and each not in live.keys}
        tensors = list(copies.values())
        copies |= {each: _stand_in(each) for each in live.linked}
        writes = writes.with_copies(copies)
        tree = Tree(replaced(live.tree.root, dict(copies))) if self._as_tree and live.tree else None  # type: ignore[arg-type]
        beside = {label: copies[each] for label, each in live.beside.items()}
        return Payload(tensors, writes.keys, lambda: writes, tree, beside=beside)


def _stand_in(linked: Tensor) -> Tensor:
    """Returns a tensor without values, which is all that the index needs."""
    stand_in = Tensor()
    stand_in.spec = linked.spec
    return stand_in
