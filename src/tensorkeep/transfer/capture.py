"""Turns what is given to a save into the tree that is written. No tensor is copied."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.frameworks import active_adapters
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Tree
from tensorkeep.state.object_map import MappedWalk
from tensorkeep.state.places import CannotStore
from tensorkeep.state.sharded import check_local
from tensorkeep.state.walk import Walk, freeze
from tensorkeep.transfer.restoration import warn_of_pending
from tensorkeep.transfer.saver_files import run_savers


@contextmanager
def tree_of(state: Any, object_map: Iterable[Any] = ()) -> Iterator[Tree]:
    """What a local save writes. Any fault of the state is raised here, before a file is made."""
    if isinstance(state, Source):
        if object_map:
            raise TypeError("object_map is for live objects, and a Source has none.")
        state._tree.keys  # noqa: B018  # refuses two values with one key
        yield state._tree
        return
    with walked(state, object_map) as walk:
        tree = Tree(walk.root)
        check_local((key, entry) for entry, key in tree.keys.items())
        yield tree


@contextmanager
def walked(state: Any, object_map: Iterable[Any] = (), ranks: int = 1) -> Iterator[Walk]:
    pairs = list(object_map.items() if isinstance(object_map, Mapping) else object_map)
    adapters = active_adapters()
    walk = (
        MappedWalk(state, adapters, pairs, ranks)
        if pairs
        else Walk(state, adapters, saving=True, ranks=ranks)
    )
    warn_of_pending(walk)
    with ExitStack() as cleanup:
        run_savers(walk.errands.values(), cleanup)
        yield walk


def frozen_metadata(metadata: Mapping[Any, Any]) -> Any:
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
