"""The pytest plugin for `--quick`, which runs the tests that need no other process and no heavy framework.

It hides those frameworks, so their tests skip as if they were not installed. It leaves out the tests that are
marked `processes` or `slow`. In every run, it fails a test that starts a process without the first mark.
"""

import os
import subprocess
import sys
import traceback
from importlib.machinery import PathFinder
from multiprocessing.process import BaseProcess

import pytest

HEAVY = {
    *("tensorflow", "tf_keras", "keras"),
    *("jax", "jaxlib", "flax", "optax", "equinox"),
    *("lightning", "transformers", "accelerate", "peft", "datasets", "trl", "diffusers"),
}
_SERVER_FIXTURES = {"s3", "proxy"}

_unmarked_test = None


class _FinderWithoutHeavyFrameworks(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in HEAVY else super().find_spec(name, path, target)


def check_process_mark():
    """Fails the running test unless it is marked `processes`. Call it before using another process."""
    if _unmarked_test and not _is_importing():
        pytest.fail(f"{_unmarked_test.name} uses another process. Mark it with @pytest.mark.processes.")


def _is_importing():
    """Says whether an import is under way. Some libraries run a program then, such as `uname`."""
    return any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))


def _guard(owner, name):
    real = getattr(owner, name)

    def guarded(*arguments, **options):
        check_process_mark()
        return real(*arguments, **options)

    setattr(owner, name, guarded)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="use no other process and no heavy framework")


def pytest_configure(config):
    for owner, name in [(subprocess.Popen, "__init__"), (BaseProcess, "start"), (os, "fork"), (os, "system")]:
        if hasattr(owner, name):
            _guard(owner, name)
    if config.getoption("quick"):
        sys.meta_path[sys.meta_path.index(PathFinder)] = _FinderWithoutHeavyFrameworks
        # The list of skips would only name the hidden frameworks, hundreds of times.
        config.option.reportchars = "fE"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _SERVER_FIXTURES.intersection(item.fixturenames):
            item.add_marker("processes")
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    return not item.get_closest_marker("processes") and not item.get_closest_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _unmarked_test
    _unmarked_test = None if item.get_closest_marker("processes") else item
    try:
        return (yield)
    finally:
        _unmarked_test = None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test that imports a hidden framework."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if item.config.getoption("quick") and error.name in HEAVY:
            pytest.skip(f"--quick hides {error.name}")
        raise


def pytest_collection_finish(session):
    if session.config.getoption("quick") and (imported := HEAVY.intersection(sys.modules)):
        raise pytest.UsageError(f"--quick came too late to hide {', '.join(sorted(imported))}.")
