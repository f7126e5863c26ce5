"""Trains twice: once in peace, and once with two SIGKILLs, one of them in the middle of a save.

Then it compares every tensor and value of the two results. It needs Linux or macOS.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tensorkeep as tk


@contextmanager
def training(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """Runs a trainer, and kills it with its data workers when the block ends."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, start_new_session=True
        ) as trainer,
    ):
        try:
            yield trainer
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(trainer.pid, signal.SIGKILL)
            if trainer.wait() > 0:
                log.seek(0)
                sys.exit(f"The trainer failed:\n{log.read()}")


def run_to_the_end(command: list[str]) -> None:
    with training(command) as trainer:
        lines = trainer.communicate()[0].splitlines()
    steps = [line for line in lines if line.startswith("step ")]
    print(f"  from {steps[0]}\n  to   {steps[-1]}")
    for line in lines:
        if line.startswith(("saved ", "generated ")):
            print(f"  {line}")


def kill_in_mid_epoch(command: list[str]) -> None:
    with training(command) as trainer:
        for line in filter(lambda each: each.startswith("step "), trainer.stdout):
            _, step, _, steps, *_ = line.replace(",", "").split()
            if int(step) > 0.4 * int(steps):
                print(f"  SIGKILL after {line.strip()}")
                return
    sys.exit("The trainer ended before it could be killed.")


def kill_during_a_save(command: list[str], run: Path) -> None:
    def half_written() -> set[Path]:
        """The steps that have data files and are not committed. A Trainer's are in a folder of their own."""
        with suppress(FileNotFoundError):  # retention is at work too
            latest = sorted(run.glob("step-*"))[-1:]
            steps = [each for each in latest if not (each / "manifest.json").exists()]
            return {
                each for each in (*steps, *run.glob("_*/checkpoint-*")) if any(each.glob("*.safetensors"))
            }
        return set()

    earlier = half_written()
    with training(command) as trainer:
        print(f"  resumed at {trainer.stdout.readline().strip()}")
        while trainer.poll() is None:
            if half_written() - earlier:
                trainer.send_signal(signal.SIGSTOP)  # to be sure that the save is still unfinished
                time.sleep(0.05)
                if caught := half_written() - earlier:
                    print(f"  SIGKILL while {caught.pop().name} was being written")
                    return
                trainer.send_signal(signal.SIGCONT)
            time.sleep(0.0002)
    sys.exit("The trainer ended before a save could be caught.")


def compare(unbroken: Path, killed: Path) -> None:
    def contents(entry: tk.Entry) -> object:
        return (entry.dtype, entry.shape, entry.read().tobytes()) if entry.is_tensor else entry.read()

    with tk.open(unbroken) as first, tk.open(killed) as second:
        for key in sorted({*first, *second}):
            if key not in first or key not in second or contents(first[key]) != contents(second[key]):
                sys.exit(f"The runs differ at {key}.")
        tensors = sum(entry.is_tensor for entry in first.values())
        print(f"Bit-identical: all {tensors} tensors and {len(first) - tensors} other values.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "example", nargs="?", default="language_model", choices=["language_model", "finetune", "lora", "sft"]
    )
    options, passed_on = parser.parse_known_args()
    script = Path(__file__).with_name(f"{options.example}.py")
    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        print("An unbroken run:", flush=True)
        run_to_the_end([sys.executable, str(script), str(unbroken), *passed_on])
        print("The same run, killed twice:", flush=True)
        command = [sys.executable, str(script), str(killed), *passed_on]
        kill_in_mid_epoch(command)
        kill_during_a_save(command, killed)
        run_to_the_end(command)
        compare(unbroken, killed)


if __name__ == "__main__":
    main()
