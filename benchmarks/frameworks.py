"""Measures JAX's arrays and TensorFlow's variables beside torch's tensors, and beside their own tools."""

import argparse
import multiprocessing
import os
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from compare import OURS, Field, report
from formats import in_new_process

import tensorkeep as tk

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Contender:
    """Has one flat table of tensors, and imports no framework but its own. By default it is tensorkeep."""

    def __init__(self, shapes: Shapes, folder: Path) -> None:
        self.shapes = shapes
        self.folder = folder
        self.state = {name: self.tensor(values) for name, values in self.values().items()}

    def values(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        return {name: rng.random(shape, np.float32) for name, shape in self.shapes}

    def tensor(self, values: Any) -> Any:
        raise NotImplementedError

    def zero(self, name: str) -> None:
        raise NotImplementedError

    def save(self) -> None:
        tk.save(self.folder, self.state)

    def restore(self) -> None:
        tk.restore(self.folder, self.state)

    def check(self) -> None:
        for name in self.state:
            self.zero(name)
        self.restore()
        if not all(np.array_equal(self.state[name], values) for name, values in self.values().items()):
            raise RuntimeError(f"{self.folder.name} restored wrong values.")


class Torch(Contender):
    def tensor(self, values: Any) -> Any:
        import torch

        return torch.tensor(values)

    def zero(self, name: str) -> None:
        self.state[name].zero_()


class Jax(Contender):
    def tensor(self, values: Any) -> Any:
        import jax

        return jax.numpy.array(values)

    def zero(self, name: str) -> None:
        self.state[name] *= 0

    def restore(self) -> None:
        self.read()
        for array in self.state.values():
            array.block_until_ready()

    def read(self) -> None:
        super().restore()


class SafetensorsFlax(Jax):
    def save(self) -> None:
        from safetensors.flax import save_file

        self.folder.mkdir()
        save_file(dict(self.state), self.folder / "file")

    def read(self) -> None:
        from safetensors.flax import load_file

        self.state = load_file(self.folder / "file")


class Tensorflow(Contender):
    def tensor(self, values: Any) -> Any:
        import tensorflow as tf

        return tf.Variable(values)

    def zero(self, name: str) -> None:
        self.state[name].assign(0 * self.state[name])


class TrainCheckpoint(Tensorflow):
    def save(self) -> None:
        import tensorflow as tf

        self.checkpoint = tf.train.Checkpoint(**self.state)
        self.checkpoint.write(str(self.folder / "file"))

    def restore(self) -> None:
        self.checkpoint.read(str(self.folder / "file"))


# The peer whose restore each framework's is measured against.
PEERS = {"JAX": "safetensors.flax", "TensorFlow": "tf.train.Checkpoint"}
CONTENDERS = {
    "torch": Torch,
    "JAX": Jax,
    "safetensors.flax": SafetensorsFlax,
    "TensorFlow": Tensorflow,
    "tf.train.Checkpoint": TrainCheckpoint,
}


def shapes_of_minilm() -> Shapes:
    from workloads import minilm, tensors_of

    return tuple((name, tuple(tensor.shape)) for name, tensor in tensors_of(minilm()).items())


@cache
def contender_of(name: str, shapes: Shapes, root: Path) -> Contender:
    return CONTENDERS[name](shapes, root / name)


def run(method: str, *who: Any) -> float:
    work = getattr(contender_of(*who), method)
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Frameworks(Field):
    """Each contender lives in a pool of one process."""

    def __init__(self, pools: dict[str, Any], root: Path) -> None:
        super().__init__(pools, root)
        self.shapes = in_new_process(shapes_of_minilm)

    def call(self, name: str, method: str, figure: str | None = None) -> None:
        seconds = self.pipes[name].apply(run, (method, name, self.shapes, self.root))
        if figure:
            self.seconds[figure][name].append(seconds)


def measure(framework: str, options: argparse.Namespace) -> None:
    peer = PEERS[framework]
    names = ["torch", framework, peer]
    with tempfile.TemporaryDirectory(dir=options.folder) as root, ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        field = Frameworks({name: stack.enter_context(context.Pool(1)) for name in names}, Path(root))
        for name in names:
            field.call(name, "save")  # the first has the imports
            field.call(name, "check")
        for _, name in field.turns(options.saves):
            if name != peer:
                field.clear(name)
                field.call(name, "save", "durable save")
        os.sync()  # or the peer's file could not be dropped from the page cache
        for _, name in field.turns(options.restores):
            field.evict(name)
            field.call(name, "restore", "restore from disk")
            field.call(name, "restore", "restore from the page cache")
    for figure, seconds in field.seconds.items():
        rival = peer if peer in seconds else "torch"
        report(f"{framework}: {figure}", {OURS: seconds.pop(framework), **seconds}, {rival: [rival]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=list(PEERS))
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--saves", type=int, default=7, help="rounds of saves; each writes 540 MB")
    parser.add_argument("--restores", type=int, default=11, help="rounds of restores")
    options = parser.parse_args()
    measure(options.framework, options)


if __name__ == "__main__":
    main()
