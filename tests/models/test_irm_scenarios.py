"""irm's totals under other assignments of the arms."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import orthoreg
from orthoreg import OrthoregError, OrthoregWarning

FORMULA = "y ~ treat(d) + nuisance(x, v)"


def draw(seed, n=1500, steepness=1.0):
    """The outcome is curved in v, which a linear learner misses."""
    rng = np.random.default_rng(seed)
    x, v, noise = rng.normal(size=(3, n))
    d = 1 * (rng.random(n) < expit(steepness * x))
    base, gain = 6 + x + 0.4 * v**2, 1 + 0.7 * x + 0.5 * v
    columns = {"x": x, "v": v, "d": d, "base": base, "gain": gain}
    return pd.DataFrame(columns).assign(y=base + gain * d + noise)


@pytest.mark.parametrize("cluster", [None, "town"])
@pytest.mark.parametrize("arms", [2, 3])
def test_totals_and_interval_are_the_delta_method_of_a_saturated_fit(cluster, arms):
    rng = np.random.default_rng(1)
    group, town = rng.integers(3, size=3000), rng.integers(300, size=3000)
    d = rng.binomial(arms - 1, 0.3 + 0.15 * group)
    y = 5 + group + d * (1 + group**2) + rng.normal(size=300)[town]
    data = pd.DataFrame({"group": group, "town": town, "d": d})
    data["y"] = y + rng.normal(size=3000)
    model = orthoreg.irm("y ~ treat(C(d)) + nuisance(C(group))", data, cluster=cluster)
    plans = data.assign(d=0), data.assign(d=arms - 1)
    found = model.fit(learner="ols", folds=1).scenario(*plans, levels=False).iloc[0]

    errors = {"cov_type": "HC0"}
    if cluster:
        errors = {"cov_type": "cluster", "cov_kwds": {"groups": town}}
    cells = data.assign(cell=3 * data["d"] + group)
    ols = smf.ols("y ~ 0 + C(cell)", cells).fit(**errors)
    old, new = (np.bincount(3 * x["d"] + group, minlength=3 * arms) for x in plans)
    before, after = old @ ols.params, new @ ols.params
    slope = new / before - old * after / before**2
    half = 1.96 * np.sqrt(slope @ ols.cov_params() @ slope)
    assert_allclose(found[:3], [before, after, after / before - 1], rtol=1e-6)
    assert (found["ci_upper"] - found["ci_lower"]) / 2 == pytest.approx(half, rel=0.02)


def test_each_segment_has_its_own_change_also_from_a_file_without_rows():
    data = draw(0, 6000).assign(top=lambda rows: rows["x"] > 0, price=2.0)
    res = orthoreg.irm(FORMULA.replace("(d)", "(d):top"), data).fit(learner="lasso")
    plans, options = (data.assign(d=0), data.assign(d=1)), {"levels": False}
    table = res.scenario(*plans, by="top", **options).droplevel(1)
    truth = data.groupby("top").sum().eval("gain / base")
    assert truth.between(table["ci_lower"], table["ci_upper"]).all()
    assert table["ci_upper"].iloc[0] < table["ci_lower"].iloc[1]
    whole = res.scenario(*plans, price="price", **options)
    gain = (whole["after"] - whole["before"]) / len(data)
    assert_allclose(gain, res.params.mean() * np.array([1, 2]), rtol=0.02)
    res.save(file := io.BytesIO(), remove_data=True)
    bare = sm.load(io.BytesIO(file.getvalue()))
    assert bare.scenario(*plans, price="price", **options).equals(whole)


def test_a_segment_that_is_no_modifier_is_refused_or_warned_of():
    data = draw(0).assign(far=lambda rows: rows["v"].abs() > 1)
    res = orthoreg.irm(FORMULA, data).fit(learner="lasso")
    plans = data.assign(d=0), data.assign(d=1)
    with pytest.raises(OrthoregError, match=r"fit treat\(d\):C\(far\)"):
        res.scenario(*plans, by="far", levels=False)
    with pytest.warns(OrthoregWarning, match="are a segment"):
        res.scenario(*(rows[rows["far"]] for rows in plans), levels=False)


@pytest.mark.parametrize("estimand", ["ate", "att"])
def test_the_total_of_the_estimands_rows_is_its_weighted_effect(estimand):
    data = draw(0, 4000, 1.5).assign(w=lambda rows: 1.0 + 4 * (rows["v"] > 0))
    res = orthoreg.irm(FORMULA, data, estimand=estimand, weights="w").fit(learner="ols")
    rows = data.query("d == 1") if estimand == "att" else data
    found = res.scenario(rows.assign(d=0), rows.assign(d=1), levels=False).iloc[0]
    gain = (found["after"] - found["before"]) / rows["w"].sum()
    assert gain == pytest.approx(res.params["d"], abs=res.bse["d"] / 2)


def test_the_whole_frame_of_counted_rows_is_no_segment():
    data = draw(0).assign(n=2)
    res = orthoreg.irm(FORMULA, data, freq_weights="n").fit(learner="ols")
    found = res.effect(data.assign(d=0), data.assign(d=1), average=True)
    assert found["effect"].item() == pytest.approx(res.params["d"])


def test_a_move_to_an_arm_without_like_rows_warns():
    data = draw(0, steepness=4.0).query("x < 0.3")
    res = orthoreg.irm(FORMULA, data, estimand="att").fit(learner="ols")
    with pytest.warns(OrthoregWarning, match="hardly seen in the new arm"):
        res.scenario(data, data.assign(d=1), levels=False)


def test_an_instrument_gives_no_totals():
    data = draw(0).assign(z=lambda rows: rows["d"] | (rows.index % 4 == 0))
    res = orthoreg.irm(f"{FORMULA} + instrument(z)", data).fit(learner="ols")
    with pytest.raises(OrthoregError, match="only for compliers"):
        res.scenario(data, data.assign(d=1))


def test_terms_too_many_for_a_jackknife_cost_only_the_totals(monkeypatch):
    monkeypatch.setattr("orthoreg.inference.gmm._MAX_JACKKNIFE", 100)
    data = draw(0).assign(town=np.arange(1500) % 50)
    res = orthoreg.irm(FORMULA, data, cluster="town").fit(learner="ols", cov_type="CR3")
    assert res.bse["d"] > 0
    with pytest.raises(OrthoregError, match='Use cov_type="cluster"'):
        res.scenario(data, data.assign(d=1), levels=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*are a segment")
def test_intervals_cover_where_the_outcomes_model_is_wrong():
    covered = []
    for seed in range(200):
        data = draw(seed)
        res = orthoreg.irm(FORMULA, data).fit(learner="lasso", n_rep=1)
        for rows in (data, data.query("x > 0.5"), data.query("d == 1")):
            found = res.scenario(rows.assign(d=0), rows.assign(d=1), levels=False)
            low, high = found.loc["outcome", ["ci_lower", "ci_upper"]]
            covered.append(low < rows["gain"].sum() / rows["base"].sum() < high)
    assert (np.reshape(covered, (-1, 3)).mean(axis=0) > 0.92).all()
