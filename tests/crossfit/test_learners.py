import pickle

import joblib
import numpy as np
import pytest
from first_stage import cross_fit
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    PredefinedSplit,
    cross_val_predict,
)
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import ExtraTreeRegressor

import orthoreg
from orthoreg import DataError, OrthoregError, saved
from orthoreg.crossfit import prepare
from orthoreg.learners import BUILT_IN

pytestmark = pytest.mark.filterwarnings("error")


def residuals(design, learner, **options):
    return (
        cross_fit(design, learner=learner, **{"folds": 2, **options})
        .repeats[0]
        .residuals
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_units_do_not_matter(build, data, name):
    y, d, x = (a[:150] for a in data)
    x = np.column_stack([x[:, :3], np.round(2 * x[:, 3])])
    expected = residuals(build(y, d, x), name)
    moved = x * [1e-8, 1e9, 1, 0.1] + [0, 0, 1e9, 0]
    found = residuals(build(y * 1e-8, d * 1e9, moved), name)
    np.testing.assert_allclose(found / [1e-8, 1e9], expected, atol=1e-5)


@pytest.mark.parametrize("name", BUILT_IN)
def test_without_controls_the_training_mean_is_taken_out(build, data, name):
    y, d, x = data
    fold, w = np.arange(300) % 2, np.linspace(1, 3, 300)
    means = np.array([np.average(y[fold != k], weights=w[fold != k]) for k in (0, 1)])
    found = residuals(build(y, d, x[:, :0], weights=w), name, folds=fold)
    np.testing.assert_allclose(found[:, 0], y - means[fold])


@pytest.mark.parametrize("name", BUILT_IN)
def test_ten_rows_and_a_constant_control_fit(build, data, name):
    y, d, x = (a[:10] for a in data)
    design = build(y, d, np.column_stack([x[:, 0], np.ones(10)]))
    assert np.isfinite(residuals(design, name)).all()


@pytest.mark.parametrize("name", BUILT_IN)
def test_weights_reach_the_built_in_learners(build, data, name):
    _, d, x = data
    heavy = np.arange(300) % 2 == 0
    y = np.where(heavy, 3, -3) + x[:, 0]
    design = build(y, d, x[:, :1], weights=np.where(heavy, 100.0, 1.0))
    learner = {"outcome": name, "treatment": "ols"}
    assert residuals(design, learner)[heavy, 0].mean() < 1.5  # 3 without weights


def test_the_stack_removes_wiggly_confounding(build, slope):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 4))
    h = np.sin(2 * x[:, :3]).sum(axis=1) + x[:, 0] * x[:, 1] / 2 + np.exp(x[:, 3] / 2)
    d = h + rng.normal(size=1200)
    design = build(3 * d + 2 * h + rng.uniform(-1, 1, 1200), d, x)
    assert slope(cross_fit(design)) > 4
    assert slope(cross_fit(design, learner="stack", folds=3)) == pytest.approx(
        3, abs=0.07
    )


def test_the_stack_finds_a_bend_among_many_controls(build):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 80))
    y = x[:, 70] ** 2 + x[:, 0] + rng.normal(size=600) / 2
    design = build(y, rng.normal(size=600), x)
    assert residuals(design, {"outcome": "stack", "treatment": "ols"})[:, 0].var() < 0.5


@pytest.mark.parametrize("name", ["boosting", "stack"])
def test_tuning_never_sees_the_held_out_fold(build, data, name):
    y, d, x = data
    fold, learner = np.arange(300) % 2, {"outcome": name, "treatment": "ols"}
    change = fold * 10 * x[:, 3]
    before = residuals(build(y, d, x), learner, folds=fold)[:, 0]
    after = residuals(build(y + change, d, x), learner, folds=fold)[:, 0] - change
    np.testing.assert_allclose(after[fold == 1], before[fold == 1])


def test_each_role_has_its_learner_and_a_classifier_gives_probabilities(build, data):
    y, d, x = data
    design = build(y, np.where(d > 0, 5, 2), x, z=d)
    learner = {
        "outcome": Ridge(),
        "treatment": LogisticRegression(),
        "instrument": "ols",
    }
    stage = cross_fit(design, learner=learner)
    fit = stage.repeats[0]
    cv = PredefinedSplit(fit.labels)
    chance = cross_val_predict(
        LogisticRegression(), x, d > 0, cv=cv, method="predict_proba"
    )
    expected = [
        cross_val_predict(Ridge(), x, y, cv=cv),
        2 + 3 * chance[:, 1],
        cross_val_predict(LinearRegression(), x, d, cv=cv),
    ]
    np.testing.assert_allclose(design.targets - fit.residuals, np.transpose(expected))
    assert stage.learners == ("Ridge", "LogisticRegression", "ols")
    assert not hasattr(learner["outcome"], "coef_")


def test_weights_reach_a_pipeline_inside_a_search(build, data):
    design = build(*data, weights=np.linspace(0.1, 5, 300))
    pipeline = make_pipeline(StandardScaler(), LinearRegression())
    search = GridSearchCV(LinearRegression(), {"fit_intercept": [True]}, cv=2)
    for learner in (pipeline, make_pipeline(StandardScaler(), search)):
        np.testing.assert_allclose(residuals(design, learner), residuals(design, "ols"))


def test_the_seed_reaches_nested_estimators_and_splitters(build, data):
    tree = make_pipeline(StandardScaler(), ExtraTreeRegressor())
    grid = {"extratreeregressor__max_depth": [3, 4, 5]}
    search = GridSearchCV(tree, grid, cv=KFold(2, shuffle=True))
    same, again, other = (
        residuals(build(*data), search, folds=np.arange(300) % 2, seed=seed)
        for seed in (0, 0, 1)
    )
    assert (same == again).all() and (same != other).any()
    assert search.cv.random_state is None


def test_workers_give_the_same_numbers(build, data):
    learner, design = RandomForestRegressor(3), build(*data)
    alone = residuals(design, learner, n_rep=2)
    with joblib.parallel_config("threading"):
        np.testing.assert_array_equal(
            residuals(design, learner, n_rep=2, n_jobs=2), alone
        )


@pytest.mark.parametrize(
    "learner",
    [RandomForestRegressor(2), HistGradientBoostingRegressor(max_iter=3)],
    ids=str,
)
def test_sparse_controls_reach_estimators_in_a_form_they_take(build, data, learner):
    y, d, x = data
    design = build(y, d, x[:, :2], sparse=sparse.csr_array(x[:, 2:]))
    assert residuals(design, learner)[:, 1].var() == pytest.approx(
        residuals(build(*data), learner)[:, 1].var(), rel=0.2
    )


class Diverged(LinearRegression):
    def predict(self, x):
        return np.full(len(x), np.nan)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ("Lasso", "'lasso', 'ridge'"),
        (None, "scikit-learn estimator"),
        (Ridge, r"such as Ridge\(\)"),
        ({"outcome": "ols"}, "keys 'outcome', 'treatment', not 'outcome'"),
        (dict.fromkeys(["outcome", "treatment", "instrument"], "ols"), "exactly"),
        (LogisticRegression(), "y takes 300 values"),
        ({"outcome": "ols", "treatment": LinearSVC()}, "no probabilities for d0"),
        (make_pipeline(StandardScaler(), KNeighborsRegressor()), "no sample_weight"),
    ],
)
def test_unsuitable_learners_are_refused(build, data, learner, message):
    y, d, x = data
    with pytest.raises(OrthoregError, match=message):
        cross_fit(build(y, d > 0, x, weights=np.linspace(1, 2, 300)), learner=learner)


def test_non_finite_predictions_are_an_error(build, data):
    with pytest.raises(DataError, match="Diverged for y predicted NaN"):
        cross_fit(build(*data), learner=Diverged())


@pytest.mark.parametrize("learner", ["lasso", Ridge()], ids=str)
@pytest.mark.parametrize("absorb", [None, {"g": np.arange(300) % 5}])
def test_a_saved_predictor_is_small_and_predicts_the_same(build, data, learner, absorb):
    design = build(*data, absorb=absorb)
    fit = cross_fit(design, learner=learner, folds=2).repeats[0]
    text = pickle.dumps(saved.encode(fit.predictor))
    predicted = saved.decode(pickle.loads(text)).predict(design)
    np.testing.assert_array_equal(predicted, fit.predictor.predict(design))
    assert np.std(design.targets - predicted - fit.residuals) < 0.3
    assert len(text) < 5000


@pytest.mark.parametrize("learner", ["lasso", Ridge()], ids=str)
@pytest.mark.parametrize(
    ("option", "slow_terminal", "shown"),
    [
        (True, False, True),
        (None, False, False),
        (None, True, True),
        (False, True, False),
    ],
)
def test_the_bar_shows_when_asked_or_on_long_work(
    build, data, capsys, monkeypatch, learner, option, slow_terminal, shown
):
    monkeypatch.setattr(prepare, "_DELAY", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: slow_terminal)
    orthoreg.OrthoGMM(*data).fit(learner=learner, n_rep=2, progress=option)
    captured = capsys.readouterr()
    assert ("100%" in captured.err, bool(captured.err), captured.out) == (
        shown,
        shown,
        "",
    )
