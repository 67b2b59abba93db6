"""missing="indicate", the default that asks for it, and crossed clusters."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse

from orthoreg import DataError, OrthoGMM, OrthoSGD, irm, plr

ROW = np.arange(1000)
OLS = {"learner": "ols", "folds": 1, "moment": "first"}
KEEP = {"missing": "indicate"}


@pytest.fixture
def gappy(frame):
    """x1, g, when and flag are missing where `gap` is."""
    frame = frame.assign(
        g=np.array(list("abc"), dtype=object)[ROW % 7 % 3],
        when=pd.Timestamp("2024") + pd.to_timedelta(ROW * 7 % 90, "D"),
        flag=pd.array(ROW % 11 < 4, "boolean"),
        gap=(ROW < 250) | (frame.x3 > 1),
    )
    columns = ["x1", "g", "when", "flag"]
    return frame.assign(**{x: frame[x].mask(frame.gap) for x in columns})


@pytest.mark.parametrize(
    ("term", "by_hand"),
    [
        ("x1", "x1.fillna(7) + gap"),
        ("np.log(x1 + 9)", "np.log(x1.fillna(7) + 9) + gap"),
        ("x1:x2", "x1.fillna(0):x2 + I(gap * x2)"),
        ("bs(x1, df=3)", "bs(x1.fillna(0), df=3) + gap"),
        ("g", "g.fillna('z')"),
        ("C(g, Sum)", "g.fillna('z')"),
        ("flag", "flag.astype(str).fillna('z')"),
        ("when", "when.dt.day_of_year.fillna(0) + gap"),
        ("C(when.dt.month)", "C(when.dt.month.fillna(0))"),
    ],
)
def test_a_gap_is_a_value_of_its_own(gappy, term, by_hand):
    found = plr(f"y ~ treat(d) + nuisance({term})", gappy, **KEEP).fit(**OLS)
    expected = smf.ols(f"y ~ d + {by_hand}", gappy).fit()
    assert_allclose(found.params["d"], expected.params["d"])
    found.save(file := io.BytesIO(), remove_data=True)
    for rows in (slice(3), slice(200, 300)):  # only gaps, and some
        predicted = pickle.loads(file.getvalue()).predict(gappy[rows])
        assert_allclose(predicted, expected.fittedvalues[rows], atol=1e-7)


def test_a_first_gap_in_new_rows_takes_a_typical_value(gappy):
    full = gappy.dropna()
    found = plr("y ~ treat(d) + nuisance(x1, g)", full, **KEEP).fit(**OLS)
    typical = gappy[:3].assign(x1=full.x1.mean(), g=full.g.mode()[0])
    assert_allclose(found.predict(gappy[:3]), found.predict(typical))


@pytest.mark.parametrize("model", [plr, irm])
def test_the_default_asks_if_controls_cost_over_a_fifth(gappy, model):
    data, formula = (
        gappy[["y", "d", "x1"]].eval("d = d > 0"),
        "y ~ treat(d) + nuisance(...)",
    )
    with pytest.raises(DataError, match=r'x1 \(\d+\).*"indicate".*"drop".* - x1'):
        model(formula, data)
    assert model(formula, data, **KEEP).nobs == 1000
    assert model(formula, data, missing="drop").nobs == (~gappy.gap).sum()
    # Rows without an outcome are lost either way.
    for options in ({}, KEEP):
        lost = data.assign(y=data.y.mask(gappy.gap))
        assert model(formula, lost, **options).nobs == (~gappy.gap).sum()


def test_the_rows_that_a_lag_lacks_are_no_gaps(frame):
    frame = frame.assign(unit=ROW // 2, t=ROW % 2)
    formula, panel = "y ~ treat(d) + nuisance(lag(x1))", ("unit", "t")
    assert plr(formula, frame, panel=panel).nobs == 500
    frame.loc[:399, "x1"] = np.nan
    assert plr(formula, frame, panel=panel, **KEEP).nobs == 500
    with pytest.raises(DataError, match="200 of 500"):
        plr(formula, frame, panel=panel)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_arrays_keep_their_gaps(gappy, form):
    x = form(gappy[["x1", "x2"]].to_numpy())
    with pytest.raises(DataError, match="indicate"):
        OrthoGMM(gappy.y, gappy.d, x)
    found = OrthoGMM(gappy.y, gappy.d, x, **KEEP).fit(**OLS)
    expected = smf.ols("y ~ d + x1.fillna(0) + gap + x2", gappy).fit()
    assert_allclose(
        found.predict(gappy.d, controls=x), expected.fittedvalues, atol=1e-7
    )


def test_dask_keeps_gaps_and_crosses_clusters(gappy):
    dd = pytest.importorskip("dask.dataframe")
    gappy = gappy.assign(
        a=np.array(list("pqrstuvw"))[ROW // 125], b=ROW % 9, t=ROW % 41
    )
    formula = "y ~ treat(d) + nuisance(bs(x1, df=4), x1, g, when)"
    options = KEEP | {"cluster": ["a:b", "t"]}
    found, expected = (
        plr(formula, data, **options).fit(learner="ridge", moment="first", folds=2)
        for data in (dd.from_pandas(gappy, 4), gappy)  # the first has only gaps
    )
    assert_allclose(found.summary_frame(), expected.summary_frame(), rtol=1e-6)


def test_a_stream_marks_gaps_that_come_late():
    x, u, e = np.random.default_rng(0).normal(size=(3, 9000))
    gap = np.arange(9000) % 4 * (np.arange(9000) > 4500) > 1
    data = pd.DataFrame({"x": np.where(gap, np.nan, x), "g": np.where(gap, None, "a")})
    data["d"] = np.where(gap, 2, x) + u
    data["y"] = data.d + np.where(gap, 3, x) + e
    formula = "y ~ treat(d) + nuisance(x, g)"
    with pytest.raises(DataError, match="indicate"):
        OrthoSGD(formula).partial_fit(data[::-1])
    with pytest.warns(Warning, match="drift|shift|chang"):
        found = OrthoSGD(formula, **KEEP).partial_fit(data).results()
    assert found.nobs == 9000
    assert abs(found.params["d"] - 1) < 0.05


def test_crossed_clusters_are_the_combinations(frame):
    frame, formula = (
        frame.assign(a=ROW % 15, b=ROW // 15 % 3),
        "y ~ treat(d) + nuisance(...)",
    )
    joined = frame.eval("both = 3 * a + b").drop(columns=["a", "b"])
    found, expected = (
        plr(formula, data, cluster=name).fit(learner="ols")
        for data, name in ((frame, "a:b"), (joined, "both"))
    )
    assert_allclose(found.summary_frame(), expected.summary_frame())
    found, expected = (
        OrthoSGD(formula, cluster=name).fit(data)
        for data, name in ((frame, "a:b"), (joined, "both"))
    )
    assert_allclose(found.bse, expected.bse)
    # A column of that name wins.
    named = plr(formula, frame.assign(**{"a:b": ROW % 50}), cluster="a:b")
    assert named.fit(learner="ols", folds=1).df_resid_inference == 49


@pytest.mark.parametrize("options", [{}, KEEP])
def test_gaps_in_a_modifier_are_refused_with_choices_that_work(gappy, options):
    formula, filled = "y ~ treat(d) * center(x1)", "(x1.fillna(0) + x1.isna())"
    with pytest.raises(DataError, match="x1 modifies the effect") as error:
        plr(formula, gappy, **options)
    assert filled in str(error.value)
    assert plr(formula, gappy, missing="drop").nobs == (~gappy.gap).sum()
    found = plr(f"y ~ treat(d) * {filled}", gappy, **options).fit(**OLS)
    expected = smf.ols(f"y ~ d * {filled}", gappy).fit()
    assert_allclose(found.params, expected.params[found.params.index])


def test_a_stream_refuses_the_chunk_whose_gaps_pass_a_fifth(frame):
    model = OrthoSGD("y ~ treat(d) + nuisance(x1)")
    chunk = frame.assign(x1=frame.x1.mask(ROW < 700))
    model.partial_fit(pd.concat([frame] * 5)).partial_fit(chunk)
    with pytest.raises(DataError, match="2,100 of 8,000"):
        model.partial_fit(pd.concat([chunk, chunk]))
    assert model.partial_fit(chunk.dropna()).nobs == 5600


@pytest.mark.parametrize("panel", [None, ("unit", "t")])
@pytest.mark.parametrize("periods", [1, 2])
def test_a_lagged_outcome_is_not_filled_in(frame, panel, periods):
    frame = frame.assign(unit=ROW % 250, t=ROW // 250)
    formula = "y ~ treat(d) + nuisance(before) + absorb(unit)"
    lagged = frame.assign(before=frame.groupby("unit").y.shift(periods).round(2))
    for options in ({}, KEEP):
        with pytest.raises(DataError, match=r'(choice is |bias .*=)"drop"'):
            plr(formula, lagged, panel=panel, **options)
    assert plr(formula, lagged, missing="drop").nobs == 1000 - 250 * periods
    late = frame.assign(before=frame.x1.where(frame.t >= periods))
    assert plr(formula, late, panel=panel, **KEEP).nobs == 1000
