"""Wrote `labelled-pytree` and `rolled-back`. Do not run it again: they must stay as they are."""

from pathlib import Path

import jax
import numpy as np

import tensorkeep as tk
from tensorkeep.cli import main


@jax.tree_util.register_pytree_node_class
class Named:
    def __init__(self, **values):
        self.values = values

    def tree_flatten(self):
        return tuple(self.values.values()), tuple(self.values)

    @classmethod
    def tree_unflatten(cls, names, values):
        return cls(**dict(zip(names, values, strict=True)))


def train(run, steps, add):
    with tk.CheckpointManager(run) as manager:
        manager.resume({"w": np.zeros(1)})
        for step in steps:
            manager.save(step, {"w": np.full(1, step + add, float)})


if __name__ == "__main__":
    here = Path(__file__).parent
    tk.save(here / "labelled-pytree", {"node": Named(a=np.ones(1), b=np.full(1, 2.0))})
    train(run := here / "rolled-back", [1, 2, 3], 0)
    main(["rollback", str(run), "--to", "1", "--yes"])
    train(run, [2], 100)
    main(["rollback", str(run), "--to", "step-00000002", "--yes"])
