"""Sets up `.venv` on first use, then runs the demo, the tests, the long trials, the checks or the docs.

It needs nothing but Python. Once the environment is there, it needs no network. The task `gpu` sets up
nothing: it runs with the Python that started it.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"

LINT_IMPORTS = "from importlinter.cli import lint_imports_command; lint_imports_command()"
FAULTS = [
    "tests/saving/test_faults.py",
    "tests/native/test_bad_input.py",
    "tests/saving/test_durability.py",
    "tests/distributed/test_failures.py",
    "tests/run/test_lives.py",
]
TASKS = {
    "demo": [["examples/demo.py"]],
    "test": [["-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]],
    "faults": [["-m", "pytest", "--long", *FAULTS]],
    "docs": [["scripts/reference.py"], ["-m", "mkdocs", "build"]],
    "lint": [
        ["-m", "ruff", "check"],
        ["-m", "ruff", "format", "--check"],
        ["-m", "mypy"],
        ["-c", LINT_IMPORTS],
        ["-m", "mkdocs", "build", "--strict"],
    ],
}


def python(*arguments: str, quiet: bool = False) -> int:
    return subprocess.run([PYTHON, *arguments], cwd=ROOT, capture_output=quiet).returncode


def install(*arguments: str, quiet: bool = False) -> bool:
    return python("-m", "pip", "install", "--quiet", *arguments, quiet=quiet) == 0


def install_torch() -> bool:
    if python("-c", "import torch", quiet=True) == 0:  # the user's own choice, perhaps a CUDA build
        return True
    if sys.platform != "linux":
        return install(TORCH)
    # On Linux the plain name means gigabytes of CUDA. pip's own sources come first: one may be a mirror.
    return install(f"{TORCH}+cpu", quiet=True) or install(f"{TORCH}+cpu", "--index-url", CPU_INDEX)


def install_tf_keras() -> None:
    """Without its requirement `tensorflow`, which would be unpacked over `tensorflow-cpu`."""
    if python("-c", "import importlib.util as u; assert u.find_spec('tensorflow')", quiet=True) == 0:
        install("--no-deps", "tf-keras")


def set_up(project: str) -> None:
    wanted = hashlib.sha256(f"{project} {ROOT}".encode() + (ROOT / "pyproject.toml").read_bytes())
    stamp = ENVIRONMENT / f"installed-{wanted.hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", flush=True)
    if not PYTHON.exists() or python("-m", "pip", "--version", quiet=True):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    if not install_torch():
        sys.exit(f"Found no CPU build of {TORCH}. Install any PyTorch with `{PYTHON} -m pip`, and try again.")
    if not install("--editable", project):
        sys.exit("pip failed; its reason is above.")
    if project != ".":
        install_tf_keras()
    stamp.touch()


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("tensorkeep needs Python 3.10 or later.")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "gpu"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    if options.task == "gpu":
        os.execv(sys.executable, [sys.executable, str(ROOT / "scripts" / "gpu.py"), *options.arguments])
    set_up("." if options.task == "demo" and not options.arguments else ".[dev]")
    for command in TASKS[options.task]:
        if status := python(*command, *options.arguments):
            sys.exit(status)


if __name__ == "__main__":
    main()
