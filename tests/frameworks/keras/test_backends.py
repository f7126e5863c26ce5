"""A process has one Keras backend, so each backend runs the cases in a process of its own."""

import importlib.util
import signal

import pytest
from helpers import run_python
from preloaded import with_keras

import tensorkeep as tk

pytestmark = pytest.mark.processes

if not importlib.util.find_spec("keras"):
    pytest.skip("Keras is not installed", allow_module_level=True)

BACKENDS = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]

CASES = [f"tests/frameworks/keras/{name}_cases.py" for name in ("model", "data", "state", "private")]

# This process runs these files in full, but only on its own backend, which by default is TensorFlow.
CONTRACTS = ["tests/frameworks/test_adapter_contract.py", "tests/frameworks/test_across_frameworks.py"]
KERAS_IN_CONTRACTS = "_cases.py or (keras and not a_process)"


@pytest.fixture(scope="module")
def killed_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    for backend in BACKENDS:
        result = with_keras(backend).run("-m", "keras_runs", folder / backend)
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
    if backend != "tensorflow":
        options += [*CONTRACTS, "-k", KERAS_IN_CONTRACTS]
    result = with_keras(backend).run("-m", "pytest", *CASES, *options, KILLED_RUNS=str(killed_runs))
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2_000:]
    assert "test_backends.py makes" not in result.stdout, "a case has skipped for lack of what it needs"


def test_importing_the_integrations_imports_no_framework():
    run_python("""
        import sys, tensorkeep.integrations
        assert dir(tensorkeep.integrations) == ["KerasCallback", "LightningCheckpointIO", "TrainerMixin"]
        assert not {"keras", "torch", "lightning", "jax", "tensorflow"} & set(sys.modules)
    """)
