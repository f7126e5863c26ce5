"""A process has one Keras backend, so each backend runs `keras_cases.py` in a process of its own."""

import importlib.util
import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

import tensorkeep as tk

if not importlib.util.find_spec("keras"):
    pytest.skip("Keras is not installed", allow_module_level=True)

BACKENDS = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]


def run_on(backend, *arguments, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", **variables},
        capture_output=True,
        text=True,
        timeout=900,
        cwd=ROOT,
    )


@pytest.fixture(scope="module")
def killed_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    for backend in BACKENDS:
        result = run_on(backend, ROOT / "tests" / "keras_runs.py", folder / backend)
        assert result.returncode == -signal.SIGKILL, result.stderr
    return folder


def test_every_backend_writes_the_same_keys_shapes_and_dtypes(killed_runs):
    def layout(backend):
        with tk.open(killed_runs / backend) as source:
            return [(key, entry.shape, entry.dtype) for key, entry in source.select("model").items()]

    first, *others = map(layout, BACKENDS)
    assert ("layers/1/seed_generator/state", (2,), "int64") in first
    assert ("optimizer/state/model/layers/0/kernel/momentum", (3, 4), "float32") in first
    assert all(other == first for other in others)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cases_pass_on(backend, killed_runs, tmp_path):
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "cases"]
    variables = {"KILLED_RUNS": str(killed_runs), "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    result = run_on(backend, "-m", "pytest", "tests/keras_cases.py", *options, **variables)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2_000:]


def test_importing_the_integrations_imports_no_framework():
    run_python("""
        import sys, tensorkeep.integrations
        assert dir(tensorkeep.integrations) == ["KerasCallback", "LightningCheckpointIO"]
        assert not {"keras", "torch", "lightning", "jax", "tensorflow"} & set(sys.modules)
    """)
