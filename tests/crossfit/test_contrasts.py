"""Effects that rest on a small contrast between treatment columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

import orthoreg

TREE = DecisionTreeRegressor(min_samples_leaf=40, random_state=0)


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(0)
    x, v, w, e = rng.normal(size=(4, 1500))
    year, price = rng.integers(2010, 2021, 1500), 100 + x + v
    frame = pd.DataFrame({"x": x, "year": year, "price": price})
    frame["y"] = (-1 + 0.1 * (year - 2015)) * (price - 100) + 2 * x + e
    frame["rival"], frame["store"] = price + 0.1 * w, rng.integers(30, size=1500)
    frame["both"] = -2 * price + 3 * frame.rival + x + e / 4
    return frame


@pytest.mark.parametrize("learner", ["lasso", "ridge", "boosting", "stack", TREE])
def test_slope_in_a_modifier_far_from_zero_is_that_of_least_squares(sales, learner):
    formula = "y ~ treat(price) * year + nuisance(x)"
    res = orthoreg.plr(formula, sales).fit(learner=learner, folds=3)
    ols = smf.ols("y ~ price * year + x", sales).fit()
    assert abs(res.params - ols.params)["price:year"] < 1.5 * res.bse["price:year"]
    # A flexible learner also removes x * year, which is half of the variation.
    assert 0.9 < (res.bse / ols.bse)["price:year"] < 1.7


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_nearly_collinear_treatments_are_told_apart_by_trees(sales):
    formula = "both ~ treat(price, rival) + nuisance(x)"
    res = orthoreg.plr(formula, sales).fit(learner=TREE, moment="first")
    assert (np.abs(res.params - [-2, 3]) < 2.5 * res.bse).all()
    assert (res.bse < 0.12).all()


@pytest.mark.parametrize("absorbed", ["", " + absorb(store)"])
@pytest.mark.parametrize("outcome", ["ols", LinearRegression()])
def test_residuals_and_predictions_come_back_in_the_users_columns(
    sales, absorbed, outcome
):
    model = orthoreg.plr(f"y ~ treat(price) * year + nuisance(x){absorbed}", sales)
    plain = model.fit(learner="ols")
    turned = model.fit(learner={"outcome": outcome, "treatment": LinearRegression()})
    turned = pickle.loads(pickle.dumps(turned))
    close = 0.2 if absorbed else 1e-6  # an estimator also gets the raw controls
    gap = (turned.resid_treatment - plain.resid_treatment) / plain.resid_treatment.std()
    assert gap.abs().max().max() < close
    np.testing.assert_allclose(turned.predict(sales), plain.predict(sales), atol=close)


def test_the_order_of_the_treatments_does_not_matter(sales):
    first, second = (
        orthoreg.plr(f"both ~ treat({names}) + nuisance(x, year)", sales).fit().params
        for names in ("price, rival", "rival, price")
    )
    np.testing.assert_allclose(first, second[first.index], rtol=1e-8)


@pytest.mark.filterwarnings("ignore::orthoreg.OrthoregWarning")
def test_well_separated_treatments_reach_the_learner_as_they_are(sales):
    labels = np.arange(len(sales)) % 4
    res = orthoreg.plr("y ~ treat(price, year) + nuisance(x)", sales).fit(
        learner=TREE, folds=labels
    )
    split = PredefinedSplit(labels)
    fitted = cross_val_predict(TREE, sales[["x"]], sales.price, cv=split)
    np.testing.assert_allclose(res.resid_treatment["price"], sales.price - fitted)


def test_a_classifier_gets_its_products_as_they_are(sales):
    data = sales.assign(dear=sales.price > 100, late=sales.year > 2015)
    res = orthoreg.plr("y ~ treat(dear):late + nuisance(x)", data).fit(
        learner={"outcome": "lasso", "treatment": LogisticRegression()}
    )
    assert res.resid_treatment.abs().max().max() < 1


def test_a_high_price_by_group_is_not_taken_for_no_variation(sales):
    data = sales.assign(group=sales.store % 3)
    res = orthoreg.plr("y ~ treat(price):C(group) + nuisance(x)", data).fit()
    assert not any("no variation" in note for note in res.notes)
