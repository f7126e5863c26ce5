"""Installs tensorkeep outside the checkout, from a wheel and from a git URL, and uses it with NumPy alone."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

USE = """
import importlib.util, pathlib, sys
import numpy as np, tensorkeep as tk
home = pathlib.Path(tk.__file__).parent
assert home.is_relative_to(sys.prefix)
assert (home / "py.typed").exists() and (home / "cli/page/style.css").exists()
assert importlib.util.find_spec("torch") is None
with tk.CheckpointManager("run") as manager:
    manager.save(3, {"w": np.arange(4.0), "rng": tk.RandomState()})
state = {"w": np.zeros(4), "rng": tk.RandomState()}
assert tk.CheckpointManager("run").resume(state) == 3 and state["w"].tolist() == [0, 1, 2, 3]
"""


def check(requirement: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True, symlinks=True)
        python = Path(folder, "env", "bin", "python")
        subprocess.run([python, "-m", "pip", "install", "--quiet", requirement], check=True)
        subprocess.run([python, "-I", "-c", USE], cwd=folder, check=True)
    print(f"Works with NumPy alone: {requirement}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as wheels:
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", wheels, ROOT], check=True
        )
        check(str(next(Path(wheels).glob("*.whl"))))
    check(f"git+{ROOT.as_uri()}")
