"""`help()` must be enough to use every public call, so each docstring is complete, and its example runs."""

import doctest
import inspect
import re

import numpy as np
import pytest

import tensorkeep as tk


def public(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{name}.")
            continue
        yield prefix + name, value
        if inspect.isclass(value):
            for member, inner in vars(value).items():
                if not member.startswith("_") and (inspect.isfunction(inner) or isinstance(inner, property)):
                    yield f"{prefix}{name}.{member}", inner


PUBLIC = dict(public(tk))
RETURNED = ("Entry", "Source", "Status")  # Their constructors are private.


def parameters_of(name):
    value = PUBLIC[name]
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if name in RETURNED or is_error or isinstance(value, property):
        return []
    return [each for each in inspect.signature(value).parameters if each != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    assert text
    arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    \**(\w+):", arguments, re.MULTILINE) == parameters_of(name)
    is_a_member = name.partition(".")[0][0].isupper() and "." in name
    # The example of its class shows `deserialize`.
    if (parameters_of(name) or not is_a_member) and name != "PythonState.deserialize":
        assert ">>> " in text


@pytest.mark.parametrize("name", ["", *(name for name in PUBLIC if ">>> " in (PUBLIC[name].__doc__ or ""))])
def test_the_example_runs(name, tmp_path, monkeypatch):
    text = PUBLIC.get(name, tk).__doc__
    for module in re.findall(r">>> import (\w+)", text):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {"np": np, "tk": tk}, name, None, 0)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted
    assert not result.failed, "".join(report)
