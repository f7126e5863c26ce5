"""Copies a background save's tensors aside, so that training can go on while they are written."""

import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.contract.places import TensorPlace
from tensorkeep.contract.staging import LateCopy, Stager
from tensorkeep.errors import CheckpointError
from tensorkeep.saving.checksums import changed_among, checksums_of
from tensorkeep.tree.entry import Buffer, Tensor
from tensorkeep.util.threads import Job, Task, run_tasks, thread_count

_ALIGNMENT = 64
_SMALL_BYTES = 64 << 10  # Less than this is copied faster than another thread could start on it.
_SPARE_BYTES = 1 << 20
_MADV_WIPEONFORK = 18


class Stage:
    """Host memory for a copy of the state. It is reused, since fresh pages cost more than the copy itself."""

    def __init__(self) -> None:
        self._stagers: dict[Callable[[], Stager], Stager] = {}

    def release(self) -> None:
        """Gives the memory back. The next copy allocates again."""
        while self._stagers:
            self._stagers.popitem()[1].release()

    def copy(self, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Returns a copy of each tensor, which is valid until the next call."""
        copies: dict[Tensor, Tensor] = {}
        for stager, some in self._by_stager(tensors):
            copies.update(zip(some, stager.copy(some), strict=True))
        return copies

    def start_copy(self, tensors: Sequence[Tensor]) -> list[tuple[list[Tensor], LateCopy]]:
        """Starts a late copy of each kind of tensor. Returns each with its tensors."""
        return [(some, stager.start_copy(some)) for stager, some in self._by_stager(tensors)]

    def _by_stager(self, tensors: Sequence[Tensor]) -> list[tuple[Stager, list[Tensor]]]:
        kinds: dict[Callable[[], Stager], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            kinds[(isinstance(tensor, TensorPlace) and tensor.stager) or _HostStager].append(tensor)
        self._stagers = {kind: self._stagers.get(kind) or kind() for kind in kinds}
        return [(self._stagers[kind], some) for kind, some in kinds.items()]


class _HostStager:
    """Copies tensors with the CPU, into one block."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def release(self) -> None:
        self._memory = memoryview(bytearray())

    def start_copy(self, places: Sequence[Any]) -> LateCopy:
        return _LateHostCopy(self, places)

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        sizes = [tensor.nbytes for tensor in tensors]
        total = sum(sizes) + _ALIGNMENT * len(sizes)
        # The block shrinks too, since a run needs far less once its unchanged tensors are linked.
        if not len(self._memory) // 2 - _SPARE_BYTES < total <= len(self._memory):
            self._memory = memoryview(bytearray())  # Freeing comes first, so that there are never two blocks.
            self._memory = _allocate(total)
        copies: list[Tensor] = []
        large: list[tuple[memoryview, memoryview]] = []
        tasks: list[Task] = []
        offset = 0
        for tensor, size in zip(tensors, sizes, strict=True):
            data, memory = self._memory[offset : offset + size], tensor.memory()
            copies.append(Buffer(tensor.spec, data))
            offset += -(-size // _ALIGNMENT) * _ALIGNMENT
            if memory is None:
                tasks += [partial(tensor.read_range, at, data[at:stop]) for at, stop in tensor.windows()]
            elif size <= _SMALL_BYTES:
                data[:] = memory
            else:
                large.append((memory, data))
        run_tasks([*(partial(_copy_all, share) for share in _even_shares(large)), *tasks])
        return copies


class _LateHostCopy:
    """A late copy by the CPU. Its fingerprints are the tensors' checksums."""

    def __init__(self, stager: _HostStager, places: Sequence[Any]) -> None:
        self._expected = list(checksums_of(places).values())
        tensors = [place.alias() for place in places]
        self._copies: list[Tensor] = []
        # It is never started: the save's thread or the optimizer's step does the work, whichever comes first.
        self._job = Job(lambda: self._copies.extend(stager.copy(tensors)), "tensorkeep-copy")
        self._pid = os.getpid()

    def hold_back(self) -> None:
        if self._pid == os.getpid():  # A forked child has memory of its own, and no thread to wait for.
            self._job.wait()

    def finish(self) -> list[Tensor | None]:
        self._job.wait()
        if not self._copies:
            raise CheckpointError("The save's copy was interrupted during the optimizer's step. Save again.")
        torn = changed_among(dict(zip(self._copies, self._expected, strict=True)))
        return [None if each in torn else each for each in self._copies]


def _allocate(size: int) -> memoryview:
    if sys.platform != "linux":
        return np.empty(size, np.uint8).data
    # Spare room costs nothing until it is touched, and lets a state grow a little without a new block.
    block = mmap.mmap(-1, size + size // 16, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Without WIPEONFORK, each new DataLoader worker would make the next save copy every page twice.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            block.madvise(advice)
    return memoryview(block)


def _even_shares(pairs: list[tuple[memoryview, memoryview]]) -> list[list[tuple[memoryview, memoryview]]]:
    """Divides the copying evenly among threads. It cuts no further, since long copies run fastest."""
    share = max(sum(len(data) for data, _ in pairs) // thread_count() + 1, 1 << 20)
    shares: list[list[tuple[memoryview, memoryview]]] = []
    room = 0
    for source, copy in pairs:
        while len(source):
            if not room:
                shares.append([])
                room = share
            count = min(room, len(source))
            shares[-1].append((source[:count], copy[:count]))
            source, copy, room = source[count:], copy[count:], room - count
    return shares


def _copy_all(pairs: list[tuple[memoryview, memoryview]]) -> None:
    for source, copy in pairs:
        np.frombuffer(copy, np.uint8)[:] = np.frombuffer(source, np.uint8)  # NumPy releases the GIL.
