"""Two JAX processes save, and this one restores."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import SUPPORT
from servers import free_port

import tensorkeep as tk

pytestmark = pytest.mark.processes

jax = pytest.importorskip("jax")

VALUES = np.arange(8 * 4, dtype=np.float32).reshape(8, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    command = [sys.executable, SUPPORT / "jax_job.py", folder, str(free_port())]
    processes = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


def test_two_processes_restore_on_one(folder):
    names = ["rows", "columns", "both", "fine", "copies", "boxed"]
    state = {name: jax.numpy.zeros((8, 4)) for name in names} | {"step": 0}
    with pytest.warns(UserWarning, match="'key': the value of rank 1 is not used"):
        tk.restore(folder / "saved", state | {"key": (key := tk.PerRank(None))})
    with pytest.warns(UserWarning, match="sharding of 'rows'"):
        tk.restore(folder / "saved", state, skip="key")
    for name in names:
        np.testing.assert_array_equal(state[name], VALUES)
    assert (state["step"], key.obj) == (3, jax.random.key(0))
    np.testing.assert_array_equal(tk.load(folder / "alone")["copies"], VALUES)


@pytest.mark.parametrize("when", ["before", "after"])
def test_sigterm_is_heard_by_a_manager_made_before_or_after_the_job(folder, when):
    assert tk.CheckpointManager(folder / when).steps == [2, 4, 5]
    np.testing.assert_array_equal(tk.load(folder / when)["w"], VALUES + 5)
