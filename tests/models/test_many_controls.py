"""The default's correction where the controls are many for the rows."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, special

import orthoreg
from orthoreg.blocks import InMemory
from orthoreg.learners import lines as lines_module
from orthoreg.learners.arm_lines import ArmLines
from orthoreg.learners.base import Block, Task
from orthoreg.learners.layout import Layout
from orthoreg.learners.linear import Linear

pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
FORMULA = "y ~ treat(d) + nuisance(...)"


def draw(n=600, p=170, active=None, arms=False, curve=0.0, seed=0):
    """Give a frame whose effect is 1, and the confounding."""
    rng = np.random.default_rng(seed)
    x, slopes = rng.normal(size=(n, p)), rng.choice([-1.0, 1.0], active or p)
    h = x[:, : len(slopes)] @ slopes / len(slopes) ** 0.5 + curve * x[:, 0] ** 2
    d = 1.0 * (rng.random(n) < special.expit(h)) if arms else h + rng.normal(size=n)
    frame = pd.DataFrame(x).add_prefix("x")
    return frame.assign(d=d, y=d + 2 * h + rng.normal(size=n)), h


def fit(frame, model=orthoreg.plr, **options):
    return model(FORMULA, frame).fit(n_rep=1, **options)


def design(frame, *more):
    return sm.add_constant(np.column_stack([frame.drop(columns="y"), *more]), False)


def least_squares(frame, *more):
    """Give the effect in the regression that holds the truth."""
    params = sm.OLS(frame["y"].to_numpy(), design(frame, *more)).fit().params
    return params[frame.columns.get_loc("d")]


def gap(results, other):
    return abs(results.params.item() - other) / results.bse.item()


def text(results):
    return " ".join(str(results.summary()).split())


@pytest.mark.parametrize("curve", [0.0, 0.5])
def test_many_faint_lines_leave_no_bias(curve):
    frame, _ = draw(curve=curve)
    assert gap(fit(frame), least_squares(frame, frame["x0"] ** 2)) < 0.5


def test_an_effect_that_cancels_the_confounding_is_not_shrunk():
    frame, _ = draw(active=5)
    cancelled = frame.assign(y=frame["y"] - 3 * frame["d"])
    first, second = fit(frame), fit(cancelled)
    assert gap(second, first.params.item() - 3) < 0.5
    assert gap(fit(cancelled, learner="lasso"), second.params.item()) > 1


def test_arms_share_their_lines():
    frame, _ = draw(1200, 200, arms=True)
    exact, default = least_squares(frame), fit(frame, orthoreg.irm)
    lasso = fit(frame, orthoreg.irm, learner="lasso")
    assert gap(default, exact) < 1 < gap(lasso, exact)


def test_counts_with_many_faint_lines():
    frame, h = draw(1000, 170)
    frame["y"] = np.random.default_rng(1).poisson(np.exp(1 - 0.4 * frame["d"] + h / 2))
    likelihood = sm.GLM(frame["y"], design(frame), sm.families.Poisson()).fit()
    results = orthoreg.plr(FORMULA, frame, family="poisson").fit(n_rep=1)
    assert gap(results, likelihood.params.iloc[-2]) < 0.7


def test_idle_controls_cost_less_than_in_least_squares():
    frame, _ = draw(600, 330, active=3)
    exact = sm.OLS(frame["y"], design(frame)).fit()
    assert fit(frame).bse.item() < 0.9 * exact.bse.iloc[-2]


def test_too_few_rows_widen_the_interval_and_the_note_says_why():
    results = fit(draw(250, 280)[0])
    assert "250 rows are too few to balance all 280 controls" in text(results)
    assert "is for bias that may remain" in text(results)
    lasso = fit(draw(250, 280)[0], learner="lasso")
    assert results.bse.item() > 1.5 * lasso.bse.item()
    assert gap(results, 1.0) < gap(lasso, 1.0) / 2
    assert "too few" not in text(fit(draw()[0]))


@pytest.mark.parametrize("model", [orthoreg.plr, orthoreg.irm])
def test_dask_units_and_saving_change_nothing(model):
    frame, _ = draw(400, 45, arms=model is orthoreg.irm)
    results = fit(frame, model)
    scaled = frame.assign(x0=1e4 * frame["x0"] + 1e6, x1=-frame["x1"] / 1e3)
    for other in (dd.from_pandas(frame, npartitions=3), scaled):
        again = fit(other, model)
        np.testing.assert_allclose(again.params, results.params, rtol=1e-5)
        np.testing.assert_allclose(again.bse, results.bse, rtol=1e-5)
    loaded = pickle.loads(pickle.dumps(results))
    np.testing.assert_array_equal(loaded.predict(frame[:9]), results.predict(frame[:9]))


def test_the_design_for_all_arms_holds_each_arms_own_regression():
    rng, n = np.random.default_rng(0), 300
    dense, rare = rng.normal(3, 1, (n, 3)), 1.0 * (rng.random((n, 2)) < 0.3)
    y, arms, ranks = rng.normal(size=(n, 1)), np.arange(n) % 3, np.arange(n)
    block = Block(dense, sparse.csr_array(rare), y, None, 0 * ranks, ranks, arms=arms)
    task = Task(InMemory(block), Layout(1), n, ("y",), tuple("abcde"), n_arms=3)
    lines = ArmLines.of(task)
    each = lines.by_arm(Linear("ols").fit(lines.task(task), [0]).models)
    x = np.c_[np.ones(n), dense, rare]
    for arm, model in enumerate(each):
        own = np.linalg.lstsq(x[arms == arm], y[arms == arm], rcond=None)[0]
        np.testing.assert_allclose(model.predict(block), x @ own, atol=1e-8)


def test_a_design_for_all_arms_that_is_too_large_warns(monkeypatch):
    monkeypatch.setattr(lines_module, "_MOST_COPIED", 1000)
    with pytest.warns(orthoreg.OrthoregWarning, match="too large to balance all 45"):
        fit(draw(400, 45, arms=True)[0], orthoreg.irm)
