"""A user's own loss and learner."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import SGDClassifier, SGDRegressor

from orthoreg import OrthoregError, OrthoregWarning


class Gamma:
    def derivative(self, y, index):
        return 1 - y * np.exp(-index)

    def curvature(self, y, index):
        return y * np.exp(-index)


class Linear:
    """Weighted least squares from running sums."""

    sums = 0.0

    def partial_fit(self, w, target, sample_weight=1.0):
        both = np.column_stack([np.ones(len(w)), w, target])
        self.sums = self.sums + (both.T * sample_weight) @ both

    def predict(self, w):
        coef = np.linalg.solve(self.sums[:-1, :-1], self.sums[:-1, -1])
        return coef[0] + w @ coef[1:]


def test_an_own_loss_matches_its_glm(draw, new_model):
    frame = draw(9000)
    index = 0.5 * frame.d + np.sin(2 * frame.a)
    frame["y"] = np.random.default_rng(1).gamma(2, np.exp(index) / 2)
    family = sm.families.Gamma(sm.families.links.Log())
    glm = smf.glm("y ~ d + np.sin(2 * a) + b + store", frame, family=family).fit()
    results = new_model(loss=Gamma()).fit(frame)
    assert results.params["d"] == pytest.approx(glm.params["d"], abs=glm.bse["d"] / 2)
    assert results.bse["d"] == pytest.approx(glm.bse["d"], rel=0.1)
    with pytest.raises(OrthoregError, match="predict"):
        results.predict(frame.head())


@pytest.mark.parametrize(
    ("curvature", "cause"),
    [(lambda y, index: -np.ones_like(y), "convex"), (lambda y, index: y[:2], "shape")],
)
def test_a_broken_loss_is_refused(draw, new_model, curvature, cause):
    loss = Gamma()
    loss.curvature = curvature
    with pytest.raises(OrthoregError, match=cause):
        new_model(loss=loss).fit(draw(600))


@pytest.mark.parametrize("family", [sm.families.Gaussian(), sm.families.Poisson()])
def test_a_linear_learner_matches_the_linear_glm(draw, new_model, family):
    loss = "poisson" if isinstance(family, sm.families.Poisson) else "squared"
    frame, learner = draw(9000, loss, confounder=lambda a, b: (a + b) / 2), Linear()
    glm = smf.glm("y ~ d + a + b + store", frame, family=family).fit()
    results = new_model(loss=loss, learner=learner).fit(frame)
    assert results.params["d"] == pytest.approx(glm.params["d"], abs=glm.bse["d"] / 2)
    assert not vars(learner)


def test_a_learner_that_misses_the_confounder_warns(draw, new_model):
    with pytest.warns(OrthoregWarning, match="Linear moves the estimate"):
        new_model(learner=Linear()).fit(draw(5000))


def test_a_learner_that_does_worse_than_the_mean_warns(draw, new_model):
    class Noisy(Linear):
        def predict(self, w):
            return super().predict(w) + np.sin(1e4 * w[:, 0])

    with pytest.warns(OrthoregWarning) as caught:
        new_model(learner=Noisy()).fit(draw(5000))
    assert any("worse than the mean" in str(each.message) for each in caught)


def test_a_random_learner_resumes_from_a_checkpoint(draw, new_model):
    frame = draw(9000, confounder=lambda a, b: a)
    model = new_model(learner=SGDRegressor()).partial_fit(frame[:5000])
    resumed = pickle.loads(pickle.dumps(model)).partial_fit(frame[5000:])
    whole = new_model(learner=SGDRegressor()).fit([frame])
    assert resumed.results().params["d"] == whole.params["d"]


def test_a_learner_cannot_take_a_late_level(draw, new_model):
    model = new_model(learner=Linear()).partial_fit(draw(4200))
    with pytest.raises(OrthoregError, match="cannot take a new column"):
        model.partial_fit(draw(5).assign(store="east"))


def test_a_classifier_is_refused(new_model):
    with pytest.raises(OrthoregError, match="must be a regressor"):
        new_model(learner=SGDClassifier())
