"""`did` on Dask frames, with two ways of clustering, and with frequency weights."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.simulation.staggered import staggered_data

PLAIN, FULL = "y ~ treat(law)", "y ~ treat(law) + nuisance(x1, x2)"
TEXTBOOK = {"learner": "ols", "folds": 1}


def did(formula, data, **options):
    return orthoreg.did(formula, data, panel=("unit", "year"), **options)


def assert_same(ours, theirs):
    for by in ("event", "cohort", "period", "cell"):
        pd.testing.assert_frame_equal(
            ours.aggregate(by).summary_frame(), theirs.aggregate(by).summary_frame()
        )
    pd.testing.assert_frame_equal(ours.summary_frame(), theirs.summary_frame())
    assert ours.test_pretrends().pvalue == pytest.approx(theirs.test_pretrends().pvalue)
    assert ours.nobs == theirs.nobs


@pytest.fixture(scope="module")
def data():
    frame = staggered_data(240)
    unit, noise = frame["unit"], np.random.default_rng(1).normal(size=len(frame))
    y = frame["x1"] + 0.3 * frame["year"] + frame["effect"] + noise
    return frame.assign(y=y, state=unit % 20, trade=unit // 10, n=1 + unit % 3)


def repeated(data):
    rows = data.loc[data.index.repeat(data["n"])]
    copy = rows.groupby(level=0).cumcount()
    return rows.assign(unit=100 * rows["unit"] + copy, was=rows["unit"]).reset_index()


@pytest.mark.parametrize("options", [{}, {"cluster": "state", "weights": "n"}])
def test_a_dask_frame_gives_the_fit_of_its_rows(data, options):
    dd = pytest.importorskip("dask.dataframe")
    rows = data.sample(frac=0.97, random_state=0).reset_index(drop=True)
    frames = dd.from_pandas(rows, 3), rows
    assert_same(*(did(FULL, x, **options).fit(learner="lasso") for x in frames))


def test_a_dask_frame_keeps_the_columns_that_a_formula_subtracts(data):
    rows = data[["y", "law", "unit", "year", "x1", "trade"]]
    frame = pytest.importorskip("dask.dataframe").from_pandas(rows, 2)
    fits = (did(f"{PLAIN} + nuisance(... - trade)", x) for x in (frame, rows))
    assert_same(*(model.fit(**TEXTBOOK) for model in fits))
    with pytest.raises(OrthoregError, match="Did you mean trade"):
        did(PLAIN, frame, cluster="Trade")


def test_two_ways_without_names_are_both_used(data):
    groups = {"groups": data[["state", "trade"]].to_numpy()}
    found = did(PLAIN, data).fit(cov_type="cluster", cov_kwds=groups)
    assert_same(found, did(PLAIN, data, cluster=["state", "trade"]).fit())


def test_a_dask_frame_refuses_what_reads_its_other_columns(data):
    frame = pytest.importorskip("dask.dataframe").from_pandas(data, 2)
    with pytest.raises(OrthoregError, match="subset= is not supported for Dask"):
        did(PLAIN, frame, subset=data["n"] > 1)
    with pytest.raises(OrthoregError, match="folds= as labels is not supported"):
        did(FULL, frame).fit(folds="state")


def test_two_way_errors_equal_those_of_a_regression_of_the_changes(data):
    frame = data[data["year"].isin([2002, 2004])]
    wide = frame.pivot(index="unit", columns="year")
    change, on = wide["y"].diff(axis=1)[2004], wide["law"][2004]
    groups = np.column_stack([wide[way][2002] for way in ("state", "trade")])
    plain = {"use_correction": False}
    theirs = sm.OLS(change, sm.add_constant(on)).fit(
        cov_type="cluster", cov_kwds={"groups": groups, **plain}
    )
    ours = did(PLAIN, frame, cluster=["state", "trade"]).fit(cov_kwds=plain)
    assert ours.params.iloc[0] == pytest.approx(theirs.params.iloc[1])
    assert ours.bse.iloc[0] == pytest.approx(theirs.bse.iloc[1])
    assert ours.df.iloc[0] <= 19


def test_a_second_way_inside_the_first_changes_nothing(data):
    ways = ["state", "unit"], "state"
    assert_same(*(did(FULL, data, cluster=x).fit(**TEXTBOOK) for x in ways))


def test_two_way_clusters_cross_fit(data):
    model = did(FULL, data, cluster=["state", "trade"])
    res, textbook = model.fit(), model.fit(**TEXTBOOK)
    assert res.params.iloc[0] == pytest.approx(textbook.params.iloc[0], abs=0.1)
    assert "clustered by state and trade" in str(res.notes)
    with pytest.raises(OrthoregError, match="one way of clustering"):
        model.fit(cov_type="CR3")


@pytest.mark.parametrize("cluster", [None, "state", ["state", "trade"]])
@pytest.mark.parametrize("formula", [PLAIN, FULL])
def test_counts_give_the_fit_of_the_repeated_units(data, formula, cluster):
    counted = did(formula, data, freq_weights="n", cluster=cluster).fit(**TEXTBOOK)
    assert_same(counted, did(formula, repeated(data), cluster=cluster).fit(**TEXTBOOK))


def test_counts_give_that_fit_on_given_folds_and_with_few_treated_units(data):
    adopters = data["unit"][data["law"] == 1].unique()
    frame = data[~data["unit"].isin(adopters[2:])].assign(fold=data["unit"] % 4)
    options = {"learner": "ols", "folds": "fold"}
    counted = did(FULL, frame, freq_weights="n").fit(**options)
    assert_same(counted, did(FULL, repeated(frame)).fit(**options))


def test_the_copies_of_a_history_are_dealt_over_the_folds(data):
    frame = data[data["unit"] < 40].assign(n=10**6, x1=data["unit"] % 2)
    model = did("y ~ treat(law) + nuisance(x1)", frame, freq_weights="n")
    with pytest.warns(OrthoregWarning, match="Trends differ"):  # any gap now shows
        crossed, whole = model.fit(learner="ols"), model.fit(**TEXTBOOK)
    assert crossed.nobs == 10**6 * len(frame)
    pd.testing.assert_series_equal(crossed.params, whole.params)
    pd.testing.assert_series_equal(crossed.bse, whole.bse, rtol=0.02, atol=0)


def test_counts_that_change_over_time_are_refused(data):
    with pytest.raises(OrthoregError, match="share a whole history"):
        did(PLAIN, data.assign(n=data["year"] - 1999), freq_weights="n")


def test_memory_follows_the_rows_and_not_the_cells():
    rng, (unit, year) = np.random.default_rng(0), np.indices((600, 30)).reshape(2, -1)
    law = 1 * (year >= rng.integers(3, 45, 600)[unit])
    frame = pd.DataFrame({"unit": unit, "year": year, "law": law})
    model = did(PLAIN, frame.assign(y=law + rng.normal(size=len(law))))
    tracemalloc.start()
    model.fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * frame.memory_usage().sum()
