"""Measures tensorkeep beside its peers, on Linux. docs/benchmarks.md has the method and the results."""

import argparse
import compileall
import multiprocessing
import operator
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

from chart import chart

OURS, OVERLAP, RELEASE = "tensorkeep", "overlap", "release"
PEERS = ["safetensors", "torch.save", "DCP"]
TITLES = {
    "minilm": "MiniLM-L6 with Adam, 270 MB",
    "many": "20,000 tensors of 4 KB",
    "one": "One tensor of 256 MiB",
}


def serve(pipe: Connection, name: str, workload: str, folder: Path, release: str | None) -> None:
    """A contender's process: runs each method that it is told to, and answers with seconds and megabytes."""
    if name == RELEASE:
        sys.path.insert(0, release)
    import torch
    from contenders import CONTENDERS
    from workloads import WORKLOADS, tensors_of

    warnings.simplefilter("ignore")
    state = WORKLOADS[workload]()
    contender = CONTENDERS[name](state, folder)
    pipe.send("ready")
    for method in iter(pipe.recv, None):
        if method == "check":
            expected = {key: tensor.clone() for key, tensor in tensors_of(state).items()}
            for tensor in tensors_of(state).values():
                tensor.zero_()
            contender.restore()
            pipe.send(all(torch.equal(tensor, expected[key]) for key, tensor in tensors_of(state).items()))
            continue
        reset_peak()
        before, started = memory("VmRSS"), time.perf_counter()
        getattr(contender, method)()
        pipe.send((time.perf_counter() - started, memory("VmHWM") - before))


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def memory(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


class Field:
    """The contenders' processes, of which one works at a time."""

    def __init__(self, pipes: dict[str, Connection], root: Path) -> None:
        self.pipes = pipes
        self.root = root
        self.seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.megabytes: dict[str, float] = defaultdict(float)

    def turns(self, rounds: int) -> Iterator[tuple[int, str]]:
        names = list(self.pipes)
        for number in range(rounds):
            first = number % len(names)  # nobody always follows the same rival
            yield from ((number, name) for name in names[first:] + names[:first])

    def call(self, name: str, method: str, figure: str | None = None) -> None:
        self.pipes[name].send(method)
        seconds, megabytes = self.pipes[name].recv()
        if figure:
            self.seconds[figure][name].append(seconds)
        if name == OURS:
            self.megabytes[method] = max(self.megabytes[method], megabytes)

    def clear(self, name: str) -> None:
        shutil.rmtree(self.root / name, ignore_errors=True)
        self.settle()

    def make_room(self, name: str) -> None:
        """Clears a peer's folder. A run keeps its last three steps, which are all that a save looks at."""
        if name not in (OURS, OVERLAP, RELEASE):
            self.clear(name)
            return
        for step in sorted((self.root / name).glob("step-*"))[:-3]:
            shutil.rmtree(step)
        self.settle()

    def settle(self) -> None:
        os.sync()
        time.sleep(0.3)  # for the disk to discard what was freed
        # A virtual machine hands idle pages back to its host. Whoever met those would pay several times over.
        # The page cache draws on other pages than a process does, so both are filled and freed.
        with tempfile.TemporaryFile(dir=self.root) as hole:
            hole.truncate(1200 << 20)
            while hole.read(1 << 20):
                pass
        bytearray(b"x") * (700 << 20)
        time.sleep(0.05)

    def evict(self, name: str) -> None:
        for file in filter(Path.is_file, (self.root / name).rglob("*")):
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        time.sleep(0.05)


@contextmanager
def field_of(names: list[str], workload: str, options: argparse.Namespace) -> Iterator[Field]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        pipes, processes = {}, []
        for name in names:
            pipes[name], theirs = context.Pipe()
            arguments = theirs, name, workload, Path(root, name), options.release
            processes.append(context.Process(target=serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        yield Field(pipes, Path(root))
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(None)
            process.join()


def measure_blocking(workload: str, options: argparse.Namespace) -> None:
    with field_of([OURS, "plain", *PEERS], workload, options) as field:
        for _, name in field.turns(options.saves):
            field.clear(name)
            field.call(name, "save", "durable save")
        for _, name in field.turns(options.restores):
            field.evict(name)
            field.call(name, "restore", "restore from disk")
        for _, name in field.turns(options.restores):
            field.call(name, "restore")  # a long wait may have cost it its pages
            field.call(name, "restore", "restore from the page cache")
        for name, pipe in field.pipes.items():
            pipe.send("check")
            if not pipe.recv():
                raise SystemExit(f"{name} restored wrong values.")
    for figure, seconds in field.seconds.items():
        report(f"{workload}: {figure}", seconds, {"the fastest peer": PEERS, "plain": ["plain"]})
    if options.chart:
        options.chart.write_text(chart(TITLES[workload], field.seconds, [OURS, *PEERS]))
    extra = field.megabytes
    print(f"{workload}: extra memory: save {extra['save']:.0f} MB, restore {extra['restore']:.0f} MB")


def measure_background(workload: str, options: argparse.Namespace) -> None:
    with field_of([OURS, "copy", "DCP"], workload, options) as field:
        for number, name in field.turns(2 * options.saves + 1):
            field.call(name, "update")
            field.make_room(name)
            field.call(name, "start", "hold" if number else None)
            field.call(name, "wait")
    report(f"{workload}: the loop is held", field.seconds["hold"], {"a copy": ["copy"], "DCP": ["DCP"]})
    extra = field.megabytes["start"] + field.megabytes["wait"]
    print(f"{workload}: extra memory: background saves {extra:.0f} MB")


def measure_slowdown(workload: str, options: argparse.Namespace) -> None:
    with field_of([OURS, OVERLAP, "DCP", "disk"], workload, options) as field:
        for number, name in field.turns(options.saves + 1):
            field.make_room(name)
            for method, figure in [("train", "before"), ("train_while_saving", "saving"), ("train", "after")]:
                field.call(name, method, figure if number else None)
    lost = {}
    for name, saving in field.seconds["saving"].items():
        alone = [
            sum(pair) / 2
            for pair in zip(*(field.seconds[each][name] for each in ("before", "after")), strict=True)
        ]
        lost[name] = list(map(operator.sub, saving, alone))
        slowdown = median(lost[name]) / median(alone)
        print(f"{name}: {1000 * median(alone):.0f} ms of training take {slowdown:.0%} longer")
    rivals = {"DCP": ["DCP"], "the disk alone": ["disk"], "with overlap": [OVERLAP]}
    report(f"{workload}: training time lost to a save", lost, rivals)


def measure_release(workload: str, options: argparse.Namespace) -> None:
    """A run in which all weights are trained, beside the same run with an earlier version."""
    with field_of([OURS, RELEASE], workload, options) as field:
        for number, name in field.turns(options.saves + 2):
            field.call(name, "update")
            field.make_room(name)
            field.call(name, "start", "stall" if number > 1 else None)
            field.call(name, "wait", "rest" if number > 1 else None)
        for _, name in field.turns(options.restores):
            field.call(name, "restore")
            field.call(name, "restore", "restore from the page cache")
        for _, name in field.turns(options.restores):
            field.evict(name)
            field.call(name, "restore", "restore from disk")
    for name, rest in field.seconds.pop("rest").items():
        field.seconds["durable save"][name] = list(map(operator.add, field.seconds["stall"][name], rest))
    for figure, seconds in field.seconds.items():
        report(f"{workload}: {figure}", seconds, {"the release": [RELEASE]})


def measure_import() -> None:
    seconds = defaultdict(list)
    compileall.compile_dir(Path(find_spec(OURS).origin).parent, quiet=1)  # as pip leaves a package
    # The bare import puts off all the work, so what a program then uses is measured too.
    statements = ["import tensorkeep", "from tensorkeep import save, restore", "from tensorkeep import *"]
    for statement in [*statements, "import numpy"] * 21:
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        seconds[statement].append(float(subprocess.check_output([sys.executable, "-c", code])))
    for statement in statements:
        report(statement, {OURS: seconds[statement], "numpy": seconds["import numpy"]}, {"numpy": ["numpy"]})


def measure_command() -> None:
    """Whole processes: `tensorkeep show` on a small checkpoint of each format, and a bare import of NumPy."""
    import numpy as np

    import tensorkeep as tk

    with tempfile.TemporaryDirectory() as root:
        for format in (OURS, "safetensors", "torch", "tensorflow"):
            tk.save(f"{root}/{format}", {f"w{number}": np.ones(4) for number in range(100)}, format=format)
            commands = {OURS: ["-m", OURS, "show", f"{root}/{format}"], "numpy": ["-c", "import numpy"]}
            seconds = defaultdict(list)
            for name, arguments in [*commands.items()] * 15:
                started = time.perf_counter()
                subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
                seconds[name].append(time.perf_counter() - started)
            report(f"show {format}", seconds, {"numpy": ["numpy"]})


def report(figure: str, seconds: dict[str, list[float]], rivals: dict[str, list[str]]) -> None:
    medians = {name: median(times) for name, times in seconds.items()}
    ratios = [
        f"{medians[OURS] / min(map(medians.get, names)):.2f} x {label}" for label, names in rivals.items()
    ]
    times = [f"{name} {1000 * time:.1f}" for name, time in medians.items()]
    print(f"{figure}: {', '.join(ratios)}  (ms: {', '.join(times)})", flush=True)


PARTS = {
    "blocking": measure_blocking,
    "background": measure_background,
    "slowdown": measure_slowdown,
    "release": measure_release,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "import"])
    parser.add_argument("workload", nargs="?", default="minilm", choices=TITLES)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--saves", type=int, default=3, help="rounds of saves; each writes up to 1.4 GB")
    parser.add_argument("--restores", type=int, default=11, help="rounds of restores")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the blocking figures into")
    parser.add_argument("--release", help="for the part `release`: the folder `src` of an earlier version")
    options = parser.parse_args()
    if options.part == "release" and not Path(options.release or "", OURS).is_dir():
        parser.error("--release must name a folder that holds the package")
    if options.part == "slowdown" and options.workload != "minilm":
        parser.error("only minilm can be trained")
    if options.part == "import":
        measure_import()
        measure_command()
    else:
        PARTS[options.part](options.workload, options)


if __name__ == "__main__":
    main()
