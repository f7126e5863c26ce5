"""Reads each float tensor of a series once, window by window, for its norm and what is not finite."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorkeep.catalog.health.series import Member
from tensorkeep.catalog.opening import open_stored
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.native.stored import PieceStore, StoredTensor
from tensorkeep.storage import locate
from tensorkeep.tree.derived import holds_floats
from tensorkeep.tree.dtypes import Array, bytes_of
from tensorkeep.tree.entry import Sink, Store, Tensor, Value
from tensorkeep.tree.nodes import children_of
from tensorkeep.tree.regions import Region
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.tree.tiles import Tiled
from tensorkeep.util.progress import bar
from tensorkeep.util.threads import run_tasks

_ELEMENTS_AT_ONCE = 1 << 18


class Measure(NamedTuple):
    """What a tensor's values come to. The norm is that of the finite ones."""

    norm: float = 0.0
    nans: int = 0
    positive_infinities: int = 0
    negative_infinities: int = 0

    @property
    def not_finite(self) -> int:
        return sum(self[1:])


class Measured(NamedTuple):
    """One checkpoint of a series, as it was read. A damaged one has no tensors."""

    member: Member
    tensors: dict[str, Measure]
    damage: str | None = None
    time: float | None = None
    size: int | None = None


def measure_all(series: Sequence[Member]) -> Iterator[Measured]:
    """Yields each checkpoint in turn, but none that its run deletes meanwhile.

    In our own format, a tensor in a file that is shared with the step before is not read again.
    """
    known: dict[Hashable, Measure] = {}
    for number, member in enumerate(series, 1):
        try:
            with open_stored(member.path) as stored:
                with bar(f"Reading step {member.step} ({number} of {len(series)})", "read", stored.tree.size):
                    tensors, known = _measures(stored, known)
                numbers = _numbers_at_top(stored)
                member = member._replace(metrics=member.metrics or numbers, numbers=numbers)
                yield Measured(member, tensors, None, stored.store.time, stored.tree.size())
        except (CorruptError, NotFoundError) as error:
            is_gone = isinstance(error, NotFoundError) or not _exists(member)
            if is_gone and not member.is_of_a_run:
                raise
            if not is_gone:
                yield Measured(member, {}, str(error))


def _exists(member: Member) -> bool:
    """Says whether a checkpoint is still there. Retention takes the manifest of one of ours first."""
    folder = locate(member.path)
    return not member.is_of_a_run or not folder.name.startswith("step-") or folder.has("manifest.json")


def _numbers_at_top(stored: StoredCheckpoint) -> dict[str, float]:
    """Returns the floats that a script has saved beside its model, such as the loss."""
    children = children_of(stored.tree.root).items()
    return {
        str(name): float(each.value)
        for name, each in children
        if isinstance(each, Value) and isinstance(each.value, float | np.floating)
    }


def _measures(
    stored: StoredCheckpoint, known: dict[Hashable, Measure]
) -> tuple[dict[str, Measure], dict[Hashable, Measure]]:
    """Returns the measure of each key, and that of each part of a tensor by its identity."""
    parts = {key: _parts_of(each) for key, each in stored.items() if _is_measured(each)}  # type: ignore[arg-type]
    file_identity = cache(_file_identity)
    identities = {part: _identity_of(part, file_identity) for some in parts.values() for part in some}
    new = {identity: part for part, identity in identities.items() if identity not in known}
    sums = {identity: _Sums(part) for identity, part in new.items()}
    by_store: dict[Store, list[tuple[Tensor, Sink]]] = defaultdict(list)
    for identity, part in new.items():
        by_store[part.store].append((part, sums[identity]))
    for store, pairs in by_store.items():
        store.check([part for part, _ in pairs])
    run_tasks([task for store, pairs in by_store.items() for task in store.reads(pairs)])
    found = {each: _total(sums[each].parts) if each in sums else known[each] for each in identities.values()}
    by_key = {key: _total([found[identities[part]] for part in some]) for key, some in parts.items()}
    return by_key, {identity: each for identity, each in found.items() if not isinstance(identity, Tensor)}


def _is_measured(entry: object) -> bool:
    is_complex = isinstance(entry, Tensor) and entry.dtype.kind == "c" and "element" not in entry.spec.traits
    return holds_floats(entry) or is_complex


def _parts_of(tensor: Tensor) -> list[Tensor]:
    """Returns a tensor's tiles, each of which lies in one piece in a file, or else the tensor."""
    if isinstance(tensor, Tiled):
        return [tile.tensor for tile in tensor.tiles_in(Region.whole(tensor.shape))]
    return [tensor]


def _file_identity(store: PieceStore, name: str) -> Hashable:
    try:
        return store.folder.status(name).identity
    except FileNotFoundError:
        return store  # Reading it will say what is wrong.


def _identity_of(tensor: Tensor, file_identity: Callable[[PieceStore, str], Hashable]) -> Hashable:
    """Returns what is equal for tensors that are the same stored bytes. Another copy may be damaged."""
    if not isinstance(tensor, StoredTensor):
        return tensor
    with tensor.store.reporting():
        checksums = b"".join(
            file.expected(first, -((start - stop) // tensor.spec.chunk_bytes))
            for start, stop, file, _, first in tensor.pieces
        )
        places = tuple((file_identity(tensor.store, file.name), at) for _, _, file, at, _ in tensor.pieces)
    return tensor.dtype, checksums, places


class _Sums:
    """A sink that keeps only the measure of each window."""

    def __init__(self, tensor: Tensor) -> None:
        self._dtype = tensor.dtype
        self.parts: list[Measure] = []

    def memory(self) -> None:
        return None

    @contextmanager
    def writing(self, start: int, stop: int) -> Iterator[memoryview]:
        values = np.empty((stop - start) // self._dtype.itemsize, self._dtype)
        yield bytes_of(values)
        values = values.view(values.real.dtype) if values.dtype.kind == "c" else values
        starts = range(0, len(values), _ELEMENTS_AT_ONCE)
        self.parts.append(_total([_measure_of(values[at : at + _ELEMENTS_AT_ONCE]) for at in starts]))


def _measure_of(values: Array) -> Measure:
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        if math.isfinite(squares := float(np.einsum("i,i", wide, wide))):
            return Measure(math.sqrt(squares))
        counts = (int(np.count_nonzero(each(wide))) for each in (np.isnan, np.isposinf, np.isneginf))
        finite = wide[np.isfinite(wide)]
        scale = float(np.abs(finite).max(initial=0)) or 1  # The squares of large values would overflow.
        return Measure(scale * math.sqrt(float(np.square(finite / scale).sum())), *counts)


def _total(parts: Sequence[Measure]) -> Measure:
    if len(parts) < 2:
        return parts[0] if parts else Measure()
    norms, *counts = zip(*parts, strict=True)
    return Measure(math.hypot(*sorted(norms)), *map(sum, counts))
