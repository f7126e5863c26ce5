"""Fuzzes the parsers with atheris, on Linux:

    .venv/bin/pip install atheris
    .venv/bin/python scripts/fuzz.py [TARGET ...] [--seconds 600]

A damaged file may only raise `CheckpointError`. Any other error is a finding, and so is a crash, a hang, a
large allocation, an import, or a look outside the file's folder. Each kind of finding is kept in the work
folder, and the run goes on. `--replay FILE TARGET` tries one again.
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "support"))

TARGETS = ["native", "flat", "torch", "dcp", "tensorflow", "flax", "orbax", "pickles", "keras", "run"]


def fuzz(target: str, work: Path, seconds: int) -> None:
    """An input is the number of a case, in one byte, and that case's bytes."""
    import atheris

    with atheris.instrument_imports(include=["tensorkeep"]):
        from fuzz import mutations, targets, trial

        cases = targets.TARGETS[target]()
        reader = trial.Trial(work / "files" / "folder", cases)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if rng.random() < 0.1 or not data:  # most of a corpus is broken early on
            number = rng.randrange(len(cases))
            data = bytes([number]) + cases[number].sample
        ours = rng.random() < 0.5
        return (
            data[:1]
            + (mutations.mutated(data[1:], rng) if ours else atheris.Mutate(data[1:], most))[: most - 1]
        )

    def attempt(data: bytes) -> None:
        if data and (finding := reader.finding(cases[data[0] % len(cases)], data[1:])):
            kind, trace = finding
            if not (kept := work / "findings" / kind).exists():
                kept.write_bytes(data)
                print(kind, trace, sep="\n", file=sys.stderr)

    for number, case in enumerate(cases):
        (work / "corpus" / f"sample-{number}").write_bytes(bytes([number]) + case.sample)
    flags = {
        "max_total_time": seconds,
        "max_len": 2 * max(len(case.sample) for case in cases) + 2048,
        "timeout": 3 * trial.MOST_SECONDS,  # for a hang in compiled code
        "artifact_prefix": f"{work}/findings/",
        "report_slow_units": 3 * trial.MOST_SECONDS,
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(work / "corpus"), *(f"-{name}={value}" for name, value in flags.items())]
    atheris.Setup(arguments, attempt, custom_mutator=mutate)
    atheris.Fuzz()


def supervise(target: str, work: Path, seconds: int) -> bool:
    """Starts the fuzzer again after each crash. Says whether nothing was found."""
    for name in ("corpus", "findings"):
        (work / target / name).mkdir(parents=True, exist_ok=True)
    log, start, crashes = work / target / "log", time.monotonic(), 0
    with log.open("w") as output:
        while (left := round(start + seconds - time.monotonic())) > 0:
            command = [sys.executable, __file__, target, f"--work={work}", f"--seconds={left}", "--worker"]
            status = subprocess.run(command, stdout=output, stderr=output).returncode
            if status == 1 and "INITED" not in log.read_text(errors="replace"):
                sys.exit(f"The fuzzer did not start. See {log}.")
            crashes += status != 0
    runs = sum(map(int, re.findall(r"number_of_executed_units: (\d+)", log.read_text(errors="replace"))))
    findings = sorted((work / target / "findings").iterdir())
    spent = time.monotonic() - start
    print(f"{target}: {spent:.0f} s, {runs:,} inputs, {crashes} crashes, {len(findings)} findings")
    for finding in findings:
        print(f"  {finding}")
    return not findings and not crashes


def replay(target: str, work: Path, data: bytes) -> bool:
    from fuzz import targets, trial

    cases = targets.TARGETS[target]()
    finding = trial.Trial(work / "replayed", cases).finding(cases[data[0] % len(cases)], data[1:])
    print(finding[1] if finding else "Nothing went wrong.", f"The files are in {work / 'replayed'}.")
    return not finding


def main() -> None:
    scratch = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; by default all"
    )
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--work", type=Path, default=Path(scratch, "tensorkeep-fuzz"))
    parser.add_argument("--replay", type=Path, metavar="FILE")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not {*options.targets} <= {*TARGETS} or (options.replay and len(options.targets) != 1):
        parser.error(f"name {'one' if options.replay else 'any'} of {', '.join(TARGETS)}")
    if options.worker:
        fuzz(options.targets[0], options.work / options.targets[0], options.seconds)
    elif options.replay:
        sys.exit(not replay(options.targets[0], options.work, options.replay.read_bytes()))
    else:
        clean = [supervise(each, options.work, options.seconds) for each in options.targets or TARGETS]
        sys.exit(not all(clean))


if __name__ == "__main__":
    main()
