"""Flattens a tree into the table of named tensors that most formats hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import or_
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.source.routes import Step, routes_of
from tensorkeep.tree import roles
from tensorkeep.tree.dtypes import bytes_of
from tensorkeep.tree.entry import Buffer, Entry, Spec, Tensor, Value
from tensorkeep.tree.nodes import Tree, join

_NUMBERS: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


def cannot_hold(format: str, key: str, what: str) -> UnsupportedError:
    """Returns the error for a value that the format cannot store. `what` reads as in "a plain str"."""
    return UnsupportedError(
        f"Cannot save {key!r} as {format}, which cannot hold {what}. Leave it out or convert it, or use "
        "tensorkeep's own format."
    )


def paths(tree: Tree, *, dotted: bool = False) -> Iterator[tuple[str, Entry]]:
    """Yields the key and the entry of every path without a cycle, so a tied tensor comes under each name.

    With `dotted`, the keys of what is in a module are spelled as PyTorch does.
    """
    for key, node, steps in routes_of(tree.root):
        if isinstance(node, Entry) and not node.is_placeholder:
            yield _dotted(steps) or key if dotted else key, node


def _dotted(steps: Sequence[Step]) -> str | None:
    """Returns a path's key as PyTorch spells it, or `None` if the path passes through no module."""
    in_module = list(accumulate((branch and branch.role == roles.MODULE for branch, _ in steps), or_))
    if not any(in_module):
        return None
    texts = (join("", name) for _, name in steps)
    return ".".join(
        text.replace("/", ".") if inside else text for text, inside in zip(texts, in_module, strict=True)
    )


def as_tensor(entry: Entry, key: str, format: str) -> Tensor:
    """Returns the entry as a tensor, and raises for a plain value that is not a number.

    A number becomes a 0-d tensor, which restores into a number again.
    """
    if isinstance(entry, Tensor):
        return entry
    value = entry.value if isinstance(entry, Value) else entry
    is_number = type(value) in _NUMBERS or (
        isinstance(value, np.generic) and not isinstance(value, np.flexible)
    )
    if not is_number:
        raise cannot_hold(format, key, f"a plain {type(entry.read()).__name__}")
    try:
        array = np.array(value, _NUMBERS.get(type(value)))
    except OverflowError:
        raise cannot_hold(format, key, "an integer of over 64 bits") from None
    return Buffer(Spec(array.dtype, ()), bytes_of(array))


def table(tree: Tree, format: str, *, dotted: bool = False) -> dict[str, Tensor]:
    """Returns the tree's tensors by name. Raises `UnsupportedError` for what such a table cannot hold."""
    tensors: dict[str, Tensor] = {}
    entries: dict[str, Entry] = {}
    for name, entry in paths(tree, dotted=dotted):
        if name.endswith(roles.SUBCLASS_HEADER):
            key = name.removesuffix(roles.SUBCLASS_HEADER)[:-1]
            raise cannot_hold(format, key, "a tensor subclass, such as a weight that torchao has quantized")
        if entries.setdefault(name, entry) is not entry:
            raise cannot_hold(format, name, "two values under one name")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise cannot_hold(format, name, "a name that is not Unicode") from None
        tensors[name] = as_tensor(entry, name, format)
    return tensors


def share_by_size(tensors: dict[str, Tensor], most_bytes: int) -> list[dict[str, Tensor]]:
    """Splits the tensors, in order, into shards of up to `most_bytes`. A larger tensor gets its own."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > most_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def contents(tensor: Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes in parts of a few MiB. Each is valid only until the next."""
    for start, stop in tensor.windows():
        with tensor.reading(start, stop) as data:
            for at in range(0, len(data), 4 << 20):
                with data[at : at + (4 << 20)] as part:
                    yield part
