"""The shared corpus of checkpoints that the real tools wrote, and the hashes that it describes them by."""

import hashlib
import json
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

CORPUS = Path(os.environ.get("TENSORKEEP_CORPUS", Path(__file__).parents[3] / "shared" / "corpus"))
CASES = sorted(str(file.parent.relative_to(CORPUS)) for file in CORPUS.glob("*/*/expected.json"))
READABLE = [case for case in CASES if find_spec("tensorstore") or not case.startswith("orbax")]

needs_corpus = pytest.mark.skipif(
    not CASES, reason="the corpus is absent; TENSORKEEP_CORPUS names its folder"
)


def expected(case):
    return json.loads((CORPUS / case / "expected.json").read_text(encoding="utf-8"))


def path_of(case):
    return CORPUS / case / expected(case)["open"]


def described(entry):
    array = entry.read()
    assert (array.shape, array.dtype) == (entry.shape, entry.dtype)
    if array.dtype == object:
        data = b"".join(len(item).to_bytes(8, "little") + item for item in array.flat)
    else:
        data = np.ascontiguousarray(array).tobytes()
    name = "string" if array.dtype == object else array.dtype.name
    return {"dtype": name, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}


def assert_matches(source, tensors):
    for key, wanted in tensors.items():
        if key != "_CHECKPOINTABLE_OBJECT_GRAPH":
            assert described(source[key]) == {name: wanted[name] for name in ("dtype", "shape", "sha256")}, (
                key
            )
