"""Run every page's Python blocks, in order, and the examples."""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
# A text block straight after a Python block is what that block prints.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)


NUMBER = re.compile(r"-?\d+\.\d+")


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
    namespace = {"__name__": "__page__"}
    for code, shown in BLOCK.findall(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, str(page), "exec"), namespace)
        if shown:
            assert_same_output(printed.getvalue(), shown)


@pytest.mark.parametrize(
    "script", sorted(DOCS.glob("examples/*.py")), ids=lambda p: p.name
)
def test_example_runs(script, tmp_path):
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
