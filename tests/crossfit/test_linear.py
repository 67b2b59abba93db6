from dataclasses import replace

import numpy as np
import pytest
from first_stage import cross_fit
from scipy import sparse
from sklearn.linear_model import Lasso, LassoCV, RidgeCV
from sklearn.model_selection import KFold, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import orthoreg
from orthoreg.crossfit.predictor import View
from orthoreg.learners import covariances as samples
from orthoreg.learners import lasso
from orthoreg.learners.grams import accumulate

LINEAR = ["lasso", "ridge", "ols"]


def draw(n, p, rho=0.0, s=5):
    rng = np.random.default_rng(0)
    x = np.sqrt(1 - rho) * rng.normal(size=(n, p)) + np.sqrt(rho) * rng.normal(
        size=(n, 1)
    )
    d = x[:, :s] @ rng.normal(size=s) + rng.normal(size=n)
    return d + x[:, :s] @ rng.normal(size=s) + rng.normal(size=n), d, x


def residuals(design, **options):
    return cross_fit(design, **options).repeats[0].residuals


@pytest.mark.parametrize("penalty", [0.1, 0.003])
@pytest.mark.parametrize(("p", "rho"), [(10, 0.0), (20, 0.95), (60, 0.5), (150, 0.3)])
def test_lasso_at_a_fixed_penalty_is_scikit_learns(build, p, rho, penalty):
    y, d, x = draw(100, p, rho)
    design = build(y, d, x)
    grams = accumulate(View().block(design.with_subfolds(np.zeros(100, int))), 1)
    whole = samples.select(grams, np.ones((1, 1), bool))
    cross, penalties = whole.with_targets(2), np.full((1, 2), penalty)
    live = np.ones((1, 2), bool)
    found = [lasso.solve(whole, cross, penalties, 0 * cross, live)[0]]
    if p <= 20:
        found.append(lasso.solve_narrow(whole, cross, penalties[..., None])[:, :, 0])
    theirs = Lasso(penalty, tol=1e-13, max_iter=10**6).fit(
        x / x.std(axis=0), y / y.std()
    )
    for coef in found:
        np.testing.assert_allclose(coef[0, 0], theirs.coef_, atol=5e-7)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("lasso", LassoCV(cv=4)), ("ridge", RidgeCV(np.logspace(-2, 4, 20)))],
    ids=["lasso", "ridge"],
)
@pytest.mark.parametrize(("p", "rho", "s"), [(10, 0.0, 5), (80, 0.5, 5), (80, 0.0, 60)])
@pytest.mark.slow
def test_error_is_that_of_scikit_learns_tuning(build, name, reference, p, rho, s):
    y, d, x = draw(600, p, rho, s)
    fit = cross_fit(build(y, d, x), learner=name).repeats[0]
    model = make_pipeline(StandardScaler(), reference)
    theirs = y - cross_val_predict(model, x, y, cv=PredefinedSplit(fit.labels))
    assert np.mean(fit.residuals[:, 0] ** 2) < 1.02 * np.mean(theirs**2)


@pytest.mark.parametrize("p", [5, 90])
def test_ols_is_the_shortest_weighted_least_squares_fit(build, p):
    y, d, x = draw(80, p)
    w = np.random.default_rng(1).uniform(0.1, 3, 80)
    stage = cross_fit(build(y, d, x, weights=w), learner="ols")
    fit, predictions = stage.repeats[0], []
    for fold in range(5):
        train = fit.labels != fold
        z = StandardScaler().fit(x[train], sample_weight=w[train]).transform(x)
        mean, root = np.average(y[train], weights=w[train]), np.sqrt(w[train])
        coef = np.linalg.lstsq(
            z[train] * root[:, None], (y[train] - mean) * root, 1e-10
        )[0]
        predictions.append(mean + z @ coef)
        np.testing.assert_allclose(
            fit.residuals[~train, 0], (y - predictions[-1])[~train]
        )
    np.testing.assert_allclose(
        fit.predictor.predict(stage.design)[:, 0], np.mean(predictions, 0)
    )
    assert any("interpolates" in note.text for note in stage.notes) == (p > 80)


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("p", [5, 40])
def test_collinear_and_constant_controls_change_little(build, name, p):
    y, d, x = draw(400, p)
    rounding = np.where(np.arange(400) % 2, 0.1 + 0.2, 0.3)
    more = np.column_stack([x, 3 * x[:, 0], x[:, 1] - x[:, 2], np.ones(400), rounding])
    stage = cross_fit(build(y, d, more), learner=name)
    expected = residuals(build(y, d, x), learner=name)
    assert np.std(stage.repeats[0].residuals - expected) < (
        1e-9 if name == "ols" else 0.1
    )
    assert sorted(stage.strongest) == list(range(p + 2))


@pytest.mark.parametrize("p", [5, 30])
def test_a_signal_that_dwarfs_the_noise_is_not_shrunk(build, p):
    y, d, x = draw(300, p)
    noise = residuals(build(y + 1e5 * x[:, :3].sum(axis=1), d, x))[:, 0]
    assert noise.var() < 2.6


@pytest.mark.parametrize("folds", [2, 3, 10, 40])
@pytest.mark.parametrize(("name", "p"), [("lasso", 5), ("lasso", 30), ("ridge", 5)])
def test_a_folds_model_never_sees_its_own_rows(build, name, p, folds):
    y, d, x = draw(40 if folds == 40 else 120, p)
    before = cross_fit(build(y, d, x), learner=name, folds=folds).repeats[0]
    held = before.labels == 1
    change = held * np.random.default_rng(1).normal(scale=30, size=len(y))
    after = residuals(build(y + change, d, x), learner=name, folds=folds)
    np.testing.assert_allclose((after[:, 0] - change)[held], before.residuals[held, 0])


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("layout", ["sparse", "rows", "sparse rows", "implicit"])
def test_storage_does_not_change_the_answer(build, monkeypatch, name, layout):
    y, d, x = draw(200, 30)
    x[:, 3:] *= x[:, 3:] > 0.5
    x[:, 2] += 1e6
    w = np.random.default_rng(1).uniform(0.5, 2, 200)
    design = build(y, d, x, weights=w)
    expected = cross_fit(design, learner=name).repeats[0]
    predicted = expected.predictor.predict(design)
    if layout != "rows":
        design = build(y, d, x[:, :2], sparse=sparse.csr_array(x[:, 2:]), weights=w)
    if layout != "sparse":
        monkeypatch.setattr(samples, "fits_grams", lambda *_: False)
    if layout == "implicit":
        monkeypatch.setattr(samples, "_LARGEST_SPARSE_BLOCK", 3)
    fit = cross_fit(design, learner=name).repeats[0]
    np.testing.assert_allclose(fit.residuals, expected.residuals, atol=1e-6)
    np.testing.assert_allclose(fit.predictor.predict(design), predicted, atol=1e-6)


def test_far_more_controls_than_rows_fit(build, slope):
    stage = cross_fit(build(*draw(150, 1500, s=3)))
    assert slope(stage) == pytest.approx(1, abs=0.25) and not stage.notes


def test_grams_about_different_centres_add_up_to_those_of_the_whole(build):
    y, d, x = draw(500, 8, 0.6)
    design = build(y, d, x + 1e4).with_subfolds(np.arange(500) % 5)
    parts = np.split(np.arange(500), [3, 3, 180])
    first, *rest = (accumulate(View().block(design.take(r)), 5) for r in parts)
    whole = samples.select(sum(rest, first), np.ones((1, 5), bool))
    expected = np.corrcoef(np.column_stack([x, y, d]).T)
    np.testing.assert_allclose(
        whole.correlation(0, np.arange(10)), expected, atol=1e-10
    )


def test_the_design_is_not_written_to(build, data):
    design = build(*data, absorb={"g": np.arange(300) % 7})
    design.dense.flags.writeable = design.targets.flags.writeable = False
    cross_fit(design)
    cross_fit(replace(design, absorbed=()))


CASES = [
    "oj3",
    "401k",
    "401k_flex",
    "401k_iv",
    "bonus",
    "growth",
    "ajr",
    "blp",
    "cheese",
    "tuna",
]


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_real_data_give_doublemls_estimates(real_data, name):
    case, frame = real_data(name)
    model = orthoreg.plr(case["formula"], frame)
    theirs = {run["learner"]: run for run in case["doubleml"] if not run["cluster"]}
    options = {"folds": np.arange(len(frame)) % 5, "moment": "first"}
    ols = model.fit(learner="ols", **options).params.iloc[0]
    assert ols == pytest.approx(theirs["ols"]["coef"], rel=1e-6)
    if name == "cheese":
        # The stored lasso validated on unshuffled thirds, and so shrank the retailers'
        # dummies too far. With shuffled validation, scikit-learn's agrees with ours.
        tuned = LassoCV(cv=KFold(3, shuffle=True, random_state=0))
        live = model.fit(learner=make_pipeline(StandardScaler(), tuned), **options)
        theirs["lassocv"] = {"coef": live.params.iloc[0], "se": live.bse.iloc[0]}
    if len(frame) > 1000:
        gap = (
            model.fit(learner="lasso", **options).params.iloc[0]
            - theirs["lassocv"]["coef"]
        )
        assert abs(gap) < theirs["lassocv"]["se"] / 2
