"""Measures two ranks with FSDP2 beside PyTorch DCP, on Linux. docs/benchmarks.md has the method."""

import argparse
import os
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compare import OURS, Field, report
from contenders import sync
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from workloads import minilm, tensors_of

import tensorkeep as tk

RANKS = 2


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(rank: int, root: Path, options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // RANKS))
    store = dist.TCPStore("127.0.0.1", options.port, RANKS, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    state = minilm(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,))))
    field = Field(dict.fromkeys([OURS, "DCP"]), root)
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def save(name: str) -> None:
        if name == OURS:
            tk.save(root / name, state, distributed=True)
        else:
            dcp.save(tensors_of(state), checkpoint_id=root / name)  # which syncs its files
            sync(root / name)

    def restore(name: str) -> None:
        if name == OURS:
            tk.restore(root / name, state, distributed=True)
        else:
            dcp.load(tensors_of(state), checkpoint_id=root / name)

    def time_of(work: Callable[[str], None], name: str, prepare: Callable[[str], None]) -> float:
        if rank == 0 or prepare is restore:
            prepare(name)
        dist.barrier()
        started = time.perf_counter()
        work(name)
        dist.barrier()
        return time.perf_counter() - started

    for figure, work, prepare, rounds in [
        ("durable save", save, field.clear, options.saves),
        ("restore from disk", restore, field.evict, options.restores),
        ("restore from the page cache", restore, restore, options.restores),
    ]:
        for _, name in field.turns(rounds):
            seconds[figure][name].append(time_of(work, name, prepare))
        if rank == 0:
            report(f"{RANKS} ranks: {figure}", seconds[figure], {"DCP": ["DCP"]})

    shards = [getattr(each, "_local_tensor", each) for each in tensors_of(state).values()]
    expected = [each.clone() for each in shards]
    for name in field.pipes:
        for shard in shards:
            shard.detach().zero_()
        before = bytes_read()
        restore(name)
        share = (bytes_read() - before) / sum(each.nbytes for each in shards)
        restored = [getattr(each, "_local_tensor", each) for each in tensors_of(state).values()]
        if not all(map(torch.equal, restored, expected)):
            raise SystemExit(f"{name} restored wrong values.")
        shards = restored
        print(f"rank {rank}: {name} reads {share:.3f} x its share", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--saves", type=int, default=7, help="rounds of saves; each writes 0.55 GB")
    parser.add_argument("--restores", type=int, default=11, help="rounds of restores")
    parser.add_argument("--port", type=int, default=29511, help="a free one on loopback")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        torch.multiprocessing.spawn(measure, (Path(root), options), RANKS)


if __name__ == "__main__":
    main()
