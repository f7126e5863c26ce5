"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
import runpy

import pytest
from helpers import ROOT
from manual import blocks_of, run_page

import tensorkeep as tk
import tensorkeep.integrations

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def has_examples(page):
    return any(block.kind in ("python", "console") for block in blocks_of(page))


@pytest.mark.processes
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_the_examples_of_a_page(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    uses_a_bucket = any("s3://" in block.text for block in blocks_of(page))
    run_page(page, request.getfixturevalue("s3").url if uses_a_bucket else None)


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("step 1: 0.501 in 9 ms", True),
        ("step 1...", True),
        ("step 2: 0.5 in 3 ms", False),
        ("step 1: 0.7 in 3 ms", False),
        ("end\nstep 1...", False),
    ],
)
def test_wrong_output_is_found(tmp_path, shown, is_true):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nprint('step 1: 0.5 in 3 ms')\nprint('end')\n```\n\n```text\n{shown}\n```\n")
    if is_true:
        run_page(page)
    else:
        with pytest.raises(AssertionError, match="Shown"):
            run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    """The site's build checks the pages under docs/ too, but not as plain Markdown."""
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_reference_is_current_and_has_every_name():
    for module in ("griffe", "keras", "lightning"):
        pytest.importorskip(module)
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    for page, make in script["PAGES"].items():
        assert (DOCS / "reference" / page).read_text("utf-8") == make(), "Run scripts/reference.py."
    names = {name for group in script["GROUPS"].values() for name in group.split()}
    modules = {"presets": tk.presets, "testing": tk.testing, "integrations": tensorkeep.integrations}
    inner = {f"{prefix}.{name}" for prefix, module in modules.items() for name in module.__all__}
    assert names == set(tk.__all__) - modules.keys() | inner
