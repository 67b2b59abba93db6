"""Real data, against what DoubleML and pyfixest return."""

import numpy as np
import patsy
import pytest
from sklearn.linear_model import LassoCV
from sklearn.model_selection import KFold, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import orthoreg

# Small samples and weak instruments warn, rightly; here only the numbers matter.
pytestmark = pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")

LARGE = ["oj3", "401k", "401k_flex", "401k_iv", "bonus", "blp", "cheese"]
EFFECTS = "nuisance(C(brand), feat, deal) + absorb(store, week)"
DUMMIES = "nuisance(C(brand), feat, deal, C(store), C(week))"


def on_stated_folds(real_data, name, learner, theirs):
    case, frame = real_data(name)
    peer = next(
        r for r in case["doubleml"] if r["learner"] == theirs and not r["cluster"]
    )
    res = orthoreg.plr(case["formula"], frame).fit(
        learner=learner, moment="first", cov_type="HC0", folds=np.arange(len(frame)) % 5
    )
    assert res.nobs == case["nobs"]
    return res, peer


@pytest.mark.parametrize("name", [*LARGE, "growth", "ajr", "tuna"])
def test_ols_matches_doubleml(real_data, name):
    res, peer = on_stated_folds(real_data, name, "ols", "ols")
    assert res.params.iloc[0] == pytest.approx(peer["coef"], rel=1e-6)
    assert res.bse.iloc[0] == pytest.approx(peer["se"], rel=1e-6)


@pytest.mark.parametrize("name", [name for name in LARGE if name != "cheese"])
def test_lasso_is_within_half_an_error_of_doubleml(real_data, name):
    res, peer = on_stated_folds(real_data, name, "lasso", "lassocv")
    assert abs(res.params.iloc[0] - peer["coef"]) < peer["se"] / 2


@pytest.mark.slow
def test_lasso_on_cheese_agrees_with_lassocv_on_shuffled_inner_folds(real_data):
    # The recorded run validates on blocks of rows, over which prices drift. It
    # over-shrinks, and ends 0.56 standard errors from ours and from least squares.
    res, peer = on_stated_folds(real_data, "cheese", "lasso", "lassocv")
    _, frame = real_data("cheese")
    x = patsy.dmatrix("DISP + C(RETAILER)", frame)[:, 1:]
    inner = KFold(3, shuffle=True, random_state=0)
    lasso = make_pipeline(StandardScaler(), LassoCV(cv=inner))
    split = PredefinedSplit(np.arange(len(frame)) % 5)
    v, u = (
        y - cross_val_predict(lasso, x, y, cv=split)
        for y in np.log(frame[["VOLUME", "PRICE"]].to_numpy().T)
    )
    assert abs(res.params.iloc[0] - u @ v / (u @ u)) < peer["se"] / 5
    assert abs(res.params.iloc[0] - peer["coef"]) < 0.6 * peer["se"]


@pytest.mark.parametrize("controls", [EFFECTS, DUMMIES])
@pytest.mark.parametrize("way", range(3))
@pytest.mark.slow
def test_fixed_effects_agree_with_pyfixest(real_data, controls, way):
    case, frame = real_data("oj3_fixed_effects")
    peer = case["pyfixest"][way]
    formula = f"logmove ~ treat(np.log(price)) + {controls}"
    res = orthoreg.plr(formula, frame, cluster=peer["cluster"]).fit()
    assert abs(res.params.iloc[0] - peer["coef"]) < peer["se"] / 2
    assert res.bse.iloc[0] == pytest.approx(peer["se"], rel=0.1)


@pytest.mark.parametrize("cluster", [["week"], ["store"], ["store", "week"]])
def test_elasticities_by_brand_agree_with_pyfixest(real_data, cluster):
    pf = pytest.importorskip("pyfixest")
    _, frame = real_data("oj3")
    brands = sorted(frame["brand"].unique())
    for i, brand in enumerate(brands):
        frame[f"p{i}"] = np.log(frame["price"]) * (frame["brand"] == brand)
    peer = pf.feols(
        "logmove ~ p0 + p1 + p2 + C(brand) + feat + deal | store + week",
        frame,
        vcov={"CRV1": "+".join(cluster)},
    )
    coef, se = (x[["p0", "p1", "p2"]].to_numpy() for x in (peer.coef(), peer.se()))
    formula = f"logmove ~ treat(np.log(price)):C(brand) + {EFFECTS}"
    res = orthoreg.plr(formula, frame, cluster=cluster).fit(learner="lasso")
    assert list(res.params.index) == [f"np.log(price):C(brand)[{b}]" for b in brands]
    assert (np.abs(res.params - coef) < se / 2).all()
    np.testing.assert_allclose(res.bse, se, rtol=0.1)


def test_predictions_in_levels_are_not_biased_low(real_data):
    case, frame = real_data("oj3_fixed_effects")
    res = orthoreg.plr(case["formula"], frame, cluster="week").fit()
    sold = np.exp(frame["logmove"]).mean()
    assert np.exp(res.predict(frame)).mean() < 0.85 * sold
    assert res.predict(frame, levels=True).mean() == pytest.approx(sold, rel=0.06)


@pytest.mark.parametrize("name", ["oj3", "oj3_fixed_effects"])
@pytest.mark.parametrize(("learner", "size"), [("lasso", 2e5), ("auto", 1e6)])
@pytest.mark.slow
def test_saved_fit_without_data_is_small(real_data, name, learner, size, tmp_path):
    case, frame = real_data(name)
    res = orthoreg.plr(case["formula"], frame, cluster="week").fit(learner=learner)
    res.save(tmp_path / "fit.pickle", remove_data=True)
    assert (tmp_path / "fit.pickle").stat().st_size < size


@pytest.mark.parametrize("cluster", [None, "week"])
@pytest.mark.slow
def test_orange_juice_weeks_are_removed_however_errors_are_clustered(
    real_data, cluster
):
    frame = real_data("oj3")[1].query("brand == 'minute.maid'")
    formula = (
        "logmove ~ treat(np.log(price)) + nuisance(feat, deal, week) + absorb(store)"
    )
    res = orthoreg.plr(formula, frame, cluster=cluster).fit()
    assert res.params.iloc[0] == pytest.approx(-1.76, abs=0.03)


@pytest.mark.slow
def test_orange_juice_absorbs_no_group_twice(real_data):
    # With this seed the learner's error differs by store, though stores are absorbed.
    formula = "logmove ~ treat(np.log(price)) + nuisance(...)"
    res = orthoreg.plr(formula, real_data("oj3")[1]).fit(seed=3)
    assert "cycle" not in str(res.summary())
    assert res.params.iloc[0] == pytest.approx(-1.97, abs=0.2)


def test_orange_juice_errors_allow_for_the_chains_prices(real_data):
    formula = "logmove ~ treat(np.log(price)) + nuisance(feat, deal)"
    res = orthoreg.plr(
        f"{formula} + absorb(store:brand, week)", real_data("oj3")[1]
    ).fit()
    assert res.bse.iloc[0] == pytest.approx(0.201, rel=0.05)
