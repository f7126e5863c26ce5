"""Copies a state's tensors aside, so that training can go on while they are written."""

import mmap
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.source.entry import Buffer, Entry, Tensor, Value
from tensorkeep.source.ranks import replaced
from tensorkeep.source.tree import Node, Tree
from tensorkeep.threads import Task, run_tasks, thread_count

_ALIGNMENT = 64
_SMALL_BYTES = 64 << 10  # copied faster than another thread could take over the interpreter
_MADV_WIPEONFORK = 18


class Stage:
    """One block of memory, reused from save to save: touching fresh pages costs more than the copy."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray())

    def release(self) -> None:
        self._memory = memoryview(bytearray())

    def copy_tree(self, tree: Tree) -> Callable[[], Tree]:
        """Copies now; the tree of the copies is made later, once."""
        # Let go of at once, so that replaced tensors can be freed.
        originals: list[Any] = [(tree.root, self.copy(tree.keys))]
        return lambda: Tree(replaced(*originals.pop()) or Value(None))

    def copy(self, entries: Iterable[Entry]) -> dict[Node, Node]:
        """The copy of each tensor, which is valid until the next call."""
        tensors = [entry for entry in entries if isinstance(entry, Tensor)]
        sizes = [tensor.nbytes for tensor in tensors]
        total = sum(sizes) + _ALIGNMENT * len(sizes)
        if total > len(self._memory):
            self.release()  # first, so that there is never more than one copy
            self._memory = _allocate(total)
        copies: dict[Node, Node] = {}
        large: list[tuple[memoryview, memoryview]] = []
        tasks: list[Task] = []
        offset = 0
        for tensor, size in zip(tensors, sizes, strict=True):
            data, memory = self._memory[offset : offset + size], tensor.memory()
            copies[tensor] = Buffer(tensor.spec, data)
            offset += -(-size // _ALIGNMENT) * _ALIGNMENT
            if memory is None:
                tasks += [partial(_copy_window, tensor, data, *window) for window in tensor.windows()]
            elif size <= _SMALL_BYTES:
                data[:] = memory
            else:
                large.append((memory, data))
        run_tasks([*(partial(_copy_all, share) for share in _even_shares(large)), *tasks])
        return copies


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
    """One share for each thread. Long copies bypass the CPU's cache, so they are cut no more than that."""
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
        np.frombuffer(copy, np.uint8)[:] = np.frombuffer(source, np.uint8)  # NumPy lets other threads run


def _copy_window(tensor: Tensor, copy: memoryview, start: int, stop: int) -> None:
    with tensor.reading(start, stop) as data:
        _copy_all([(data, copy[start:stop])])
