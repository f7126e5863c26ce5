"""Makes trees of pickles that hold all their values themselves, unlike those of `torch.save`."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.blobs import Blob
from tensorkeep.formats.common.files import Stream
from tensorkeep.formats.pickles.converter import Converter
from tensorkeep.formats.pickles.inert import Instance
from tensorkeep.formats.pickles.keys import tell_keys_apart
from tensorkeep.formats.pickles.machine import unpickle
from tensorkeep.tree.nodes import Node


def _torch_storage(converter: Converter, call: Instance) -> Node:
    raise UnsupportedError(
        "it has torch's tensors, but torch.save did not write it. If you trust it, load it with pickle, and "
        "save that with tensorkeep or torch.save"
    )


class _PlainConverter(Converter):
    node_rules: ClassVar[Mapping[str, Callable[[Any, Instance], Node]]] = {
        **Converter.node_rules,
        "torch.storage:_load_from_bytes": _torch_storage,
    }


def tree_of(
    blob: Blob, start: int = 0, credit: int | None = None, choose: Callable[[Any], Any] = lambda root: root
) -> Node:
    """Converts the pickle that fills a blob from `start` on.

    `credit` is as for `unpickle`. `choose` takes the parsed pickle, and gives the part of it to convert.
    """
    stream = io.BufferedReader(Stream(blob.read_into, blob.size))
    stream.seek(start)
    pickle = unpickle(stream, blob.size, credit)
    if more := blob.size - stream.tell():
        raise UnsupportedError(
            f"its pickle is followed by {more:,} more bytes, as after several dumps to one file. If you "
            "trust it, load it with pickle, and save that with tensorkeep"
        )
    if pickle.persistent_ids:
        raise UnsupportedError(
            "its pickle refers to values that are stored outside it. Load it with the program that wrote it"
        )
    converter = _PlainConverter(pickle.size)
    converter.allow(
        blob.size // 64
    )  # An array costs a step for each 64 bytes, however well it was compressed.
    try:
        root = converter.node(choose(pickle.root))
        tell_keys_apart(root, converter.spend)
    except MemoryError:
        raise UnsupportedError("its pickle does not fit in memory") from None
    return root
