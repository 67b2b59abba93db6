import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import orthoreg
from orthoreg import OrthoregError
from orthoreg.simulation import pricing_data

FORMULA = "y ~ treat(d) + nuisance(x1, x2, x3)"


def test_bounds_and_robustness_values_match_doubleml(frame):
    dml = pytest.importorskip("doubleml")
    res = orthoreg.plr(FORMULA, frame).fit(learner="ols", cov_type="HC0")
    data, learner = dml.DoubleMLData(frame, "y", "d"), LinearRegression()
    peer = dml.DoubleMLPLR(data, learner, learner, draw_sample_splitting=False)
    held = [(res.folds == k).to_numpy() for k in range(5)]
    peer.set_sample_splitting([(np.flatnonzero(~h), np.flatnonzero(h)) for h in held])
    peer.fit().sensitivity_analysis(0.1, 0.05, rho=0.8, null_hypothesis=-1.0)
    theirs = peer.sensitivity_params
    ours = res.sensitivity(0.1, 0.05, rho=0.8, null=-1.0, benchmark="x2")
    ends = [
        theirs[kind][end][0] for kind in ("theta", "ci") for end in ("lower", "upper")
    ]
    found = ours.bounds.loc["d"].iloc[1:].to_numpy()
    np.testing.assert_allclose(found[:2], ends[:2], rtol=1e-8)
    # DoubleML gives each bound the other's standard error; see the jackknife below.
    margins = np.subtract(ends[:2], ends[2:])[::-1]
    np.testing.assert_allclose(found[2:] - found[:2], margins, rtol=1e-6)
    assert ours.robustness_value["d"] == pytest.approx(theirs["rv"][0], abs=1e-4)
    assert ours.robustness_value_ci["d"] == pytest.approx(theirs["rva"][0], abs=2e-3)
    gains = peer.sensitivity_benchmark(["x2"])[["cf_y", "cf_d", "delta_theta"]]
    np.testing.assert_allclose(ours.benchmarks.iloc[:, :3], gains, rtol=1e-6)


def test_confidence_bounds_have_the_jackknife_error(frame):
    # Skewed noise whose size goes with d makes the two bounds' errors differ.
    noise = np.random.default_rng(1).exponential(size=len(frame)) - 1
    frame["y"] += noise * np.exp((frame["d"] - frame["x1"]) / 2)
    res = orthoreg.plr(FORMULA, frame).fit(learner="lasso", moment="first")
    bounds = res.sensitivity(0.5, 0.5).bounds.loc["d"]
    u, v = res.resid_treatment["d"].to_numpy(), res.resid_outcome.to_numpy()
    uu, uv, vv = (x.sum() - x for x in (u * u, u * v, v * v))
    bias = np.sqrt(0.5 * (vv - uv**2 / uu) / uu)
    errors = [np.std(uv / uu + side * bias) * np.sqrt(len(u)) for side in (-1, 1)]
    margins = [bounds.lower - bounds.ci_lower, bounds.ci_upper - bounds.upper]
    assert errors[1] > 1.3 * errors[0]
    np.testing.assert_allclose(np.divide(margins, 1.6449), errors, rtol=0.05)


@pytest.mark.parametrize("treatments", ["d", "d, x3"])
def test_bound_is_reached_by_the_confounder_that_it_describes(frame, treatments):
    def fit(controls):
        formula = f"y ~ treat({treatments}) + nuisance({controls})"
        return orthoreg.plr(formula, frame).fit(learner="ols", moment="first")

    full, short = fit("x1, x2"), fit("x1")
    cf_y = 1 - full.resid.var() / short.resid.var()
    cf_d = 1 - full.resid_treatment["d"].var() / short.resid_treatment["d"].var()
    lower = short.sensitivity(cf_y, cf_d).bounds.loc["d", "lower"]
    assert lower == pytest.approx(full.params["d"], abs=0.01)


def test_after_higher_order_the_bounds_are_first_orders_and_say_so():
    model = orthoreg.plr("demand ~ treat(price) + nuisance(...)", pricing_data())
    higher = model.fit(learner="lasso", moment="skewness", n_rep=3).sensitivity()
    assert (
        higher.bounds["coef"].item()
        == model.fit(learner="lasso", moment="first", n_rep=3).params.item()
    )
    assert "first-order estimate" in " ".join(higher.notes)
    assert max(map(len, str(higher.summary()).splitlines())) <= 80


def test_benchmark_takes_every_term_of_a_column(frame):
    formula = "y ~ treat(d) + nuisance(x1 * x2, I(x2**2), C(x3 > 0))"
    res = orthoreg.plr(formula, frame).fit(learner="lasso")
    short = orthoreg.plr("y ~ treat(d) + nuisance(x1)", frame).fit(learner="lasso")
    change = res.sensitivity(benchmark=[["x2", "x3"]]).benchmarks["change"].item()
    assert change == pytest.approx(short.params["d"] - res.params["d"], rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cf_y": 5}, "cf_y"), ({"rho": 2}, "rho"), ({"benchmark": "x9"}, "x1, x2, x3")],
)
def test_bad_scenarios_are_refused(frame, options, message):
    with pytest.raises(OrthoregError, match=message):
        orthoreg.plr(FORMULA, frame).fit(learner="lasso").sensitivity(**options)
