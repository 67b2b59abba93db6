"""did as it is practised: surveys, anticipation, counts, windows and drift."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from designs import NEVER, panel, survey, with_gaps
from r_did import CASES, unbalanced

from orthoreg import (
    DataError,
    IdentificationError,
    OrthoregError,
    OrthoregWarning,
    did,
    table,
)

PANEL, TEXTBOOK = ("unit", "year"), {"learner": "ols", "folds": 1}
FULL = "y ~ treat(law) + nuisance(x1, x2)"
R = json.loads((Path(__file__).parent / "r_did.json").read_text())


def fit(frame, formula="y ~ treat(law)", **options):
    return did(formula, frame, panel=PANEL, **options).fit()


@pytest.fixture(scope="module")
def people():
    return survey(size=12)


@pytest.fixture(scope="module")
def states():
    return panel(size=1)


@pytest.fixture(scope="module")
def res(states):
    return fit(states.assign(y=states["effect"] + np.sin(states.index**2)))


@pytest.mark.parametrize("name", R)
def test_the_textbook_agrees_with_rs_did(name):
    draw, options = CASES.get(name, (unbalanced, {"control": "never"}))
    res = did(FULL, draw(), panel=PANEL, **options).fit(**TEXTBOOK)
    found = [x.summary_frame() for x in (res, *map(res.aggregate, ("cell", "event")))]
    if name == "window":
        events = res.aggregate("event", window=(-2, 2), balanced=True).summary_frame()
        found.append(events.rename(index="balanced {}".format))
    found = pd.concat(found).loc[list(R[name])]
    estimates, errors = np.transpose(list(R[name].values()))
    np.testing.assert_allclose(found["coef"], estimates, atol=1e-6)
    np.testing.assert_allclose(found["std_err"], errors, rtol=0.03)


@pytest.mark.slow
def test_a_survey_learns_trends_that_lines_miss():
    frame = survey(size=120, shock=0.0)
    frame["y"] += 0.3 * frame["year"] * frame["x1"] ** 2
    frame = frame[(frame["first"] == NEVER) | (frame["x1"].abs() < 1)]
    model, truth = (
        did(FULL, frame, panel=PANEL),
        frame.query("law == 1")["effect"].mean(),
    )
    res = model.fit()
    with pytest.warns(OrthoregWarning, match="Trends differ"):
        lines = model.fit(learner="lasso")
    assert abs(res.params["law"] - truth) < 2.5 * res.bse["law"] < 0.2
    assert abs(lines.params["law"] - truth) > 0.3
    assert res.nobs == len(frame) and res.folds.index.equals(frame.index)
    assert (res.folds.groupby(frame["unit"]).nunique() == 1).all()


def test_a_states_growing_sample_is_no_effect(people):
    level = 20.0 * (people["unit"] % 2)
    frame = people.assign(y=people["effect"] + level + 0.1 * np.sin(people.index**2))
    lost = (level > 0) & (frame["law"] == 1) & (frame.index % 3 > 0)
    frame = frame[~lost]
    assert fit(frame).params["law"] == pytest.approx(1.32, abs=0.05)


def test_a_surveys_labels_dates_and_frequencies(people):
    frame = people.assign(region=people["unit"] % 3, n=1 + people.index % 3)
    formula = "y ~ treat(law) + nuisance(x1, C(unit), C(region))"
    plain = did("y ~ treat(law) + nuisance(x1, C(region))", frame, panel=PANEL)
    named = did(formula, frame, panel=PANEL).fit(**TEXTBOOK)
    np.testing.assert_allclose(named.params, plain.fit(**TEXTBOOK).params)
    dots = fit(
        frame[[*PANEL, "y", "law", "x1", "first"]], "y ~ treat(law) + nuisance(...)"
    )
    assert dots.control_names == ["x1"]
    counted = did(FULL, frame, panel=PANEL, freq_weights="n").fit(**TEXTBOOK)
    repeated = frame.loc[frame.index.repeat(frame["n"])]
    repeated = did(FULL, repeated, panel=PANEL).fit(**TEXTBOOK)
    pd.testing.assert_frame_equal(counted.summary_frame(), repeated.summary_frame())
    assert counted.nobs == repeated.nobs


def test_a_surveys_clusters_may_be_coarser_and_not_finer(people):
    frame = people.assign(pair=people["unit"] // 2, home=people.index // 2)
    model = did("y ~ treat(law)", frame, panel=PANEL)
    paired = fit(frame, cluster="pair")
    np.testing.assert_allclose(paired.bse, model.fit(cov_kwds={"groups": "pair"}).bse)
    assert table(paired).as_frame().loc["Clusters"].item() == "25"
    with pytest.raises(DataError, match="clustered by home would be too small"):
        fit(frame, cluster="home")
    with pytest.raises(DataError, match="law differs where unit is"):
        fit(frame.assign(law=frame["law"] * frame["x3"]))


def test_a_bad_merge_is_no_survey(states):
    twice = pd.concat([states, states.assign(x1=0.0)], ignore_index=True)
    twice.loc[0, "y"] += 1
    with pytest.raises(DataError, match="they are copies"):
        fit(twice, FULL)
    revised = pd.concat([states, states[states["year"] < 2].assign(y=0.0)])
    with pytest.raises(DataError, match="only some periods repeat"):
        fit(revised)


def test_anticipation_moves_the_base_and_counts_for_nothing():
    frame = panel(size=4, anticipation=1)
    frame["y"] = frame["effect"] + 0.01 * np.sin(frame.index**2)
    res = fit(frame, anticipation=1)
    events = res.aggregate("event").params
    assert res.params["law"] == pytest.approx(
        frame.query("law == 1")["effect"].mean(), 0.01
    )
    assert events["event[-1]"] == pytest.approx(0.5, 0.01) and "event[-2]" not in events
    assert res.test_pretrends().pvalue > 0.01 and res.breakdown() > 20
    early = fit(frame, anticipation=3)
    assert "no period before anticipation 320 40" in " ".join(
        str(early.summary()).split()
    )
    with pytest.raises(IdentificationError, match="anticipation=5"):
        fit(frame, anticipation=5)
    with pytest.raises(OrthoregError, match="count of periods"):
        fit(frame, anticipation=-1)


@pytest.mark.parametrize("kind", ["years", "dates"])
def test_uneven_waves_count_time_and_not_waves(kind):
    frame = panel(size=1, periods=(0, 3, 7, 14, 17), dates=(7,))
    frame["y"] = frame["effect"] + 0.01 * np.sin(frame.index**2)
    if kind == "dates":
        frame["year"] = [
            pd.Timestamp("2020-01") + pd.DateOffset(months=x) for x in frame["year"]
        ]
    events = fit(frame).aggregate("event").params
    assert list(events.index) == [f"event[{k}]" for k in (-7, 0, 7, 10)]
    np.testing.assert_allclose(events, [0, 1, 2.4, 3], atol=0.02)


def test_the_summary_accounts_for_every_row_and_unit():
    frame = with_gaps(panel(size=4), share=0.2).copy()
    frame.loc[frame["unit"] == 7, "y"] = np.nan
    frame.loc[frame["unit"] == 199, "law"] = 1
    frame.loc[frame.index[5], "year"] = 77
    res = fit(frame, subset=frame["unit"] > 0)
    counts = res._fit.sections["left_out"].frame
    given = frame[frame["unit"] > 0]
    assert counts.loc["In all"].tolist() == [len(given), 199]
    assert counts.loc["Left out: missing values"].tolist() == [
        given["y"].isna().sum(),
        1,
    ]
    assert len(counts) >= 7 and "Left out: no row in the base period" in str(
        res.summary()
    )


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_counts_agree_with_a_saturated_poisson_regression():
    frame = panel(size=4, periods=range(6), dates=(2, 4))
    frame["count"] += frame.groupby("unit")["count"].transform("sum").eq(0) * 1
    res = fit(
        frame, "count ~ treat(law)", family="poisson", control="never", weights="w"
    )
    own = (frame["first"] < NEVER) & (frame["year"] != frame["first"] - 1)
    labels = (
        "cell[" + frame["first"].astype(str) + ", " + frame["year"].astype(str) + "]"
    )
    frame["cell"] = labels.where(own, "base")
    formula = "count ~ C(cell) + C(unit) + C(year)"
    family = sm.families.Poisson()
    glm = smf.glm(formula, frame, family=family, var_weights=frame["w"])
    glm = glm.fit(
        tol=1e-12,
        cov_type="cluster",
        cov_kwds={"groups": frame["unit"], "use_correction": False},
    )
    cells = res.aggregate("cell")
    names = [f"C(cell)[T.{name}]" for name in cells.params.index]
    np.testing.assert_allclose(cells.params, glm.params[names], atol=1e-7)
    np.testing.assert_allclose(cells.bse, glm.bse[names], rtol=0.15)
    treated = frame[frame["law"] == 1]
    expected = glm.predict(treated.assign(cell="base"))
    ratio = treated["w"] @ treated["count"] / (treated["w"] @ expected)
    assert res.params["law"] == pytest.approx(np.log(ratio), abs=1e-7)


def test_a_cell_of_zeros_stays_in_the_total():
    frame = panel(size=2, periods=range(5), dates=(3,))
    frame.loc[(frame["law"] == 1) & (frame["year"] == 3), "count"] = 0
    res = fit(frame, "count ~ treat(law)", family="Poisson")
    totals = frame.groupby(["first", "year"])["count"].sum().unstack().to_numpy()
    expected = totals[0, 2] * totals[1, 3:].sum() / totals[1, 2]
    assert res.params["law"] == pytest.approx(np.log(totals[0, 4] / expected))
    events = res.aggregate("event")
    assert events.params.isna().tolist() == [False, False, True, False]
    assert np.isfinite(res.sensitivity(1).to_numpy()).all() and "NaN" in str(
        events.summary()
    )


def test_counts_with_controls_follow_their_own_proportions():
    frame = panel(size=40, periods=range(6))
    mean = 20 * np.exp(
        0.1 * frame["year"] * np.abs(frame["x1"] + 0.5) + 0.3 * frame["law"]
    )
    frame["count"] = np.random.default_rng(0).poisson(mean)
    res = fit(frame, "count ~ treat(law) + nuisance(x1)", family="poisson")
    with pytest.warns(OrthoregWarning, match="Trends differ"):
        plain = fit(frame, "count ~ treat(law)", family="poisson")
    assert (
        abs(res.params["law"] - 0.3) < 2.5 * res.bse["law"] < plain.params["law"] - 0.3
    )


def test_counts_that_are_refused(states, people):
    with pytest.raises(DataError, match="y is negative in"):
        fit(states, family="poisson")
    with pytest.raises(OrthoregError, match='family="poisson" or none'):
        fit(states, family="binomial")
    with pytest.raises(DataError, match="no finite value"):
        fit(states.assign(y=states["count"] * (1 - states["law"])), family="poisson")
    counted = people.assign(y=people["y"].abs().round())
    with pytest.raises(OrthoregError, match="and not x1, x2"):
        fit(counted, FULL, family="poisson")
    assert fit(counted, family="poisson").nobs == len(people)


def test_a_window_and_a_balanced_one(res, states):
    every, some = res.aggregate("event"), res.aggregate("event", window=(-2, 1))
    names = ["event[-2]", "event[0]", "event[1]"]
    pd.testing.assert_frame_equal(
        some.summary_frame(), every.summary_frame().loc[names]
    )
    balanced = res.aggregate("event", window=(-4, 3), balanced=True)
    cells = res.aggregate("cell").params.filter(like="[4,")
    np.testing.assert_allclose(balanced.params, cells)
    loaded = pickle.loads(pickle.dumps(res))
    again = loaded.aggregate("event", window=(-4, 3), balanced=True)
    assert str(again.summary()) == str(balanced.summary())
    with pytest.raises(OrthoregError, match="needs the rows"):
        loaded.aggregate("event", window=(-3, 3), balanced=True)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"window": (8, 9)}, "holds no period"),
        ({"window": (-1, -1)}, "holds no period"),
        ({"window": (2, 1)}, "first and the last"),
        ({"balanced": True}, "needs one"),
        ({"window": (-5, 4), "balanced": True}, "No cohort is seen throughout"),
        ({"window": (0, 1), "by": "cohort"}, "are for aggregate"),
    ],
)
def test_windows_that_are_refused(res, options, text):
    with pytest.raises(OrthoregError, match=text):
        res.aggregate(**{"by": "event"} | options)


def test_plots_follow_the_window_and_the_breakdown(res):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    some = res.aggregate("event", window=(-3, 1), balanced=True)
    for figure in (
        some.plot_event_study(),
        res.plot_event_study(window=(-3, 1), balanced=True),
    ):
        shown = figure.axes[0].containers[0].lines[0]
        assert list(shown.get_xdata()) == [-3, -2, 0, 1]
        np.testing.assert_allclose(list(shown.get_ydata()), some.params)
    marked = res.plot_sensitivity().axes[0].lines[-1]
    assert marked.get_xdata()[0] == res.breakdown()
    pyplot.close("all")


def test_sensitivity_starts_from_the_usual_interval(res):
    found, least = res.sensitivity([0, 0.5, 1]), res.breakdown()
    np.testing.assert_allclose(found.loc[0], res.conf_int().iloc[0])
    assert (
        found["ci_lower"].is_monotonic_decreasing and found.attrs["breakdown"] == least
    )
    assert res.sensitivity(least)["ci_lower"].item() == pytest.approx(0, abs=1e-8)
    assert res.breakdown(leads=1) >= least > res.breakdown(0.5)
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(res)).sensitivity([0, 0.5, 1]), found
    )
    for wrong in (-1, [], "1", np.nan):
        with pytest.raises(OrthoregError, match="m must be"):
            res.sensitivity(wrong)
    with pytest.raises(OrthoregError, match="Ask the fit"):
        res.aggregate("event").sensitivity(1)


@pytest.mark.filterwarnings("ignore:Trends differ")
@pytest.mark.parametrize("options", [{}, {"anticipation": 1}])
@pytest.mark.parametrize("periods", [range(8), (0, 1, 3, 4, 5, 9)])
def test_a_steady_drift_is_just_within_the_bound(periods, options):
    frame = panel(size=1, periods=periods, dates=(5,))
    drift = 0.1 * frame["year"] * (frame["first"] < NEVER)
    frame["y"] = frame["law"] + drift + 1e-5 * np.sin(frame.index**2)
    res = fit(frame, control="never", **options)
    low, high = res.sensitivity(1).iloc[0]
    assert low == pytest.approx(1, abs=1e-3)
    assert high - res.params["law"] == pytest.approx(res.params["law"] - 1, abs=1e-3)


def test_idle_controls_do_not_bias_sparse_counts():
    gaps = []
    for seed in range(5):
        frame = panel(seed, 60, 1, rate=0.5).assign(region=lambda x: x["unit"] % 4)
        each = ("", " + nuisance(C(region))")
        fits = [fit(frame, f"count ~ treat(law){x}", family="poisson") for x in each]
        gaps.append(fits[1].params["law"] - fits[0].params["law"])
    assert abs(np.mean(gaps)) < 0.1


def test_a_cohort_with_no_events_in_its_base_is_warned_of():
    frame = panel(size=2)
    frame.loc[(frame["first"] == 5) & (frame["year"] == 4), "count"] = 0
    with pytest.warns(OrthoregWarning, match=r"No events are expected in cell\[5, 5\]"):
        fit(frame, "count ~ treat(law)", family="poisson")


def test_a_large_state_borrows_the_noise_of_its_own_size():
    rng, sizes = np.random.default_rng(0), np.geomspace(1e4, 10, 50)
    frame = panel(size=1, periods=range(4))
    frame["law"] = (frame["unit"] == 0) & (frame["year"] == 3)
    frame["count"] = rng.poisson(sizes[frame["unit"]])
    res = fit(frame, "count ~ treat(law)", family="poisson")
    assert res.bse.item() == pytest.approx(np.sqrt(2 / 1e4 + 2 / sizes[1:].sum()), 0.5)


def test_frequencies_and_zero_weights_are_accounted_for(states):
    frame = states.assign(n=1 + states["unit"] % 3, w=1.0 * (states["unit"] != 4))
    frame.loc[frame["unit"] == 2, "y"] = np.nan
    counts = fit(frame, freq_weights="n", weights="w")._fit.sections["left_out"].frame
    assert counts.loc["In all"].tolist() == [frame["n"].sum(), frame["n"].sum() // 8]
    assert counts.iloc[0].tolist() == [40, 5]


def test_anticipation_between_distant_waves_says_that_it_is_idle():
    res = fit(panel(size=1, periods=(0, 5, 10, 12), dates=(10,)), anticipation=1)
    assert "changes nothing" in " ".join(res.notes)
    assert "event[-5] is 0" in res.aggregate("event").notes[0]
