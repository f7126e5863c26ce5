"""Huge pages for new tensors. NumPy asks for them, but TensorFlow does not, and faults in 4 KB at a time."""

import ctypes
import mmap
import sys

import numpy as np

_HUGE = 2 << 20


def ask_for_huge_pages(memory: memoryview) -> None:
    """A hint: where it is missing or refused, nothing happens."""
    if sys.platform == "linux" and hasattr(mmap, "MADV_HUGEPAGE") and len(memory) >= 2 * _HUGE:
        address = np.frombuffer(memory, np.uint8).ctypes.data
        skipped = -address % _HUGE
        start, length = ctypes.c_void_p(address + skipped), (len(memory) - skipped) // _HUGE * _HUGE
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
