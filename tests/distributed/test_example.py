"""The example for torchrun, killed and started again on more processes."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from servers import free_port

import tensorkeep as tk

torch = pytest.importorskip("torch")


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [*launcher, *address, ROOT / "examples" / "sharded.py", *arguments, "--save-every=10"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def steps_in(lines):
    found = (re.match(r"step (\d+) of \d+, epoch (\d+), loss (.*)", line) for line in lines)
    return ((int(each[1]), int(each[2]), float(each[3])) for each in found if each)


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 of torch 2.5 trains only on CUDA.")
def test_the_example_goes_on_with_three_processes(path):
    with torchrun(2, path, "--steps=100000") as job:
        steps = steps_in(job.stdout)
        first_loss = next(steps)[2]
        next(step for step, _, _ in steps if step == 95)
        workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        for pid in [job.pid, *map(int, workers)]:
            os.kill(pid, signal.SIGKILL)
    done = tk.CheckpointManager(path).latest_step
    with torchrun(3, path, f"--steps={done + 5}") as job:
        printed = job.communicate(timeout=300)[0]
    assert job.returncode == 0, printed
    step, epoch, loss = next(steps_in(printed.splitlines()))
    assert (step, epoch) == (done + 1, (done - 1) // 75)
    assert loss < 0.7 * first_loss
    assert "saved by 2 ranks, and is restored by 3" in printed
    assert tk.CheckpointManager(path).steps == [done, done + 5]
