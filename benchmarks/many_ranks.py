"""Simulates a save by many ranks, and a restore on three quarters as many, through the real code.

Each rank is a thread that calls `save` or `restore`. Only the waiting differs from a real job: the ranks
meet at a barrier instead of polling a store. Times are each thread's own CPU time.
"""

import argparse
import json
import tempfile
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

import tensorkeep as tk
from tensorkeep import api
from tensorkeep.distributed import Call
from tensorkeep.restoring.coordinator import RankCoordinator
from tensorkeep.restoring.policies import Strict
from tensorkeep.saving import payload
from tensorkeep.storage.local import LocalFolder
from tensorkeep.util.threads import Job

ROWS_PER_WRITER = 3
local = threading.local()


class Rank(Call):
    """A team, and each of its calls. It counts the bytes that would go through the store."""

    def __init__(self, rank: int, barrier: threading.Barrier, table: list[Any]) -> None:
        self.rank, self.size = rank, barrier.parties
        self._barrier, self._table = barrier, table
        self.exchanged = self.opened = self.indexes = 0
        self.planning = self.seconds = 0.0

    def call(self, label: str, timeout: float | None) -> Call:
        return self

    def exchange(self, message: Any = None, decide: Any = None) -> Any:
        self._table[self.rank] = self._packed(message)
        self._barrier.wait()
        if self.rank == 0:
            answers = decide(list(map(unpacked, self._table))) if decide else None
            self._table[:] = map(self._packed, answers or [None] * self.size)
        self._barrier.wait()
        return unpacked(self._table[self.rank])

    def _packed(self, message: Any) -> bytes:
        data = zlib.compress(json.dumps(message, separators=(",", ":")).encode(), 1)
        self.exchanged += len(data)
        return data


def unpacked(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def state_of(rank: int, size: int, rows: int, tensors: int) -> dict[str, Any]:
    """Row shards of distinct shapes, in which each element has its row's number, and the rank's own value."""
    numbers = np.arange(rows // size * rank, rows // size * (rank + 1), dtype=np.int32)[:, None]
    shards = {
        f"layer{number}": tk.Shard(
            numbers.repeat(1 + number % 8, 1), (numbers[0, 0], 0), (rows, 1 + number % 8)
        )
        for number in range(tensors)
    }
    return {"model": shards, "seed": tk.PerRank(rank), "step": 1}


def simulate(size: int, work: Callable[[Rank], None]) -> list[Rank]:
    barrier, table = threading.Barrier(size), [None] * size
    ranks = [Rank(number, barrier, table) for number in range(size)]
    real_open = LocalFolder.open

    def counted_open(folder: LocalFolder, name: str) -> Any:
        local.rank.opened += 1
        local.rank.indexes += name.endswith(".index.json")
        return real_open(folder, name)

    def run(rank: Rank) -> None:
        local.rank = rank
        try:
            work(rank)
        except BaseException:
            barrier.abort()
            raise

    with (
        patch.object(api, "process_group_for", lambda rank: rank),
        patch.object(payload, "agree_on_writes", planned(payload.agree_on_writes)),
        patch.object(Strict, "plan", planned(Strict.plan)),
        patch.object(RankCoordinator, "merge_unused", planned(RankCoordinator.merge_unused)),
        patch.object(Strict, "check", planned(Strict.check)),
        patch.object(LocalFolder, "open", counted_open),
        patch.object(Job, "start", Job.wait),  # so that all of a rank's work is on its own thread
        ThreadPoolExecutor(size) as pool,
    ):
        list(pool.map(run, ranks))
    return ranks


def planned(step: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        started = time.thread_time()
        result = step(*arguments)
        local.rank.planning += time.thread_time() - started
        return result

    return timed


def measure(writers: int, tensors: int, path: Path) -> dict[str, float]:
    readers, rows = writers * 3 // 4, writers * ROWS_PER_WRITER

    def save(rank: Rank) -> None:
        state, started = state_of(rank.rank, writers, rows, tensors), time.thread_time()
        tk.save(path, state, distributed=rank)
        rank.seconds = time.thread_time() - started

    def restore(rank: Rank) -> None:
        expected, state = (state_of(rank.rank, readers, rows, tensors) for _ in range(2))
        for shard in state["model"].values():
            shard.local[:] = -1
        started = time.thread_time()
        tk.restore(path, state, distributed=rank)
        rank.seconds = time.thread_time() - started
        for name, shard in state["model"].items():
            if not np.array_equal(shard.local, expected["model"][name].local):
                raise SystemExit(f"Rank {rank.rank} restored wrong values.")

    figures = {}
    for name, size, work in (("save", writers, save), ("restore", readers, restore)):
        first, *others = ranks = simulate(size, work)
        figures |= {
            f"{name}: kB exchanged by all": sum(rank.exchanged for rank in ranks) / 1e3,
            f"{name}: ms of planning, rank 0": first.planning * 1e3,
            f"{name}: ms of planning, another rank": median(rank.planning for rank in others) * 1e3,
            f"{name}: ms in all, rank 0": first.seconds * 1e3,
            f"{name}: ms in all, another rank": median(rank.seconds for rank in others) * 1e3,
        }
    return figures | {
        "restore: most files that a rank opens": max(rank.opened for rank in ranks),
        "restore: most indexes among them": max(rank.indexes for rank in ranks),
        "files for each writer": (len(list(path.iterdir())) - 1) / writers,
        "kB of manifest": (path / "manifest.json").stat().st_size / 1e3,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("writers", nargs="*", type=int, default=[128, 1024], help="multiples of 4")
    parser.add_argument("--tensors", type=int, default=500)
    parser.add_argument("--folder", default=".", help="best on a RAM disk; it gets about 100 MB")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The checkpoint was saved by")
    columns = []
    for writers in options.writers:
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            columns.append(measure(writers, options.tensors, Path(root, "checkpoint")))
    print(f"{'writers':40}", *(f"{writers:10}" for writers in options.writers))
    for figure in columns[0]:
        print(f"{figure:40}", *(f"{column[figure]:10.1f}" for column in columns))


if __name__ == "__main__":
    main()
