"""A stream's results."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit
from statsmodels.iolib.summary2 import summary_col

import orthoreg


def test_results_share_the_batch_models_tables(frame, running):
    batch = orthoreg.plr("y ~ treat(d) + nuisance(...)", frame).fit(moment="first")
    results = running.results()
    assert not hasattr(batch, "plot_convergence")
    assert f"{results.params['d']:.4f}" in str(summary_col([batch, results]))
    z = (results.params["d"] - 0.5) / results.bse["d"]
    assert results.t_test("d = 0.5").pvalue == pytest.approx(2 * stats.norm.sf(abs(z)))


def test_the_summary_says_what_was_fitted(draw, new_model):
    text = str(new_model(loss="logistic").fit(draw(2000, "logistic")).summary())
    for part in "logistic", "2000", "took 3 columns: a, b, store", "log odds of y":
        assert part in text


@pytest.mark.parametrize(
    ("loss", "mean"),
    [("squared", np.asarray), ("logistic", expit), ("poisson", np.exp)],
)
def test_predictions_are_the_outcomes_mean(draw, new_model, loss, mean):
    results, new = new_model(loss=loss).fit(draw(9000, loss)), draw(200, seed=1)
    h = np.sin(2 * new.a) + new.b / 2 + 0.5 * (new.store == "south")
    truth = mean(0.5 * new.d + 0.5 * h)
    error = results.predict(new.drop(columns="y")) - truth
    assert error.abs().median() < 0.15 * truth.std()


def test_saved_results_keep_their_summary_and_predictions(draw, running, tmp_path):
    results, new = running.results(), draw(20, seed=1)
    results.save(tmp_path / "results")
    loaded = sm.load(tmp_path / "results")
    assert str(loaded.summary()) == str(results.summary())
    np.testing.assert_allclose(loaded.predict(new), results.predict(new), atol=1e-4)


def test_running_moments_describe_the_residuals(draw, new_model):
    frame = draw(20_000)
    noise = np.random.default_rng(1).exponential(2, 20_000)
    frame["y"] += noise
    results = new_model().fit(frame)
    tests = results.test_normality().xs("Jarque-Bera", level="test")
    h = np.sin(2 * frame.a) + frame.b / 2 + 0.5 * (frame.store == "south")
    structural = frame.y - 0.5 * frame.d - 0.5 * h
    expected = stats.jarque_bera(structural).statistic
    # Error in the nuisances makes the residuals a little more Gaussian.
    assert tests.statistic.iloc[1] == pytest.approx(expected, rel=0.1)
    assert tests.pvalue["d"] > 0.01
    rmse = results.first_stage.rmse.tolist()
    assert rmse == pytest.approx([np.sqrt(4 + 1 + 0.5**2), 1], rel=0.03)


@pytest.mark.parametrize(
    "name",
    [
        "resid",
        "fittedvalues",
        "resid_outcome",
        "resid_treatment",
        "folds",
        "robust_conf_int",
        "sensitivity",
        "plot_diagnostics",
        "compare_moments",
    ],
)
def test_what_needs_the_rows_is_not_offered(running, name):
    results = running.results()
    assert name not in dir(results)
    with pytest.raises(orthoreg.OrthoregError, match="stream keeps no rows"):
        getattr(results, name)


def test_predict_needs_new_rows(running):
    with pytest.raises(orthoreg.OrthoregError, match="stream"):
        running.results().predict()


def test_the_convergence_plot_ends_at_the_estimate(draw, running):
    pytest.importorskip("matplotlib")
    results = running.partial_fit(draw(5000, seed=1)).results()
    rows, estimates = results.plot_convergence().axes[0].lines[0].get_data()
    assert list(rows) == [4096, 6144, 8192, 10_000]
    assert estimates[-1] == results.params["d"]
