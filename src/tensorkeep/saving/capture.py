"""Step 1 of a save: turns the state into the tree that is written. No tensor is copied."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tensorkeep.contract.places import CannotStore
from tensorkeep.contract.sharded import check_local
from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks import active_adapters
from tensorkeep.objects.savers import saver_calls
from tensorkeep.objects.values import freeze
from tensorkeep.restoring.pending import refuse_pending
from tensorkeep.saving.long_deques import WalkSparingDeques
from tensorkeep.saving.object_map import MappedWalk
from tensorkeep.saving.saver_files import run_savers
from tensorkeep.source.source import Source, stored_in
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree.nodes import Tree


class Capture(NamedTuple):
    """A state as a tree. A `Source` is one already, and so has no walk."""

    tree: Tree
    walk: StateWalk | None


@contextmanager
def captured(
    state: Any, object_map: Iterable[Any] = (), ranks: int = 1, *, is_staged: bool = False
) -> Iterator[Capture]:
    """Yields the state as a tree. Any fault of the state is raised here, before a file is made.

    The files that registered savers write exist until the block ends. With `is_staged`, a `Snapshot` follows,
    which also completes the tree of a long deque.
    """
    if isinstance(state, Source) and ranks == 1:
        if object_map:
            raise TypeError("object_map is for live objects, and a Source has none. Leave object_map out.")
        tree = stored_in(state).tree
        tree.keys  # noqa: B018  # This raises if two values have one key.
        yield Capture(tree, None)
        return
    pairs = list(object_map.items() if isinstance(object_map, Mapping) else object_map)
    if pairs:
        walk: StateWalk = MappedWalk(state, active_adapters(), pairs, ranks)
    elif is_staged and ranks == 1:
        walk = WalkSparingDeques(state)
    else:
        walk = StateWalk(state, active_adapters(), saving=True, ranks=ranks)
    refuse_pending(walk)
    with ExitStack() as cleanup:
        run_savers(saver_calls(walk).values(), cleanup)
        tree = Tree(walk.root)
        if ranks == 1:
            check_local(zip(tree.keys.values(), tree.keys, strict=True))
        yield Capture(tree, walk)


def frozen_metadata(metadata: Mapping[Any, Any]) -> Any:
    """Returns a private copy of the `metadata` argument, or raises if it has more than plain values."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}.")
    for name, value in metadata.items():
        try:
            freeze((name, value), active_adapters())
        except CannotStore:
            raise UnsupportedError(
                f"Cannot store the metadata {name!r}: it takes only plain values. "
                "Convert it, or put it in the state."
            ) from None
    return freeze(dict(metadata), active_adapters())
