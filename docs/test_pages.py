"""Run every page's Python blocks, in order, and the examples.

``python docs/test_pages.py [PAGE ...]`` rewrites the pages' output and figures.
"""

import contextlib
import io
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
# A text block straight after a Python block is what that block prints.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
NUMBER = re.compile(r"-?\d+\.\d+")


def run_blocks(page):
    """Yield each block's match, and what the block prints."""
    namespace = {"__name__": "__page__"}
    for block in BLOCK.finditer(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block[1], str(page), "exec"), namespace)
        yield block, printed.getvalue()


def refresh(page):
    """Put what the blocks print in the page, and the figures that they save."""
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block, printed in reversed(list(run_blocks(page))):
            if block[2] is not None:
                lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
                text = text[: block.start(2)] + lines + text[block.end(2) :]
        for figure in Path().glob("*.png"):
            if f"figures/{figure}" in text:
                shutil.copy(figure, DOCS / "figures")
    page.write_text(text, "utf-8")


def assert_same_output(printed, shown):
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    found, expected = (list(map(float, NUMBER.findall(t))) for t in (printed, shown))
    # Tree learners move a little between scikit-learn releases.
    assert found == pytest.approx(expected, rel=0.02, abs=0.002)


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block, printed in run_blocks(page):
        if block[2] is not None:
            assert_same_output(printed, block[2])


@pytest.mark.parametrize(
    "script", sorted(DOCS.glob("examples/*.py")), ids=lambda p: p.name
)
def test_example_runs(script, tmp_path):
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_that_sphinx_does_not_see(name):
    text = (DOCS.parent / name).read_text("utf-8")
    for target, anchor in re.findall(r"\]\(([\w/]+\.md)#?([\w-]*)\)", text):
        page = (DOCS.parent / target).read_text("utf-8").lower()
        headings = re.findall(r"^#+ (.*)", re.sub(r"[^\w\s#-]", "", page), re.M)
        assert not anchor or anchor in [x.replace(" ", "-") for x in headings]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh(page)
