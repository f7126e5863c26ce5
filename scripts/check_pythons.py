"""Runs the tests that need no framework on other Pythons, each in a fresh environment.

The oldest Python that pyproject.toml allows gets the oldest dependencies that it allows. Any other gets the
newest.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = (ROOT / "pyproject.toml").read_text()
OLDEST, NEWEST = re.findall(r'requires-python = ">=(.+)"', PROJECT)[0], "3.13"
SLOW = [
    "tests/formats/test_fuzz.py",
    "tests/native/test_bad_input.py",
    "tests/run/test_lives.py",
    "tests/run/test_unattended.py",
    "tests/saving/test_faults.py",
]


def find(version: str) -> str | None:
    """Its executable, if the machine has it. A shim of pyenv runs only when it is told its version."""
    command = [f"python{version}", "-c", "import ensurepip, sys; print(sys.executable)"]
    try:
        found = subprocess.run(command, env=os.environ | {"PYENV_VERSION": version}, capture_output=True)
    except FileNotFoundError:
        return None
    return os.fsdecode(found.stdout).strip() or None


def oldest_dependencies() -> list[str]:
    """Those of the package and of its extras for users. Of two lines for one, the last is the oldest's."""
    for_users = PROJECT.partition("\n[project]")[2].partition("\ndev =")[0]
    return list(map("==".join, dict(re.findall(r'"(\w+)>=([\d.]+)', for_users)).items()))


def passes(interpreter: str, *, quick: bool) -> bool:
    version = subprocess.check_output([interpreter, "--version"], text=True).split()[1]
    pins = oldest_dependencies() if version.startswith(f"{OLDEST}.") else []
    print(f"Python {version}, with {' '.join(pins) or 'the newest dependencies'}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "Scripts" if os.name == "nt" else "bin", "python")
        subprocess.run([interpreter, "-m", "venv", folder], check=True)
        wanted = [f"{ROOT}[cloud,keras]", "pytest", "pytest-xdist", "safetensors", *pins]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        options = ["-q", "-rfE", "-p", "no:cacheprovider", "--numprocesses=logical", "--maxprocesses=4"]
        options += [f"--ignore={file}" for file in SLOW if quick]
        return subprocess.run([python, "-m", "pytest", *options], cwd=ROOT).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "interpreters", nargs="*", help=f"by default python{OLDEST} and python{NEWEST}, where they are found"
    )
    parser.add_argument("--quick", action="store_true", help="leave out the trials of faults and damage")
    options = parser.parse_args()
    found = {} if options.interpreters else {version: find(version) for version in (OLDEST, NEWEST)}
    for version in [version for version in found if not found[version]]:
        print(f"Python {version} is not checked: there is no python{version} with venv.")
    interpreters = options.interpreters or filter(None, found.values())
    if failed := [each for each in interpreters if not passes(each, quick=options.quick)]:
        sys.exit(f"Tests failed on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
