import os
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import quick
import servers
from helpers import ROOT, SUPPORT
from proxy import Proxy

from tensorkeep.objects import registry

# Child processes import the helpers and the tests by the same names as this one.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(SUPPORT), os.getenv("PYTHONPATH")]))
# No test needs a hub, but importing bitsandbytes asks it for kernels, and trl reports each run to it.
if not os.getenv("TENSORKEEP_REAL_MODEL"):  # which is for writing the manual
    os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the trials of faults at full length")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A test file may simply import a framework. Where that is not installed, the file is skipped."""
    report = yield
    lacking = r"ModuleNotFoundError: No module named '(torch|torchdata|jax|flax|tensorflow|keras|hypothesis)'"
    if report.failed and (found := re.search(lacking, report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"{found[1]} is not installed")
    return report


@pytest.fixture
def long(request):
    return request.config.getoption("long")


@pytest.fixture
def tmp_path(tmp_path, request):
    """pytest's own, which `speed.py` puts in memory. The tests of how bytes reach a disk get a real one."""
    if request.path.parent.name not in ("native", "saving", "storage"):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()


@pytest.fixture
def path(tmp_path):
    """Where a checkpoint goes. It does not exist yet."""
    return tmp_path / "checkpoint"


@pytest.fixture(params=["numpy", "torch"])
def vector(request):
    """Makes a float32 vector, once in each framework."""
    if request.param == "numpy":
        return lambda *values: np.array(values, np.float32)
    torch = pytest.importorskip("torch")
    return lambda *values: torch.tensor(values, dtype=torch.float32)


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    monkeypatch.setattr(registry, "RECIPES", {})
    monkeypatch.setattr(registry, "SAVERS", {})


@pytest.fixture(scope="session")
def object_stores():
    """Starts "moto", "seaweedfs" or "azurite" when it is first asked for, and gives its bucket."""
    with ExitStack() as running:

        @cache
        def start(name):
            return running.enter_context(getattr(servers, name)())

        def bucket_of(name):
            if lacking := servers.lacking(name):
                pytest.skip(f"{lacking} is not installed")
            quick.check_process_mark()
            return start(name)

        yield bucket_of


@pytest.fixture
def use_bucket(monkeypatch):
    """Points the environment at a place, for this process and its children, and at nothing else."""

    def use(place):
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.upper().endswith("_PROXY"):
                monkeypatch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):  # The default profile is heeded.
            monkeypatch.setenv(name, os.devnull)
        for name, value in place.environment.items():
            monkeypatch.setenv(name, value)
        return place

    return use


@pytest.fixture
def s3(object_stores, use_bucket):
    """An empty prefix on moto. `s3.url` works as a path, also in child processes."""
    return use_bucket(object_stores("moto").fresh())


@pytest.fixture
def proxy(s3, use_bucket):
    """With it, the requests for `s3.url` pass through a proxy."""
    with Proxy(s3) as proxy:
        use_bucket(proxy.place)
        yield proxy


def pytest_terminal_summary(terminalreporter, config):
    """With --long, adds up what the trials have counted."""
    totals = Counter()
    for report in terminalreporter.stats.get("passed", ()) if config.getoption("long") else ():
        totals.update(dict(report.user_properties))
    for name, total in sorted(totals.items()):
        terminalreporter.write_line(f"{name}: {total}")
