"""Files that earlier releases saved open whole."""

import json
import runpy
from pathlib import Path

import pytest
import statsmodels.api as sm

import orthoreg
from orthoreg import saved

HERE = Path(__file__).parent
MAKER = runpy.run_path(str(HERE / "make.py"))
FORMATS = range(1, saved.FORMAT_VERSION + 1)
pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")


def expected(version):
    return json.loads((HERE / f"format-{version}" / "expected.json").read_text())


@pytest.mark.parametrize("version", FORMATS)
def test_saved_results_give_what_they_gave(version):
    for name, numbers in expected(version)["results"].items():
        results = sm.load(HERE / f"format-{version}" / f"{name}.pickle")
        assert MAKER["numbers"](results) == pytest.approx(numbers, rel=1e-5)
        assert f"{results.params.iloc[0]:.4f}" in str(results.summary())


@pytest.mark.parametrize("version", FORMATS)
def test_a_whole_fit_still_has_its_residuals_and_moment(version):
    results = sm.load(HERE / f"format-{version}" / "panel.pickle")
    assert len(results.resid) == results.nobs == 240
    assert abs(results.model.momcond(results.params).mean()) < 1e-12


@pytest.mark.parametrize("version", FORMATS)
def test_checkpoints_go_on_as_they_did(version):
    for name, numbers in expected(version)["checkpoints"].items():
        model = orthoreg.OrthoSGD.load(HERE / f"format-{version}" / f"{name}.pickle")
        results = model.partial_fit(MAKER["rows"](900)).results()
        assert MAKER["numbers"](results) == pytest.approx(numbers, rel=1e-3)


def test_no_record_changes_its_fields_without_a_new_format():
    released, now = expected(saved.FORMAT_VERSION)["fields"], MAKER["fields"]()
    assert {name: now.get(name) for name in released} == released
