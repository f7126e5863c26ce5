import warnings

import pytest
from corpus import CASES, assert_matches, expected, needs_corpus, path_of

import tensorkeep as tk

pytestmark = needs_corpus


@pytest.mark.parametrize("case", CASES)
def test_each_case_opens_verifies_loads_and_converts(case, path):
    if case.startswith("orbax"):
        pytest.importorskip("tensorstore")
    tensors = expected(case)["tensors"]
    with tk.open(path_of(case)) as source, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*were not checked")
        assert_matches(source, tensors)
        tk.verify(source)
        tk.load(source)
        tk.save(path, source)
        with tk.open(path) as copy:
            assert list(copy) == list(source)
            assert_matches(copy, {key: tensors[key] for key in tensors if key in copy or key in list(source)})
