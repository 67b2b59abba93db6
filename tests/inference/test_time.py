"""Errors that allow for dependence over time: the order of the rows, and panels."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import linalg
from scipy.signal import lfilter

import orthoreg
from orthoreg import OrthoregError
from orthoreg.blocks import InMemory
from orthoreg.inference.covariance import Covariance
from orthoreg.inference.level_sums import LevelSums, over_time

PLAIN, PANEL = "y ~ treat(d) + nuisance(x)", ("unit", "t")
TEXTBOOK = {"learner": "ols", "folds": 1}
ROW = np.arange(400)
DATES = pd.Series(pd.date_range("2020-01-01", periods=400))
FEW_PERIODS = pytest.mark.filterwarnings("ignore:.*very few runs of periods")


def persistent(rng, *shape):
    return lfilter([1], [1, -0.7], rng.normal(size=shape))


@pytest.fixture(scope="module")
def series():
    x, u, e = persistent(np.random.default_rng(0), 3, 400)
    return pd.DataFrame({"x": x, "d": x + u, "y": 2 * x + u + e})


def hac(data, **keywords):
    keywords = {"maxlags": 6, **keywords}
    return orthoreg.plr(PLAIN, data).fit(**TEXTBOOK, cov_type="HAC", cov_kwds=keywords)


def newey_west(data):
    fit = smf.ols("y ~ d + x", data).fit(cov_type="HAC", cov_kwds={"maxlags": 6})
    return fit.bse["d"]


def shuffled(data):
    return data.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "dated",
    [
        lambda x: x.assign(when=DATES),
        lambda x: x.assign(when=DATES.dt.tz_localize("UTC"), made=DATES[0]),
        lambda x: x.assign(when=DATES.dt.date, month=DATES.dt.to_period("M")),
        lambda x: x.assign(when=DATES.dt.to_period("D")),
        lambda x: x.assign(when=DATES.astype(str)),
        lambda x: x.assign(when=DATES.dt.strftime("%d/%m/%Y")),
        lambda x: x.assign(when=DATES.dt.strftime("%m/%d/%y")),
        lambda x: x.assign(when=DATES.dt.strftime("%d-%b-%y").astype("category")),
        lambda x: x.assign(born=DATES[ROW * 7 % 400].to_numpy()).set_index(DATES),
    ],
)
def test_dates_give_the_order(series, dated):
    data = shuffled(dated(series))
    res = hac(data)
    assert_allclose(res.bse["d"], newey_west(series))
    assert res.resid.index.equals(data.index)


@pytest.mark.parametrize(
    "time", ["tick", ["year", "month"], "label", lambda data: data.tick.to_numpy()]
)
def test_the_order_can_be_given(series, time):
    label = pd.Categorical.from_codes(ROW, [f"p{i}" for i in ROW], ordered=True)
    data = series.assign(tick=ROW / 12, year=ROW // 12, month=ROW % 12, label=label)
    data = shuffled(data.assign(born=DATES[ROW * 7 % 400].to_numpy()))
    res = hac(data, time=time(data) if callable(time) else time)
    assert_allclose(res.bse["d"], newey_west(series))


@pytest.mark.parametrize("name", ["t", "year", "tick"])
def test_a_name_gives_no_order(series, name):
    data = series.assign(**{name: ROW * 7 % 400})
    assert_allclose(hac(data).bse["d"], newey_west(series))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": DATES, "b": DATES[ROW * 7 % 400].to_numpy()}, "different orders"),
        ({"a": DATES[::-1].reset_index(drop=True).mask(ROW == 3)}, "a is missing"),
    ],
)
def test_an_unclear_order_is_refused_and_the_remedies_work(series, columns, message):
    data = series.assign(**columns)
    with pytest.raises(OrthoregError, match=message):
        hac(data)
    assert_allclose(hac(data, time=np.arange(len(data))).bse["d"], newey_west(series))
    assert_allclose(hac(data.dropna(), time="a").bse["d"], newey_west(data.dropna()))


def test_text_that_is_no_date_is_refused_as_the_time(series):
    with pytest.raises(OrthoregError, match="order is not clear"):
        hac(series.assign(week=[f"week {i}" for i in ROW]), time="week")


def test_a_series_in_another_columns_order_warns_and_the_remedies_work(series):
    data = shuffled(series.assign(tick=1970 + ROW / 12))
    with pytest.warns(orthoreg.OrthoregWarning, match='"time": "tick"'):
        assert_allclose(hac(data).bse["d"], newey_west(data))
    assert_allclose(hac(data, time="tick").bse["d"], newey_west(series))
    assert_allclose(hac(data, time=np.arange(len(data))).bse["d"], newey_west(data))


@pytest.mark.parametrize(
    "timed",
    [
        lambda x: x.assign(updated=DATES[ROW * 91 % 400].to_numpy()),
        lambda x: x.assign(updated=DATES[ROW * 91 % 40].to_numpy()),
        lambda x: x.set_index(DATES[ROW * 91 % 400].to_numpy()),
        lambda x: shuffled(x),
        lambda x: shuffled(x.rename_axis("tick")),
        lambda x: unindexed(x.assign(day=DATES.dt.strftime("%Y%m%d").astype(int))),
        lambda x: unindexed(x.assign(month=ROW % 12, year=ROW // 12)),
        lambda x: unindexed(
            x.assign(a=DATES.dt.day, b=DATES.dt.year, c=DATES.dt.month)
        ),
    ],
)
@FEW_PERIODS
def test_a_likelier_order_is_named_and_both_remedies_work(series, timed):
    data = timed(series)
    with pytest.warns(orthoreg.OrthoregWarning, match="more autocorrelated") as told:
        taken = hac(data)
    other, same = (
        eval(code, {"data": data, "np": np})
        for code in re.findall("cov_kwds=({.*?})", str(told[0].message))
    )
    assert_allclose(hac(data, **other).bse["d"], newey_west(series), 0.01)
    assert_allclose(hac(data, **same).bse, taken.bse)


@FEW_PERIODS
def test_a_season_a_sort_or_stacked_units_raise_no_doubt_about_the_order():
    x, d, e = np.random.default_rng(0).normal(size=(3, 400))
    data = pd.DataFrame({"x": x, "d": d, "y": d + e})
    for rows in (
        data.assign(y=data.y + ROW % 7, week=ROW // 7, day=ROW % 7),
        data.assign(when=DATES).sort_values("y"),
        data.assign(y=data.y + ROW // 40, when=DATES[ROW % 40].to_numpy()),
    ):
        assert "autocorrelated" not in str(hac(rows).warnings)


def unindexed(data):
    return shuffled(data).reset_index(drop=True)


def panel(units, periods):
    rng = np.random.default_rng(0)
    x, u, e = persistent(rng, 3, units, periods).reshape(3, -1)
    unit, t = np.divmod(np.arange(units * periods), periods)
    data = pd.DataFrame({"unit": unit, "t": t, "x": x, "d": x + u, "y": 2 * x + u + e})
    data["on"] = 1 * (0.2 * x + rng.normal(size=len(x)) > 0)
    return shuffled(data.assign(count=rng.poisson(np.exp(0.1 * data.y))))


MODELS = {
    "linear": (orthoreg.plr, PLAIN, {}),
    "poisson": (orthoreg.plr, "count ~ treat(d) + nuisance(x)", {"family": "poisson"}),
    "irm": (orthoreg.irm, "y ~ treat(on) + nuisance(x)", {}),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("units", [60, 15])
def test_a_panel_is_clustered_by_its_unit(model, units):
    build, formula, options = MODELS[model]
    data = panel(units + 1, 20)
    data = data.assign(x=data.x.mask(data.unit == 3))
    found = build(formula, data, panel=PANEL, **options).fit(learner="ols")
    clustered = build(formula, data, cluster="unit", **options)
    assert_allclose(found.conf_int(), clustered.fit(learner="ols").conf_int())
    assert "unit (from panel=)" in str(found.summary())


@pytest.mark.parametrize(
    ("model", "fit"), [({"cluster": "t"}, {}), ({}, {"cov_type": "HC1"})]
)
def test_other_options_overrule_the_panel(model, fit):
    data = panel(30, 30)
    found, expected = (
        orthoreg.plr(PLAIN, data, **model, **more).fit(learner="ols", **fit)
        for more in ({"panel": PANEL}, {})
    )
    assert_allclose(found.bse, expected.bse)


@pytest.mark.parametrize("kernel", ["bartlett", "uniform"])
@FEW_PERIODS
def test_hac_in_a_panel_is_driscoll_and_kraays(kernel):
    data, keywords = panel(4, 100), {"maxlags": 5, "kernel": kernel}
    expected = smf.ols("y ~ d + x", data).fit(
        cov_type="hac-groupsum",
        cov_kwds={**keywords, "time": data.t.to_numpy(), "use_correction": False},
    )
    for options, more in [({"panel": PANEL}, {}), ({}, {"time": "t"})]:
        model = orthoreg.plr(PLAIN, data, **options)
        res = model.fit(**TEXTBOOK, cov_type="HAC", cov_kwds=keywords | more)
        assert_allclose(res.bse["d"], expected.bse["d"])


@pytest.mark.parametrize("model", MODELS)
def test_few_units_get_errors_over_time(model):
    build, formula, options = MODELS[model]
    model = build(formula, panel(3, 200), panel=PANEL, **options)
    found = model.fit(learner="ols")
    lags = found.cov_kwds["maxlags"]
    plain = model.fit(learner="ols", cov_type="HAC", cov_kwds={"maxlags": lags})
    b = (lags + 1) / 200
    assert found.use_t and lags >= 18
    assert_allclose(found.bse**2 * (1 - b + b**2 / 3), plain.bse**2)


@pytest.mark.parametrize("effects", ["treat(d):C(unit)", "treat(d:C(unit))"])
def test_an_effect_for_each_unit_gets_errors_over_time(effects):
    formula = f"y ~ {effects} + nuisance(x) + absorb(unit)"
    res = orthoreg.plr(formula, panel(12, 100), panel=PANEL).fit(learner="ols")
    assert (abs(res.params - 1) < 4 * res.bse).all()


@pytest.mark.parametrize(("lags", "apart"), [(4, 1), (50, 1), (50, 20)])
def test_the_kernel_s_bias_and_noise_are_those_of_its_quadratic_form(lags, apart):
    shares = np.random.default_rng(0).exponential(size=(2, 120))
    shares[1, 25:] = 0
    levels, periods = np.divmod(np.arange(240), 120)
    rows = InMemory(LevelSums(levels, shares.reshape(-1, 1), (apart * periods,)))
    found = over_time(rows, 2, Covariance("HAC", maxlags=lags))
    kernel = linalg.toeplitz(np.maximum(1 - apart * np.arange(120) / (lags + 1), 0))
    for j, s in enumerate(shares / shares.sum(axis=1, keepdims=True)):
        values = np.linalg.eigvals(kernel @ (np.diag(s) - np.outer(s, s))).real
        assert 1 - found.shrinkage[j] == pytest.approx(values.sum())
        df = values.sum() ** 2 / (values @ values)
        assert found.df()[j] == pytest.approx(df)


def test_an_effect_that_one_period_decides_has_no_error():
    data = panel(4, 200)
    model = orthoreg.plr("y ~ treat(I(1 * (t == 100)))", data, panel=PANEL)
    with pytest.warns(orthoreg.OrthoregWarning, match="a single period"):
        assert model.fit().bse.isna().all()


@pytest.mark.parametrize("cov_type", [None, "HAC"])
def test_products_that_sell_for_a_few_weeks_are_covered(cov_type):
    data = panel(200, 100)
    first = data.unit % 90
    data = data[(data.unit < 10) | data.t.between(first, first + 9)]
    formula = "y ~ treat(d):C(unit) + nuisance(x)"
    res = orthoreg.plr(formula, data, panel=PANEL).fit(learner="ols", cov_type=cov_type)
    lower, upper = res.conf_int().to_numpy().T
    assert res.cov_type == "HAC"
    assert ((lower < 1) & (upper > 1)).mean() > 0.92
    assert 0.6 < np.sqrt((res.bse**2).mean() / ((res.params - 1) ** 2).mean()) < 1.2


def test_a_treatment_that_moves_for_a_few_periods_has_few_degrees_of_freedom():
    data = panel(3, 300)
    data["d"] = data.d * data.t.between(100, 109)
    model = orthoreg.plr("y ~ treat(d)", data, panel=PANEL)
    assert model.fit().df.iloc[0] < 2
    assert model.fit(cov_type="HAC").df.iloc[0] < 3
    with pytest.warns(orthoreg.OrthoregWarning, match="few runs of periods"):
        model.fit(cov_type="HAC", cov_kwds={"maxlags": 20})


@pytest.mark.parametrize(("units", "cov_type"), [(3, None), (30, None), (30, "HAC")])
def test_dask_gives_a_panel_the_same_errors(units, cov_type):
    dd = pytest.importorskip("dask.dataframe")
    data = panel(units, 60).reset_index(drop=True)
    found, expected = (
        orthoreg.plr(PLAIN, x, panel=PANEL).fit(learner="ols", cov_type=cov_type)
        for x in (dd.from_pandas(data, npartitions=2), data)
    )
    assert_allclose(found.bse, expected.bse)


def test_too_few_periods_for_hac_are_refused_and_the_remedy_works():
    model = orthoreg.plr(PLAIN, panel(100, 4), panel=PANEL)
    with pytest.raises(OrthoregError, match="Leave out cov_type"):
        model.fit(learner="ols", cov_type="HAC")
    assert model.fit(learner="ols").cov_type == "cluster"


@pytest.mark.parametrize(
    ("refused", "message", "remedy"),
    [
        ({"cov_kwds": {"maxlags": 7}}, "fewer lags", {"cov_kwds": {"maxlags": 6}}),
        ({"folds": 13}, "Use folds=12", {"folds": 12}),
        ({"folds": 1, "n_rep": 2}, "Use n_rep=1", {"folds": 1, "n_rep": 1}),
        (
            {"cov_kwds": {"kernel": "uniform"}},
            "needs .*maxlags",
            {"cov_kwds": {"kernel": "uniform", "maxlags": 1}},
        ),
    ],
)
@FEW_PERIODS
def test_the_remedies_for_hac_options_work(refused, message, remedy):
    model = orthoreg.plr(PLAIN, panel(40, 12), panel=PANEL)
    with pytest.raises(OrthoregError, match=message):
        model.fit(learner="ols", cov_type="HAC", **refused)
    res = model.fit(learner="ols", cov_type="HAC", **remedy)
    assert abs(res.params["d"] - 1) < 4 * res.bse["d"]


def test_more_folds_than_units_are_refused_and_the_remedies_work():
    data = panel(6, 20)
    model = orthoreg.plr(PLAIN, data, panel=PANEL)
    with pytest.raises(OrthoregError, match="Use folds=6"):
        model.fit(learner="ols", folds=10)
    assert model.fit(learner="ols", folds=6).cov_type == "cluster"
    options = {"learner": "ols", "folds": 10, "cov_type": "HC1"}
    plain = orthoreg.plr(PLAIN, data).fit(**options)
    assert_allclose(model.fit(**options).bse, plain.bse)


def test_repeats_move_the_blocks_of_time(series):
    res = orthoreg.plr(PLAIN, series).fit(learner="ols", cov_type="HAC", n_rep=3)
    assert "over 3 splits" in str(res.summary())
    assert res._fit.sections["splits"].frame["std"].item() > 0
