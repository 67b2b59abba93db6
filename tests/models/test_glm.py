"""plr with a family, against statsmodels, pyfixest and known effects."""

import io
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import orthoreg
from orthoreg import DataError, IdentificationError, OrthoregError, OrthoregWarning, plr
from orthoreg.models.glm import model as glm
from orthoreg.simulation import families as study

F, LINKS = sm.families, sm.families.links
TEXTBOOK = {"learner": "ols", "folds": 1}
COUNTS = "count ~ treat(d) + nuisance(x, z)"
TRADE = Path(__file__).resolve().parents[3] / "shared" / "data" / "trade.csv.gz"


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(0), 1200
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "d"])
    frame["d"] += 0.5 * frame.x
    frame[["b", "k"]] = 1 * (rng.random((n, 2)) < 0.35)
    frame["g"], frame["week"] = rng.integers(0, [8, 40], (n, 2)).T
    frame["shop"], frame["w"] = rng.integers([0, 1], [35, 4], (n, 2)).T
    frame["arm"], frame["size"] = rng.choice(list("abc"), n), rng.uniform(1, 3, n)
    index = 0.4 * frame.d - 0.5 * frame.b + 0.5 * frame.x + 0.05 * frame.g
    frame["count"] = rng.poisson(np.exp(index))
    frame["yes"] = 1 * (rng.random(n) < expit(index))
    frame["share"] = rng.binomial(5, expit(index)) / 5
    frame["amount"] = rng.gamma(2, np.exp(0.3 * index) / 2)
    return frame


@pytest.mark.parametrize(
    ("outcome", "family"),
    [
        ("count", F.Poisson()),
        ("amount", F.Poisson()),
        ("yes", F.Binomial()),
        ("share", F.Binomial()),
        ("yes", F.Binomial(LINKS.Probit())),
        ("count", F.NegativeBinomial(alpha=0.5)),
        ("amount", F.Gamma(LINKS.Log())),
        ("amount", F.Gamma()),
        ("amount", F.Gaussian(LINKS.Log())),
    ],
)
@pytest.mark.filterwarnings("ignore:The InversePower link")
def test_one_fold_is_statsmodels_glm(rows, outcome, family):
    formula = f"{outcome} ~ treat(d, b) + nuisance(x, z) + absorb(g)"
    ours = plr(formula, rows, family=family).fit(**TEXTBOOK, cov_type="HC0")
    theirs = smf.glm(f"{outcome} ~ d + b + x + z + C(g)", rows, family=family)
    theirs = theirs.fit(cov_type="HC0", tol=1e-12)
    np.testing.assert_allclose(ours.params, theirs.params[["d", "b"]], atol=1e-6)
    np.testing.assert_allclose(ours.bse, theirs.bse[["d", "b"]], rtol=1e-5)
    loaded = pickle.loads(pickle.dumps(ours))
    for means in (
        loaded.predict(rows),
        loaded.fittedvalues,
        rows[outcome] - ours.resid,
    ):
        np.testing.assert_allclose(means, theirs.fittedvalues, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dummy": True},
        {"method": "eyex"},
        {"method": "dyex"},
        {"method": "eydx", "dummy": True},
    ],
)
@pytest.mark.parametrize(
    ("outcome", "family", "peer"),
    [
        ("count", "poisson", smf.poisson),
        ("yes", "binomial", smf.logit),
        ("yes", F.Binomial(LINKS.Probit()), smf.probit),
    ],
)
def test_marginal_effects_are_statsmodels(rows, outcome, family, peer, options):
    model = plr(f"{outcome} ~ treat(d, b) + nuisance(x, z)", rows, family=family)
    results = model.fit(**TEXTBOOK, cov_type="HC0")
    results.remove_data()
    ours = results.get_margeff(**options)
    theirs = peer(f"{outcome} ~ d + b + x + z", rows).fit(disp=0, cov_type="HC0")
    theirs = theirs.get_margeff(**options)
    pd.testing.assert_frame_equal(ours.summary_frame(), theirs.summary_frame()[:2])
    assert ours.summary_frame().columns[0] in str(ours.summary())


def test_a_level_is_compared_with_the_reference_level(rows):
    model = plr("yes ~ treat(arm) + nuisance(x)", rows, family="binomial")
    theirs = smf.logit("yes ~ arm + x", rows).fit(disp=0)
    a, b, c = (theirs.predict(rows.assign(arm=arm)).mean() for arm in "abc")
    found = model.fit(**TEXTBOOK).get_margeff(dummy=True).margeff
    np.testing.assert_allclose(found, [b - a, c - a], atol=1e-8)


def test_offsets_weights_and_clusters_are_pyfixests(rows):
    pyfixest = pytest.importorskip("pyfixest")
    formula = "count ~ treat(d) + nuisance(x) + absorb(g, shop)"
    options = {"family": "poisson", "cluster": ["week", "shop"]}
    ours = plr(formula, rows, **options).fit(**TEXTBOOK)
    theirs = pyfixest.fepois("count ~ d + x | g + shop", rows, {"CRV1": "week+shop"})
    assert ours.params["d"] == pytest.approx(theirs.coef()["d"], abs=1e-6)
    assert ours.bse["d"] == pytest.approx(theirs.se()["d"], rel=0.02)
    # A count with an exposure is a rate with a weight.
    exposed = plr(f"{formula} + offset(np.log(size))", rows, **options).fit(**TEXTBOOK)
    rates = rows.assign(count=rows["count"] / rows["size"])
    rated = plr(formula, rates, weights="size", **options).fit(**TEXTBOOK)
    pd.testing.assert_frame_equal(exposed.summary_frame(), rated.summary_frame())
    means = rated.predict(rows) * rows["size"]
    np.testing.assert_allclose(exposed.predict(rows), means, rtol=1e-6)


@pytest.mark.skipif(not TRADE.exists(), reason="../shared/data is absent")
def test_trade_is_fixests():
    formula = "Euros ~ treat(np.log(dist_km)) + absorb(Origin,Destination,Product,Year)"
    model = plr(formula, pd.read_csv(TRADE), family="poisson", cluster="Origin")
    results = model.fit(**TEXTBOOK)
    assert results.params.iloc[0] == pytest.approx(-1.52787, abs=1e-5)
    assert results.bse.iloc[0] == pytest.approx(0.115678, abs=1e-6)


def test_frequencies_give_the_uncollapsed_fit(rows):
    formula = "yes ~ treat(d) + nuisance(x) + absorb(g)"
    short = plr(formula, rows, family="binomial", freq_weights="w").fit(**TEXTBOOK)
    whole = rows.loc[rows.index.repeat(rows.w)]
    long = plr(formula, whole, family="binomial").fit(**TEXTBOOK)
    for table in (
        lambda r: r.summary_frame(),
        lambda r: r.get_margeff().summary_frame(),
    ):
        pd.testing.assert_frame_equal(table(short), table(long))


def test_the_jackknife_is_near_refitting_without_each_cluster(rows):
    model = plr(COUNTS, rows, family="poisson", cluster="week")
    results = model.fit(**TEXTBOOK, cov_type="CR3")
    x, y = sm.add_constant(rows[["d", "x", "z"]]).to_numpy(), rows["count"].to_numpy()
    kept = (rows.week.to_numpy() != week for week in range(40))
    each = np.array([sm.Poisson(y[k], x[k]).fit(disp=0).params[1] for k in kept])
    expected = np.sqrt(39 / 40 * np.sum((each - results.params["d"]) ** 2))
    assert results.bse["d"] == pytest.approx(expected, rel=0.04)


def test_cross_fitted_clusters_get_the_jackknife_by_default(rows):
    model = plr(COUNTS, rows, family="poisson", cluster="week")
    default, plain = (model.fit(learner="ols", cov_type=x) for x in (None, "cluster"))
    assert (default.cov_type, plain.cov_type) == ("CR3", "cluster")
    assert default.bse["d"] > plain.bse["d"]
    assert model.fit(**TEXTBOOK).cov_type == "cluster"


@pytest.mark.parametrize("kind", ["cluster", "HAC"])
def test_a_link_that_is_not_canonical_has_statsmodels_sandwich(rows, kind):
    # The mean is wrong, so that the observed information is far from the expected.
    frame, family = rows.assign(y=rows.amount * (1 + rows.d**2)), F.Gamma(LINKS.Log())
    keywords = {"groups": rows.week} if kind == "cluster" else {"maxlags": 4}
    options = {"cov_type": kind, "cov_kwds": keywords}
    ours = plr("y ~ treat(d) + nuisance(x)", frame, family=family)
    theirs = smf.glm("y ~ d + x", frame, family=family)
    theirs = theirs.fit(method="newton", **options)  # its own IRLS does not converge
    found = ours.fit(**TEXTBOOK, **options).bse["d"]
    assert found == pytest.approx(theirs.bse["d"], rel=1e-4)


def test_hac_errors_are_statsmodels(rows):
    options = {"cov_type": "HAC", "cov_kwds": {"maxlags": 4}}
    ours = plr(COUNTS, rows, family="poisson").fit(**TEXTBOOK, **options)
    theirs = smf.poisson("count ~ d + x + z", rows).fit(disp=0, **options)
    assert ours.bse["d"] == pytest.approx(theirs.bse["d"], rel=1e-6)


@pytest.mark.parametrize(
    "learner", ["lasso", "ridge", DecisionTreeRegressor(min_samples_leaf=40)]
)
def test_the_estimate_solves_the_orthogonal_score(rows, learner):
    results = plr(f"{COUNTS} + absorb(g)", rows, family="poisson").fit(learner=learner)
    scores = results.resid_treatment["d"] * results.resid
    assert abs(scores.mean()) < 1e-7
    assert results.resid.groupby(rows.g).mean().abs().max() < 1e-6
    moments = results.model.momcond(results.params)[:, 0]
    np.testing.assert_allclose(moments * rows["count"].mean(), scores, atol=1e-5)
    assert abs(results.params["d"] - 0.4) < 3 * results.bse["d"]
    # With the log link, the mean derivative is the effect times the mean outcome.
    margin = results.params["d"] * rows["count"].mean()
    assert results.get_margeff().margeff[0] == pytest.approx(margin)


@pytest.mark.filterwarnings("ignore:The folds split")
def test_predictions_follow_the_blended_steps(rows):
    # Each fold is trained on the same rows as it holds out, so its models are equal.
    twice = pd.concat([rows, rows], ignore_index=True)
    model = plr("yes ~ treat(d) + nuisance(x, z)", twice, family="binomial")
    learner = DecisionTreeRegressor(max_depth=3)
    results = model.fit(learner=learner, folds=np.arange(2400) // 1200)
    np.testing.assert_allclose(results.predict(twice), results.fittedvalues, atol=2e-3)


@pytest.mark.parametrize("case", ["poisson", "logit"])
@pytest.mark.slow
def test_the_default_removes_nonlinear_confounding(case):
    found = study.trial(0, case, "auto")
    assert abs(found["error"]) < 2.5 * found["std_err"] and not found["warns"]
    assert abs(found["margin_error"]) < 2.5 * found["margin_std_err"]
    assert study.trial(0, case, "lasso")["error"] > 4 * found["std_err"]


def test_a_learner_that_fits_noise_does_no_harm(rows):
    learner = {"outcome": DecisionTreeRegressor(), "treatment": LinearRegression()}
    model = plr("yes ~ treat(d) + nuisance(x, z)", rows, family="binomial")
    table = model.compare_learners({"wild": learner, "lasso": "lasso"})
    assert abs(table.coef.diff().iloc[1]) < 0.3 * table.std_err.min()
    assert table.rmse_yes.between(0.4, 0.5).all()


def test_arrays_and_the_gaussian_family(rows):
    arrays = rows["count"], rows.d, rows[["x", "z"]]
    ours = orthoreg.OrthoGMM(*arrays, family="poisson").fit(learner="lasso")
    same = plr(COUNTS, rows, family="poisson").fit(learner="lasso")
    np.testing.assert_allclose(ours.get_margeff().margeff, same.get_margeff().margeff)
    linear = plr(COUNTS, rows, family=F.Gaussian()).fit(learner="lasso")
    assert str(linear.summary()) == str(
        plr(COUNTS, rows).fit(learner="lasso").summary()
    )


@pytest.mark.parametrize("units", [1e-9, 1e12])
def test_the_outcomes_units_do_not_matter(rows, units):
    fits = [
        plr(COUNTS, frame, family="poisson").fit(learner="lasso").summary_frame()
        for frame in (rows, rows.assign(count=rows["count"] * units))
    ]
    pd.testing.assert_frame_equal(*fits)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.slow
def test_dask_gives_the_same_fit(rows, family):
    dd = pytest.importorskip("dask.dataframe")
    rows = rows.assign(yes=rows.yes * (rows.g > 0))
    parts = [rows[:1], rows[:0], rows[1:]]
    lazy = dd.from_map(lambda i: parts[i], range(3), meta=rows[:0])
    formula = "yes ~ treat(d, b) + nuisance(x, z) + absorb(g)"
    options = TEXTBOOK if family == "poisson" else {"learner": "lasso"}
    ours, memory = (
        plr(formula, frame, family=family, cluster="week").fit(**options)
        for frame in (lazy, rows)
    )
    assert str(ours.summary()) == str(memory.summary())
    for view in (
        lambda r: r.predict(rows[rows.g > 0]),
        lambda r: r.get_margeff().margeff_se,
    ):
        np.testing.assert_allclose(view(ours), view(memory), rtol=1e-6)


def test_saved_results_are_plain_records(rows):
    model = plr("yes ~ treat(d) + nuisance(x)", rows, family=F.Binomial(LINKS.Probit()))
    results, file = model.fit(learner="lasso", n_rep=3), io.BytesIO()
    results.save(file, remove_data=True)
    assert b"statsmodels" not in file.getvalue()
    loaded = pickle.loads(file.getvalue())
    assert str(loaded.get_margeff().summary()) == str(results.get_margeff().summary())
    pd.testing.assert_series_equal(loaded.predict(rows), results.predict(rows))


SEPARATED = {
    "a dummy": ("count ~ treat(b) + nuisance(x)", "count * (1 - b)", "treatment b"),
    "a cutoff": ("yes ~ treat(d) + nuisance(x)", "1 * (d > 0)", "treatment d"),
    "with a control": (
        "yes ~ treat(d) + nuisance(x)",
        "1 * (d > x)",
        "d and the other",
    ),
    "with levels": ("yes ~ treat(d) + absorb(g)", "1 * (d > g / 9)", "d and the other"),
    "the reference": ("count ~ treat(arm)", "count * (arm != 'a')", r"arm\[T.b\]"),
    "a group": (
        "count ~ treat(I(d * b)) + absorb(b)",
        "count * (1 - b)",
        "is constant",
    ),
}


@pytest.mark.parametrize("options", [TEXTBOOK, {"learner": "lasso"}])
@pytest.mark.parametrize("case", SEPARATED)
def test_an_infinite_effect_is_refused(rows, case, options):
    formula, values, name = SEPARATED[case]
    frame = rows.assign(**{formula.split()[0]: rows.eval(values)})
    family = "poisson" if "count" in formula else "binomial"
    with pytest.raises(IdentificationError, match=name):
        plr(formula, frame, family=family).fit(**options)


@pytest.mark.parametrize(("control", "name"), [("k", "k"), ("arm", r"arm\[a\]")])
def test_a_separating_control_is_named_and_does_no_harm(rows, control, name):
    live = rows.k == 0 if control == "k" else rows.arm != "a"
    frame = rows.assign(count=rows["count"] * live)
    formula = f"count ~ treat(d) + nuisance(x, {control})"
    with pytest.warns(OrthoregWarning, match=f"control {name} separates"):
        results = plr(formula, frame, family="poisson").fit(**TEXTBOOK)
    rest = smf.poisson("count ~ d + x" + " + arm" * (control == "arm"), frame[live])
    assert results.params["d"] == pytest.approx(rest.fit(disp=0).params["d"], abs=1e-6)
    assert results.predict(frame)[~live].max() < 1e-6


def test_levels_with_only_zeros_are_dropped_and_counted(rows):
    frame = rows.assign(count=rows["count"] * (rows.g > 1))
    formula = f"{COUNTS} + absorb(g)"
    results = plr(formula, frame, family="poisson").fit(**TEXTBOOK)
    rest = plr(formula, frame[frame.g > 1], family="poisson").fit(**TEXTBOOK)
    pd.testing.assert_frame_equal(results.summary_frame(), rest.summary_frame())
    told = f"2 levels of g (0, 1). Their {(rows.g < 2).sum()} rows"
    assert any(told in note for note in results.notes)
    # The average is still over all the rows.
    margin = results.params["d"] * frame["count"].mean()
    assert results.get_margeff().margeff[0] == pytest.approx(margin)


def test_a_fit_that_does_not_converge_says_so(rows, monkeypatch):
    with pytest.raises(DataError, match="did not converge"):
        plr(COUNTS, rows, family=F.Poisson(LINKS.Identity())).fit(**TEXTBOOK)
    monkeypatch.setattr(glm, "_LINEAR_STEPS", 1)
    with pytest.warns(OrthoregWarning, match="did not converge"):
        plr(COUNTS, rows, family="poisson").fit(**TEXTBOOK)


def test_few_events_are_warned_of(rows):
    model = plr(COUNTS, rows.assign(count=rows.index < 4), family="binomial")
    with pytest.warns(OrthoregWarning, match="only 4 events"):
        model.fit(learner="lasso")
    controls = np.random.default_rng(0).normal(size=(200, 50))
    wide = orthoreg.OrthoGMM(rows.yes[:200], rows.d[:200], controls, family="binomial")
    with pytest.warns(OrthoregWarning) as caught:
        wide.fit(learner="ols")
    assert "events for 50 controls" in str(caught[0].message)


def test_rare_controls_that_separate_do_not_stop_the_fit(rows):
    rare = sparse.random(len(rows), 60, 0.002, format="csr", random_state=0)
    fits = [
        orthoreg.OrthoGMM(rows["count"], rows.d, x, family="poisson").fit(
            learner="lasso"
        )
        for x in (rare, None)
    ]
    assert abs(fits[0].params - fits[1].params).max() < fits[1].bse.min()


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        (COUNTS, "logit", {}, "binomial"),
        (COUNTS, "binomial", {}, "from 0 to 1"),
        ("z ~ treat(d)", "poisson", {}, "0 or more"),
        ("count ~ treat(d) + instrument(z)", "poisson", {}, "Instruments"),
        (COUNTS, "poisson", {"moment": "skewness"}, "Higher-order"),
        (COUNTS, "poisson", {"learner": KNeighborsRegressor()}, "sample_weight"),
        ("yes ~ treat(b)", "binomial", {"learner": LogisticRegression()}, "regressor"),
        ("np.log(count) ~ treat(d)", "gaussian", {}, 'family="poisson"'),
    ],
)
def test_what_is_not_supported_is_refused(rows, formula, family, options, message):
    with pytest.raises(OrthoregError, match=message):
        plr(formula, rows, family=family).fit(**options)


def test_results_refuse_what_has_no_meaning(rows):
    results = plr(COUNTS, rows, family="poisson").fit(learner="lasso")
    for call, message in [
        (lambda: results.sensitivity(), "family="),
        (lambda: results.plot_diagnostics(), "family="),
        (lambda: results.predict(rows, levels=True), "already"),
        (lambda: results.get_margeff(at="mean"), "overall"),
        (lambda: results.get_margeff(count=True), "count"),
        (lambda: results.get_margeff(method="slope"), "dydx"),
    ]:
        with pytest.raises(OrthoregError, match=message):
            call()


@pytest.mark.parametrize("options", [TEXTBOOK, {"learner": "lasso"}])
@pytest.mark.parametrize(("count", "words"), [(1, "1 row,"), (4, "4 rows,")])
def test_a_code_among_the_counts_is_named(rows, options, count, words):
    coded = rows.assign(count=rows["count"].mask(rows.index < count, 99999))
    with pytest.warns(OrthoregWarning) as caught:
        plr(COUNTS, coded, family="poisson").fit(**options)
    assert any(f"count is 99999 in {words}" in str(x.message) for x in caught)
    rest = plr(COUNTS, coded, family="poisson", subset=coded["count"] < 99999)
    assert not rest.fit(**options).warnings


def test_an_amount_with_two_values_is_not_wild(rows):
    fees = rows.assign(count=500 * rows.yes)
    assert not plr(COUNTS, fees, family="poisson").fit(**TEXTBOOK).warnings


def test_an_exposure_without_its_log_is_refused(rows):
    towns = rows.assign(people=1000 * rows["size"])
    with pytest.raises(DataError, match=r"offset\(np.log"):
        plr(f"{COUNTS} + offset(people)", towns, family="poisson").fit()
    logged = plr(f"{COUNTS} + offset(np.log(people))", towns, family="poisson")
    assert logged.fit(**TEXTBOOK).params["d"] == pytest.approx(0.4, abs=0.1)


@pytest.mark.parametrize("terms", ["treat(d) * C(g)", "treat(d):C(g)"])
def test_slopes_by_a_few_levels_agree_with_statsmodels_under_the_default(terms):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=3000), rng.choice(["a", "b"], 3000)
    d = x + rng.normal(size=3000)
    y = rng.poisson(np.exp(0.2 * d * (1 + (g == "b")) - x / 2))
    frame = pd.DataFrame({"x": x, "g": g, "d": d, "y": y})
    fit = orthoreg.plr(f"y ~ {terms} + nuisance(x, g)", frame, family="poisson").fit()
    formula = f"y ~ {terms.replace('treat(d)', 'd')} + x + C(g)"
    expected = smf.poisson(formula, frame).fit(disp=False).params[fit.params.index]
    assert (abs(fit.params - expected) < fit.bse).all() and fit.bse.max() < 0.05
