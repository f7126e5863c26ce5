"""Measures the manager's own costs: a `maybe_save` that does not save, a long run, and the check for NaN."""

import argparse
import signal
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

import tensorkeep as tk
from tensorkeep.native.finite import Scan
from tensorkeep.util.threads import thread_count

STATE = {"w": np.zeros(256, np.float32)}


class Idle:
    def maybe_save(self, step: int, state: object) -> None: ...


def measure_idle(root: str) -> None:
    options = {"every_steps": 1000, "every_seconds": 3600, "save_on_signals": [signal.SIGTERM]}
    with tk.CheckpointManager(f"{root}/idle", **options) as manager:
        timers = [
            timeit.Timer("m.maybe_save(7, s)", globals={"m": each, "s": STATE}) for each in (manager, Idle())
        ]
        rounds = [[timer.timeit(200_000) for timer in timers] for _ in range(15)]
    ratio = median(ours / empty for ours, empty in rounds)
    print(f"maybe_save that does not save: {ratio:.1f} x an empty method")


def measure_long_run(root: str, title: str, rules_for: Callable[[int], dict[str, Any]]) -> None:
    managers, seconds = {}, {}
    for length in (20, 2000):
        managers[length] = tk.CheckpointManager(
            f"{root}/{title}/{length}", background=False, **rules_for(length)
        )
        seconds[length] = []
        for step in range(length):
            managers[length].save(step, STATE, metrics={"loss": step})
    for number in range(60):
        for length, manager in managers.items():
            started = time.perf_counter()
            manager.save(length + number, STATE, metrics={"loss": length + number})
            seconds[length].append(time.perf_counter() - started)
    short, long = (1000 * median(each) for each in seconds.values())
    print(f"a save among 2,000, {title}: {long / short:.2f} x one among 20  (ms: {long:.1f}, {short:.1f})")


def measure_replay(root: str) -> None:
    rng = np.random.default_rng(0)
    state = {"replay": deque((rng.random(4), n % 3, 1.0, rng.random(4), False) for n in range(20_000))}
    held, whole = [], []
    with tk.CheckpointManager(f"{root}/replay", keep_last=1) as manager:
        for step in range(7):
            started = time.perf_counter()
            manager.save(step, state)
            held.append(1000 * (time.perf_counter() - started))
            manager.wait()
            whole.append(1000 * (time.perf_counter() - started))
    print(f"a deque of 20,000 transitions holds the loop for {median(held):.0f} of {median(whole):.0f} ms")


def measure_follower(root: str) -> None:
    seconds = []
    for length in (100, 10_000):
        with tk.CheckpointManager(run := f"{root}/followed/{length}", background=False) as manager:
            for step in range(length):
                manager.save(step, STATE)
        started = time.perf_counter()
        for step, _ in tk.follow(run, timeout=0):
            tk.report_metrics(run, step, {"loss": step})
        seconds.append(1000 * (time.perf_counter() - started) / length)
    short, long = seconds
    print(
        f"an evaluator's step among 10,000: {long / short:.1f} x one among 100  (ms: {long:.1f}, {short:.1f})"
    )


def measure_nan_check(root: str, workload: str, background: bool, rounds: int) -> None:
    """Saves take turns with and without the check. Noise may hide it, so it is also timed itself."""
    from workloads import WORKLOADS, update

    state, real, spent = WORKLOADS[workload](), Scan.add, []

    def timed(scan: Scan, chunks: Any) -> None:
        started = time.thread_time()
        real(scan, chunks)
        spent.append(time.thread_time() - started)

    def save(step: int, checks: bool) -> tuple[float, float]:
        update(state)
        with patch.object(Scan, "add", timed if checks else lambda scan, chunks: None):
            started = time.perf_counter()
            manager.save(step, state)
            held = time.perf_counter() - started
            manager.wait()
            return held, time.perf_counter() - started

    with tk.CheckpointManager(f"{root}/nan", keep_last=1, background=background) as manager:
        for step in range(2):
            save(step, checks=False)
        times = [save(step, checks=step % 4 in (0, 3)) for step in range(4, 4 + 2 * rounds)]
    pairs = [times[at : at + 2][:: -1 if at % 4 else 1] for at in range(0, len(times), 2)]
    held, whole = (median(checked[n] / plain[n] for checked, plain in pairs) for n in (0, 1))
    share = sum(spent) / thread_count() / sum(checked[1] for checked, _ in pairs)
    print(f"with the check for NaN, the loop is held {held:.2f} x as long, and a save takes {whole:.2f} x")
    print(f"each writing thread spends {share:.1%} of a save on it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--nan", choices=["minilm", "many", "one"], help="only the check for NaN")
    parser.add_argument("--background", action="store_true", help="for --nan")
    parser.add_argument("--rounds", type=int, default=8, help="for --nan; each writes two checkpoints")
    parser.add_argument("--follow", action="store_true", help="only an evaluator in a long run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        if options.nan:
            measure_nan_check(root, options.nan, options.background, options.rounds)
        elif options.follow:
            measure_follower(root)
        else:
            measure_idle(root)
            measure_replay(root)
            measure_long_run(root, "no rule", lambda length: {})
            others = {"keep_best": tk.Best("loss"), "keep_every_steps": 10_000, "keep_every_hours": 2}
            measure_long_run(root, "all four rules", lambda length: {"keep_last": length, **others})


if __name__ == "__main__":
    main()
