import io
import lzma
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning
from orthoreg.simulation.staggered import staggered_data, states_data

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
PLAIN, FULL = "y ~ treat(law)", "y ~ treat(law) + nuisance(x1, x2, x3)"
ONE = "y ~ treat(law) + nuisance(x1)"
TEXTBOOK = {"learner": "ols", "folds": 1}
WAYS = "event", "cohort", "period", "cell"


def did(formula, data, **options):
    return orthoreg.did(formula, data, **({"panel": ("unit", "year")} | options))


def adoption(data):
    return data["year"].where(data["law"] == 1).groupby(data["unit"]).transform("min")


@pytest.fixture(scope="module")
def data():
    """Trends are parallel, even without the controls."""
    frame = staggered_data(300)
    noise = np.random.default_rng(1).normal(size=len(frame))
    y = frame["x1"] + 0.3 * frame["year"] + frame["effect"] + noise
    return frame.assign(y=y, region=frame["unit"] % 40, w=1.0 + frame["unit"] % 3)


@pytest.fixture(scope="module")
def res(data):
    return did(FULL, data).fit(learner="lasso")


def by_hand(data, control, controls=(), weights=None):
    """Estimate each cell from its own two periods, as Sant'Anna and Zhao do."""
    data = data.assign(g=adoption(data).fillna(np.inf), w=data.get(weights, 1.0))
    rows = {year: part.set_index("unit") for year, part in data.groupby("year")}
    cells = {}
    for g in sorted(set(data["g"]) - {np.inf}):
        for t in sorted(set(rows) - {g - 1}):
            base = rows[g - 1].assign(change=rows[t]["y"] - rows[g - 1]["y"])
            later = base["g"] > (max(t, g) if control == "not_yet" else 9999)
            base = base[(base["g"] == g) | later].dropna(subset="change")
            on, w = base["g"] == g, base["w"]
            if on.all() or not on.any():
                continue
            x = base[list(controls)].assign(one=1.0)
            fit = sm.WLS(base["change"][~on], x[~on], w[~on]).fit()
            logit = sm.GLM(1.0 * on, x, sm.families.Binomial(), var_weights=w).fit()
            left, odds = base["change"] - fit.predict(x), np.exp(x @ logit.params)
            means = [np.average(left, weights=v) for v in (w * on, w * odds * ~on)]
            cells[f"cell[{g:.0f}, {t}]"] = means[0] - means[1]
    return pd.Series(cells)


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
def test_the_minimum_wage_study_equals_csdid():
    frame = pd.read_csv(SHARED / "mpdta.csv.gz")
    frame["law"] = frame["first.treat"].between(1, frame["year"])
    options = {"panel": ("countyreal", "year"), "control": "never"}
    res = did("lemp ~ treat(law) + nuisance(lpop)", frame, **options).fit(**TEXTBOOK)
    ours = pd.concat([res.aggregate(by).summary_frame() for by in WAYS])
    ours.loc["simple"] = res.summary_frame().iloc[0]
    theirs = pd.read_csv(SHARED / "mpdta_csdid.csv")
    theirs = theirs[~(theirs["time"] < theirs["group"].fillna(0))]
    names = {
        "att_gt": "cell[{group:.0f}, {time:.0f}]",
        "simple": "simple",
        "calendar": "period[{time:.0f}]",
        "group": "cohort[{group:.0f}]",
        "event": "event[{time:.0f}]",
    }
    ours = ours.loc[[names[x["kind"]].format(**x) for x in theirs.to_dict("records")]]
    assert len(ours) == 19
    np.testing.assert_allclose(ours["coef"], theirs["est"], atol=1e-6)
    np.testing.assert_allclose(ours["std_err"], theirs["se"], rtol=0.03)
    plain = did("lemp ~ treat(law)", frame, **options).fit()
    assert plain.params.iloc[0] == pytest.approx(-0.0400, abs=5e-5)


@pytest.mark.parametrize("control", ["never", "not_yet"])
def test_cells_equal_the_textbook_with_gaps_weights_and_moving_controls(data, control):
    rng = np.random.default_rng(0)
    frame = data.assign(x2=data["x2"] + rng.normal(size=len(data)))
    # No row goes in the year of adoption, so that every date stays known.
    keep = (rng.random(len(frame)) > 0.1) | (frame["year"] == adoption(frame))
    frame = frame[keep]
    dated = frame[frame["year"] == adoption(frame) - 1]["unit"]
    frame = frame[adoption(frame).isna() | frame["unit"].isin(dated)]
    model = did(
        FULL, frame.sample(frac=1, random_state=0), control=control, weights="w"
    )
    ours = model.fit(**TEXTBOOK).aggregate("cell").params
    expected = by_hand(frame, control, ["x1", "x2", "x3"], "w")
    pd.testing.assert_series_equal(ours, expected, atol=1e-6)


def test_without_never_treated_units_the_last_cohort_is_the_comparison(data):
    frame = data[adoption(data).notna()]
    res = did(PLAIN, frame).fit()
    expected = by_hand(frame, "not_yet")
    pd.testing.assert_series_equal(res.aggregate("cell").params, expected)
    left = (frame["year"] == 2005).sum()
    assert f"{left} of the {frame['law'].sum()} treated rows, in 2005" in str(res.notes)


def test_errors_equal_those_from_differentiating_in_each_clusters_weight(data):
    """The derivative includes the cohorts' shares, the regression and the logit."""
    frame = data[(data["unit"] < 40) & (data["year"] > 2002)]
    frame = frame.assign(law=1 * (frame["year"] >= 2004 + frame["unit"] // 10 % 3))
    frame = frame.assign(region=frame["unit"] % 10, w=1.0)

    def fit(rows):
        model = did(ONE, rows, weights="w", cluster="region")
        return model.fit(**TEXTBOOK, cov_kwds={"use_correction": False})

    base, slopes = fit(frame), []
    for _, rows in frame.groupby("region"):
        moved = fit(frame.assign(w=1 + 1e-6 * frame.index.isin(rows.index)))
        slopes.append((moved.params.iloc[0] - base.params.iloc[0]) / 1e-6)
    assert base.bse.iloc[0] == pytest.approx(np.linalg.norm(slopes), rel=1e-4)


def test_two_groups_and_two_periods_give_welchs_error_and_the_jackknife(data):
    frame = data[data["year"].isin([2002, 2003])]
    wide = frame.pivot(index="unit", columns="year", values=["y", "law"])
    change, on = wide["y"].diff(axis=1)[2003], wide["law"][2003] == 1
    res, test = (
        did(PLAIN, frame).fit(),
        stats.ttest_ind(change[on], change[~on], equal_var=False),
    )
    assert res.tvalues.iloc[0] == pytest.approx(test.statistic)
    assert res.df_resid_inference == pytest.approx(test.df, rel=0.25)
    hc3 = sm.OLS(change, sm.add_constant(1.0 * on)).fit(cov_type="HC3").bse.iloc[1]
    assert did(PLAIN, frame).fit(cov_type="CR3").bse.iloc[0] == pytest.approx(hc3)
    with pytest.raises(OrthoregError, match="no pre-trend to test"):
        res.test_pretrends()


def test_the_default_removes_a_curved_trend_that_least_squares_leaves():
    frame = staggered_data(2000)
    truth, model = frame["effect"][frame["law"] == 1].mean(), did(FULL, frame)
    res = model.fit()
    assert abs(res.params.iloc[0] - truth) < 2.5 * res.bse.iloc[0] < 0.2
    with pytest.warns(OrthoregWarning, match="Trends differ before adoption"):
        assert model.fit(**TEXTBOOK).params.iloc[0] > truth + 0.2


def test_gaps_do_not_tilt_the_mean_towards_short_exposures():
    frame = staggered_data(6000)
    frame = frame.assign(y=4 * frame["effect"], law=frame["law"] == 1)
    res = did(PLAIN, frame.sample(frac=0.7, random_state=0)).fit()
    assert res.params.iloc[0] == pytest.approx(
        frame["y"][frame["law"]].mean(), abs=0.04
    )
    assert "hides the date of adoption" in str(res.notes)


def test_one_treated_state_gets_an_error_of_the_right_size():
    fits = [did(ONE, states_data("one state", s)).fit(learner="ols") for s in range(16)]
    first = [fit.aggregate("event").summary_frame().loc["event[0]"] for fit in fits]
    # One step of the AR(1) noise has a variance of 2 / 1.8.
    assert np.mean([row["std_err"] for row in first]) == pytest.approx(1.08, rel=0.12)
    assert "rests on one treated cluster" in str(fits[0].notes)


def test_a_noisier_treated_state_gets_a_wider_interval():
    frame = states_data("one state", 0)
    noisy = frame["y"] + 5 * (frame["unit"] == 0) * (-1.0) ** frame["year"]
    calm, wild = (did(PLAIN, frame.assign(y=y)).fit() for y in (frame["y"], noisy))
    assert wild.bse.iloc[0] > 2 * calm.bse.iloc[0]


def test_the_same_panel_in_other_forms_gives_the_same_fit(data, res):
    years = pd.to_datetime(data["year"].astype(str))
    early = data[data["unit"] < 9].assign(law=1, unit=data["unit"] - 9).dropna()
    forms = [
        data.sample(frac=1, random_state=0),
        data.assign(year=years, law=data["law"] == 1),
        data.assign(year=years.dt.to_period("Y")),
        data.assign(x1=data["x1"] + data["law"] * data["y"]),  # moved by the law
        pd.concat([early, data], ignore_index=True),
    ]
    for form in forms:
        other = did(FULL, form).fit(learner="lasso")
        np.testing.assert_allclose([other.params, other.bse], [res.params, res.bse])
    assert "left out" in str(other.notes)
    assert other.nobs == len(data)


def monthly(year):
    return pd.date_range("2019-12-31", periods=12, freq="ME")[year - year.min()]


def weekdaily(year):
    return pd.bdate_range("2020-01-02", periods=12)[year - year.min()]


@pytest.mark.parametrize("clock", [np.asarray, monthly, weekdaily])
def test_event_time_counts_a_period_that_no_unit_has(data, clock):
    first = adoption(data).min()
    one = data[~(adoption(data) > first)].assign(year=lambda x: clock(x["year"]))
    whole = did(PLAIN, one).fit()
    holed = did(PLAIN, one[data["year"][one.index] != first + 1]).fit()
    expected = whole.aggregate("event").params.drop("event[1]")
    pd.testing.assert_series_equal(holed.aggregate("event").params, expected)
    assert "absent periods too" in " ".join(holed.notes)
    assert "skips" not in " ".join(whole.notes)


def test_months_coded_as_numbers_are_consecutive(data):
    months = monthly(data["year"])
    coded = did(PLAIN, data.assign(year=100 * months.year + months.month)).fit()
    expected = did(PLAIN, data).fit().aggregate("event").params
    pd.testing.assert_series_equal(coded.aggregate("event").params, expected)
    assert "only the times in the data" in " ".join(coded.notes)


def test_labels_the_wrong_way_round_get_a_remedy_that_works(data):
    named = data.assign(status=np.where(data["law"], "after", "before"))
    with pytest.raises(OrthoregError, match=r"treat\(status == 'after'\)"):
        did("y ~ treat(status)", named)
    fixed = did("y ~ treat(status == 'after')", named).fit()
    assert fixed.params.iloc[0] == pytest.approx(did(PLAIN, data).fit().params["law"])


def test_a_date_of_zero_for_never_is_warned_of(data):
    dated = data.assign(date=adoption(data).fillna(0))
    with pytest.warns(OrthoregWarning, match="stands for never"):
        did("y ~ treat(year >= date)", dated).fit()


def test_folds_keep_units_whole_and_can_be_given_by_row(data, res):
    assert (res.folds.groupby(data["unit"]).nunique() == 1).all()
    again = did(FULL, data).fit(learner="lasso", folds=res.folds)
    np.testing.assert_allclose(again.params, res.params)


def test_groups_equal_cluster_and_three_clusters_still_cross_fit(data):
    named = did(FULL, data, cluster="region").fit(learner="ols")
    given = did(FULL, data).fit(learner="ols", cov_kwds={"groups": data["region"]})
    np.testing.assert_allclose(given.bse, named.bse)
    few = did(FULL, data.assign(c=data["unit"] % 3), cluster="c").fit(learner="ols")
    assert few.df_resid_inference == 2
    assert few.folds.nunique() == 5


def test_aggregates_rise_and_add_up(data, res):
    events = res.aggregate("event")
    assert list(events.params.index) == [
        f"event[{k}]" for k in (-5, -4, -3, -2, 0, 1, 2)
    ]
    rows = (data["year"] - adoption(data))[data["law"] == 1].value_counts().sort_index()
    assert res.params.iloc[0] == pytest.approx(
        np.average(events.params.iloc[4:], weights=rows)
    )
    band, own = events.simultaneous_conf_int(), events.conf_int()
    assert (band["lower"] < own[0]).all()
    ends = events.conf_int(float(events.pvalues.iloc[0])).iloc[0]
    assert ends.abs().min() == pytest.approx(0, abs=1e-9)
    assert events.t_test("event[1] = event[0]").effect[0] == pytest.approx(0.5, abs=0.4)


def test_repeats_and_compare_learners(data):
    model = did(FULL, data)
    table = model.compare_learners(["ols", "lasso"], n_rep=2)
    assert table.loc["ols", "coef"] == model.fit(learner="ols", n_rep=2).params.iloc[0]


def test_the_summary_counts_units_and_periods(res):
    text = " ".join(str(res.summary()).split())
    for fact in ("Observations: 1800", "Units: 300", "Periods: 6", "clustered by unit"):
        assert fact in text


@pytest.mark.parametrize("remove_data", [False, True])
def test_saved_results_aggregate_test_and_plot(res, remove_data):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    res.save(file := io.BytesIO(), remove_data)
    loaded = sm.load(io.BytesIO(file.getvalue()))
    for by in WAYS:
        assert str(loaded.aggregate(by).summary()) == str(res.aggregate(by).summary())
    assert loaded.test_pretrends().pvalue == res.test_pretrends().pvalue
    (axes,) = (figure := loaded.plot_event_study()).axes
    shown = axes.containers[0].lines[0]
    assert list(shown.get_xdata()) == [-5, -4, -3, -2, 0, 1, 2]
    np.testing.assert_allclose(list(shown.get_ydata()), res.aggregate("event").params)
    pyplot.close(figure)


@pytest.mark.parametrize(
    "member",
    ["resid", "predict", "effect", "scenario", "plot_diagnostics"],
)
def test_members_of_a_regression_are_not_offered(res, member):
    assert member not in dir(res)
    with pytest.raises(OrthoregError, match=r"See aggregate\(\)"):
        getattr(res, member)


def test_a_cohort_without_counterparts_is_warned_of(data):
    frame = data.assign(x1=data["x1"] + 9 * (adoption(data) == 2003))
    with warnings.catch_warnings(action="ignore"):
        res = did(FULL, frame).fit(learner="lasso")
    assert "adopt in 2003 have few counterparts" in str(res.warnings)


BAD_PANELS = {
    "switches off again for unit 4, 7": lambda d: d.assign(
        law=d["law"].mask(d["unit"].isin([4, 7]) & (d["year"] == 2001), 1)
    ),
    "unit 1 has several": lambda d: pd.concat([d, d.iloc[[7]]]),
    "no comparison group for unit 0, 1": lambda d: d.assign(law=d["year"] > 2002),
    "also has 2003": lambda d: d.assign(law=adoption(d).fillna(0)),
    "always 1 for unit 0, 2": lambda d: d.assign(law=d["unit"] % 2 == 0),
    "no unit adopts": lambda d: d.assign(law=0),
    "8 usable units": lambda d: d[d["unit"] < 8].assign(
        law=d["year"] > 2000 + d["unit"]
    ),
}


@pytest.mark.parametrize("message", BAD_PANELS)
def test_bad_panels_are_refused(data, message):
    with pytest.raises(OrthoregError, match=message):
        did(PLAIN, BAD_PANELS[message](data)).fit()


@pytest.mark.parametrize(
    ("more", "model", "fit", "message"),
    [
        ("+ absorb(unit)", {}, {}, "absorb"),
        ("+ instrument(x1)", {}, {}, "instrument"),
        (":x1", {}, {}, "one treatment"),
        ("", {"panel": None}, {}, "needs the unit and the time"),
        ("", {"control": "all"}, {}, "not_yet"),
        ("", {"controls": "never"}, {}, "Did you mean control"),
        ("", {"cluster": "year"}, {}, "year changes for unit"),
        ("", {"cluster": ["region", "unit"]}, {"cov_type": "CR3"}, "one way"),
        ("", {}, {"cov_type": "HAC"}, "cov_type='HAC'"),
        ("", {}, {"folds": "year"}, "folds split the rows of unit"),
        ("", {}, {"folds": 0}, "folds must be"),
        ("", {}, {"moment": "stein"}, "stein"),
    ],
)
def test_unsupported_options_are_refused(data, more, model, fit, message):
    with pytest.raises(OrthoregError, match=message):
        did(PLAIN + more, data, **model).fit(**fit)


def test_a_file_of_format_2_keeps_its_intervals_and_its_test():
    path = Path(__file__).parents[1] / "saved" / "format-2" / "did.pickle.xz"
    with lzma.open(path) as file:
        res = sm.load(io.BytesIO(file.read()))
    assert res.test_pretrends().pvalue == pytest.approx(0.3623944441)
    ends = [x.conf_int().iloc[0, 1] for x in (res, *map(res.aggregate, WAYS))]
    written = [0.0581493950, 0.0842501238, 0.1249654842, 0.1388843168, 0.1934462255]
    np.testing.assert_allclose(ends, written, rtol=1e-8)
