"""Runs the examples on a page of the manual, in order, and compares the output that the page shows.

    ```python               runs in the page's namespace, or is saved if its first line is `# NAME.py`
    ```text                 right after such a block, is what it printed, warned of or raised
    ```console              has commands after `$ `, each with its output, and `# exits with N` if it fails
    ```sh                   is only for what cannot run here, such as `pip install` and `sbatch`
    <!-- setup ... -->      is hidden Python: it makes the files that a reader would have, or asserts a result
    <!-- varies -->         before a block of output, says that it is not compared

The lines that are shown must come in that order, and others may lie between them. A model of the hub is
replaced by a tiny one, unless TENSORKEEP_REAL_MODEL is set. `pytest -s` prints the real output.
"""

import contextlib
import io
import math
import os
import re
import runpy
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from tensorkeep.cli import main

HUB_MODEL = "distilbert/distilgpt2"
_BLOCK = re.compile(r"(?:(<!-- varies -->)\s*)?^```(\w*)\n(.*?)^```$|^<!-- (setup)\n(.*?)^-->$", re.M | re.S)
_FILE = re.compile(r"# ([\w-]+\.py)\n")
_NEEDS_A_PROCESS = re.compile(r"\bsignal\b|\blogging\b|\bdistributed\b|os\.environ")
_UNSTABLE = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:]+|[\d.,]+ m?s\b|\b[0-9a-f]{16}\b")
_NUMBER = re.compile(r"(\d+\.\d+(?:e[-+]?\d+)?)")


class Block(NamedTuple):
    kind: str
    text: str
    varies: bool


def blocks_of(page):
    found = _BLOCK.findall(page.read_text("utf-8"))
    return [Block(kind or setup, text or code, bool(varies)) for varies, kind, text, setup, code in found]


def run_page(page, bucket=None):
    """Runs a page in the current folder. `bucket` is the URL that stands for `s3://my-bucket`."""
    blocks = [b._replace(text=b.text.replace("s3://my-bucket", bucket or "")) for b in blocks_of(page)]
    code = "".join(block.text for block in blocks if block.kind in ("python", "setup"))
    own = {name.removesuffix(".py") for name in _FILE.findall(code)}
    for module in set(re.findall(r"^(?:import|from) (\w+)", code, re.M)) - own:
        pytest.importorskip(module)
    if HUB_MODEL in code and not os.getenv("TENSORKEEP_REAL_MODEL"):
        _make_tiny_model()
    names, printed = {"__name__": "__main__"}, ""
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        if block.kind == "python" and (file := _FILE.match(block.text)):
            Path(file[1]).write_text(block.text)
        elif block.kind in ("python", "setup"):
            shown = following.text if following and following.kind == "text" else ""
            printed = _output_of(lambda block=block: exec(block.text, names), shown)
        elif block.kind == "text":
            _compare(block.text, printed, block.varies)
        elif block.kind == "console":
            for command, shown in re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block.text, re.M):
                _compare(shown, _run_command(command.replace("\\\n", "")), block.varies)


def _make_tiny_model():
    from tiny_models import save_tiny_gpt

    save_tiny_gpt(HUB_MODEL)


def _output_of(act, shown=""):
    """Returns what a call prints and warns of. An exception is output only if the page shows it."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, category, *_: print(f"{category.__name__}: {message}")
        try:
            act()
        except Exception as error:
            if f"{type(error).__name__}:" not in shown:
                raise
            print(f"{type(error).__name__}: {error}")
    print(output.getvalue(), end="")
    return output.getvalue()


def _run_command(command):
    print("$", command)
    words, status = shlex.split(command, comments=True), [0]
    is_plain = not re.search(r"[|<>&;$*]", re.sub(r"'[^']*'", "", command))
    if is_plain and words[0] == "tensorkeep":
        output = _output_of(lambda: status.append(main(words[1:])))
    elif is_plain and words[0] == "python" and not _NEEDS_A_PROCESS.search(Path(words[1]).read_text()):
        with pytest.MonkeyPatch.context() as patch:  # A new process would spend seconds on its imports.
            patch.setattr(sys, "argv", words[1:])
            patch.syspath_prepend(os.getcwd())
            for file in Path().glob("*.py"):  # The page's own modules are imported anew by each script.
                patch.setitem(sys.modules, file.stem, None)
                del sys.modules[file.stem]
            output = _output_of(lambda: runpy.run_path(words[1], run_name="__main__"))
    else:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["bash", "-c", f"{command}\nexit $?"], env=environment, timeout=300, **streams)
        print(output := done.stdout, end="")
        status.append(done.returncode)
    expected = re.search(r"# exits with (\d+)", command)
    assert status[-1] == (int(expected[1]) if expected else 0), output
    return output


def _compare(shown, output, varies):
    lines = iter(output.replace(os.getcwd(), "/project").splitlines())
    for line in () if varies else shown.splitlines():
        if line.strip() not in ("", "..."):
            assert any(_is_same(line, each) for each in lines), f"Shown:\n{line}\nPrinted:\n{output}"


def _is_same(shown, real):
    """Passes over spacing, dates and durations, and the last digits of floats. `...` ends a cut line."""
    ours, theirs = (_NUMBER.split(" ".join(_UNSTABLE.sub("", each).split())) for each in (shown, real))
    if ours[-1].endswith("...") and len(theirs) >= len(ours):
        ours[-1] = ours[-1].removesuffix("...")
        theirs = [*theirs[: len(ours) - 1], theirs[len(ours) - 1][: len(ours[-1])]]
    return ours[::2] == theirs[::2] and all(
        math.isclose(float(a), float(b), rel_tol=0.05) for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )
