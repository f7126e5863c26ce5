"""Every fuzzing target in brief, with seeded mutations. `scripts/fuzz.py` runs them at length."""

import importlib.util
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from fuzz import mutations
from fuzz.targets import TARGETS, Case

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a trial caps its memory as Linux does")

LIBRARIES = {"keras": "h5py", "orbax": "tensorstore"}
MISDEEDS = {
    "KeyError": lambda path: {}[0],
    "MemoryError": lambda path: bytearray(2 << 30),
    "import of": lambda path: __import__("colorsys"),
    "outside the folder": lambda path: (path / ".." / "beside").read_bytes(),
    "seconds": lambda path: any(None for _ in iter(int, 1)),
}


def try_all(folder, rounds):
    from fuzz import trial

    targets = {name: cases() for name, cases in TARGETS.items()}
    for name, library in LIBRARIES.items():
        if not importlib.util.find_spec(library):
            del targets[name]
    reader = trial.Trial(folder / "files", [case for cases in targets.values() for case in cases])
    findings = {}
    for name, cases in targets.items():
        rng = random.Random(name)
        tried = (
            reader.finding(case, mutations.mutated(case.sample, rng)) for case in rng.choices(cases, k=rounds)
        )
        findings[name] = dict(filter(None, tried))
    trial.MOST_SECONDS = 0.2
    (folder / "beside").touch()
    for name, misdeed in MISDEEDS.items():
        findings[name] = reader.finding(Case(b"", lambda data: {"file": data}, "", misdeed), b"")
    return findings


@pytest.fixture(scope="module")
def findings(request, tmp_path_factory):
    rounds = 10_000 if request.config.getoption("long") else 400
    command = [sys.executable, "-m", __name__, tmp_path_factory.mktemp("fuzz"), str(rounds)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=rounds / 2).stdout)


@pytest.mark.processes
@pytest.mark.parametrize("target", TARGETS)
def test_damaged_files_are_read_or_refused(findings, target):
    if target not in findings:
        pytest.skip(f"{LIBRARIES[target]} is not installed")
    assert not findings[target], "\n".join(findings[target].values())


@pytest.mark.processes
@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_trial_notices_what_must_not_happen(findings, misdeed):
    _, trace = findings[misdeed]
    assert misdeed in trace.splitlines()[-1]


if __name__ == "__main__":
    print(json.dumps(try_all(Path(sys.argv[1]), int(sys.argv[2]))))
