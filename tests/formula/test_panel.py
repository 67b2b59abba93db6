import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import orthoreg
from orthoreg import DataError, FormulaError, OrthoregError

PANEL = ("store:brand", "t")
LAGGED = "y ~ treat(d) + nuisance(lag(x, 1))"


@pytest.fixture
def panel():
    """Twelve units by 20 periods, shuffled and with gaps; x1 and y2 are lags."""
    rng = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product([range(6), ["a", "b"], range(20)])
    data = cells.to_frame(index=False, name=["store", "brand", "t"])
    data[["y", "d", "x"]] = rng.uniform(1, 2, (240, 3))
    data["g"] = rng.choice(list("uvw"), 240)
    absent = rng.random(240) < 0.1
    data.loc[absent, ["y", "x", "g"]] = np.nan
    data.loc[7, "x"] = np.nan
    units = data.groupby(["store", "brand"])
    data = data.assign(x1=units.x.shift(1), y2=units.y.shift(2), g1=units.g.shift(1))
    return data[~absent].sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("lagged", "plain"),
    [
        ("lag(x)", "x1"),
        ("lag(y, k=2), lag(g, 1)", "y2, g1"),
        ("np.log(lag(x, 1)), lag(lag(y))", "np.log(x1), y2"),
        ("lag(np.log(x), 1), I(x - lag(x))", "np.log(x1), I(x - x1)"),
        ("bs(lag(x), df=4):lag(C(g))", "bs(x1, df=4):C(g1)"),
        ("lag(x).fillna(0), lag(x).isna()", "x1.fillna(0), x1.isna()"),
    ],
)
def test_a_lag_is_the_units_earlier_value(build, panel, lagged, plain):
    formula, late = "y ~ treat(d) + nuisance({})", panel.t > 4
    design, encoder = build(formula.format(lagged), panel, panel=PANEL, subset=late)
    expected, known = build(formula.format(plain), panel, subset=late)
    assert design.index.equals(expected.index)
    assert_allclose(design.dense, expected.dense)
    unit, time = design.panel
    kept = panel.loc[design.index]
    assert_array_equal(time.levels[time.codes], kept.t)
    assert_array_equal(unit.codes, kept.groupby(["store", "brand"]).ngroup())
    new = panel[panel.t > 4]
    again = pickle.loads(pickle.dumps(encoder)).encode_new(new)
    inner = again.take(np.flatnonzero(new.t.to_numpy()[again.positions] > 6))
    assert_allclose(inner.dense, known.encode_new(new[new.t > 6]).dense)


@pytest.mark.parametrize(
    "times",
    [
        1900 + 5 * np.arange(20),
        2000 + np.arange(20) / 12,
        pd.period_range("2020", periods=20, freq="Q"),
        pd.date_range("2020", periods=20, freq="h"),
        pd.date_range("2020-03-20", periods=20, tz="Europe/London"),
        pd.date_range("2020-03-28 15:00", periods=20, freq="h", tz="Europe/London"),
        pd.Categorical(pd.date_range("2020", periods=20, freq="W")),
        *(
            pd.date_range("2020", periods=20, freq=freq)
            for freq in ("B", "4W", "MS", "ME", "BME", "WOM-3FRI", "QE", "YS")
        ),
    ],
)
def test_times_may_be_evenly_or_calendar_spaced(build, panel, times):
    panel = panel[panel.t != 9]
    expected, _ = build(LAGGED, panel, panel=PANEL)
    design, _ = build(LAGGED, panel.assign(t=times[panel.t.to_numpy()]), panel=PANEL)
    assert_array_equal(design.dense, expected.dense)
    assert 10 not in design.panel[1].levels and expected.nobs > 100


def test_new_rows_keep_the_length_of_a_period(build, panel):
    _, encoder = build(LAGGED, panel, panel=PANEL)
    assert encoder.encode_new(panel[panel.t % 2 == 0]).nobs == 0
    assert encoder.encode_new(panel[:0]).nobs == 0
    assert encoder.encode_new(panel[["d"]], controls=False).nobs == len(panel)


def test_dots_leave_out_the_panels_columns(build, panel):
    data = panel.drop(columns=["x1", "y2", "g1", "g"])
    design, _ = build("y ~ treat(d) + nuisance(lag(y), ...)", data, panel=PANEL)
    assert design.names.controls == ("lag(y)", "x")


def test_a_bad_panel_is_explained(build, panel):
    for formula, data, option, message in [
        (LAGGED, panel, None, r"panel=\(unit, time\)"),
        (LAGGED, panel, "store", "two column names"),
        (LAGGED, panel, ("shop", "t"), "no column 'shop'"),
        (LAGGED, panel, ("store", "t"), "store 0, 1, 2, 3, 4, 5 has several"),
        ("y ~ treat(d)", panel, ("brand", "t"), "brand 'a', 'b' has several"),
        (LAGGED, panel.assign(t=panel.t**2 + 9 * panel.t), PANEL, "evenly spaced"),
        (LAGGED, panel.assign(t="w" + panel.t.astype(str)), PANEL, "numbers, dates"),
        ("y ~ treat(lag(d, 0.5))", panel, PANEL, "whole number"),
        ("y ~ treat(lag(d.fillna(0)))", panel, PANEL, "as a column"),
    ]:
        with pytest.raises(OrthoregError, match=message):
            build(formula, data, panel=option)


def test_a_callers_own_lag_and_offset_still_work(build, panel):
    lag = offset = np.sqrt  # noqa: F841
    design, _ = build("y ~ treat(lag(d)) + nuisance(offset(t))", panel)
    assert_allclose(design.treatment[:, 0], np.sqrt(panel.d))
    assert_allclose(design.dense[:, 0], np.sqrt(panel.t))


def test_offsets_are_summed(build, shop):
    formula = "sales ~ treat(price) + offset(np.log(age) - cost / 2) + offset(feat)"
    design, encoder = build(formula + " + nuisance(...)", shop)
    expected = np.log(shop.age) - shop.cost / 2 + shop.feat
    assert_allclose(design.offset, expected)
    assert_allclose(encoder.encode_new(shop[:5]).offset, expected[:5])
    assert {"age", "cost"}.isdisjoint(design.names.controls)
    with pytest.raises(DataError, match="brand is an offset"):
        build("sales ~ treat(price) + offset(brand)", shop)
    with pytest.raises(FormulaError, match="Join markers"):
        build("sales ~ treat(price) + nuisance(offset(age))", shop)


def test_an_absorbed_slope_is_a_second_factor(build, panel):
    design, encoder = build("y ~ treat(d) + absorb(store:brand[t], t)", panel)
    level, _, slope = design.absorbed
    assert design.names.absorbed == ("store:brand", "t", "store:brand[t]")
    assert level.slope is None
    assert_array_equal(slope.codes, level.codes)
    assert_allclose(slope.slope, panel.t - panel.t.mean())
    assert_allclose(encoder.encode_new(panel[:9]).absorbed[2].slope, slope.slope[:9])
    for term, message in [("store[g]", "numbers"), ("store[d]", "a treatment")]:
        with pytest.raises(OrthoregError, match=message):
            build(f"y ~ treat(d) + absorb({term})", panel)


def fit(formula, data, **options):
    model = orthoreg.plr(formula, data, **options)
    return model.fit(learner="ols", folds=1, cov_type="HC1")


def test_fits_equal_least_squares_with_the_columns_written_out(panel):
    formula = "y ~ treat(d) + nuisance(lag(x)) + absorb(store[t]) + offset(x / 2)"
    found = fit(formula, panel, panel=PANEL)
    expected = smf.ols("I(y - x / 2) ~ d + x1 + C(store) * t", panel).fit(
        cov_type="HC1"
    )
    assert_allclose(found.params["d"], expected.params["d"])
    assert_allclose(found.bse["d"], expected.bse["d"], rtol=0.01)
    assert_allclose(found.predict(panel), expected.predict(panel) + panel.x / 2)


def test_dask_refuses_a_panel(panel):
    dd = pytest.importorskip("dask.dataframe")
    with pytest.raises(OrthoregError, match="panel="):
        fit(LAGGED, dd.from_pandas(panel, npartitions=2), panel=PANEL)
