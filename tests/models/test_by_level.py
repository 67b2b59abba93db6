"""An effect per level, against regressions with a dense column for each."""

import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from sklearn.linear_model import LinearRegression
from statsmodels.tools.numdiff import approx_fprime

import orthoreg
from orthoreg import DataError, IdentificationError, OrthoregError, OrthoregWarning
from orthoreg.models.by_level import errors
from orthoreg.simulation.catalogue import draw

TEXTBOOK = {"learner": "ols", "folds": 1}
SLOPES = "y ~ treat(d):C(sku) + nuisance(x) + absorb(sku, week)"
DUMMIES = "y ~ d:C(sku) + x + C(sku) + C(week)"
LARGE = "log_units ~ treat(np.log(price)):C(sku) + nuisance(x1, x2) + absorb(week)"


pytestmark = pytest.mark.filterwarnings("ignore:The effect of .* rests on very few")


def sketch(monkeypatch):
    """Let a dozen levels count as too many for the exact matrix."""
    monkeypatch.setattr(errors, "_EXACT_EFFECTS", 0)
    monkeypatch.setattr(errors, "_EXACT_STEPS", 0)


@pytest.fixture(params=["exact", "sketched"])
def within(request, monkeypatch):
    """Run both ways; give a function from the sketch's tolerance to this way's."""
    if request.param == "exact":
        return lambda _: 1e-6
    sketch(monkeypatch)
    return lambda tolerance: tolerance


def panel(products=12, weeks=30, stores=1, seed=0):
    rng = np.random.default_rng(seed)
    grid = np.indices((products, stores, weeks)).reshape(3, -1)
    data = pd.DataFrame(dict(zip(["sku", "store", "week"], grid, strict=True)))
    x, noise, w, error = rng.normal(size=(4, len(data)))
    season, size = rng.normal(size=weeks)[grid[2]], rng.normal(size=products)[grid[0]]
    d = 0.1 * (size + season + x) + 0.2 * noise
    index = rng.normal(-2, 0.4, products)[grid[0]] * d + 0.3 * (x + season + size + w)
    return data.assign(
        x=x,
        d=d,
        w=w,
        y=index + 0.3 * error * (1 + (x > 0)),
        units=rng.poisson(3 * np.exp(index)),
        weight=rng.integers(1, 4, len(data)),
    ).sample(frac=0.9, random_state=seed)


@pytest.fixture(scope="module")
def large():
    data, truth, _ = draw("common prices", np.random.default_rng(0), 5200, 16)
    return data, truth, orthoreg.plr(LARGE, data).fit(learner="lasso")


def assert_alike(results, peer, errors=0.06):
    names = results.params.dropna().index
    np.testing.assert_allclose(results.params[names], peer.params[names], atol=1e-6)
    np.testing.assert_allclose(results.bse[names], peer.bse[names], rtol=errors)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SLOPES, DUMMIES),
        ("y ~ treat(d:C(sku)) + nuisance(x) + absorb(sku, week)", DUMMIES),
        ("y ~ treat(d):C(sku)", "y ~ d:C(sku) + C(sku)"),
        (f"{SLOPES} + treat(w)", f"{DUMMIES} + w"),
        (f"{SLOPES} + absorb(sku[w])", f"{DUMMIES} + w:C(sku)"),
        (f"{SLOPES} + absorb(sku:store)", f"{DUMMIES} + C(sku):C(store)"),
        (f"{SLOPES} + absorb(store:week)", f"{DUMMIES} + C(store):C(week)"),
        (f"{SLOPES} + offset(w)", DUMMIES.replace("y ~", "I(y - w) ~")),
        (
            "y ~ treat(d):C(sku):C(store) + absorb(week)",
            "y ~ d:C(sku):C(store) + C(sku) * C(store) + C(week)",
        ),
    ],
)
def test_the_textbook_fit_is_weighted_least_squares(ours, theirs, within):
    data = panel(stores=2)
    results = orthoreg.plr(ours, data, weights="weight").fit(**TEXTBOOK)
    peer = smf.wls(theirs, data, weights=data.weight).fit(cov_type="HC1")
    assert_alike(results, peer)
    # HC1 also counts the absorbed levels that others span, as pyfixest does.
    results = orthoreg.plr(ours, data, weights="weight").fit(**TEXTBOOK, cov_type="HC0")
    peer = peer.model.fit(cov_type="HC0")
    assert_alike(results, peer, within(0.06))
    np.testing.assert_allclose(results.resid, peer.resid, atol=1e-8)
    shift = data.w if "offset" in ours else 0
    np.testing.assert_allclose(results.predict(data) - shift, peer.fittedvalues)
    names = results.params.index
    total = np.sqrt(peer.cov_params().loc[names, names].to_numpy().sum())
    found = results.t_test(np.ones(len(names))).sd
    assert found == pytest.approx(total, rel=within(0.06))


@pytest.mark.usefixtures("within")
@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_effects_that_three_products_share_widen_their_errors():
    data = panel(products=45, weeks=20).eval("cell = sku // 3 * 100 + week")
    data = data[data.duplicated("cell", keep=False)]
    results = orthoreg.plr(SLOPES.replace("week", "cell"), data).fit(**TEXTBOOK)
    peer = smf.ols(DUMMIES.replace("week", "cell"), data).fit(cov_type="HC1")
    assert_alike(results, peer, 0.1)


def test_a_level_with_one_sale_gets_the_poisson_error():
    data = panel(weeks=60)
    own = data[data.sku == 3]
    data.loc[own.index, "units"] = 1 * (own.d == own.d.quantile(0.5, "lower"))
    results = orthoreg.plr("units ~ treat(d):C(sku)", data, family="poisson").fit()
    peer = smf.poisson("units ~ d", data.loc[own.index]).fit(disp=0)
    assert 0.95 < results.bse["d:C(sku)[3]"] / peer.bse["d"] < 1.25


@pytest.mark.usefixtures("within")
def test_clustered_covariances_are_the_sandwich():
    data = panel(weeks=32, stores=2)
    results = orthoreg.plr(f"{SLOPES} + treat(w)", data, cluster="week").fit(**TEXTBOOK)
    peer = smf.ols(f"{DUMMIES} + w", data).fit(
        cov_type="cluster", cov_kwds={"groups": data.week}
    )
    names = results.params.index
    ratio = results.cov_params() / peer.cov_params().loc[names, names]
    # statsmodels also counts the weeks' dummies among the parameters.
    np.testing.assert_allclose(ratio, 1 - 31 / (len(data) - 25), rtol=3e-3)


@pytest.mark.usefixtures("within")
def test_two_way_and_numerous_clusters_are_near_the_sandwich():
    data = panel(products=6, weeks=45, stores=30)
    data["cell"] = data.store * 100 + data.week
    data["y"] += data.d * np.random.default_rng(1).normal(0, 0.3, 30)[data.store]
    for cluster in ("cell", ["store", "week"]):
        results = orthoreg.plr(SLOPES, data, cluster=cluster).fit(**TEXTBOOK)
        groups = {"groups": data[cluster].to_numpy()}
        peer = smf.ols(DUMMIES, data).fit(cov_type="cluster", cov_kwds=groups)
        with np.errstate(invalid="ignore"):
            assert_alike(results, peer)
        np.testing.assert_allclose(np.diag(results.cov_params()), results.bse**2)


@pytest.mark.usefixtures("within")
def test_the_total_allows_for_noisier_sales_on_promotion():
    rng, data = np.random.default_rng(0), panel(products=40, weeks=50)
    promoted = rng.random(len(data)) < 0.1
    data["d"] = 0.3 * np.sin(data.week) - 0.7 * promoted
    data["d"] += rng.normal(0, 0.02, len(data))
    data["y"] = rng.normal(size=len(data)) * (1 + 2 * promoted)
    results = orthoreg.plr(SLOPES, data).fit(**TEXTBOOK)
    peer = smf.ols(DUMMIES, data).fit(cov_type="HC1").cov_params()
    total = peer.loc[results.params.index, results.params.index].to_numpy().sum()
    assert results.t_test(np.ones(40)).sd == pytest.approx(np.sqrt(total), rel=0.08)


@pytest.mark.usefixtures("within")
def test_the_default_errors_are_hc3():
    data = panel(weeks=15)
    results = orthoreg.plr("y ~ treat(d):C(sku)", data).fit()
    peer = smf.ols("y ~ d:C(sku) + C(sku)", data).fit(cov_type="HC3")
    assert results.cov_type == "HC3"
    assert_alike(results, peer, 0.06)


def test_frequency_weights_stand_for_repeated_rows(within):
    data = panel()
    results = orthoreg.plr(SLOPES, data, freq_weights="weight").fit(**TEXTBOOK)
    repeated = data.loc[data.index.repeat(data.weight)].reset_index()
    assert_alike(results, smf.ols(DUMMIES, repeated).fit(cov_type="HC1"), within(0.06))


@pytest.mark.usefixtures("within")
def test_poisson_is_ppml_and_a_separated_level_is_nan():
    data = panel(weeks=60)
    data.loc[data.sku == 3, "units"] = 0
    own = data[data.sku == 4]
    data.loc[own.index, "units"] = 5 * (own.d == own.d.min())
    formula = SLOPES.replace("y ~", "units ~ offset(w / 3) +")
    model = orthoreg.plr(formula, data, family="poisson")
    results, rest = model.fit(**TEXTBOOK), data[~data.sku.isin([3, 4])]
    assert np.flatnonzero(results.params.isna()).tolist() == [3, 4]
    peer = smf.glm(
        DUMMIES.replace("y ~", "units ~"),
        rest,
        family=sm.families.Poisson(),
        offset=rest.w / 3,
    ).fit(cov_type="HC0")
    names = results.params.dropna().index
    np.testing.assert_allclose(results.params[names], peer.params[names], atol=1e-5)
    np.testing.assert_allclose(results.bse[names], peer.bse[names], rtol=0.15)
    np.testing.assert_allclose(results.predict(rest), peer.fittedvalues, rtol=1e-4)
    default = model.fit()
    assert np.flatnonzero(default.params.isna()).tolist() == [3]
    assert ((default.params - results.params) / default.bse).abs().max() < 1


@pytest.mark.usefixtures("within")
@pytest.mark.parametrize("options", [TEXTBOOK, {"learner": "lasso"}, {}])
def test_levels_that_show_nothing_are_nan_and_the_others_stand(options):
    data = panel()
    data.loc[data.sku == 0, "d"] = np.log(2.99 * data.weight / data.weight)
    data = data.drop(data.index[data.sku == 1][1:])
    # Two products have weeks of their own, and one price between them.
    apart = data.sku.isin([2, 3])
    data.loc[apart, "d"] = np.sin(data.week)
    data.loc[apart, "week"] += 100
    results = orthoreg.plr(SLOPES, data).fit(**options)
    assert np.flatnonzero(results.params.isna()).tolist() == [0, 1, 2, 3]
    assert results.bse.isna().sum() == 4
    assert any("cannot show 4 of the 12 effects" in note for note in results.notes)
    assert np.isfinite(results.t_test("d:C(sku)[4] = d:C(sku)[5]").pvalue)
    assert np.isnan(results.t_test("d:C(sku)[0] = d:C(sku)[5]").pvalue)
    assert np.isnan(results.f_test("d:C(sku)[0] = 0, d:C(sku)[5] = 0").pvalue)
    fixed = data[data.sku == 0]
    assert results.predict(fixed).notna().all()
    with pytest.warns(OrthoregWarning, match="outside the range seen"):
        assert results.predict(fixed.assign(d=0.0)).isna().all()
    with warnings.catch_warnings(action="ignore"):  # it is singular
        peer = smf.ols(DUMMIES, data).fit()
    gaps = ((results.params - peer.params) / results.bse).dropna()
    assert len(gaps) == 8
    assert gaps.abs().max() < (1e-7 if options is TEXTBOOK else 0.5 if options else 1)


def test_a_pooled_treatment_that_the_levels_span_is_refused():
    data = panel().assign(w=lambda rows: rows.d * rows.sku)
    with pytest.raises(IdentificationError, match="cannot show the effect of w"):
        orthoreg.plr(f"{SLOPES} + treat(w)", data).fit()


@pytest.mark.usefixtures("within")
def test_an_effect_clustered_by_its_own_level_has_no_error():
    model = orthoreg.plr(f"{SLOPES} + treat(w)", panel(), cluster="sku")
    with pytest.warns(OrthoregWarning, match="varies within each level"):
        results = model.fit()
    assert results.params.notna().all()
    assert results.bse.dropna().index.tolist() == ["w"]


@pytest.mark.parametrize(
    "design", ["curved controls", "controls that differ by product"]
)
def test_the_default_learner_removes_confounding_that_least_squares_leaves(design):
    data, truth, _ = draw(design, np.random.default_rng(0), 310, 60)
    model = orthoreg.plr(LARGE, data)
    default, linear = (
        (results.params - truth) / results.bse
        for results in (model.fit(), model.fit(**TEXTBOOK))
    )
    assert abs(default.mean()) < 0.2
    assert np.mean(default.abs() < 1.96) > 0.91
    assert np.mean(linear.abs() < 1.96) < 0.8


@pytest.mark.parametrize("count", [3, 60])
def test_a_level_may_be_confounded_in_a_shape_of_its_own(count):
    rng = np.random.default_rng(0)
    g = np.r_[np.arange(1500) % 2 + 1, np.arange(1500) % count]
    a, b, noise, error = rng.normal(size=(4, len(g)))
    both = 1.5 * np.where(g == 1, np.sin(2 * a), np.abs(b))
    data = pd.DataFrame({"g": g, "a": a, "b": b, "d": both + noise})
    data["y"] = 2 * data.d + both + error
    results = orthoreg.plr("y ~ treat(d):C(g) + nuisance(a, b)", data).fit()
    assert ((results.params - 2) / results.bse).iloc[:3].abs().max() < 3
    assert np.std(results.predict(data) - data.y) < 1.1


def test_skewed_prices_are_not_taken_for_shapes_of_the_levels():
    ratios = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"g": np.arange(4000) % 60, "a": rng.normal(size=4000)})
        data["d"] = data.a + rng.exponential(size=4000)
        data["y"] = rng.poisson(np.exp(0.5 + 0.2 * (data.d + data.a)))
        model = orthoreg.plr("y ~ treat(d):C(g) + nuisance(a)", data, family="poisson")
        ratios.append(model.fit().bse / model.fit(learner="ols").bse)
    # A coefficient of its own would cost a level a third of its precision.
    assert np.mean(np.array(ratios) > 1.1) < 0.3


@pytest.fixture(scope="module")
def two_levels():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(3000, 6)), columns=[*"xzwabe"])
    return data.assign(g=rng.integers(2, size=3000))


TWO = "y ~ treat(p):C(g) + nuisance(x, z, w)"


@pytest.mark.parametrize(
    ("more", "p", "q", "rest"),
    [
        (" + treat(q)", "x + a", "2 * g * z + b", "x + 2 * g * z + q"),
        ("", "x * (g * z + (1 - g) * w) + a", "0", "p - a"),
    ],
)
def test_few_levels_may_each_be_confounded_in_any_way(two_levels, more, p, q, rest):
    data = two_levels.eval(f"p = {p}\nq = {q}\ny = (1 + g) * p + {rest} + e")
    results = orthoreg.plr(TWO + more, data).fit()
    truth = [1, 2, 1][: len(results.params)]
    assert ((results.params - truth) / results.bse).abs().max() < 2.5


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_predictions_keep_each_levels_own_coefficient(two_levels, family):
    data = two_levels.eval("p = x + a\ny = (1 + g) * p + x + 4 * g * x + e")
    if family == "poisson":
        data["y"] = np.random.default_rng(1).poisson(np.exp(0.15 * (data.y - data.e)))
    results = orthoreg.plr(TWO, data, family=family).fit()
    loaded = pickle.loads(pickle.dumps(results))
    errors = [data.y - x for x in (loaded.predict(data), results.fittedvalues)]
    assert errors[0].std() == pytest.approx(errors[1].std(), rel=0.03)


def test_a_level_that_a_linear_learner_leaves_confounded_warns(two_levels):
    data = two_levels.eval("p = 2 * g * x + a\ny = (1 + g) * p + 2 * g * x + e")
    with pytest.warns(OrthoregWarning, match=r"biases the effect of p:C\(g\)\[1\]"):
        results = orthoreg.plr(TWO, data).fit(learner="lasso")
    with pytest.raises(OrthoregError, match="cannot be a benchmark"):
        results.sensitivity(benchmark="g")
    tests = results.test_normality()
    results.remove_data()
    assert results.test_normality().equals(tests)


def test_an_estimator_of_ones_own_gets_few_levels_as_controls(two_levels):
    data = two_levels.eval("p = x + a\ny = (1 + g) * p + x + e")
    results = orthoreg.plr(TWO, data).fit(learner=LinearRegression())
    model = results.first_stage_models["p"][0]
    found = dict(zip(results.control_names, model.coef_.round(), strict=True))
    assert found == {"x": 1, "z": 0, "w": 0, "C(g)[T.1]": 0}


def test_a_flexible_learner_is_fitted_once_and_not_once_per_level():
    results = orthoreg.plr(SLOPES, panel(products=25)).fit(learner=LinearRegression())
    assert list(results.first_stage_models) == ["y", "d"]
    assert len(results.params) == 25


@pytest.mark.usefixtures("within")
def test_repeats_give_the_median_and_predictions_that_match_it():
    data = panel().assign(d=lambda rows: rows.d + 50)
    results = orthoreg.plr(SLOPES, data).fit(learner="lasso", n_rep=3)
    once = orthoreg.plr(SLOPES, data).fit(learner="lasso")
    assert 0 < (abs(results.params - once.params) / once.bse).max() < 0.5
    np.testing.assert_allclose(results.bse, once.bse, rtol=0.2)
    assert (results.predict(data) - data.y).groupby(data.sku).mean().abs().max() < 0.02


@pytest.mark.usefixtures("within")
def test_dask_gives_the_numbers_of_memory():
    dd = pytest.importorskip("dask.dataframe")
    dask = pytest.importorskip("dask")
    data = panel(products=6, weeks=200).reset_index(drop=True)
    with dask.config.set(scheduler="synchronous"):
        ours, theirs = (
            orthoreg.plr(SLOPES, rows).fit(learner="lasso")
            for rows in (dd.from_pandas(data, npartitions=2), data)
        )
    np.testing.assert_allclose(ours.summary_frame(), theirs.summary_frame(), atol=1e-6)


def test_thousands_of_effects_need_no_matrix(large):
    _, truth, results = large
    first, second = results.params.index[:2]
    assert first == "np.log(price):C(sku)[0]"
    with pytest.raises(OrthoregError, match="too large to form"):
        results.cov_params()
    test = results.t_test(f"{first} = {second}")
    assert test.sd.item() ** 2 == pytest.approx(sum(results.bse[:2] ** 2), rel=0.05)
    lower, upper = results.simultaneous_conf_int().to_numpy().T
    assert np.sum((truth < lower) | (upper < truth)) == 0
    assert (results.p_adjust() >= results.pvalues).all()
    # Common price changes tie the errors together.
    mean = results.t_test(np.full(len(truth), 1 / len(truth)))
    assert mean.sd.item() > 2 * np.linalg.norm(results.bse) / len(truth)


def test_the_summary_is_one_screen(large):
    results = large[2]
    text = str(results.summary())
    assert len(text.splitlines()) < 50
    assert results.params.idxmin() in text
    assert results.params.idxmax() in text
    assert f"{results.params.median():.4f}" in text
    assert "summary_frame()" in text
    assert len(results.summary2().tables[1]) == 5200


def test_a_saved_catalogue_is_small_and_whole(large):
    data, _, results = large
    results.save(file := io.BytesIO())
    assert file.tell() < 1200 * len(results.params)
    file.seek(0)
    loaded = sm.load(file)
    pd.testing.assert_frame_equal(loaded.shrink(), results.shrink())
    pd.testing.assert_series_equal(
        loaded.predict(data[:50]), results.predict(data[:50])
    )


@pytest.mark.parametrize(
    ("terms", "remedy"),
    [
        ("treat(price) * C(sku)", r"Write treat\(price\):C\(sku\)"),
        ("treat(price:C(sku)) + absorb(week)", r"Write treat\(price\):C\(sku\)"),
        ("treat(price, x1):C(sku)", "Only one treatment"),
        ("treat(price):C(sku) + instrument(x1):C(sku)", "With instrument"),
    ],
)
def test_spellings_that_need_dense_columns_are_refused(large, terms, remedy):
    with pytest.raises(DataError, match=remedy):
        orthoreg.plr(f"log_units ~ {terms}", large[0])


@pytest.mark.usefixtures("within")
def test_marginal_effects_are_the_delta_method():
    data = panel(products=5, weeks=60)
    formula = "units ~ treat(d):C(sku) + nuisance(x)"
    model = orthoreg.plr(formula, data, family="poisson")
    results = model.fit(**TEXTBOOK, cov_type="HC0")
    peer = smf.poisson("units ~ d:C(sku) + C(sku) + x", data).fit(
        disp=0, cov_type="HC0"
    )
    at = peer.params.index.get_indexer(results.params.index)[data.sku]
    for method, times in (("dydx", 1.0), ("dyex", data.d.to_numpy())):

        def average(params, times=times):
            return np.mean(times * params[at] * np.exp(peer.model.exog @ params))

        slope = approx_fprime(peer.params.to_numpy(), average, centered=True)
        found = results.get_margeff(method=method)
        assert found.margeff == pytest.approx(average(peer.params.to_numpy()), 1e-5)
        variance = slope @ peer.cov_params() @ slope
        assert found.margeff_se == pytest.approx(np.sqrt(variance), rel=1e-4)
    found, textbook = model.fit().get_margeff(), results.get_margeff()
    assert abs(found.margeff - textbook.margeff) < found.margeff_se


def test_marginal_effects_leave_out_a_level_that_has_no_estimate():
    data = panel(products=5, weeks=60)
    data.loc[data.sku == 0, "d"] = 1.0
    ours, rest = (
        orthoreg.plr("units ~ treat(d):C(sku)", rows, family="poisson")
        .fit(**TEXTBOOK, cov_type="HC0")
        .get_margeff()
        .summary_frame()
        for rows in (data, data[data.sku > 0])
    )
    np.testing.assert_allclose(ours, rest, rtol=1e-4)


def test_a_higher_moment_is_refused():
    with pytest.raises(OrthoregError, match="effects that vary"):
        orthoreg.plr(SLOPES, panel()).fit(moment="stein")


def test_another_family_is_its_own_regression_with_a_column_per_level():
    data = panel(products=3, weeks=200).eval("y = 1 * (y > 0)")
    model = orthoreg.plr("y ~ treat(d):C(sku) + nuisance(x)", data, family="binomial")
    peer = smf.logit("y ~ d:C(sku) + C(sku) + x", data).fit(disp=0, cov_type="HC0")
    assert_alike(model.fit(**TEXTBOOK, cov_type="HC0"), peer, 1e-4)


@pytest.mark.parametrize("kernel", ["bartlett", "uniform"])
def test_errors_over_time_are_driscoll_and_kraay(kernel, within):
    data = panel(products=4, weeks=120).sort_values("week")
    model = orthoreg.plr(f"{SLOPES} + treat(w)", data, panel=("sku", "week"))
    keywords = {"maxlags": 3, "kernel": kernel, "use_correction": False}
    results = model.fit(**TEXTBOOK, cov_type="HAC", cov_kwds=keywords)
    peer = smf.ols(f"{DUMMIES} + w", data).fit(
        cov_type="hac-groupsum", cov_kwds=keywords | {"time": data.week.to_numpy()}
    )
    tolerance = within(0.005 if kernel == "bartlett" else 0.06)
    assert_alike(results, peer, tolerance)
    test = "d:C(sku)[0] = d:C(sku)[1]"
    assert results.t_test(test).sd == pytest.approx(peer.t_test(test).sd, tolerance)


@pytest.mark.filterwarnings("ignore:HAC errors take the rows")
def test_rows_in_time_order_get_newey_and_west(within):
    data = panel(products=4, weeks=400).sort_values("week", ignore_index=True)
    model = orthoreg.plr("y ~ treat(d):C(sku) + nuisance(x)", data)
    results = model.fit(**TEXTBOOK, cov_type="HAC", cov_kwds={"maxlags": 9})
    peer = smf.ols("y ~ d:C(sku) + C(sku) + x", data).fit(
        cov_type="HAC", cov_kwds={"maxlags": 9}
    )
    assert_alike(results, peer, within(0.03))


def test_a_panel_whose_units_are_the_levels_gets_errors_over_time():
    results = orthoreg.plr(SLOPES, panel(weeks=60), panel=("sku", "week")).fit()
    assert results.cov_type == "HAC"
    assert results.use_t
    assert results.bse.notna().all()
    assert not results.warnings


def test_each_level_has_its_own_degrees_of_freedom():
    data = panel(products=3, weeks=300)
    data = data[(data.sku > 0) | (data.week < 12)]
    results = orthoreg.plr("y ~ treat(d):C(sku)", data).fit()
    for j, (_, own) in enumerate(data.groupby("sku")):
        u = (own.d - own.d.mean()).to_numpy()
        left = np.eye(len(u)) - np.outer(u, u) / (u @ u)
        values = np.linalg.eigvalsh(left * u**2 / np.diag(left) @ left)
        expected = values.sum() ** 2 / (values @ values)
        assert results.df.iloc[j] == pytest.approx(expected)


def test_short_units_within_a_level_do_not_inflate_its_error():
    data = panel(products=3, weeks=2, stores=300).eval("unit = sku * 1000 + store")
    formula = "y ~ treat(d):C(sku) + absorb(unit)"
    for cluster in (None, "unit"):
        model = orthoreg.plr(formula, data, cluster=cluster)
        np.testing.assert_allclose(model.fit().bse, model.fit(**TEXTBOOK).bse, 0.05)


@pytest.mark.parametrize("cluster", [None, "week"])
def test_sensitivity_is_that_of_least_squares(cluster, within):
    data = panel(weeks=100)
    formula = "y ~ treat(d):C(sku) + treat(w) + nuisance(x)"
    results = orthoreg.plr(formula, data, cluster=cluster).fit(**TEXTBOOK)
    found = results.sensitivity(0.2, 0.2, benchmark="x")
    peer = smf.ols("y ~ d:C(sku) + C(sku) + w + x", data).fit()
    # Cinelli and Hazlett's bias, from the classical error.
    reach = (0.2 / 0.8**0.5 * peer.bse * peer.df_resid**0.5)[results.params.index]
    np.testing.assert_allclose(found.bounds.upper - results.params, reach, within(0.06))
    assert (found.benchmarks.cf_y > 0.1).all()
    value = found.robustness_value.iloc[0]
    assert results.sensitivity(value, value).bounds.upper.iloc[0] == pytest.approx(0)


def test_sensitivity_has_the_errors_of_a_fit_with_columns():
    data = panel(products=2, weeks=1000)
    ours, dense = (
        orthoreg.plr(f"y ~ {x}", data).fit(**TEXTBOOK).sensitivity(0.6, 0.6).bounds
        for x in ("treat(d):C(sku)", "treat(d) * C(sku)")
    )
    margins = [(x.ci_upper - x.upper).iloc[0] for x in (ours, dense)]
    assert margins[0] == pytest.approx(margins[1], rel=0.1)


def test_a_large_catalogue_has_sensitivity(large):
    results = large[2]
    bounds = results.sensitivity().bounds
    assert (bounds.ci_lower < bounds.lower).all()
    assert (bounds.lower < results.params).all()


@pytest.mark.parametrize("learner", ["auto", "lasso"])
@pytest.mark.parametrize("count", [20, 300])
def test_one_more_level_changes_little(count, learner):
    data = panel(products=count + 1, weeks=20)
    fewer, more = (
        orthoreg.plr(SLOPES, rows).fit(learner=learner)
        for rows in (data[data.sku < count], data)
    )
    assert (fewer.cov_type, dir(fewer)) == (more.cov_type, dir(more))
    assert ((more.params - fewer.params) / more.bse).abs().mean() < 0.2
    assert (more.bse / fewer.bse).median() == pytest.approx(1, abs=0.03)


def test_the_sketch_takes_over_without_a_jump(monkeypatch):
    model = orthoreg.plr(SLOPES, panel(products=100))
    exact = model.fit(learner="lasso")
    sketch(monkeypatch)
    drawn = model.fit(learner="lasso")
    np.testing.assert_allclose(drawn.conf_int(), exact.conf_int(), atol=0.02)
    ends = [x.simultaneous_conf_int().upper - x.params for x in (drawn, exact)]
    np.testing.assert_allclose(*ends, rtol=0.04)


def test_the_cheese_retailers_equal_least_squares(real_data, within):
    data = real_data("cheese")[1]
    formula = "np.log(VOLUME) ~ treat(np.log(PRICE)):RETAILER + nuisance(DISP)"
    results = orthoreg.plr(formula, data).fit(**TEXTBOOK)
    theirs = "np.log(VOLUME) ~ np.log(PRICE):RETAILER + RETAILER + DISP"
    assert_alike(results, smf.ols(theirs, data).fit(cov_type="HC1"), within(0.03))
    assert len(str(results.summary()).splitlines()) < 70


def test_the_residuals_and_their_checks(frame):
    data = frame.assign(g=frame.index % 22)
    results = orthoreg.plr("y ~ treat(d):C(g) + nuisance(x1, x2)", data).fit()
    u = results.resid_treatment.sparse.to_dense()
    np.testing.assert_allclose(
        results.resid_outcome - u @ results.params, results.resid, atol=1e-10
    )
    tests = results.test_normality()
    peer = stats.jarque_bera(u.sum(axis=1))
    assert tests.statistic["d", "Jarque-Bera"] == pytest.approx(peer.statistic)
    np.testing.assert_allclose(results.compare_moments().coef, results.params)
    np.testing.assert_allclose(results.robust_conf_int(), results.conf_int())
    assert results.model.momcond(results.params).shape == (1000, 22)
    assert np.abs(results.model.momcond(results.params).mean(axis=0)).max() < 1e-3
    assert len(results.plot_diagnostics("d:C(g)[3]").axes) == 4
