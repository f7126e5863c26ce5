"""The simulation of many ranks replaces private names, so it would break unseen when they move."""

import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.processes
def test_the_simulation_of_many_ranks_runs_and_times_its_planning(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "many_ranks.py", "8", "--tensors=50"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    figures = {name: float(value) for name, value in (line.rsplit(None, 1) for line in printed.splitlines())}
    assert figures["files for each writer"] == 2
    assert all(figures.values())
