"""Wrote `subclass` and `subclass-pickled`: a tensor subclass from a save, and from a copy of a torch file."""

import sys
import tempfile
from pathlib import Path

import torch

import tensorkeep as tk

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1] / "support"))

from subclasses import Scaled  # noqa: E402

if __name__ == "__main__":
    weight = Scaled.of(torch.arange(6.0).reshape(2, 3), nested=True)
    tk.save(HERE / "subclass", {"weight": weight})
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"weight": weight}, f"{folder}/c.pt")
        with tk.open(f"{folder}/c.pt") as source:
            tk.save(HERE / "subclass-pickled", source)
