"""Files that earlier releases saved open whole."""

import io
import json
import lzma
import pickle
import pickletools
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, stats

import orthoreg

HERE = Path(__file__).parent
MAKER = runpy.run_path(str(HERE / "make.py"))
FORMATS = sorted(HERE.glob("format-*"))
CASES = sorted(p for p in HERE.glob("format-*/*.json") if p.stem != "expected")
WARMING = [case for case in CASES if case.stem.startswith("warming")]
# Every kind of node in format 1: 59 records, and 16 plain kinds.
RECORDS = """
absorbed_effects array_names basis center constant contrast control_term covariance
curve custom_conditions detail encoder expression first_conditions fit fold_models
foreign in_memory known_conditions levels_coding line linear_model memorized model
names names_only note numeric_coding ortho_sgd predictor probability results roles rows
sample shape smooth smooth_conditions spline splines stack stacked_conditions
standardize stream stream_basis stream_drift stream_extremes stream_learners
stream_predictor stream_rows stream_running stream_sieve stream_state stream_sums
stream_totals stream_warm_up trees within_features wrapper
"""
PLAIN = """
array date decimal dict frame index interval multiindex objects period pickle range
sparse timestamp tuple zoned
"""
pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")


def each_case(cases):
    ids = [f"{path.parent.name}-{path.stem}" for path in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def content(case):
    (path,) = case.parent.glob(case.name.split(".")[0] + ".pickle*")
    data = path.read_bytes()
    return lzma.decompress(data) if path.suffix == ".xz" else data


def need_its_versions(expected):
    for name, version in expected["needs"].items():
        if MAKER["VERSIONS"][name] != version:
            pytest.skip(f"it holds a pickle that needs {name} {version}")


def opened(case):
    """Give a case's results, and what they must be. A checkpoint goes on first."""
    expected = json.loads(case.read_text())
    if expected["kind"] == "checkpoint":
        need_its_versions(expected)
        model = orthoreg.OrthoSGD.load(io.BytesIO(content(case)))
        return MAKER["resumed"](model), expected
    if case.stem == "subclass":  # the model itself is a foreign pickle
        need_its_versions(expected)
    return sm.load(io.BytesIO(content(case))), expected


def check(results, expected, names):
    # A checkpoint learns again, in single precision.
    rounding = 1e-3 if np.__version__ >= "2" else 1e-2  # numpy 1 rounds otherwise
    rtol = rounding if expected["kind"] == "checkpoint" else 1e-5
    for name in set(names) & set(expected["numbers"]):
        found, numbers = MAKER["read"](results, name), expected["numbers"][name]
        np.testing.assert_allclose(found, numbers, rtol=rtol, err_msg=name)


@each_case(WARMING)
def test_a_warm_up_goes_on_as_a_new_stream_of_its_rows_does(case):
    # It holds only rows, so its first fit is on the present basis.
    results, expected = opened(case)
    (estimate,), (error,) = (expected["numbers"][key] for key in ("params", "bse"))
    assert results.params.iloc[0] == pytest.approx(estimate, abs=error)
    assert results.bse.iloc[0] == pytest.approx(error, rel=0.05)
    models = (
        orthoreg.OrthoSGD.load(io.BytesIO(content(case))),
        next(model for name, model in MAKER["checkpoints"]() if name == case.stem),
    )
    old, new = (m.partial_fit(MAKER["rows"](1500)[600:]).results() for m in models)
    assert old.control_names == new.control_names
    expected["numbers"] = MAKER["readings"](new)
    check(old, expected, ["params", "bse", "predict"])


@each_case([case for case in CASES if case not in WARMING])
def test_estimates_residuals_and_summary_are_as_they_were(case):
    results, expected = opened(case)
    names = ["params", "bse", "resid", "robust_conf_int", "sensitivity"]
    if expected["kind"] == "checkpoint":
        names.append("predict")
    check(results, expected, names)
    summary = str(results.summary())
    # The summary of many effects shows only the extremes.
    shown = results.params.nsmallest(1) if "level" in case.stem else results.params
    assert all(name.split(":")[-1] in summary for name in shown.index)
    assert f"{shown.iloc[0]:.4f}" in summary
    assert hasattr(results, "plot_convergence") == ("OrthoSGD" in summary)
    if expected["kind"] == "results":
        assert results.notes == expected["notes"]


@each_case([c for c in CASES if json.loads(c.read_text())["kind"] == "results"])
def test_predictions_and_moments_are_as_they_were(case):
    results, expected = opened(case)
    need_its_versions(expected)
    assert {"predict", "aggregate"} & set(expected["numbers"])
    check(results, expected, ["momcond", "predict", "aggregate", "margins"])
    saved_anew = pickle.loads(pickle.dumps(results))
    check(saved_anew, expected, ["params", "bse", "resid", "momcond", "predict"])


def test_effects_by_level_of_format_2_still_test_their_residuals():
    results = opened(HERE / "format-2" / "by_level.json")[0]
    found = results.test_normality().loc[("structural", "Jarque-Bera"), "statistic"]
    assert found == pytest.approx(stats.jarque_bera(results.resid).statistic)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_plain_values_are_as_they_were(folder):
    values = pickle.loads(content(folder / "values"))
    for found, value in zip(values, MAKER["values"](), strict=True):
        # A zone's library and a date's resolution depend on pandas.
        if isinstance(value, pd.DatetimeIndex):
            assert list(map(str, found)) == list(map(str, value))
        elif isinstance(value, pd.MultiIndex):
            assert found.names == value.names
            assert found.to_frame().map(str).values.tolist() == [
                list(map(str, labels)) for labels in value
            ]
        elif isinstance(value, pd.Index | pd.DataFrame):
            assert found.equals(value)
        elif sparse.issparse(value):
            np.testing.assert_array_equal(found.toarray(), value.toarray())
        else:
            assert np.all(found == value)
            assert str(found) == str(value)


def kinds(data):
    """Find the kinds of node in a pickle, and in the pickles within, unopened."""
    found, memo, previous = set(), [], None
    for code, argument, _ in pickletools.genops(data):
        if code.name == "MEMOIZE":
            memo.append(previous)
        elif code.name != "FRAME":
            value = memo[argument] if code.name.endswith("BINGET") else argument
            if previous == "$":
                found.add(value)
            if isinstance(value, bytes) and value.startswith(b"\x80\x05\x95"):
                found |= kinds(value)
            previous = value
    return found


def test_every_kind_of_format_1_is_in_a_file():
    files = (HERE / "format-1").glob("*.pickle*")
    found = set().union(*(kinds(content(path)) for path in files))
    assert len(RECORDS.split()) == 59
    assert found == {*RECORDS.split(), *PLAIN.split()}
