"""A framework that is too old gets one clear error, and stops nothing that does not need it.

The installed frameworks pose as old ones: only their `__version__` is changed.
"""

import importlib
import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT, run_python
from servers import free_port

import tensorkeep as tk
from tensorkeep import frameworks
from tensorkeep.frameworks import versions

TOO_OLD = {"torch": "2.4.1+cu121", "jax": "0.6.1", "keras": "3.9.2", "tensorflow": "2.9.0"}
OBJECTS = {
    "torch": lambda torch: torch.ones(2),
    "jax": lambda jax: jax.numpy.ones(2),
    "keras": lambda keras: keras.Variable(np.ones(2, "float32")),
    "tensorflow": lambda tf: tf.Variable([1.0, 1.0]),
}


def forget_versions():
    versions.why_too_old.cache_clear()
    frameworks._adapter_maker.cache_clear()


@pytest.fixture
def pose():
    """Gives a framework another version, and returns its module."""
    with pytest.MonkeyPatch.context() as patch:

        def change(framework, version=None):
            module = pytest.importorskip(framework)
            frameworks.active_adapters()  # An adapter's first import must see the true version.
            patch.setattr(module, "__version__", version or TOO_OLD[framework])
            forget_versions()
            return module

        yield change
    forget_versions()


def refused(framework):
    title, least = versions.OLDEST[framework]
    version = TOO_OLD[framework].replace("+", r"\+")
    return pytest.raises(
        tk.UnsupportedError, match=f"needs {title} {least} or later, and this is {title} {version}"
    )


@pytest.mark.parametrize(
    ("framework", "version", "is_usable"),
    [
        ("torch", "2.5.0a0+git123", True),
        ("torch", "2.10.0", True),
        ("torch", "2.4.0a0+f70bd71a48.nv24.06", False),
        ("torch", "unknown", True),
        ("tensorflow", "2.19.0-dev2025", True),
        ("tensorflow", "2.18.1", False),
        ("jax", "0.6.2.dev", True),
        ("jax", "0.6", False),
        ("jax", "1", True),
        ("keras", "3.10.0.dev2025051903", True),
        ("keras", "2.15.0", True),
        ("keras", "3.0.0", False),
    ],
)
def test_which_versions_are_too_old(pose, framework, version, is_usable):
    pose(framework, version)
    assert versions.is_usable(framework) == is_usable


@pytest.mark.parametrize("framework", TOO_OLD)
def test_its_objects_are_refused_before_anything_changes(pose, path, framework):
    state = {"a": np.zeros(2), "x": OBJECTS[framework](pytest.importorskip(framework))}
    tk.save(path / "earlier", state | {"a": np.ones(2)})
    pose(framework)
    with refused(framework):
        tk.save(path / "now", state)
    with refused(framework):
        tk.save(path / "now", tk.Checkpoint(**state))
    with refused(framework):
        tk.restore(path / "earlier", state)
    assert not (path / "now").exists()
    assert not state["a"].any()


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_its_checkpoints_load_only_as_numpy(pose, path, framework):
    tk.save(path, {"x": OBJECTS[framework](pytest.importorskip(framework))})
    pose(framework)
    with refused(framework):
        tk.load(path, framework=framework)
    assert tk.load(path, framework="numpy")["x"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("framework", "other"),
    [("torch", "jax"), ("jax", "tensorflow"), ("keras", "torch"), ("tensorflow", "jax")],
)
def test_a_program_that_has_only_imported_it_goes_on(pose, path, framework, other):
    ones = OBJECTS[other](pytest.importorskip(other))
    pose(framework)
    with tk.CheckpointManager(path, distributed=True) as manager:
        manager.save(1, {"a": np.ones(2), "x": ones})
    state = {"a": np.zeros(2), "x": ones * 0}
    assert tk.CheckpointManager(path).resume(state) == 1
    assert np.asarray(state["x"]).tolist() == state["a"].tolist() == [1, 1]


def test_its_random_state_is_not_lost_in_silence(pose, path):
    pytest.importorskip("torch")
    state = {"rng": tk.RandomState()}
    tk.save(path / "earlier", state)
    generators, expected = state["rng"].state_dict(), np.random.rand()
    pose("torch")
    with pytest.warns(UserWarning, match="random state of torch is left out: .* PyTorch 2.5"):
        tk.save(path / "now", state)
    with pytest.warns(UserWarning, match="random state of torch is left out"):
        tk.restore(path / "now", state)
    with pytest.warns(UserWarning, match="random state of torch is left out"), refused("torch"):
        tk.restore(path / "earlier", state)
    with pytest.warns(UserWarning, match="random state of torch was not restored"):
        state["rng"].load_state_dict(generators)
    assert np.random.rand() == expected


def test_a_module_that_is_also_a_trackable_is_refused(pose, path):
    class Both(pose("torch").nn.Linear, tk.AutoTrackable):
        pass

    with refused("torch"):
        tk.save(path, Both(1, 1))


@pytest.mark.filterwarnings("ignore:The random state of torch")
def test_the_generator_of_a_loader_is_refused(pose, path):
    torch = pose("torch")
    loader = torch.utils.data.DataLoader(range(4), shuffle=True, generator=torch.Generator())
    with refused("torch"):
        tk.save(path, {"data": tk.ResumableLoader(loader)})


def test_keras_is_refused_on_a_backend_that_is_too_old(pose, path):
    keras = pytest.importorskip("keras")
    variable = OBJECTS["keras"](keras)
    pose(keras.backend.backend())
    with refused(keras.backend.backend()):
        tk.save(path, {"x": variable})


def test_the_callback_names_the_version_of_keras(pose, monkeypatch):
    pose("keras")
    for name in [name for name in sys.modules if name.startswith("tensorkeep.") and "keras" in name]:
        monkeypatch.delitem(sys.modules, name)
    with refused("keras"):
        importlib.import_module("tensorkeep.integrations.keras")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("framework", "join"),
    [
        ("torch", "torch.distributed.init_process_group('gloo', f'tcp://{at}', rank=0, world_size=1)"),
        ("jax", "jax.distributed.initialize(at, 1, 0, coordinator_bind_address=at, **NO_CLUSTER)"),
    ],
    ids=["torch", "jax"],
)
def test_its_adapter_is_never_imported_and_its_job_is_refused(path, framework, join, monkeypatch):
    pytest.importorskip(framework)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    code = f"""
        import sys, numpy, {framework}, tensorkeep as tk
        {framework}.__version__ = {TOO_OLD[framework]!r}
        tk.save(sys.argv[1], {{"a": numpy.ones(2)}}, distributed=True)
        assert "tensorkeep.frameworks.{framework}" not in sys.modules
        at, NO_CLUSTER = "127.0.0.1:{free_port()}", {{"cluster_detection_method": "deactivate"}}
        {join}
        tk.save(sys.argv[1], {{"a": numpy.zeros(2)}}, distributed=True)
    """
    assert (
        "UnsupportedError: Cannot work in this distributed job" in run_python(code, path, check=False).stderr
    )
    assert tk.load(path)["a"].all()


def test_the_script_and_the_manual_follow_the_table(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    pinned = runpy.run_path(ROOT / "scripts" / "check_frameworks.py")["oldest"]()
    page = (ROOT / "docs" / "guide" / "versions.md").read_text("utf-8")
    for framework, (title, least) in versions.OLDEST.items():
        assert pinned[framework] == ".".join(map(str, versions.release_of(least)))
        assert f"| {title} | {least} |" in page
